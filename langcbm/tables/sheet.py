"""Reads a CSV, TSV or xlsx table into text columns, with a spreadsheet's row numbers."""

import csv
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median_low
from typing import Any, Self

import chardet

from langcbm.errors import LangCBMError, format_list
from langcbm.tables.formulas import UncomputedFormula, unescape_formula
from langcbm.tables.normalization import normalize_column_name

Grid = list[list[str]]

MAX_TABLE_BYTES = 1 << 30

# What spreadsheets save. Rarer code pages would win on short tables and garble them.
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "mac-roman"),
    *(f"cp{page}" for page in (874, 932, *range(1250, 1258))),
    *("gb18030", "big5hkscs", "euc-kr"),
)
_WINDOWS_1252_PRIOR = 1.25
"""The most common code page wins near ties, as between `nævus` and Windows-1250's `nćvus`."""
_SEPARATORS = ",\t;|"
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")


def read_grids(path: Path) -> dict[str, Grid]:
    """Return each visible sheet by name. A text file is one sheet with an empty name."""
    try:
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise LangCBMError(f"{path} is over the limit of {MAX_TABLE_BYTES:,} bytes. Split it.")
        if path.suffix.lower() in (".xlsx", ".xlsm"):
            from langcbm.tables.workbook import read_workbook  # openpyxl is slow to import

            return read_workbook(path)
        return {"": _read_text(path)}
    except OSError as error:
        raise LangCBMError(f"Cannot read {path}: {error.strerror or error}.") from error


def _decode_text(path: Path) -> str:
    content = path.read_bytes()
    candidates = chardet.detect_all(
        content,
        ignore_threshold=True,
        max_bytes=MAX_TABLE_BYTES,
        compat_names=False,
        include_encodings=_ENCODINGS,
    )
    encoding = max(
        candidates,
        key=lambda c: c["confidence"] * (_WINDOWS_1252_PRIOR if c["encoding"] == "cp1252" else 1),
    )["encoding"]
    with suppress(UnicodeDecodeError):
        if encoding and "\0" not in (text := content.decode(encoding)):
            return text
    raise LangCBMError(
        f"{path} is not a text table: it holds NUL characters, or bytes of no known encoding. "
        "Save it as CSV (UTF-8) or xlsx."
    )


def _read_text(path: Path) -> Grid:
    text = _decode_text(path)
    grid: Grid = []
    try:
        separator = max(_SEPARATORS, key=lambda separator: _score_separator(text, separator))
        for row in _parse_csv(text, separator, strict=True):
            grid.append([cell.strip() for cell in row])
    except csv.Error as error:
        raise LangCBMError(
            f"{path} row {len(grid) + 1}: {error}. Check the row's quotation marks."
        ) from error
    return grid


def _parse_csv(text: str, separator: str, *, strict: bool) -> Any:
    lines = (line[0] for line in _LINE.finditer(text))  # StringIO would copy it at 4 bytes a letter
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _score_separator(text: str, separator: str) -> tuple[int, int]:
    """Return the row count and the width of the most common row width under `separator`."""
    widths = Counter(map(len, _parse_csv(text[:100_000], separator, strict=False)))
    return max(((rows, width) for width, rows in widths.items() if width > 1), default=(0, 0))


@dataclass(frozen=True, slots=True)
class Sheet:
    """Cells as text by column, with "" for a blank."""

    filename: str
    name: str
    other_sheets: list[str]
    row_numbers: list[int]
    columns: dict[str, list[str]]

    def find_column(self, name: str, purpose: str) -> str:
        """Return the header that equals `name` after normalization."""
        for header in self.columns:
            if normalize_column_name(header) == normalize_column_name(name):
                return header
        raise LangCBMError(
            f"{self.filename} has no column `{name}` for {purpose}. "
            f"Its columns are: {format_list(self.columns, 60)}."
        )

    def unescape_formulas(self) -> Self:
        """Undo `escape_formula` in every header and cell."""
        columns = {
            unescape_formula(header): list(map(unescape_formula, cells))
            for header, cells in self.columns.items()
        }
        return replace(self, columns=columns)

    def format_row_id(self, index: int) -> str:
        return f"{self.filename} row {self.row_numbers[index]}"

    def format_row_ids(self, indices: list[int]) -> str:
        numbers = format_list(self.row_numbers[index] for index in indices)
        return f"{self.filename} {'row' if len(indices) == 1 else 'rows'} {numbers}"


