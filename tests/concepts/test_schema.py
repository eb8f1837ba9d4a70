import numpy as np
import pytest

from langcbm import LangCBMError
from langcbm.concepts.schema import Group, Schema
from langcbm.files import PACKAGE_DATA_DIRECTORY

SIZE = "size: {template: 'It is {value}.', values: [big, small]}"
ONE_OF = Group(template="It is {value}.", values=["a", "b", "c"])
ANY_OF = Group(kind="any-of", template="It has {value}.", values=["a", "b", "c"], none="No.")


def load_schema(tmp_path, groups, header=""):
    path = tmp_path / "concepts.yaml"
    path.write_text(f"{header}\ngroups:\n" + "".join(f"  {group}\n" for group in groups))
    return Schema.load(path)


def test_load_keeps_value_names_as_strings(tmp_path):
    schema = load_schema(
        tmp_path, ["g: {template: 'It is {value}.', values: [007, 1.0, no, true, null]}"]
    )
    assert list(schema.groups["g"].values) == ["007", "1.0", "no", "true", "null"]


def test_load_treats_yaml_null_as_missing(tmp_path):
    group = "g: {template: 'It is {value}.', none: ~, values: {a: {word: null}, b: null}}"
    schema = load_schema(tmp_path, [group], header="list_lead:")
    assert [schema.format_description({"g": value}) for value in "ab"] == ["It is a.", "It is b."]


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (
            [SIZE, "age: {template: 'it is  {value}.', values: [BIG, old]}"],
            "size=big and age=BIG share the sentence",
        ),
        (
            ["g: {template: 'It is {value}.', values: {a: {synonyms: [b]}, b: {}}}"],
            "g=a and g=b share the sentence",
        ),
        (
            ["g: {template: 'It is.', values: [a, b]}"],
            r"groups\.g: .* must contain \{value\} exactly once",
        ),
        (["g: {template: 'It is {value}.', phrasings: [It is.], values: [a, b]}"], "must contain"),
        (["g: {template: 'It is {value}', values: [a, b]}"], "must end in a full stop"),
        (["g: {template: 'Look. It is {value}.', values: [a, b]}"], "must be a single statement"),
        (["g: {template: 'It is {value}.', values: [a, a]}"], "listed twice"),
        (["g: {template: 'It is {value}.', values: [a]}"], "at least two values"),
        (["g: {kind: any-of, template: 'It is {value}.', values: [a]}"], "needs a `none` sentence"),
        (["g: {kind: yes-no, template: 'It is {value}.', values: [a, b, c]}"], "has two values"),
        (["g: {values: [a, b]}"], "`a` needs a `sentence`"),
        (["g: {templat: x, values: [a, b]}"], r"groups\.g\.templat: unknown key"),
        ([SIZE, SIZE], "duplicate key"),
        (["g: [unclosed"], "Cannot read .*concepts.yaml"),
    ],
)
def test_load_rejects_invalid_schema_with_cause(tmp_path, groups, message):
    with pytest.raises(LangCBMError, match=message):
        load_schema(tmp_path, groups)


def test_format_description_omits_unknown_group_and_states_none(tmp_path):
    spots = "spots: {kind: any-of, template: 'It has {value}.', none: It is plain., values: [a, b]}"
    schema = load_schema(tmp_path, [SIZE, spots])
    assert schema.format_description({}) == ""
    assert schema.format_description({"spots": ()}) == "It is plain."
    assert (
        schema.format_description({"spots": ("a", "b"), "size": "big"})
        == "It is big. It has a. It has b."
    )


def test_list_lead_formats_description_as_one_sentence(tmp_path):
    group = "X: {kind: yes-no, values: {1: {sentence: X}, 0: {sentence: not X}}}"
    groups = [group.replace("X", name) for name in ("black", "furry")]
    schema = load_schema(tmp_path, groups, header="list_lead: This animal is")
    text = schema.format_description({"black": "0", "furry": "1"})
    assert text == "This animal is not black, furry."
    assert schema.split_statements(text) == ["not black", "furry"]


@pytest.mark.parametrize(
    ("group", "raw_value", "message"),
    [
        ("colour", "big", "no group 'colour'. Groups: size"),
        ("size", "huge", "no value 'huge'. Values: big, small"),
        ("size", 3, "no value '3'"),
        ("size", ["big", "small"], "exactly one value"),
    ],
)
def test_parse_value_error_lists_allowed_values(tmp_path, group, raw_value, message):
    with pytest.raises(LangCBMError, match=message):
        load_schema(tmp_path, [SIZE]).parse_value(group, raw_value)


def test_wbcatt_schema_has_published_size():
    schema = Schema.load(PACKAGE_DATA_DIRECTORY / "pipelines/presets/wbcatt/concepts.yaml")
    assert (len(schema.groups), len(schema.concepts)) == (11, 31)


def test_cub_schema_has_published_size():
    schema = Schema.load(PACKAGE_DATA_DIRECTORY / "pipelines/presets/cub/concepts.yaml")
    assert (len(schema.groups), sum(c.value is not None for c in schema.concepts)) == (28, 112)


def test_select_value_takes_argmax_or_values_above_threshold():
    scores = {"a": 0.6, "b": 0.5, "c": 0.9}
    assert ONE_OF.select_value(scores, threshold=0.95) == "c"
    assert ANY_OF.select_value(scores, threshold=0.5) == ("a", "c")
    assert ANY_OF.select_value(scores, threshold=0.95) == ()


def test_compute_probabilities_applies_softmax_or_sigmoid_without_overflow():
    logits = np.array([np.log([1, 3, 4]), [1000, -1000, 0]])
    with np.errstate(over="raise"):
        softmax, sigmoid = (group.compute_probabilities(logits) for group in (ONE_OF, ANY_OF))
    np.testing.assert_allclose(softmax, [[1 / 8, 3 / 8, 4 / 8], [1, 0, 0]])
    np.testing.assert_allclose(sigmoid, [[1 / 2, 3 / 4, 4 / 5], [1, 0, 1 / 2]])


def test_expand_outcomes_appends_complements_only_for_any_of():
    probabilities = np.array([[0.25, 0.75, 0]])
    assert ONE_OF.expand_outcomes(probabilities).tolist() == [[0.25, 0.75, 0]]
    assert ANY_OF.expand_outcomes(probabilities).tolist() == [[0.25, 0.75, 0, 0.75, 0.25, 1]]


@pytest.mark.parametrize(
    ("group", "predicted", "expected", "is_correct"),
    [
        (ONE_OF, "a", "a", [True]),
        (ONE_OF, "a", "b", [False]),
        (ONE_OF, None, "b", [False]),
        (ANY_OF, ("a", "b"), ("a",), [True, False, True]),
        (ANY_OF, (), (), [True, True, True]),
        (ANY_OF, None, (), [False, False, False]),
    ],
)
def test_compare_values_returns_one_result_per_decision(group, predicted, expected, is_correct):
    assert group.compare_values(predicted, expected) == is_correct
