"""Finds the images to score: a directory tree, one file, or the files that a manifest lists.

Only files that are known not to be images are ignored, because a skipped scan is worse than a
`failed` row. A manifest is a table of image paths whose other columns are carried through as ids.
"""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from langcbm.errors import LangCBMError, format_list
from langcbm.images.source import (
    IMAGE_EXTENSIONS,
    is_image,
    is_non_image_dicom,
    read_file_signature,
)
from langcbm.tables.normalization import normalize_column_name
from langcbm.tables.sheet import Grid, Sheet, count_nonempty_cells, read_sheet

_SYSTEM_DIRECTORIES = {
    "__macosx",
    "@eadir",
    "$recycle.bin",
    "lost+found",
    "system volume information",
}
_DOCUMENT_NAMES = {"dicomdir", "readme", "license", "licence", "lockfile", "version"}
_DOCUMENT_SUFFIXES = (
    *(".csv", ".tsv", ".tab", ".xlsx", ".xlsm", ".xls", ".ods", ".parquet", ".db", ".sqlite"),
    *(".txt", ".lst", ".md", ".log", ".pdf", ".doc", ".docx", ".rtf", ".htm", ".html", ".css"),
    *(".json", ".jsonl", ".ndjson", ".xml", ".xmp", ".yaml", ".yml", ".ini", ".inf", ".cfg"),
    *(".exe", ".dll", ".js", ".bat", ".sh", ".py", ".lnk", ".ico", ".lock", ".md5", ".sha256"),
)
_RASTER_SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp")
_IMAGE_HEADER_PATTERN = re.compile(
    r"(image|img|picture|photo|dicom)(file)?(path|name)?|file(path|name)?|path"
)
_PROBED_ROW_COUNT = 200


class NoInputsError(LangCBMError):
    """The source does not exist, or is a directory without images."""


@dataclass(frozen=True)
class ScoringInputs:
    root: Path
    names: list[str]
    """`root / name` is the file. Sorted, or in manifest order with duplicates and blanks."""
    skipped_count: int
    id_columns: list[str] = field(default_factory=list)
    """A manifest's other columns."""
    ids: list[tuple[str, ...]] = field(default_factory=list)
    """For each name, its cells in `id_columns`, as typed. Empty without a manifest."""

    @property
    def is_manifest(self) -> bool:
        return bool(self.ids)


def find_inputs(source: Path, image_column: str | None = None) -> ScoringInputs:
    """List the inputs of `source`. An unrecognized file is an input, and gets a `failed` row.

    Raises:
        NoInputsError: if there are no inputs.
        LangCBMError: if a directory or the manifest cannot be read.
    """
    if not source.is_file() and not source.is_dir():
        raise NoInputsError(f"There is no file or directory {source}.")
    if source.is_file() and _is_document(str(source)):
        return _read_manifest(source, image_column)
    if image_column is not None:
        raise LangCBMError(f"--image-column is for a manifest table, and {source} is not one.")
    if source.is_file():
        return ScoringInputs(source.parent, [source.name], 0)
    return _list_directory(source)


def normalize_path(path: str) -> str:
    """Return the NFC form, which is equal for canonically equivalent paths."""
    return unicodedata.normalize("NFC", path)


def _list_directory(directory: Path) -> ScoringInputs:
    names, skipped_count = [], 0
    try:
        for name in _walk_directory(str(directory), "", frozenset()):
            if name is None:
                skipped_count += 1
            else:
                names.append(name)
    except OSError as error:  # skipping the directory would omit its images silently
        raise LangCBMError(f"Cannot list {error.filename}: {error.strerror}.") from error
    if not names:
        skipped_note = f" Skipped {skipped_count:,} other files." if skipped_count else ""
        raise NoInputsError(f"There are no images in {directory}.{skipped_note}")
    names.sort()
    return ScoringInputs(directory, names, skipped_count)


def _walk_directory(directory: str, prefix: str, parents: frozenset[str]) -> Iterator[str | None]:
    """Yield each input's name, and None for each ignored file. Follows symlinks, but not cycles."""
    if (real_path := os.path.realpath(directory)) in parents:
        return
    with os.scandir(directory) as entries:
        for entry in entries:
            if _is_hidden(entry.name):
                yield None
            elif _is_directory(entry):
                yield from _walk_directory(
                    entry.path, f"{prefix}{entry.name}/", parents | {real_path}
                )
            else:
                yield None if _is_ignored_file(entry.path) else prefix + entry.name


def _is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a broken symlink gets a `failed` row with the reason
        return False


def _is_hidden(name: str) -> bool:
    """Hidden and system entries hold thumbnails, deleted files and copies in progress."""
    return name.startswith(".") or name.lower() in _SYSTEM_DIRECTORIES


