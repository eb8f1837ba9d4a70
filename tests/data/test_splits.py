from collections import Counter, defaultdict

from hypothesis import given, settings
from hypothesis import strategies as st

from langcbm.data.examples import SPLITS
from langcbm.data.rows import SourceRow
from langcbm.data.splits import StoredSplits, assign_splits
from langcbm.data.stratification import stratify_splits

PROPERTY_SETTINGS = settings(derandomize=True, deadline=None, max_examples=60, database=None)


def create_row(name, label="a", *, pixel_hash=None, patient=None, requested_split=None):
    return SourceRow(
        str(name),
        f"{name}.png",
        str(name if pixel_hash is None else pixel_hash),
        label,
        requested_split,
        patient,
    )


def table_strategy(prefix):
    cells = st.tuples(
        st.sampled_from("abc"), st.integers(0, 60), st.none() | st.sampled_from("pqrstuvwxyz")
    )
    return st.lists(cells, min_size=1, max_size=30).map(
        lambda rows: [
            create_row(f"{prefix}{n}", label, pixel_hash=pixel_hash, patient=patient)
            for n, (label, pixel_hash, patient) in enumerate(rows)
        ]
    )


def get_splits(rows, stored_splits):
    return {example.id: example.split for example in assign_splits(rows, stored_splits, 0).examples}


def group_splits_by(rows, split_by_id, attribute):
    splits_by_key = defaultdict(set)
    for row in rows:
        splits_by_key[getattr(row, attribute)].add(split_by_id[row.id])
    return [key_splits for key, key_splits in splits_by_key.items() if key is not None]


@PROPERTY_SETTINGS
@given(
    table_strategy("first"),
    table_strategy("second"),
    table_strategy("third"),
    st.randoms(use_true_random=False),
)
def test_row_keeps_split_when_rows_are_added_and_reordered(first, second, third, rng):
    stored_splits = stratify_splits(first, 0)
    all_rows = first + second + third
    rng.shuffle(all_rows)
    split_by_id = get_splits(all_rows, stored_splits)
    assert (
        get_splits(first, stored_splits).items()
        <= get_splits(first + second, stored_splits).items()
    )
    assert get_splits(first + second, stored_splits).items() <= split_by_id.items()
    assert all(
        len(key_splits) == 1 for key_splits in group_splits_by(all_rows, split_by_id, "patient")
    )


@PROPERTY_SETTINGS
@given(table_strategy("r"))
def test_stratify_trains_every_class_and_keeps_groups_in_one_split(rows):
    stored_splits = stratify_splits(rows, 0)
    split_by_id = get_splits(rows, stored_splits)
    assert {r.label for r in rows if split_by_id[r.id] == "train"} == {r.label for r in rows}
    for attribute in ("patient", "pixel_hash"):
        assert all(
            len(key_splits) == 1 for key_splits in group_splits_by(rows, split_by_id, attribute)
        )
    assert stratify_splits(rows[::-1], 0) == stored_splits


@PROPERTY_SETTINGS
@given(st.lists(st.integers(3, 60), min_size=2, max_size=4), st.integers(0, 9))
def test_stratify_divides_each_class_proportionally(sizes, seed):
    rows = [create_row(f"{c} {n}", str(c)) for c, size in enumerate(sizes) for n in range(size)]
    split_by_id = get_splits(rows, stratify_splits(rows, seed))
    counts = Counter((r.label, split_by_id[r.id]) for r in rows)
    for label, size in enumerate(sizes):
        assert all(counts[str(label), split] for split in SPLITS)
        assert all(abs(counts[str(label), split] - 0.15 * size) <= 1 for split in SPLITS[1:])


def test_stratify_depends_on_seed():
    rows = [create_row(n) for n in range(40)]
    assert stratify_splits(rows, 0) != stratify_splits(rows, 1)


def test_derived_validation_split_is_taken_from_train_and_persists():
    rows = [create_row(n, requested_split="train" if n < 100 else "test") for n in range(130)]
    stored_splits = stratify_splits(rows, 0)
    split_by_id = get_splits(rows, stored_splits)
    assert Counter(split_by_id.values()) == {"train": 85, "validation": 15, "test": 30}
    assert all(split_by_id[str(n)] == "test" for n in range(100, 130))
    assert (
        split_by_id.items()
        <= get_splits(
            [*rows, create_row("new", requested_split="validation")], stored_splits
        ).items()
    )


def test_row_without_requested_split_follows_its_patient():
    rows = [create_row(split, patient=split, requested_split=split) for split in SPLITS]
    rows += [create_row(f"blank {split}", patient=split) for split in SPLITS]
    for stored_splits in (stratify_splits(rows, 0), StoredSplits()):
        assert list(get_splits(rows, stored_splits).values()) == [*SPLITS, *SPLITS]


def test_rows_without_stored_split_are_assigned_proportionally():
    counts = Counter(get_splits([create_row(n) for n in range(2000)], StoredSplits()).values())
    assert all(260 < counts[split] < 340 for split in ("validation", "test"))
