"""The validation statistics that a model directory stores, and drift detection against them.

Every metric is a fraction from 0 to 1.
"""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Self

from pydantic import Field

from langcbm.concepts.schema import to_value_tuple
from langcbm.prediction import Prediction
from langcbm.serialization import StrictModel

MIN_DRIFT_DIFFERENCE = 0.1
"""A smaller change of a frequency is not flagged, even if it is significant."""
MIN_DRIFT_Z_SCORE = 4.0
"""With 100 concept values, sampling error exceeds this in under 1% of large jobs."""


def _is_none(value: object) -> bool:
    """Keeps a key that version 1 lacks out of its serialized files, and so out of their hashes."""
    return value is None


class Estimate(StrictModel):
    """A metric with its 95% interval."""

    value: float
    low: float
    high: float
    count: int | None = Field(default=None, exclude_if=_is_none)
    """The number of images that it was computed on. None in version 1 files."""

    def to_metrics(self, name: str) -> dict[str, float]:
        """Return the fields under their keys in `dvc metrics` and MLflow."""
        metrics = {name: self.value, f"{name}.low": self.low, f"{name}.high": self.high}
        return metrics if self.count is None else metrics | {f"{name}.count": self.count}


class Metrics(StrictModel):
    """A metric is None if the split cannot support it. docs/evaluation.md has the conditions."""

    images: int
    concept_macro_f1: Estimate | None
    concept_accuracy: Estimate | None
    whole_vector_match: Estimate | None
    label_accuracy: Estimate
    balanced_accuracy: Estimate | None
    scored_share: Estimate | None
    """Of all images, those that need no review. None for a model without thresholds."""
    scored_accuracy: Estimate | None
    f1_by_group: dict[str, Estimate]
    sensitivity_by_class: dict[str, Estimate]
    label_calibration_error: float | None
    """None when no label was given."""
    concept_calibration_error: float | None
    """None when the readout gives no probabilities."""
    label_calibration_count: int | None = Field(default=None, exclude_if=_is_none)
    concept_calibration_count: int | None = Field(default=None, exclude_if=_is_none)
    unmeasured_groups: tuple[str, ...] | None = Field(default=None, exclude_if=_is_none)
    """The groups that have no F1, because their annotations do not vary in the split."""

    @property
    def is_version_1(self) -> bool:
        """Version 1 stored no counts, and 0 for an undefined metric."""
        return self.unmeasured_groups is None

    @property
    def scored_count(self) -> int:
        return round(self.scored_share.value * self.images) if self.scored_share else 0

    def upgrade(self) -> Self:
        """Return version 1 metrics without the undefined ones, and with the scored count.

        Call it before reporting stored metrics. Parsing does not, because the content hash of a
        model covers the values as stored.
        """
        if not self.is_version_1:
            return self
        update: dict[str, Estimate | None] = {"scored_accuracy": None}
        if self.scored_accuracy and (count := self.scored_count):
            update["scored_accuracy"] = self.scored_accuracy.model_copy(update={"count": count})
        if len(self.sensitivity_by_class) == 1:
            update["balanced_accuracy"] = None
        if not self.f1_by_group and self.concept_accuracy == Estimate(value=0, low=0, high=0):
            update |= dict.fromkeys(["concept_macro_f1", "concept_accuracy", "whole_vector_match"])
        return self.model_copy(update=update)


class PredictionFrequencies(StrictModel):
    """Counts over the predictions that have a label."""

    labels: Counter[str] = Field(default_factory=Counter)
    concepts: Counter[str] = Field(default_factory=Counter)

    @classmethod
    def from_predictions(cls, predictions: Iterable[Prediction]) -> Self:
        frequencies = cls()
        for prediction in predictions:
            frequencies.add_prediction(prediction)
        return frequencies

    def add_prediction(self, prediction: Prediction) -> None:
        if prediction.label is not None:
            self.labels[prediction.label] += 1
            for group, concept_value in prediction.concepts.items():
                for value in to_value_tuple(concept_value):
                    self.concepts[f"{group}={value}"] += 1


class Drift(StrictModel):
    """A label, or a concept as `group=value`, whose frequency in labelled rows has changed."""

    name: str
    expected: float
    found: float


def find_drift(observed: PredictionFrequencies, expected: PredictionFrequencies) -> list[Drift]:
    """Apply a two-proportion z-test to each label and concept. Sort by largest change."""
    observed_count, expected_count = observed.labels.total(), expected.labels.total()
    if not observed_count or not expected_count:
        return []
    drifts = []
    for observed_counts, expected_counts in (
        (observed.labels, expected.labels),
        (observed.concepts, expected.concepts),
    ):
        for name in sorted(observed_counts.keys() | expected_counts.keys()):
            fraction, expected_fraction = (
                observed_counts[name] / observed_count,
                expected_counts[name] / expected_count,
            )
            pooled = (observed_counts[name] + expected_counts[name]) / (
                observed_count + expected_count
            )
            standard_error = math.sqrt(
                pooled * (1 - pooled) * (1 / observed_count + 1 / expected_count)
            )
            if abs(fraction - expected_fraction) > max(
                MIN_DRIFT_DIFFERENCE, MIN_DRIFT_Z_SCORE * standard_error
            ):
                drifts.append(
                    Drift(name=name, expected=round(expected_fraction, 4), found=round(fraction, 4))
                )
    return sorted(drifts, key=lambda drift: -abs(drift.found - drift.expected))
