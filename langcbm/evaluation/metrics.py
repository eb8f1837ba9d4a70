"""Compute the label, concept and calibration metrics that docs/evaluation.md defines."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from langcbm.concepts.schema import ConceptValue, Group, Schema
from langcbm.errors import LangCBMError
from langcbm.evaluation.bootstrap import (
    BootstrapDraws,
    BootstrapStatistic,
    count_patients_by_column,
    divide_or_nan,
    resample_counts,
)
from langcbm.prediction import Prediction
from langcbm.scoring.metrics import Estimate, Metrics

if TYPE_CHECKING:
    from langcbm.data.examples import Example


_CALIBRATION_BIN_COUNT = 15

ConfidencePair = tuple[float, bool]
"""The probability of the predicted value, and whether that value is correct."""


@dataclass(frozen=True, slots=True)
class ReliabilityBins:
    """The mean confidence, the accuracy and the size of each bin that is not empty."""

    confidence: NDArray[np.float64]
    accuracy: NDArray[np.float64]
    bin_counts: NDArray[np.intp]

    @classmethod
    def from_confidence_pairs(cls, pairs: Iterable[ConfidencePair]) -> Self:
        confidence, is_correct = np.fromiter(pairs, np.dtype((np.float64, 2))).T
        bins = np.minimum(
            (confidence * _CALIBRATION_BIN_COUNT).astype(int), _CALIBRATION_BIN_COUNT - 1
        )
        count = np.bincount(bins)
        is_nonempty = count > 0
        return cls(
            confidence=np.bincount(bins, confidence)[is_nonempty] / count[is_nonempty],
            accuracy=np.bincount(bins, is_correct)[is_nonempty] / count[is_nonempty],
            bin_counts=count[is_nonempty],
        )

    @property
    def calibration_error(self) -> float | None:
        """The expected calibration error (ECE), or None if there are no predictions."""
        if not self.bin_counts.size:
            return None
        return float(np.average(np.abs(self.accuracy - self.confidence), weights=self.bin_counts))


def iter_label_confidence_pairs(
    examples: Sequence[Example], predictions: Sequence[Prediction]
) -> Iterator[ConfidencePair]:
    for example, prediction in zip(examples, predictions, strict=True):
        if prediction.label is not None and prediction.confidence is not None:
            yield prediction.confidence, prediction.label == example.label


def iter_concept_confidence_pairs(
    schema: Schema, group: str, examples: Sequence[Example], predictions: Sequence[Prediction]
) -> Iterator[ConfidencePair]:
    """Yield one pair for each prediction of `group`, or for each value in an any-of group."""
    is_multi_label = schema.groups[group].is_multi_label
    for example, prediction in zip(examples, predictions, strict=True):
        probabilities = prediction.probabilities.get(group)
        if not probabilities:
            continue
        expected, predicted = example.annotation.get(group), prediction.concepts.get(group)
        if expected is None or predicted is None:
            continue
        if is_multi_label:
            for value, probability in probabilities.items():
                present = value in predicted
                yield probability if present else 1 - probability, present == (value in expected)
        else:
            yield probabilities[str(predicted)], predicted == expected


@dataclass(frozen=True)
class ResampledMetrics:
    """The proportions of `Metrics` in every resample. Equal examples give equal resamples."""

    overall: dict[str, BootstrapStatistic]
    f1_by_group: dict[str, BootstrapStatistic]
    sensitivity_by_class: dict[str, BootstrapStatistic]


def compute_metrics(
    schema: Schema, examples: Sequence[Example], predictions: Sequence[Prediction]
) -> Metrics:
    """Score each prediction against the example at its position.

    Blank annotations are excluded. A withheld concept value or label counts as incorrect.

    Raises:
        LangCBMError: if there are no examples.
    """
    statistics = resample_metrics(schema, examples, predictions)
    f1_by_group = _compute_estimates(statistics.f1_by_group)
    label_reliability = ReliabilityBins.from_confidence_pairs(
        iter_label_confidence_pairs(examples, predictions)
    )
    overall: dict[str, Any] = {
        name: statistic.compute_estimate() for name, statistic in statistics.overall.items()
    }
    return Metrics(
        images=len(examples),
        **overall,
        f1_by_group=f1_by_group,
        sensitivity_by_class=_compute_estimates(statistics.sensitivity_by_class),
        label_calibration_error=label_reliability.calibration_error,
        concept_calibration_error=_compute_concept_calibration_error(schema, examples, predictions),
        label_calibration_count=int(label_reliability.bin_counts.sum()),
        concept_calibration_count=sum(map(_has_concept_probabilities, examples, predictions)),
        unmeasured_groups=tuple(name for name in schema.groups if name not in f1_by_group),
    )


def resample_metrics(
    schema: Schema, examples: Sequence[Example], predictions: Sequence[Prediction]
) -> ResampledMetrics:
    if not examples:
        raise LangCBMError("There are no examples to measure the model on.")
    labels, sensitivity_by_class = _resample_labels(examples, predictions)
    concepts, f1_by_group = _resample_concepts(schema, examples, predictions)
    return ResampledMetrics(concepts | labels, f1_by_group, sensitivity_by_class)


def _compute_concept_calibration_error(
    schema: Schema, examples: Sequence[Example], predictions: Sequence[Prediction]
) -> float | None:
    """Return the mean ECE over groups, so that over- and underconfidence do not cancel."""
    bins_by_group = (
        ReliabilityBins.from_confidence_pairs(
            iter_concept_confidence_pairs(schema, group, examples, predictions)
        )
        for group in schema.groups
    )
    errors = [error for bins in bins_by_group if (error := bins.calibration_error) is not None]
    return fmean(errors) if errors else None


def _resample_labels(
    examples: Sequence[Example], predictions: Sequence[Prediction]
) -> tuple[dict[str, BootstrapStatistic], dict[str, BootstrapStatistic]]:
    """Return the overall label statistics, and the sensitivity of each class."""
    patients = [example.patient for example in examples]
    correct = np.array([[e.label == p.label] for e, p in zip(examples, predictions, strict=True)])
    scored = np.array([[prediction.status == "scored"] for prediction in predictions])
    classes, class_of_row = np.unique([e.label for e in examples], return_inverse=True)
    in_class = np.eye(len(classes), dtype=bool)[class_of_row]
    all_rows = np.ones_like(correct)
    denominators = np.hstack([all_rows, all_rows, scored, in_class])
    numerators = np.hstack([correct, scored, scored & correct, in_class & correct])
    totals, hits = resample_counts([denominators, numerators], patients)
    [patient_counts] = count_patients_by_column([denominators], patients)
    accuracy, coverage, scored_accuracy, *sensitivities = BootstrapStatistic.from_columns(
        divide_or_nan(hits, totals), totals, patient_counts
    )
    balanced = BootstrapStatistic.from_mean(
        sensitivities, len(examples), int(accuracy.patient_count)
    )
    # With one class, a constant prediction would score 100%.
    class_counts = np.sum([~np.isnan(sensitivity.draws) for sensitivity in sensitivities], axis=0)
    balanced = replace(balanced, draws=np.where(class_counts > 1, balanced.draws, np.nan))
    overall = {
        "label_accuracy": accuracy,
        "balanced_accuracy": balanced,
        "scored_share": coverage,
        "scored_accuracy": scored_accuracy,
    }
    return overall, dict(zip(classes.tolist(), sensitivities, strict=True))


def _resample_concepts(
    schema: Schema, examples: Sequence[Example], predictions: Sequence[Prediction]
) -> tuple[dict[str, BootstrapStatistic], dict[str, BootstrapStatistic]]:
    """Return the overall concept statistics, and the F1 of each group."""
    patients = [example.patient for example in examples]
    actual, predicted, annotated = {}, {}, {}
    has_error = np.zeros((len(examples), 1), bool)
    for name, group in schema.groups.items():
        actual[name] = _encode_outcomes(
            group, (example.annotation.get(name) for example in examples)
        )
        annotated[name] = np.asarray(actual[name].any(axis=1, keepdims=True))
        predicted_values = (prediction.concepts.get(name) for prediction in predictions)
        predicted[name] = _encode_outcomes(group, predicted_values) & annotated[name]
        has_error |= (actual[name] != predicted[name]).any(axis=1, keepdims=True)
    has_annotation = np.any(list(annotated.values()), axis=0)
    events = []
    for name in schema.groups:
        events += [actual[name], predicted[name], actual[name] & predicted[name]]
    *totals, matchable, matched = resample_counts(
        [*events, has_annotation, has_annotation & ~has_error], patients
    )
    actual_totals, predicted_totals, hit_totals = totals[0::3], totals[1::3], totals[2::3]

    def count_sample(rows: NDArray[np.bool_]) -> tuple[int, int]:
        """Count the images and the patients in `rows`, of shape (rows, 1)."""
        return int(rows.sum()), int(count_patients_by_column([rows], patients)[0][0])

    f1_by_group, in_macro_f1 = {}, np.zeros_like(has_annotation)
    patient_counts = count_patients_by_column(list(actual.values()), patients)
    for index, (name, group) in enumerate(schema.groups.items()):
        f1 = _compute_f1(group, actual_totals[index], predicted_totals[index], hit_totals[index])
        outcomes = BootstrapStatistic.from_columns(f1, actual_totals[index], patient_counts[index])
        f1_by_group[name] = BootstrapStatistic.from_mean(outcomes, *count_sample(annotated[name]))
        if f1_by_group[name].is_defined:
            in_macro_f1 |= annotated[name]

    image_count, patient_count = count_sample(has_annotation)
    decision_counts, hits = (np.hstack(parts).sum(axis=1) for parts in (actual_totals, hit_totals))
    accuracy, match = divide_or_nan(hits, decision_counts), divide_or_nan(matched, matchable)[:, 0]
    macro_f1 = BootstrapStatistic.from_mean(list(f1_by_group.values()), *count_sample(in_macro_f1))
    overall = {
        "concept_macro_f1": macro_f1,
        "concept_accuracy": BootstrapStatistic(
            accuracy, image_count, decision_counts[0], patient_count
        ),
        "whole_vector_match": BootstrapStatistic(match, image_count, image_count, patient_count),
    }
    return overall, f1_by_group


def _encode_outcomes(group: Group, values: Iterable[ConceptValue | None]) -> NDArray[np.bool_]:
    """Return shape (rows, values). An any-of group has as many more columns, for "absent"."""
    distinct: dict[ConceptValue | None, int] = {}
    rows = [distinct.setdefault(value, len(distinct)) for value in values]
    table = np.array([group.encode_value(value) for value in distinct])
    is_known = np.array([[value is not None] for value in distinct])
    outcomes: NDArray[np.bool_] = group.expand_outcomes(table).astype(bool) & is_known
    return outcomes.take(rows, axis=0)


def _compute_f1(
    group: Group, actual: BootstrapDraws, predicted: BootstrapDraws, hits: BootstrapDraws
) -> BootstrapDraws:
    """Return 2 hits / (actual + predicted) for each column of `_encode_outcomes`.

    It is NaN for an outcome that is never annotated, and for one that is the only annotated
    outcome of its decision, where a constant prediction would score 100%.
    """
    occurs = actual > 0
    if group.is_multi_label:
        present, absent = np.hsplit(occurs, 2)
        varies = np.tile(present & absent, 2)
    else:
        varies = occurs.sum(axis=1, keepdims=True) > 1
    return np.where(occurs & varies, divide_or_nan(2 * hits, actual + predicted), np.nan)


def _has_concept_probabilities(example: Example, prediction: Prediction) -> bool:
    """Whether the image contributes to the concept calibration error."""
    return any(
        prediction.probabilities.get(group) and group in prediction.concepts
        for group in example.annotation
    )


def _compute_estimates(statistics: Mapping[str, BootstrapStatistic]) -> dict[str, Estimate]:
    """Return the estimates of the statistics that are defined."""
    estimates = {name: statistic.compute_estimate() for name, statistic in statistics.items()}
    return {name: estimate for name, estimate in estimates.items() if estimate}
