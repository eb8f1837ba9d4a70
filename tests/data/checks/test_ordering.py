import itertools
import random

import pytest
from scipy.stats import binom

from langcbm.bottleneck.extractor import Extractor
from langcbm.bottleneck.extractor_graph import export_extractor
from langcbm.concepts.schema import Schema
from langcbm.data.checks.targets import ORDER_SIGNIFICANCE_LEVEL, check_ordering, measure_ordering
from langcbm.data.examples import Example
from langcbm.data.targets import SftTargetSettings, TargetSettings, verbalize_examples

SHAPES = {
    "two groups": {"one_of_count": 2},
    "mixed": {"one_of_count": 3, "has_any_of": True},
    "list": {"one_of_count": 3, "has_any_of": True, "list_lead": "It shows"},
    "one any-of group": {"one_of_count": 0, "has_any_of": True},
    "long": {"one_of_count": 20},
}
FRACTIONS = {"sentences": 0.0, "one-pass": 0.75}


def build_extractor(one_of_count, has_any_of=False, list_lead=None):
    suffix = "" if list_lead else "."
    groups = {
        f"g{n}": {"template": f"Part {n} is {{value}}{suffix}", "values": ["pale", "dark"]}
        for n in range(one_of_count)
    }
    if has_any_of:
        groups["marks"] = {
            "kind": "any-of",
            "template": f"It has {{value}}{suffix}",
            "values": ["dots", "rods", "rings", "webs"],
            "none": f"It is bare{suffix}",
        }
    schema = Schema.model_validate({"list_lead": list_lead, "groups": groups})
    return Extractor(export_extractor(schema), schema), schema


def sample_texts(
    schema, row_count, *, order="random", layout="sentences", seed=0, blank_probability=0.0
):
    rng = random.Random(seed)

    def sample_value(group):
        if group.is_multi_label:
            return tuple(value for value in group.values if rng.random() < 0.6)
        return rng.choice(list(group.values))

    annotations = [
        {
            name: sample_value(group)
            for name, group in schema.groups.items()
            if rng.random() >= blank_probability
        }
        for _ in range(row_count)
    ]
    examples = [Example(str(n), "", "", "a", "train", a) for n, a in enumerate(annotations)]
    settings = TargetSettings(order=order, epochs=1, seed=seed)
    sft = SftTargetSettings(layout=layout, validation_images=1, seed=seed)
    return [target.text for target in verbalize_examples(examples, schema, settings, sft)]


def move_group_first(schema, text, group_index):
    statements = schema.split_statements(text)
    prefix = f"Part {group_index} "
    return schema.join_statements(sorted(statements, key=lambda s: not s.startswith(prefix)))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("layout", "seed_count"), [("sentences", 200), ("one-pass", 60)])
def test_measure_ordering_has_no_false_positive_over_many_seeds(shape, layout, seed_count):
    extractor, schema = build_extractor(**SHAPES[shape])
    min_p_values = []
    for seed in range(seed_count):
        row_count = [3, 30, 100][seed % 3]
        texts = sample_texts(schema, row_count, layout=layout, seed=seed, blank_probability=0.2)
        ordering = measure_ordering(extractor, schema, texts, FRACTIONS[layout])
        min_p_values.append(min(ordering.p_values.values(), default=1))
    assert min(min_p_values) >= ORDER_SIGNIFICANCE_LEVEL
    assert sum(p_value < 0.05 for p_value in min_p_values) <= 0.05 * seed_count


def test_check_ordering_passes_on_table_large_enough_to_expose_biased_expectation():
    extractor, schema = build_extractor(12, has_any_of=True)
    texts = sample_texts(schema, 8000, blank_probability=0.4)
    ordering = measure_ordering(extractor, schema, texts)
    assert check_ordering(ordering, fixed_order=False).outcome == "passed"


def test_measure_ordering_expectations_are_exact_over_all_permutations():
    extractor, schema = build_extractor(2, has_any_of=True)
    texts = []
    for marks in ({}, {"marks": ("dots",)}, {"marks": ("dots", "rods", "webs")}):
        description = schema.format_description({"g0": "pale", "g1": "dark", **marks})
        permutations = list(itertools.permutations(schema.split_statements(description)))
        texts += map(schema.join_statements, permutations)
        texts += [description] * 3 * len(permutations)
    ordering = measure_ordering(extractor, schema, texts, 0.75)
    assert ordering.schema_order_count.observed == 3 * (2 + 6 + 120) + 3
    assert len(ordering.p_values) == 2 + 3 * (5 + 2)
    for count in ordering.p_values:
        assert count.observed == pytest.approx(count.expected), count.event


