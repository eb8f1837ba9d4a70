from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from langcbm.bottleneck.abstention import (
    AbstentionSettings,
    AbstentionThresholds,
    RiskCoverageCurve,
)
from langcbm.bottleneck.classifier import Classifier
from langcbm.bottleneck.ood import OodThresholds
from langcbm.images.preprocessing import compute_color_texture_features
from langcbm.prediction import Prediction
from langcbm.scoring.bundle import Bundle
from langcbm.training.classifier import ClassifierSettings, export_classifier, fit_classifier
from langcbm.vlm.outputs import VlmOutput
from tests.tiny import SCHEMA

SKY = "The ground is blue. It has no bar. It has no spot."
OTHER_LOGITS = {
    "colour": {"blue": 0.0, "light blue": -20.0, "light green": -20.0},
    "spots": {"red": -20.0, "yellow": -20.0},
}
CONFIDENT, UNCERTAIN = (
    VlmOutput(SKY, logits=OTHER_LOGITS | {"bar": {"yes": x, "no": 0.0}}) for x in (-20.0, 0.0)
)
NEAR_OOD = replace(
    CONFIDENT, appearance=compute_color_texture_features(np.zeros((1, 64, 64, 3), np.uint8))[0]
)
STRICT_OOD_THRESHOLDS = OodThresholds(scales={"appearance": 1}, unusual=0)


@pytest.fixture(scope="module")
def selective_classifier(tiny_bundle):
    fitted = Bundle.open(tiny_bundle).load_selective_classifier("one-pass")
    defaults = {"min_confidence": 0.8, "error_without_abstaining": 0.5}
    defaults["limits"] = OodThresholds()
    return replace(fitted, thresholds=fitted.thresholds.model_copy(update=defaults))


@pytest.fixture(scope="module")
def predict(selective_classifier):
    def predict_with_thresholds(output, **changes):
        thresholds = selective_classifier.thresholds.model_copy(update=changes)
        return replace(selective_classifier, thresholds=thresholds).predict_labels([output])[0]

    return predict_with_thresholds


def test_low_confidence_goes_to_review_and_keeps_label(predict):
    confident, uncertain = predict(CONFIDENT), predict(UNCERTAIN)
    assert (confident.status, uncertain.status, uncertain.label) == (
        "scored",
        "review",
        confident.label,
    )
    assert uncertain.reason == "the confidence is below 0.8000"


def test_missing_min_confidence_sends_every_prediction_to_review(predict):
    assert "at no confidence" in predict(CONFIDENT, min_confidence=None).reason


@pytest.mark.parametrize("logits", [{}, OTHER_LOGITS])
@pytest.mark.parametrize(("error", "status"), [(0.01, "scored"), (0.011, "review")])
def test_missing_probabilities_give_no_confidence(predict, logits, error, status):
    prediction = predict(VlmOutput(SKY, logits=logits), error_without_abstaining=error)
    assert (prediction.status, prediction.label, prediction.confidence) == (status, "sky", None)


def test_near_ood_image_goes_to_review_despite_high_confidence(predict):
    prediction = predict(NEAR_OOD, limits=STRICT_OOD_THRESHOLDS)
    assert (prediction.status, prediction.label, prediction.foreign) == ("review", "sky", False)


def test_uncertain_group_causes_review_when_other_groups_lack_probabilities(predict):
    partial_output = VlmOutput(SKY, logits={"bar": UNCERTAIN.logits["bar"]})
    prediction = predict(partial_output, error_without_abstaining=0)
    assert (prediction.status, prediction.confidence) == ("review", None)


def test_apply_intervention_ends_review_only_for_uncertain_group(selective_classifier, predict):
    uncertain = predict(UNCERTAIN)
    assert (
        selective_classifier.apply_intervention(uncertain, {"spots": ()}, ood_override=False).status
        == "review"
    )
    assert (
        selective_classifier.apply_intervention(uncertain, {"bar": "no"}, ood_override=False).status
        == "scored"
    )


def test_apply_intervention_keeps_near_ood_review_until_override(selective_classifier, predict):
    near_ood = predict(NEAR_OOD, limits=STRICT_OOD_THRESHOLDS)
    edited = selective_classifier.apply_intervention(near_ood, {"bar": "yes"}, ood_override=False)
    assert (edited.status, edited.label) == ("review", "barred")
    assert selective_classifier.apply_intervention(edited, {}, ood_override=True).status == "scored"


def test_apply_intervention_keeps_missing_confidence(selective_classifier, predict):
    edited = selective_classifier.apply_intervention(
        predict(VlmOutput(SKY)), {"bar": "yes"}, ood_override=False
    )
    assert (edited.status, edited.label, edited.confidence) == ("review", "barred", None)
    assert (
        selective_classifier.apply_intervention(edited, edited.concepts, ood_override=False).status
        == "scored"
    )


