"""Intervention curves: label accuracy as a simulated expert corrects more concept groups.

The expert is queried about every annotated group of every image, in the order of an intervention
policy, and may be noisy.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from langcbm.bottleneck.decision import Bottleneck
from langcbm.bottleneck.intervention_policies import (
    BEST_NON_ORACLE_POLICY,
    INTERVENTION_POLICIES,
    InterventionPolicy,
    score_expected_change,
    score_oracle,
    score_uncertainty,
)
from langcbm.bottleneck.interventions import (
    FloatArray,
    IndexArray,
    IntervenableModel,
    IntervenablePredictions,
    InterventionBatch,
)
from langcbm.concepts.schema import ConceptMatrix, Schema, encode_concept_labels, get_group_slices
from langcbm.errors import LangCBMError, format_list
from langcbm.prediction import Prediction
from langcbm.serialization import StrictModel

if TYPE_CHECKING:
    from langcbm.data.examples import Example


_SIMULATION_BATCH_SIZE = 512
_TRIAL_COUNT = 5
_MIN_UNCERTAINTY = 1e-7  # float32 rounds a higher confidence to 1


class InterventionAccuracyCurve(StrictModel):
    policy: InterventionPolicy
    expert_accuracy: float
    accuracy: tuple[float, ...]
    """The label accuracy after 0, 1, ... corrections per image, up to the group count."""
    corrections: tuple[float, ...]
    """The mean number of corrections applied at each point; blank annotations lower it."""
    area: float
    """The normalized area under the curve, from 0 to 1."""
    correctable_errors: int
    """The gain in correct labels with every annotated group corrected; may be negative."""
    halfway: float | None
    """The mean corrections that fix half of `correctable_errors`; None if 0 or never reached."""


@dataclass(frozen=True)
class InterventionHistory:
    """Each array is (images, rounds). An image gets one intervention a round while any remains."""

    is_intervened: NDArray[np.bool_]
    gains: NDArray[np.int8]
    """1 where the intervention made the label correct, and -1 where it made it incorrect."""
    priority: FloatArray
    """The policy's score, times the probability that the label was incorrect beforehand."""


def compute_evaluation_curves(
    bottleneck: Bottleneck, examples: Sequence[Example], predictions: Sequence[Prediction]
) -> list[InterventionAccuracyCurve]:
    """Return LangCBM's curves for the random policy and for the best non-oracle policy."""
    schema, model = bottleneck.schema, IntervenablePredictions(bottleneck, predictions)
    concept_labels = encode_concept_labels([example.annotation for example in examples], schema)
    labels = [example.label for example in examples]
    policies: tuple[InterventionPolicy, ...] = ("random", BEST_NON_ORACLE_POLICY)
    return [
        compute_intervention_curve(schema, model, concept_labels, labels, policy)
        for policy in policies
    ]


def compute_intervention_curve(
    schema: Schema,
    model: IntervenableModel,
    concept_labels: ConceptMatrix,
    labels: Sequence[str],
    policy: InterventionPolicy = "random",
    expert_accuracy: float = 1.0,
    seed: int = 0,
) -> InterventionAccuracyCurve:
    """Compute the label accuracy after each number of corrections per image.

    A withheld label counts as incorrect, and a group with a blank annotation is never queried. If
    the policy or the expert is random, the curve is the mean of `_TRIAL_COUNT` trials.

    Raises:
        LangCBMError: There are no images, or an argument is invalid.
    """
    _validate_arguments(model, concept_labels, labels, policy, expert_accuracy)
    index = {name: column for column, name in enumerate(model.classes)}
    classes = np.array([index.get(label, -1) for label in labels])
    # Two streams, so that the expert's errors are the same for every policy.
    policy_generator, expert_generator = np.random.default_rng(seed).spawn(2)
    trials = []
    for _ in range(_TRIAL_COUNT if policy == "random" or expert_accuracy < 1 else 1):
        expert_labels = simulate_expert_labels(
            concept_labels, schema, expert_accuracy, expert_generator
        )
        history = _simulate_interventions(
            schema, model, policy, concept_labels, classes, expert_labels, policy_generator
        )
        trials.append(_accumulate_gains(history, policy))
    correction_counts, gains = np.mean(trials, axis=0)
    initial_correct_count = _count_correct(model, np.full_like(concept_labels, np.nan), classes)
    correctable_count = _count_correct(model, concept_labels, classes) - initial_correct_count
    accuracy = (initial_correct_count + gains) / len(labels)
    corrections = correction_counts / len(labels)
    return InterventionAccuracyCurve(
        policy=policy,
        expert_accuracy=expert_accuracy,
        accuracy=accuracy.tolist(),
        corrections=corrections.tolist(),
        area=np.trapezoid(accuracy) / len(schema.groups),
        correctable_errors=correctable_count,
        halfway=_interpolate_corrections(correctable_count / 2, gains, corrections),
    )


def simulate_expert_labels(
    concept_labels: ConceptMatrix, schema: Schema, accuracy: float, generator: np.random.Generator
) -> ConceptMatrix:
    """Return `concept_labels` with each group corrupted with probability 1 - `accuracy`.

    A corrupted group gets another value, or in an any-of group has one value flipped. Missing
    annotations stay missing.
    """
    expert_labels = concept_labels.copy()
    for name, span in get_group_slices(schema).items():
        group_labels, value_count = expert_labels[:, span], span.stop - span.start
        (corrupted_rows,) = (
            (generator.random(len(group_labels)) >= accuracy) & ~np.isnan(group_labels[:, 0])
        ).nonzero()
        if schema.groups[name].is_multi_label:
            flipped = generator.integers(value_count, size=len(corrupted_rows))
            group_labels[corrupted_rows, flipped] = 1 - group_labels[corrupted_rows, flipped]
        else:
            other_indices = group_labels[corrupted_rows].argmax(axis=1) + generator.integers(
                1, value_count, len(corrupted_rows)
            )
            group_labels[corrupted_rows] = np.eye(value_count)[other_indices % value_count]
    return expert_labels


