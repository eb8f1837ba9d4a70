"""Run any model by its name in the settings, and compare models by their metrics.

The studies here are Tables 1 and 2, the prompt selection and Figure 5.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import cast

from langcbm.concepts.schema import Schema
from langcbm.data.examples import Example
from langcbm.evaluation.metrics import compute_metrics
from langcbm.prediction import Prediction
from langcbm.research.baselines.outputs import BaselinePredictions
from langcbm.research.baselines.settings import BASELINE_TITLES, BaselineName, BaselineSettings
from langcbm.research.studies.baseline_runs import run_baseline_trial, run_clip_trial
from langcbm.research.studies.project import StudyProject, Trial, TrialResult
from langcbm.research.studies.results import (
    CorruptionPoint,
    CorruptionResult,
    ModelComparisonResult,
    ModelResult,
    PromptSelectionResult,
    SeedResult,
)
from langcbm.research.studies.settings import (
    MODELS_WITHOUT_CONCEPTS,
    VARIANTS,
    ZERO_SHOT_CLIP,
    ZERO_SHOT_VLM,
    StudySample,
)
from langcbm.research.studies.text_models import TextBottleneckModel, get_variant_readout
from langcbm.scoring.metrics import Metrics

_ZERO_SHOT_TITLES = {ZERO_SHOT_VLM: "Zero-shot VLM", ZERO_SHOT_CLIP: "Zero-shot CLIP"}


def compare_models(project: StudyProject) -> ModelComparisonResult:
    """Compare LangCBM with the baselines (Table 1)."""
    return _compare_over_seeds(project, project.settings.models, project.settings.seeds)


def compare_variants(project: StudyProject) -> ModelComparisonResult:
    """Compare LangCBM's training variants (Table 2)."""
    return _compare_over_seeds(project, project.settings.variants, project.settings.variant_seeds)


def choose_prompt(project: StudyProject) -> PromptSelectionResult:
    """Select a prompt on validation data only. The project's prompt wins a tie."""
    seeds, sample = project.settings.variant_seeds, select_shared_sample(project, ["sft"])
    sample = replace(sample, test=[])
    rows = [
        _evaluate_over_seeds(project, Trial("sft", prompt=prompt), seeds, sample).model_copy(
            update={"title": prompt}
        )
        for prompt in dict.fromkeys([project.vlm.prompt, *project.settings.prompts])
    ]
    chosen = max(rows, key=_get_validation_f1).title
    return PromptSelectionResult(
        setup=project.build_setup(sample, seeds), rows=tuple(rows), chosen=chosen
    )


def run_corruption_study(project: StudyProject) -> CorruptionResult:
    """Measure each model with increasingly corrupted training annotations (Figure 5)."""
    models, seeds = project.settings.corrupted_models, project.settings.variant_seeds
    sample = select_shared_sample(project, models)
    points = [
        CorruptionPoint(
            share=fraction,
            row=_evaluate_over_seeds(
                project, Trial(model, corruption_fraction=fraction), seeds, sample
            ),
        )
        for model in models
        for fraction in sorted(project.settings.corruption)
    ]
    return CorruptionResult(setup=project.build_setup(sample, seeds), points=tuple(points))


def format_model_title(project: StudyProject, model: str) -> str:
    """Return the display title. A baseline's names its encoder if that differs from LangCBM's."""
    if model in VARIANTS:
        return f"LangCBM ({VARIANTS[model].title}, {get_variant_readout(project, model)})"
    if model in _ZERO_SHOT_TITLES:
        return _ZERO_SHOT_TITLES[model]
    title = BASELINE_TITLES[cast("BaselineName", model)]
    settings = project.parse_section(BaselineSettings, "baselines")
    is_resnet = settings.backbone == "resnet"
    if settings.frozen:
        return f"{title} (frozen {'ResNet' if is_resnet else 'tower'})"
    return f"{title} (ResNet)" if is_resnet else title


def select_shared_sample(project: StudyProject, models: Iterable[str]) -> StudySample:
    """Select one sample for all `models`, with the lower limits if any of them generates text."""
    return project.select_sample(
        use_generate_limits=any(_uses_generation(project, model) for model in models)
    )


def run_trials(
    project: StudyProject, trial: Trial, seeds: Sequence[int], sample: StudySample
) -> Iterator[tuple[int, TrialResult]]:
    """Run `trial` with each seed. A zero-shot model runs only with the first."""
    model = trial.model
    # Each classifier is fitted within the sample limit of its model's readout.
    is_expensive = model == ZERO_SHOT_VLM or _uses_generation(project, model)
    sample = replace(sample, train=project.select_sample(use_generate_limits=is_expensive).train)
    for seed in seeds[:1] if model in _ZERO_SHOT_TITLES else seeds:
        print(seeded_trial := replace(trial, seed=seed), flush=True)
        if model in VARIANTS or model == ZERO_SHOT_VLM:
            yield (
                seed,
                TextBottleneckModel.fit(project, seeded_trial, sample).predict_sample(sample),
            )
        elif model == ZERO_SHOT_CLIP:
            yield seed, run_clip_trial(project, sample)
        else:
            yield seed, run_baseline_trial(project, seeded_trial, sample)


def _evaluate_over_seeds(
    project: StudyProject, trial: Trial, seeds: Sequence[int], sample: StudySample
) -> ModelResult:
    has_concepts = trial.model not in MODELS_WITHOUT_CONCEPTS

    def measure_split(examples: Sequence[Example], outputs: BaselinePredictions) -> Metrics:
        return measure_run(project.schema, examples, outputs.predictions, has_concepts=has_concepts)

    runs = [
        SeedResult(
            seed=seed,
            cost=result.cost,
            validation=measure_split(sample.validation, result.validation),
            test=measure_split(sample.test, result.test) if result.test else None,
        )
        for seed, result in run_trials(project, trial, seeds, sample)
    ]
    return ModelResult(
        model=trial.model,
        title=format_model_title(project, trial.model),
        has_concepts=has_concepts,
        runs=tuple(runs),
    )


def measure_run(
    schema: Schema,
    examples: Sequence[Example],
    predictions: Sequence[Prediction],
    *,
    has_concepts: bool = True,
) -> Metrics:
    """Compute the metrics that apply to a study's model. It has no threshold, so no `scored_*`."""
    if not has_concepts:
        examples = [replace(example, annotation={}) for example in examples]
    metrics = compute_metrics(schema, examples, predictions)
    return metrics.model_copy(update={"scored_share": None, "scored_accuracy": None})


def _uses_generation(project: StudyProject, model: str) -> bool:
    return model in VARIANTS and get_variant_readout(project, model) == "generate"


def _compare_over_seeds(
    project: StudyProject, models: Sequence[str], seeds: Sequence[int]
) -> ModelComparisonResult:
    sample = select_shared_sample(project, models)
    rows = [_evaluate_over_seeds(project, Trial(model), seeds, sample) for model in models]
    return ModelComparisonResult(setup=project.build_setup(sample, seeds), rows=tuple(rows))


def _get_validation_f1(row: ModelResult) -> float:
    """Return the mean macro-F1, or 0. It is undefined for all rows or none, so then all tie."""
    mean_std = row.compute_mean_std("validation", "concept_macro_f1")
    return mean_std.mean if mean_std else 0
