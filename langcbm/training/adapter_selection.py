"""Compares the SFT and the GRPO adapter on the same validation images.

GRPO trains generation, but a model may be exported with the one-pass readout. So each adapter is
evaluated with every readout, and compared on the readout that it would be exported with.
"""

import random
from collections.abc import Mapping, Sequence

from langcbm.bottleneck.calibration import Calibration
from langcbm.bottleneck.classifier import Classifier
from langcbm.bottleneck.decision import Bottleneck
from langcbm.bottleneck.extractor import Extractor
from langcbm.concepts.schema import Schema
from langcbm.data.examples import Example, filter_by_split
from langcbm.evaluation.metrics import compute_metrics
from langcbm.evaluation.report import (
    AdapterCandidate,
    AdapterScore,
    AdapterSelection,
    TrainingMethod,
)
from langcbm.training.classifier import ClassifierSettings, export_classifier, fit_classifier
from langcbm.training.descriptions import describe_examples
from langcbm.training.readout_selection import choose_readout_by_concepts
from langcbm.vlm.backends.local import TrainedVlm
from langcbm.vlm.outputs import ReadoutName


def compare_adapters(
    vlms: Mapping[TrainingMethod, TrainedVlm],
    extractor: Extractor,
    examples: Sequence[Example],
    readouts: Sequence[ReadoutName],
    max_images: int | None,
) -> AdapterSelection:
    """`readouts` are in order of preference. `one-pass` is evaluated instead of its int8 form."""
    schema, validation = vlms["sft"].schema, filter_by_split(examples, "validation")
    if max_images and max_images < len(validation):
        validation = random.Random(0).sample(validation, max_images)
    classifier = _fit_annotation_classifier(filter_by_split(examples, "train"), schema)
    bottleneck = Bottleneck(schema, extractor, classifier, Calibration())
    unquantized = [name for name in readouts if name != "one-pass-int8"]
    sft = _evaluate_adapter("sft", vlms["sft"], bottleneck, validation, unquantized)
    grpo = _evaluate_adapter("grpo", vlms["grpo"], bottleneck, validation, unquantized)
    return AdapterSelection.from_candidates(sft, grpo, len(validation))


def _fit_annotation_classifier(train: Sequence[Example], schema: Schema) -> Classifier:
    """A classifier fitted on the annotations favours neither adapter and needs no VLM."""
    annotations, labels = [e.annotation for e in train], [e.label for e in train]
    fitted = fit_classifier(annotations, labels, schema, ClassifierSettings())
    return Classifier(export_classifier(fitted, schema))


def _evaluate_adapter(
    method: TrainingMethod,
    vlm: TrainedVlm,
    bottleneck: Bottleneck,
    validation: Sequence[Example],
    readouts: Sequence[ReadoutName],
) -> AdapterCandidate:
    outputs = {
        name: describe_examples(
            vlm.load_readout(name), validation, vlm.image_settings, f"{method}, {name}"
        )
        for name in readouts
    }
    scores = {}
    for name, by_id in outputs.items():
        predictions = bottleneck.predict_labels([by_id[example.id] for example in validation])
        metrics = compute_metrics(vlm.schema, validation, predictions)
        scores[name] = AdapterScore(
            concept_macro_f1=metrics.concept_macro_f1, label_accuracy=metrics.label_accuracy
        )
    readout = choose_readout_by_concepts(vlm.schema, bottleneck.extractor, validation, outputs)
    return AdapterCandidate(readout=readout, scores=scores)
