"""The result type of the dataset readers, and their shared file lookup and text parsing."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from langcbm.concepts.schema import Annotation
from langcbm.data.examples import Split
from langcbm.data.image_directory import ImageDirectory
from langcbm.errors import LangCBMError

ROLE_COLUMNS = ("image", "label", "split", "patient")
"""The fields of an entry that have a column of the same name in the project's table."""
_Parsed = TypeVar("_Parsed")
_MAX_SEARCH_DEPTH = 4  # unpacking often nests an archive in directories of the same name


@dataclass(frozen=True, slots=True)
class DownloadEntry:
    """One annotated image. Its file may be missing from a partial download."""

    image: str
    """The image reference as written in the annotations."""
    label: str
    annotation: Annotation
    split: Split | None = None
    patient: str | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class DownloadedDataset:
    entries: list[DownloadEntry]
    images: ImageDirectory
    schema_text: str
    """The text of the project's concepts.yaml."""
    notes: list[str]
    """Messages for the user about the files read, decisions made and data missing."""


def find_path(directory: Path, pattern: str) -> Path | None:
    """Return the shallowest match of `pattern` under `directory`, or None."""
    for depth in range(_MAX_SEARCH_DEPTH):
        if matches := sorted(directory.glob("*/" * depth + pattern)):
            return matches[0]
    return None


def require_path(directory: Path, pattern: str, advice: str) -> Path:
    if path := find_path(directory, pattern):
        return path
    raise LangCBMError(f"There is no {pattern} in or below {directory}. {advice}")


def parse_lines(
    file: Path, parse: Callable[[list[str]], _Parsed], expected_format: str
) -> Iterator[_Parsed]:
    """Apply `parse` to each non-blank line's fields. Errors show `expected_format`."""
    with file.open(encoding="utf-8-sig", errors="replace") as lines:
        for line_number, line in enumerate(lines, 1):
            if not (fields := line.split()):
                continue
            try:
                yield parse(fields)
            except (ValueError, LookupError) as error:
                raise LangCBMError(
                    f"{file} line {line_number} should hold {expected_format}, "
                    f"but is {line.strip()[:80]!r}."
                ) from error


def read_id_mapping(
    file: Path, parse: Callable[[str], _Parsed], expected_format: str
) -> dict[int, _Parsed]:
    """Read a file whose lines are an integer id and one value."""

    def parse_pair(fields: list[str]) -> tuple[int, _Parsed]:
        item_id, value = fields
        return int(item_id), parse(value)

    return dict(parse_lines(file, parse_pair, f"an id and {expected_format}"))


def read_binary_matrix(
    file: Path, column_count: int, parse: Callable[[str], bool]
) -> dict[int, set[int]]:
    """Map each row to the columns for which `parse` is true. Both are 1-based, like the ids."""

    def parse_row(fields: list[str]) -> set[int]:
        cells = zip(range(1, column_count + 1), fields, strict=True)
        return {column for column, cell in cells if parse(cell)}

    return dict(enumerate(parse_lines(file, parse_row, f"{column_count} numbers"), 1))


def parse_flag(text: str) -> bool:
    return {"0": False, "1": True}[text]
