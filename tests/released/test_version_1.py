"""What users stored with commit 4b0b2ec opens whole and gives the same answers."""

import base64
import json
import shutil
import sys
from contextlib import chdir
from dataclasses import asdict

import mlflow.pyfunc
import pandas as pd
import pytest

import langcbm
from tests.released.commands import TOLERANCE, read_rows, run_command, score_inbox


@pytest.fixture(scope="module")
def expected(extracted):
    return json.loads((extracted / "expected.json").read_text())


def assert_same_prediction(prediction, stored):
    actual = json.loads(json.dumps(asdict(prediction)))
    for key, value in stored.items():
        if key == "probabilities":
            assert actual[key] == {g: pytest.approx(p, abs=TOLERANCE) for g, p in value.items()}
        elif key == "confidence":
            assert actual[key] == pytest.approx(value, abs=TOLERANCE)
        else:
            assert actual[key] == value, key


@pytest.mark.parametrize("name", ["../model", "outputs/model", "models:/shapes@champion"])
def test_a_model_gives_the_stored_answers(site, expected, name):
    with chdir("project"):
        model = langcbm.load(name)
    assert model.content_hash == expected["content_hash"]
    predictions = model.predict(sorted((site / "inbox").iterdir()))
    predictions += [model.intervene(predictions[-1], {"bar": "no"})]
    predictions += model.classify(expected["descriptions"])
    stored = [*expected["predict"], expected["intervene"], *expected["classify"]]
    for pair in zip(predictions, stored, strict=True):
        assert_same_prediction(*pair)


def test_a_registered_version_is_promoted_and_pulled(site, expected):
    with chdir("project"):
        run_command("promote", "shapes", 1)
        run_command("pull", "models:/shapes@champion", "../pulled")
    model = langcbm.load("pulled")
    assert (model.version, model.content_hash) == ("shapes/1", expected["content_hash"])
    assert model.bundle.manifest.image.decoder_version == 1


def test_a_stored_pyfunc_runs_where_this_release_is_imported(site, expected, monkeypatch):
    """Its entry file then calls this release's modules, not the copy that it holds."""
    monkeypatch.setattr(sys, "path", list(sys.path))  # MLflow adds that copy
    (directory,) = site.glob("project/mlflow/artifacts/*/artifacts/model")
    images = [base64.b64encode(path.read_bytes()).decode() for path in sorted(site.glob("inbox/*"))]
    results = mlflow.pyfunc.load_model(str(directory)).predict(pd.DataFrame({"image": images}))
    assert list(results["label"]) == [stored["label"] or "" for stored in expected["predict"]]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_finished_results_are_recognized_and_left_unchanged(site, suffix):
    results = site / f"results.{suffix}"
    content = results.read_bytes()
    assert "Nothing to do" in score_inbox(results)
    assert results.read_bytes() == content


def test_an_unfinished_job_resumes_with_its_stored_rows(site, expected):
    assert "4 of 9 are done" in score_inbox("unfinished.csv")
    rows, stored = read_rows("unfinished.csv"), read_rows("results.csv")
    assert [{key: row[key] for key in stored[0]} for row in rows[:4]] == stored[:4]
    for key in ("path", "status", "label", "description"):
        assert [row[key] for row in rows] == [row[key] for row in stored]
    assert [row["reason_code"] for row in rows[:3]] == ["unreadable", "foreign", ""]
    assert {row["model_hash"] for row in rows} == {expected["content_hash"]}


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_results_and_corrections_give_the_stored_export(site, suffix):
    if suffix != "csv":
        shutil.copyfile("results.csv.corrections.jsonl", f"results.{suffix}.corrections.jsonl")
    run_command("export", f"results.{suffix}", "--out", "again.csv")
    rows, stored = read_rows("again.csv"), read_rows("exported.csv")
    assert [{key: row[key] for key in stored[0]} for row in rows] == stored
    assert sum(bool(row["review.by"]) for row in rows) == 4


def test_learn_recognizes_the_stored_cases(site):
    cases = site / "project/data/confirmed/cases.json"
    stored = json.loads(cases.read_text())["cases"]
    with chdir("project"):
        assert "Unchanged: 3" in run_command("learn", "../results.csv")
    assert json.loads(cases.read_text())["cases"] == stored
