import pytest

from langcbm.concepts.schema import Schema
from langcbm.data.examples import Example
from langcbm.evaluation.comparison import compare_predictions
from langcbm.prediction import Prediction

SCHEMA = Schema.model_validate(
    {"groups": {"size": {"template": "It is {value}.", "values": ["small", "large"]}}}
)
EXAMPLES = [Example("row", "a.png", "", "a", "validation", {"size": "small"})] * 200


def predict_correctly_on(rows):
    return [Prediction("scored", label="a" if row in rows else "b") for row in range(200)]


def test_paired_interval_detects_gain_despite_overlapping_intervals():
    paired = compare_predictions(
        SCHEMA, EXAMPLES, predict_correctly_on(range(110)), predict_correctly_on(range(100))
    )
    gain = paired.differences["label_accuracy"]

    assert paired.ours.label_accuracy.low < paired.theirs.label_accuracy.value
    assert gain.value == pytest.approx(0.05)
    assert 0.01 < gain.low < gain.high < 0.09
    assert (paired.only_ours_right, paired.only_theirs_right) == (10, 0)


def test_same_gain_on_disjoint_images_is_not_significant():
    paired = compare_predictions(
        SCHEMA, EXAMPLES, predict_correctly_on(range(90, 200)), predict_correctly_on(range(100))
    )
    assert paired.differences["label_accuracy"].low < 0


def test_gain_on_three_images_is_not_significant_and_absent_metric_has_no_difference():
    paired = compare_predictions(
        SCHEMA, EXAMPLES[:3], predict_correctly_on(range(3))[:3], predict_correctly_on(())[:3]
    )
    gain = paired.differences["label_accuracy"]
    assert (gain.value, gain.count) == (1, 3)
    assert gain.low < 0
    assert "concept_macro_f1" not in paired.differences
