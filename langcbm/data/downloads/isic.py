"""Join ISIC's diagnoses, by image id, to the user's table of concepts: ISIC has no concepts.

The diagnoses come from HAM10000, ISIC 2018 task 3 or ISIC 2024, whichever is in the directory.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from langcbm.data.column_roles import find_patient_column, find_split_column
from langcbm.data.downloads.download import (
    ROLE_COLUMNS,
    DownloadedDataset,
    DownloadEntry,
    find_path,
)
from langcbm.data.examples import Split
from langcbm.data.image_directory import ImageDirectory
from langcbm.data.rows import ColumnRoles, read_annotations, read_requested_splits
from langcbm.data.schema_inference import infer_schema
from langcbm.errors import LangCBMError, format_list
from langcbm.tables.normalization import normalize_column_name, normalize_value
from langcbm.tables.sheet import Sheet, read_sheet

_ISIC_DIAGNOSES = {
    "mel": "melanoma",
    "nv": "melanocytic nevus",
    "bcc": "basal cell carcinoma",
    "akiec": "actinic keratosis",
    "bkl": "benign keratosis",
    "df": "dermatofibroma",
    "vasc": "vascular lesion",
}
_ISIC_TARGET_LABELS = {"0": "benign", "1": "malignant"}
_ISIC_METADATA_COLUMNS = (
    "age",
    "sex",
    "localization",
    "dx_type",
    "age_approx",
    "anatom_site_general",
)

_ISIC_TRAINING_PATTERNS = (
    "HAM10000_metadata*",
    "ISIC2018_Task3_Training_GroundTruth.csv",
    "train-metadata.csv",
)
ISIC_HELD_OUT_FILENAMES: dict[Split, str] = {
    "validation": "ISIC2018_Task3_Validation_GroundTruth.csv",
    "test": "ISIC2018_Task3_Test_GroundTruth.csv",
}
ISIC_GROUPINGS_FILENAME = "ISIC2018_Task3_Training_LesionGroupings.csv"
_JOINED_LABEL_COLUMN = "(joined from ISIC)"


def read_isic(directory: Path, concepts_path: Path | None) -> DownloadedDataset:
    """Read the images that the table at `concepts_path` lists, and infer their schema."""
    if concepts_path is None:
        raise LangCBMError(
            "ISIC has diagnoses but no concepts. Give --concepts a table with a column of image "
            "ids and a column for each concept, or use --preset derm7pt, which includes them."
        )
    labelled, notes = read_isic_labels(directory)
    sheet = read_sheet(concepts_path)
    image, matched_entries = _join_by_image_id(
        sheet, {_parse_image_id(entry.image): entry for entry in labelled}
    )
    notes.append(
        f"{sheet.filename} lists {len(matched_entries):,} of the {len(labelled):,} labelled images."
    )

    others = [header for header in sheet.columns if header != image]
    split, patient = find_split_column(sheet, others), find_patient_column(sheet, others)
    reserved_names = {
        *ROLE_COLUMNS,
        *(name for entry in matched_entries for name in entry.metadata),
    }
    user_columns = {
        header: sheet.columns[header]
        for header in others
        if header not in (split, patient) and normalize_column_name(header) not in reserved_names
    }
    joined = {
        image: sheet.columns[image],
        _JOINED_LABEL_COLUMN: [entry.label for entry in matched_entries],
        **user_columns,
    }
    inferred = infer_schema(
        replace(sheet, columns=joined), ColumnRoles(image=image, label=_JOINED_LABEL_COLUMN)
    )
    metadata = [
        header
        for header in user_columns
        if normalize_column_name(header) not in inferred.schema.groups
    ]
    annotations = read_annotations(sheet, inferred.schema)
    splits = read_requested_splits(sheet, split)
    cells = sheet.columns[patient] if patient else [""] * len(matched_entries)
    # A lesion's images stay in one split even if only one of them names the patient.
    patient_by_lesion = {
        e.patient: cell
        for e, cell in zip(matched_entries, cells, strict=True)
        if e.patient and cell
    }
    entries = [
        replace(
            entry,
            annotation=annotations[row],
            split=splits[row] or entry.split,
            patient=cells[row] or patient_by_lesion.get(entry.patient or "", entry.patient),
            metadata={
                **entry.metadata,
                **{header: user_columns[header][row] for header in metadata},
            },
        )
        for row, entry in enumerate(matched_entries)
    ]
    for role, header in (("split", split), ("patient", patient)):
        notes += [f"Its column `{header}` gives the {role}, where it is filled."] if header else []
    return DownloadedDataset(
        entries, ImageDirectory(directory), inferred.text, [*notes, *inferred.report]
    )


def read_isic_labels(directory: Path) -> tuple[list[DownloadEntry], list[str]]:
    """Return an entry without concepts for each image id, and notes on the files read."""
    training_path = next(
        filter(None, (find_path(directory, name) for name in _ISIC_TRAINING_PATTERNS)), None
    )
    if training_path is None:
        raise LangCBMError(
            f"There are no diagnoses in or below {directory}. "
            f"It needs one of: {format_list(_ISIC_TRAINING_PATTERNS)}. "
            "ISIC 2024's test-metadata.csv is not enough, since it holds no labels."
        )
    entries = _read_entries(read_sheet(training_path), "train")
    notes = [f"The labels are those of {training_path.name}."]
    if any(entry.patient for entry in entries):
        notes.append("Images are split by lesion, or by patient where that is known.")
    elif groupings := find_path(directory, ISIC_GROUPINGS_FILENAME):
        sheet = read_sheet(groupings)
        lesions = dict(zip(_get_cells(sheet, "image"), _get_cells(sheet, "lesion_id"), strict=True))
        entries = [replace(entry, patient=lesions.get(entry.image)) for entry in entries]
        notes.append(f"Images are split by the lesions of {ISIC_GROUPINGS_FILENAME}.")
    else:
        notes.append(
            f"Warning: there is no {ISIC_GROUPINGS_FILENAME}, so images of one lesion may be "
            "in two splits, which inflates every metric."
        )
    for split, name in ISIC_HELD_OUT_FILENAMES.items():
        if file := find_path(directory, name):
            entries += _read_entries(read_sheet(file), split)
            notes.append(f"The images of {name} are kept for the {split} split.")
    return entries, notes


def _read_entries(sheet: Sheet, split: Split) -> list[DownloadEntry]:
    """Detect the format by its columns: HAM10000's archive has a table with an ISIC 2018 name."""
    columns = {normalize_column_name(header): cells for header, cells in sheet.columns.items()}
    if "dx" in columns:
        images, labels = _get_cells(sheet, "image_id"), _decode_labels(sheet, "dx", _ISIC_DIAGNOSES)
    elif "target" in columns:
        images = _get_cells(sheet, "isic_id")
        labels = _decode_labels(sheet, "target", _ISIC_TARGET_LABELS)
    else:
        images, labels = _get_cells(sheet, "image"), _decode_one_hot_labels(sheet)
    patients = columns.get("patient_id") or columns.get("lesion_id") or [""] * len(images)
    return [
        DownloadEntry(
            image,
            labels[row],
            {},
            split,
            patients[row] or None,
            {name: columns[name][row] for name in _ISIC_METADATA_COLUMNS if name in columns},
        )
        for row, image in enumerate(images)
    ]


