"""Abstention (selective classification): which predictions get the status `review`.

`AbstentionThresholds.fit` chooses a confidence threshold from the validation `RiskCoverageCurve`,
and the thresholds for OOD detection. `SelectiveClassifier` applies them: a prediction goes to
review if its image is OOD or near-OOD, or if its confidence is too low.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from langcbm.bottleneck.decision import Bottleneck
from langcbm.bottleneck.ood import FeatureSpace, OodDetector, OodDistances, OodThresholds
from langcbm.concepts.schema import Annotation
from langcbm.prediction import Prediction, ReasonCode
from langcbm.serialization import StrictModel
from langcbm.vlm.outputs import VlmOutput

OOD_REASON = "the image is unlike the training images"
_NEAR_OOD_REASON = "the image is unusual, and may be of a class that the model never learnt"

_MAX_RISK_RATIO = 20
"""No scored label may have an error probability above this multiple of `max_error`. Otherwise a
large, easy class would offset the errors on a rare one."""

_ReviewReason = tuple[ReasonCode, str]


class AbstentionSettings(StrictModel):
    """The `abstention` section of params.yaml."""

    max_error: float = Field(default=0.01, ge=0, le=1)
    """The maximum error rate among scored predictions."""
    unusual_share: float = Field(default=0.05, ge=0, lt=1)
    """The fraction of validation images to flag as near-OOD."""


@dataclass(frozen=True, slots=True)
class RiskCoverageCurve:
    """Cumulative label and error counts at each distinct `confidence`, in descending order."""

    confidence: NDArray[np.float64]
    covered_counts: NDArray[np.intp]
    error_counts: NDArray[np.intp]
    image_count: int

    @classmethod
    def from_predictions(cls, labels: Sequence[str], predictions: Sequence[Prediction]) -> Self:
        outcomes = [
            (prediction.confidence, prediction.label != label)
            for prediction, label in zip(predictions, labels, strict=True)
            if prediction.confidence is not None
        ]
        confidence, is_error = np.array(outcomes, float).reshape(-1, 2).T
        levels, level_indices, counts = np.unique(
            -confidence, return_inverse=True, return_counts=True
        )
        errors = np.bincount(level_indices, is_error).astype(int)
        return cls(-levels, counts.cumsum(), errors.cumsum(), len(labels))

    @property
    def coverage(self) -> NDArray[np.float64]:
        return self.covered_counts / self.image_count

    @property
    def risk(self) -> NDArray[np.float64]:
        return self.error_counts / self.covered_counts

    @property
    def expected_risk(self) -> NDArray[np.float64]:
        """The risk that perfectly calibrated confidences would imply."""
        counts = np.diff(self.covered_counts, prepend=0)
        return np.asarray((counts * (1 - self.confidence)).cumsum() / self.covered_counts)


class AbstentionThresholds(StrictModel):
    """The thresholds of one readout, fitted on validation data."""

    max_error: float
    min_confidence: float | None
    """None if no threshold keeps the validation error within `max_error`."""
    error_without_abstaining: float
    limits: OodThresholds

    @classmethod
    def fit(
        cls,
        labels: Sequence[str],
        predictions: Sequence[Prediction],
        distances: Mapping[FeatureSpace, OodDistances],
        settings: AbstentionSettings,
    ) -> Self:
        curve = RiskCoverageCurve.from_predictions(labels, predictions)
        is_error = [
            prediction.label != label
            for prediction, label in zip(predictions, labels, strict=True)
            if prediction.label is not None
        ]
        return cls(
            max_error=settings.max_error,
            min_confidence=_fit_min_confidence(curve, settings.max_error),
            error_without_abstaining=float(np.mean(is_error)) if is_error else 1,
            limits=OodThresholds.fit(distances, settings.unusual_share),
        )


def _fit_min_confidence(curve: RiskCoverageCurve, max_error: float) -> float | None:
    """Return the lowest confidence at which observed and expected risk are within `max_error`."""
    if not curve.covered_counts.size:
        return None
    # Subtract one binomial standard deviation, or new data would exceed `max_error` half the time.
    allowed_errors = max_error * curve.covered_counts
    margin = np.sqrt(allowed_errors * (1 - max_error))
    is_feasible = curve.error_counts <= (allowed_errors - margin).clip(0)
    if curve.error_counts[-1]:
        # A short error-free prefix is weak evidence. A split of n resolves no rate below 1 / n.
        is_feasible &= curve.expected_risk <= max(max_error, 1 / (curve.image_count + 1))
    if not is_feasible.any():
        return None
    threshold = float(curve.confidence[is_feasible][-1])
    if is_feasible[-1]:  # every validation label passes, so the data sets no bound
        threshold = min(threshold, 1 - max_error)
    min_threshold = max(1 - _MAX_RISK_RATIO * max_error, min(0.5, 1 - max_error))
    return max(threshold - 1e-6, min_threshold)


@dataclass(frozen=True)
class SelectiveClassifier:
    """Predicts with `bottleneck`, and sends the predictions that fail `thresholds` to review."""

    bottleneck: Bottleneck
    ood_detector: OodDetector
    thresholds: AbstentionThresholds

    def predict_labels(
        self, outputs: Sequence[VlmOutput], corrected_groups: Collection[str] = ()
    ) -> list[Prediction]:
        """`corrected_groups` were set by a person, so they need no probabilities."""
        if not outputs:
            return []
        predictions = self.bottleneck.predict_labels(outputs)
        distances = self.ood_detector.compute_distances(outputs, predictions)
        is_ood = self.thresholds.limits.is_ood(distances, len(outputs))
        is_near_ood = self.thresholds.limits.is_near_ood(distances, len(outputs))
        return [
            _withhold_as_ood(prediction)
            if is_ood[row]
            else self._apply_thresholds(
                drop_unsupported_confidence(prediction, corrected_groups),
                prediction,
                is_near_ood=is_near_ood[row],
            )
            for row, prediction in enumerate(predictions)
        ]

    def classify(self, descriptions: Iterable[str]) -> list[Prediction]:
        """Classify texts, whose sentences count as certain, and apply the confidence threshold."""
        predictions = self.bottleneck.predict_labels([VlmOutput(text) for text in descriptions])
        return [self._apply_thresholds(prediction, prediction) for prediction in predictions]

    def apply_intervention(
        self, previous: Prediction, corrections: Annotation, *, ood_override: bool
    ) -> Prediction:
        """Classify `previous` again with the groups in `corrections` replaced.

        An OOD or near-OOD image stays in review unless `ood_override` is set. The confidence
        threshold applies in every case.
        """
        concepts = {**previous.concepts, **corrections}
        output = VlmOutput(self.bottleneck.schema.format_description(concepts))
        probabilities = {
            name: values
            for name, values in previous.probabilities.items()
            if name not in corrections
        }
        (optimistic,) = self.bottleneck.predict_with_probabilities([output], [probabilities])
        updated = replace(optimistic, sha256=previous.sha256)
        if previous.foreign and not ood_override:
            return _withhold_as_ood(updated)
        if _lacks_vlm_probabilities(previous):
            updated = drop_unsupported_confidence(updated, corrections)
        is_near_ood = previous.reason_code == "unusual" and not ood_override
        return self._apply_thresholds(updated, optimistic, is_near_ood=is_near_ood)

    def _apply_thresholds(
        self, prediction: Prediction, optimistic: Prediction, *, is_near_ood: bool = False
    ) -> Prediction:
        """Set the status of a labelled `prediction`.

        `optimistic` is the same prediction with every group that lacks probabilities taken as
        certain, so its confidence is known even where `prediction.confidence` is None.
        """
        if prediction.label is None:
            return prediction
        failure: _ReviewReason | None = ("unusual", _NEAR_OOD_REASON) if is_near_ood else None
        if optimistic.probabilities:
            failure = failure or self._check_confidence(optimistic.confidence)
        failure = failure or self._check_confidence(prediction.confidence)
        if failure is None:
            return prediction
        code, reason = failure
        if prediction.confidence is not None and prediction.confidence < 0.5:
            code = code if is_near_ood else "likely_wrong"
            reason = f"{reason}, and {self._describe_likely_error(prediction.label)}"
        return replace(prediction, status="review", reason=reason, reason_code=code)

    def _check_confidence(self, confidence: float | None) -> _ReviewReason | None:
        thresholds = self.thresholds
        max_error = f"{thresholds.max_error * 100:g}%"
        if confidence is None:
            if thresholds.error_without_abstaining <= thresholds.max_error:
                return None
            reason = f"the VLM gave no probabilities, and without them over {max_error} are wrong"
            return "no_probabilities", reason
        if thresholds.min_confidence is None:
            reason = f"at no confidence did this model keep its errors within {max_error}"
            return "no_safe_threshold", reason
        if not confidence >= thresholds.min_confidence:  # NaN fails too
            return "low_confidence", f"the confidence is below {thresholds.min_confidence:.4f}"
        return None

    def _describe_likely_error(self, label: str) -> str:
        other_labels = [name for name in self.bottleneck.classifier.classes if name != label]
        if len(other_labels) == 1:
            return f"the probabilities lean the other way, to {other_labels[0]}"
        return "the suggestion is more likely wrong than right"


def drop_unsupported_confidence(
    prediction: Prediction, corrected_groups: Collection[str] = ()
) -> Prediction:
    """Set `confidence` to None if a group outside `corrected_groups` has no probabilities.

    Such a group counts as certain, which would overstate the confidence.
    """
    if prediction.concepts.keys() <= {*prediction.probabilities, *corrected_groups}:
        return prediction
    return replace(prediction, confidence=None)


def _lacks_vlm_probabilities(prediction: Prediction) -> bool:
    """Return whether `prediction` came from an image for which the VLM gave no probabilities."""
    if prediction.label is not None:
        return prediction.confidence is None
    is_from_image = prediction.foreign or prediction.sha256 is not None
    return is_from_image and not prediction.probabilities


def _withhold_as_ood(prediction: Prediction) -> Prediction:
    return replace(
        prediction,
        status="review",
        reason=OOD_REASON,
        reason_code="foreign",
        label=None,
        confidence=None,
        evidence={},
        foreign=True,
    )
