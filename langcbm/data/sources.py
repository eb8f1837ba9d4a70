"""Load the examples of the source that the `data` section of params.yaml selects.

The sources are a user's table, the WBCAtt download (Tsutsui, Pang and Wen, NeurIPS 2023), and the
synthetic lines dataset.
"""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from langcbm.concepts.schema import Schema
from langcbm.data.examples import SPLITS, Example, PreparedDataset, Split, filter_by_split
from langcbm.data.image_directory import ImageDirectory
from langcbm.data.lines import LinesSettings, generate_lines_dataset
from langcbm.data.rows import ColumnRoles, SourceRow, read_rows
from langcbm.data.splits import StoredSplits, assign_splits
from langcbm.errors import LangCBMError, format_list
from langcbm.serialization import StrictModel, read_yaml
from langcbm.tables.sheet import read_sheet

WBCATT_TRAIN_FILENAME = "pbc_attr_v1_train.csv"
WBCATT_VALIDATION_FILENAME = "pbc_attr_v1_val.csv"
WBCATT_TEST_FILENAME = "pbc_attr_v1_test.csv"
WBCATT_COLUMNS = ColumnRoles(image="path", label="label")
_TEST_SAMPLE_SIZE = 24


class TableSettings(StrictModel):
    """The `data` section of params.yaml for `source: table`."""

    source: Literal["table"] = "table"
    file: str
    """Relative to the data directory."""
    sheet: str | None = None
    columns: ColumnRoles
    seed: int = 0


class WbcattSettings(StrictModel):
    """The `data` section of params.yaml for `source: wbcatt`."""

    source: Literal["wbcatt"] = "wbcatt"
    seed: int = 0


DataSettings = LinesSettings | WbcattSettings | TableSettings


def read_data_settings(params_path: Path) -> DataSettings:
    match read_yaml(params_path).get("data"):
        case {"source": "lines"}:
            return LinesSettings.from_params("data", params_path)
        case {"source": "wbcatt"}:
            return WbcattSettings.from_params("data", params_path)
        case {"source": "table"}:
            return TableSettings.from_params("data", params_path)
    raise LangCBMError(f"{params_path}, section `data`: source must be lines, wbcatt or table.")


def load_dataset(
    settings: DataSettings, schema: Schema, data_directory: Path, generated_directory: Path
) -> PreparedDataset:
    """Read or generate the examples, and drop duplicates that leak between splits."""
    match settings:
        case LinesSettings():
            source = generate_lines_dataset(settings, schema, generated_directory)
        case WbcattSettings():
            source = read_wbcatt(settings, schema, data_directory)
        case TableSettings():
            source = _read_table_dataset(settings, schema, data_directory)
    deduplicated = _drop_cross_split_duplicates(source.examples)
    sizes = ", ".join(
        f"{len(filter_by_split(deduplicated.examples, split)):,} {split}" for split in SPLITS
    )
    return PreparedDataset(
        deduplicated.examples, [*source.notes, *deduplicated.notes, f"Examples: {sizes}."]
    )


def read_table_rows(
    settings: TableSettings, schema: Schema, data_directory: Path
) -> list[SourceRow]:
    sheet = read_sheet(data_directory / settings.file, settings.sheet).unescape_formulas()
    return read_rows(sheet, settings.columns, schema, ImageDirectory(data_directory))


def _read_table_dataset(
    settings: TableSettings, schema: Schema, data_directory: Path
) -> PreparedDataset:
    rows = read_table_rows(settings, schema, data_directory)
    dataset = assign_splits(rows, StoredSplits.from_directory(data_directory), settings.seed)
    metadata = dict.fromkeys(name for row in rows for name in row.metadata)
    notes = [f"Kept as metadata, not as concepts: {format_list(metadata, 20)}."] if metadata else []
    return PreparedDataset(dataset.examples, notes + dataset.notes)


def find_wbcatt_files(data_directory: Path) -> dict[Split, Path]:
    """Return each split's file. Without the test file, the validation file is the test split."""
    for name in (WBCATT_TRAIN_FILENAME, WBCATT_VALIDATION_FILENAME):
        if not (data_directory / name).is_file():
            raise LangCBMError(
                f"{data_directory} has no {name}. WBCAtt needs its CSV files "
                "(github.com/apple2373/wbcatt) beside the image directory PBC_dataset_normal_DIB."
            )
    if (data_directory / WBCATT_TEST_FILENAME).is_file():
        return {
            "train": data_directory / WBCATT_TRAIN_FILENAME,
            "validation": data_directory / WBCATT_VALIDATION_FILENAME,
            "test": data_directory / WBCATT_TEST_FILENAME,
        }
    return {
        "train": data_directory / WBCATT_TRAIN_FILENAME,
        "test": data_directory / WBCATT_VALIDATION_FILENAME,
    }


def read_wbcatt_rows(schema: Schema, data_directory: Path) -> list[SourceRow]:
    images = ImageDirectory(data_directory)
    return [
        replace(row, requested_split=split)
        for split, file in find_wbcatt_files(data_directory).items()
        for row in read_rows(read_sheet(file), WBCATT_COLUMNS, schema, images)
    ]


def read_wbcatt(settings: WbcattSettings, schema: Schema, data_directory: Path) -> PreparedDataset:
    rows = read_wbcatt_rows(schema, data_directory)
    if "validation" in find_wbcatt_files(data_directory):
        official = assign_splits(rows, StoredSplits(), settings.seed)
        return PreparedDataset(official.examples, ["The splits are WBCAtt's three official files."])
    dataset = assign_splits(rows, StoredSplits.from_directory(data_directory), settings.seed)
    return PreparedDataset(
        dataset.examples,
        [
            f"There is no {WBCATT_TEST_FILENAME}, so {WBCATT_VALIDATION_FILENAME} is test.",
            *dataset.notes,
        ],
    )


def _drop_cross_split_duplicates(examples: Sequence[Example]) -> PreparedDataset:
    """Keep identical images only in the last of train, validation and test that has them.

    An image in two splits would inflate every metric.
    """
    last_by_hash = {e.pixel_hash: e for e in sorted(examples, key=lambda e: SPLITS.index(e.split))}
    kept, notes = [], []
    for example in examples:
        duplicate = last_by_hash[example.pixel_hash]
        if example.pixel_hash is None or duplicate.split == example.split:
            kept.append(example)
            continue
        note = (
            f"Dropped {example.id} from {example.split}: "
            f"{duplicate.id} in {duplicate.split} is identical"
        )
        if duplicate.label != example.label:
            note += f", though labelled {duplicate.label} and not {example.label}"
        notes.append(f"{note}.")
    return PreparedDataset(kept, notes)


def copy_test_sample(examples: Sequence[Example], output_directory: Path) -> None:
    """Copy up to `_TEST_SAMPLE_SIZE` test images, as input for the pipeline's `score` stage."""
    images = {
        e.pixel_hash: Path(e.image) for e in filter_by_split(examples, "test") if e.pixel_hash
    }
    output_directory.mkdir(parents=True, exist_ok=True)
    # Hash order shuffles the classes, by which a table is often sorted.
    for number, pixel_hash in enumerate(sorted(images)[:_TEST_SAMPLE_SIZE], 1):
        shutil.copyfile(
            images[pixel_hash], output_directory / f"{number:02}-{images[pixel_hash].name}"
        )