def _get_cells(sheet: Sheet, name: str) -> list[str]:
    return sheet.columns[sheet.find_column(name, "the ISIC preset")]


def _decode_labels(sheet: Sheet, name: str, label_by_code: dict[str, str]) -> list[str]:
    codes = [normalize_value(cell) for cell in _get_cells(sheet, name)]
    if invalid_rows := [row for row, code in enumerate(codes) if code not in label_by_code]:
        raise LangCBMError(
            f"{sheet.format_row_ids(invalid_rows)}, column `{name}`: "
            f"{codes[invalid_rows[0]]!r} is not among: {format_list(label_by_code)}."
        )
    return [label_by_code[code] for code in codes]


def _decode_one_hot_labels(sheet: Sheet) -> list[str]:
    """Return each row's diagnosis from the one-hot columns."""
    cells_by_label = {label: _get_cells(sheet, code) for code, label in _ISIC_DIAGNOSES.items()}
    row_labels = [
        [label for label, cells in cells_by_label.items() if normalize_value(cells[row]) == "1"]
        for row in range(len(sheet.row_numbers))
    ]
    if invalid_rows := [row for row, labels in enumerate(row_labels) if len(labels) != 1]:
        raise LangCBMError(
            f"{sheet.format_row_ids(invalid_rows)}: exactly one diagnosis must be 1."
        )
    return [label for (label,) in row_labels]


def _join_by_image_id(
    sheet: Sheet, labelled: Mapping[str, DownloadEntry]
) -> tuple[str, list[DownloadEntry]]:
    """Return the column that matches the most labelled images, and the entry for each row."""
    ids = {header: list(map(_parse_image_id, cells)) for header, cells in sheet.columns.items()}
    header = max(ids, key=lambda header: len(labelled.keys() & ids[header]))
    if unknown := [row for row, name in enumerate(ids[header]) if name not in labelled]:
        location = (
            sheet.filename
            if len(unknown) == len(sheet.row_numbers)
            else sheet.format_row_ids(unknown)
        )
        raise LangCBMError(
            f"{location}: no cell names an image that has a diagnosis, as "
            f"{next(iter(labelled.values())).image} would. Correct the id, or delete the row."
        )
    first_rows: dict[str, int] = {}
    for row, name in enumerate(ids[header]):
        if first_rows.setdefault(name, row) != row:
            raise LangCBMError(
                f"{sheet.format_row_ids([first_rows[name], row])} are both of "
                f"{labelled[name].image}. Keep one row for each image."
            )
    return header, [labelled[name] for name in ids[header]]


def _parse_image_id(cell: str) -> str:
    return normalize_value(PureWindowsPath(cell).stem)
