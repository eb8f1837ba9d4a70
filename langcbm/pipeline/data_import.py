"""Copy a user's table, or a preset's download, into a new project's data directory."""

import csv
import filecmp
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from langcbm.concepts.schema import to_value_tuple
from langcbm.data.column_roles import infer_column_roles
from langcbm.data.downloads.download import ROLE_COLUMNS, DownloadedDataset, DownloadEntry
from langcbm.data.image_directory import ImageDirectory
from langcbm.data.rows import ColumnRoles
from langcbm.data.schema_inference import infer_schema
from langcbm.data.sources import TableSettings
from langcbm.errors import LangCBMError, format_list
from langcbm.pipeline import paths
from langcbm.pipeline.project_files import FileTransaction
from langcbm.tables.formulas import escape_formula
from langcbm.tables.sheet import Sheet, read_sheet

_LABELS_FILENAME = "labels.csv"


def import_table(
    table: Path,
    image_root: Path | None,
    project: Path,
    transaction: FileTransaction,
    *,
    image_column: str | None,
    label_column: str | None,
) -> tuple[TableSettings, list[str]]:
    """Infer the schema and copy the data. Return the `data` section and the report's lines."""
    sheet = read_sheet(table).unescape_formulas()
    images = ImageDirectory(image_root or table.parent, allow_outside_root=True)
    columns = infer_column_roles(sheet, images, image_column, label_column)
    inferred_schema = infer_schema(sheet, columns)
    transaction.write_text(project / paths.SCHEMA, inferred_schema.text)

    data_directory = project / paths.DATA
    table_copy = table if table.is_relative_to(data_directory) else data_directory / table.name
    transaction.copy_file(table, table_copy)
    report = inferred_schema.report + copy_images(
        [sheet], columns.image, images, data_directory, transaction
    )
    if sheet.other_sheets:
        report.insert(
            0, f"Read the sheet `{sheet.name}`, and not: {format_list(sheet.other_sheets)}."
        )
    if columns.patient is None:
        report.append("No patient column was found, so one patient's images may be in two splits.")
    report.append(
        f"From now on, edit {table_copy.relative_to(project)}: it is what `dvc repro` reads."
    )
    filename = table_copy.relative_to(data_directory).as_posix()
    return TableSettings(file=filename, sheet=sheet.name or None, columns=columns), report


def copy_images(
    sheets: Sequence[Sheet],
    column: str,
    images: ImageDirectory,
    data_directory: Path,
    transaction: FileTransaction,
) -> list[str]:
    """Copy the images that `column` names, so that its unchanged paths resolve to the copies."""
    headers = [sheet.find_column(column, "the image") for sheet in sheets]
    resolved_columns = [
        images.resolve_column(sheet, header) for sheet, header in zip(sheets, headers, strict=True)
    ]
    sources = sorted({path for resolved in resolved_columns for path in resolved if path})
    if not sources:
        raise LangCBMError(
            f"No image in column `{headers[0]}` of {sheets[0].filename}, such as "
            f"{sheets[0].columns[headers[0]][0]!r}, is in {images.root}. "
            "Give the images' directory with --data."
        )
    source_root = _find_source_root(sources, images.root, data_directory)
    copies = {source: data_directory / source.relative_to(source_root) for source in sources}
    for source, copy in copies.items():
        transaction.copy_file(source, copy)

    report = [f"Copied {len(sources):,} images into {data_directory.name}/."]
    for sheet, header, originals in zip(sheets, headers, resolved_columns, strict=True):
        resolved_copies = ImageDirectory(data_directory).resolve_column(sheet, header)
        mismatched_rows = [
            index
            for index, (original, copy) in enumerate(zip(originals, resolved_copies, strict=True))
            if copy != (original and copies[original])
        ]
        if mismatched_rows:
            raise LangCBMError(
                f"{sheet.format_row_ids(mismatched_rows)}, column `{header}`: the path would not "
                "resolve to the same image inside the project. "
                "Write paths relative to one directory."
            )
        if missing_rows := [index for index, path in enumerate(originals) if path is None]:
            report.append(
                f"Warning: no image was found for {sheet.format_row_ids(missing_rows)}. "
                f"`dvc repro` stops until the images are in {data_directory.name}/, or the rows "
                "are deleted there."
            )
    return report


