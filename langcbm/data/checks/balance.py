"""Count each class and concept value by split, and check for rare values and prevalence shift."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from scipy.stats import fisher_exact

from langcbm.concepts.schema import Schema, to_value_tuple
from langcbm.data.checks.rules import (
    CheckResult,
    CheckRule,
    Observation,
    expect_at_least,
    expect_at_most,
)
from langcbm.data.examples import SPLITS, Example, Split, filter_by_split, filter_labelled

_NONE_VALUE_LABEL = "(none of these)"
_MAX_PREVALENCE_SHIFT = 0.05
_SHIFT_SIGNIFICANCE_LEVEL = 0.01
"""The family-wise probability of a shift warning if all splits have the same distribution."""

_HELD_OUT_SPLITS: tuple[Split, ...] = ("validation", "test")

HELD_OUT_COVERAGE_RULE = CheckRule(
    "Every class and value occurs in each held-out split",
    expect_at_least(1),
    "That split's figures say nothing about these.",
    is_blocking=False,
)
PREVALENCE_SHIFT_RULE = CheckRule(
    "Prevalence is alike across splits",
    expect_at_most(_MAX_PREVALENCE_SHIFT),
    "Figures and calibration will reflect the held-out split's mix, not the training one.",
    is_blocking=False,
)


@dataclass(frozen=True, slots=True)
class Prevalence:
    """The counts of the label or one group, by split: annotated rows, and rows with each value."""

    name: str
    annotated_counts: Mapping[Split, int]
    counts: Mapping[str, Mapping[Split, int]]

    def compute_fraction(self, value: str, split: Split) -> float:
        """Return the relative frequency of `value`. `annotated_counts[split]` must be positive."""
        return self.counts[value][split] / self.annotated_counts[split]


def count_prevalence(schema: Schema, examples: Sequence[Example]) -> list[Prevalence]:
    """Return the label's prevalence, then each group's. Blank annotations are not counted."""
    by_split = {split: filter_by_split(examples, split) for split in SPLITS}
    label_counts = {
        s: Counter(to_value_tuple(e.label) for e in filter_labelled(by_split[s])) for s in SPLITS
    }
    prevalences = [
        _build_prevalence(
            "label", sorted({e.label for e in filter_labelled(examples)}), label_counts
        )
    ]
    for name, group in schema.groups.items():
        value_counts = {
            split: Counter(
                to_value_tuple(e.annotation[name]) or (_NONE_VALUE_LABEL,)
                for e in split_examples
                if name in e.annotation
            )
            for split, split_examples in by_split.items()
        }
        none_labels = (
            [_NONE_VALUE_LABEL]
            if any((_NONE_VALUE_LABEL,) in counter for counter in value_counts.values())
            else []
        )
        prevalences.append(_build_prevalence(name, [*group.values, *none_labels], value_counts))
    return prevalences


def check_balance(prevalences: Sequence[Prevalence], min_examples: int) -> list[CheckResult]:
    min_examples_rule = CheckRule(
        f"Every class and value has {min_examples} or more training images",
        expect_at_least(min_examples),
        "The model is unlikely to learn these. Add images, or merge rare values.",
        is_blocking=False,
    )
    values = [(p.name, value, counts) for p in prevalences for value, counts in p.counts.items()]
    held_out = [
        split for split in _HELD_OUT_SPLITS if any(p.annotated_counts[split] for p in prevalences)
    ]
    return [
        min_examples_rule.check_observations(
            Observation(counts["train"], f"{name} = {value}: {counts['train']} in train")
            for name, value, counts in values
        ),
        HELD_OUT_COVERAGE_RULE.check_observations(
            Observation(counts[split], f"{name} = {value}: none in {split}")
            for name, value, counts in values
            for split in held_out
        ),
        PREVALENCE_SHIFT_RULE.check_observations(_measure_shifts(prevalences)),
    ]


def _build_prevalence(
    name: str, values: Sequence[str], value_counts: Mapping[Split, Counter[tuple[str, ...]]]
) -> Prevalence:
    counts = {value: dict.fromkeys(SPLITS, 0) for value in values}
    for split, counter in value_counts.items():
        for concept_value, row_count in counter.items():
            for value in concept_value:
                counts[value][split] += row_count
    return Prevalence(
        name, {split: counter.total() for split, counter in value_counts.items()}, counts
    )


def _measure_shifts(prevalences: Sequence[Prevalence]) -> Iterator[Observation]:
    """Yield each value's prevalence difference from train, or 0 if it is not significant.

    The test is Fisher's exact test with a Bonferroni correction.
    """
    comparisons = [
        (prevalence, value, split)
        for prevalence in prevalences
        for value in prevalence.counts
        for split in _HELD_OUT_SPLITS
        if prevalence.annotated_counts["train"] and prevalence.annotated_counts[split]
    ]
    for prevalence, value, split in comparisons:
        train_fraction = prevalence.compute_fraction(value, "train")
        held_out_fraction = prevalence.compute_fraction(value, split)
        counts, totals = prevalence.counts[value], prevalence.annotated_counts
        contingency_table = [
            [counts[compared_split], totals[compared_split] - counts[compared_split]]
            for compared_split in ("train", split)
        ]
        is_significant = fisher_exact(contingency_table).pvalue < _SHIFT_SIGNIFICANCE_LEVEL / len(
            comparisons
        )
        yield Observation(
            abs(train_fraction - held_out_fraction) if is_significant else 0,
            f"{prevalence.name} = {value}: "
            f"{train_fraction:.1%} of train ({counts['train']:,} of {totals['train']:,}), "
            f"{held_out_fraction:.1%} of {split} ({counts[split]:,} of {totals[split]:,})",
        )
