import pytest
from PIL import Image

from langcbm.concepts.schema import Schema
from langcbm.data.image_directory import ImageDirectory
from langcbm.data.rows import ColumnRoles
from langcbm.data.sources import TableSettings, load_dataset
from langcbm.errors import LangCBMError

GROUPS = {
    "grade": {"template": "Grade {value}.", "values": ["1", "007", "None", "light blue"]},
    "has_dots": {"kind": "yes-no", "template": "Dots {value}.", "values": ["yes", "no"]},
    "signs": {"kind": "any-of", "template": "Sign {value}.", "none": "No.", "values": ["a", "b"]},
}


@pytest.fixture
def load_table(tmp_path):
    for shade, name in enumerate(["x/1.png", "x/2.png", "x/3.png", "y/3.png"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("L", (4, 4), shade).save(tmp_path / name)

    def load_table(*rows, header="Image,Label,Split,Signs,Has dots,GRADE"):
        (tmp_path / "t.csv").write_text("\n".join([header, *rows]))
        columns = ColumnRoles(image="image", label="label", split="split")
        settings = TableSettings(file="t.csv", columns=columns)
        return load_dataset(settings, Schema(groups=GROUPS), tmp_path, tmp_path / "unused")

    return load_table


def test_cells_resolve_to_schema_values(load_table):
    examples = load_table(
        "1,Naevus,TRAIN,b; A,TRUE,1.0",
        "2.png,naevus ,Dev,none,No,Light  Blue",
        "x\\3.png,Naevus,test,,,None",
        'y/3,other,train,"a,b",0,007',
    ).examples
    assert [e.annotation for e in examples] == [
        {"grade": "1", "has_dots": "yes", "signs": ("a", "b")},
        {"grade": "light blue", "has_dots": "no", "signs": ()},
        {"grade": "None"},
        {"grade": "007", "has_dots": "no", "signs": ("a", "b")},
    ]
    assert [e.label for e in examples] == ["Naevus", "Naevus", "Naevus", "other"]
    assert [e.split for e in examples] == ["train", "validation", "test", "train"]
    assert [e.image[-7:] for e in examples] == ["x/1.png", "x/2.png", "x/3.png", "y/3.png"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("2,a,,,,7", "t.csv row 3, column `GRADE`: '7' is not among: 1, 007, None, light blue"),
        ("2,a,,none;a,,", "row 3, column `Signs`: 'none;a' is not among: a, b, or none alone"),
        ("2,a,,,NA,", "row 3, column `Has dots`: 'NA'"),
        ("2,,,,,1", "row 3, column `Label`: the label is blank"),
        ("2,a,holdout,,,", "row 3, column `Split`: 'holdout'"),
        ("3.png,a,,,,", "row 3, column `Image`: '3.png' could mean .*x/3.png, .*y/3.png"),
    ],
)
def test_invalid_cell_is_reported_with_row_and_column(load_table, row, message):
    with pytest.raises(LangCBMError, match=message):
        load_table("1,a,,a,yes,1", row)


def test_group_without_column_is_reported(load_table):
    with pytest.raises(LangCBMError, match="no column `grade`"):
        load_table("1,a,test,a,yes", header="image,label,split,signs,has_dots")


def test_unreadable_and_missing_images_keep_their_rows(load_table, tmp_path):
    (tmp_path / "x/2.png").write_text("not an image")
    examples = load_table("1,a,train,,,", "2,a,val,,,", "gone.png,a,test,,,").examples
    assert [e.pixel_hash is None for e in examples] == [False, True, True]


def test_duplicate_image_is_kept_only_in_later_split(load_table, tmp_path):
    Image.open(tmp_path / "x/1.png").save(tmp_path / "copy.bmp")
    dataset = load_table(
        "1,a,train,,,", "copy,b,test,,,", "1,b,val,,,", "2,a,train,,,", "2,a,train,,,"
    )
    assert [e.id for e in dataset.examples] == ["t.csv row 3", "t.csv row 5", "t.csv row 6"]
    assert dataset.notes[0] == (
        "Dropped t.csv row 2 from train: t.csv row 3 in test is identical, "
        "though labelled b and not a."
    )


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("X/1.PNG", ["x/1.png"]),
        ("C:\\scans\\y\\3.png", ["y/3.png"]),
        ("/old/disk/x/3.png", ["x/3.png"]),
        ("y/1.png", []),
        ("/old/disk/y/1.png", []),
        ("word " * 200, []),
    ],
)
def test_path_matches_by_suffix_but_not_in_another_directory(load_table, tmp_path, cell, expected):
    assert ImageDirectory(tmp_path).find_matches(cell) == [tmp_path / name for name in expected]


def test_paths_in_different_directories_cannot_match_one_file(load_table):
    with pytest.raises(LangCBMError, match=r"rows 2, 3.*both lead to"):
        load_table("/may/x/1.png,a,,,,", "/june/x/1.png,b,,,,")
