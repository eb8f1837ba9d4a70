"""Fits the linear classifier, and exports it to ONNX."""

import json
import random
from collections.abc import Sequence
from typing import Literal

import numpy as np
from onnx.helper import set_model_props
from pydantic import Field
from skl2onnx import to_onnx
from skl2onnx.common.data_types import FloatTensorType
from sklearn.linear_model import LogisticRegression

from langcbm.bottleneck.classifier import encode_concept_features, get_feature_names
from langcbm.bottleneck.onnx_session import OPSET
from langcbm.concepts.schema import Annotation, Schema
from langcbm.errors import LangCBMError, format_list
from langcbm.serialization import StrictModel

_INTERVENTION_FRACTIONS = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)


class ClassifierSettings(StrictModel):
    """The `classifier` section of params.yaml."""

    c: float = Field(default=1.0, gt=0)
    balanced: bool = False
    fit_on: Literal["corrected", "predicted"] = "corrected"


def fit_classifier(
    concepts: Sequence[Annotation],
    labels: Sequence[str],
    schema: Schema,
    settings: ClassifierSettings,
    annotations: Sequence[Annotation] | None = None,
) -> LogisticRegression:
    """If `concepts` are predictions, `annotations` are the ground truth of the same images.

    A classifier fitted only on predictions compensates for the VLM's errors, and then misclassifies
    the true concepts of an intervention. So it is also fitted on partially corrected predictions.
    """
    if len(set(labels)) < 2:
        raise LangCBMError(f"Training needs two classes or more, not [{format_list(set(labels))}].")
    versions = [concepts]
    if annotations is not None and settings.fit_on == "corrected":
        versions = [
            _simulate_interventions(concepts, annotations, fraction)
            for fraction in _INTERVENTION_FRACTIONS
        ]
    classifier = LogisticRegression(
        C=settings.c / len(versions),  # an image counts once, however many versions it has
        class_weight="balanced" if settings.balanced else None,
        max_iter=2000,
    )
    names = get_feature_names(schema)
    features = np.vstack([encode_concept_features(version, names) for version in versions])
    return classifier.fit(features, list(labels) * len(versions))


def _simulate_interventions(
    predicted: Sequence[Annotation], annotations: Sequence[Annotation], fraction: float
) -> list[Annotation]:
    """Set each annotated group to its annotation with probability `fraction`."""
    rng = random.Random(str(fraction))
    return [
        {
            **concepts,
            **{group: annotation[group] for group in sorted(annotation) if rng.random() < fraction},
        }
        for concepts, annotation in zip(predicted, annotations, strict=True)
    ]


def export_classifier(classifier: LogisticRegression, schema: Schema) -> bytes:
    """Return an ONNX graph from `concepts` (rows, values) to `probabilities` (rows, classes)."""
    names = get_feature_names(schema)
    model = to_onnx(
        classifier,
        initial_types=[("concepts", FloatTensorType([None, len(names)]))],
        name="classifier",
        options={"zipmap": False},
        target_opset=OPSET,
    )
    # skl2onnx lists these in a set's order, which would give equal models different hashes.
    model.opset_import.sort(key=lambda opset: opset.domain)
    classes = classifier.classes_.tolist()
    set_model_props(model, {"features": json.dumps(names), "classes": json.dumps(classes)})
    return bytes(model.SerializeToString())
