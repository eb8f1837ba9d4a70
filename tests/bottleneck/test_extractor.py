import pytest
from hypothesis import given
from hypothesis import strategies as st

from langcbm.bottleneck import extractor
from langcbm.bottleneck.extractor import (
    EXTRACTOR_CONFIG_FILENAME,
    Extractor,
    FreeFormConfig,
    FreeFormMatcher,
)
from langcbm.bottleneck.extractor_graph import export_extractor
from langcbm.bottleneck.judge.judge import Judge
from langcbm.bottleneck.judge.settings import JudgeSettings
from langcbm.concepts.schema import Schema
from tests.strategies import annotations, schemas
from tests.tiny import SCHEMA


def extract(schema, text):
    return Extractor(export_extractor(schema), schema).extract([text])[0]


@given(st.data(), schemas())
def test_extract_recovers_annotation_in_any_order_case_and_spacing(data, schema):
    annotation = data.draw(annotations(schema))
    sentences = data.draw(
        st.permutations([c.sentence for c in schema.get_stated_concepts(annotation)])
    )
    text = data.draw(st.sampled_from([" ", "\n", "  \r\n"])).join(sentences)
    text = data.draw(st.sampled_from([str, str.upper, str.lower]))(text)
    extraction = extract(schema, text.replace(" ", data.draw(st.sampled_from([" ", "  ", "\xa0"]))))
    assert extraction.concepts == annotation
    assert set(extraction.unanswered) == schema.groups.keys() - annotation.keys()
    assert extraction.unmatched == extraction.contradicted == ()


@pytest.mark.parametrize(
    ("text", "concepts"),
    [
        ("The ground is light blue.", {"colour": "light blue"}),
        ("the ground is Light-Blue", {"colour": "light blue"}),
        ("The ground is navy.It has a bar.", {"colour": "blue", "bar": "yes"}),
        ("The ground is not blue.", {}),
        ("The ground isn't blue. The ground is not light blue.", {"colour": "light green"}),
        ("It doesn’t have a bar.", {"bar": "no"}),
        ("It has no red spot.", {}),
        ("It has no red spot. It has no yellow spot.", {"spots": ()}),
        ("It has no red spot. It has a yellow spot.", {"spots": ("yellow",)}),
        ("It has no spot.", {"spots": ()}),
        ("It has a red spot. It has a yelow spot.", {}),
        ("It has a red spot. It is pretty.", {"spots": ("red",)}),
        ("It has a bar. It has a bar.", {"bar": "yes"}),
        ("It has a bar?", {}),
        ("I doubt that the ground is blue.", {}),
        ("The ground is blue or green.", {}),
        ("", {}),
    ],
)
def test_extract_returns_stated_concepts(text, concepts):
    extraction = extract(SCHEMA, text)
    assert (extraction.concepts, extraction.contradicted) == (concepts, ())


@pytest.mark.parametrize(
    ("text", "group"),
    [
        ("The ground is blue. The ground is light blue.", "colour"),
        ("The ground is blue. The ground is not blue.", "colour"),
        ("It has a bar. It has no bar.", "bar"),
        ("It has a red spot. It has no spot.", "spots"),
    ],
)
def test_extract_reports_contradicted_group_without_value(text, group):
    extraction = extract(SCHEMA, text)
    assert (extraction.concepts, extraction.contradicted) == ({}, (group,))


def test_extract_reports_unmatched_statement():
    assert extract(SCHEMA, "It has a bar. It is pretty.").unmatched == ("It is pretty.",)


def test_extract_accepts_value_name_only_if_unambiguous():
    size = {"0": {"word": "big"}, "1": {"word": "small"}}
    shape = {"0": {"word": "round"}, "2": {"word": "oval"}}
    groups = {"size": size, "shape": shape}
    schema = Schema(groups={g: {"template": "It is {value}.", "values": groups[g]} for g in groups})
    extraction = extract(schema, "It is 0. It is 2.")
    assert (extraction.concepts, extraction.unmatched) == ({"shape": "2"}, ("It is 0.",))


def test_extractor_joins_concepts_by_name():
    reordered = Schema(groups=dict(reversed(SCHEMA.groups.items())))
    (extraction,) = Extractor(export_extractor(SCHEMA), reordered).extract(["It has no bar."])
    assert extraction.concepts == {"bar": "no"}


def test_free_form_matcher_bounds_its_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(extractor, "MATCH_CACHE_SIZE", 5)
    FreeFormConfig(placer=JudgeSettings(model="not needed")).write_json(
        tmp_path / EXTRACTOR_CONFIG_FILENAME
    )
    matcher, hedged = FreeFormMatcher(tmp_path, SCHEMA), [f"It may be {n}." for n in range(50)]

    assert matcher.match_statements(hedged) == dict.fromkeys(hedged, ())

    assert isinstance(matcher._matcher, Judge)
    assert (len(matcher._matcher.judgments), matcher._match_cached.cache_info().currsize) == (1, 5)
