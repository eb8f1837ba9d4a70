import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn.metrics import accuracy_score, f1_score, recall_score

from langcbm.concepts.schema import Schema
from langcbm.data.examples import Example
from langcbm.errors import LangCBMError
from langcbm.evaluation.metrics import compute_metrics, resample_metrics
from langcbm.prediction import Prediction
from langcbm.scoring.metrics import Estimate

SIZES, MARKS = ["small", "medium", "large"], ["dots", "rods", "rings"]
SCHEMA = Schema.model_validate(
    {
        "groups": {
            "size": {"template": "It is {value}.", "values": SIZES},
            "marks": {
                "kind": "any-of",
                "template": "It has {value}.",
                "values": MARKS,
                "none": "It is unmarked.",
            },
        }
    }
)


def create_example(label="a", patient=None, **annotation):
    return Example("row", "image.png", "hash", label, "test", annotation, patient)


def create_prediction(label="a", confidence=None, probabilities=None, **concepts):
    return Prediction(
        "scored",
        label=label,
        confidence=confidence,
        concepts=concepts,
        probabilities=probabilities or {},
    )


ANNOTATIONS = st.fixed_dictionaries(
    {},
    optional={
        "size": st.sampled_from(SIZES),
        "marks": st.sets(st.sampled_from(MARKS)).map(lambda s: tuple(m for m in MARKS if m in s)),
    },
)
ROWS = st.tuples(st.sampled_from("abc"), ANNOTATIONS, st.sampled_from([*"abcd", None]), ANNOTATIONS)


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.lists(ROWS, min_size=1, max_size=25))
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_metrics_agree_with_scikit_learn(rows):
    metrics = compute_metrics(
        SCHEMA,
        [create_example(label, **annotation) for label, annotation, _, _ in rows],
        [create_prediction(label, **concepts) for _, _, label, concepts in rows],
    )

    def get_outcome(mark, concepts):
        return "silent" if "marks" not in concepts else "yes" if mark in concepts["marks"] else "no"

    def compute_f1_by_outcome(pairs):
        true, predicted = zip(*pairs, strict=True)
        return f1_score(true, predicted, labels=sorted(set(true)), average=None).tolist()

    sizes = [(t["size"], a.get("size", "silent")) for _, t, _, a in rows if "size" in t]
    marks = [
        [(get_outcome(m, t), get_outcome(m, a)) for _, t, _, a in rows if "marks" in t]
        for m in MARKS
    ]
    f1 = {}
    for group, decisions in {"size": [sizes], "marks": marks}.items():
        if varying := [pairs for pairs in decisions if len({true for true, _ in pairs}) > 1]:
            f1[group] = np.mean([f for pairs in varying for f in compute_f1_by_outcome(pairs)])
    assert {name: f.value for name, f in metrics.f1_by_group.items()} == pytest.approx(f1)
    if f1:
        assert metrics.concept_macro_f1.value == pytest.approx(np.mean(list(f1.values())))
    else:
        assert metrics.concept_macro_f1 is None
    if sizes or marks[0]:
        decisions = zip(*sizes, *marks[0], *marks[1], *marks[2], strict=True)
        exact_matches = [
            annotation.items() <= concepts.items()
            for _, annotation, _, concepts in rows
            if annotation
        ]
        assert metrics.concept_accuracy.value == pytest.approx(accuracy_score(*decisions))
        assert metrics.whole_vector_match.value == pytest.approx(np.mean(exact_matches))

    actual, predicted = [row[0] for row in rows], [row[2] or "withheld" for row in rows]
    recall = recall_score(actual, predicted, labels=sorted(set(actual)), average=None)
    assert metrics.label_accuracy.value == pytest.approx(accuracy_score(actual, predicted))
    if len(recall) > 1:
        assert metrics.balanced_accuracy.value == pytest.approx(recall.mean())
    else:
        assert metrics.balanced_accuracy is None
    assert list(metrics.sensitivity_by_class) == sorted(set(actual))
    assert [s.value for s in metrics.sensitivity_by_class.values()] == pytest.approx(recall)


