from langcbm.data.image_directory import ImageDirectory
from tests.dicom_files import make_dicom


def test_find_matches_finds_dicom_with_or_without_extension(tmp_path):
    (tmp_path / "ward").mkdir()
    for name in ("IM1", "IM2.DCM", "1.2.840.7"):
        (tmp_path / "ward" / name).write_bytes(make_dicom())
    (tmp_path / "ward/notes").write_text("text")
    expected = {"im1": ["IM1"], "IM2": ["IM2.DCM"], "1.2.840.7": ["1.2.840.7"]}
    for cell, names in (expected | {"1.2.840": [], "notes": []}).items():
        assert [file.name for file in ImageDirectory(tmp_path).find_matches(cell)] == names


def test_find_matches_skips_nested_project(tmp_path):
    for name in ("scans/1.png", "old/data/scans/1.png", "old/data.dvc", "old/concepts.yaml"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert ImageDirectory(tmp_path).find_matches("1.png") == [tmp_path / "scans/1.png"]
    assert ImageDirectory(tmp_path / "old").find_matches("1.png") == [
        tmp_path / "old/data/scans/1.png"
    ]
