import html
import re

from hypothesis import given
from hypothesis import strategies as st

from langcbm.evaluation.card.document import (
    CardSection,
    ModelCard,
    escape_markdown,
    render_card_markdown,
)


@given(st.text(st.characters(min_codepoint=32, max_codepoint=126) | st.sampled_from("\n細é¨")))
def test_escape_markdown_preserves_text_and_removes_markup(text):
    assert html.unescape(escape_markdown(text)) == " ".join(text.split())
    assert not set(re.sub(r"&#\d+;", "", escape_markdown(text))) & set("<>&|*_`[]\\#!~@\n")


@given(st.lists(st.integers(0, 400), max_size=6), st.integers(400, 2000))
def test_render_markdown_shows_or_lists_each_section_and_is_idempotent(lengths, limit):
    sections = [CardSection(f"Part {n}", ["x" * length]) for n, length in enumerate(lengths)]
    card = ModelCard("cells/1", True, CardSection("Passed", []), sections)
    text = render_card_markdown(card, "link", str, "A note.", limit)

    assert len(text) <= limit
    assert text.startswith("A note.")
    assert all(text.count(section.title) == 1 for section in sections)
    assert render_card_markdown(card, "link", str, text, limit) == text
