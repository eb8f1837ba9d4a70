"""Studies of the bottleneck: intervention curves (Figures 2 and 4) and concept leakage."""

from collections.abc import Sequence
from itertools import product

from langcbm.bottleneck.intervention_policies import InterventionPolicy
from langcbm.bottleneck.interventions import FloatArray
from langcbm.concepts.schema import encode_concept_labels
from langcbm.evaluation.intervention_curves import (
    InterventionAccuracyCurve,
    compute_intervention_curve,
)
from langcbm.evaluation.leakage import build_leakage_controls, compute_concept_leakage
from langcbm.research.studies.comparisons import (
    format_model_title,
    run_trials,
    select_shared_sample,
)
from langcbm.research.studies.project import StudyProject, Trial
from langcbm.research.studies.results import (
    InterventionCurve,
    InterventionStudyResult,
    LeakageStudyResult,
    MeanStd,
    ModelLeakage,
)
from langcbm.research.studies.settings import MODELS_WITHOUT_CONCEPTS


def compute_curves_by_model(project: StudyProject) -> InterventionStudyResult:
    """Compute each model's intervention curve (Figure 2)."""
    return _compute_curves(project, project.settings.models, project.settings.seeds)


def compute_curves_by_mode(project: StudyProject) -> InterventionStudyResult:
    """Compute each training mode's intervention curve (Figure 4)."""
    return _compute_curves(project, project.settings.modes, project.settings.variant_seeds)


def compute_curves_by_policy(project: StudyProject) -> InterventionStudyResult:
    """Compute LangCBM's intervention curve for each policy and expert accuracy."""
    settings = project.settings
    return _compute_curves(
        project, ["sft"], settings.seeds, settings.policies, settings.expert_accuracies
    )


def score_leakage(project: StudyProject) -> LeakageStudyResult:
    """Measure each model's concept leakage, and that of the two controls."""
    models, seeds, schema = project.settings.models, project.settings.seeds, project.schema
    sample = select_shared_sample(project, models)
    concept_labels = encode_concept_labels(
        [example.annotation for example in sample.reported_examples], schema
    )
    labels = [example.label for example in sample.reported_examples]

    def measure_leakage(
        name: str, title: str, runs: Sequence[tuple[int, FloatArray | None]]
    ) -> ModelLeakage:
        leakages = [
            compute_concept_leakage(bottleneck, concept_labels, labels, seed)
            for seed, bottleneck in runs
            if bottleneck is not None
        ]
        return ModelLeakage(
            model=name,
            title=title,
            score=MeanStd.from_values([leakage.score for leakage in leakages]),
            ceiling=MeanStd.from_values([leakage.ceiling for leakage in leakages]),
            control=name not in models,
        )

    scores = []
    for model in (model for model in models if model not in MODELS_WITHOUT_CONCEPTS):
        runs = run_trials(project, Trial(model), seeds, sample)
        bottlenecks = [(seed, result.reported_predictions.bottleneck) for seed, result in runs]
        scores.append(measure_leakage(model, format_model_title(project, model), bottlenecks))
    controls = {
        seed: build_leakage_controls(schema, concept_labels, labels, seed) for seed in seeds
    }
    for name in controls[seeds[0]]:
        scores.append(
            measure_leakage(name, name.capitalize(), [(s, controls[s][name]) for s in seeds])
        )
    return LeakageStudyResult(setup=project.build_setup(sample, seeds), scores=tuple(scores))


def _compute_curves(
    project: StudyProject,
    models: Sequence[str],
    seeds: Sequence[int],
    policies: Sequence[InterventionPolicy] = ("random",),
    expert_accuracies: Sequence[float] = (1.0,),
) -> InterventionStudyResult:
    schema, sample, mean_curves = project.schema, select_shared_sample(project, models), []
    concept_labels = encode_concept_labels(
        [example.annotation for example in sample.reported_examples], schema
    )
    labels = [example.label for example in sample.reported_examples]
    for model in (model for model in models if model not in MODELS_WITHOUT_CONCEPTS):
        runs = [
            (seed, result.reported_predictions.correctable)
            for seed, result in run_trials(project, Trial(model), seeds, sample)
        ]
        for expert_accuracy, policy in product(expert_accuracies, policies):
            curves = [
                compute_intervention_curve(
                    schema,
                    intervenable_model,
                    concept_labels,
                    labels,
                    policy,
                    expert_accuracy,
                    seed,
                )
                for seed, intervenable_model in runs
                if intervenable_model
            ]
            mean_curves.append(_average_curves(model, format_model_title(project, model), curves))
    return InterventionStudyResult(
        setup=project.build_setup(sample, seeds), traces=tuple(mean_curves)
    )


def _average_curves(
    model: str, title: str, curves: Sequence[InterventionAccuracyCurve]
) -> InterventionCurve:
    halfways = [curve.halfway for curve in curves if curve.halfway is not None]
    return InterventionCurve(
        model=model,
        title=title,
        policy=curves[0].policy,
        expert_accuracy=curves[0].expert_accuracy,
        accuracy=tuple(
            map(MeanStd.from_values, zip(*(curve.accuracy for curve in curves), strict=True))
        ),
        area=MeanStd.from_values([curve.area for curve in curves]),
        correctable_errors=MeanStd.from_values([curve.correctable_errors for curve in curves]),
        halfway=MeanStd.from_values(halfways) if len(halfways) == len(curves) else None,
    )
