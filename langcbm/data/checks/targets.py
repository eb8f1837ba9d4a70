"""Checks of the stored targets: their sentence order, and their round trip through the extractor.

The order check tests that the intended fraction of the targets is in schema order and that the
rest are uniformly shuffled. Under that null hypothesis each count is a sum of Bernoulli variables
with a known mean. If they are independent, the sum has thinner tails than the binomial with that
mean (Hoeffding, 1956), so binomial p-values are conservative for any number and length of targets.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from math import factorial, sqrt

import numpy as np
from numpy.typing import NDArray
from scipy.stats import binom

from langcbm.bottleneck.extractor import Extractor
from langcbm.concepts.claims import Extraction
from langcbm.concepts.schema import Annotation, Schema
from langcbm.data.checks.integrity import format_example_name
from langcbm.data.checks.rules import (
    CheckResult,
    CheckRule,
    Observation,
    expect_at_least,
    expect_at_most,
)
from langcbm.data.examples import Example
from langcbm.data.targets import Target
from langcbm.errors import format_list

ORDER_SIGNIFICANCE_LEVEL = 1e-5
"""The upper bound on the probability that correctly ordered targets fail the check."""
_MAX_POSITION_BINS = 12
_EXTRACTION_BATCH_SIZE = 4096

RANDOM_ORDER_RULE = CheckRule(
    "Sentences are in random order",
    expect_at_least(ORDER_SIGNIFICANCE_LEVEL),
    "A model learns to rely on an order. If it is intended, set `targets.order: fixed`.",
    is_blocking=True,
)
ROUND_TRIP_RULE = CheckRule(
    "Every target extracts back to its annotation",
    expect_at_most(0),
    "Reword these sentences in concepts.yaml, so that each stays one statement beside others.",
    is_blocking=True,
)

_Sequences = Counter[tuple[int, ...]]
"""Targets with their frequencies. Each is its sentences' indices in `Schema.concepts`."""


@dataclass(frozen=True, slots=True)
class BinomialCount:
    """`event` occurred in `observed` of `trials` trials. Its mean under the null is `expected`."""

    event: str
    observed: int
    expected: float
    trials: int
    null_hypothesis: str = "a shuffle"

    @property
    def z_score(self) -> float:
        variance = self.expected * (1 - self.expected / self.trials)
        return (self.observed - self.expected) / sqrt(variance) if variance > 0 else 0.0

    def __str__(self) -> str:
        return (
            f"{self.event} {self.observed:,} times in {self.trials:,}, "
            f"where {self.null_hypothesis} gives about {self.expected:,.0f}"
        )


@dataclass(frozen=True, slots=True)
class OrderStatistics:
    """Each group's count in each position bin, and the adjusted p-value of every count."""

    position_counts: Mapping[str, Sequence[BinomialCount]]
    p_values: Mapping[BinomialCount, float]
    most_significant: BinomialCount | None = None
    """The count with the smallest unadjusted p-value. Adjusted p-values often tie at 1."""
    schema_order_count: BinomialCount | None = None
    """The targets in schema order, if some are meant to be. Every other count excludes them."""


def measure_ordering(
    extractor: Extractor, schema: Schema, texts: Iterable[str], schema_order_fraction: float = 0.0
) -> OrderStatistics:
    """Test that `schema_order_fraction` of `texts` are in schema order and the rest are shuffled.

    Unmatched sentences, and targets with fewer than two matched sentences, are ignored.
    """
    sequences = _parse_sequences(extractor, schema, texts)
    if not sequences:
        return OrderStatistics({}, {})
    counts: list[BinomialCount] = []
    schema_order_count = None
    if excludes_identity := schema_order_fraction > 0:
        # A shuffle can also produce the schema order, and the text does not show which did. So
        # the other counts are conditioned on the permutation not being the identity.
        schema_order_count = _count_schema_order(sequences, schema_order_fraction)
        sequences = Counter({s: count for s, count in sequences.items() if not _is_sorted(s)})
        counts.append(schema_order_count)
    position_counts: dict[str, list[BinomialCount]] = {}
    if sequences:
        position_counts, end_counts = _count_positions(sequences, schema, excludes_identity)
        counts += [_count_ascents(sequences, excludes_identity), *end_counts]
        counts += [count for row in position_counts.values() for count in row]
    tails = dict(zip(counts, _compute_tail_probabilities(counts), strict=True))
    # Two-sided, with a Bonferroni correction for the number of counts.
    p_values = {count: min(2 * len(counts) * tail, 1.0) for count, tail in tails.items()}
    # The z-score breaks ties between tail probabilities that underflow to 0.
    most_significant = min(counts, key=lambda count: (tails[count], -abs(count.z_score)))
    return OrderStatistics(position_counts, p_values, most_significant, schema_order_count)


