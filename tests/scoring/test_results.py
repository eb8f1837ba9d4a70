import csv
import json

import pyarrow.parquet
import pytest

from langcbm.prediction import Prediction
from langcbm.scoring.results import (
    build_result_row,
    disambiguate_id_columns,
    escape_path,
    format_concept_value,
    get_table_writer,
    parse_concept_probabilities,
    parse_concept_value,
    unescape_path,
)
from tests.tiny import SCHEMA

COLUMNS = {"path": str, "confidence": float, "=id": str}


def write_table(path, rows):
    get_table_writer(path)(path, COLUMNS, iter(rows))
    return path


def test_doubts_cell_holds_and_restores_the_probabilities_that_other_cells_omit():
    probabilities = {
        "colour": {"blue": 0.9, "light blue": 0.0995, "light green": 0.0005},
        "spots": {"red": 0.75, "yellow": 0.0},
    }
    concepts = {"colour": "blue", "spots": ("red",)}
    prediction = Prediction("scored", concepts=concepts, probabilities=probabilities)

    cells = build_result_row("a", prediction, SCHEMA, "1")
    restored = parse_concept_probabilities(lambda name: str(cells[name]), concepts, SCHEMA)

    assert cells["doubts"] == "colour=light blue (0.0995); spots=red (0.7500)"
    assert restored == {name: pytest.approx(values) for name, values in probabilities.items()}


def test_result_row_holds_top_contributions_and_ood_flag():
    evidence = {"bar=yes": 2.104, "colour=blue": 0.35, "spots=red": 0.1}
    cells = build_result_row("a", Prediction("scored", evidence=evidence), SCHEMA, "1")
    assert cells["top_concepts"] == "bar=yes (+2.10); colour=blue (+0.35); spots=red (+0.10)"
    assert cells["foreign"] == "no"
    ood_cells = build_result_row("a", Prediction("review", foreign=True), SCHEMA, "1")
    assert ood_cells["foreign"] == "yes"


@pytest.mark.parametrize(
    ("group", "value"), [("colour", "light blue"), ("spots", ()), ("spots", ("red", "yellow"))]
)
def test_parse_concept_value_inverts_format_concept_value(group, value):
    assert parse_concept_value(format_concept_value(value), SCHEMA.groups[group]) == value


def test_unescape_path_restores_non_utf8_name():
    assert escape_path("é/caf\udce9.png") == "é/caf\\udce9.png"
    assert unescape_path("é/caf\\udce9.png") == "é/caf\udce9.png"


def test_parquet_and_json_lines_preserve_cells_and_types(tmp_path):
    rows = [[f"=ü\n{n}", None if n < 3000 else n / 8, "007"] for n in range(5000)]
    expected = [dict(zip(COLUMNS, cells, strict=True)) for cells in rows]

    lines = write_table(tmp_path / "r.JSONL", rows).read_text().splitlines()
    assert list(map(json.loads, lines)) == expected
    assert (
        pyarrow.parquet.read_table(write_table(tmp_path / "r.parquet", rows)).to_pylist()
        == expected
    )


@pytest.mark.parametrize(
    ("cell", "written"),
    [
        *((text, f"'{text}") for text in ("=1+1", "@SUM(A1)", "-A1", "+cmd", "\t=1", "'=1")),
        *((text, text) for text in ("++", "-1.5", "a=b", "'quoted'", 'two,\n"lines"', "赤")),
    ],
)
def test_csv_writer_escapes_formulas(cell, written, tmp_path):
    with write_table(tmp_path / "r.csv", [[cell, None, ""]]).open(
        encoding="utf-8", newline=""
    ) as file:
        assert list(csv.reader(file)) == [["path", "confidence", "'=id"], [written, "", ""]]


def test_disambiguate_id_columns_gives_unique_names():
    column_names = disambiguate_id_columns(
        ["Label", "input.label", "ward", "ward"], ["path", "label"]
    )
    assert column_names == ["input.Label", "input.input.label", "ward", "input.ward"]
