from dataclasses import replace
from itertools import combinations

import numpy as np

from langcbm.bottleneck.interventions import IntervenablePredictions
from langcbm.concepts.schema import encode_concept_labels
from langcbm.prediction import Prediction
from langcbm.scoring.bundle import Bundle
from langcbm.scoring.model import Model
from langcbm.vlm.outputs import VlmOutput
from tests.bottleneck.linear_models import (
    SHAPES,
    random_annotation,
    random_bottleneck,
    random_vlm_output,
)


def test_intervenable_predictions_match_model_intervene(tiny_bundle):
    model, rng = Model(Bundle.open(tiny_bundle)), np.random.default_rng(0)
    schema, bottleneck = model.schema, model.bundle.bottleneck(model.readout_name)
    complete = [random_vlm_output(schema, rng) for _ in range(8)]
    edge_cases = [
        replace(complete[0], logits={}),
        replace(complete[1], finished=False),
        VlmOutput("The ground is blue."),
        VlmOutput(complete[2].description + " It has a bar. It has no bar."),
        VlmOutput(""),
    ]
    predictions = bottleneck.predict_labels([*complete, *edge_cases])
    predictions += [replace(predictions[0], label=None, foreign=True), Prediction("failed")]
    intervenable, seen_labels = IntervenablePredictions(bottleneck, predictions), set()
    for groups in (subset for size in range(4) for subset in combinations(schema.groups, size)):
        annotations = [random_annotation(schema, rng) for _ in predictions]
        corrections = [{group: annotation[group] for group in groups} for annotation in annotations]
        rows = np.arange(len(predictions))
        probabilities = intervenable.predict_class_probabilities(
            rows, encode_concept_labels(corrections, schema)
        )
        labels = [
            intervenable.classes[row.argmax()] if row.any() else None for row in probabilities
        ]
        assert labels == [
            updated.label for updated in map(model.intervene, predictions, corrections)
        ]
        seen_labels.update(labels)
    assert seen_labels == {None, *intervenable.classes}


def test_concept_probabilities_fall_back_to_smoothed_concepts():
    bottleneck = random_bottleneck(SHAPES, 2, np.random.default_rng(0))
    prediction = Prediction(
        "review",
        concepts={"bar": "no", "spots": ("red",)},
        probabilities={"bar": {"no": 0.7, "yes": 0.3}},
    )
    (probabilities,) = IntervenablePredictions(bottleneck, [prediction]).concept_probabilities
    np.testing.assert_allclose(probabilities, [*[np.nan] * 3, 0.3, 0.7, 0.95, 0.05], rtol=1e-6)
