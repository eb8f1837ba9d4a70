"""Text bottleneck models for the studies: cached VLM outputs, an extractor and a classifier.

They are fitted as in the pipeline, but with no gate and no abstention. The VLM describes each image
once, however many studies and samples use it.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Self

from langcbm.bottleneck.abstention import drop_unsupported_confidence
from langcbm.bottleneck.calibration import Calibration
from langcbm.bottleneck.classifier import Classifier
from langcbm.bottleneck.decision import Bottleneck
from langcbm.bottleneck.extractor import Extractor, open_extractor
from langcbm.bottleneck.extractor_graph import export_extractor
from langcbm.bottleneck.interventions import IntervenablePredictions
from langcbm.bottleneck.judge.judge import read_judgments
from langcbm.bottleneck.judge.settings import JudgeSettings
from langcbm.concepts.schema import Annotation
from langcbm.data.examples import Example
from langcbm.hashing import hash_directory, hash_text
from langcbm.pipeline import paths
from langcbm.pipeline.fingerprint import compute_module_fingerprint, hash_local_model
from langcbm.research.baselines.outputs import BaselinePredictions
from langcbm.research.baselines.zero_shot_vlm import load_zero_shot_readout
from langcbm.research.studies.adapters import TrainedAdapter, corrupt_examples, get_or_train_adapter
from langcbm.research.studies.cache import StudyCache, free_memory
from langcbm.research.studies.project import StudyProject, Trial, TrialResult
from langcbm.research.studies.results import RunCost
from langcbm.research.studies.settings import VARIANTS, StudyReadout, StudySample
from langcbm.training.classifier import ClassifierSettings, export_classifier, fit_classifier
from langcbm.training.descriptions import describe_examples, read_vlm_outputs, write_vlm_outputs
from langcbm.training.distillation.build import build_extractor
from langcbm.training.readout_selection import fit_calibration
from langcbm.training.settings import ExtractorSettings
from langcbm.training.sft.config import SftSettings
from langcbm.vlm.backends.local import TrainedVlm
from langcbm.vlm.outputs import Readout, VlmOutput

VLM_OUTPUTS_FILENAME = "readings.parquet"
_TRAINED_VLM_FINGERPRINT = compute_module_fingerprint(
    describe_examples.__module__, TrainedVlm.__module__
)
_ZERO_SHOT_FINGERPRINT = compute_module_fingerprint(
    describe_examples.__module__, load_zero_shot_readout.__module__
)
_CHUNK_SIZE = 256
"""The number of images in one cache entry, and so the most that an interruption can lose."""
_EXTRACTOR_FINGERPRINT = compute_module_fingerprint(build_extractor.__module__)


@dataclass(frozen=True)
class CachedVlm:
    """A VLM whose outputs are cached by image. It is loaded only on a cache miss."""

    project: StudyProject
    key: str
    load_readout: Callable[[], Readout]

    @classmethod
    def from_adapter(
        cls, project: StudyProject, adapter: TrainedAdapter, readout: StudyReadout
    ) -> Self:
        def load() -> Readout:
            base = project.vlm.resolve_directory()
            image, schema = project.image_settings, project.schema
            vlm = TrainedVlm(
                base, adapter.directory, paths.ACTIVATION_RANGES, adapter.prompt, image, schema
            )
            return vlm.load_readout(readout)

        key_parts = (
            _TRAINED_VLM_FINGERPRINT,
            readout,
            adapter.prompt,
            hash_directory(adapter.directory),
        )
        return cls(project, _hash_vlm_inputs(project, *key_parts), load)

    @classmethod
    def from_base_model(cls, project: StudyProject) -> Self:
        def load() -> Readout:
            return load_zero_shot_readout(
                project.vlm.resolve_directory(), project.image_settings, project.schema
            )

        return cls(project, _hash_vlm_inputs(project, _ZERO_SHOT_FINGERPRINT), load)

    def describe_examples(self, examples: Sequence[Example]) -> tuple[dict[str, VlmOutput], float]:
        """Return the outputs by example id, and the CPU seconds that computing them took."""
        store = self.project.cache.get_namespace(f"readings/{self.key[:16]}")
        # Key by pixel hash, so that an output stays valid if its row's id or annotation changes.
        examples_by_key = {get_image_key(e): replace(e, id=get_image_key(e)) for e in examples}
        stored = _read_cached_outputs(store)
        if missing := [example for name, example in examples_by_key.items() if name not in stored]:
            self._describe_and_store(store, missing)
            free_memory()
            stored = _read_cached_outputs(store)
        seconds = sum(stored[name][1] for name in examples_by_key)
        return {example.id: stored[get_image_key(example)][0] for example in examples}, seconds

    def _describe_and_store(self, store: StudyCache, examples: Sequence[Example]) -> None:
        readout = cache(self.load_readout)

        def build(start: int, output_directory: Path) -> None:
            title = f"Reading from image {start + 1:,} of {len(examples):,}"
            chunk = examples[start : start + _CHUNK_SIZE]
            write_vlm_outputs(
                describe_examples(readout(), chunk, self.project.image_settings, title),
                output_directory / VLM_OUTPUTS_FILENAME,
            )

        for start in range(0, len(examples), _CHUNK_SIZE):
            names = (example.id for example in examples[start : start + _CHUNK_SIZE])
            store.get_or_build(hash_text(*names), partial(build, start))


@dataclass(frozen=True)
class TextBottleneckModel:
    """A LangCBM variant or the zero-shot VLM, with its outputs for one sample."""

    vlm: CachedVlm
    vlm_outputs: Mapping[str, VlmOutput]
    bottleneck: Bottleneck
    cost: RunCost

    @classmethod
    def fit(cls, project: StudyProject, trial: Trial, sample: StudySample) -> Self:
        adapter = get_or_train_adapter(project, trial) if trial.model in VARIANTS else None
        vlm = (
            CachedVlm.from_adapter(project, adapter, get_variant_readout(project, trial.model))
            if adapter
            else CachedVlm.from_base_model(project)
        )
        outputs, seconds = vlm.describe_examples([*sample.train, *sample.validation, *sample.test])
        extractor = _get_extractor(
            project, outputs.values(), adapter.judgments_path if adapter else None
        )
        cost = RunCost(
            images_seen=adapter.images_seen if adapter else 0,
            training_cpu_seconds=adapter.cpu_seconds if adapter else 0,
            reading_cpu_seconds=seconds,
            classifier_images=len(sample.train),
        )
        train = corrupt_examples(
            sample.train, project.schema, trial.corruption_fraction, trial.seed
        )
        # A zero-shot model has seen no annotation, so neither does its classifier.
        annotations = [example.annotation for example in train] if adapter else None
        return cls(
            vlm, outputs, _fit_bottleneck(project, extractor, sample, outputs, annotations), cost
        )

    def predict_sample(self, sample: StudySample) -> TrialResult:
        test = self._predict_examples(sample.test) if sample.test else None
        return TrialResult(self._predict_examples(sample.validation), test, self.cost)

    def _predict_examples(self, examples: Sequence[Example]) -> BaselinePredictions:
        raw_predictions = self.bottleneck.predict_labels(
            [self.vlm_outputs[example.id] for example in examples]
        )
        predictions = list(map(drop_unsupported_confidence, raw_predictions))
        concepts = IntervenablePredictions(self.bottleneck, predictions)
        return BaselinePredictions(predictions, concepts, concepts.predicted_concepts)


def get_variant_readout(project: StudyProject, variant: str) -> StudyReadout:
    return VARIANTS[variant].resolve_readout(project.parse_section(SftSettings, "sft").layout)


def get_image_key(example: Example) -> str:
    return example.pixel_hash or example.id


def _hash_vlm_inputs(project: StudyProject, *key_parts: str) -> str:
    return hash_text(
        *key_parts,
        *hash_local_model(project.vlm.base),
        project.vlm.model_dump_json(exclude={"prompt"}),
        project.image_settings.model_dump_json(),
        project.schema.model_dump_json(),
    )


def _read_cached_outputs(store: StudyCache) -> dict[str, tuple[VlmOutput, float]]:
    """Return each cached image's output, and its part of the entry's CPU seconds."""
    stored: dict[str, tuple[VlmOutput, float]] = {}
    for entry in store.list_entries():
        outputs = read_vlm_outputs(entry.directory / VLM_OUTPUTS_FILENAME)
        stored |= {
            name: (output, entry.cpu_seconds / len(outputs)) for name, output in outputs.items()
        }
    return stored


def _fit_bottleneck(
    project: StudyProject,
    extractor: Extractor,
    sample: StudySample,
    outputs: Mapping[str, VlmOutput],
    annotations: Sequence[Annotation] | None,
) -> Bottleneck:
    schema, settings = project.schema, project.parse_section(ClassifierSettings, "classifier")
    extractions = extractor.extract([outputs[example.id].description for example in sample.train])
    concepts = [extraction.concepts for extraction in extractions]
    labels = [e.label for e in sample.train]
    fitted = fit_classifier(concepts, labels, schema, settings, annotations)
    uncalibrated = Bottleneck(
        schema, extractor, Classifier(export_classifier(fitted, schema)), Calibration()
    )
    held_out = [outputs[example.id] for example in sample.validation]
    return replace(
        uncalibrated, calibration=fit_calibration(uncalibrated, sample.validation, held_out)
    )


def _get_extractor(
    project: StudyProject, outputs: Iterable[VlmOutput], judgments_path: Path | None
) -> Extractor:
    """Return the matching extractor if it covers every sentence, and else the configured kind."""
    schema = project.schema
    matching_extractor = Extractor(export_extractor(schema), schema)
    if not any(
        extraction.unmatched
        for extraction in matching_extractor.extract([r.description for r in outputs])
    ):
        return matching_extractor
    settings = project.parse_section(ExtractorSettings, "extractor")
    judge = project.parse_section(JudgeSettings, "judge")
    claims = read_judgments(judgments_path, schema) if judgments_path else {}
    key = hash_text(
        _EXTRACTOR_FINGERPRINT,
        settings.model_dump_json(),
        *hash_local_model(settings.encoder),
        schema.model_dump_json(),
        judge.model_dump_json() if settings.kind == "judge" else repr(claims),
    )
    entry = project.cache.get_namespace("extractors").get_or_build(
        key,
        lambda output_directory: build_extractor(
            schema, settings, output_directory / "extractor", claims, judge
        ),
    )
    return open_extractor(entry.directory / "extractor", schema)
