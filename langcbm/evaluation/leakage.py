"""Concept leakage: the label information in a bottleneck beyond that of the true concepts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from langcbm.bottleneck.interventions import FloatArray, IndexArray
from langcbm.concepts.schema import ConceptMatrix, Schema
from langcbm.errors import LangCBMError, require_extra
from langcbm.evaluation.intervention_curves import simulate_expert_labels
from langcbm.serialization import StrictModel

_PROBE_FOLD_COUNT = 5
_MAX_COMPONENTS = 64
_CONTROL_ACCURACY = 0.9
_CONTROL_MAX_OFFSET = 0.1


class ConceptLeakage(StrictModel):
    """Both fields are fractions of the label's entropy."""

    score: float
    """What the bottleneck explains and the true concepts do not."""
    ceiling: float
    """What the true concepts leave unexplained. No model can score more on this data."""


def compute_concept_leakage(
    bottleneck: FloatArray, concept_labels: ConceptMatrix, labels: Sequence[str], seed: int = 0
) -> ConceptLeakage:
    """I(label; bottleneck | true concepts) / H(label), from the held-out log loss of probes.

    `bottleneck` is (images, n): the class head's input. NaN counts as 0 in both matrices.

    Raises:
        LangCBMError: if the lengths differ, or there are too few images or classes.
    """
    if not len(bottleneck) == len(concept_labels) == len(labels):
        raise LangCBMError(
            f"The bottleneck has {len(bottleneck)} rows and concept_labels {len(concept_labels)}, "
            f"for {len(labels)} labels."
        )
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    if (counts >= _PROBE_FOLD_COUNT).sum() < 2:
        raise LangCBMError(
            f"The leakage score needs two classes with {_PROBE_FOLD_COUNT} images or more each."
        )
    entropy = -np.log(counts / len(labels))[classes].mean()
    concepts = np.nan_to_num(concept_labels)
    residuals = _compute_residual_components(np.nan_to_num(bottleneck).astype(float), concepts)
    concept_loss = min(entropy, _compute_best_probe_loss(concepts, classes, seed))
    joint_loss = (
        _compute_best_probe_loss(np.hstack([concepts, residuals]), classes, seed)
        if residuals.size
        else concept_loss
    )
    return ConceptLeakage(
        score=max(0, concept_loss - joint_loss) / entropy, ceiling=concept_loss / entropy
    )


def build_leakage_controls(
    schema: Schema, concept_labels: ConceptMatrix, labels: Sequence[str], seed: int = 0
) -> dict[str, FloatArray]:
    """Return a positive and a negative control, which round to the same concepts.

    Both have errors that are independent of the class. The positive control also encodes the class
    in its fractional part.
    """
    generator = np.random.default_rng(seed)
    noisy_labels = np.nan_to_num(
        simulate_expert_labels(concept_labels, schema, _CONTROL_ACCURACY, generator)
    )
    names, classes = np.unique(labels, return_inverse=True)
    codes = generator.uniform(0, _CONTROL_MAX_OFFSET, (len(names), concept_labels.shape[1]))
    return {"built to leak": np.abs(noisy_labels - codes[classes]), "cannot leak": noisy_labels}


def _compute_residual_components(bottleneck: FloatArray, concepts: ConceptMatrix) -> FloatArray:
    """Return the unit-variance principal components of `bottleneck`'s residual on `concepts`.

    On the raw bottleneck, a probe's L2 penalty would suppress a weak signal, and a copy of the
    concepts would reduce that penalty.
    """
    deviations = bottleneck.std(axis=0)
    scaled = bottleneck / np.where(deviations > 0, deviations, 1)
    design = np.column_stack([concepts, np.ones(len(concepts))])
    residuals = scaled - design @ np.linalg.lstsq(design, scaled)[0]
    directions, singular_values, _ = np.linalg.svd(
        residuals / np.sqrt(len(residuals)), full_matrices=False
    )
    return np.asarray(
        directions[:, singular_values > 1e-4][:, :_MAX_COMPONENTS] * np.sqrt(len(residuals))
    )


def _compute_best_probe_loss(features: FloatArray, classes: IndexArray, seed: int) -> float:
    """Return the best probe's loss. One is a tree ensemble, since labels may be nonlinear."""
    with require_extra("train", "The leakage score"):
        from sklearn.ensemble import ExtraTreesClassifier
        from sklearn.linear_model import LogisticRegression

    probes = [
        *(LogisticRegression(C=c, max_iter=1000) for c in (0.1, 1, 100)),
        ExtraTreesClassifier(
            30, min_samples_leaf=3, max_leaf_nodes=512, max_features=0.5, random_state=seed
        ),
    ]
    shuffled = np.random.default_rng(seed).permutation(len(classes))
    folds = np.empty_like(classes)
    folds[shuffled[classes[shuffled].argsort(kind="stable")]] = (
        np.arange(len(classes)) % _PROBE_FOLD_COUNT
    )
    return min(_cross_validate_log_loss(probe, features, classes, folds) for probe in probes)


def _cross_validate_log_loss(
    probe: Any, features: FloatArray, classes: IndexArray, folds: IndexArray
) -> float:
    probabilities = np.zeros((len(classes), classes.max() + 1))
    for is_held_out in folds == np.arange(_PROBE_FOLD_COUNT)[:, None]:
        probe.fit(features[~is_held_out], classes[~is_held_out])
        probabilities[np.ix_(is_held_out, probe.classes_)] = probe.predict_proba(
            features[is_held_out]
        )
    # Clip: a class absent from a training fold has probability 0, which gives an infinite loss.
    true_class_probabilities = probabilities[np.arange(len(classes)), classes].clip(
        1 / len(classes)
    )
    return float(np.log(1 / true_class_probabilities).mean())
