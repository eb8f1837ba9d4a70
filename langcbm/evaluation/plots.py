"""Write the evaluation plots, as CSV for `dvc plots` and as PNG for MLflow and the card.

They are the confusion matrix, the reliability diagram, the risk-coverage curve and the intervention
curves, which are also summarized as metrics.
"""

from __future__ import annotations

import csv
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from langcbm.bottleneck.abstention import RiskCoverageCurve
from langcbm.concepts.schema import Schema
from langcbm.evaluation.intervention_curves import InterventionAccuracyCurve
from langcbm.evaluation.metrics import (
    ReliabilityBins,
    iter_concept_confidence_pairs,
    iter_label_confidence_pairs,
)
from langcbm.prediction import Prediction
from langcbm.reporting import ChartSeries, plot_series, render_chart_png, use_chart_style
from langcbm.tables.formulas import escape_formula

if TYPE_CHECKING:
    from langcbm.data.examples import Example


_WITHHELD_LABEL = "(withheld)"

_MAX_CLASSES_WITH_COUNTS = 20
_MAX_TICK_LABELS = 250
_MAX_NAME_LENGTH = 32


def write_evaluation_plots(
    schema: Schema,
    examples: Sequence[Example],
    predictions: Sequence[Prediction],
    output_directory: Path,
) -> None:
    """Write the confusion, reliability and risk-coverage plots, each as CSV and PNG."""
    labels = [
        (example.label, _WITHHELD_LABEL if prediction.label is None else prediction.label)
        for example, prediction in zip(examples, predictions, strict=True)
    ]
    label_bins = ReliabilityBins.from_confidence_pairs(
        iter_label_confidence_pairs(examples, predictions)
    )
    concept_bins = ReliabilityBins.from_confidence_pairs(
        chain.from_iterable(
            iter_concept_confidence_pairs(schema, g, examples, predictions) for g in schema.groups
        )
    )
    output_directory.mkdir(parents=True, exist_ok=True)
    write_plot_csv(output_directory / "labels.csv", ("actual", "predicted"), labels)
    bins = zip(
        label_bins.confidence.round(4),
        label_bins.accuracy.round(4),
        label_bins.bin_counts,
        strict=True,
    )
    write_plot_csv(output_directory / "reliability.csv", ("confidence", "accuracy", "count"), bins)
    risk = RiskCoverageCurve.from_predictions([example.label for example in examples], predictions)
    points = np.column_stack([risk.confidence, risk.coverage, risk.risk]).round(4).tolist()
    write_plot_csv(
        output_directory / "risk_coverage.csv", ("confidence", "coverage", "risk"), points
    )

    with use_chart_style():
        (output_directory / "confusion.png").write_bytes(render_chart_png(_plot_confusion(labels)))
        (output_directory / "reliability.png").write_bytes(
            render_chart_png(_plot_reliability(label_bins, concept_bins))
        )
        (output_directory / "risk_coverage.png").write_bytes(
            render_chart_png(_plot_risk_coverage(risk))
        )


def write_intervention_curves(
    curves: Sequence[InterventionAccuracyCurve], output_directory: Path
) -> None:
    steps = range(len(curves[0].accuracy))
    rows = ([step, *(round(curve.accuracy[step], 4) for curve in curves)] for step in steps)
    write_plot_csv(
        output_directory / "interventions.csv",
        ["corrections", *map(get_intervention_order, curves)],
        rows,
    )
    with use_chart_style():
        figure = Figure(figsize=(5.2, 3.4))
        axes = figure.subplots()
        plot_series(
            axes,
            [
                ChartSeries(f"In {get_intervention_order(c)} order", steps, c.accuracy)
                for c in curves
            ],
        )
        axes.set(title="Correcting concepts", ylabel="Label accuracy")
        axes.set_xlabel("Groups checked for each image, on average")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        (output_directory / "interventions.png").write_bytes(render_chart_png(figure))