def check_ordering(ordering: OrderStatistics, *, fixed_order: bool) -> CheckResult:
    """The check is skipped if `fixed_order` is set, or if no target has two sentences."""
    p_values = {} if fixed_order else ordering.p_values
    return RANDOM_ORDER_RULE.check_observations(
        Observation(p_value, str(count)) for count, p_value in p_values.items()
    )


def _parse_sequences(extractor: Extractor, schema: Schema, texts: Iterable[str]) -> _Sequences:
    targets = [schema.split_statements(text) for text in texts]
    statements = {statement for target in targets if len(target) > 1 for statement in target}
    concept_indices = {concept: index for index, concept in enumerate(schema.concepts)}
    indices = {
        statement: concept_indices[claims[0][0]]
        for statement, claims in extractor.match_statements(list(statements)).items()
    }
    sequences = (tuple(indices[s] for s in target if s in indices) for target in targets)
    return Counter(sequence for sequence in sequences if len(sequence) > 1)


def _is_sorted(sequence: Sequence[int]) -> bool:
    return all(before <= after for before, after in pairwise(sequence))


@cache
def _compute_identity_probability(length: int) -> float:
    return 1 / factorial(length)


def _count_schema_order(sequences: _Sequences, fraction: float) -> BinomialCount:
    observed = sum(count for sequence, count in sequences.items() if _is_sorted(sequence))
    expected = sum(
        count * (fraction + (1 - fraction) * _compute_identity_probability(len(sequence)))
        for sequence, count in sequences.items()
    )
    event = "a whole target is in the schema's order"
    return BinomialCount(event, observed, expected, sequences.total(), "the intended mix")


def _count_ascents(sequences: _Sequences, excludes_identity: bool) -> BinomialCount:
    """Detects what position counts cannot: a fixed order within one group, or a rotated one."""
    observed, expected, pair_count = 0, 0.0, 0
    for sequence, count in sequences.items():
        excluded = _compute_identity_probability(len(sequence)) if excludes_identity else 0.0
        observed += count * sum(before < after for before, after in pairwise(sequence))
        expected += count * (len(sequence) - 1) * (0.5 - excluded) / (1 - excluded)
        pair_count += count * (len(sequence) - 1)
    event = "neighbouring sentences keep the schema's order"
    return BinomialCount(event, observed, expected, pair_count)


