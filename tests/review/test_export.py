import csv
import io

import pytest

from langcbm.cli.scoring import export
from langcbm.errors import LangCBMError
from langcbm.scoring.results import read_results_table
from tests.review.server import CERTAIN_ROW, OOD_ROW, UNCERTAIN_ROW


def read_rows(path):
    column_names, rows = read_results_table(path)
    return [dict(zip(column_names, row, strict=True)) for row in rows]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_export_separates_model_label_from_reviewer_diagnosis(server, results, model, suffix):
    server.edit(
        UNCERTAIN_ROW, {"concept.bar": "yes", "concept.colour": "blue", "diagnosis": "leaf"}
    )
    server.edit(OOD_ROW, {"concept.bar": "yes", "diagnosis": "cloud"})
    export(results, output_path := results.with_name(f"corrected.{suffix}"))
    before, after = read_rows(results), read_rows(output_path)
    for row in set(range(5)) - {UNCERTAIN_ROW, OOD_ROW}:
        assert after[row] == dict.fromkeys(after[row], "") | before[row]
    expected = {
        "status": "scored",
        "label": "barred",
        "concept.bar": "yes",
        "probability.bar": "",
        "sha256": before[UNCERTAIN_ROW]["sha256"],
        "site": "a",
        "review.progress": "finished",
        "review.diagnosis": "leaf",
        "review.original_label": "sky",
        "review.corrected": "bar (was no)",
        "review.confirmed": "colour",
        "review.by": "reader 1",
    }
    assert after[UNCERTAIN_ROW].items() >= expected.items()
    assert model.classify(after[UNCERTAIN_ROW]["description"])[0].label == "barred"
    assert (after[OOD_ROW]["status"], after[OOD_ROW]["foreign"]) == ("review", "yes")
    assert "barred" not in str(after[OOD_ROW])

    server.edit(OOD_ROW, {"vouched": True})
    export(results, output_path, overwrite=True)
    assert [read_rows(output_path)[OOD_ROW][name] for name in ("label", "review.vouched")] == [
        "barred",
        "yes",
    ]


def test_export_endpoint_matches_command_and_escapes_formulas(server, results):
    server.edit(CERTAIN_ROW, {"diagnosis": "=1+1", "patient": "@A1"}, who="-x")
    export(results, output_path := results.with_name("corrected.csv"))
    reply = server.client.get("/api/export")
    assert reply.content == output_path.read_bytes()
    row = next(csv.DictReader(io.StringIO(reply.text)))
    assert [row[f"review.{name}"] for name in ("diagnosis", "patient", "by")] == [
        "'=1+1",
        "'@A1",
        "'-x",
    ]


def test_export_rejects_original_files_and_existing_output(server, results):
    server.edit(CERTAIN_ROW, {"diagnosis": "sky"})
    results.with_name("link.csv").hardlink_to(results)
    for output_path in (results, results.with_name("link.csv"), server.session.corrections.path):
        with pytest.raises(LangCBMError, match="originals"):
            export(results, output_path, overwrite=True)
    results.with_name("old.csv").write_text("kept")
    with pytest.raises(LangCBMError, match="--overwrite"):
        export(results, results.with_name("old.csv"))
