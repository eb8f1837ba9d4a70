import csv
import random
import re
import shutil
from dataclasses import replace

import openpyxl
import pytest

import langcbm
from langcbm.deploy.batch.job import RunRecord, get_run_record_path
from langcbm.errors import LangCBMError
from langcbm.review.cases import ReviewSession
from langcbm.review.corrections import get_corrections_path
from langcbm.review.export import export_results
from langcbm.review.table import REQUIRED_RESULT_COLUMNS
from langcbm.review.views import build_case_view
from langcbm.scoring.results import parse_probability
from tests.review.reviewed import append_correction
from tests.review.scored import (
    make_vlm_output,
    predict_from_outputs,
    sample_annotation,
    write_scored_results,
)
from tests.review.server import CERTAIN_ROW, OOD_ROW, SKY_CONCEPTS, UNCERTAIN_ROW


def assert_close(actual, expected):
    inexact_fields = {"probabilities": {}, "confidence": None, "sha256": None}
    assert replace(actual, **inexact_fields) == replace(expected, **inexact_fields)
    assert actual.confidence == pytest.approx(expected.confidence, abs=0.005)
    assert actual.probabilities.keys() == expected.probabilities.keys()
    for group, values in expected.probabilities.items():
        assert actual.probabilities[group] == pytest.approx(values, abs=0.002)


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("model_fixture", ["model", "cub_model"])
def test_result_row_restores_its_prediction(request, model_fixture, suffix, tmp_path):
    model, rng = request.getfixturevalue(model_fixture), random.Random(0)
    annotations = [sample_annotation(model.schema, rng) for _ in range(15)]
    vlm_outputs = [
        make_vlm_output(model.schema, a, lambda *_: rng.uniform(0.1, 9)) for a in annotations
    ]
    expected = predict_from_outputs(model, *vlm_outputs, replace(vlm_outputs[0], finished=False))
    predictions_by_path = {
        f"{number}.png": prediction for number, prediction in enumerate(expected)
    }
    session = ReviewSession.open(
        write_scored_results(tmp_path / f"results.{suffix}", model, predictions_by_path)
    )
    for row, prediction in enumerate(expected):
        stated_probabilities = {
            g: p for g, p in prediction.probabilities.items() if g in prediction.concepts
        }
        assert_close(
            session.get_case(row).original, replace(prediction, probabilities=stated_probabilities)
        )


def test_correction_matches_model_intervene(server, model, predictions):
    server.edit(UNCERTAIN_ROW, {"concept.spots": ["yellow"]})
    expected = model.intervene(predictions["ward/uncertain.png"], {"spots": ["yellow"]})
    assert expected.status == "review"
    assert_close(server.session.get_case(UNCERTAIN_ROW).revised, expected)


def test_session_uses_thresholds_of_recorded_readout(tmp_path, model, predictions):
    directory = shutil.copytree(model.bundle.directory, tmp_path / "model")
    manifest, record = model.bundle.manifest, model.validated_readout
    strict = record.thresholds.model_copy(update={"min_confidence": None})
    readouts = manifest.readouts | {"generate": record.model_copy(update={"thresholds": strict})}
    manifest.model_copy(update={"readouts": readouts}).write_json(directory / "model.json")
    served = langcbm.load(directory, vlm_url="http://127.0.0.1:1/v1")  # never requested
    results = write_scored_results(tmp_path / "results.csv", served, predictions)
    append_correction(results, "ward/uncertain.png", {"bar": "no"})
    assert "at no confidence" in ReviewSession.open(results).get_case(UNCERTAIN_ROW).revised.reason


def read_grid(results):
    with results.open(newline="") as file:
        return list(csv.reader(file))


def write_grid(results, grid, **dialect):
    with results.open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, **dialect).writerows(grid)


def build_views(session):
    case_views = [
        build_case_view(session, session.get_case(row)) for row in range(len(session.table))
    ]
    return {view.path: view for view in case_views}