def test_blank_annotation_is_excluded_and_missing_prediction_is_incorrect():
    examples = [create_example(size="small"), create_example(size="large"), create_example()]
    metrics = compute_metrics(
        SCHEMA,
        examples,
        [create_prediction(size="small"), create_prediction(None), create_prediction(size="small")],
    )
    assert metrics.concept_accuracy.value == metrics.whole_vector_match.value == 0.5
    assert (metrics.concept_macro_f1.value, metrics.concept_macro_f1.count) == (0.5, 2)
    assert metrics.label_accuracy.value == pytest.approx(2 / 3)
    assert list(metrics.f1_by_group) == ["size"]


def test_missing_prediction_differs_from_empty_any_of_value():
    examples, marked = (
        [create_example(marks=()), create_example(marks=("dots",))],
        create_prediction(marks=("dots",)),
    )
    assert (
        compute_metrics(
            SCHEMA, examples, [create_prediction(marks=()), marked]
        ).concept_macro_f1.value
        == 1
    )
    assert (
        compute_metrics(SCHEMA, examples, [create_prediction(), marked]).concept_macro_f1.value
        == 0.5
    )


def test_split_without_annotations_has_no_concept_metrics():
    metrics = compute_metrics(SCHEMA, [create_example()], [create_prediction()])
    assert (metrics.concept_macro_f1, metrics.concept_accuracy) == (None, None)
    assert metrics.whole_vector_match is None
    assert metrics.unmeasured_groups == ("size", "marks")


@pytest.mark.parametrize("marks", [(), ("dots",)])
def test_group_with_one_observed_value_is_excluded_from_macro_f1(marks):
    examples = [create_example(size=size, marks=marks) for size in ["small", "large"] * 10]
    metrics = compute_metrics(SCHEMA, examples, [create_prediction(size="small", marks=marks)] * 20)
    assert metrics.concept_macro_f1 == metrics.f1_by_group["size"]
    assert metrics.concept_macro_f1.value == pytest.approx(1 / 3)
    assert metrics.unmeasured_groups == ("marks",)


def test_always_present_any_of_value_is_excluded_from_f1():
    examples = [create_example(marks=marks) for marks in [("dots",), ("dots", "rods")] * 10]
    metrics = compute_metrics(SCHEMA, examples, [create_prediction(marks=("dots",))] * 20)
    assert metrics.f1_by_group["marks"].value == pytest.approx(1 / 3)


def test_resample_without_rare_value_does_not_reward_constant_prediction():
    examples = [create_example("b", size="large"), *[create_example(size="small")] * 99]
    statistics = resample_metrics(SCHEMA, examples, [create_prediction(size="small")] * 100).overall
    assert np.nanmax(statistics["concept_macro_f1"].draws) < 0.5
    assert np.nanmax(statistics["balanced_accuracy"].draws) == 0.5


def test_scored_accuracy_has_separate_count_and_is_absent_if_nothing_is_scored():
    examples, suggestion = [create_example()] * 50, Prediction("review", label="a")
    assert compute_metrics(SCHEMA, examples, [suggestion] * 50).scored_accuracy is None
    accuracy = compute_metrics(
        SCHEMA, examples, [create_prediction(), *[suggestion] * 49]
    ).scored_accuracy
    assert (accuracy.value, accuracy.high, accuracy.count) == (1, 1, 1)
    assert accuracy.low == pytest.approx(binomtest(1, 1).proportion_ci(method="wilson").low)


def test_intervals_of_small_error_free_split_are_wide():
    rows = [("a", {"size": "small", "marks": ()}), ("b", {"size": "large", "marks": ("dots",)})] * 3
    examples = [create_example(label, **concepts) for label, concepts in rows]
    metrics = compute_metrics(
        SCHEMA, examples, [create_prediction(label, **concepts) for label, concepts in rows]
    )
    estimates = [metric for _, metric in metrics if isinstance(metric, Estimate)]
    estimates += [*metrics.f1_by_group.values(), *metrics.sensitivity_by_class.values()]
    assert len(estimates) == 11
    assert all(estimate.value == 1 and estimate.low < 0.62 for estimate in estimates)


