"""Calibration and readout selection, on synthetic outputs of known quality."""

import numpy as np
import pytest

from langcbm.bottleneck.abstention import AbstentionSettings
from langcbm.bottleneck.calibration import Calibration
from langcbm.bottleneck.classifier import Classifier
from langcbm.bottleneck.decision import Bottleneck
from langcbm.bottleneck.extractor import Extractor
from langcbm.bottleneck.extractor_graph import export_extractor
from langcbm.bottleneck.ood import OodDetector
from langcbm.concepts.schema import Schema
from langcbm.data.examples import Example
from langcbm.evaluation.metrics import compute_metrics
from langcbm.scoring.gate import GateSettings
from langcbm.training.classifier import ClassifierSettings, export_classifier, fit_classifier
from langcbm.training.descriptions import sample_stratified
from langcbm.training.readout_selection import (
    choose_readout,
    choose_readout_by_concepts,
    evaluate_readouts,
    fit_calibration,
)
from langcbm.vlm.outputs import VlmOutput

SCHEMA = Schema(groups={"g": {"template": "It is {value}.", "values": ["a", "b"]}})
GATE = GateSettings(min_concept_macro_f1=0.6, min_balanced_accuracy=0.6, champion_margin=0)
EXAMPLES = [
    Example(str(n), "", "", "AB"[n % 2], "validation", {"g": "ab"[n % 2]}) for n in range(2000)
]


@pytest.fixture(scope="module")
def bottleneck():
    annotations, labels = zip(*((e.annotation, e.label) for e in EXAMPLES), strict=True)
    fitted = fit_classifier(annotations, labels, SCHEMA, ClassifierSettings())
    classifier = Classifier(export_classifier(fitted, SCHEMA))
    return Bottleneck(
        SCHEMA, Extractor(export_extractor(SCHEMA), SCHEMA), classifier, Calibration()
    )


def make_overconfident_outputs(seed):
    """Log odds from N(2, 2^2) for the true value are calibrated. These are 3 times as large."""
    log_odds = (
        3 * np.random.default_rng(seed).normal(2, 2, len(EXAMPLES)) * np.resize([1, -1], 2000)
    )
    return [
        VlmOutput(f"It is {'a' if x > 0 else 'b'}.", logits={"g": {"a": x, "b": 0}})
        for x in log_odds
    ]


def make_outputs_with_errors(count):
    return {
        e.id: VlmOutput(f"It is {'ab'[(n + (n < count)) % 2]}.") for n, e in enumerate(EXAMPLES)
    }


def evaluate(bottleneck, outputs):
    ood_detector = OodDetector({}, bottleneck.classifier.classes)
    return evaluate_readouts(
        bottleneck, ood_detector, EXAMPLES, outputs, GATE, AbstentionSettings()
    )


def test_fit_calibration_generalizes_and_changes_no_label(bottleneck):
    calibration = fit_calibration(bottleneck, EXAMPLES, make_overconfident_outputs(0))
    assert calibration.temperatures["g"] == pytest.approx(3, rel=0.1)
    fitted = Bottleneck(SCHEMA, bottleneck.extractor, bottleneck.classifier, calibration)
    before, after = (
        model.predict_labels(make_overconfident_outputs(1)) for model in (bottleneck, fitted)
    )
    assert [p.label for p in before] == [p.label for p in after]
    assert compute_metrics(SCHEMA, EXAMPLES, before).label_calibration_error > 0.08
    assert compute_metrics(SCHEMA, EXAMPLES, after).label_calibration_error < 0.03


def test_fit_calibration_is_regularized_on_few_correct_examples(bottleneck):
    outputs = [VlmOutput("It is a.", logits={"g": {"a": 0.5, "b": 0}})] * 3
    assert fit_calibration(bottleneck, [EXAMPLES[0]] * 3, outputs).temperatures["g"] > 0.5


@pytest.mark.parametrize(
    ("errors", "expected"),
    [
        ({"one-pass-int8": 104, "one-pass": 100, "generate": 90}, "one-pass-int8"),
        ({"one-pass-int8": 108, "one-pass": 100, "generate": 90}, "one-pass"),
        ({"one-pass": 180, "generate": 100}, "generate"),
        ({"generate": 1000, "one-pass": 100}, "one-pass"),
    ],
)
def test_choose_readout_selects_first_readout_near_best(bottleneck, errors, expected):
    outputs = {name: make_outputs_with_errors(count) for name, count in errors.items()}
    results = evaluate(bottleneck, outputs)
    assert choose_readout(results) == expected
    assert not results[expected].gate_failures
    assert choose_readout_by_concepts(SCHEMA, bottleneck.extractor, EXAMPLES, outputs).startswith(
        expected
    )


def test_evaluate_readouts_fails_gate_for_empty_descriptions(bottleneck):
    outputs = {"generate": {example.id: VlmOutput("") for example in EXAMPLES}}
    results = evaluate(bottleneck, outputs)
    assert results[choose_readout(results)].gate_failures


def test_sample_stratified_includes_rare_class():
    rare = Example("rare", "", "", "C", "train", {})
    sample = sample_stratified([*EXAMPLES, rare], 100)
    assert rare in sample
    assert len(sample) == 101
