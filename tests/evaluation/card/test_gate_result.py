"""The card's gate result, thresholds and counts, for models with known validation predictions."""

import json
import random
from dataclasses import replace

import pytest
from pydantic_core import to_json

from langcbm.bottleneck.abstention import AbstentionSettings
from langcbm.concepts.schema import Schema
from langcbm.data.examples import Example
from langcbm.evaluation.card.compose import build_model_card
from langcbm.evaluation.card.data import collect_card_data
from langcbm.evaluation.card.document import (
    format_estimate,
    format_points,
    render_card_html,
    render_card_markdown,
)
from langcbm.evaluation.card.subgroups import CardSettings
from langcbm.evaluation.comparison import ChampionComparison, compare_predictions
from langcbm.evaluation.intervention_curves import InterventionAccuracyCurve
from langcbm.evaluation.metrics import compute_metrics
from langcbm.evaluation.report import AdapterSelection, EvaluationReport
from langcbm.hashing import hash_text
from langcbm.prediction import Prediction
from langcbm.scoring.bundle import Release, read_manifest
from langcbm.scoring.gate import GateSettings, GateThresholds, find_threshold_failures
from langcbm.scoring.metrics import Estimate
from langcbm.training.export import TrainedComponents, export_model
from tests.evaluation.card.reading import plain
from tests.review.scored import make_model_directory, make_vlm_output, sample_annotation
from tests.tiny import SCHEMA_FILE

SCHEMA = Schema(groups={"size": {"template": "It is {value}.", "values": ["small", "large"]}})
EXAMPLES = [
    Example(str(index), "", "", label, "validation", {"size": ["small", "large"][index % 2]})
    for index, label in enumerate(["rare"] * 2 + ["missed"] * 14 + ["a", "b", "c", "d"] * 21)
]


def predict(missed_class=None, scored_count=100):
    return [
        Prediction(
            "scored" if index < scored_count else "review",
            label="a" if example.label == missed_class else example.label,
            concepts=example.annotation,
        )
        for index, example in enumerate(EXAMPLES)
    ]


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return make_model_directory(
        tmp_path_factory.mktemp("model"), SCHEMA_FILE, lambda annotation: annotation["bar"]
    )


@pytest.fixture
def build_manifest(model_directory):
    def build_manifest(predictions, **thresholds):
        manifest = read_manifest(model_directory)
        metrics = compute_metrics(SCHEMA, EXAMPLES, predictions)
        update = {
            "validation": metrics,
            "gate_failures": find_threshold_failures(metrics, GateThresholds(**thresholds)),
        }
        readouts = {"one-pass": manifest.readouts["one-pass"].model_copy(update=update)}
        return manifest.model_copy(
            update={"readouts": readouts, "floors": GateThresholds(**thresholds)}
        )

    return build_manifest


def build_card(manifest, accuracy=(0.9, 1), corrections=(0, 1), comparison=None):
    curve = InterventionAccuracyCurve.model_construct(
        policy="random", accuracy=accuracy, corrections=corrections
    )
    card_data = collect_card_data(SCHEMA, EXAMPLES, "validation", predict(), [], [curve])
    evaluation = EvaluationReport(readout="one-pass", validation={}, test={})
    return build_model_card(
        "cells/1",
        manifest,
        CardSettings(),
        evaluation,
        card_data,
        comparison,
        AdapterSelection(shipped="sft"),
    )


def render_card(manifest, **options):
    return plain(render_card_markdown(build_card(manifest, **options), "", str, "", 100_000))


def test_default_gate_shows_each_threshold_and_content_hash(build_manifest):
    manifest = build_manifest(predict())
    text = render_card(manifest)
    assert "## Passed the quality gate\n" in text
    assert "|Concept macro-F1|100.0% (96.3–100.0), n = 100|60%|met|" in text
    assert f"Model hash: {manifest.content_hash}" in text
    assert "lowered" not in text


def test_lowered_threshold_is_marked_in_headline_and_table(build_manifest):
    failed = render_card(build_manifest(predict("missed")))
    assert "## Failed the quality gate\n" in failed
    assert "sensitivity: missed|0.0% (0.0–21.5), n = 14|10%|not met|" in failed

    manifest = build_manifest(predict("missed"), min_class_sensitivity=0)
    text = render_card(manifest)
    assert "## Passed the quality gate, with lowered requirements\n" in text
    assert "gate.min_class_sensitivity was lowered to 0%, from the default of 10%." in text
    assert "sensitivity: missed|0.0% (0.0–21.5), n = 14|0%, lowered from 10%|met|" in text


