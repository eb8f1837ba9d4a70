"""Train each baseline once, cache the run, and return its predictions."""

import json
from collections.abc import Sequence
from pathlib import Path

from langcbm.data.examples import Example, filter_labelled
from langcbm.data.targets import verbalize_examples
from langcbm.hashing import hash_text
from langcbm.pipeline.fingerprint import compute_module_fingerprint, hash_local_model
from langcbm.research.baselines.baseline import Baseline
from langcbm.research.baselines.outputs import BaselinePredictions, suggest_label
from langcbm.research.baselines.settings import (
    BASELINE_NAMES,
    BaselineName,
    BaselineSettings,
    ClipSettings,
    group_by_shared_encoder,
)
from langcbm.research.studies.adapters import build_sft_config, corrupt_examples, count_images_seen
from langcbm.research.studies.project import StudyProject, Trial, TrialResult
from langcbm.research.studies.results import RunCost
from langcbm.research.studies.settings import StudySample

# This package only post-processes predictions, which are recomputed from the stored heads.
_POSTPROCESSING_PACKAGES = ("langcbm.bottleneck",)
_TRAINING_FINGERPRINT = compute_module_fingerprint(
    "langcbm.research.baselines.train", excluded_packages=_POSTPROCESSING_PACKAGES
)
_FEATURES_FINGERPRINT = compute_module_fingerprint("langcbm.research.baselines.encoders")
_CLIP_FINGERPRINT = compute_module_fingerprint(
    "langcbm.research.baselines.zero_shot_clip", excluded_packages=_POSTPROCESSING_PACKAGES
)
# No baseline reads these settings, so changing them must not retrain any.
_LANGCBM_ONLY_SETTINGS = {
    "vlm": {"prompt"},
    "lora": {"language"},
    "sft": {
        "layout",
        "description_share",
        "tower_first",
        "language_images",
        "probe_share",
        "learning_rate",
        "language_learning_rate",
        "patience",
    },
}
_SCORED_KEYS_FILENAME = "scored.txt"
_LABELS_FILENAME = "labels.json"


def run_baseline_trial(project: StudyProject, trial: Trial, sample: StudySample) -> TrialResult:
    """Run a trained baseline. A larger sample needs a new run.

    The cache stores only the heads and the features of the scored images.
    """
    schema, settings = project.schema, project.parse_section(BaselineSettings, "baselines")
    names = next(
        shared_names
        for shared_names in group_by_shared_encoder(BASELINE_NAMES)
        if trial.model in shared_names
    )
    examples = corrupt_examples(
        filter_labelled(project.examples), schema, trial.corruption_fraction, trial.seed
    )
    config, target_settings = build_sft_config(project, Trial("sft", trial.seed))
    targets = verbalize_examples(examples, schema, target_settings)
    key = hash_text(
        _TRAINING_FINGERPRINT,
        *names,
        settings.model_dump_json(exclude=_find_unused_settings(settings, names)),
        config.model_dump_json(exclude=_LANGCBM_ONLY_SETTINGS),
        *hash_local_model(config.vlm.base if settings.backbone == "vlm" else settings.resnet.model),
        repr([(name, group.kind, *group.values) for name, group in schema.groups.items()]),
        *(
            repr((e.id, e.pixel_hash, e.split, e.label, e.confirmed, sorted(e.annotation.items())))
            for e in examples
            if e.split != "test"
        ),
        target_settings.model_dump_json(exclude={"order"}),
    )
    # Use the largest sample, so that a study with a smaller one reuses this run.
    largest_sample = project.select_sample()
    scored_examples = [*largest_sample.validation, *largest_sample.test]

    def train(output_directory: Path) -> None:
        from langcbm.research.baselines.train import train_baselines

        feature_directory = project.cache.root / "features" / _FEATURES_FINGERPRINT[:16]
        trained = train_baselines(
            names,
            config,
            settings,
            schema,
            examples,
            targets,
            seed=config.sft.seed,
            cache=feature_directory,
        )
        for name, baseline in trained.items():
            baseline.save(output_directory / f"{name}.safetensors", scored_examples)
        (output_directory / _SCORED_KEYS_FILENAME).write_text(
            "\n".join(_hash_example_keys(scored_examples))
        )

    runs = project.cache.get_namespace(f"baselines/{key[:16]}")
    required_keys = set(_hash_example_keys(scored_examples))
    matching_runs = [
        run
        for run in runs.list_entries()
        if required_keys <= {*(run.directory / _SCORED_KEYS_FILENAME).read_text().split()}
    ]
    entry = (
        matching_runs[0]
        if matching_runs
        else runs.get_or_build(hash_text(*_hash_example_keys(scored_examples)), train)
    )
    baseline = Baseline.open(entry.directory / f"{trial.model}.safetensors", schema)
    cost = RunCost(
        images_seen=count_images_seen(examples, targets),
        training_cpu_seconds=entry.cpu_seconds,
        reading_cpu_seconds=0,
    )
    test = baseline.answer(sample.test) if sample.test else None
    return TrialResult(baseline.answer(sample.validation), test, cost)


def run_clip_trial(project: StudyProject, sample: StudySample) -> TrialResult:
    validation, seconds = _get_clip_predictions(project, sample.validation)
    test, test_seconds = _get_clip_predictions(project, sample.test) if sample.test else (None, 0)
    cost = RunCost(
        images_seen=0, training_cpu_seconds=0, reading_cpu_seconds=seconds + test_seconds
    )
    return TrialResult(validation, test, cost)


def _get_clip_predictions(
    project: StudyProject, examples: Sequence[Example]
) -> tuple[BaselinePredictions, float]:
    settings = project.parse_section(ClipSettings, "clip")
    classes = sorted({example.label for example in filter_labelled(project.examples)})

    def build(output_directory: Path) -> None:
        from langcbm.research.baselines.zero_shot_clip import predict_zero_shot_clip

        clip_predictions = predict_zero_shot_clip(
            settings, project.image_settings, classes, examples
        ).predictions
        (output_directory / _LABELS_FILENAME).write_text(
            json.dumps(
                [(prediction.label, prediction.confidence) for prediction in clip_predictions]
            )
        )

    key = hash_text(
        _CLIP_FINGERPRINT,
        settings.model_dump_json(),
        *hash_local_model(settings.model),
        repr((project.image_settings.crop, classes)),
        *_hash_example_keys(examples),
    )
    entry = project.cache.get_namespace("clip").get_or_build(key, build)
    stored_labels = json.loads((entry.directory / _LABELS_FILENAME).read_bytes())
    predictions = [suggest_label(label, confidence) for label, confidence in stored_labels]
    return BaselinePredictions(predictions), entry.cpu_seconds


def _find_unused_settings(settings: BaselineSettings, names: Sequence[BaselineName]) -> set[str]:
    used = {
        "resnet": settings.backbone == "resnet",
        "joint_concept_weight": any("joint" in name for name in names),
        "cem_concept_weight": "cem" in names,
    }
    return {setting for setting, is_used in used.items() if not is_used}


def _hash_example_keys(examples: Sequence[Example]) -> list[str]:
    return [hash_text(example.id, example.pixel_hash or "") for example in examples]
