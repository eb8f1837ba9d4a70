import os
import random
from pathlib import Path

import pytest

from langcbm.concepts.schema import Schema
from langcbm.data.column_roles import infer_column_roles
from langcbm.data.image_directory import ImageDirectory
from langcbm.data.rows import ColumnRoles, read_annotations
from langcbm.data.schema_inference import infer_schema
from langcbm.errors import LangCBMError
from langcbm.tables.sheet import Sheet, read_sheet

ROW_COUNT = 60
requires_real_data = pytest.mark.skipif(
    "LANGCBM_DATA" not in os.environ, reason="LANGCBM_DATA is not set"
)


def build_sheet(**choices):
    """Sample each column given as a list, and format each string with the row index."""
    rng = random.Random(0)
    columns = {
        name: [v.format(n) if isinstance(v, str) else rng.choice(v) for n in range(ROW_COUNT)]
        for name, v in choices.items()
    }
    return Sheet("t.csv", "", [], list(range(2, ROW_COUNT + 2)), columns)


def infer_and_load_schema(sheet, columns, directory):
    inferred = infer_schema(sheet, columns)
    (directory / "concepts.yaml").write_text(inferred.text)
    return Schema.load(directory / "concepts.yaml"), "\n".join(inferred.report)


def test_infer_schema_creates_parseable_group_for_each_column_kind(tmp_path):
    sheet = build_sheet(
        file="{}.png",
        label=["x", "y"],
        hasDots=["No", "Yes", "", "Yes", "yes"],
        is_round=["0", "1"],
        streaks=["absent", "very_dark", "approx. 3", "NA"],
        grade=["007", "1", "2"],
        colours=["red", "red;blue", "blue|tan", "none"],
        outline=["round, smooth", "jagged"],
        width="{}.5",
        seen=["2024-01-02", "2024-03-04"],
        stain=["MGG"],
        serial="s{}",
    )
    schema, report = infer_and_load_schema(
        sheet, ColumnRoles(image="file", label="label"), tmp_path
    )
    assert {name: [c.sentence for c in cs] for name, cs in schema.concepts_by_group.items()} == {
        "hasdots": ["The image shows dots.", "The image shows no dots."],
        "is_round": ["It is round.", "It is not round."],
        "streaks": [f"The streaks are {v}." for v in ("absent", "approx 3", "NA", "very dark")],
        "grade": ["The grade is 007.", "The grade is 1.", "The grade is 2."],
        "colours": [f"The colours include {v}." for v in ("blue", "red", "tan")]
        + ["The image shows no colours."],
        "outline": ["The outline is jagged.", "The outline is round, smooth."],
    }
    assert list(schema.groups["hasdots"].values) == ["Yes", "No"]
    assert len(read_annotations(sheet, schema)) == ROW_COUNT
    assert all(f"  {header}: " in report for header in sheet.columns)
    assert "`streaks` has the value NA" in report
    assert "gives away" not in report


def test_infer_schema_handles_derm7pt_columns(tmp_path):
    sheet = build_sheet(
        case_num="{}",
        diagnosis=["clark nevus", "melanoma (in situ)"],
        seven_point_score=list("0123"),
        pigment_network=["absent", "typical", "atypical"],
        blue_whitish_veil=["absent", "present"],
        level_of_diagnostic_difficulty=["low", "high"],
        elevation=["flat", "palpable"],
        location=["back", "chest"],
        sex=["female", "male"],
        management=["excision"],
        clinic="A/c{}.jpg",
        derm="A/d{}.jpg",
        case_id=[""],
        notes=["", "", "hair", "blurred"],
    )
    sheet.columns["management"] = [
        "excision" if "melanoma" in label else "none" for label in sheet.columns["diagnosis"]
    ]
    (tmp_path / "A").mkdir()
    for name in sheet.columns["clinic"] + sheet.columns["derm"]:
        (tmp_path / name).touch()
    columns = infer_column_roles(sheet, ImageDirectory(tmp_path), None, None)
    assert columns == ColumnRoles(image="derm", label="diagnosis", patient="case_num")
    schema, report = infer_and_load_schema(sheet, columns, tmp_path)
    assert list(schema.groups) == ["pigment_network", "blue_whitish_veil"]
    assert list(schema.groups["blue_whitish_veil"].values) == ["present", "absent"]
    assert "management: metadata (not something that an image shows; it gives away" in report


def test_infer_column_roles_rejects_ambiguous_label_or_image(tmp_path):
    sheet = build_sheet(left="l{}.png", right="r{}.png", kind=["x", "y"])
    for name in ("l0.png", "r0.png"):
        (tmp_path / name).touch()
    with pytest.raises(LangCBMError, match="--label-column"):
        infer_column_roles(sheet, ImageDirectory(tmp_path), None, None)
    with pytest.raises(LangCBMError, match="--image-column with one of: left, right"):
        infer_column_roles(sheet, ImageDirectory(tmp_path), None, "Kind")


@requires_real_data
def test_real_wbcatt_keeps_and_flags_label_leaking_concepts(tmp_path):
    sheet = read_sheet(Path(os.environ["LANGCBM_DATA"], "wbcatt/pbc_attr_v1_val.csv"))
    schema, report = infer_and_load_schema(
        sheet, ColumnRoles(image="path", label="label"), tmp_path
    )
    assert (len(schema.groups), len(schema.concepts)) == (11, 31)
    assert "`granule_type` gives away the label: alone it tells 89%" in report


@requires_real_data
def test_real_ham10000_has_no_concepts():
    sheet = read_sheet(Path(os.environ["LANGCBM_DATA"], "ham10000/HAM10000_metadata.csv"))
    with pytest.raises(LangCBMError, match="has no concept columns"):
        infer_schema(sheet, ColumnRoles(image="image_id", label="dx", patient="lesion_id"))


def test_infer_schema_counts_classes_and_flags_near_duplicates(tmp_path):
    columns = {
        "file": [f"{n}.png" for n in range(12)],
        "label": ["melanoma.", "Melanoma", *["melanoma"] * 4, *["naevus"] * 6],
        "border": ["irregualr", *["regular", "irregular"] * 5, "regular"],
    }
    sheet = Sheet("t.csv", "", [], list(range(2, 14)), columns)
    _, report = infer_and_load_schema(sheet, ColumnRoles(image="file", label="label"), tmp_path)
    assert "row counts: naevus (6), melanoma (5), melanoma. (1)." in report
    assert "`label`, 'melanoma.' (1) may be a misspelling of 'melanoma' (5)" in report
    assert "`border`, 'irregualr' (1) may be a misspelling of 'irregular' (5)" in report