def test_results_sorted_and_saved_by_spreadsheet_give_same_cases(results, model):
    append_correction(results, "ward/uncertain.png", {"bar": "yes"})
    expected, (header, *rows) = build_views(ReviewSession.open(results)), read_grid(results)
    rows = [[re.sub(r"^(\d)\.(\d+)$", r"\1,\2", cell) for cell in row] for row in sorted(rows)]
    header = [name if name == "site" else name.upper() for name in header]
    write_grid(results, [["Monday"], [], header, *rows, [], ["Total", "", "", "5"]], delimiter=";")
    assert build_views(ReviewSession.open(results)) == expected

    spreadsheet = openpyxl.Workbook()
    for row in [header, *rows]:
        spreadsheet.active.append(row)
    spreadsheet.save(workbook := results.with_suffix(".xlsx"))
    shutil.copy(get_corrections_path(results), get_corrections_path(workbook))
    assert build_views(ReviewSession.open(workbook, str(model.bundle.directory))) == expected


@pytest.mark.parametrize("cell", ["0.25", "0,25", "25%", "25,0 %", "2.5E-01"])
def test_parse_probability_accepts_spreadsheet_formats(cell):
    full_width = "".join(c if c == " " else chr(ord(c) + 0xFEE0) for c in cell)
    assert parse_probability(cell) == parse_probability(full_width) == 0.25


def test_deleted_columns_release_no_label_and_impute_no_probability(results):
    grid = read_grid(results)
    kept_indexes = [n for n, name in enumerate(grid[0]) if name not in ("foreign", "doubts")]
    write_grid(results, [[row[n] for n in kept_indexes] for row in grid])
    append_correction(results, "ood.png", SKY_CONCEPTS)
    session = ReviewSession.open(results)
    assert session.get_case(OOD_ROW).revised.label is None
    assert list(
        build_case_view(session, session.get_case(UNCERTAIN_ROW)).findings["colour"].probabilities
    ) == ["blue"]
    append_correction(results, "ward/uncertain.png", {"bar": "yes"})
    export_results(session, output_path := results.with_name("corrected.csv"))
    header, *rows = read_grid(output_path)
    assert not any(row[header.index("doubts")] for row in rows)


def rewrite_rows(results, transform):
    header, *rows = read_grid(results)
    rows = [transform(dict(zip(header, row, strict=True))) for row in rows]
    write_grid(results, [list(rows[0]), *(list(row.values()) for row in rows)])


def export_rows(session):
    export_results(session, output_path := session.table.path.with_name("corrected.csv"))
    header, *rows = read_grid(output_path)
    return [dict(zip(header, row, strict=True)) for row in rows]


def test_reason_code_takes_precedence_over_reason_text(tmp_path, model, predictions):
    unusual = replace(predictions["certain.png"], status="review", reason_code="unusual")
    predictions_by_path = {"unusual.png": unusual, "ood.png": predictions["ood.png"]}
    results = write_scored_results(tmp_path / "results.csv", model, predictions_by_path)
    rewrite_rows(results, lambda row: row | {"reason": "reworded", "foreign": ""})
    for path in predictions_by_path:
        append_correction(results, path, SKY_CONCEPTS)
    session = ReviewSession.open(results)
    assert "unusual" in build_views(session)["unusual.png"].reason
    exported = [(row["status"], row["reason_code"], row["label"]) for row in export_rows(session)]
    assert exported == [("review", "unusual", "sky"), ("review", "foreign", "")]


@pytest.mark.parametrize(
    ("ids", "has_record"),
    [
        ({}, True),
        ({"reason_code": "foreign", "model_hash": "a" * 64}, True),
        ({"reason_code": "R51", "model_hash": "scanner 2"}, False),
    ],
)
def test_version_1_results_open_with_id_columns_named_like_added_columns(
    results, model, ids, has_record
):
    added = ("reason_code", "model_hash")
    rewrite_rows(
        results, lambda row: {name: cell for name, cell in row.items() if name not in added} | ids
    )
    record = RunRecord.read_json(get_run_record_path(results))
    record.input.id_columns.update({name: name for name in ids})
    record.write_json(get_run_record_path(results))
    if not has_record:
        get_run_record_path(results).unlink()
    session = ReviewSession.open(results, str(model.bundle.directory))
    certain = build_views(session)["certain.png"]
    assert (certain.label, certain.ids) == ("sky", {"site": "a", **ids})
    rows = export_rows(session)
    expected_codes = ["", "low_confidence", "foreign", "incomplete_description", "unreadable"]
    assert [row["reason_code"] for row in rows] == expected_codes
    assert {row["model_hash"] for row in rows} == {model.content_hash if has_record else ""}
    assert {name: rows[CERTAIN_ROW][f"input.{name}"] for name in ids} == ids