def test_champion_margin_is_marked_in_html_header(build_manifest, tmp_path):
    release = Release(name="cells", content_hash="abc", champion_margin=0.2)
    manifest = build_manifest(predict()).model_copy(update={"release": release})
    paired = compare_predictions(SCHEMA, EXAMPLES, predict("rare"), predict())
    card = build_card(
        manifest, comparison=ChampionComparison(champion=1, left_out=0, paired=paired)
    )
    html = render_card_html(replace(card, sections=[]), tmp_path)
    assert '<header class="warning">' in html
    assert "gate.champion_margin was raised to 20%" in html
    assert not build_card(manifest).is_gate_relaxed


def test_missed_class_with_two_images_passes_and_is_reported(build_manifest):
    text = render_card(build_manifest(predict("rare")))
    assert "## Passed the quality gate\n" in text
    assert "to fail the gate, for 'rare' (0 of 2 found)." in text
    assert "|10%|too few images to tell|" in text


def test_accuracy_on_one_scored_image_shows_count_and_warning(build_manifest):
    text = render_card(build_manifest(predict(scored_count=1)))
    assert "|Accuracy of those|100.0% (20.7–100.0), n = 1|" in text
    assert "It scored 1 of the validation images (100 in all): too few" in text


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"accuracy": (0.9, 0.85)}, "right labels falls by 5, from 90 to 85 of 100."),
        ({"accuracy": (0.9, 0.91)}, "right labels rises by 1, from 90 to 91 of 100."),
        ({"accuracy": (0.9, 0.9)}, "right labels stays at 90 of 100."),
        ({"corrections": (0, 0)}, "Not measured: the validation split has no annotations."),
    ],
)
def test_intervention_section_states_direction_of_change(build_manifest, options, expected):
    assert expected in render_card(build_manifest(predict()), **options)


def test_version_1_manifest_keeps_hash_and_hides_stored_zero(build_manifest, tmp_path):
    def drop_added_keys(item):
        added_keys = ("count", "unmeasured_groups", "floors", "decoder_version")
        return {key: value for key, value in item.items() if not key.endswith(added_keys)}

    manifest = build_manifest(predict(scored_count=0))
    content = json.loads(manifest.model_dump_json(), object_hook=drop_added_keys)
    content["format_version"] = 1
    zero = {"value": 0.0, "low": 0.0, "high": 0.0}
    content["readouts"]["one-pass"]["validation"]["scored_accuracy"] = zero
    (tmp_path / "model.json").write_text(json.dumps(content))

    stored = read_manifest(tmp_path)
    assert stored.content_hash == hash_text(to_json(content).decode())
    text = render_card(stored)
    assert "|Accuracy of those|–|" in text
    assert "did not record them" in text
    assert "its macro-F1 includes groups with only one annotated value" in text


def test_export_records_thresholds_and_handles_absent_macro_f1(model_directory, tmp_path):
    manifest, schema = read_manifest(model_directory), Schema.load(SCHEMA_FILE)
    files = [model_directory / "classifier.onnx", model_directory / "extractor.onnx"]
    components = TrainedComponents(
        manifest.vlm, manifest.image, SCHEMA_FILE, model_directory / "adapter", files
    )
    annotation = sample_annotation(schema, random.Random(0))
    examples = [
        Example(str(index), "", str(index), annotation["bar"], split, annotation)
        for index, split in enumerate(["train", "validation"] * 5)
    ]
    outputs = {example.id: make_vlm_output(schema, annotation) for example in examples}

    def export(name, **gate):
        settings = GateSettings(min_balanced_accuracy=0, **gate), AbstentionSettings()
        return export_model(
            components, examples, {"one-pass": outputs}, outputs, *settings, tmp_path / name
        )

    assert export("first").validation.concept_macro_f1 is None
    stored = read_manifest(tmp_path / "first")
    assert stored.validation.concept_macro_f1 is None
    assert stored.floors == GateThresholds(min_balanced_accuracy=0)
    assert "|Concept macro-F1|–|60%|not measurable|" in render_card(stored)

    export("second", champion_margin=0.1)
    assert read_manifest(tmp_path / "second").content_hash == stored.content_hash


def test_formatting_never_rounds_to_0_or_100():
    almost_all = Estimate(value=0.9999, low=0.9996, high=1, count=10_000)
    assert format_estimate(almost_all) == ">99.9% (99.9–100.0), n = 10,000"
    assert [*map(format_points, [-0.0003, -1e-17, 0.05])] == ["-0.03", "+0.0", "+5.0"]
