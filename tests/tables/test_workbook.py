import io
import tracemalloc
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

import openpyxl
import pytest
from openpyxl.styles import PatternFill

from langcbm.errors import LangCBMError
from langcbm.tables.sheet import read_sheet

COLUMNS = {"image": ["a", "b"], "label": ["x", "y"], "large": ["111", "222"]}
STRINGS_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
NAMESPACE = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"


def create_workbook():
    workbook = openpyxl.Workbook()
    for row in (["image", "label", "large"], ["a", "x", 111], ["b", "y", 222]):
        workbook.active.append(row)
    return workbook


def write_edited_workbook(path, replacements, shared_strings="", compression=ZIP_DEFLATED):
    """Save the table with `replacements` applied to its XML, as other programs would write it."""
    create_workbook().save(content := io.BytesIO())
    override = f'<Override PartName="/xl/strings.xml" ContentType="{STRINGS_TYPE}"/></Types>'
    with ZipFile(content) as source, ZipFile(path, "w", compression) as target:
        for name in source.namelist():
            xml = source.read(name).decode()
            for old, new in {**replacements, "</Types>": override}.items():
                xml = xml.replace(old, new)
            target.writestr(name, xml)
        target.writestr("xl/strings.xml", f'<sst xmlns="{NAMESPACE}">{shared_strings}</sst>')
    return path


def test_formulas_with_no_value_are_refused_by_address(tmp_path):
    workbook = create_workbook()
    workbook.active["C2"] = workbook.active["C3"] = '=IF(ROW()>2,"yes","no")'
    workbook.save(tmp_path / "t.xlsx")
    with pytest.raises(LangCBMError, match=r"formulas with no saved result, in C2, C3\. Open"):
        read_sheet(tmp_path / "t.xlsx")


def test_placeholder_zeros_are_refused(tmp_path):
    path = write_edited_workbook(tmp_path / "t.xlsx", {"<v>222</v>": "<f>1+1</f><v>0</v>"})
    with pytest.raises(LangCBMError, match=r"no saved result, in C3\."):
        read_sheet(path)


@pytest.mark.parametrize(
    ("replacements", "expected"),
    [
        ({"<v>222</v>": "<f>1-1</f><v>0</v>", 'fullCalcOnLoad="1"': ""}, ["111", "0"]),
        ({"<v>111</v>": "<f>1</f><v>1</v>", "<v>222</v>": "<f>0</f><v>0</v>"}, ["1", "0"]),
        ({'t="n"><v>222</v>': 't="str"><f>""</f><v></v>'}, ["111", ""]),
    ],
)
def test_saved_formula_results_are_read(tmp_path, replacements, expected):
    path = write_edited_workbook(tmp_path / "t.xlsx", replacements)
    assert read_sheet(path).columns["large"] == expected


def test_uncomputed_formulas_outside_the_table_are_ignored(tmp_path):
    workbook = create_workbook()
    workbook.active.insert_rows(1)
    workbook.active["A1"] = "=TODAY()"
    workbook.create_sheet("Totals")["A1"] = "=1+1"
    workbook.save(tmp_path / "t.xlsx")
    assert read_sheet(tmp_path / "t.xlsx").columns == COLUMNS


def test_memory_does_not_follow_formatted_or_merged_empty_cells(tmp_path):
    workbook = create_workbook()
    workbook.active["XFD1048576"].fill = PatternFill("solid", "FFFF00")
    workbook.save(tmp_path / "formatted.xlsx")
    merge = '</sheetData><mergeCells><mergeCell ref="C3:XFD1048576"/></mergeCells>'
    merged = write_edited_workbook(tmp_path / "merged.xlsx", {"</sheetData>": merge})
    tracemalloc.start()
    try:
        assert read_sheet(tmp_path / "formatted.xlsx").columns == COLUMNS
        assert read_sheet(merged).columns == COLUMNS
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


def append_rows(cell_xml, row_count):
    rows = "".join(f'<row r="{n}">{cell_xml.format(n)}</row>' for n in range(4, 4 + row_count))
    return {"</sheetData>": f"{rows}</sheetData>"}


@pytest.mark.parametrize(
    ("replacements", "shared_strings", "message"),
    [
        ({"</sheetData>": "<row/>" * 1_000_000 + "</sheetData>"}, "", "a ratio of 100"),
        ({}, "<si><t>a</t></si>" * 300_000, "a ratio of 100"),
        (append_rows('<c r="XFD{}"><v>1</v></c>', 700), "", "10,000,000 cells"),
        (
            append_rows('<c r="A{}" t="s"><v>0</v></c>', 4000),
            f"<si><t>{'a' * 32_000}</t></si>",
            "100,000,000 characters",
        ),
        ({'r="C3"': 'r="C999999999999"'}, "", "row numbers must be 1 to 1,048,576"),
        ({'t="n"><v>222': 't="s"><v>222'}, "", "is damaged"),
        ({"</sheetData>": "<a>" * 5000}, "", "is damaged"),
    ],
    ids=["rows", "strings", "columns", "repeated string", "row number", "bad index", "bad XML"],
)
def test_a_workbook_that_inflates_is_refused(tmp_path, replacements, shared_strings, message):
    path = write_edited_workbook(tmp_path / "t.xlsx", replacements, shared_strings)
    with pytest.raises(LangCBMError, match=message):
        read_sheet(path)


def test_the_size_limit_applies_without_compression(tmp_path, monkeypatch):
    monkeypatch.setattr("langcbm.tables.workbook.MAX_UNCOMPRESSED_BYTES", 10_000)
    path = write_edited_workbook(tmp_path / "t.xlsx", {}, compression=ZIP_STORED)
    with pytest.raises(LangCBMError, match="limits are 10,000 bytes"):
        read_sheet(path)
