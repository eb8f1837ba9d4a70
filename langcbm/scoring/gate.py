"""The quality gate: the minimum validation metrics that a model needs before it may score."""

import math
from typing import Self

from pydantic import Field

from langcbm.errors import format_list
from langcbm.scoring.metrics import Estimate, Metrics
from langcbm.serialization import StrictModel

_ROUNDING = 1e-9
_FALSE_FAILURE_RATE = 0.01
"""The probability, over all classes, that sampling error alone fails `min_class_sensitivity`."""


class GateThresholds(StrictModel):
    """The minimum validation metrics. The first two exceed the 0.5 of a constant predictor."""

    min_concept_macro_f1: float = Field(default=0.6, ge=0, le=1)
    min_balanced_accuracy: float = Field(default=0.6, ge=0, le=1)
    min_class_sensitivity: float = Field(default=0.1, ge=0, le=1)

    @classmethod
    def from_settings(cls, settings: "GateSettings") -> Self:
        return cls(**settings.model_dump(include=set(cls.model_fields)))

    def find_lowered_thresholds(self) -> list[str]:
        """Return the names of the thresholds that are below their defaults."""
        return [name for name, default in GateThresholds() if getattr(self, name) < default]


class GateSettings(GateThresholds):
    """The `gate` section of params.yaml."""

    champion_margin: float = Field(default=0, ge=0, le=1)


def find_threshold_failures(metrics: Metrics, settings: GateThresholds) -> tuple[str, ...]:
    """Return a message for each threshold missed. An absent metric meets only a threshold of 0."""
    thresholds = [
        ("Concept macro-F1", metrics.concept_macro_f1, settings.min_concept_macro_f1),
        ("Balanced accuracy", metrics.balanced_accuracy, settings.min_balanced_accuracy),
    ]
    failures = [
        f"{name} is {estimate.value:.2%}, below the floor of {threshold:.2%}."
        for name, estimate, threshold in thresholds
        if estimate and is_below_threshold(estimate, threshold)
    ]
    if metrics.concept_macro_f1 is None and settings.min_concept_macro_f1 > 0:
        failures.append(
            "Concept macro-F1 cannot be measured: no concept group has two different annotations "
            "in the validation split. Annotate more validation images."
        )
    if metrics.balanced_accuracy is None and settings.min_balanced_accuracy > 0:
        [only_class] = metrics.sensitivity_by_class
        failures.append(
            f"Balanced accuracy cannot be measured: every validation image ({metrics.images:,}) "
            f"is of the class {only_class!r}, so a constant answer would reach any floor."
        )
    if failing := find_failing_classes(metrics, settings.min_class_sensitivity):
        failures.append(
            f"Sensitivity is below the floor of {settings.min_class_sensitivity:.2%} "
            f"(gate.min_class_sensitivity) for {format_class_sensitivities(failing)}."
        )
    return tuple(failures)


def find_champion_failures(
    metrics: Metrics, champion: Metrics, settings: GateSettings
) -> tuple[str, ...]:
    """Return a message for each metric below the champion's by more than the margin.

    Pass metrics that were computed on the same images, never a champion's stored ones:
    those may follow an earlier definition.
    """
    pairs = [
        ("Concept macro-F1", metrics.concept_macro_f1, champion.concept_macro_f1),
        ("Label accuracy", metrics.label_accuracy, champion.label_accuracy),
    ]
    return tuple(
        f"{name} is {estimate.value:.2%}, below the champion's {champion_estimate.value:.2%} "
        f"by more than the margin of {settings.champion_margin:.2%}."
        for name, estimate, champion_estimate in pairs
        if estimate
        and champion_estimate
        and is_below_threshold(estimate, champion_estimate.value - settings.champion_margin)
    )


def is_below_threshold(estimate: Estimate, threshold: float) -> bool:
    return estimate.value < threshold - _ROUNDING


def find_failing_classes(metrics: Metrics, threshold: float) -> dict[str, Estimate]:
    """Return the classes whose sensitivity is significantly below `threshold`.

    The null hypothesis is a true sensitivity halfway between `threshold` and 1. The test is an
    exact one-sided binomial test, with a Bonferroni correction for the number of classes.
    """
    null_sensitivity = (1 + threshold) / 2
    return {
        name: estimate
        for name, estimate in metrics.sensitivity_by_class.items()
        if is_below_threshold(estimate, threshold)
        and _compute_binomial_cdf(*_get_counts(estimate), null_sensitivity)
        <= _FALSE_FAILURE_RATE / len(metrics.sensitivity_by_class)
    }


def format_class_sensitivities(sensitivities: dict[str, Estimate]) -> str:
    """Format as `'Basophil' (0 of 14 found)`, the lowest sensitivity first."""
    ordered = sorted(sensitivities.items(), key=lambda item: item[1].value)
    return format_list(
        ("{!r} ({:,} of {:,} found)".format(name, *_get_counts(value)) for name, value in ordered),
        limit=5,
    )


def _get_counts(sensitivity: Estimate) -> tuple[int, int]:
    """Return the number of correctly labelled images of a class, and of all its images."""
    image_count = sensitivity.count or 0
    return round(sensitivity.value * image_count), image_count


def _compute_binomial_cdf(hit_count: int, trial_count: int, probability: float) -> float:
    """Return P(X <= hit_count) for hit_count < trial_count. The base install has no SciPy."""
    if probability == 1:
        return 0
    return math.fsum(
        math.exp(
            math.lgamma(trial_count + 1)
            - math.lgamma(hits + 1)
            - math.lgamma(trial_count - hits + 1)
            + hits * math.log(probability)
            + (trial_count - hits) * math.log1p(-probability)
        )
        for hits in range(hit_count + 1)
    )