@pytest.mark.parametrize("order", ["random", "fixed"])
def test_check_ordering_fails_when_schema_order_fraction_is_not_as_intended(order):
    extractor, schema = build_extractor(5)
    ordering = measure_ordering(extractor, schema, sample_texts(schema, 100, order=order), 0.75)
    (finding,) = check_ordering(ordering, fixed_order=False).findings
    assert finding.startswith("a whole target is in the schema's order")
    assert finding.endswith("in 100, where the intended mix gives about 75")


def test_check_ordering_fails_when_remainder_is_not_shuffled():
    extractor, schema = build_extractor(11)
    texts = sample_texts(schema, 200, order="fixed")
    texts[::4] = [move_group_first(schema, text, 5) for text in sample_texts(schema, 50)]
    check = check_ordering(measure_ordering(extractor, schema, texts, 0.75), fixed_order=False)
    assert check.findings[0].startswith("g5 comes first 50 times in 50")


@pytest.mark.parametrize("shape", SHAPES)
def test_check_ordering_fails_on_30_fixed_rows_unless_fixed_order_is_set(shape):
    extractor, schema = build_extractor(**SHAPES[shape])
    ordering = measure_ordering(extractor, schema, sample_texts(schema, 30, order="fixed"))
    assert check_ordering(ordering, fixed_order=False).outcome == "failed"
    assert check_ordering(ordering, fixed_order=True).outcome == "skipped"


@pytest.mark.parametrize(("row_count", "stride"), [(30, 1), (2000, 10)])
def test_check_ordering_names_group_that_is_often_first(row_count, stride):
    extractor, schema = build_extractor(11)
    texts = sample_texts(schema, row_count)
    texts[::stride] = [move_group_first(schema, text, 5) for text in texts[::stride]]
    check = check_ordering(measure_ordering(extractor, schema, texts), fixed_order=False)
    assert check.findings[0].startswith("g5 comes first")


def test_check_ordering_fails_on_rotated_order_with_uniform_positions():
    extractor, schema = build_extractor(5)
    statements = map(schema.split_statements, sample_texts(schema, 50, order="fixed"))
    rotated = [schema.join_statements(s[n % 5 :] + s[: n % 5]) for n, s in enumerate(statements)]
    check = check_ordering(measure_ordering(extractor, schema, rotated), fixed_order=False)
    assert check.findings == (
        "neighbouring sentences keep the schema's order 160 times in 200, "
        "where a shuffle gives about 100",
    )


def test_check_ordering_skips_single_sentence_targets():
    extractor, schema = build_extractor(1)
    ordering = measure_ordering(extractor, schema, sample_texts(schema, 30, order="fixed"))
    assert check_ordering(ordering, fixed_order=False).outcome == "skipped"


def test_most_significant_has_smallest_tail_when_adjusted_p_values_tie_at_one():
    def compute_tail(count):
        null = binom(count.trials, count.expected / count.trials)
        return min(null.cdf(count.observed), null.sf(count.observed - 1))

    extractor, schema = build_extractor(5)
    orderings = [
        measure_ordering(extractor, schema, sample_texts(schema, 40, seed=seed))
        for seed in range(8)
    ]
    tied = [ordering for ordering in orderings if set(ordering.p_values.values()) == {1}]
    assert tied
    for ordering in tied:
        assert compute_tail(ordering.most_significant) == min(map(compute_tail, ordering.p_values))


def test_most_significant_has_largest_z_score_when_p_values_underflow():
    extractor, schema = build_extractor(11)
    texts = [
        move_group_first(schema, text, group_index)
        for group_index, copy_count in ((0, 60), (5, 90))
        for text in sample_texts(schema, 40) * copy_count
    ]
    ordering = measure_ordering(extractor, schema, texts)
    assert ordering.most_significant.event == "g5 comes first"
    assert sum(p_value == 0 for p_value in ordering.p_values.values()) > 1
