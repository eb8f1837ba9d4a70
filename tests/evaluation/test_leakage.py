import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from langcbm.concepts.schema import encode_concept_labels
from langcbm.errors import LangCBMError
from langcbm.evaluation.leakage import build_leakage_controls, compute_concept_leakage
from tests.bottleneck.linear_models import SHAPES, random_annotation

_rng = np.random.default_rng(0)
CONCEPT_LABELS = encode_concept_labels(
    [random_annotation(SHAPES, _rng) for _ in range(300)], SHAPES
)
BAR, RED = CONCEPT_LABELS[:, 3].astype(int), CONCEPT_LABELS[:, 5].astype(int)
HIDDEN = _rng.integers(2, size=len(CONCEPT_LABELS))
LABELS = [f"class {index}" for index in 2 * BAR + HIDDEN]
"""Two bits, of which the concepts determine one."""


def test_leakage_is_detected_only_in_positive_control():
    positive_control, negative_control = (
        build_leakage_controls(SHAPES, CONCEPT_LABELS, LABELS)[n]
        for n in ("built to leak", "cannot leak")
    )
    assert (positive_control.round() == negative_control).all()
    leakage = compute_concept_leakage(positive_control, CONCEPT_LABELS, LABELS)
    assert (leakage.score, leakage.ceiling) == pytest.approx((0.5, 0.5), abs=0.06)
    assert compute_concept_leakage(negative_control, CONCEPT_LABELS, LABELS).score < 0.02


def test_leakage_is_detected_in_layer_trained_on_class():
    images = np.column_stack([BAR, HIDDEN]) + np.random.default_rng(1).normal(0, 0.15, (300, 2))
    layer = LogisticRegression().fit(images, LABELS)
    assert (
        compute_concept_leakage(layer.decision_function(images), CONCEPT_LABELS, LABELS).score > 0.4
    )


def test_function_of_concepts_has_no_leakage():
    xor_labels = BAR ^ RED
    assert (
        compute_concept_leakage(xor_labels[:, None], CONCEPT_LABELS, xor_labels.astype(str)).score
        < 0.05
    )
    assert compute_concept_leakage(3 * CONCEPT_LABELS + 1, CONCEPT_LABELS, LABELS).score == 0


def test_leakage_accepts_blanks_and_single_image_class():
    concept_labels = CONCEPT_LABELS[:60].copy()
    concept_labels[0, :3] = np.nan
    assert (
        0
        < compute_concept_leakage(concept_labels, concept_labels, ["rare", *LABELS[1:60]]).ceiling
        < 1
    )


def test_leakage_rejects_too_few_or_unaligned_rows():
    with pytest.raises(LangCBMError, match="two classes with 5 images"):
        compute_concept_leakage(CONCEPT_LABELS[:6], CONCEPT_LABELS[:6], LABELS[:6])
    with pytest.raises(LangCBMError, match="6 rows and concept_labels 300"):
        compute_concept_leakage(CONCEPT_LABELS[:6], CONCEPT_LABELS, LABELS)


def test_ceiling_is_positive_zero_if_concepts_determine_class():
    concept_labels = np.eye(2, dtype=np.float32).repeat(20, axis=0)
    assert (
        f"{compute_concept_leakage(concept_labels, concept_labels, sorted('ab' * 20)).ceiling:.2f}"
        == "0.00"
    )
