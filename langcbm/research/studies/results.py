"""The result of each study, stored as JSON, and its summary metrics for MLflow and the terminal.

The report is rendered from these files alone. Accuracies are fractions from 0 to 1.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Literal, Self, get_args

from langcbm.scoring.metrics import Estimate, Metrics
from langcbm.serialization import StrictModel

HeldOutSplit = Literal["validation", "test"]
VlmComponent = Literal["vision", "connector", "language"]
SummaryMetric = Literal[
    "concept_macro_f1", "concept_accuracy", "label_accuracy", "balanced_accuracy"
]
SUMMARY_METRICS: tuple[SummaryMetric, ...] = get_args(SummaryMetric)
_SPLITS: tuple[HeldOutSplit, ...] = get_args(HeldOutSplit)


class MeanStd(StrictModel):
    """The mean and standard deviation of one metric over seeds."""

    mean: float
    deviation: float | None
    """The sample standard deviation, or None with one seed."""

    @classmethod
    def from_values(cls, values: Sequence[float]) -> Self:
        return cls(mean=fmean(values), deviation=stdev(values) if len(values) > 1 else None)


class RunCost(StrictModel):
    """The cost of one run when it was computed, whichever study computed it."""

    images_seen: int
    """The scheduled training images, with repeats. Early stopping can end training sooner."""
    training_cpu_seconds: float | None
    """None for an adapter that was copied from the project's pipeline."""
    reading_cpu_seconds: float
    classifier_images: int | None = None
    """How many training images a text model's classifier was fitted on."""


class SeedResult(StrictModel):
    """One model with one seed. Each metric has its bootstrap interval."""

    seed: int
    cost: RunCost
    validation: Metrics
    test: Metrics | None


class ModelResult(StrictModel):
    """One model over its seeds."""

    model: str
    """Its name in the `studies` settings."""
    title: str
    has_concepts: bool
    """If False, its concept metrics do not apply."""
    runs: tuple[SeedResult, ...]

    def get_estimates(self, split: HeldOutSplit, metric: SummaryMetric) -> list[Estimate]:
        """Return one estimate for each seed, or none if `split` or `metric` does not apply."""
        if metric.startswith("concept") and not self.has_concepts:
            return []
        measured = [metrics.upgrade() for run in self.runs if (metrics := getattr(run, split))]
        return [estimate for metrics in measured if (estimate := getattr(metrics, metric))]

    def compute_mean_std(self, split: HeldOutSplit, metric: SummaryMetric) -> MeanStd | None:
        values = [estimate.value for estimate in self.get_estimates(split, metric)]
        return MeanStd.from_values(values) if values else None


class StudySetup(StrictModel):
    """The size of a study. Every model in it is scored on the same images."""

    project: str
    base: str
    image_size: int
    seeds: tuple[int, ...]
    training_images: int
    """The whole training split. Each run's `cost` says how many it saw."""
    validation_images: int
    test_images: int
    split: HeldOutSplit
    """The reported split, on which curves and leakage scores are measured."""


class StudyResult(StrictModel):
    version: Literal[1, 2] = 2
    setup: StudySetup


class ModelComparisonResult(StudyResult):
    """Tables 1 and 2."""

    rows: tuple[ModelResult, ...]


class PromptSelectionResult(StudyResult):
    """Each row's `title` is a prompt. No run has test metrics."""

    rows: tuple[ModelResult, ...]
    chosen: str
    """The prompt with the highest mean concept macro-F1."""


class CorruptionPoint(StrictModel):
    share: float
    """The fraction of the training annotations that was replaced by noise."""
    row: ModelResult


class CorruptionResult(StudyResult):
    """Figure 5."""

    points: tuple[CorruptionPoint, ...]


