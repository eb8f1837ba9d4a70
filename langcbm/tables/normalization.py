"""Normalization of column names and cell values, and detection of near-duplicate values."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

YES_VALUES = frozenset({"yes", "y", "1", "true", "present"})
NO_VALUES = frozenset({"no", "n", "0", "false", "absent"})
NONE_VALUES = frozenset({"none", "none of these", "nil", "no", "absent"})

_WORD = re.compile(r"[^\W_]+(?:\+|-(?!\w))*")  # a sign is kept: CD4+ is not CD4-
_WHOLE_NUMBER = re.compile(r"^(-?\d+)[.,]0{1,2}$")  # 1.000 may mean a thousand
# Words, numbers with their decimal point, and the symbols that tell grades apart.
_TOKEN = re.compile(r"[^\W\d_]+|\d+(?:[.,]\d+)*|[+<>=≤≥±]|-(?![^\W\d_])")
_ACCENT = re.compile("[\u0300-\u0337]")
_MIN_TYPO_LENGTH = 5
_SEPARATOR = re.compile(r"[;|,]")


def normalize_column_name(name: str) -> str:
    """`Cell size`, `cell-size` and `CELL_SIZE` all give `cell_size`."""
    return "_".join(_WORD.findall(normalize_value(name))) or name


def normalize_value(cell: str) -> str:
    """Drop case, spacing, and the `.0` that spreadsheets add to whole numbers."""
    text = " ".join(unicodedata.normalize("NFC", cell).casefold().split())
    return _WHOLE_NUMBER.sub(r"\1", text)


def find_canonical_values(cells: Iterable[str]) -> dict[str, str]:
    """Map each normalized value to its most common spelling among the non-empty cells."""
    counts = Counter(cell for cell in cells if cell)
    canonical_values: dict[str, str] = {}
    for cell in sorted(counts, key=lambda cell: (-counts[cell], len(cell), cell)):
        canonical_values.setdefault(normalize_value(cell), cell)
    return canonical_values


def split_cell(cell: str) -> list[str]:
    """Split a multi-label cell into its values."""
    return [part.strip() for part in _SEPARATOR.split(cell) if part.strip()]


def describe_near_duplicates(row_counts: Mapping[str, int]) -> dict[str, str]:
    """Return a finding for each name that looks like a misspelling of a more common one.

    Such names differ only in punctuation, spacing or accents, or by a typo in one word. A typo must
    be at most half as common, since `microcyte` and `macrocyte` are both real.
    """
    findings = {}
    by_letters: dict[str, str] = {}
    by_variant: dict[tuple[str, ...], str] = {}
    for name in sorted(row_counts, key=lambda name: (-row_counts[name], len(name), name)):
        tokens = _TOKEN.findall(
            _ACCENT.sub("", unicodedata.normalize("NFKD", normalize_value(name)))
        )
        tokens = tokens or [name]
        letters = "".join(f"({t})" if t[0].isdigit() else t for t in tokens)
        similar_names = [by_variant.setdefault(key, name) for key in _generate_typo_keys(tokens)]
        original = by_letters.setdefault(letters, name)
        if original == name:
            common_names = (
                n for n in similar_names if row_counts[n] >= 2 * max(row_counts[name], 1)
            )
            original = next(common_names, name)
        if original != name:
            findings[name] = (
                f"{name!r} ({row_counts[name]:,}) may be a misspelling of "
                f"{original!r} ({row_counts[original]:,})"
            )
    return findings


def _generate_typo_keys(tokens: list[str]) -> Iterator[tuple[str, ...]]:
    """`tokens` with at most one letter deleted. Two names that are one typo apart share a key.

    First letters, short words and numbers are kept: `atypical`, `type B` and `10000` are no typos.
    """
    yield tuple(tokens)
    for index, word in enumerate(tokens):
        if word.isalpha() and len(word) >= _MIN_TYPO_LENGTH:
            for position in range(1, len(word)):
                yield (
                    *tokens[:index],
                    word[:position] + word[position + 1 :],
                    *tokens[index + 1 :],
                )


def count_values(cells: Sequence[str]) -> Counter[str]:
    """Count the filled cells, under the most common spelling of each value."""
    canonical_values = find_canonical_values(cells)
    return Counter(canonical_values[normalize_value(cell)] for cell in cells if cell)
