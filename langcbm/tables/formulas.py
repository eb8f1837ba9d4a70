"""Spreadsheet formulas: escaping text that looks like one, and marking one with no result."""

from typing import Self, TypeVar

_Cell = TypeVar("_Cell")


class UncomputedFormula(str):
    """A workbook cell whose formula has no saved result. It counts as filled."""

    def __new__(cls) -> Self:
        return super().__new__(cls, "=")


def escape_formula(cell: _Cell) -> _Cell | str:
    """Prefix an apostrophe to text that starts like a formula. Other values are returned as is.

    Text that is already escaped gets another apostrophe, so `unescape_formula` is the inverse.
    """
    return f"'{cell}" if isinstance(cell, str) and _is_formula(cell) else cell


def unescape_formula(cell: str) -> str:
    """Remove the apostrophe that `escape_formula` added, if any."""
    return cell[1:] if cell.startswith("'") and _is_formula(cell) else cell


def _is_formula(cell: str) -> bool:
    """Ignores leading apostrophes. Grades and numbers, such as `++` or `-1`, are not formulas."""
    text = cell.lstrip("'").lstrip()
    return text.startswith(("=", "+", "-", "@")) and bool(cell.strip("+-0123456789. "))