def _simulate_interventions(
    schema: Schema,
    model: IntervenableModel,
    policy: InterventionPolicy,
    concept_labels: ConceptMatrix,
    classes: IndexArray,
    expert_labels: ConceptMatrix,
    generator: np.random.Generator,
) -> InterventionHistory:
    """Apply `expert_labels` group by group. `classes` holds the true class indices."""
    shape = len(classes), len(schema.groups)
    history = InterventionHistory(np.zeros(shape, bool), np.zeros(shape, np.int8), np.zeros(shape))
    for rows in _split_index_batches(len(classes)):
        batch, batch_labels = InterventionBatch(schema, model, rows), expert_labels[rows]
        batch.is_pending &= ~batch.find_missing_groups(batch_labels)
        compute_scores = _create_scorer(
            policy, batch, concept_labels[rows], classes[rows], generator
        )
        scores, changed_rows = np.zeros(batch.is_pending.shape), np.arange(len(rows))
        for round_index in range(batch.is_pending.sum(axis=1).max()):
            # Most interventions confirm the prediction, so rescore only the changed rows.
            scores[changed_rows] = compute_scores(changed_rows)
            if policy != "random":
                scores[batch.is_unanswered] = np.inf
            cases = np.flatnonzero(batch.is_pending.any(axis=1))
            groups = np.where(batch.is_pending, scores, -np.inf)[cases].argmax(axis=1)
            previous_probabilities, images = batch.class_probabilities[cases], rows[cases]
            changed_rows = batch.apply_intervention(cases, groups, batch_labels)
            was_correct = _is_label_correct(previous_probabilities, classes[images])
            is_correct = _is_label_correct(batch.class_probabilities[cases], classes[images])
            uncertainty = np.maximum(1 - previous_probabilities.max(axis=1), _MIN_UNCERTAINTY)
            history.is_intervened[images, round_index] = True
            history.gains[images, round_index] = is_correct.astype(np.int8) - was_correct
            history.priority[images, round_index] = scores[cases, groups] * uncertainty
    return history


def _split_index_batches(image_count: int) -> list[IndexArray]:
    return np.split(
        np.arange(image_count), range(_SIMULATION_BATCH_SIZE, image_count, _SIMULATION_BATCH_SIZE)
    )


def _is_label_correct(probabilities: FloatArray, classes: IndexArray) -> NDArray[np.bool_]:
    return np.asarray((probabilities.argmax(axis=1) == classes) & probabilities.any(axis=1))


def _create_scorer(
    policy: InterventionPolicy,
    batch: InterventionBatch,
    concept_labels: ConceptMatrix,
    classes: IndexArray,
    generator: np.random.Generator,
) -> Callable[[IndexArray], FloatArray]:
    match policy:
        case "random":
            return generator.random(batch.is_pending.shape).__getitem__
        case "uncertainty":
            return partial(score_uncertainty, batch)
        case "expected-change" | "triage":
            return partial(score_expected_change, batch)
        case "oracle":
            return lambda cases: score_oracle(batch, cases, concept_labels, classes)


def _validate_arguments(
    model: IntervenableModel,
    concept_labels: ConceptMatrix,
    labels: Sequence[str],
    policy: str,
    expert_accuracy: float,
) -> None:
    if not len(labels):
        raise LangCBMError("There are no images to correct.")
    if concept_labels.shape != model.concept_probabilities.shape or len(concept_labels) != len(
        labels
    ):
        raise LangCBMError(
            f"concept_probabilities has shape {model.concept_probabilities.shape}, but "
            f"concept_labels has shape {concept_labels.shape} and there are {len(labels)} labels."
        )
    if policy not in INTERVENTION_POLICIES:
        raise LangCBMError(
            f"There is no policy {policy!r}. Policies: {format_list(INTERVENTION_POLICIES)}."
        )
    if not 0 <= expert_accuracy <= 1:
        raise LangCBMError(f"expert_accuracy must be from 0 to 1, not {expert_accuracy}.")


def _accumulate_gains(history: InterventionHistory, policy: InterventionPolicy) -> NDArray[np.int_]:
    """Return (2, groups + 1): the cumulative corrections and label gains at each curve point."""
    is_intervened = history.is_intervened
    correction_counts = np.cumsum([0, *is_intervened.sum(axis=0)])
    if policy == "triage":
        # An image's later intervention never precedes its earlier ones, whatever its priority.
        sort_keys = -np.minimum.accumulate(history.priority, axis=1)
    else:
        sort_keys = np.indices(is_intervened.shape)[1]
    sorted_gains = history.gains[is_intervened][np.argsort(sort_keys[is_intervened], kind="stable")]
    return np.array([correction_counts, np.append(0, sorted_gains).cumsum()[correction_counts]])


def _count_correct(
    model: IntervenableModel, interventions: ConceptMatrix, classes: IndexArray
) -> int:
    correct_count = 0
    for rows in _split_index_batches(len(classes)):
        probabilities = model.predict_class_probabilities(rows, interventions[rows])
        correct_count += int(_is_label_correct(probabilities, classes[rows]).sum())
    return correct_count


def _interpolate_corrections(
    target_gain: float, gains: FloatArray, corrections: FloatArray
) -> float | None:
    if target_gain <= 0 or gains.max() < target_gain:
        return None
    step = int((gains >= target_gain).argmax())
    return float(
        np.interp(target_gain, gains[step - 1 : step + 1], corrections[step - 1 : step + 1])
    )
