"""Convert each study's result into a table of formatted cells for the report."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Self

from langcbm.research.studies.results import (
    SUMMARY_METRICS,
    CorruptionResult,
    HeldOutSplit,
    InterventionCurve,
    InterventionStudyResult,
    LeakageStudyResult,
    MeanStd,
    ModelComparisonResult,
    ModelResult,
    PromptSelectionResult,
    RereadingResult,
    SummaryMetric,
    VlmComponent,
    WeightChangeResult,
)

METRIC_TITLES: dict[SummaryMetric, str] = {
    "concept_macro_f1": "Concept macro-F1",
    "concept_accuracy": "Concept accuracy",
    "label_accuracy": "Label accuracy",
    "balanced_accuracy": "Balanced accuracy",
}
COMPONENT_TITLES: dict[VlmComponent, str] = {
    "vision": "Vision tower",
    "connector": "Connector",
    "language": "Language model",
}


@dataclass(frozen=True, slots=True)
class TableCell:
    """A formatted value. Cells with a `ranking_value` are ranked within their column."""

    text: str = "–"
    uncertainty_text: str = ""
    ranking_value: float | None = None
    bar_fraction: float | None = None
    """From 0 to 1."""
    is_best: bool = False

    @classmethod
    def from_mean_std(cls, mean_std: MeanStd | None, digits: int, scale: float = 1) -> Self:
        if mean_std is None:
            return cls()
        uncertainty_text = (
            "" if mean_std.deviation is None else f"± {scale * mean_std.deviation:.{digits}f}"
        )
        return cls(f"{scale * mean_std.mean:.{digits}f}", uncertainty_text)

    @classmethod
    def from_fraction(cls, mean_std: MeanStd) -> Self:
        cell = cls.from_mean_std(mean_std, digits=1, scale=100)
        # Rank by the rounded value, so that cells with equal text are marked equally.
        return replace(cell, ranking_value=float(cell.text))

    @classmethod
    def from_model_result(
        cls, row: ModelResult, split: HeldOutSplit, metric: SummaryMetric
    ) -> Self:
        """Show the standard deviation over seeds, or the bootstrap interval of a single run."""
        mean_std = row.compute_mean_std(split, metric)
        if mean_std is None:
            return cls()
        cell = replace(cls.from_fraction(mean_std), bar_fraction=mean_std.mean)
        estimate = row.get_estimates(split, metric)[0]
        uncertainty_text = (
            cell.uncertainty_text or f"({100 * estimate.low:.1f}–{100 * estimate.high:.1f})"
        )
        # The study's footer gives the split's size, which blank annotations do not count towards.
        if estimate.count and estimate.count < getattr(row.runs[0], split).images:
            uncertainty_text += f", n = {estimate.count:,}"
        return replace(cell, uncertainty_text=uncertainty_text)


@dataclass(frozen=True, slots=True)
class TableRow:
    name: str
    cells: Sequence[TableCell]
    note: str = ""
    section: str = ""
    """A heading for this row and the following rows with the same value."""


@dataclass(frozen=True, slots=True)
class StudyTable:
    column_names: Sequence[str]
    """The first is the header of the row names."""
    rows: Sequence[TableRow]

    def mark_best_cells(self) -> Self:
        """Mark each column's maximum, unless all its values are equal."""
        columns = zip(*(row.cells for row in self.rows), strict=True)
        ranks = [
            {cell.ranking_value for cell in column if cell.ranking_value is not None}
            for column in columns
        ]

        def mark_row(row: TableRow) -> TableRow:
            pairs = zip(row.cells, ranks, strict=True)
            cells = [
                replace(c, is_best=len(values) > 1 and c.ranking_value == max(values))
                for c, values in pairs
            ]
            return replace(row, cells=cells)

        return replace(self, rows=[mark_row(row) for row in self.rows])


def build_model_table(result: ModelComparisonResult) -> StudyTable:
    return _build_metric_table("Model", result.rows, result.setup.split)


def build_prompt_table(result: PromptSelectionResult) -> StudyTable:
    table = _build_metric_table("Prompt", result.rows, result.setup.split)
    rows = [replace(row, note="chosen") if row.name == result.chosen else row for row in table.rows]
    return replace(table, rows=rows)


def build_rereading_table(result: RereadingResult) -> StudyTable:
    return _build_metric_table("The other groups", result.rows, result.setup.split)


def format_images_seen(rows: Sequence[ModelResult]) -> str:
    """Format as `3,200` or `800 to 3,200`. Return an empty string if no row was trained."""
    image_counts = sorted({run.cost.images_seen for row in rows for run in row.runs} - {0})
    return " to ".join(f"{count:,}" for count in image_counts[:1] + image_counts[1:][-1:])


def build_cost_table(rows: Sequence[ModelResult]) -> StudyTable:
    images = ["Images seen in training", "Images for the classifier"]
    column_names = ["", "Runs", *images, "Training, CPU minutes", "Reading, CPU minutes"]
    return StudyTable(column_names, [TableRow(row.title, _build_cost_cells(row)) for row in rows])


