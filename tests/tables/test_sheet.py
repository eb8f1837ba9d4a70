import openpyxl
import pytest

from langcbm.errors import LangCBMError
from langcbm.tables.sheet import read_sheet

TEXT = 'image,label,signs\n007,Névus,"dots, streaks"\nNA,None,nil\n'
COLUMNS = {"image": ["007", "NA"], "label": ["Névus", "None"], "signs": ["dots, streaks", "nil"]}


@pytest.mark.parametrize(
    "content",
    [
        *(TEXT.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252")),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", ",,\n").encode(),
        "image;label;signs\n007;Névus;dots, streaks\nNA;None;nil".encode(),
        " image \tlabel\tsigns\n007\t Névus \tdots, streaks\nNA\tNone\tnil\n".encode(),
    ],
)
def test_read_sheet_is_invariant_to_separator_and_encoding(tmp_path, content):
    (tmp_path / "t.csv").write_bytes(content)
    assert read_sheet(tmp_path / "t.csv").columns == COLUMNS


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("word", ["5 µm²", "größer", "café", "±1°", "l’œil – bleu"])
@pytest.mark.parametrize("rows", [0, 2000])
def test_read_sheet_decodes_a_single_accented_cell(tmp_path, encoding, word, rows):
    text = "a,b,c\n" + "x.png,y,z\n" * rows + f"x.png,y,{word}\n"
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    assert read_sheet(tmp_path / "t.csv").columns["c"][-1] == word


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("utf-8", "≥3 <3 a"),
        ("utf-8", "~{ab~} +AGE- a"),
        ("cp1252", "mélanome nævus irrégulier"),
        ("mac-roman", "mélanome nævus irrégulier"),
        ("cp1250", "złośliwy łagodny nieregularną"),
        ("cp1251", "меланома невус неровный"),
        ("gbk", "黑色素瘤 痣 不规则"),
        ("big5", "黑色素瘤 痣 不規則"),
        ("cp932", "悪性黒色腫 母斑 不規則"),
        ("euc-kr", "흑색종 모반 불규칙"),
    ],
)
def test_code_pages_are_decoded(tmp_path, encoding, words):
    *labels, border = words.split()
    rows = [f"{n}.png,{labels[n % 2]},{border}\r\n" for n in range(12)]
    (tmp_path / "t.csv").write_bytes("".join(["image,label,border\r\n", *rows]).encode(encoding))
    columns = read_sheet(tmp_path / "t.csv").columns
    assert (columns["label"], columns["border"]) == (labels * 6, [border] * 12)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_encoding_is_detected_from_the_whole_file(tmp_path, encoding):
    text = "a,b,c\n" + "x.png,y,z\n" * 30_000 + "x.png,y,größer\n"
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    assert read_sheet(tmp_path / "t.csv").columns["c"][-1] == "größer"


def test_rows_are_numbered_as_a_spreadsheet_does(tmp_path):
    text = 'Study 7\nSaved:,Monday\n\nimage,label,note\na,x,"two\nlines"\n,,\nb,y,\n'
    (tmp_path / "t.csv").write_text(text)
    sheet = read_sheet(tmp_path / "t.csv")
    assert sheet.columns["image"] == ["a", "b"]
    assert [sheet.format_row_id(0), sheet.format_row_id(1)] == ["t.csv row 5", "t.csv row 7"]


def test_a_column_of_row_numbers_needs_no_header(tmp_path):
    (tmp_path / "t.csv").write_text(",image,label,size\n0,a,x,big\n1,b,y,big\n")
    assert list(read_sheet(tmp_path / "t.csv").columns) == ["unnamed A", "image", "label", "size"]


def test_read_sheet_returns_displayed_workbook_values(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me"])
    cells = workbook.create_sheet("Cells")
    for row in (["image", "label", "grade", "dots"], [7, "x", 1.0, True], [8, None, 2.5, False]):
        cells.append(row)
    cells["A2"].number_format = "000"
    cells.merge_cells("B2:B3")
    workbook.save(tmp_path / "t.xlsx")
    sheet = read_sheet(tmp_path / "t.xlsx")
    assert (sheet.name, sheet.other_sheets) == ("Cells", ["Sheet"])
    assert list(sheet.columns.values()) == [
        ["007", "8"],
        ["x", "x"],
        ["1", "2.5"],
        ["TRUE", "FALSE"],
    ]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.csv", "", "holds no table"),
        ("t.csv", "a,b,c\n", "no rows below its header"),
        ("t.csv", "a,Cell size,cell_size\n1,2,3\n", "row 1: headers must differ"),
        ("t.csv", "a,b,c\n1,2,3\n1,2,3,4\n", "more cells than its header in row 3"),
        ("t.csv", 'a,b,c\n1,2,3\n1,"2,3\n4,5,6\n', "row 3: .* quotation marks"),
        ("t.csv", "\0\1\2\3" * 50, "not a text table"),
        ("t.xlsx", "a,b,c\n", "not an xlsx workbook"),
    ],
)
def test_read_sheet_names_the_cause_of_an_ambiguous_file(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(LangCBMError, match=message):
        read_sheet(tmp_path / name)