def _find_source_root(sources: Sequence[Path], image_root: Path, data_directory: Path) -> Path:
    """Return the directory whose layout `data_directory` will mirror."""
    for directory in (data_directory, image_root):
        if all(source.is_relative_to(directory) for source in sources):
            return directory
    return Path(os.path.commonpath([source.parent for source in sources])).parent


def import_download(
    download: DownloadedDataset, project: Path, transaction: FileTransaction
) -> tuple[TableSettings, list[str]]:
    """Write the schema, a table and its images. Return the `data` section and a report."""
    entries, omission_notes = _select_usable_entries(download)
    data_directory = project / paths.DATA
    relative_paths = {path: path.relative_to(download.images.root) for path, _ in entries}
    for path, relative_path in relative_paths.items():
        transaction.copy_file(path, data_directory / relative_path)
    columns = ColumnRoles(
        image="image",
        label="label",
        split="split" if any(entry.split for _, entry in entries) else None,
        patient="patient" if any(entry.patient for _, entry in entries) else None,
    )
    rows = [_format_row(entry, relative_paths[path]) for path, entry in entries]
    _write_table(rows, data_directory / _LABELS_FILENAME, transaction)
    transaction.write_text(project / paths.SCHEMA, download.schema_text)

    notes = [*download.notes, *omission_notes]
    transaction.write_text(data_directory / "origin.txt", "".join(f"{note}\n" for note in notes))
    summary = (
        f"Copied {len(relative_paths):,} images into {data_directory.name}/, and listed them in "
        f"{_LABELS_FILENAME} there."
    )
    return TableSettings(file=_LABELS_FILENAME, columns=columns), [*notes, summary]


def _select_usable_entries(
    download: DownloadedDataset,
) -> tuple[list[tuple[Path, DownloadEntry]], list[str]]:
    """Return each usable entry with its image, and notes on what a partial download lacks."""
    entries = download.entries
    resolved = [(_find_image(entry, download.images), entry) for entry in entries]
    present = [(path, entry) for path, entry in resolved if path]
    missing_names = [entry.image for path, entry in resolved if not path]
    if not present:
        raise LangCBMError(
            f"{download.images.root} holds none of the annotated images "
            f"({format_list(missing_names, 2)}). "
            "Give --data a directory that holds both the annotations and the images."
        )
    training_labels = {entry.label for _, entry in present if entry.split in (None, "train")}
    if not training_labels:
        raise LangCBMError(f"{download.images.root} holds no image of the training split.")
    notes = []
    if missing_names:
        notes.append(
            f"The download is partial: {len(missing_names):,} of {len(entries):,} annotated images "
            f"are missing, and are left out ({format_list(missing_names, 2)})."
        )
    labels = dict.fromkeys(entry.label for entry in entries)
    if omitted_labels := [label for label in labels if label not in training_labels]:
        notes.append(
            f"{len(omitted_labels)} of {len(labels)} classes have no training image, and are left "
            f"out ({format_list(omitted_labels, 3)})."
        )
    return [(path, entry) for path, entry in present if entry.label in training_labels], notes


def _find_image(entry: DownloadEntry, images: ImageDirectory) -> Path | None:
    matches = images.find_matches(entry.image)
    # Some mirrors hold every image twice.
    if not all(filecmp.cmp(matches[0], duplicate, shallow=False) for duplicate in matches[1:]):
        raise LangCBMError(
            f"{entry.image} could mean {format_list(matches)}, which differ. Keep one."
        )
    return matches[0] if matches else None


def _format_row(entry: DownloadEntry, image: Path) -> dict[str, str]:
    role_cells = zip(
        ROLE_COLUMNS, (image.as_posix(), entry.label, entry.split, entry.patient), strict=True
    )
    concept_cells = {
        group: "; ".join(to_value_tuple(value)) or "none"
        for group, value in entry.annotation.items()
    }
    return {**{role: cell for role, cell in role_cells if cell}, **concept_cells, **entry.metadata}


def _write_table(
    rows: Sequence[Mapping[str, str]], path: Path, transaction: FileTransaction
) -> None:
    transaction.reserve_path(path)
    headers = list(dict.fromkeys(name for row in rows for name in row))
    with path.open("w", encoding="utf-8", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow(map(escape_formula, headers))
        writer.writerows([escape_formula(row.get(name, "")) for name in headers] for row in rows)
