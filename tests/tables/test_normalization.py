import pytest

from langcbm.tables.normalization import describe_near_duplicates


@pytest.mark.parametrize(
    ("common", "rare"),
    [
        ("melanoma", "melanoma."),
        ("melanoma", "melanoma?"),
        ("melanoma", "mélanoma"),
        ("melanoma", "melanomas"),
        ("melanoma", "melanona"),
        ("melanoma", "melnaoma"),
        ("naevus", "nevus"),
        ("naevus", "\uff4e\uff41\uff45\uff56\uff55\uff53"),  # full-width letters
        ("basal cell", "basal-cell"),
        ("basal cell", "basal_cell"),
        ("grade 1", "grade1"),
        ("BCC", "B.C.C."),
    ],
)
def test_punctuation_accents_and_typos_are_near_duplicates(common, rare):
    assert describe_near_duplicates({rare: 2, "other": 9, common: 10}) == {
        rare: f"{rare!r} (2) may be a misspelling of {common!r} (10)"
    }


@pytest.mark.parametrize(
    "names",
    [
        ("grade 1", "grade 2"),
        ("stage II", "stage III"),
        ("type A", "type B"),
        ("CD4+", "CD4-"),
        ("1", "-1"),
        ("1.5", "15"),
        ("<3", "≥3"),
        ("+", "++"),
        ("?", "*"),
        ("typical", "atypical"),
        ("melanoma", "non-melanoma"),
        ("BCC", "SCC"),
    ],
)
def test_names_with_different_meanings_are_not_near_duplicates(names):
    assert describe_near_duplicates(dict(zip(names, (10, 1), strict=True))) == {}


def test_equally_common_names_are_flagged_for_punctuation_but_not_for_one_letter():
    counts = {"microcyte": 10, "macrocyte": 9, "microcyte.": 10}
    assert list(describe_near_duplicates(counts)) == ["microcyte."]
