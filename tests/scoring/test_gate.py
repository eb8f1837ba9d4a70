from pathlib import Path

import pytest
from scipy.stats import binom

from langcbm.concepts.schema import Schema
from langcbm.data.examples import Example
from langcbm.errors import LangCBMError
from langcbm.evaluation.metrics import compute_metrics
from langcbm.prediction import Prediction
from langcbm.scoring.gate import (
    GateSettings,
    find_champion_failures,
    find_failing_classes,
    find_threshold_failures,
)
from langcbm.scoring.metrics import Estimate

YES_NO = {"kind": "yes-no", "template": "It is {value}.", "values": ["odd", "plain"]}
ANY_OF = {
    "kind": "any-of",
    "template": "It has {value}.",
    "values": ["dots", *(f"mark {number}" for number in range(9))],
    "none": "It is bare.",
}


def metrics(truths, answers, group=YES_NO):
    """Each truth and answer is a label and the group's value. An answer of None is silence."""
    examples = [Example("row", "a.png", "", label, "validation", {"g": v}) for label, v in truths]
    predictions = [
        Prediction("scored", label=answer[0], concepts={"g": answer[1]})
        if answer
        else Prediction("review")
        for answer in answers
    ]
    return compute_metrics(Schema.model_validate({"groups": {"g": group}}), examples, predictions)


SICK, WELL = ("sick", "odd"), ("well", "plain")
TRUTHS = [SICK] * 50 + [WELL] * 50


@pytest.mark.parametrize("rare", [1, 30, 50])
@pytest.mark.parametrize(
    ("group", "sick", "well"), [(YES_NO, SICK, WELL), (ANY_OF, ("sick", ("dots",)), ("well", ()))]
)
def test_gate_fails_constant_predictors_and_passes_a_correct_model(rare, group, sick, well):
    truths = [sick] * rare + [well] * (100 - rare)
    shipped = GateSettings.from_params("gate", Path(__file__).parents[2] / "params.yaml")
    for settings in (GateSettings(), shipped):
        assert find_threshold_failures(metrics(truths, truths, group), settings) == ()
        for answer in (well, None):
            first, second, *_ = find_threshold_failures(
                metrics(truths, [answer] * 100, group), settings
            )
            assert first.startswith("Concept macro-F1 is")
            assert second.startswith("Balanced accuracy is")


def test_gate_failure_states_the_value_and_threshold():
    assert find_threshold_failures(metrics(TRUTHS, [WELL] * 100), GateSettings()) == (
        "Concept macro-F1 is 33.33%, below the floor of 60.00%.",
        "Balanced accuracy is 50.00%, below the floor of 60.00%.",
        "Sensitivity is below the floor of 10.00% (gate.min_class_sensitivity) "
        "for 'sick' (0 of 50 found).",
    )


def test_gate_fails_a_single_class_validation_split():
    truths = [WELL] * 5 + [("well", "odd")] * 4
    perfect = metrics(truths, truths)
    [failure] = find_threshold_failures(perfect, GateSettings())
    assert "every validation image (9) is of the class 'well'" in failure
    assert find_threshold_failures(perfect, GateSettings(min_balanced_accuracy=0)) == ()


def test_absent_macro_f1_fails_its_threshold_but_not_the_champion_comparison():
    truths = [WELL, ("sick", "plain")] * 5
    perfect = metrics(truths, truths)
    [failure] = find_threshold_failures(perfect, GateSettings())
    assert failure.startswith("Concept macro-F1 cannot be measured")
    assert find_threshold_failures(perfect, GateSettings(min_concept_macro_f1=0)) == ()
    assert find_champion_failures(perfect, perfect, GateSettings()) == ()


def test_zero_class_sensitivity_fails_under_the_default_threshold():
    others = [(label, value) for label in "abcd" for value in ["odd", "plain"] * 25]
    missed = metrics([("basophil", "odd")] * 14 + others, [("a", "odd")] * 14 + others)
    version_1 = {"min_concept_macro_f1": 0.6, "min_balanced_accuracy": 0.6, "champion_margin": 0}
    [failure] = find_threshold_failures(missed, GateSettings.parse(version_1, "params.yaml"))
    assert "'basophil' (0 of 14 found)" in failure
    assert find_threshold_failures(missed, GateSettings(min_class_sensitivity=0)) == ()


@pytest.fixture(scope="module")
def is_class_failing():
    base = metrics(TRUTHS, TRUTHS)

    def is_class_failing(hit_count, image_count, class_count, floor):
        others = dict.fromkeys(map(str, range(class_count - 1)), base.label_accuracy)
        estimate = Estimate(value=hit_count / image_count, low=0, high=1, count=image_count)
        update = {"sensitivity_by_class": {**others, "weak": estimate}}
        return "weak" in find_failing_classes(base.model_copy(update=update), floor)

    return is_class_failing


@pytest.mark.parametrize(
    ("hit_count", "image_count", "class_count", "floor", "expected"),
    [
        (0, 2, 2, 0.1, False),
        (0, 7, 5, 0.1, False),
        (0, 8, 5, 0.1, True),
        (0, 12, 200, 0.1, False),
        (0, 13, 200, 0.1, True),
        (1, 14, 5, 0.1, True),
        (10, 100, 5, 0.1, False),
        (4000, 5000, 5, 0.9, True),
        (13, 14, 5, 1, True),
    ],
)
def test_class_sensitivity_fails_only_with_enough_images(
    is_class_failing, hit_count, image_count, class_count, floor, expected
):
    assert is_class_failing(hit_count, image_count, class_count, floor) == expected


@pytest.mark.parametrize("class_count", [2, 5, 200])
@pytest.mark.parametrize("floor", [0.1, 0.8])
def test_class_sensitivity_false_failure_rate_is_at_most_1_percent(
    is_class_failing, class_count, floor
):
    for image_count in (1, 2, 6, 14, 30):
        failing = [
            hit_count
            for hit_count in range(image_count + 1)
            if is_class_failing(hit_count, image_count, class_count, floor)
        ]
        assert class_count * binom.pmf(failing, image_count, (1 + floor) / 2).sum() <= 0.01


def test_champion_comparison_allows_exactly_the_margin():
    champion = metrics(TRUTHS, TRUTHS)
    model = metrics(TRUTHS, [("well", "odd")] * 2 + TRUTHS[2:])
    assert find_champion_failures(champion, champion, GateSettings()) == ()
    assert find_champion_failures(champion, model, GateSettings()) == ()
    assert find_champion_failures(model, champion, GateSettings(champion_margin=0.02)) == ()
    assert find_champion_failures(model, champion, GateSettings(champion_margin=0.01)) == (
        "Label accuracy is 98.00%, below the champion's 100.00% by more than the margin of 1.00%.",
    )


def test_champion_comparison_fails_lower_macro_f1_at_equal_accuracy():
    model = metrics(TRUTHS, [("sick", "plain"), *TRUTHS[1:]])
    [failure] = find_champion_failures(model, metrics(TRUTHS, TRUTHS), GateSettings())
    assert failure.startswith("Concept macro-F1 is 99.00%")


def test_gate_settings_reject_a_threshold_above_1():
    with pytest.raises(LangCBMError, match=r"min_balanced_accuracy.*got 60"):
        GateSettings.parse({"min_balanced_accuracy": 60}, "params.yaml")
