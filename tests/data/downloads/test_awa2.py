import shutil

import pytest

from langcbm.concepts.schema import Schema
from langcbm.errors import LangCBMError
from langcbm.pipeline.presets import read_preset_download
from tests import downloads


def get_present_attributes(download):
    return {
        entry.label: {name for name, value in entry.annotation.items() if value == "yes"}
        for entry in download.entries
    }


def load_schema(download, directory):
    (directory / "concepts.yaml").write_text(download.schema_text)
    return Schema.load(directory / "concepts.yaml")


def test_read_awa2_gives_each_image_all_85_class_attributes(tmp_path):
    downloads.write_awa2(tmp_path)
    (tmp_path / "Animals_with_Attributes2/JPEGImages/antelope/._antelope_10001.jpg").touch()
    download = read_preset_download("awa2", tmp_path, None)
    assert get_present_attributes(download) == {
        "antelope": {"horns"},
        "killer whale": {"black", "domestic"},
    }
    assert [len(entry.annotation) for entry in download.entries] == [85] * 12
    assert "1 of 3 classes have no image, and are left out (grizzly bear)." in download.notes


@pytest.mark.parametrize(
    "text", ["horns\nblack\n", "Black, HORNS", "    31\thorns\r\n     1\tblack"]
)
def test_read_awa2_keeps_only_listed_attributes(tmp_path, text):
    (tmp_path / "list.txt").write_text(text)
    download = read_preset_download("awa2", downloads.write_awa2(tmp_path), tmp_path / "list.txt")
    description = load_schema(download, tmp_path).format_description(download.entries[0].annotation)
    assert description == "The animal is not black. The animal has horns."
    assert len(download.entries[0].annotation) == 2


@pytest.mark.parametrize(
    ("text", "message"), [("horns flies", "names flies, which.*flys"), ("1 2", "names no attrib")]
)
def test_read_awa2_rejects_invalid_attribute_list(tmp_path, text, message):
    (tmp_path / "list.txt").write_text(text)
    with pytest.raises(LangCBMError, match=message):
        read_preset_download("awa2", downloads.write_awa2(tmp_path), tmp_path / "list.txt")


def test_real_annotations_match_preset_schema(real_data, tmp_path):
    with pytest.raises(LangCBMError, match="no JPEGImages"):
        read_preset_download("awa2", real_data / "awa2", None)
    for file in (real_data / "awa2/Animals_with_Attributes2").iterdir():
        shutil.copyfile(file, tmp_path / file.name)
    for name in (tmp_path / "classes.txt").read_text().split()[1::2]:
        downloads.write_random_image(tmp_path / f"JPEGImages/{name}/{name}_10001.jpg")
    download = read_preset_download("awa2", tmp_path, None)
    assert list(download.entries[0].annotation) == list(load_schema(download, tmp_path).groups)
    animals = get_present_attributes(download)
    assert len(set(map(frozenset, animals.values()))) == 50
    assert {"stripes", "hooves"} <= animals["zebra"]
    assert {"swims", "flippers"} <= animals["dolphin"]  # the last line, without a newline
