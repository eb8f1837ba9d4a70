"""From an xlsx file to rows of text, in time and memory that follow its filled cells."""

import re
import zlib
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element
from zipfile import BadZipFile, ZipInfo

from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.reader.excel import ExcelReader
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser
from openpyxl.xml.constants import MAX_ROW

from langcbm.errors import LangCBMError, format_list
from langcbm.tables.formulas import UncomputedFormula

MAX_UNCOMPRESSED_BYTES = 256 << 20
MAX_COMPRESSION_RATIO = 100
MAX_WORKBOOK_CELLS = 10_000_000
MAX_WORKBOOK_CHARACTERS = 100_000_000

_RATIO_EXEMPT_BYTES = 1 << 20
_RECALCULATE_ON_LOAD = re.compile(rb"""fullCalcOnLoad=["'](1|true)""")
# What zipfile, the XML parser and openpyxl's descriptors raise for a malformed file.
_MALFORMED_FILE_ERRORS = (
    BadZipFile,
    zlib.error,
    EOFError,
    RuntimeError,
    SyntaxError,
    LookupError,
    ValueError,
    TypeError,
    OverflowError,
)

_SparseRows = dict[int, dict[int, str]]
"""The text of each filled cell, by row number and then column number. Both start at 1."""


def read_workbook(path: Path) -> dict[str, list[list[str]]]:
    """Return the rows of each visible sheet that has a filled cell, by sheet name.

    A formula with no saved result is an `UncomputedFormula`.

    Raises:
        LangCBMError: if the file is not a workbook, is empty, or exceeds a limit of this module.
    """
    try:
        reader = ExcelReader(path, read_only=True, data_only=True, keep_links=False)
        with closing(reader.archive):
            _check_archive_size(reader.archive.infolist(), path)
            reader.read()
            sheet_reader = _SheetReader(reader, path)
            grids = {
                sheet.title: grid
                for sheet in reader.wb.worksheets
                if sheet.sheet_state == "visible" and (grid := sheet_reader.read_grid(sheet))
            }
    except _MALFORMED_FILE_ERRORS as error:
        raise LangCBMError(
            f"{path} is not an xlsx workbook, is damaged, or has a password."
        ) from error
    if not grids:
        raise LangCBMError(
            f"{path} has no cells in its sheets: {format_list(reader.wb.sheetnames)}."
        )
    return grids


def _check_archive_size(members: Sequence[ZipInfo], path: Path) -> None:
    """Uses the sizes in the zip directory. Embedded images are never decompressed."""
    parsed_members = [member for member in members if not member.filename.startswith("xl/media/")]
    size = sum(member.file_size for member in parsed_members)
    compressed_size = sum(member.compress_size for member in parsed_members)
    limit = max(_RATIO_EXEMPT_BYTES, MAX_COMPRESSION_RATIO * compressed_size)
    if size > min(limit, MAX_UNCOMPRESSED_BYTES):
        raise LangCBMError(
            f"{path} decompresses from {compressed_size:,} to {size:,} bytes. The limits are "
            f"{MAX_UNCOMPRESSED_BYTES:,} bytes and a ratio of {MAX_COMPRESSION_RATIO}. "
            "Save the table as CSV."
        )


class _FormulaParser(WorkSheetParser):
    """Yields only the cells in the file, each with its saved value and whether it is a formula.

    openpyxl's public iterators pad the sheet to a rectangle, and give the formula or its value.
    """

    def parse_cell(self, element: Element) -> dict[str, Any]:
        cell: dict[str, Any] = super().parse_cell(element)
        cell["is_formula"] = element.find(FORMULA_TAG) is not None
        return cell


