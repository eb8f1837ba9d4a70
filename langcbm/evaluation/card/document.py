"""The model card's document structure, its number formats, and its two renderers.

Every string in a `ModelCard` is plain text. It is rendered as Markdown for a version's description
in MLflow's UI, or as one HTML file with the plots embedded.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from langcbm.reporting import render_template, to_png_data_uri
from langcbm.scoring.metrics import Estimate

MISSING_METRIC_TEXT = "–"
_START_MARKER = "<!-- Model card: write your own notes above this line -->"
_END_MARKER = "<!-- End of card -->"
# The UI puts no space around cells and tables, and trims a cell that ends in a space.
_CELL_PADDING = "\N{EM SPACE}\N{WORD JOINER}"
# The UI links bare addresses and @names, and draws :emoji:, even after a backslash. So special
# characters become character references, except where they cannot start any markup.
_SPECIAL_CHARACTER_PATTERN = re.compile(
    r"""[^\w ,;'"%/?().:+\-] | _ | ^[+\-](?![0-9]) | ^[0-9]+(?=[.)]\ ) | (?<=www)\. | :(?!\ |$)""",
    re.VERBOSE | re.IGNORECASE,
)


@dataclass(frozen=True)
class CardTable:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class CardPlot:
    filename: str
    """A PNG file in the evaluation's plot directory."""
    caption: str


CardBlock = str | CardTable | CardPlot


@dataclass(frozen=True)
class CardSection:
    title: str
    blocks: Sequence[CardBlock]


@dataclass(frozen=True)
class ModelCard:
    model_label: str
    has_passed_gate: bool
    gate_result: CardSection
    sections: Sequence[CardSection]
    """In order of importance for the promotion decision."""
    is_gate_relaxed: bool = False
    """Whether a gate setting was less strict than its default."""


def render_card_markdown(
    card: ModelCard,
    full_card: str,
    plot_url: Callable[[str], str],
    previous_description: str,
    limit: int,
) -> str:
    """Return `previous_description` with its card replaced, keeping the user's notes around it.

    A section that would exceed `limit` characters is listed by title only. If the notes leave no
    room even for that, only the gate result's title and `full_card` are written.
    """
    before, _, rest = previous_description.partition(_START_MARKER)
    after = rest.partition(_END_MARKER)[2]

    def insert_between_notes(*parts: str) -> str:
        return "\n\n".join(
            [before.rstrip(), _START_MARKER, *parts, _END_MARKER, after.strip()]
        ).strip()

    def render_page(included: Sequence[str], omitted: Sequence[CardSection]) -> str:
        titles = "; ".join(escape_markdown(section.title) for section in omitted)
        note = [f"**Only in the full card, for lack of room:** {titles}."] if omitted else []
        return insert_between_notes(
            _render_section(card.gate_result, plot_url, "##"), full_card, *note, *included
        )

    texts = [_render_section(section, plot_url, "###") for section in card.sections]
    if len(full_text := render_page(texts, [])) <= limit:
        return full_text
    included: list[str] = []
    omitted: list[CardSection] = []
    for index, (section, text) in enumerate(zip(card.sections, texts, strict=True)):
        if len(render_page([*included, text], [*omitted, *card.sections[index + 1 :]])) <= limit:
            included.append(text)
        else:
            omitted.append(section)
    shortest = insert_between_notes(f"## {escape_markdown(card.gate_result.title)}", full_card)
    return next(
        (text for text in (render_page(included, omitted), shortest) if len(text) <= limit),
        previous_description,
    )


def render_card_html(card: ModelCard, plot_directory: Path) -> str:
    plot_uris = {
        file.name: to_png_data_uri(file.read_bytes()) for file in plot_directory.glob("*.png")
    }
    return render_template(
        "langcbm.evaluation.card", "card.html.jinja", card=card, plot_uris=plot_uris
    )


def escape_markdown(text: str) -> str:
    return _SPECIAL_CHARACTER_PATTERN.sub(
        lambda match: "".join(f"&#{ord(c)};" for c in match[0]), " ".join(text.split())
    )


def _render_section(section: CardSection, plot_url: Callable[[str], str], level: str) -> str:
    blocks = (_render_block(block, plot_url) for block in section.blocks)
    return "\n\n".join([f"{level} {escape_markdown(section.title)}", *blocks])


def _render_block(block: CardBlock, plot_url: Callable[[str], str]) -> str:
    match block:
        case CardTable(header, rows):
            cells = [
                [escape_markdown(cell) + _CELL_PADDING for cell in row] for row in (header, *rows)
            ]
            header_line, *body = (f"|{'|'.join(row)}|" for row in cells)
            return "\n".join([header_line, "|--" * len(header) + "|", *body, "", "<p></p>"])
        case CardPlot(file, caption):
            return f"![{escape_markdown(caption)}]({plot_url(file)})"
        case _:
            return escape_markdown(block)


def format_percent(fraction: float | None) -> str:
    """Format `fraction` so that only exactly 0 and 1 are shown as 0% and 100%."""
    if fraction is None:
        return MISSING_METRIC_TEXT
    text = f"{fraction:.1%}"
    return {"0.0%": "<0.1%", "100.0%": ">99.9%"}.get(text, text) if 0 < fraction < 1 else text


def format_with_interval(estimate: Estimate | None) -> str:
    """Format the value and its interval. The zero-width intervals of version 1 are omitted."""
    if estimate is None:
        return MISSING_METRIC_TEXT
    interval = f" ({min(100 * estimate.low, 99.9):.1f}–{max(100 * estimate.high, 0.1):.1f})"
    return format_percent(estimate.value) + (interval if estimate.low < estimate.high else "")


def format_estimate(estimate: Estimate | None) -> str:
    """Format as `98.6% (97.7–99.3), n = 1,030`."""
    return append_count(format_with_interval(estimate), estimate.count if estimate else None)


def append_count(text: str, image_count: int | None) -> str:
    return f"{text}, n = {image_count:,}" if image_count else text


def format_points(difference: float) -> str:
    """Format in percentage points, with enough digits that only 0 reads as 0."""
    points = round(100 * difference, 4)
    return f"{points:+.1g}" if 0 < abs(points) < 0.1 else f"{points:+z.1f}"


def format_setting(fraction: float) -> str:
    return f"{100 * fraction:g}%"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