def compute_intervention_metrics(
    curves: Sequence[InterventionAccuracyCurve], split: str
) -> dict[str, float]:
    """Return the curves' summary metrics, or none if `split` has no concept annotations."""
    if not curves[0].corrections[-1]:
        return {}
    metrics = {"after_all": curves[0].accuracy[-1]}
    for curve in curves:
        curve_metrics = {
            "after_one": curve.accuracy[1],
            "area": curve.area,
            "halfway": curve.halfway,
        }
        metrics |= {
            f"{get_intervention_order(curve)}.{key}": v
            for key, v in curve_metrics.items()
            if v is not None
        }
    return {f"{split}.intervention.{name}": round(value, 4) for name, value in metrics.items()}


def get_intervention_order(curve: InterventionAccuracyCurve) -> str:
    """Return `random` or `guided`, so that keys stay comparable if the guided policy changes."""
    return "random" if curve.policy == "random" else "guided"


def write_plot_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerows(map(escape_formula, row) for row in chain([header], rows))


def _plot_confusion(labels: Sequence[tuple[str, str]]) -> Figure:
    """Plot the confusion matrix, normalized by row so that a rare class's errors are visible."""
    classes = sorted(set(chain.from_iterable(labels)) - {_WITHHELD_LABEL})
    index = {name: position for position, name in enumerate([*classes, _WITHHELD_LABEL])}
    counts = np.zeros((len(index), len(index)), int)
    for actual, predicted in labels:
        counts[index[actual], index[predicted]] += 1
    counts = counts[:-1] if counts[:, -1].any() else counts[:-1, :-1]
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)

    with_counts = len(classes) <= _MAX_CLASSES_WITH_COUNTS
    inches = max(3.5, 0.55 * len(classes)) if with_counts else min(5 + 0.11 * len(classes), 32)
    figure = Figure(figsize=(inches * 1.2, inches))
    axes = figure.subplots()
    image = axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
    figure.colorbar(image, label="Share of the actual class", format=PercentFormatter(1))
    axes.set(title="Labels", xlabel="Predicted", ylabel="Actual")

    names = [n if len(n) <= _MAX_NAME_LENGTH else f"{n[: _MAX_NAME_LENGTH - 1]}…" for n in index]
    step, size = 1 + len(classes) // _MAX_TICK_LABELS, 10 if with_counts else 6
    rows, columns = (range(0, length, step) for length in counts.shape)
    axes.set_yticks(rows, [names[row] for row in rows], fontsize=size)
    axes.set_xticks(columns, [names[column] for column in columns], fontsize=size, rotation=90)
    if with_counts:
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if fractions[row, column] > 0.5 else "black" if count else "silver"
            axes.text(column, row, str(count), color=colour, ha="center", va="center", fontsize=9)
    return figure


def _plot_risk_coverage(curve: RiskCoverageCurve) -> Figure:
    figure = Figure(figsize=(5.2, 3.4))
    axes = figure.subplots()
    axes.plot(curve.coverage, curve.risk)
    axes.set(title="Risk and coverage", xlim=(0, 1), ylabel="Share of those labels that is wrong")
    axes.set_xlabel("Share of images answered, most confident first")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    return figure


def _plot_reliability(label_bins: ReliabilityBins, concept_bins: ReliabilityBins) -> Figure:
    figure = Figure(figsize=(7.4, 3.4))
    left, right = figure.subplots(1, 2, sharey=True)
    _draw_reliability(left, label_bins, "Label")
    _draw_reliability(right, concept_bins, "Concepts, all groups pooled")
    left.set_ylabel("Share that is right")
    figure.supxlabel("Stated probability (larger dots hold more answers)", fontsize=10, y=-0.03)
    return figure


def _draw_reliability(axes: Axes, bins: ReliabilityBins, title: str) -> None:
    axes.set(title=title, xlim=(-0.04, 1.04), ylim=(-0.04, 1.04))
    axes.plot([0, 1], [0, 1], color="silver", linestyle="--")
    if not bins.bin_counts.size:
        axes.text(0.5, 0.6, "No probabilities", ha="center", backgroundcolor="white")
        return
    axes.scatter(
        bins.confidence, bins.accuracy, s=8 + 250 * bins.bin_counts / bins.bin_counts.max()
    )
