"""Fits each readout's calibration and thresholds on validation data, gates it, and selects one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import minimize, minimize_scalar

from langcbm.bottleneck.abstention import (
    AbstentionSettings,
    AbstentionThresholds,
    SelectiveClassifier,
    drop_unsupported_confidence,
)
from langcbm.bottleneck.calibration import Calibration, to_logit
from langcbm.bottleneck.decision import Bottleneck
from langcbm.bottleneck.extractor import Extractor
from langcbm.bottleneck.ood import OodDetector
from langcbm.concepts.schema import Group, Schema
from langcbm.data.examples import Example
from langcbm.evaluation.metrics import compute_metrics
from langcbm.prediction import Prediction
from langcbm.scoring.bundle import ValidatedReadout
from langcbm.scoring.gate import GateSettings, find_threshold_failures
from langcbm.scoring.metrics import Metrics, PredictionFrequencies
from langcbm.vlm.outputs import ReadoutName, VlmOutput

_MAX_INT8_F1_DROP = 0.003
"""The macro-F1 that quantization may lose against the unquantized readout."""
_MAX_PREFERRED_READOUT_F1_DROP = 0.02
"""The macro-F1 by which a preferred readout may trail the best one."""
_PRIOR_WEIGHT = 1.0
"""The weight, in examples, of the regularizer towards the identity calibration. Without it, a
small or error-free validation set would drive every probability to 0 or 1."""

_OutputsByReadout = Mapping[ReadoutName, Mapping[str, VlmOutput]]
"""Each readout's outputs by example id, with the readouts in order of preference."""


def evaluate_readouts(
    bottleneck: Bottleneck,
    ood_detector: OodDetector,
    validation: Sequence[Example],
    outputs: _OutputsByReadout,
    gate: GateSettings,
    abstention: AbstentionSettings,
) -> dict[ReadoutName, ValidatedReadout]:
    results = {}
    for name, by_id in outputs.items():
        readout_outputs = [by_id[example.id] for example in validation]
        classifier = _fit_selective_classifier(
            bottleneck, ood_detector, validation, readout_outputs, abstention
        )
        predictions = classifier.predict_labels(readout_outputs)
        metrics = compute_metrics(bottleneck.schema, validation, predictions)
        results[name] = ValidatedReadout(
            calibration=classifier.bottleneck.calibration,
            thresholds=classifier.thresholds,
            validation=metrics,
            frequencies=PredictionFrequencies.from_predictions(predictions),
            gate_failures=find_threshold_failures(metrics, gate),
        )
    if quantized := results.get("one-pass-int8"):
        failures = _find_int8_gate_failures(quantized, results["one-pass"])
        results["one-pass-int8"] = quantized.model_copy(update={"gate_failures": failures})
    return results


def choose_readout(results: Mapping[ReadoutName, ValidatedReadout]) -> ReadoutName:
    """Select among the readouts that pass the gate, or among all if none does."""
    passing = {name: result for name, result in results.items() if not result.gate_failures}
    return _select_preferred({name: r.validation for name, r in (passing or results).items()})


def choose_readout_by_concepts(
    schema: Schema, extractor: Extractor, validation: Sequence[Example], outputs: _OutputsByReadout
) -> ReadoutName:
    """Select by concept metrics alone, for stages that run before the classifier is fitted."""
    metrics = {}
    for name, by_id in outputs.items():
        extractions = extractor.extract([by_id[example.id].description for example in validation])
        predictions = [Prediction("review", concepts=e.concepts) for e in extractions]
        metrics[name] = compute_metrics(schema, validation, predictions)
    return _select_preferred(metrics)


