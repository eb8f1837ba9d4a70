"""Synthetic results of every study."""

from langcbm.research.studies import results
from langcbm.scoring.metrics import Estimate, Metrics


def build_metrics(value):
    estimates = {
        name: Estimate(value=value, low=value - 0.02, high=value + 0.01)
        for name, field in Metrics.model_fields.items()
        if field.annotation in (Estimate, Estimate | None)
    }
    return Metrics(
        images=100,
        f1_by_group={},
        sensitivity_by_class={},
        label_calibration_error=None,
        concept_calibration_error=None,
        **estimates,
    )


def build_model_result(title, *values, has_concepts=True):
    """Build one run for each of `values`. Its validation metrics are half of its test metrics."""
    cost = results.RunCost(images_seen=3200, training_cpu_seconds=None, reading_cpu_seconds=90)
    runs = [
        results.SeedResult(
            seed=seed, cost=cost, validation=build_metrics(value / 2), test=build_metrics(value)
        )
        for seed, value in enumerate(values)
    ]
    return results.ModelResult(model=title, title=title, has_concepts=has_concepts, runs=runs)


def build_setup(**changes):
    sizes = {"training_images": 6169, "validation_images": 300, "test_images": 500}
    defaults = {"project": "cells", "base": "a/vlm", "image_size": 192, "seeds": (0, 1), **sizes}
    return results.StudySetup(**{**defaults, "split": "test", **changes})


def build_curve(title, start, decay=0.8, policy="random", expert_accuracy=1.0, group_count=11):
    means = [
        expert_accuracy - (expert_accuracy - start) * decay**step for step in range(group_count + 1)
    ]
    return results.InterventionCurve(
        model=title,
        title=title,
        policy=policy,
        expert_accuracy=expert_accuracy,
        accuracy=[results.MeanStd(mean=mean, deviation=0.003) for mean in means],
        area=results.MeanStd.from_values([sum(means) / len(means)]),
        correctable_errors=results.MeanStd.from_values([41]),
        halfway=results.MeanStd.from_values([4 * decay]) if expert_accuracy == 1 else None,
    )


def build_result_set(names):
    """Build every study's result, for models or prompts called `names`."""
    setup = build_setup(project=names[0], base=names[-1])
    starts = {name: 0.9 - 0.013 * index for index, name in enumerate(names)}
    rows = [build_model_result(name, start, start + 0.01) for name, start in starts.items()]
    curves = results.InterventionStudyResult(
        setup=setup, traces=[build_curve(name, start) for name, start in starts.items()]
    )
    decays = {"random": 0.85, "uncertainty": 0.6, "expected-change": 0.45, "oracle": 0.2}
    changes = [
        results.LayerChange(
            model=name,
            title=name,
            part=part,
            norms=[
                results.MeanStd.from_values([(1 + layer / 9) / (1 + index)])
                for layer in range(layers)
            ],
        )
        for index, name in enumerate(names[:3])
        for part, layers in {"vision": 12, "connector": 1, "language": 30}.items()
    ]
    points = [
        results.CorruptionPoint(
            share=fraction, row=build_model_result(name, starts[name] * (1 - 0.7 * fraction**2))
        )
        for name in names[:2]
        for fraction in (0, 0.25, 0.5, 0.75, 1)
    ]
    scores = [
        results.ModelLeakage(
            model=name,
            title=name,
            score=results.MeanStd.from_values([index / 20, index / 21]),
            ceiling=results.MeanStd.from_values([0.6]),
            control=name == names[-1],
        )
        for index, name in enumerate(names)
    ]
    policies = [
        build_curve(names[0], 0.8, decay, policy, expert_accuracy)
        for expert_accuracy in (1, 0.9, 0.7)
        for policy, decay in decays.items()
    ]
    return results.StudyResultSet(
        table1=results.ModelComparisonResult(setup=setup, rows=rows),
        table2=results.ModelComparisonResult(setup=setup, rows=rows[:5]),
        prompts=results.PromptSelectionResult(
            setup=setup.model_copy(update={"split": "validation"}), rows=rows[:3], chosen=names[0]
        ),
        figure2=curves,
        figure3=results.WeightChangeResult(setup=setup, changes=changes),
        figure4=results.InterventionStudyResult(setup=setup, traces=curves.traces[:3]),
        figure5=results.CorruptionResult(setup=setup, points=points),
        policies=results.InterventionStudyResult(setup=setup, traces=policies),
        rereading=results.RereadingResult(setup=setup, rows=rows[:2]),
        leakage=results.LeakageStudyResult(setup=setup, scores=scores),
    )
