"""Measure whether the VLM predicts the other groups better when conditioned on corrections."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar, cast

from langcbm.concepts.schema import Annotation
from langcbm.data.examples import Example
from langcbm.hashing import hash_text
from langcbm.images.preprocessing import Pixels
from langcbm.research.studies.comparisons import measure_run
from langcbm.research.studies.project import StudyProject, Trial
from langcbm.research.studies.results import ModelResult, RereadingResult, SeedResult
from langcbm.research.studies.text_models import (
    VLM_OUTPUTS_FILENAME,
    CachedVlm,
    TextBottleneckModel,
    get_image_key,
)
from langcbm.scoring.metrics import Metrics
from langcbm.training.descriptions import describe_examples, read_vlm_outputs, write_vlm_outputs
from langcbm.vlm.one_pass import OnePassReadout
from langcbm.vlm.outputs import VlmOutput

ValueT = TypeVar("ValueT")

_CONDITION_TITLES = {
    "alone": "Read alone",
    "after-truth": "Read after the corrections",
    "after-own": "Read after its own answers",
}


def reread_after_corrections(project: StudyProject) -> RereadingResult:
    """Run on validation images, since the result decides between `intervene` and `reread`."""
    seeds, sample = project.settings.variant_seeds, replace(project.select_sample(), test=[])
    examples = sample.validation[: project.settings.reread_images]
    runs: dict[str, list[SeedResult]] = {name: [] for name in _CONDITION_TITLES}
    for seed in seeds:
        model = TextBottleneckModel.fit(project, Trial("sft/one-pass", seed), sample)
        unconditioned, seconds = model.vlm.describe_examples(examples)
        predictions = model.bottleneck.predict_labels(
            [unconditioned[example.id] for example in examples]
        )
        corrections = [_sample_half_annotation(example, seed) for example in examples]
        predicted_values = [
            {g: p.concepts[g] for g in correction}
            for p, correction in zip(predictions, corrections, strict=True)
        ]
        conditions = {
            "alone": ([unconditioned[example.id] for example in examples], seconds),
            "after-truth": _describe_conditioned(model.vlm, examples, corrections),
            "after-own": _describe_conditioned(model.vlm, examples, predicted_values),
        }
        for name, (outputs, seconds) in conditions.items():
            cost = model.cost.model_copy(update={"reading_cpu_seconds": seconds})
            metrics = _compute_corrected_metrics(model, examples, outputs, corrections)
            runs[name].append(SeedResult(seed=seed, cost=cost, validation=metrics, test=None))
    rows = [
        ModelResult(model=name, title=title, has_concepts=True, runs=tuple(runs[name]))
        for name, title in _CONDITION_TITLES.items()
    ]
    setup = project.build_setup(replace(sample, validation=examples), seeds)
    return RereadingResult(setup=setup, rows=tuple(rows))


def _sample_half_annotation(example: Example, seed: int) -> Annotation:
    """Return the annotation of a seeded random half of the annotated groups."""
    annotation = example.annotation
    groups = random.Random(f"{seed} {get_image_key(example)}").sample(
        sorted(annotation), len(annotation) // 2
    )
    return {group: annotation[group] for group in groups}


@dataclass
class _ConditionedReadout:
    """Conditions each image on its annotation. A batch has one prefix, so the batch size is 1."""

    readout: OnePassReadout
    annotations: Iterator[Annotation]
    batch_size: int = 1

    def describe_images(self, pixels: Pixels) -> list[VlmOutput]:
        return self.readout.describe_images(pixels, next(self.annotations))


def _describe_conditioned(
    vlm: CachedVlm, examples: Sequence[Example], annotations: Sequence[Annotation]
) -> tuple[list[VlmOutput], float]:
    indexed_examples = [replace(example, id=str(index)) for index, example in enumerate(examples)]

    def build(output_directory: Path) -> None:
        readout = _ConditionedReadout(cast("OnePassReadout", vlm.load_readout()), iter(annotations))
        write_vlm_outputs(
            describe_examples(readout, indexed_examples, vlm.project.image_settings, "Rereading"),
            output_directory / VLM_OUTPUTS_FILENAME,
        )

    key = hash_text(vlm.key, *map(get_image_key, examples), *map(repr, annotations))
    entry = vlm.project.cache.get_namespace("rereadings").get_or_build(key, build)
    outputs = read_vlm_outputs(entry.directory / VLM_OUTPUTS_FILENAME)
    return list(outputs.values()), entry.cpu_seconds


def _compute_corrected_metrics(
    model: TextBottleneckModel,
    examples: Sequence[Example],
    outputs: Sequence[VlmOutput],
    corrections: Sequence[Annotation],
) -> Metrics:
    """Score the uncorrected groups, and the label that follows from them and the corrections."""
    schema = model.bottleneck.schema
    predictions = model.bottleneck.predict_labels(outputs)
    corrected = [
        VlmOutput(
            schema.format_description({**prediction.concepts, **correction}),
            logits=_drop_groups(output.logits, correction),
        )
        for prediction, output, correction in zip(predictions, outputs, corrections, strict=True)
    ]
    uncorrected = [
        replace(example, annotation=_drop_groups(example.annotation, correction))
        for example, correction in zip(examples, corrections, strict=True)
    ]
    return measure_run(schema, uncorrected, model.bottleneck.predict_labels(corrected))


def _drop_groups(by_group: Mapping[str, ValueT], groups: Annotation) -> dict[str, ValueT]:
    return {group: value for group, value in by_group.items() if group not in groups}
