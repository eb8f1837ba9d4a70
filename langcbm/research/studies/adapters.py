"""Train and cache the adapter of each LangCBM variant, optionally on corrupted annotations."""

import random
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from langcbm.bottleneck.judge.judge import write_judgments
from langcbm.concepts.schema import ConceptValue, Group, Schema
from langcbm.data.examples import Example, filter_by_split
from langcbm.data.targets import Target, TargetSettings, verbalize_examples
from langcbm.pipeline import paths
from langcbm.pipeline.fingerprint import (
    hash_grpo_inputs,
    hash_sft_inputs,
    hash_vision_pretraining_inputs,
)
from langcbm.research.studies.cache import CHECKPOINT_DIRECTORY_NAME, StudyCacheEntry
from langcbm.research.studies.project import StudyProject, Trial
from langcbm.research.studies.settings import VARIANTS
from langcbm.serialization import StrictModel
from langcbm.training.sft.config import SftRunConfig
from langcbm.vlm.settings import VlmSettings

_ADAPTER_DIRECTORY_NAME = "adapter"
_JUDGMENTS_FILENAME = "verdicts.json"

SectionT = TypeVar("SectionT", bound=StrictModel)
_SftInputs = tuple[SftRunConfig, Schema, Sequence[Example], Sequence[Target]]


@dataclass(frozen=True)
class TrainedAdapter:
    directory: Path
    prompt: str
    images_seen: int
    cpu_seconds: float | None
    """None if it, or its initial adapter, was copied from the project's pipeline."""
    judgments_path: Path | None = None
    """The judge's judgments of the GRPO rollouts."""


def get_or_train_adapter(project: StudyProject, trial: Trial) -> TrainedAdapter:
    variant = VARIANTS[trial.model]
    examples = corrupt_examples(
        project.examples, project.schema, trial.corruption_fraction, trial.seed
    )
    if not variant.has_grpo:
        return _get_sft_adapter(project, trial, examples)
    sft_adapter = _get_sft_adapter(project, trial, examples) if variant.has_sft else None
    return _get_grpo_adapter(project, trial, examples, sft_adapter)


def build_sft_config(project: StudyProject, trial: Trial) -> tuple[SftRunConfig, TargetSettings]:
    """Return the project's settings with the trial's seed, prompt, epochs and sentence order."""
    config = project.parse_run_config(SftRunConfig)
    target_settings = project.parse_section(TargetSettings, "targets")
    settings = _copy_with(config.sft, seed=config.sft.seed + trial.seed)
    target_settings = _copy_with(target_settings, seed=target_settings.seed + trial.seed)
    if VARIANTS[trial.model].has_grpo and (epochs := project.settings.warm_up_epochs):
        target_settings = _copy_with(target_settings, epochs=epochs)
    if order := VARIANTS[trial.model].order:
        settings = _copy_with(settings, layout="sentences")
        target_settings = _copy_with(target_settings, order=order)
    config = _copy_with(config, vlm=_build_vlm_settings(project, trial), sft=settings)
    return config, target_settings


def count_images_seen(examples: Sequence[Example], targets: Sequence[Target]) -> int:
    train_ids = {example.id for example in filter_by_split(examples, "train")}
    return sum(target.id in train_ids for target in targets)


def corrupt_examples(
    examples: Sequence[Example], schema: Schema, fraction: float, seed: int
) -> list[Example]:
    """Resample each training concept value with probability `fraction` (the paper's Figure 5).

    Labels and blank annotations are unchanged. A higher `fraction` makes every change that a lower
    one makes.
    """

    def corrupt_example(example: Example) -> Example:
        rng = random.Random(f"{seed} {example.pixel_hash}")
        annotation = {
            name: _resample_value(group, example.annotation[name], fraction, rng)
            for name, group in schema.groups.items()
            if name in example.annotation
        }
        return replace(example, annotation=annotation)

    return [corrupt_example(e) if fraction and e.split == "train" else e for e in examples]


def _resample_value(
    group: Group, concept_value: ConceptValue, fraction: float, rng: random.Random
) -> ConceptValue:
    if not group.is_multi_label:
        noise = rng.choice(list(group.values))
        return noise if rng.random() < fraction else concept_value
    draws = {value: (rng.random() < fraction, rng.random() < 0.5) for value in group.values}
    return tuple(
        value
        for value, (is_resampled, random_bit) in draws.items()
        if (random_bit if is_resampled else value in concept_value)
    )


def _get_sft_adapter(
    project: StudyProject, trial: Trial, examples: Sequence[Example]
) -> TrainedAdapter:
    config, target_settings = build_sft_config(project, trial)
    targets = verbalize_examples(examples, project.schema, target_settings, config.sft)
    inputs = (config, project.schema, examples, targets)
    entry = _get_pipeline_sft_entry(project, trial, inputs)
    seconds = None
    if entry is None:
        entry = _get_trained_sft_entry(project, trial, inputs)
        seconds = entry.cpu_seconds
    return TrainedAdapter(
        entry.directory / _ADAPTER_DIRECTORY_NAME,
        config.vlm.prompt,
        count_images_seen(examples, targets),
        seconds,
    )


