"""Measure the oracle label accuracy: what a VLM that predicts every concept correctly reaches."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from langcbm.bottleneck.classifier import encode_concept_features, get_feature_names
from langcbm.concepts.schema import Schema
from langcbm.data.checks.audit import OracleAccuracy
from langcbm.data.examples import Example, filter_by_split, filter_labelled
from langcbm.training.classifier import ClassifierSettings, fit_classifier


def measure_oracle_accuracy(schema: Schema, examples: Sequence[Example]) -> OracleAccuracy | None:
    """Fit the classifier on the training annotations and evaluate it on the validation ones.

    Return None if either split has fewer than two annotated classes.
    """
    annotated = [example for example in filter_labelled(examples) if example.annotation]
    train, validation = (
        filter_by_split(annotated, "train"),
        filter_by_split(annotated, "validation"),
    )
    labels = [example.label for example in train]
    validation_counts = Counter(example.label for example in validation)
    if len(set(labels)) < 2 or len(validation_counts) < 2:
        return None
    classifier = fit_classifier([e.annotation for e in train], labels, schema, ClassifierSettings())
    predicted_labels = classifier.predict(
        encode_concept_features([e.annotation for e in validation], get_feature_names(schema))
    )
    correct_counts = Counter(
        e.label for e, label in zip(validation, predicted_labels, strict=True) if e.label == label
    )
    [(majority_class, _)] = Counter(labels).most_common(1)
    class_sizes = {
        label: validation_counts[label] for label in sorted({*labels, *validation_counts})
    }
    recalls = [correct_counts[label] / size for label, size in validation_counts.items()]
    return OracleAccuracy(
        image_count=len(validation),
        correct_count=correct_counts.total(),
        majority_correct_count=validation_counts[majority_class],
        balanced_accuracy=fmean(recalls) if all(class_sizes.values()) else None,
        class_sizes=class_sizes,
    )
