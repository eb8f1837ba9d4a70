import csv
import pickle
from collections import Counter
from pathlib import Path

import pytest

from langcbm.concepts.schema import Schema
from langcbm.data.downloads.cub import CUB_ATTRIBUTE_IDS, KOH_ATTRIBUTE_IDS
from langcbm.errors import LangCBMError
from langcbm.pipeline.presets import get_preset_schema_path, read_preset_download
from tests import downloads
from tests.downloads import BLACK, CUB_IMAGES, WHITE


def read_download(directory):
    return read_preset_download("cub", directory, None)


def get_values_by_label(download, group="wing_color"):
    return {entry.label: entry.annotation[group] for entry in download.entries}


def test_preset_schema_has_112_attributes_in_28_groups():
    groups = Schema.load(get_preset_schema_path("cub")).groups
    assert {name: list(group.values) for name, group in groups.items()} == {
        name: list(values) for name, values in CUB_ATTRIBUTE_IDS.items()
    }
    assert (len(groups), len(set(KOH_ATTRIBUTE_IDS))) == (28, 112)


@pytest.mark.parametrize("subdirectory", ["", "CUB_200_2011"])
def test_class_matrix_is_thresholded_and_joined_by_class_id(tmp_path, subdirectory):
    download = read_download(downloads.write_cub(tmp_path) / subdirectory)
    assert get_values_by_label(download) == {
        "Absent Auk": (),
        "Coal black Crow": ("black",),
        "Pied Wren": ("black", "white"),
    }
    assert Counter(entry.split for entry in download.entries) == {"train": 18, "test": 6}


def test_image_attributes_use_majority_vote_of_training_images(tmp_path):
    def build_vote(image, attribute):
        index, is_crow = (image - 1) % 8, 9 <= image <= 16
        if is_crow and attribute == WHITE:  # one yes; every no is "not visible"
            return image, attribute, int(index == 0), 4 if index == 0 else 1, 0, " 1.509"
        yes_indices = {
            BLACK: (0, 1, 2),
            CUB_ATTRIBUTE_IDS["wing_color"]["buff"]: (0, 1, 6, 7),
        }  # 6 and 7 are test
        return image, attribute, int(is_crow and index in yes_indices.get(attribute, ())), 3, 2.5

    votes = downloads.write_cub(tmp_path) / "CUB_200_2011/attributes/image_attribute_labels.txt"
    downloads.write_lines(
        votes, [build_vote(bird[0], number) for bird in CUB_IMAGES for number in KOH_ATTRIBUTE_IDS]
    )
    assert get_values_by_label(read_download(tmp_path)) == {
        "Absent Auk": (),
        "Coal black Crow": ("black", "white"),
        "Pied Wren": (),
    }


@pytest.mark.parametrize("protocol", [2, 3, 5])
def test_pickles_provide_concepts_and_all_splits(tmp_path, protocol):
    processed = downloads.write_cub(tmp_path) / "CUB_processed"
    downloads.write_koh_pickles(processed / "class_attr_data_10", protocol)
    (processed / "train.pkl").write_bytes(pickle.dumps("all 312 attributes, image by image"))
    download = read_download(tmp_path)
    assert get_values_by_label(download)["Pied Wren"] == ("black", "white")
    assert set(get_values_by_label(download, "bill_shape").values()) == {("dagger",)}
    splits = [e.split for e in download.entries if download.images.find_matches(e.image)]
    assert Counter(splits) == {"train": 8, "validation": 4, "test": 4}


def test_pickle_with_callable_is_rejected_without_executing_it(tmp_path):
    class Call:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    downloads.write_koh_pickles(tmp_path / "koh")
    (tmp_path / "koh/val.pkl").write_bytes(pickle.dumps([Call()]))
    with pytest.raises(LangCBMError, match=r"val\.pkl as plain data: it asks to run"):
        read_download(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, r"lacks test\.pkl"),
        (b"\x80\x03]q", "Cannot read"),
        (pickle.dumps([{"img_path": "a/b.jpg", "attribute_label": [0] * 312}]), "class_attr_data"),
    ],
    ids=["missing", "cut off", "unfiltered"],
)
def test_invalid_pickle_raises_descriptive_error(tmp_path, content, message):
    downloads.write_koh_pickles(tmp_path / "koh")
    (file := tmp_path / "koh/test.pkl").unlink()
    if content:
        file.write_bytes(content)
    with pytest.raises(LangCBMError, match=message):
        read_download(tmp_path)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("train_test_split.txt", "1 1\n\n2 yes", "line 3 should hold an id and 0 or 1"),
        ("train_test_split.txt", "1 1", "no line for the images 2, 3"),
        ("attributes/class_attribute_labels_continuous.txt", "0 " * 311, "should hold 312 numbers"),
        ("attributes/class_attribute_labels_continuous.txt", "0 " * 312, "of the classes 2, 4"),
    ],
    ids=["cell", "line", "column", "row"],
)
def test_malformed_text_file_raises_descriptive_error(tmp_path, name, text, message):
    (downloads.write_cub(tmp_path) / "CUB_200_2011" / name).write_text(text)
    with pytest.raises(LangCBMError, match=message):
        read_download(tmp_path)


def test_pinned_attribute_ids_match_real_download(real_data):
    names = dict(map(str.split, (real_data / "cub/attributes.txt").read_text().splitlines()))
    for group, values in CUB_ATTRIBUTE_IDS.items():
        assert [names[str(n)] for n in values.values()] == [f"has_{group}::{v}" for v in values]
    with (real_data / "cub/koh112_attributes.csv").open() as file:
        assert [int(row["attribute_id"]) for row in csv.DictReader(file)] == KOH_ATTRIBUTE_IDS


def test_real_class_matrix_has_empty_and_multi_value_groups(real_data):
    entries = read_download(real_data / "cub").entries
    assert Counter(entry.split for entry in entries) == {"train": 5994, "test": 5794}
    classes = {entry.label: entry.annotation for entry in entries}
    sizes = [len(value) for annotation in classes.values() for value in annotation.values()]
    assert len(sizes) == 200 * 28
    assert sizes.count(0) / len(sizes) == pytest.approx(0.30, abs=0.005)
    assert sum(size > 1 for size in sizes) / len(sizes) == pytest.approx(0.066, abs=0.0005)
