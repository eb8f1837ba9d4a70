"""Collect the model card's data beyond the overall metrics. It identifies no image or patient."""

import random
from collections import Counter
from collections.abc import Sequence
from itertools import compress
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from langcbm.concepts.schema import Schema, to_value_tuple
from langcbm.data.examples import SPLITS, Example, Split, filter_by_split, filter_labelled
from langcbm.evaluation.bootstrap import count_patients, estimate_group_proportions
from langcbm.evaluation.card.subgroups import SubgroupColumn
from langcbm.evaluation.intervention_curves import InterventionAccuracyCurve
from langcbm.evaluation.metrics import compute_metrics
from langcbm.prediction import Prediction, Status
from langcbm.scoring.metrics import Estimate
from langcbm.serialization import StrictModel

CARD_DATA_FILENAME = "evidence.json"
SMALL_SLICE_PATIENT_COUNT = 30
_SAMPLE_PREDICTION_COUNT = 3


class SplitSize(StrictModel):
    images: int
    patients: int | None
    """None if no image has a patient."""


class SliceMetrics(StrictModel):
    """The metrics of a class or subgroup. They are None if the split has no image of it."""

    name: str
    training_images: int
    images: int
    patients: int
    label_accuracy: Estimate | None
    scored_share: Estimate | None
    precision: Estimate | None = None
    concept_macro_f1: Estimate | None = None

    @property
    def has_few_patients(self) -> bool:
        return self.patients < SMALL_SLICE_PATIENT_COUNT


class SamplePrediction(StrictModel):
    actual: str
    label: str | None
    status: Status
    confidence: float | None
    description: str
    missed: dict[str, tuple[str, ...]]
    """The annotated values of each group on which the description differs."""
    is_annotated: bool = True


class ModelCardData(StrictModel):
    """`evidence.json`. Its metrics are measured on `split`."""

    format_version: Literal[1, 2] = 2
    split: Split
    sizes: dict[Split, SplitSize]
    reviewed: int
    """The number of training images that were confirmed in review."""
    classes: tuple[SliceMetrics, ...]
    subgroups: dict[str, tuple[SliceMetrics, ...]]
    curves: tuple[InterventionAccuracyCurve, ...]
    right: tuple[SamplePrediction, ...]
    wrong: tuple[SamplePrediction, ...]


def collect_card_data(
    schema: Schema,
    examples: Sequence[Example],
    split: Split,
    predictions: Sequence[Prediction],
    subgroup_columns: Sequence[SubgroupColumn],
    curves: Sequence[InterventionAccuracyCurve],
) -> ModelCardData:
    """Collect the data. `examples` covers all splits, and `predictions` only those of `split`."""
    train, split_examples = filter_by_split(examples, "train"), filter_by_split(examples, split)
    pairs = list(zip(split_examples, predictions, strict=True))
    random.Random(0).shuffle(pairs)
    incorrect_pairs = [(e, p) for e, p in pairs if p.label != e.label]
    incorrect_pairs.sort(key=lambda pair: (pair[1].status != "scored", -(pair[1].confidence or 0)))
    correct_by_class = {e.label: (e, p) for e, p in pairs if p.label == e.label}
    return ModelCardData(
        split=split,
        sizes={name: _count_split(filter_by_split(examples, name)) for name in SPLITS},
        reviewed=sum(example.confirmed for example in train),
        classes=_compute_class_metrics(
            sorted({e.label for e in filter_labelled(examples)}), train, split_examples, predictions
        ),
        subgroups={
            g.column_name: _compute_subgroup_metrics(schema, g, train, split_examples, predictions)
            for g in subgroup_columns
        },
        curves=tuple(curves),
        right=tuple(
            _build_sample(*pair)
            for pair in list(correct_by_class.values())[:_SAMPLE_PREDICTION_COUNT]
        ),
        wrong=tuple(_build_sample(*pair) for pair in incorrect_pairs[:_SAMPLE_PREDICTION_COUNT]),
    )