@pytest.mark.parametrize(
    ("min_confidence", "status", "reason_code"),
    [(0.5, "scored", ""), (1.0, "review", "low_confidence"), (None, "review", "no_safe_threshold")],
)
def test_every_interface_applies_confidence_threshold(
    selective_classifier, min_confidence, status, reason_code
):
    (scored,) = selective_classifier.predict_labels([CONFIDENT])
    thresholds = selective_classifier.thresholds.model_copy(
        update={"min_confidence": min_confidence}
    )
    selective_classifier = replace(selective_classifier, thresholds=thresholds)
    (incomplete,) = selective_classifier.classify(["The ground is blue."])
    ood_prediction = replace(scored, status="review", label=None, confidence=None, foreign=True)
    predictions = [
        *selective_classifier.classify([SKY]),
        selective_classifier.apply_intervention(scored, {"bar": "no"}, ood_override=False),
        selective_classifier.apply_intervention(scored, scored.concepts, ood_override=False),
        selective_classifier.apply_intervention(incomplete, scored.concepts, ood_override=False),
        selective_classifier.apply_intervention(ood_prediction, {}, ood_override=True),
    ]
    assert {(p.status, p.reason_code, p.label) for p in predictions} == {
        (status, reason_code, "sky")
    }


@pytest.mark.parametrize(
    ("labels", "explanation"),
    [
        (["barred", "sky"], "the probabilities lean the other way, to barred"),
        (["barred", "leaf", "sky"], "the suggestion is more likely wrong than right"),
    ],
)
def test_confidence_below_half_gives_likely_wrong_reason(
    selective_classifier, tiny_examples, labels, explanation
):
    examples = [example for example in tiny_examples if example.label in labels]
    fitted = fit_classifier(
        [e.annotation for e in examples], [e.label for e in examples], SCHEMA, ClassifierSettings()
    )
    classifier = Classifier(export_classifier(fitted, SCHEMA))
    selective_classifier = replace(
        selective_classifier,
        bottleneck=replace(selective_classifier.bottleneck, classifier=classifier),
    )
    (prediction,) = selective_classifier.predict_labels(
        [VlmOutput(SKY, logits=OTHER_LOGITS | {"bar": {"yes": 0, "no": -20}})]
    )
    assert prediction.confidence < 0.5
    assert (prediction.label, prediction.reason_code) == ("sky", "likely_wrong")
    assert prediction.reason.endswith(explanation)


def test_apply_intervention_uses_reason_code_not_reason_text(selective_classifier, predict):
    near_ood = replace(predict(NEAR_OOD, limits=STRICT_OOD_THRESHOLDS), reason="reworded")
    assert (
        selective_classifier.apply_intervention(
            near_ood, {"bar": "yes"}, ood_override=False
        ).reason_code
        == "unusual"
    )


def make_predictions(confidences, is_correct):
    pairs = zip(confidences, is_correct, strict=True)
    return [
        Prediction("scored", label="A" if correct else "B", confidence=c) for c, correct in pairs
    ]


def fit_thresholds(predictions, **settings):
    labels = ["A"] * len(predictions)
    return AbstentionThresholds.fit(labels, predictions, {}, AbstentionSettings(**settings))


def sample_calibrated(seed, count):
    rng = np.random.default_rng(seed)
    confidences = rng.beta(4, 0.15, count)
    return confidences, rng.random(count) < confidences


def test_fit_threshold_usually_meets_max_error_on_new_data():
    new_confidences, is_correct = sample_calibrated(99, 200_000)
    fitted = [
        fit_thresholds(make_predictions(*sample_calibrated(seed, 1000))).min_confidence
        for seed in range(40)
    ]
    errors = np.array([1 - is_correct[new_confidences >= threshold].mean() for threshold in fitted])
    assert 1 - is_correct.mean() > 0.03
    assert (errors <= 0.01).mean() >= 0.75
    assert np.median([(new_confidences >= threshold).mean() for threshold in fitted]) > 0.75


@given(st.lists(st.tuples(st.sampled_from([0.2, 0.6, 0.9, 0.999]), st.booleans()), min_size=1))
def test_fit_threshold_meets_max_error_on_validation_data(outcomes):
    threshold = fit_thresholds(
        make_predictions(*zip(*outcomes, strict=True)), max_error=0.2
    ).min_confidence
    passed = [correct for c, correct in outcomes if threshold is not None and c >= threshold]
    assert passed.count(False) <= 0.2 * len(passed)


def test_fit_gives_no_threshold_after_confident_error_in_small_split():
    assert (
        fit_thresholds(make_predictions([0.99, 0.9, 0.8], [False, True, True])).min_confidence
        is None
    )


@pytest.mark.parametrize(
    ("lowest_confidence", "threshold"), [(0.9999, 0.99), (0.9, 0.9), (0.3, 0.8)]
)
def test_fit_bounds_threshold_for_error_free_split(lowest_confidence, threshold):
    fitted = fit_thresholds(make_predictions([1.0, lowest_confidence], [True, True]))
    assert fitted.min_confidence == pytest.approx(threshold, abs=1e-5)


def test_fit_gives_no_threshold_for_short_error_free_prefix():
    confidences = np.linspace(0.93, 0.4, 60)
    assert fit_thresholds(make_predictions(confidences, confidences > 0.7)).min_confidence is None


def test_fit_threshold_excludes_rare_errors_despite_large_easy_class():
    fitted = fit_thresholds(make_predictions([0.999] * 995 + [0.6] * 5, [True] * 995 + [False] * 5))
    assert fitted.min_confidence > 0.6


def test_risk_coverage_curve_merges_ties_and_counts_withheld_labels_as_uncovered():
    predictions = [*make_predictions([0.9, 0.6, 0.9], [True, True, False]), Prediction("review")]
    curve = RiskCoverageCurve.from_predictions(["A"] * 4, predictions)
    assert curve.coverage.tolist() == [0.5, 0.75]
    assert curve.risk.tolist() == [1 / 2, 1 / 3]