def _is_ignored_file(path: str) -> bool:
    if path.lower().endswith(_RASTER_SUFFIXES):
        return False  # an input regardless of its content, so it is not opened
    return (
        _is_document(path)
        if _has_document_name(path)
        else is_non_image_dicom(read_file_signature(path) or b"")
    )


def _is_document(path: str) -> bool:
    """Whether `path` is named like a table, text or program, and its content is not an image."""
    return _has_document_name(path) and not is_image(read_file_signature(path) or b"")


def _has_document_name(path: str) -> bool:
    name = path.rpartition(os.sep)[2].lower()
    return name in _DOCUMENT_NAMES or name.endswith(_DOCUMENT_SUFFIXES)


def _read_manifest(table: Path, image_column: str | None) -> ScoringInputs:
    """Read paths exactly: a search for a missing file could find another patient's image.

    Raises:
        LangCBMError: if `table` cannot be read, or its image column is ambiguous.
    """
    resolver = _PathResolver(table.parent)
    sheet = read_sheet(
        table, find_header=lambda grid: _find_header_row(grid, resolver, image_column)
    )
    path_column = (
        sheet.find_column(image_column, "the image")
        if image_column
        else _find_image_column(sheet, resolver)
    )
    id_cells = {header: cells for header, cells in sheet.columns.items() if header != path_column}
    names = [resolver.resolve_name(cell) for cell in sheet.columns[path_column]]
    ids = list(zip(*id_cells.values(), strict=True))
    return ScoringInputs(table.parent, names, 0, list(id_cells), ids or [()] * len(names))


class _PathResolver:
    """Finds paths whose Unicode normalization differs from the disk's, such as macOS's NFD."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._entries_by_directory: dict[Path, dict[str, list[str]]] = {}

    def resolve_name(self, cell: str) -> str:
        """Return the path as it is on disk, or as typed if no file or several files match it."""
        name = cell.replace("\\", "/")
        if name.isascii() or os.path.lexists(self.root / name):
            return name
        prefix = ""
        for component in name.split("/"):
            prefix += self._resolve_component(self.root / prefix, component) + "/"
        resolved_name = prefix.removesuffix("/")
        return resolved_name if os.path.lexists(self.root / resolved_name) else name

    def _resolve_component(self, directory: Path, component: str) -> str:
        if component.isascii() or os.path.lexists(directory / component):
            return component
        if directory not in self._entries_by_directory:
            entries = self._entries_by_directory[directory] = defaultdict(list)
            with suppress(OSError, ValueError):  # the row's `reason` reports the missing file
                for entry in directory.iterdir():
                    entries[normalize_path(entry.name)].append(entry.name)
        matches = self._entries_by_directory[directory].get(normalize_path(component), [])
        return matches[0] if len(matches) == 1 else component


def _find_header_row(grid: Grid, resolver: _PathResolver, image_column: str | None) -> int | None:
    """Return the best header among the rows above the first image, or None for a bare list."""

    def rank_row(index: int) -> tuple[bool, int]:
        has_image_header = any(_is_image_header(cell, image_column) for cell in grid[index])
        return has_image_header, count_nonempty_cells(grid[index])

    candidate_rows = []
    for index, row in enumerate(grid[:_PROBED_ROW_COUNT]):
        if any(_is_image_path(cell, resolver) for cell in row):
            break
        if any(row):
            candidate_rows.append(index)
    return max(candidate_rows, key=rank_row, default=None)


def _find_image_column(sheet: Sheet, resolver: _PathResolver) -> str:
    """Return the only column with an image header, with image paths, or else with both."""
    named_columns = {header for header in sheet.columns if _is_image_header(header)}
    path_columns = {
        header
        for header, cells in sheet.columns.items()
        if any(
            _is_image_path(cell, resolver) for cell in cells[:: len(cells) // _PROBED_ROW_COUNT + 1]
        )
    }
    candidates = named_columns & path_columns or named_columns | path_columns
    if len(candidates) == 1:
        return candidates.pop()
    choices = [header for header in sheet.columns if header in candidates or not candidates]
    raise LangCBMError(
        f"Which column of {sheet.filename} holds the images' paths, absolute or relative to "
        f"{resolver.root}? Give --image-column with one of: {format_list(choices, 60)}."
    )


def _is_image_header(cell: str, image_column: str | None = None) -> bool:
    if image_column:
        return normalize_column_name(cell) == normalize_column_name(image_column)
    return bool(_IMAGE_HEADER_PATTERN.fullmatch(normalize_column_name(cell).replace("_", "")))


def _is_image_path(cell: str, resolver: _PathResolver) -> bool:
    has_image_suffix = os.path.splitext(cell)[1].lower() in IMAGE_EXTENSIONS  # noqa: PTH122
    return has_image_suffix or is_image(
        read_file_signature(resolver.root / resolver.resolve_name(cell)) or b""
    )