class InterventionCurve(StrictModel):
    """Label accuracy after correcting 0, 1, 2... groups of each image."""

    model: str
    title: str
    policy: str
    expert_accuracy: float
    accuracy: tuple[MeanStd, ...]
    area: MeanStd
    correctable_errors: MeanStd | None = None
    """The gain in correct labels with every group corrected; may be negative."""
    halfway: MeanStd | None = None
    """The corrections per image that fix half of those. None if any seed never reaches that."""


class InterventionStudyResult(StudyResult):
    """Figures 2 and 4, and the study of policies and noisy experts."""

    traces: tuple[InterventionCurve, ...]


class LayerChange(StrictModel):
    """The Frobenius norm of what an adapter adds to one layer's weights."""

    model: str
    title: str
    part: VlmComponent
    norms: tuple[MeanStd, ...]
    """By layer, from the input. The connector counts as one."""


class WeightChangeResult(StudyResult):
    """Figure 3."""

    changes: tuple[LayerChange, ...]


class RereadingResult(StudyResult):
    """Half of each image's groups are corrected, and the rows differ in how the rest are read.

    The concept metrics cover only the uncorrected groups.
    """

    rows: tuple[ModelResult, ...]


class ModelLeakage(StrictModel):
    model: str
    title: str
    score: MeanStd
    ceiling: MeanStd | None = None
    """The maximum score of any model on these images."""
    control: bool = False
    """Whether this is a positive or negative control, which shows that the score discriminates."""


class LeakageStudyResult(StudyResult):
    scores: tuple[ModelLeakage, ...]


class StudyResultSet(StrictModel):
    """Every study's result by its stage name. None if the study has not been run."""

    table1: ModelComparisonResult | None = None
    table2: ModelComparisonResult | None = None
    prompts: PromptSelectionResult | None = None
    figure2: InterventionStudyResult | None = None
    figure3: WeightChangeResult | None = None
    figure4: InterventionStudyResult | None = None
    figure5: CorruptionResult | None = None
    policies: InterventionStudyResult | None = None
    rereading: RereadingResult | None = None
    leakage: LeakageStudyResult | None = None

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Read the `<study>.json` files that exist in `directory`."""
        return cls(
            **{
                study: get_args(field.annotation)[0].read_json(file)
                for study, field in cls.model_fields.items()
                if (file := directory / f"{study}.json").exists()
            }
        )


def summarize_study(result: StudyResult) -> dict[str, MeanStd]:
    """Return the headline metrics of `result` by name."""
    return {name: mean_std for name, mean_std in _iter_summary_metrics(result) if mean_std}


def _iter_summary_metrics(result: StudyResult) -> Iterator[tuple[str, MeanStd | None]]:
    match result:
        case ModelComparisonResult() | RereadingResult():
            for row in result.rows:
                yield from _iter_row_metrics(row.model, row)
        case PromptSelectionResult():
            for index, row in enumerate(result.rows):
                yield from _iter_row_metrics(f"prompt-{index}", row)
        case CorruptionResult():
            for point in result.points:
                yield from _iter_row_metrics(
                    f"{point.row.model}.corrupted-{point.share:g}", point.row
                )
        case InterventionStudyResult():
            for curve in result.traces:
                name = f"{curve.model}.{curve.policy}.expert-{curve.expert_accuracy:g}"
                yield f"{name}.area", curve.area
                yield f"{name}.halfway", curve.halfway
        case WeightChangeResult():
            for change in result.changes:
                mean = MeanStd.from_values([norm.mean for norm in change.norms]).mean
                yield f"{change.model}.{change.part}.mean_norm", MeanStd.from_values([mean])
        case LeakageStudyResult():
            for leakage in result.scores:
                yield f"{leakage.model}.leakage", leakage.score
                yield "leakage_ceiling", leakage.ceiling


def _iter_row_metrics(name: str, row: ModelResult) -> Iterator[tuple[str, MeanStd | None]]:
    for split in _SPLITS:
        for metric in SUMMARY_METRICS:
            yield f"{name}.{split}.{metric}", row.compute_mean_std(split, metric)
