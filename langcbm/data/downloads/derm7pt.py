"""Derm7pt (Kawahara et al. 2019): dermoscopy, annotated with the seven-point checklist."""

from pathlib import Path

from langcbm.concepts.schema import Schema
from langcbm.data.downloads.download import DownloadedDataset, DownloadEntry, require_path
from langcbm.data.examples import Split
from langcbm.data.image_directory import ImageDirectory
from langcbm.data.rows import read_annotations
from langcbm.errors import LangCBMError, format_list
from langcbm.tables.normalization import normalize_value
from langcbm.tables.sheet import Sheet, read_grids, read_sheet

DERM7PT_INDEX_FILENAMES: dict[Split, str] = {
    "train": "train_indexes.csv",
    "validation": "valid_indexes.csv",
    "test": "test_indexes.csv",
}
_DERM7PT_METADATA_COLUMNS = ("sex", "location", "elevation")
"""No other column is copied: `seven_point_score` and `management` would leak the label."""
_DERM7PT_MISCELLANEOUS_DIAGNOSES = (
    "dermatofibroma",
    "lentigo",
    "melanosis",
    "miscellaneous",
    "vascular lesion",
)

_ADVICE = "Give --data the directory that release_v0.zip was unpacked into."


def read_derm7pt(directory: Path, schema_path: Path) -> DownloadedDataset:
    table_path = require_path(directory, "meta.csv", _ADVICE)
    sheet = read_sheet(table_path)
    splits, notes = _read_splits(table_path.parent, len(sheet.row_numbers))
    annotations = read_annotations(sheet, Schema.load(schema_path))
    images = sheet.columns[sheet.find_column("derm", "the dermoscopic image")]
    metadata = {
        name: sheet.columns[sheet.find_column(name, "metadata")]
        for name in _DERM7PT_METADATA_COLUMNS
    }
    entries = [
        DownloadEntry(
            images[row],
            label,
            annotations[row],
            splits.get(row),
            metadata={name: cells[row] for name, cells in metadata.items()},
        )
        for row, label in enumerate(_read_labels(sheet))
    ]
    notes.append(f"Diagnoses are merged into: {format_list(sorted({e.label for e in entries}))}.")
    return DownloadedDataset(
        entries, ImageDirectory(directory), schema_path.read_text(encoding="utf-8"), notes
    )


def _read_labels(sheet: Sheet) -> list[str]:
    """Merge the 20 diagnoses, most too rare to learn, into the 5 classes of Kawahara et al."""
    labels = []
    for row, cell in enumerate(sheet.columns[sheet.find_column("diagnosis", "the label")]):
        diagnosis = normalize_value(cell)
        if diagnosis.startswith("melanoma"):
            labels.append("melanoma")
        elif diagnosis.endswith("nevus"):
            labels.append("nevus")
        elif diagnosis in ("basal cell carcinoma", "seborrheic keratosis"):
            labels.append(diagnosis)
        elif diagnosis in _DERM7PT_MISCELLANEOUS_DIAGNOSES:
            labels.append("miscellaneous")
        else:
            raise LangCBMError(
                f"{sheet.format_row_id(row)}: {cell!r} is not a diagnosis of Derm7pt."
            )
    return labels


def _read_splits(directory: Path, row_count: int) -> tuple[dict[int, Split], list[str]]:
    """Return the split of each row index in meta.csv, and notes for the user."""
    if missing := [
        name for name in DERM7PT_INDEX_FILENAMES.values() if not (directory / name).is_file()
    ]:
        note = (
            f"Warning: {format_list(missing)} not found, so the splits are not the official ones."
        )
        return {}, [note]
    splits: dict[int, Split] = {}
    for split, name in DERM7PT_INDEX_FILENAMES.items():
        (grid,) = read_grids(directory / name).values()
        for row_number, cell in enumerate((normalize_value(" ".join(row)) for row in grid), 1):
            if cell in ("", "indexes"):
                continue
            if not cell.isdecimal() or int(cell) >= row_count or int(cell) in splits:
                raise LangCBMError(
                    f"{directory / name} row {row_number}: {cell!r} must be a position in "
                    f"meta.csv, from 0 to {row_count - 1}, that is listed once."
                )
            splits[int(cell)] = split
    # Adding or deleting a row shifts the indices, which would silently corrupt the splits.
    if unlisted := [row for row in range(row_count) if row not in splits]:
        raise LangCBMError(
            f"No file of indexes in {directory} lists the positions {format_list(unlisted)} "
            "of meta.csv. Use the files as downloaded."
        )
    return splits, ["The splits are Derm7pt's official ones."]