def test_session_identifies_model_by_hash_not_version_name(results, model):
    get_run_record_path(results).unlink()
    rewrite_rows(results, lambda row: row | {"model_version": "shapes/1"})
    assert ReviewSession.open(results, str(model.bundle.directory)).model_version == "shapes/1"
    rewrite_rows(
        results, lambda row: row | {"model_version": model.version, "model_hash": "a" * 64}
    )
    with pytest.raises(LangCBMError, match="has rows of model_hash aaaaaaaaaaaa"):
        ReviewSession.open(results, str(model.bundle.directory))
    rewrite_rows(results, lambda row: row | {"model_version": "shapes/1", "model_hash": ""})
    with pytest.raises(LangCBMError, match="has rows of model 'shapes/1'"):
        ReviewSession.open(results, str(model.bundle.directory))


def test_scored_row_below_threshold_becomes_review(tmp_path, model, predictions):
    unsafe = replace(predictions["ward/uncertain.png"], status="scored", reason="", reason_code="")
    session = ReviewSession.open(
        write_scored_results(tmp_path / "results.csv", model, {"unsafe.png": unsafe})
    )
    (row,) = export_rows(session)
    assert (row["status"], row["reason_code"], row["review.by"]) == ("review", "low_confidence", "")
    assert build_views(session)["unsafe.png"].status == session.statuses[0] == "review"


def test_export_records_diagnosis_while_status_follows_threshold(tmp_path, model, predictions):
    directory = shutil.copytree(model.bundle.directory, tmp_path / "model")
    thresholds = model.validated_readout.thresholds.model_copy(update={"min_confidence": None})
    readouts = {"one-pass": model.validated_readout.model_copy(update={"thresholds": thresholds})}
    manifest = model.bundle.manifest.model_copy(update={"readouts": readouts})
    manifest.write_json(directory / "model.json")
    results = write_scored_results(tmp_path / "results.csv", langcbm.load(directory), predictions)
    append_correction(results, "ward/uncertain.png", SKY_CONCEPTS, diagnosis="sky")
    append_correction(results, "ood.png", SKY_CONCEPTS, vouched=True)
    rows = export_rows(ReviewSession.open(results))
    assert {row["status"] for row in rows} == {"review", "failed"}
    assert (rows[UNCERTAIN_ROW]["review.progress"], rows[UNCERTAIN_ROW]["review.diagnosis"]) == (
        "finished",
        "sky",
    )


@pytest.mark.parametrize(
    ("model_fixture", "expected"),
    [("model", "more likely wrong than right"), ("cub_model", "lean the other way, to")],
)
def test_confidence_below_one_half_gets_warning(request, tmp_path, model_fixture, expected):
    model = request.getfixturevalue(model_fixture)
    annotation = sample_annotation(model.schema, random.Random(0))
    (prediction,) = predict_from_outputs(model, make_vlm_output(model.schema, annotation))
    predictions_by_path = {
        f"{c}.png": replace(prediction, status="review", confidence=c) for c in (0.43, 0.5)
    }
    case_views = build_views(
        ReviewSession.open(
            write_scored_results(tmp_path / "results.csv", model, predictions_by_path)
        )
    )
    assert expected in case_views["0.43.png"].confidence_warning
    assert case_views["0.5.png"].confidence_warning == ""


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_session_rejects_results_without_rows(tmp_path, model, suffix):
    with pytest.raises(LangCBMError, match="has no rows: no image was scored"):
        ReviewSession.open(write_scored_results(tmp_path / f"results.{suffix}", model, {}))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "image,label\na.png,sky\n", "no column path, status"),
        ("a.jsonl", '{"path": "a"}\n{"pa', "line 2"),
        ("a.jsonl", '{"path": ["a"]}\n', "line 1"),
        (
            "a.csv",
            f"{','.join(REQUIRED_RESULT_COLUMNS)}\nb.png,done,,,,1,1\n",
            "status of 'b.png' must be",
        ),
        ("a.jsonl", "", "no rows"),
        ("a.parquet", "PAR1", "not a whole Parquet"),
    ],
)
def test_session_rejects_file_that_is_not_results(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(LangCBMError, match=message):
        ReviewSession.open(tmp_path / name)
