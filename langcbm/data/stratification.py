"""Compute stratified group splits: classes in proportion, each patient and image in one split."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from scipy.cluster.hierarchy import DisjointSet

from langcbm.data.examples import SPLITS, Split
from langcbm.data.rows import SourceRow
from langcbm.data.splits import (
    HELD_OUT_FRACTIONS,
    StoredSplits,
    find_missing_splits,
    get_grouping_keys,
    hash_to_fraction,
)


@dataclass(slots=True)
class _Cluster:
    """Rows linked by a patient or an image, and the splits that they may be assigned to."""

    rows: list[SourceRow]
    labels: Counter[str]
    allowed_splits: tuple[Split, ...]
    split: Split | None = None


def stratify_splits(rows: Sequence[SourceRow], seed: int) -> StoredSplits:
    """Assign clusters greedily, first covering each class in train, validation and test."""
    derived_splits = find_missing_splits(rows)
    clusters = _build_clusters(rows, derived_splits, seed)
    fractions = {
        **HELD_OUT_FRACTIONS,
        "train": 1
        - sum(HELD_OUT_FRACTIONS[split] for split in derived_splits or HELD_OUT_FRACTIONS),
    }
    counts: dict[Split, Counter[str]] = {split: Counter() for split in SPLITS}
    by_label = defaultdict(list)

    def assign_cluster(cluster: _Cluster, split: Split) -> None:
        cluster.split = split
        counts[split] += cluster.labels

    def compute_fill_level(cluster: _Cluster, split: Split) -> float:
        split_counts = counts[split]
        return (
            sum(n * (split_counts[label] + n / 2) for label, n in cluster.labels.items())
            / fractions[split]
        )

    for cluster in clusters:
        if len(cluster.allowed_splits) == 1:
            assign_cluster(cluster, cluster.allowed_splits[0])
        for label in cluster.labels:
            by_label[label].append(cluster)
    for split in SPLITS:
        for label in sorted(by_label, key=lambda label: (len(by_label[label]), label)):
            unassigned = [
                c for c in by_label[label] if c.split is None and split in c.allowed_splits
            ]
            if unassigned and not counts[split][label]:
                assign_cluster(unassigned[0], split)
    for cluster in clusters:
        if cluster.split is None:
            assign_cluster(
                cluster,
                min(cluster.allowed_splits, key=lambda split: compute_fill_level(cluster, split)),
            )

    split_by_key: dict[str, Split] = {}
    for cluster in clusters:
        assert cluster.split
        # If the requested splits divide a cluster, a row without one follows its patient.
        for row in sorted(cluster.rows, key=lambda row: (row.requested_split or "", row.image)):
            requested_split = row.requested_split if len(cluster.allowed_splits) == 1 else None
            split_by_key.update(
                dict.fromkeys(get_grouping_keys(row), requested_split or cluster.split)
            )
    return StoredSplits(carved=derived_splits, places=dict(sorted(split_by_key.items())))


def _build_clusters(
    rows: Sequence[SourceRow], derived_splits: tuple[Split, ...], seed: int
) -> list[_Cluster]:
    """Return the connected components of `rows`, in a seeded order independent of row order."""
    components = DisjointSet(key for row in rows for key in get_grouping_keys(row))
    for row in rows:
        for key in get_grouping_keys(row):
            components.merge(key, get_grouping_keys(row)[0])
    members = defaultdict(list)
    for row in sorted(rows, key=lambda row: hash_to_fraction(seed, get_grouping_keys(row)[0])):
        members[components[get_grouping_keys(row)[0]]].append(row)
    return [
        _Cluster(
            cluster_rows,
            Counter(row.label for row in cluster_rows),
            _get_allowed_splits(cluster_rows, derived_splits),
        )
        for cluster_rows in members.values()
    ]


def _get_allowed_splits(
    rows: Sequence[SourceRow], derived_splits: tuple[Split, ...]
) -> tuple[Split, ...]:
    requested_splits = {row.requested_split for row in rows}
    if held_out := [split for split in HELD_OUT_FRACTIONS if split in requested_splits]:
        return (held_out[-1],)
    return ("train", *derived_splits) if "train" in requested_splits else SPLITS
