"""Real model directories without a VLM, and results as `score` writes them, from given outputs."""

import math
import random
from dataclasses import replace
from datetime import UTC, datetime

from PIL import Image

from langcbm.bottleneck.abstention import OOD_REASON, AbstentionSettings
from langcbm.bottleneck.extractor_graph import export_extractor
from langcbm.concepts.schema import Schema, to_value_tuple
from langcbm.data.examples import Example
from langcbm.deploy.batch.job import (
    InputProvenance,
    ModelProvenance,
    RunCounts,
    RunRecord,
    get_run_record_path,
)
from langcbm.hashing import hash_file
from langcbm.images.preprocessing import ImageSettings
from langcbm.scoring.gate import GateSettings
from langcbm.scoring.metrics import PredictionFrequencies
from langcbm.scoring.results import (
    build_result_row,
    escape_path,
    get_column_types,
    get_table_writer,
    list_result_columns,
)
from langcbm.training.classifier import ClassifierSettings, export_classifier, fit_classifier
from langcbm.training.export import TrainedComponents, export_model
from langcbm.vlm.outputs import VlmOutput
from langcbm.vlm.settings import VlmSettings


def sample_annotation(schema, rng):
    return {
        name: tuple(value for value in group.values if rng.random() < 0.4)
        if group.is_multi_label
        else rng.choice(list(group.values))
        for name, group in schema.groups.items()
    }


def make_vlm_output(schema, annotation, margin=lambda group, value: 6.0):
    """`margin` returns the magnitude of a value's logit, whose sign follows `annotation`."""
    logits = {
        name: {
            value: math.copysign(
                margin(name, value), (value in to_value_tuple(annotation[name])) - 0.5
            )
            for value in schema.groups[name].values
        }
        for name in annotation
    }
    return VlmOutput(schema.format_description(annotation), logits=logits)


def make_model_directory(work_directory, schema_file, get_label):
    """Export a model whose `min_confidence` is 0.8, and return its directory."""
    schema, rng = Schema.load(schema_file), random.Random(0)
    annotations = [sample_annotation(schema, rng) for _ in range(120)]
    labels = list(map(get_label, annotations))
    classifier = fit_classifier(annotations, labels, schema, ClassifierSettings(c=30))
    files = [work_directory / "classifier.onnx", work_directory / "extractor.onnx"]
    files[0].write_bytes(export_classifier(classifier, schema))
    files[1].write_bytes(export_extractor(schema))
    (work_directory / "adapter").mkdir()
    examples = [
        Example(str(n), "", str(n), label, ("train", "validation")[n % 2], annotation)
        for n, (annotation, label) in enumerate(zip(annotations, labels, strict=True))
    ]
    vlm_outputs = {e.id: make_vlm_output(schema, e.annotation) for e in examples}
    vlm, image = VlmSettings(base="no/vlm", prompt="Describe."), ImageSettings(size=32, crop=0.8)
    components = TrainedComponents(vlm, image, schema_file, work_directory / "adapter", files)
    settings = GateSettings(), AbstentionSettings()
    manifest = export_model(
        components,
        examples,
        {"one-pass": vlm_outputs},
        vlm_outputs,
        *settings,
        work_directory / "model",
    )
    record = manifest.readouts["one-pass"]
    thresholds = record.thresholds.model_copy(update={"min_confidence": 0.8})
    readouts = {"one-pass": record.model_copy(update={"thresholds": thresholds})}
    manifest.model_copy(update={"readouts": readouts}).write_json(
        work_directory / "model/model.json"
    )
    return work_directory / "model"


def predict_from_outputs(model, *vlm_outputs):
    return model.bundle.load_selective_classifier("one-pass").predict_labels(vlm_outputs)


def mark_as_ood(prediction):
    withheld = {"label": None, "confidence": None, "evidence": {}, "foreign": True}
    return replace(prediction, status="review", reason=OOD_REASON, **withheld)


def write_scored_results(results, model, predictions, ids=None):
    """Write the results and run record. A missing image is created, in a color of its index."""
    root, ids, rows = results.parent / "images", ids or {}, []
    for index, (name, prediction) in enumerate(predictions.items()):
        if not (root / name).exists():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (40, 30), (index % 256, 90, 200)).save(root / name, "PNG")
        hashed_prediction = replace(prediction, sha256=hash_file(root / name))
        cells = build_result_row(
            escape_path(name), hashed_prediction, model.schema, model.version, model.content_hash
        ).values()
        rows.append([*cells, *(column[index] for column in ids.values())])
    column_types = get_column_types([*list_result_columns(model.schema), *ids])
    get_table_writer(results)(results, column_types, rows)
    RunRecord(
        results=results,
        results_sha256=hash_file(results),
        dicom_sr=None,
        fhir=None,
        input=InputProvenance(
            source=root, root=root, id_columns={n: n for n in ids}, content_hash=""
        ),
        model=ModelProvenance.from_model(str(model.bundle.directory), model),
        counts=RunCounts(**dict.fromkeys(RunCounts.model_fields, 0) | {"inputs": len(rows)}),
        attempts=[],
        writing_seconds=0,
        finished=datetime.now(UTC),
        frequencies=PredictionFrequencies(),
        drift=[],
    ).write_json(get_run_record_path(results))
    return results
