import os
import subprocess
import sys
from unicodedata import normalize

import imagecodecs
import openpyxl
import pytest
from pydicom import uid

from langcbm import LangCBMError
from langcbm.images.decode import decode_image
from langcbm.images.source import UnreadableImageError
from langcbm.scoring.inputs import find_inputs
from tests.dicom_files import GRAYSCALE_PIXELS, make_dicom

PNG = imagecodecs.png_encode(GRAYSCALE_PIXELS)
REPORT = make_dicom(SOPClassUID=uid.ComprehensiveSRStorage, PixelData=None)
INDEX = make_dicom(SOPClassUID=uid.MediaStorageDirectoryStorage, PixelData=None)


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


@pytest.fixture
def read_manifest(tmp_path):
    write_files(tmp_path, {"b.png": PNG, "ward/IM1": make_dicom(), "masks/b.png": PNG})

    def read(text, image_column=None, encoding="utf-8"):
        (tmp_path / "list.csv").write_bytes(text.encode(encoding))
        return find_inputs(tmp_path / "list.csv", image_column)

    return read


def test_find_inputs_identifies_files_by_content(tmp_path):
    images = {"b/IM1": make_dicom(), "b/1.2.840.7": make_dicom(), "a.txt": PNG, "README": PNG}
    unrecognized = {"broken.jpg": b"text", "b/IM2": b"", "slide.svs": b"?", "cut.dcm": b"\0" * 99}
    ignored = {"DICOMDIR": INDEX, "b/INDEX": INDEX, "b/sr.dcm": REPORT, "notes.txt": b"text"}
    hidden = {".DS_Store": b"?", "b/._IM1": b"?", ".trash/old.png": PNG, "Thumbs.db": b"?"}
    write_files(tmp_path, images | unrecognized | ignored | hidden)
    (tmp_path / "b/circle").symlink_to(tmp_path)
    (tmp_path / "self").symlink_to(tmp_path / "self")
    os.mkfifo(tmp_path / "pipe")
    inputs = find_inputs(tmp_path)
    assert inputs.names == sorted([*images, *unrecognized, "pipe", "self"])
    assert (inputs.skipped_count, inputs.id_columns, inputs.ids) == (len(ignored | hidden), [], [])
    assert find_inputs(tmp_path / "a.txt").names == ["a.txt"]


def test_find_inputs_rejects_source_without_images(tmp_path):
    write_files(tmp_path, {"DICOMDIR": INDEX})
    with pytest.raises(LangCBMError, match=r"no images in .* Skipped 1"):
        find_inputs(tmp_path)
    with pytest.raises(LangCBMError, match="no file or directory"):
        find_inputs(tmp_path / "absent")
    with pytest.raises(LangCBMError, match="is for a manifest"):
        find_inputs(tmp_path, "path")


def test_manifest_keeps_order_duplicates_blanks_and_ids(read_manifest, tmp_path):
    absolute = str(tmp_path / "b.png")
    inputs = read_manifest(
        f"case,path\n007,ward\\IM1\nNA,b.png\n1.0,b.png\n4,\n5,IM1\n,{absolute}\n"
    )
    assert inputs.names == ["ward/IM1", "b.png", "b.png", "", "IM1", absolute]
    assert inputs.id_columns == ["case"]
    assert inputs.ids == [("007",), ("NA",), ("1.0",), ("4",), ("5",), ("",)]
    for name in inputs.names:
        if name in ("", "IM1"):
            with pytest.raises(UnreadableImageError, match=r"not a file|No such file"):
                decode_image(inputs.root / name)
        else:
            assert decode_image(inputs.root / name).size == (40, 24)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "Fall;Image Path\r\nü1;ward/IM1\r\n;\r\n02;b.png\r\n",
        "Export\nSaved:,Monday\n\nFall,FILE\nü1,ward/IM1\n02,b.png",
        "Fall\tAufnahme\nü1\tward/IM1\n02\tb.png\n",
    ],
)
def test_manifest_encoding_and_delimiter_do_not_change_inputs(read_manifest, text, encoding):
    inputs = read_manifest(text, encoding=encoding)
    assert (inputs.names, inputs.id_columns) == (["ward/IM1", "b.png"], ["Fall"])
    assert inputs.ids == [("ü1",), ("02",)]


@pytest.mark.parametrize("preamble", ["", "path\n", "Tonight\n\nfile\n", "Aufnahme\n"])
def test_manifest_with_single_column_loses_no_file(read_manifest, preamble):
    inputs = read_manifest(f"{preamble}gone.png\nward/IM1\n")
    assert (inputs.names, inputs.id_columns, inputs.ids) == (["gone.png", "ward/IM1"], [], [(), ()])


@pytest.mark.parametrize(
    ("manifest_form", "directory_form", "file_form"),
    [("NFC", "NFD", "NFD"), ("NFD", "NFC", "NFC"), ("NFC", "NFC", "NFD")],
)
def test_manifest_paths_are_found_in_any_unicode_normalization(
    read_manifest, tmp_path, manifest_form, directory_form, file_form
):
    disk_name = f"{normalize(directory_form, 'lésions')}/{normalize(file_form, 'がん')}"
    write_files(tmp_path, {disk_name: make_dicom()})
    typed_name, missing_name = (normalize(manifest_form, n) for n in (disk_name, "lésions/é"))

    inputs = read_manifest(
        f"id,scan\n1,{typed_name}\n2,{tmp_path / typed_name}\n3,{missing_name}\n"
    )

    assert inputs.names == [disk_name, str(tmp_path / disk_name), missing_name]


def test_manifest_distinguishes_canonically_equivalent_file_names(read_manifest, tmp_path):
    composed, decomposed, mixed = "\xe9\xe9.png", "e\u0301e\u0301.png", "\xe9e\u0301.png"
    write_files(tmp_path, {composed: PNG, decomposed: PNG})
    names = [composed, decomposed, mixed]
    assert read_manifest("\n".join(["path", *names])).names == names


def test_manifest_can_be_a_workbook(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["image", "case"], ["a.png", "007"]):
        workbook.active.append(row)
    workbook.save(tmp_path / "list.xlsx")
    inputs = find_inputs(tmp_path / "list.xlsx")
    assert (inputs.names, inputs.ids) == (["a.png"], [("007",)])


def test_manifest_with_ambiguous_image_column_is_rejected(read_manifest):
    assert read_manifest("mask,image\nmasks/b.png,b.png\n").names == ["b.png"]
    both = "before,after\nmasks/b.png,b.png\n"
    with pytest.raises(LangCBMError, match="--image-column with one of: before, after"):
        read_manifest(both)
    assert read_manifest(both, "After").ids == [("masks/b.png",)]
    with pytest.raises(LangCBMError, match="no column `during`"):
        read_manifest(both, "during")
    with pytest.raises(LangCBMError, match="Which column"):
        read_manifest("case,age\n1,2\n")


def test_find_inputs_imports_no_heavy_library(read_manifest, tmp_path):
    read_manifest("path\nward/IM1\n")
    script = (
        "import sys, pathlib; from langcbm.scoring.inputs import find_inputs\n"
        "for source in sys.argv[1:]: find_inputs(pathlib.Path(source))\n"
        "print({'pydicom', 'imagecodecs', 'openpyxl', 'pandas'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, tmp_path, tmp_path / "list.csv"]
    assert subprocess.check_output(command, text=True) == "set()\n"
