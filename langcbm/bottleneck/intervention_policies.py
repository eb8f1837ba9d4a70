"""Intervention policies, which rank the concept groups that a person should check first.

Each `score_*` function returns shape (cases, groups). `suggest_interventions` applies the
expected-change policy to one prediction, for the review page.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from langcbm.bottleneck.classifier import Classifier, encode_concept_features
from langcbm.bottleneck.counterfactual import Counterfactual, find_minimal_counterfactual
from langcbm.bottleneck.decision import Bottleneck
from langcbm.bottleneck.interventions import (
    FloatArray,
    IndexArray,
    IntervenablePredictions,
    InterventionBatch,
)
from langcbm.concepts.schema import Annotation, ConceptMatrix, Group
from langcbm.prediction import Prediction

InterventionPolicy = Literal["random", "uncertainty", "expected-change", "triage", "oracle"]
"""`triage` orders an image's groups by expected change, and also chooses which image is next."""
INTERVENTION_POLICIES: tuple[InterventionPolicy, ...] = get_args(InterventionPolicy)
BEST_NON_ORACLE_POLICY: InterventionPolicy = "triage"
"""The oracle needs the ground-truth labels, so it serves only as an upper bound."""

_MIN_OUTCOME_PROBABILITY = 1e-4
"""Less probable outcomes are left out of an expectation."""
_MAX_UNCERTAIN_VALUES = 6
"""An any-of group has 2^values outcomes, so only this many of its least certain values vary."""

_TIE_BREAK_WEIGHT = 1e-9
_MIN_LOG_ARGUMENT = 1e-30


@dataclass(frozen=True, slots=True)
class GroupPriority:
    group: str
    expected_gain: float
    """The expected KL divergence of the class distribution, in nats. About 0 with no label."""
    is_unanswered: bool


@dataclass(frozen=True, slots=True)
class InterventionAdvice:
    """Guidance for reviewing one prediction. Without a label, only `checks` is filled.

    Attributes:
        checks: The groups not yet confirmed: unanswered ones, then by descending expected gain.
        contributions: What each predicted `group=value` adds to the label's logit, relative to
            the mean of the other classes, in descending order.
        change: The smallest change of unconfirmed groups that gives another label, if any does.
    """

    checks: tuple[GroupPriority, ...]
    contributions: Mapping[str, float]
    change: Counterfactual | None


def suggest_interventions(
    bottleneck: Bottleneck, prediction: Prediction, confirmed: Collection[str] = ()
) -> InterventionAdvice:
    model, cases = IntervenablePredictions(bottleneck, [prediction]), np.arange(1)
    groups, batch = bottleneck.schema.groups, InterventionBatch(bottleneck.schema, model, cases)
    batch.is_pending[0] = [name not in confirmed for name in groups]
    scores = np.nan_to_num(score_expected_change(batch, cases)[0]).clip(0)
    checks = [
        GroupPriority(name, score, is_unanswered=name not in prediction.concepts)
        for name, score in zip(groups, scores.tolist(), strict=True)
        if name not in confirmed
    ]
    checks.sort(key=lambda check: (not check.is_unanswered, -check.expected_gain))
    if prediction.label is None:
        return InterventionAdvice(tuple(checks), {}, None)
    return InterventionAdvice(
        tuple(checks),
        _compute_contributions(bottleneck.classifier, prediction.concepts, prediction.label),
        find_minimal_counterfactual(
            bottleneck, prediction.concepts, model.concept_probabilities[0], confirmed
        ),
    )


def _compute_contributions(
    classifier: Classifier, concepts: Annotation, label: str
) -> dict[str, float]:
    present_columns = np.flatnonzero(encode_concept_features([concepts], classifier.feature_names))
    weights = classifier.weights[classifier.classes.index(label)]
    return {
        classifier.feature_names[column]: float(weights[column])
        for column in sorted(present_columns, key=lambda column: -weights[column])
    }


def score_uncertainty(batch: InterventionBatch, cases: IndexArray) -> FloatArray:
    """Return each group's entropy; for an any-of group, the sum of its binary entropies."""
    entropies = []
    for group, probabilities in zip(batch.groups, batch.concept_probabilities, strict=True):
        outcomes = group.expand_outcomes(probabilities[cases])
        entropies.append(-(outcomes * _safe_log(outcomes)).sum(axis=1))
    return np.column_stack(entropies)


def score_expected_change(batch: InterventionBatch, cases: IndexArray) -> FloatArray:
    """Return the expected KL(classes after the intervention || classes before it).

    The expectation is over the group's predicted distribution. Entropy breaks ties, so it alone
    decides while the label is withheld.
    """
    scores = _TIE_BREAK_WEIGHT * score_uncertainty(batch, cases)
    log_probabilities = _safe_log(batch.class_probabilities[cases])
    has_label = batch.class_probabilities[cases].any(axis=1)
    for index, group in enumerate(batch.groups):
        (pending,) = (batch.is_pending[cases, index] & has_label).nonzero()
        rows, outcomes, outcome_probabilities = _enumerate_outcomes(
            group, batch.concept_probabilities[index][cases[pending]]
        )
        rows = pending[rows]
        updated = batch.simulate_intervention(cases[rows], index, outcomes)
        divergence = (updated * (_safe_log(updated) - log_probabilities[rows])).sum(axis=1)
        scores[:, index] += np.bincount(rows, outcome_probabilities * divergence, len(cases))
    return scores


def score_oracle(
    batch: InterventionBatch, cases: IndexArray, concept_labels: ConceptMatrix, classes: IndexArray
) -> FloatArray:
    """Return the probability of each case's true class after setting a group to its label."""
    scores = np.zeros(batch.is_pending[cases].shape)
    for index, columns in enumerate(batch.group_slices):
        (pending,) = batch.is_pending[cases, index].nonzero()
        pending_cases = cases[pending]
        updated = batch.simulate_intervention(
            pending_cases, index, concept_labels[pending_cases, columns]
        )
        scores[pending, index] = updated[np.arange(len(pending_cases)), classes[pending_cases]]
    return scores


def _enumerate_outcomes(
    group: Group, probabilities: FloatArray
) -> tuple[IndexArray, FloatArray, FloatArray]:
    """Return each outcome's row in `probabilities`, its 0/1 encoding, and its probability."""
    if not group.is_multi_label:
        rows, values = (probabilities >= _MIN_OUTCOME_PROBABILITY).nonzero()
        return rows, np.eye(probabilities.shape[1])[values], probabilities[rows, values]
    uncertainty = np.minimum(probabilities, 1 - probabilities)
    uncertain_columns = np.argsort(-uncertainty, axis=1)[:, :_MAX_UNCERTAIN_VALUES]
    uncertainty, column_count = (
        np.take_along_axis(uncertainty, uncertain_columns, 1),
        uncertain_columns.shape[1],
    )
    flips = (np.arange(2**column_count)[:, None] >> np.arange(column_count) & 1).astype(bool)
    outcome_probabilities = np.exp(
        _safe_log(uncertainty) @ flips.T + _safe_log(1 - uncertainty) @ ~flips.T
    )
    rows, patterns = (outcome_probabilities >= _MIN_OUTCOME_PROBABILITY).nonzero()
    outcomes = probabilities[rows] > 0.5
    outcomes[np.arange(len(rows))[:, None], uncertain_columns[rows]] ^= flips[patterns]
    return rows, outcomes.astype(float), outcome_probabilities[rows, patterns]


def _safe_log(probabilities: FloatArray) -> FloatArray:
    return np.asarray(np.log(np.maximum(probabilities, _MIN_LOG_ARGUMENT)))
