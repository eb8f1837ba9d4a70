"""Write the studies' HTML report, with an inline SVG plot for each study that has one.

The prose is in report.html.jinja. The plot functions must run inside `use_chart_style`.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from textwrap import fill

from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from langcbm.reporting import (
    ChartSeries,
    plot_series,
    render_chart_svg,
    render_template,
    use_chart_style,
)
from langcbm.research.studies import report_tables
from langcbm.research.studies.report_tables import (
    COMPONENT_TITLES,
    METRIC_TITLES,
    format_expert_name,
    format_policy_name,
)
from langcbm.research.studies.results import (
    CorruptionResult,
    InterventionStudyResult,
    MeanStd,
    StudyResultSet,
    WeightChangeResult,
)

_MAX_PANELS_PER_ROW = 3
_LEGEND_WIDTH = 26
_ZOOM_ACCURACY_RANGE = 0.15


def write_study_report(results: StudyResultSet, path: Path) -> None:
    """Write the report. A study that has not been run keeps its section, marked as missing."""
    plot_functions = (plot_curves, plot_policies, plot_weight_change, plot_corruption)
    with use_chart_style():
        html = render_template(
            "langcbm.research.studies",
            "report.html.jinja",
            results=dict(results),
            tables=report_tables,
            plots={function.__name__: function for function in plot_functions},
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(html, encoding="utf-8")


def plot_curves(result: InterventionStudyResult) -> str:
    lines = [_build_series(t.title, range(len(t.accuracy)), t.accuracy) for t in result.traces]
    best = max((min(line.y) for line in lines), default=0)
    leaders = [line for line in lines if min(line.y) >= best - _ZOOM_ACCURACY_RANGE]
    panels = {"": lines}
    if 1 < len(leaders) < len(lines):  # a weak model compresses the others' scale
        panels = {"All": lines, "The leaders, close up": leaders}
    return _render_panels(
        panels, "Groups corrected", METRIC_TITLES["label_accuracy"], has_shared_scale=False
    )


def plot_policies(result: InterventionStudyResult) -> str:
    panels = defaultdict(list)
    for curve in sorted(result.traces, key=lambda curve: -curve.expert_accuracy):
        line = _build_series(format_policy_name(curve), range(len(curve.accuracy)), curve.accuracy)
        panels[format_expert_name(curve)].append(line)
    return _render_panels(panels, "Mean corrections per image", METRIC_TITLES["label_accuracy"])


def plot_weight_change(result: WeightChangeResult) -> str:
    """The connector is a single point, so only the table has it."""
    panels = defaultdict(list)
    for change in result.changes:
        if change.part != "connector":
            layers = range(1, len(change.norms) + 1)
            panels[COMPONENT_TITLES[change.part]].append(
                _build_series(change.title, layers, change.norms)
            )
    return _render_panels(panels, "Layer, from the input", "Norm of the change", is_percent=False)


def plot_corruption(result: CorruptionResult) -> str:
    panels = defaultdict(list)
    for metric in ("label_accuracy", "concept_macro_f1"):
        by_model: defaultdict[str, dict[float, MeanStd]] = defaultdict(dict)
        for point in sorted(result.points, key=lambda point: point.share):
            if mean_std := point.row.compute_mean_std(result.setup.split, metric):
                by_model[point.row.title][100 * point.share] = mean_std
        for title, mean_stds in by_model.items():
            panels[METRIC_TITLES[metric]].append(
                _build_series(title, list(mean_stds), list(mean_stds.values()))
            )
    return _render_panels(panels, "Training annotations replaced by noise, %", "")


def _build_series(name: str, x: Sequence[float], mean_stds: Sequence[MeanStd]) -> ChartSeries:
    """Build a series, with a band of one standard deviation if there are several seeds."""
    means = [mean_std.mean for mean_std in mean_stds]
    if all(mean_std.deviation is None for mean_std in mean_stds):
        return ChartSeries(name, x, means)
    low, high = ([s.mean + sign * (s.deviation or 0) for s in mean_stds] for sign in (-1, 1))
    return ChartSeries(name, x, means, low, high)


def _format_percent_tick(fraction: float, _: float) -> str:
    """Format a tick. Ticks above 100%, which a margin or a band can reach, get no label."""
    return f"{round(100 * fraction, 4):g}%" if round(fraction, 6) <= 1 else ""


def _render_panels(
    panels: Mapping[str, Sequence[ChartSeries]],
    x_label: str,
    y_label: str,
    *,
    is_percent: bool = True,
    has_shared_scale: bool = True,
) -> str:
    """Render `panels` side by side. Each series name has one style and one legend entry."""
    if not any(panels.values()):
        return ""
    names = list(dict.fromkeys(line.name for lines in panels.values() for line in lines))
    column_count = min(len(panels), _MAX_PANELS_PER_ROW)
    row_count = -(-len(panels) // column_count)
    height = max((4.2 if column_count == 1 else 3.4) * row_count, 0.3 * len(names))
    figure = Figure(figsize=(9.8, height), layout="constrained")
    handles: dict[str, Artist] = {}
    for index, (title, lines) in enumerate(panels.items()):
        shared_axes = figure.axes[0] if index and has_shared_scale else None
        axes = figure.add_subplot(row_count, column_count, index + 1, sharey=shared_axes)
        style_indices = [names.index(line.name) for line in lines]
        axes.set_prop_cycle(
            color=[colormaps["tab10"](style % 10) for style in style_indices],
            # Curves often coincide, so vary the line style to keep both visible.
            linestyle=[("-", "--", ":")[style % 3] for style in style_indices],
        )
        plot_series(axes, lines)
        axes.legend_ = None
        handles |= {line.name: artist for line, artist in zip(lines, axes.lines, strict=True)}
        axes.set_title(title, fontsize=10)
        axes.set(xlabel=x_label, ylabel="" if index % column_count else y_label)
        axes.tick_params(labelleft=index % column_count == 0 or not has_shared_scale)
        axes.spines[["top", "right"]].set_visible(False)
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        if is_percent:
            axes.yaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10]))
            axes.yaxis.set_major_formatter(_format_percent_tick)
    if not is_percent:
        figure.axes[0].set_ylim(bottom=0)
    labels = [fill(name, _LEGEND_WIDTH) for name in handles]
    figure.legend(handles.values(), labels, loc="outside right center", frameon=False)
    return render_chart_svg(figure)
