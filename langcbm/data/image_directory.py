"""Resolve the image references in a table's cells to files."""

import os
import re
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from langcbm.errors import LangCBMError, format_list
from langcbm.images.source import IMAGE_EXTENSIONS, is_image, read_file_signature
from langcbm.tables.normalization import normalize_value
from langcbm.tables.sheet import Sheet

_PathParts = tuple[str, ...]
_PROJECT_MARKER_FILES = frozenset({"data.dvc", "concepts.yaml"})
_EXTERNAL_PATH_PATTERN = re.compile(r"[\\/]|[A-Za-z]:[\\/]|\.\.[\\/]")


class ImageDirectory:
    """The images under `root`, looked up by path, path suffix or file name.

    With `allow_outside_root`, an absolute path or one that starts with `..` may leave `root`.
    """

    def __init__(self, root: Path, *, allow_outside_root: bool = False) -> None:
        self.root = root
        self._allow_outside_root = allow_outside_root

    def find_matches(self, cell: str) -> list[Path]:
        """Return every file that `cell` could refer to."""
        is_external = bool(_EXTERNAL_PATH_PATTERN.match(cell))
        exact_path = Path(os.path.normpath(self.root / cell.replace("\\", "/")))
        may_use_exact_path = self._allow_outside_root or not is_external
        # Unlike Path.is_file, this accepts free text that is too long for a file name.
        if may_use_exact_path and os.path.isfile(exact_path):  # noqa: PTH113
            return [exact_path]
        if not (cell_parts := _split_path(cell)):
            return []
        candidates = self._files_by_name.get(cell_parts[-1], {})
        # An equal name is not enough: benign/1.jpg must never match malignant/1.jpg.
        if matches := [file for file, parts in candidates.items() if _ends_with(parts, cell_parts)]:
            return [file for file in matches if candidates[file] == cell_parts] or matches
        matches = [
            file
            for file, parts in candidates.items()
            if is_external and _ends_with(cell_parts, parts)
        ]
        return sorted(matches, key=lambda file: len(candidates[file]))[-1:]

    def resolve_column(self, sheet: Sheet, header: str) -> list[Path | None]:
        """Return the file for each row, or None if there is no match.

        Raises:
            LangCBMError: A cell is ambiguous, or cells with different directories match one file.
        """
        files: list[Path | None] = []
        first_indices: dict[Path, int] = {}
        cells = sheet.columns[header]
        for index, cell in enumerate(cells):
            matches = self.find_matches(cell)
            if len(matches) > 1:
                raise LangCBMError(
                    f"{sheet.format_row_id(index)}, column `{header}`: {cell!r} could mean "
                    f"{format_list(matches)}. Write the directory and the extension in the cell."
                )
            if matches and _directories_differ(
                cell, cells[first := first_indices.setdefault(matches[0], index)]
            ):
                raise LangCBMError(
                    f"{sheet.format_row_ids([first, index])}, column `{header}`: "
                    f"{cells[first]!r} and {cell!r} both lead to {matches[0]}. "
                    f"Write paths relative to {self.root}."
                )
            files.append(matches[0] if matches else None)
        return files

    @cached_property
    def _files_by_name(self) -> dict[str, dict[Path, _PathParts]]:
        index: dict[str, dict[Path, _PathParts]] = defaultdict(dict)
        for directory, subdirectories, names in os.walk(self.root):
            # A project created from the same table contains a second copy of each image.
            if Path(directory) != self.root and _PROJECT_MARKER_FILES.issubset(names):
                subdirectories.clear()
                continue
            subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
            for file in (Path(directory, name) for name in sorted(names)):
                has_image_extension = file.suffix.lower() in IMAGE_EXTENSIONS
                if has_image_extension or is_image(read_file_signature(file) or b""):
                    *parents, name = _split_path(file.relative_to(self.root).as_posix())
                    # The last component of a DICOM UID is not a file extension.
                    for key in (
                        (name, normalize_value(file.stem)) if has_image_extension else (name,)
                    ):
                        index[key][file] = (*parents, key)
        return index


def _split_path(path: str) -> _PathParts:
    return tuple(normalize_value(part) for part in re.split(r"[\\/]", path) if part.strip("."))


def _ends_with(path: _PathParts, suffix: _PathParts) -> bool:
    return path[len(path) - len(suffix) :] == suffix


def _directories_differ(cell: str, other: str) -> bool:
    """Whether two cells name different directories."""
    a, b = _split_path(cell)[:-1], _split_path(other)[:-1]
    return not (_ends_with(a, b) or _ends_with(b, a))