def build_curve_table(result: InterventionStudyResult) -> StudyTable:
    rows = [TableRow(curve.title, _build_step_cells(curve)) for curve in result.traces]
    return StudyTable(["Model", *_build_step_column_names(result)], rows).mark_best_cells()


def build_policy_table(result: InterventionStudyResult) -> StudyTable:
    """No cell is marked best, since a user can choose neither the oracle nor the expert."""
    rows = [
        TableRow(
            format_policy_name(curve),
            [*_build_step_cells(curve), TableCell.from_mean_std(curve.halfway, 2)],
            "",
            format_expert_name(curve),
        )
        for curve in sorted(result.traces, key=lambda curve: -curve.expert_accuracy)
    ]
    return StudyTable(["Policy", *_build_step_column_names(result), "Halfway"], rows)


def build_weight_change_table(result: WeightChangeResult) -> StudyTable:
    means = {(c.title, c.part): fmean(norm.mean for norm in c.norms) for c in result.changes}
    components = [
        component
        for component in COMPONENT_TITLES
        if any(change.part == component for change in result.changes)
    ]
    rows = [
        TableRow(
            title,
            [
                TableCell(f"{means[title, p]:.4f}") if (title, p) in means else TableCell()
                for p in components
            ],
        )
        for title in dict.fromkeys(change.title for change in result.changes)
    ]
    return StudyTable(
        ["Mean over layers", *(COMPONENT_TITLES[component] for component in components)], rows
    )


def build_corruption_table(result: CorruptionResult) -> StudyTable:
    fractions = sorted({point.share for point in result.points})
    cells = {
        (point.row.title, point.share): TableCell.from_model_result(
            point.row, result.setup.split, "label_accuracy"
        )
        for point in result.points
    }
    rows = [
        TableRow(title, [cells.get((title, fraction), TableCell()) for fraction in fractions])
        for title in dict.fromkeys(point.row.title for point in result.points)
    ]
    return StudyTable(
        ["Label accuracy", *(f"{100 * fraction:g}% noise" for fraction in fractions)], rows
    )


def build_leakage_table(result: LeakageStudyResult) -> StudyTable:
    """A full bar is the ceiling, which is tiny if the concepts nearly determine the class."""
    rows = []
    for leakage in result.scores:
        score, ceiling = (
            TableCell.from_mean_std(mean_std, 2, scale=100)
            for mean_std in (leakage.score, leakage.ceiling)
        )
        if leakage.ceiling and leakage.ceiling.mean > 0:
            score = replace(score, bar_fraction=leakage.score.mean / leakage.ceiling.mean)
        rows.append(TableRow(leakage.title, [score, ceiling], "control" if leakage.control else ""))
    return StudyTable(["Model", "Leakage, %", "Most possible, %"], rows)


def format_policy_name(curve: InterventionCurve) -> str:
    return curve.policy.replace("-", " ").capitalize()


def format_expert_name(curve: InterventionCurve) -> str:
    if curve.expert_accuracy == 1:
        return "Expert always right"
    return f"Expert {100 * curve.expert_accuracy:g}% right"


def _build_metric_table(
    column_name: str, rows: Sequence[ModelResult], split: HeldOutSplit
) -> StudyTable:
    return StudyTable(
        [column_name, *(METRIC_TITLES[metric] for metric in SUMMARY_METRICS)],
        [
            TableRow(
                r.title,
                [TableCell.from_model_result(r, split, metric) for metric in SUMMARY_METRICS],
            )
            for r in rows
        ],
    ).mark_best_cells()


def _build_cost_cells(row: ModelResult) -> list[TableCell]:
    """Return the cost cells, averaged over the row's runs."""
    costs = [run.cost for run in row.runs]
    return [
        TableCell(str(len(costs))),
        _build_mean_cell([cost.images_seen for cost in costs], digits=0),
        _build_mean_cell([cost.classifier_images for cost in costs], digits=0),
        _build_mean_cell([cost.training_cpu_seconds for cost in costs], digits=1, unit=60),
        _build_mean_cell([cost.reading_cpu_seconds or None for cost in costs], digits=1, unit=60),
    ]


def _build_mean_cell(values: Sequence[float | None], digits: int, unit: float = 1) -> TableCell:
    defined_values = [value for value in values if value is not None]
    return (
        TableCell(f"{fmean(defined_values) / unit:,.{digits}f}") if defined_values else TableCell()
    )


def _select_steps(curve: InterventionCurve) -> list[int]:
    """Return the correction counts that a table shows: none, one, half and all."""
    group_count = len(curve.accuracy) - 1
    return sorted({0, 1, group_count // 2, group_count})


def _build_step_cells(curve: InterventionCurve) -> list[TableCell]:
    return [
        *(TableCell.from_fraction(curve.accuracy[n]) for n in _select_steps(curve)),
        TableCell.from_fraction(curve.area),
    ]


def _build_step_column_names(result: InterventionStudyResult) -> list[str]:
    return [
        *(f"{n} corrected" for curve in result.traces[:1] for n in _select_steps(curve)),
        "Area",
    ]
