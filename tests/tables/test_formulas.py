import pytest

from langcbm.tables.formulas import escape_formula, unescape_formula


@pytest.mark.parametrize("cell", ["=1+1", "@SUM(A1)", "+cmd", "-cmd", " =1", "\t=1", "'=1", "'-1"])
def test_text_that_starts_like_a_formula_is_escaped_reversibly(cell):
    assert escape_formula(cell) == f"'{cell}"
    assert unescape_formula(escape_formula(cell)) == cell


@pytest.mark.parametrize("cell", ["", "a=b", "'tis", "++", "-1", "-0.5", "+"])
def test_other_text_is_unchanged(cell):
    assert escape_formula(cell) == unescape_formula(cell) == cell


@pytest.mark.parametrize("cell", [None, -0.5])
def test_values_that_are_not_text_are_unchanged(cell):
    assert escape_formula(cell) is cell
