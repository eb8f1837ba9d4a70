"""Rendering of reports: autoescaped HTML templates, and charts that are equal on every machine."""

import base64
import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import matplotlib.style
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from matplotlib.axes import Axes
from matplotlib.figure import Figure


def render_template(package: str, template: str, /, **values: object) -> str:
    """Render `template`, a file of `package` that may extend `page.html.jinja`."""
    templates = Environment(
        loader=ChoiceLoader([PackageLoader(package, ""), PackageLoader("langcbm", "")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template(template).render(values)


@dataclass(frozen=True)
class ChartSeries:
    """One curve, with a shaded band from `low` to `high` if they are given."""

    name: str
    x: Sequence[float]
    y: Sequence[float]
    low: Sequence[float] = ()
    high: Sequence[float] = ()


@contextmanager
def use_chart_style() -> Iterator[None]:
    """Draw and save figures inside this block."""
    # The user's matplotlibrc must not change the bytes, and `$` in a class name is not math text.
    style = matplotlib.style.context(["default", {"text.parse_math": False}])
    with style, warnings.catch_warnings():
        # A script that the bundled font lacks shows as boxes; the tables have the exact names.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


def plot_series(axes: Axes, series_list: Sequence[ChartSeries]) -> None:
    handles = []
    for series in series_list:
        handles += axes.plot(series.x, series.y, marker="o", markersize=3)
        if len(series.low):
            colour = handles[-1].get_color()
            axes.fill_between(
                series.x, series.low, series.high, color=colour, alpha=0.12, linewidth=0
            )
    axes.legend(handles, [series.name for series in series_list], frameon=False)
    axes.grid(color="#eceef2")


def render_chart_png(figure: Figure) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=120, bbox_inches="tight", metadata={"Software": None})
    return content.getvalue()


def render_chart_svg(figure: Figure) -> str:
    """An `<svg>` element. Its text stays text, so the browser's fonts draw every script."""
    content = io.StringIO()
    no_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    with matplotlib.style.context({"svg.fonttype": "none", "svg.hashsalt": "langcbm"}):
        figure.savefig(content, format="svg", metadata=no_metadata)
    return "<svg" + content.getvalue().partition("<svg")[2]


def to_png_data_uri(png: bytes) -> str:
    """A PNG file as the `src` of an `<img>`."""
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"
