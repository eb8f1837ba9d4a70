"""Bottlenecks with random classifier weights, and random inputs for them."""

from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression

from langcbm.bottleneck.calibration import Calibration
from langcbm.bottleneck.classifier import Classifier, get_feature_names
from langcbm.bottleneck.decision import Bottleneck
from langcbm.bottleneck.extractor import Extractor
from langcbm.bottleneck.extractor_graph import export_extractor
from langcbm.concepts.schema import Schema
from langcbm.training.classifier import export_classifier
from langcbm.vlm.outputs import VlmOutput

SHAPES = Schema.load(Path(__file__).parents[1] / "shapes.yaml")


def random_bottleneck(schema, class_count, rng):
    fitted = LogisticRegression()
    row_count = class_count if class_count > 2 else 1
    fitted.coef_ = rng.normal(size=(row_count, len(get_feature_names(schema))))
    fitted.intercept_ = rng.normal(size=row_count)
    fitted.classes_ = np.array([f"class {index}" for index in range(class_count)])
    classifier = Classifier(export_classifier(fitted, schema))
    return Bottleneck(
        schema, Extractor(export_extractor(schema), schema), classifier, Calibration()
    )


def random_annotation(schema, rng):
    return {
        name: tuple(value for value in group.values if rng.random() < 0.5)
        if group.is_multi_label
        else str(rng.choice(list(group.values)))
        for name, group in schema.groups.items()
    }


def random_vlm_output(schema, rng):
    """Return a `VlmOutput` whose logits may disagree with its description, as with `generate`."""
    logits = {
        name: {value: 2 * rng.normal() for value in group.values}
        for name, group in schema.groups.items()
    }
    return VlmOutput(schema.format_description(random_annotation(schema, rng)), logits=logits)
