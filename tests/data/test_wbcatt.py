import os
from collections import Counter
from pathlib import Path

import pytest
from PIL import Image

from langcbm.concepts.schema import Schema
from langcbm.data import sources
from langcbm.data.rows import read_annotations
from langcbm.data.splits import SPLITS_FILENAME
from langcbm.data.stratification import stratify_splits
from langcbm.files import PACKAGE_DATA_DIRECTORY
from langcbm.tables.sheet import read_sheet

SCHEMA = Schema(groups={"size": {"template": "It is {value}.", "values": ["big", "small"]}})


def write_split_file(directory, name, shades):
    for shade in shades:
        Image.new("L", (2, 2), shade).save(directory / f"{shade}.png")
    rows = [f"{'AB'[shade % 2]},big,{shade}.png" for shade in shades]
    (directory / name).write_text("\n".join(["label,size,path", *rows]))


def test_splits_depend_on_available_official_files(tmp_path):
    def count_by_file_and_split():
        examples = sources.read_wbcatt(sources.WbcattSettings(), SCHEMA, tmp_path).examples
        return Counter((example.id.split()[0], example.split) for example in examples)

    write_split_file(tmp_path, sources.WBCATT_TRAIN_FILENAME, range(40))
    write_split_file(tmp_path, sources.WBCATT_VALIDATION_FILENAME, range(40, 44))
    stratify_splits(sources.read_wbcatt_rows(SCHEMA, tmp_path), 0).write_json(
        tmp_path / SPLITS_FILENAME
    )
    assert count_by_file_and_split() == {
        (sources.WBCATT_TRAIN_FILENAME, "train"): 34,
        (sources.WBCATT_TRAIN_FILENAME, "validation"): 6,
        (sources.WBCATT_VALIDATION_FILENAME, "test"): 4,
    }
    write_split_file(tmp_path, sources.WBCATT_TEST_FILENAME, range(44, 50))
    assert count_by_file_and_split() == {
        (sources.WBCATT_TRAIN_FILENAME, "train"): 40,
        (sources.WBCATT_VALIDATION_FILENAME, "validation"): 4,
        (sources.WBCATT_TEST_FILENAME, "test"): 6,
    }


@pytest.mark.skipif("LANGCBM_DATA" not in os.environ, reason="LANGCBM_DATA is not set")
def test_real_annotations_use_every_preset_value():
    schema = Schema.load(PACKAGE_DATA_DIRECTORY / "pipelines/presets/wbcatt/concepts.yaml")
    sheet = read_sheet(Path(os.environ["LANGCBM_DATA"], "wbcatt", sources.WBCATT_TRAIN_FILENAME))
    annotations = read_annotations(sheet, schema)
    assert Counter(map(len, annotations)) == {11: 6169}
    assert len({item for annotation in annotations for item in annotation.items()}) == 31
