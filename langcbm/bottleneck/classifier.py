"""The linear classifier from concept features to class probabilities, run as an ONNX graph."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from langcbm.bottleneck.onnx_session import OnnxSession
from langcbm.concepts.schema import Annotation, Schema, get_concept_columns, to_value_tuple

ConceptFeatures = NDArray[np.float32]
"""Shape (rows, values): 1 where a value is present, and 0 where it is absent or unknown."""


def get_feature_names(schema: Schema) -> list[str]:
    """Return the concept columns sorted, so that reordering the schema changes no model."""
    return sorted(get_concept_columns(schema))


def encode_concept_features(
    annotations: Sequence[Annotation], names: Sequence[str]
) -> ConceptFeatures:
    column_indices = {name: index for index, name in enumerate(names)}
    features = np.zeros((len(annotations), len(names)), np.float32)
    for row, annotation in zip(features, annotations, strict=True):
        for group, concept_value in annotation.items():
            for value in to_value_tuple(concept_value):
                row[column_indices[f"{group}={value}"]] = 1
    return features


class Classifier:
    def __init__(self, graph: bytes) -> None:
        self._session = OnnxSession(graph)
        self.feature_names = self._session.get_metadata_list("features")
        self.classes = self._session.get_metadata_list("classes")

    @cached_property
    def weights(self) -> NDArray[np.float64]:
        """(classes, values): each class's coefficients minus the mean of the other classes'."""
        coefficients, _ = self._linear_parameters
        mean_of_others = (coefficients.sum(0) - coefficients) / (len(coefficients) - 1)
        return np.asarray(coefficients - mean_of_others)

    def compute_margins(
        self, features: ConceptFeatures, label_index: int
    ) -> tuple[NDArray[np.float64], ...]:
        """Return the logit margin of class `label_index` over each class, and its coefficients.

        `features` is one row. The results have the shapes (classes,) and (classes, values).
        """
        coefficients, intercepts = self._linear_parameters
        slopes = coefficients[label_index] - coefficients
        return slopes @ features + intercepts[label_index] - intercepts, slopes

    @cached_property
    def _linear_parameters(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The coefficients and intercepts, recovered from each one-hot input and the zero input."""
        probes = np.eye(len(self.feature_names) + 1, len(self.feature_names), dtype=np.float32)
        log_probabilities = np.log(self.predict_probabilities(probes).astype(float).clip(1e-37))
        return (log_probabilities[:-1] - log_probabilities[-1]).T, log_probabilities[-1]

    def predict_probabilities(self, features: ConceptFeatures) -> NDArray[np.float32]:
        """Return shape (rows, classes)."""
        if not len(features):
            return np.zeros((0, len(self.classes)), np.float32)
        return np.asarray(self._session.run(["probabilities"], {"concepts": features})[0])
