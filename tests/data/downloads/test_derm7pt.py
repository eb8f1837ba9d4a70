import pytest

from langcbm.errors import LangCBMError
from langcbm.pipeline.presets import read_preset_download
from tests import downloads


def read_download(directory):
    return read_preset_download("derm7pt", directory, None)


def test_read_derm7pt_uses_official_splits_and_merges_diagnoses(tmp_path):
    download = read_download(downloads.write_derm7pt(tmp_path))
    entries = download.entries
    assert [e.split for e in entries] == ["test"] * 5 + ["validation"] * 5 + ["train"] * 10
    assert [e.label for e in entries[:5]] == [*["melanoma", "nevus"] * 2, "miscellaneous"]
    assert download.images.find_matches(entries[0].image) == [
        tmp_path / "release_v0/images/Fcl/d0.jpg"
    ]


def test_read_derm7pt_drops_columns_that_leak_label(tmp_path):
    entry = read_download(downloads.write_derm7pt(tmp_path)).entries[0]
    assert entry.metadata == {"sex": "female", "location": "back", "elevation": "flat"}
    assert len(entry.annotation) == 7
    assert not {"seven_point_score", "management"} & entry.annotation.keys()


def test_read_derm7pt_warns_if_index_file_is_missing(tmp_path):
    (downloads.write_derm7pt(tmp_path) / "release_v0/meta/valid_indexes.csv").unlink()
    download = read_download(tmp_path)
    assert {entry.split for entry in download.entries} == {None}
    assert download.notes[0].startswith("Warning: valid_indexes.csv not found")


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("meta.csv", "melanosis", "wart", r"meta\.csv row 6: 'wart'"),
        ("meta.csv", ",present,", ",maybe,", "column `blue_whitish_veil`: 'maybe'"),
        ("test_indexes.csv", "4", "20", "row 2: '20' must be a position"),
        ("test_indexes.csv", "4", "5", "listed once"),
        ("test_indexes.csv", "4", "", "lists the positions 4 "),
    ],
)
def test_read_derm7pt_rejects_modified_file(tmp_path, name, old, new, message):
    file = downloads.write_derm7pt(tmp_path) / "release_v0/meta" / name
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(LangCBMError, match=message):
        read_download(tmp_path)
