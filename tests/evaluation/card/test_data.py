from dataclasses import replace

import pytest

from langcbm.concepts.schema import Schema
from langcbm.data.examples import Example
from langcbm.evaluation.card.data import collect_card_data
from langcbm.evaluation.card.performance import (
    build_class_section,
    build_description_section,
    build_subgroup_sections,
)
from langcbm.evaluation.card.subgroups import find_subgroup_columns
from langcbm.prediction import Prediction

SCHEMA = Schema.model_validate(
    {"groups": {"size": {"template": "It is {value}.", "values": ["small", "large"]}}}
)


def create_case(
    site,
    actual,
    label,
    status="scored",
    confidence=0.9,
    size="small",
    split="test",
    actual_size="small",
):
    example = Example(
        "row", "a.png", "", actual, split, {"size": actual_size}, None, {"Site": site}
    )
    return example, Prediction(status, "", label, confidence, f"It is {size}.", {"size": size})


@pytest.fixture(scope="module")
def card_data():
    cases = [
        *[create_case("North", "a", "a")] * 21,
        *[create_case("North", "a", "a", size="large", actual_size="large")] * 9,
        *[create_case("North", "b", "a", confidence=0.8, size="large")] * 9,
        create_case("North", "b", "a", "review", 0.99),
        *[create_case("South", "b", "b")] * 2,
    ]
    train = [
        create_case(site, "c", None, split="train")[0] for site in ["South"] * 3 + ["West"] * 5
    ]
    examples = [*train, *(example for example, _ in cases)]
    subgroup_columns = find_subgroup_columns(["site"], examples)
    return collect_card_data(SCHEMA, examples, "test", [p for _, p in cases], subgroup_columns, [])


def test_card_data_has_metrics_for_each_class(card_data):
    a, b, c = card_data.classes
    assert (a.label_accuracy.value, a.precision.value) == (1, 0.75)
    assert (b.label_accuracy.value, b.precision.value) == (2 / 12, 1)
    assert b.scored_share.value == 11 / 12
    assert (c.training_images, c.images, c.label_accuracy, c.precision) == (8, 0, None, None)


def test_subgroup_section_marks_small_and_unmeasured_subgroups(card_data):
    [section] = build_subgroup_sections(card_data)
    table, note, _ = section.blocks
    north, south, west = table.rows
    assert north[:3] == ["North", "0", "40"]
    assert (north[3][:5], north[4][:5]) == ("75.0%", "74.8%")  # F1 is (44 / 53 + 18 / 27) / 2
    assert south[:5] == ["South", "3", "2 †", "100.0% (34.2–100.0)", "–"]
    assert west == ["West", "5", "0 †", "–", "–", "–"]
    assert "too few" in note


def test_description_section_shows_scored_errors_first(card_data):
    rows = build_description_section(card_data).blocks[1].rows
    assert sorted(row[0][:8] for row in rows[:2]) == ["Right: a", "Right: b"]
    assert rows[2:] == [["Wrong: a, for b (scored, 80.0% sure)", "It is large.", "size: small"]] * 3


def test_class_section_shows_separate_count_for_precision(card_data):
    _, row_b, _ = build_class_section(card_data).blocks[0].rows
    assert (row_b[2], row_b[4]) == ("12 †", "100.0% (34.2–100.0), n = 2")


def test_macro_f1_and_precision_are_absent_with_one_observed_value():
    examples, predictions = zip(*[create_case("North", "a", "a")] * 40, strict=True)
    subgroup_columns = find_subgroup_columns(["site"], examples)
    card_data = collect_card_data(SCHEMA, examples, "test", predictions, subgroup_columns, [])
    assert card_data.subgroups["Site"][0].concept_macro_f1 is None
    assert card_data.classes[0].precision is None


def test_description_section_handles_no_correct_label_and_no_annotation():
    example, prediction = create_case("North", "a", "b")
    card_data = collect_card_data(
        SCHEMA, [replace(example, annotation={})], "test", [prediction], [], []
    )
    sentence, table = build_description_section(card_data).blocks
    assert sentence == "From the test split: 1 error, the most confident. No label is right."
    assert table.rows[0][2] == "Not annotated"