def _count_split(examples: Sequence[Example]) -> SplitSize:
    has_patient_ids = any(example.patient for example in examples)
    return SplitSize(
        images=len(examples), patients=count_patients(examples) if has_patient_ids else None
    )


def _compute_class_metrics(
    names: Sequence[str],
    train: Sequence[Example],
    split_examples: Sequence[Example],
    predictions: Sequence[Prediction],
) -> tuple[SliceMetrics, ...]:
    members = _build_membership_matrix(names, [example.label for example in split_examples])
    slices = _compute_slice_metrics(
        names, Counter(e.label for e in train), members, split_examples, predictions
    )
    predicted_members = _build_membership_matrix(
        names, [prediction.label for prediction in predictions]
    )
    if members.any(axis=0).sum() < 2:  # with one class, its precision is 100% for any model
        return tuple(slices)
    precisions = estimate_group_proportions(
        split_examples, predicted_members, np.asarray((predicted_members & members).any(axis=1))
    )
    return tuple(
        class_metrics.model_copy(update={"precision": precision})
        for class_metrics, precision in zip(slices, precisions, strict=True)
    )


def _compute_subgroup_metrics(
    schema: Schema,
    column: SubgroupColumn,
    train: Sequence[Example],
    split_examples: Sequence[Example],
    predictions: Sequence[Prediction],
) -> tuple[SliceMetrics, ...]:
    names = list(dict.fromkeys(column.subgroup_names.values()))
    members = _build_membership_matrix(
        names, [column.get_subgroup(example) for example in split_examples]
    )
    slices = _compute_slice_metrics(
        names, Counter(map(column.get_subgroup, train)), members, split_examples, predictions
    )

    def add_concept_f1(subgroup: SliceMetrics, rows: NDArray[np.bool_]) -> SliceMetrics:
        """Add the macro-F1, unless there are few patients: it would cover arbitrary values."""
        if subgroup.has_few_patients:
            return subgroup
        metrics = compute_metrics(
            schema, [*compress(split_examples, rows)], [*compress(predictions, rows)]
        )
        return subgroup.model_copy(update={"concept_macro_f1": metrics.concept_macro_f1})

    return tuple(map(add_concept_f1, slices, members.T))


def _build_membership_matrix(
    names: Sequence[str], row_names: Sequence[str | None]
) -> NDArray[np.bool_]:
    return np.asarray(np.array(row_names, object)[:, None] == np.array(names, object))


def _compute_slice_metrics(
    names: Sequence[str],
    train_counts: Counter[str],
    members: NDArray[np.bool_],
    split_examples: Sequence[Example],
    predictions: Sequence[Prediction],
) -> list[SliceMetrics]:
    is_correct = np.array(
        [e.label == p.label for e, p in zip(split_examples, predictions, strict=True)]
    )
    is_scored = np.array([prediction.status == "scored" for prediction in predictions])
    accuracies, coverages = (
        estimate_group_proportions(split_examples, members, hits)
        for hits in (is_correct, is_scored)
    )
    return [
        SliceMetrics(
            name=name,
            training_images=train_counts[name],
            images=rows.sum(),
            patients=count_patients(compress(split_examples, rows)),
            label_accuracy=accuracy,
            scored_share=coverage,
        )
        for name, rows, accuracy, coverage in zip(
            names, members.T, accuracies, coverages, strict=True
        )
    ]


def _build_sample(example: Example, prediction: Prediction) -> SamplePrediction:
    predicted = {group: set(to_value_tuple(value)) for group, value in prediction.concepts.items()}
    expected = {group: to_value_tuple(value) for group, value in example.annotation.items()}
    return SamplePrediction(
        actual=example.label,
        label=prediction.label,
        status=prediction.status,
        confidence=prediction.confidence,
        description=prediction.description,
        missed={
            group: values
            for group, values in expected.items()
            if predicted.get(group) != set(values)
        },
        is_annotated=bool(expected),
    )