class _SheetReader:
    """Reads the sheets of one workbook, which share the limits on cells and characters."""

    def __init__(self, reader: ExcelReader, path: Path) -> None:
        self._reader, self._path = reader, path
        self._cell_count = self._character_count = 0
        # Read from the XML, because openpyxl reports True when the attribute is absent.
        workbook_xml = reader.archive.read(reader.parser.workbook_part_name)
        self._recalculates_on_load = bool(_RECALCULATE_ON_LOAD.search(workbook_xml))

    def read_grid(self, sheet: Any) -> list[list[str]]:
        """Rows up to the last filled one. A row with no filled cell is an empty list."""
        workbook = self._reader.wb
        with sheet._get_source() as source:
            parser = _FormulaParser(
                source,
                self._reader.shared_strings,
                data_only=True,
                epoch=workbook.epoch,
                date_formats=workbook._date_formats,
                timedelta_formats=workbook._timedelta_formats,
            )
            rows = self._read_cells(parser, sheet)
        if not rows:
            return []
        if not 1 <= min(rows) <= max(rows) <= MAX_ROW:
            raise LangCBMError(
                f"{self._path}, sheet `{sheet.title}`: row numbers must be 1 to {MAX_ROW:,}."
            )
        width = max(map(max, rows.values()))
        self._check_limits(sheet, cell_count=len(rows) * width + max(rows) - len(rows))
        if parser.merged_cells:
            self._fill_merged_cells(rows, parser.merged_cells.mergeCell, sheet)
        grid: list[list[str]] = [[]] * max(rows)
        while rows:
            number, cells = rows.popitem()
            row = grid[number - 1] = [""] * width
            for column, text in cells.items():
                row[column - 1] = text
        return grid

    def _read_cells(self, parser: _FormulaParser, sheet: Any) -> _SparseRows:
        rows: _SparseRows = {}
        zero_results: list[tuple[int, int]] = []
        computed_columns = set()
        for _, cells in parser.parse():
            parser.row_dimensions.clear()  # otherwise it keeps a dict for each formatted row
            for cell in cells:
                number, column, value = cell["row"], cell["column"], cell["value"]
                is_formula = cell.pop("is_formula")
                text = _format_cell(cell, sheet)
                if is_formula and value is None and cell["data_type"] != "str":
                    text = UncomputedFormula()  # type `str` with no value is the result ""
                elif is_formula and cell["data_type"] == "n" and value == 0:
                    zero_results.append((number, column))
                elif is_formula:
                    computed_columns.add(column)
                if text:
                    self._check_limits(sheet, character_count=len(text))
                    rows.setdefault(number, {})[column] = text
        # XlsxWriter saves 0 for every formula, and asks the spreadsheet to recalculate on load.
        for number, column in zero_results if self._recalculates_on_load else ():
            if column not in computed_columns:
                rows[number][column] = UncomputedFormula()
        return rows

    def _fill_merged_cells(self, rows: _SparseRows, ranges: Sequence[Any], sheet: Any) -> None:
        """A cell merged downwards holds its value in the top row only."""
        numbers = sorted(rows)
        for merged in ranges:
            if text := rows.get(merged.min_row, {}).get(merged.min_col):
                start, end = (bisect_right(numbers, n) for n in (merged.min_row, merged.max_row))
                self._check_limits(sheet, character_count=len(text) * (end - start))
                for number in numbers[start:end]:
                    rows[number][merged.min_col] = text

    def _check_limits(self, sheet: Any, *, cell_count: int = 0, character_count: int = 0) -> None:
        """Add to the workbook's totals. A shared string counts once for each cell that uses it."""
        self._cell_count += cell_count
        self._character_count += character_count
        if self._cell_count > MAX_WORKBOOK_CELLS or self._character_count > MAX_WORKBOOK_CHARACTERS:
            raise LangCBMError(
                f"{self._path}, sheet `{sheet.title}`: the workbook is over the limit of "
                f"{MAX_WORKBOOK_CELLS:,} cells (filled rows times columns) or "
                f"{MAX_WORKBOOK_CHARACTERS:,} characters. Delete what lies outside the table, or "
                "save the table as CSV."
            )


def _format_cell(cell: dict[str, Any], sheet: Any) -> str:
    """The text that a spreadsheet displays."""
    value = cell["value"]
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and value == int(value):
        number_format = ReadOnlyCell(sheet, **cell).number_format
        is_padded = set(number_format) == {"0"}  # the format 000 shows 7 as 007
        return str(int(value)).zfill(len(number_format) if is_padded else 0)
    return "" if value is None else str(value).strip()