def test_rarest_class_determines_balanced_accuracy_interval():
    labels = ["a"] * 995 + ["b"] * 5
    metrics = compute_metrics(
        SCHEMA, [*map(create_example, labels)], [*map(create_prediction, labels)]
    )
    assert metrics.label_accuracy.low > 0.99
    assert metrics.balanced_accuracy.low < 0.85


def test_one_error_does_not_raise_lower_bound():
    examples = [create_example(patient=patient) for patient in "abc" * 40]
    error_free = compute_metrics(SCHEMA, examples, [create_prediction()] * 120).label_accuracy
    one_error = compute_metrics(
        SCHEMA, examples, [create_prediction("b"), *[create_prediction()] * 119]
    ).label_accuracy
    assert one_error.low <= error_free.low + 1e-9 < 0.5


def test_interval_is_deterministic_and_matches_binomial():
    examples, predictions = (
        [create_example()] * 2500,
        [create_prediction()] * 2000 + [create_prediction("b")] * 500,
    )
    metrics = compute_metrics(SCHEMA, examples, predictions)
    assert metrics == compute_metrics(SCHEMA, examples, predictions)
    half_width = 1.96 * np.sqrt(0.8 * 0.2 / 2500)
    assert metrics.label_accuracy.value == 0.8
    assert metrics.label_accuracy.low == pytest.approx(0.8 - half_width, abs=0.002)
    assert metrics.label_accuracy.high == pytest.approx(0.8 + half_width, abs=0.002)


def test_more_images_of_same_patients_do_not_narrow_interval():
    def compute_accuracy(images_per_patient):
        patients = [patient for patient in range(20) for _ in range(images_per_patient)]
        examples = [create_example(patient=str(patient)) for patient in patients]
        return compute_metrics(
            SCHEMA, examples, [create_prediction("ab"[p % 2]) for p in patients]
        ).label_accuracy

    assert compute_accuracy(50).low == pytest.approx(compute_accuracy(1).low, abs=0.001)
    assert compute_accuracy(50).high == pytest.approx(compute_accuracy(1).high, abs=0.001)
    assert compute_accuracy(50).high - compute_accuracy(50).low > 0.35


def test_label_calibration_error_weights_bins_and_skips_withheld_labels():
    predictions = [
        create_prediction("a", 1.0),
        create_prediction("b", 0.96),
        create_prediction("a", 0.6),
        create_prediction(None, 0.1),
    ]
    metrics = compute_metrics(SCHEMA, [create_example()] * 4, predictions)
    assert metrics.label_calibration_error == pytest.approx((2 * 0.48 + 0.4) / 3)
    assert (metrics.label_calibration_count, metrics.concept_calibration_count) == (3, 0)
    assert metrics.concept_calibration_error is None
    assert (
        compute_metrics(
            SCHEMA, [create_example()], [create_prediction(None)]
        ).label_calibration_error
        is None
    )


def test_concept_calibration_error_is_mean_over_groups():
    probabilities = {
        "size": {"small": 0.2, "medium": 0.7, "large": 0.1},
        "marks": {"dots": 0.9, "rods": 0.3, "rings": 0.45},
    }
    prediction = create_prediction(probabilities=probabilities, size="medium", marks=("dots",))
    examples = [create_example(size="medium", marks=("dots", "rings")), create_example()]
    error = compute_metrics(SCHEMA, examples, [prediction] * 2).concept_calibration_error
    assert error == pytest.approx((0.3 + (0.1 + 0.3 + 0.55) / 3) / 2)


def test_compute_metrics_rejects_empty_or_unaligned_lists():
    with pytest.raises(LangCBMError, match="no examples"):
        compute_metrics(SCHEMA, [], [])
    with pytest.raises(ValueError, match="shorter"):
        compute_metrics(SCHEMA, [create_example()] * 2, [create_prediction()])


def test_metrics_and_gate_import_no_heavy_library():
    code = "import sys, langcbm.evaluation.metrics, langcbm.scoring.gate; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"pyarrow", "pandas", "sklearn", "scipy", "matplotlib", "torch"} & set(loaded)
