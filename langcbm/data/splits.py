"""Assign each row a split that adding other rows cannot change.

Stratification depends on all rows, so it runs once, and its result is stored in splits.json. A
later row gets the split of its patient or image, or else one from a seeded hash of them.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

from pydantic import Field

from langcbm.data.examples import PreparedDataset, Split
from langcbm.data.rows import SourceRow
from langcbm.hashing import hash_text
from langcbm.serialization import StrictModel
from langcbm.tables.normalization import normalize_value

SPLITS_FILENAME = "splits.json"
HELD_OUT_FRACTIONS: dict[Split, float] = {"validation": 0.15, "test": 0.15}


class StoredSplits(StrictModel):
    """The content of data/splits.json."""

    format_version: Literal[1] = 1
    carved: tuple[Split, ...] = ()
    """The derived splits: those that the user did not give, taken from the training rows."""
    places: dict[str, Split] = Field(default_factory=dict)
    """The split of each key from `get_grouping_keys`."""

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        path = directory / SPLITS_FILENAME
        return cls.read_json(path) if path.exists() else cls()


def get_grouping_keys(row: SourceRow) -> list[str]:
    """Return the keys that link `row` to other rows. The first determines its split."""
    return [
        *([f"patient {normalize_value(row.patient)}"] if row.patient else []),
        *([f"picture {row.pixel_hash}"] if row.pixel_hash else []),
        f"image {row.image}",
    ]


def find_missing_splits(rows: Sequence[SourceRow]) -> tuple[Split, ...]:
    """Return the held-out splits to derive from train, because `rows` requests none of them."""
    requested_splits = {row.requested_split for row in rows}
    if "train" not in requested_splits:
        return ()
    return tuple(split for split in HELD_OUT_FRACTIONS if split not in requested_splits)


def hash_to_fraction(seed: int, key: str) -> float:
    return int(hash_text(str(seed), key)[:12], 16) / 16**12


def assign_splits(
    rows: Sequence[SourceRow], stored_splits: StoredSplits, seed: int
) -> PreparedDataset:
    derived_splits = [
        split
        for split in HELD_OUT_FRACTIONS
        if split in (*stored_splits.carved, *find_missing_splits(rows))
    ]

    def is_assignable(row: SourceRow) -> bool:
        return row.requested_split is None or (
            row.requested_split == "train" and bool(derived_splits)
        )

    def compute_split(row: SourceRow) -> Split:
        if row.requested_split and not is_assignable(row):
            return row.requested_split
        split = _get_stored_split(row, stored_splits) or _hash_to_split(row, seed)
        return split if row.requested_split is None or split in derived_splits else "train"

    requested_by_key = {
        get_grouping_keys(row)[0]: compute_split(row) for row in rows if row.requested_split
    }
    examples = [
        row.to_example(
            compute_split(row)
            if row.requested_split or _get_stored_split(row, stored_splits)
            else requested_by_key.get(get_grouping_keys(row)[0], compute_split(row))
        )
        for row in rows
    ]
    notes = [
        f"No {split} rows were given, so some of train are held out." for split in derived_splits
    ]
    if unstored_count := sum(
        is_assignable(row) and not _get_stored_split(row, stored_splits) for row in rows
    ):
        notes.append(
            f"Rows that {SPLITS_FILENAME} does not cover: {unstored_count:,}. Each follows its "
            "patient or image, or else a seeded hash of it."
        )
    return PreparedDataset(examples, notes)


def _get_stored_split(row: SourceRow, stored_splits: StoredSplits) -> Split | None:
    # Look up only the patient: one stored image must not put a new patient in two splits.
    keys = get_grouping_keys(row)[:1] if row.patient else get_grouping_keys(row)
    return next((stored_splits.places[key] for key in keys if key in stored_splits.places), None)


def _hash_to_split(row: SourceRow, seed: int) -> Split:
    fraction = hash_to_fraction(seed, get_grouping_keys(row)[0])
    for split, split_fraction in HELD_OUT_FRACTIONS.items():
        if (fraction := fraction - split_fraction) < 0:
            return split
    return "train"