def fit_calibration(
    bottleneck: Bottleneck, examples: Sequence[Example], outputs: Sequence[VlmOutput]
) -> Calibration:
    """Fit temperature scaling for each group, then Platt scaling of the label's confidence."""
    temperatures = {
        name: _fit_temperature(name, group, examples, outputs)
        for name, group in bottleneck.schema.groups.items()
        if any(name in output.logits for output in outputs)
    }
    scaled = replace(bottleneck, calibration=Calibration(temperatures=temperatures))
    predictions = map(drop_unsupported_confidence, scaled.predict_labels(outputs))
    pairs = [
        (prediction.confidence, prediction.label == example.label)
        for example, prediction in zip(examples, predictions, strict=True)
        if prediction.confidence is not None
    ]
    confidences, is_correct = np.array(pairs, float).reshape(-1, 2).T
    logits, signs = to_logit(confidences), 2 * is_correct - 1

    def compute_loss(parameters: Sequence[float]) -> float:
        slope, intercept = parameters
        log_loss = np.logaddexp(0, -signs * (slope * logits + intercept)).sum()
        return float(log_loss + _PRIOR_WEIGHT * ((slope - 1) ** 2 + intercept**2 / 4))

    slope, intercept = minimize(compute_loss, [1, 0], bounds=[(0, None), (None, None)]).x.round(4)
    return Calibration(temperatures=temperatures, slope=slope, intercept=intercept)


def _fit_temperature(
    name: str, group: Group, examples: Sequence[Example], outputs: Sequence[VlmOutput]
) -> float:
    pairs = [
        (example.annotation[name], output.logits[name])
        for example, output in zip(examples, outputs, strict=True)
        if name in example.annotation and name in output.logits
    ]
    if not pairs:
        return 1.0
    logits = np.array([[by_value[value] for value in group.values] for _, by_value in pairs])
    labels = np.array([group.encode_value(value) for value, _ in pairs])
    is_observed = group.expand_outcomes(labels).astype(bool)

    def compute_loss(log_temperature: float) -> float:
        probabilities = group.compute_probabilities(logits / np.exp(log_temperature))
        likelihoods = group.expand_outcomes(probabilities)[is_observed]
        return float(-np.log(likelihoods.clip(1e-12)).sum() + _PRIOR_WEIGHT * log_temperature**2)

    return round(float(np.exp(minimize_scalar(compute_loss, bounds=(-3, 3)).x)), 4)


def _fit_selective_classifier(
    bottleneck: Bottleneck,
    ood_detector: OodDetector,
    examples: Sequence[Example],
    outputs: Sequence[VlmOutput],
    settings: AbstentionSettings,
) -> SelectiveClassifier:
    calibrated = replace(bottleneck, calibration=fit_calibration(bottleneck, examples, outputs))
    predictions = list(map(drop_unsupported_confidence, calibrated.predict_labels(outputs)))
    labels = [example.label for example in examples]
    distances = ood_detector.compute_distances(outputs, predictions)
    thresholds = AbstentionThresholds.fit(labels, predictions, distances, settings)
    return SelectiveClassifier(calibrated, ood_detector, thresholds)


def _find_int8_gate_failures(
    quantized: ValidatedReadout, unquantized: ValidatedReadout
) -> tuple[str, ...]:
    """Hardware without int8 kernels runs the readout unquantized, so that must pass too."""
    failures = quantized.gate_failures or tuple(
        f"Without quantisation: {failure}" for failure in unquantized.gate_failures
    )
    before, after = unquantized.validation.concept_macro_f1, quantized.validation.concept_macro_f1
    if before and after and (drop := before.value - after.value) > _MAX_INT8_F1_DROP:
        failures += (
            f"Quantising costs {drop:.2%} macro-F1; the limit is {_MAX_INT8_F1_DROP:.1%}.",
        )
    return failures


def _select_preferred(metrics: Mapping[ReadoutName, Metrics]) -> ReadoutName:
    """Return the first readout within `_MAX_PREFERRED_READOUT_F1_DROP` of the best."""
    scores = {name: _get_concept_score(value) for name, value in metrics.items()}
    min_score = max(scores.values()) - _MAX_PREFERRED_READOUT_F1_DROP
    return next(name for name, score in scores.items() if score >= min_score)


def _get_concept_score(metrics: Metrics) -> float:
    """Return macro-F1, or accuracy where it is absent. All readouts lack the same metrics."""
    estimate = metrics.concept_macro_f1 or metrics.concept_accuracy or metrics.label_accuracy
    return estimate.value