def read_sheet(
    path: Path, name: str | None = None, find_header: Callable[[Grid], int | None] | None = None
) -> Sheet:
    """Read a table. Of a workbook, read the sheet `name`, or else the one with most cells.

    `find_header` is for a caller that knows the content. It gives the header's index, or None if
    the table has no header.
    """
    grids = read_grids(path)
    if name is None or "" in grids:
        name = max(grids, key=lambda name: sum(map(count_nonempty_cells, grids[name])))
    elif name not in grids:
        raise LangCBMError(f"{path} has no sheet `{name}`. Its sheets are: {format_list(grids)}.")
    grid = grids[name]
    if not any(map(any, grid)):
        raise LangCBMError(f"{path} holds no table: it is empty.")
    header_index = find_header(grid) if find_header else _find_header_index(grid, path)
    header = [""] * len(next(filter(any, grid))) if header_index is None else grid[header_index]
    header_row_number = 0 if header_index is None else header_index + 1
    numbers = [
        number
        for number, row in enumerate(grid[header_row_number:], header_row_number + 1)
        if any(row) and row != header  # joined files repeat their header
    ]
    if not numbers:
        raise LangCBMError(f"{path} has no rows below its header.")
    _require_formula_results(
        grid, numbers if header_index is None else [header_row_number, *numbers], path
    )
    if overlong_rows := [number for number in numbers if any(grid[number - 1][len(header) :])]:
        raise LangCBMError(
            f"{path} has more cells than its header in row {format_list(overlong_rows)}. "
            "Put quotation marks around a cell that holds the separator."
        )
    keys = Counter(normalize_column_name(name) for name in header if name)
    if duplicate_names := [
        name for name in header if name and keys[normalize_column_name(name)] > 1
    ]:
        raise LangCBMError(
            f"{path} row {header_row_number}: headers must differ, "
            f"but has {format_list(duplicate_names)}."
        )
    columns = _build_columns(header, [grid[number - 1] for number in numbers])
    return Sheet(path.name, name, [other for other in grids if other != name], numbers, columns)


def count_nonempty_cells(row: list[str]) -> int:
    return sum(map(bool, row))


def _require_formula_results(grid: Grid, row_numbers: list[int], path: Path) -> None:
    addresses = [
        f"{_get_column_letter(index)}{number}"
        for number in row_numbers
        if "=" in grid[number - 1]
        for index, cell in enumerate(grid[number - 1])
        if isinstance(cell, UncomputedFormula)
    ]
    if addresses:
        raise LangCBMError(
            f"{path} has formulas with no saved result, in {format_list(addresses)}. Open it in a "
            "spreadsheet, recalculate all formulas and save it, or write the values instead."
        )


def _build_columns(header: list[str], rows: Grid) -> dict[str, list[str]]:
    columns = {}
    for position, title in enumerate(header):
        cells = [row[position] if position < len(row) else "" for row in rows]
        if title or any(cells):
            columns[title or f"unnamed {_get_column_letter(position)}"] = cells
    return columns


def _get_column_letter(index: int) -> str:
    from openpyxl.utils import get_column_letter

    return str(get_column_letter(index + 1))


def _find_header_index(grid: Grid, path: Path) -> int:
    """Return the first row with about as many cells as a data row, which skips titles."""
    counts = [count_nonempty_cells(row) for row in grid]
    if max(counts, default=0) < 2:
        raise LangCBMError(f"{path} holds no table with columns separated by `,`, `;` or tabs.")
    max_count, median_count = max(counts), median_low(count for count in counts if count)
    # A header may lack one name, as it does above a column of row numbers.
    min_count = max(min(max_count, 3), max_count // 2 + 1, median_count - 1)
    return next(index for index, count in enumerate(counts) if count >= min_count)
