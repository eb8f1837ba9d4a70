"""A card of CUB's size, from synthetic predictions."""

import random
from dataclasses import replace

import pytest

from langcbm.concepts.schema import Schema
from langcbm.data.examples import Example, filter_by_split
from langcbm.evaluation.card.compose import build_model_card
from langcbm.evaluation.card.data import collect_card_data
from langcbm.evaluation.card.document import render_card_markdown
from langcbm.evaluation.card.subgroups import CardSettings, find_subgroup_columns
from langcbm.evaluation.comparison import ChampionComparison, compare_predictions
from langcbm.evaluation.intervention_curves import InterventionAccuracyCurve
from langcbm.evaluation.metrics import compute_metrics
from langcbm.evaluation.report import AdapterSelection, EvaluationReport
from langcbm.files import PACKAGE_DATA_DIRECTORY
from langcbm.prediction import Prediction
from langcbm.scoring.bundle import Manifest, Release
from tests.evaluation.card.reading import plain
from tests.review.scored import make_model_directory, sample_annotation
from tests.tiny import SCHEMA_FILE

SCHEMA = Schema.load(PACKAGE_DATA_DIRECTORY / "pipelines/presets/cub/concepts.yaml")
CLASSES = [f"{n:03}.Black_footed_Albatross" for n in range(200)]
FAILURE = "Label accuracy is 70.00%, below the champion's 80.00%."
LINK = f"[Open the full card]({'#' * 80}), or [download it]({'#' * 80}) as one file."
SERVER_LIMIT, SQLITE_LIMIT = 5_000, 100_000


def generate_predictions():
    rng = random.Random(0)
    examples = [
        Example("row", "", "", label, split, sample_annotation(SCHEMA, rng), None, {"Site": site})
        for label in CLASSES
        for split, site in [("train", "North"), ("test", "North"), ("test", "South")]
    ]

    def predict(example):
        incorrect = replace(example, label=CLASSES[0], annotation=sample_annotation(SCHEMA, rng))
        predicted = example if rng.random() < 0.7 else incorrect
        description = SCHEMA.format_description(predicted.annotation)
        return Prediction(
            "scored", "", predicted.label, rng.random(), description, predicted.annotation
        )

    return examples, list(map(predict, filter_by_split(examples, "test")))


@pytest.fixture(scope="module")
def card(tmp_path_factory):
    examples, predictions = generate_predictions()
    test = filter_by_split(examples, "test")
    metrics = compute_metrics(SCHEMA, test, predictions)
    model_directory = make_model_directory(
        tmp_path_factory.mktemp("model"), SCHEMA_FILE, lambda a: a["bar"]
    )
    manifest = Manifest.read_json(model_directory / "model.json")
    readouts = {
        "one-pass": manifest.readouts["one-pass"].model_copy(update={"validation": metrics})
    }
    release = Release(name="cub", content_hash="", gate_failures=(FAILURE,))
    accuracy = tuple(0.7 + step / 100 for step in range(len(SCHEMA.groups) + 1))
    curve = InterventionAccuracyCurve.model_construct(
        policy="random", accuracy=accuracy, corrections=(0, 28)
    )
    subgroup_columns = find_subgroup_columns(["site"], examples)
    paired = compare_predictions(SCHEMA, test, predictions, predictions)
    return build_model_card(
        "cub/2",
        manifest.model_copy(update={"readouts": readouts, "release": release}),
        CardSettings(),
        EvaluationReport(readout="one-pass", validation={}, test={"one-pass": metrics}),
        collect_card_data(SCHEMA, examples, "test", predictions, subgroup_columns, [curve]),
        ChampionComparison(champion=1, paired=paired, left_out=0),
        AdapterSelection(shipped="sft"),
    )


def test_markdown_within_sqlite_limit_shows_every_class_and_group(card):
    text = render_card_markdown(card, LINK, str, "", SQLITE_LIMIT)
    assert len(text) <= SQLITE_LIMIT
    assert all(f"|{name}|" in plain(text) for name in [*CLASSES, *SCHEMA.groups])


def test_markdown_within_server_limit_shows_main_sections_and_lists_others(card):
    text = plain(render_card_markdown(card, LINK, str, "", SERVER_LIMIT))
    assert FAILURE in text
    assert "### Against the champion" in text
    assert "### Figures" in text
    assert "for lack of room:** By class;" in text


def test_markdown_keeps_gate_result_and_link_beside_long_notes(card):
    for length in range(0, 4_650, 50):
        text = render_card_markdown(card, LINK, str, "n" * length, SERVER_LIMIT)
        assert len(text) <= SERVER_LIMIT
        assert text.startswith("n" * length)
        assert "## Failed the quality gate" in text
        assert LINK in text
    assert (
        render_card_markdown(card, LINK, str, "n" * SERVER_LIMIT, SERVER_LIMIT)
        == "n" * SERVER_LIMIT
    )
