"""Concept interventions on a batch of images, for any model that implements `IntervenableModel`.

Concept arrays have one column per schema value, like `langcbm.concepts.schema.ConceptMatrix`.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from langcbm.bottleneck.decision import Bottleneck
from langcbm.concepts.schema import (
    ConceptMatrix,
    Schema,
    encode_concept_labels,
    get_concept_columns,
    get_group_slices,
)
from langcbm.prediction import Prediction

IndexArray = NDArray[np.intp]
FloatArray = NDArray[np.floating[Any]]

_LABEL_SMOOTHING = 0.1
"""Where the VLM gave no probabilities, this fraction of the mass is spread uniformly over the
values. Without it, every group would have an expected gain of 0."""


class IntervenableModel(Protocol):
    """One model's predictions on a fixed list of images."""

    @property
    def classes(self) -> Sequence[str]: ...

    @property
    def concept_probabilities(self) -> FloatArray:
        """(images, values): each value's probability; NaN in a group that was left unanswered."""

    def predict_class_probabilities(
        self, rows: IndexArray, corrections: ConceptMatrix
    ) -> FloatArray:
        """Return shape (len(rows), classes), with a row of zeros where the label is withheld.

        `rows` are image indices, and may repeat. `corrections` is (len(rows), values), with 1 or 0
        in the corrected groups and NaN in the others.
        """


class IntervenablePredictions:
    """LangCBM's predictions as an `IntervenableModel`, with the labels of `Model.intervene`.

    Attributes:
        predicted_concepts: (images, values): the concepts extracted from each description, which
            are the classifier's only input; NaN in an unanswered group.
    """

    def __init__(self, bottleneck: Bottleneck, predictions: Sequence[Prediction]) -> None:
        schema, self._classifier = bottleneck.schema, bottleneck.classifier
        self.classes = self._classifier.classes
        self.predicted_concepts = encode_concept_labels(
            [prediction.concepts for prediction in predictions], schema
        )
        self.concept_probabilities = _build_concept_probabilities(
            schema, predictions, self.predicted_concepts
        )
        column_indices = {name: index for index, name in enumerate(get_concept_columns(schema))}
        self._feature_columns = np.array(
            [column_indices[name] for name in self._classifier.feature_names]
        )
        self._has_label = np.array([p.label is not None for p in predictions], bool)
        self._is_ood = np.array([p.foreign for p in predictions], bool)

    def predict_class_probabilities(
        self, rows: IndexArray, corrections: ConceptMatrix
    ) -> FloatArray:
        is_uncorrected = np.isnan(corrections)
        concepts = np.where(is_uncorrected, self.predicted_concepts[rows], corrections)
        is_withheld = np.isnan(concepts).any(axis=1) | self._is_ood[rows]
        # A truncated description has no label until a correction rewrites it.
        is_withheld |= ~self._has_label[rows] & is_uncorrected.all(axis=1)
        concepts[is_withheld] = 0
        features = concepts.take(self._feature_columns, axis=1).astype(np.float32, copy=False)
        probabilities = self._classifier.predict_probabilities(features)
        probabilities[is_withheld] = 0
        return probabilities


def _build_concept_probabilities(
    schema: Schema, predictions: Sequence[Prediction], predicted_concepts: ConceptMatrix
) -> ConceptMatrix:
    probabilities = np.empty_like(predicted_concepts)
    for name, columns in get_group_slices(schema).items():
        group = schema.groups[name]
        uniform = 1 / (2 if group.is_multi_label else len(group.values))
        predicted = predicted_concepts[:, columns]
        probabilities[:, columns] = (1 - _LABEL_SMOOTHING) * predicted + _LABEL_SMOOTHING * uniform
        for row, prediction in zip(probabilities, predictions, strict=True):
            if name in prediction.concepts and (values := prediction.probabilities.get(name)):
                row[columns] = [values[value] for value in group.values]
    return probabilities


class InterventionBatch:
    """The state of a sequence of interventions on some images. A case is an index into `rows`.

    Attributes:
        concept_probabilities: For each group, an array of shape (cases, values of the group).
        is_unanswered: (cases, groups): where the model predicted no value.
        is_pending: (cases, groups): where no intervention has been applied yet.
        class_probabilities: (cases, classes), after the interventions so far.
    """

    def __init__(self, schema: Schema, model: IntervenableModel, rows: IndexArray) -> None:
        self._model, self._rows = model, rows
        self.groups = list(schema.groups.values())
        self.group_slices = list(get_group_slices(schema).values())
        self._group_of_column = np.repeat(
            np.arange(len(self.groups)), [len(group.values) for group in self.groups]
        )
        probabilities = model.concept_probabilities[rows].astype(float)
        # A model with one sigmoid for each value does not normalize mutually exclusive values.
        self.concept_probabilities = [
            probabilities[:, columns]
            if group.is_multi_label
            else _normalize_rows(probabilities[:, columns])
            for group, columns in zip(self.groups, self.group_slices, strict=True)
        ]
        self.is_unanswered = self.find_missing_groups(probabilities)
        self.is_pending = np.ones_like(self.is_unanswered)
        self._corrections = np.full(probabilities.shape, np.nan, np.float32)
        self.class_probabilities = np.array(
            model.predict_class_probabilities(rows, self._corrections)
        )

    def find_missing_groups(self, concepts: FloatArray) -> NDArray[np.bool_]:
        """Return shape (cases, groups): True where `concepts` is NaN."""
        return np.isnan(concepts[:, [columns.start for columns in self.group_slices]])

    def simulate_intervention(
        self, cases: IndexArray, group_index: int, values: FloatArray
    ) -> FloatArray:
        """Return the class probabilities if the group were set to `values`. `cases` may repeat."""
        if not len(cases):
            return self.class_probabilities[cases]
        corrections = self._corrections[cases]
        corrections[:, self.group_slices[group_index]] = values
        return self._model.predict_class_probabilities(self._rows[cases], corrections)

    def apply_intervention(
        self, cases: IndexArray, group_indices: IndexArray, values: ConceptMatrix
    ) -> IndexArray:
        """Set one group of each case from `values`. Return the cases whose output changed."""
        is_selected = self._group_of_column == group_indices[:, None]
        self._corrections[cases] = np.where(is_selected, values[cases], self._corrections[cases])
        self.is_pending[cases, group_indices] = False
        updated = self._model.predict_class_probabilities(
            self._rows[cases], self._corrections[cases]
        )
        is_close = np.isclose(updated, self.class_probabilities[cases], rtol=1e-5, atol=0)
        self.class_probabilities[cases] = updated
        return np.asarray(cases[~is_close.all(axis=1)])


def _normalize_rows(probabilities: FloatArray) -> FloatArray:
    clipped = probabilities.clip(1e-30)
    return np.asarray(clipped / clipped.sum(axis=1, keepdims=True))