def _get_pipeline_sft_entry(
    project: StudyProject, trial: Trial, inputs: _SftInputs
) -> StudyCacheEntry | None:
    """Return a copy of the pipeline's adapter, if its inputs match and no study has trained one."""
    key, copies = hash_sft_inputs(*inputs), project.cache.get_namespace("borrowed")

    def copy_adapter(output_directory: Path) -> None:
        print(f"{trial}: taking the adapter in {paths.SFT}, which had the same inputs.")
        shutil.copytree(
            paths.SFT_ADAPTER,
            output_directory / _ADAPTER_DIRECTORY_NAME,
            copy_function=shutil.copyfile,
        )

    has_same_inputs = paths.SFT_HASH.exists() and paths.SFT_HASH.read_text() == key
    should_copy = copies.has_entry(key) or (
        has_same_inputs and not project.cache.get_namespace("sft").has_entry(key)
    )
    return copies.get_or_build(key, copy_adapter) if should_copy else None


def _get_trained_sft_entry(
    project: StudyProject, trial: Trial, inputs: _SftInputs
) -> StudyCacheEntry:
    """Train SFT. The CPU time includes that of the vision encoder, which runs may share."""
    encoder_entry = (
        _get_vision_encoder_entry(project, trial, inputs) if inputs[0].sft.tower_first else None
    )

    def build(output_directory: Path) -> None:
        from langcbm.training.sft.train import train_sft

        print(f"{trial}: SFT in {output_directory}")
        vision_encoder_directory = encoder_entry.directory if encoder_entry else None
        train_sft(
            *inputs,
            checkpoint_directory=output_directory / CHECKPOINT_DIRECTORY_NAME,
            output_directory=output_directory,
            log=_discard_metrics,
            vision_encoder_directory=vision_encoder_directory,
        )

    entry = project.cache.get_namespace("sft").get_or_build(hash_sft_inputs(*inputs), build)
    encoder_seconds = encoder_entry.cpu_seconds if encoder_entry else 0
    return StudyCacheEntry(entry.directory, entry.cpu_seconds + encoder_seconds)


def _get_vision_encoder_entry(
    project: StudyProject, trial: Trial, inputs: _SftInputs
) -> StudyCacheEntry:
    def build(output_directory: Path) -> None:
        from langcbm.training.sft.train import pretrain_vision_encoder

        print(f"{trial}: vision encoder pretraining in {output_directory}")
        pretrain_vision_encoder(
            *inputs,
            checkpoint_directory=output_directory / CHECKPOINT_DIRECTORY_NAME,
            output_directory=output_directory,
            log=_discard_metrics,
        )

    return project.cache.get_namespace("towers").get_or_build(
        hash_vision_pretraining_inputs(*inputs), build
    )


def _get_grpo_adapter(
    project: StudyProject,
    trial: Trial,
    examples: Sequence[Example],
    sft_adapter: TrainedAdapter | None,
) -> TrainedAdapter:
    from langcbm.training.grpo.train import GrpoRunConfig, train_grpo

    config, schema = project.parse_run_config(GrpoRunConfig), project.schema
    train = filter_by_split(examples, "train")
    settings = _copy_with(config.grpo, seed=config.grpo.seed + trial.seed)
    config = _copy_with(config, vlm=_build_vlm_settings(project, trial), grpo=settings)
    initial_adapter = sft_adapter.directory if sft_adapter else None
    key = hash_grpo_inputs(config, schema, examples, initial_adapter)

    def build(output_directory: Path) -> None:
        print(f"{trial}: GRPO in {output_directory}")
        judgments = train_grpo(
            config,
            schema,
            examples,
            initial_adapter=initial_adapter,
            checkpoint_directory=output_directory / CHECKPOINT_DIRECTORY_NAME,
            output_directory=output_directory,
            log=_discard_metrics,
        )
        write_judgments(judgments, output_directory / _JUDGMENTS_FILENAME)

    entry = project.cache.get_namespace("grpo").get_or_build(key, build)
    schedule = TargetSettings(epochs=settings.epochs, max_images=settings.max_images)
    initial_image_count, initial_seconds = (
        (sft_adapter.images_seen, sft_adapter.cpu_seconds) if sft_adapter else (0, 0)
    )
    return TrainedAdapter(
        entry.directory / _ADAPTER_DIRECTORY_NAME,
        config.vlm.prompt,
        initial_image_count + len(verbalize_examples(train, schema, schedule)),
        None if initial_seconds is None else initial_seconds + entry.cpu_seconds,
        entry.directory / _JUDGMENTS_FILENAME,
    )


def _build_vlm_settings(project: StudyProject, trial: Trial) -> VlmSettings:
    return _copy_with(project.vlm, prompt=trial.prompt or project.vlm.prompt)


def _copy_with(settings: SectionT, **changes: object) -> SectionT:
    return settings.model_copy(update=changes)


def _discard_metrics(*_: object, **__: object) -> None:
    """Discard the metrics: each run's history is stored beside its adapter."""