def _count_positions(
    sequences: _Sequences, schema: Schema, excludes_identity: bool
) -> tuple[dict[str, list[BinomialCount]], list[BinomialCount]]:
    """Return each group's counts by position bin, and its counts as first and as last sentence.

    Targets differ in length, so each is divided into the same number of equal bins. A bin of a
    long target covers several positions, which is why the two ends are also counted separately.
    """
    groups = [concept.group for concept in schema.concepts]
    # For each group and target length, how often it is at each position: as stored, and sorted.
    stored: defaultdict[tuple[str, int], list[int]] = defaultdict(list)
    identity: defaultdict[tuple[str, int], list[int]] = defaultdict(list)
    for sequence in sequences.elements():
        for position, (index, sorted_index) in enumerate(
            zip(sequence, sorted(sequence), strict=True)
        ):
            stored[groups[index], len(sequence)].append(position)
            identity[groups[sorted_index], len(sequence)].append(position)

    bin_count = min(max(map(len, sequences)), _MAX_POSITION_BINS)
    totals: defaultdict[str, NDArray[np.float64]] = defaultdict(
        lambda: np.zeros((2, bin_count + 2))
    )
    trials: Counter[str] = Counter()
    for (group, length), positions in stored.items():
        excluded = _compute_identity_probability(length) if excludes_identity else 0.0
        identity_counts = np.bincount(identity[group, length], minlength=length)
        expected = (len(positions) / length - excluded * identity_counts) / (1 - excluded)
        by_position = np.stack([np.bincount(positions, minlength=length), expected])
        totals[group] += by_position @ _build_bin_matrix(length, bin_count)
        trials[group] += len(positions)

    events = [f"is in position {index + 1} of {bin_count}" for index in range(bin_count)]
    events += ["comes first", "comes last"]
    rows = {
        group: [
            BinomialCount(f"{group} {event}", round(observed), float(mean), trials[group])
            for event, (observed, mean) in zip(events, totals[group].T, strict=True)
        ]
        for group in schema.groups
        if group in totals
    }
    end_counts = [count for row in rows.values() for count in row[bin_count:]]
    return {group: row[:bin_count] for group, row in rows.items()}, end_counts


@cache
def _build_bin_matrix(length: int, bin_count: int) -> NDArray[np.float64]:
    """Map positions to bins. Shape (length, bin_count + 2): the bins, then first and last."""
    matrix = np.zeros((length, bin_count + 2))
    positions = np.arange(length)
    matrix[positions, (2 * positions + 1) * bin_count // (2 * length)] = 1
    matrix[0, -2] = matrix[-1, -1] = 1
    return matrix


def _compute_tail_probabilities(counts: Sequence[BinomialCount]) -> list[float]:
    """Return the smaller binomial tail probability of each count."""
    observed, expected, trials = np.array([(c.observed, c.expected, c.trials) for c in counts]).T
    null = binom(trials, np.clip(expected / trials, 0, 1))
    return [float(tail) for tail in np.minimum(null.cdf(observed), null.sf(observed - 1))]


def check_round_trip(
    extractor: Extractor, examples: Sequence[Example], targets: Sequence[Target]
) -> CheckResult:
    """Check that each target extracts to its example's annotation. A row is reported once."""
    examples_by_id = {example.id: example for example in examples}
    errors = dict.fromkeys((target.id for target in targets), "")
    for start in range(0, len(targets), _EXTRACTION_BATCH_SIZE):
        batch = targets[start : start + _EXTRACTION_BATCH_SIZE]
        extractions = extractor.extract([target.text for target in batch])
        for target, extraction in zip(batch, extractions, strict=True):
            if (example := examples_by_id.get(target.id)) is None:
                errors[target.id] = f"{target.id}: has a target, but is not a prepared row"
            elif mismatch := _describe_mismatch(example.annotation, extraction):
                errors[target.id] = f"{format_example_name(example)}: {mismatch}"
    return ROUND_TRIP_RULE.check_observations(
        Observation(bool(error), error) for error in errors.values()
    )


def _describe_mismatch(annotation: Annotation, extraction: Extraction) -> str | None:
    if extraction.unmatched:
        return f"no concept matches {format_list(map(repr, extraction.unmatched), 3)}"
    if extraction.contradicted:
        return f"the target contradicts itself on {format_list(extraction.contradicted, 3)}"
    if extraction.concepts == annotation:
        return None
    differences = (
        f"{group} is {_format_value(annotation, group)} "
        f"but reads as {_format_value(extraction.concepts, group)}"
        for group in {**annotation, **extraction.concepts}
        if annotation.get(group) != extraction.concepts.get(group)
    )
    return format_list(differences, 3)


def _format_value(annotation: Annotation, group: str) -> str:
    return repr(annotation[group]) if group in annotation else "unknown"
