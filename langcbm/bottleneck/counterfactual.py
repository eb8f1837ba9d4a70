"""Counterfactual explanations: the smallest change of concepts that changes the label.

The classifier is linear, so each edit of a concept has an additive gain against each competing
class. The search finds the fewest edits whose gain exceeds the label's margin, then solves a
multiple-choice knapsack problem for the most probable set of that size.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import inf, log
from typing import NamedTuple

import numpy as np

from langcbm.bottleneck.classifier import encode_concept_features
from langcbm.bottleneck.decision import Bottleneck
from langcbm.bottleneck.interventions import FloatArray
from langcbm.concepts.schema import Annotation, Schema, get_concept_columns, to_value_tuple

_MIN_MARGIN = 1e-4
"""The ONNX graph computes in float32, so it might resolve a closer tie the other way."""
_MIN_PROBABILITY = 1e-9


@dataclass(frozen=True, slots=True)
class Counterfactual:
    """`Model.intervene` with these `corrections` gives `label`."""

    corrections: Annotation
    label: str


@dataclass(frozen=True, slots=True)
class _Edit:
    """Replaces `old_value` with `new_value`. In an any-of group, one of the two is None."""

    group: str
    old_value: str | None
    new_value: str | None
    cost: float
    """log(probability before the edit / probability after it)."""


class KnapsackSelection(NamedTuple):
    """One or more items, with their total cost and gain."""

    cost: float
    gain: float
    item_indices: tuple[int, ...]


def find_minimal_counterfactual(
    bottleneck: Bottleneck,
    concepts: Annotation,
    concept_probabilities: FloatArray,
    frozen_groups: Collection[str] = (),
) -> Counterfactual | None:
    """Return the most probable of the smallest sets of edits that change the label, if any does.

    An edit gives a group another value, or adds or removes one value of an any-of group.

    Args:
        concepts: A value for every group.
        concept_probabilities: Shape (values,).
        frozen_groups: Groups that must not be edited.
    """
    schema, classifier = bottleneck.schema, bottleneck.classifier
    names = classifier.feature_names
    edit_groups = list(_iter_edit_groups(schema, concepts, concept_probabilities, frozen_groups))
    if not edit_groups:
        return None
    edits = [edit for edit_group in edit_groups for edit in edit_group]
    offsets = np.cumsum([0, *map(len, edit_groups)])
    (features,) = encode_concept_features([concepts], names)
    label_index = int(classifier.predict_probabilities(features[None]).argmax())
    margins, slopes = classifier.compute_margins(features, label_index)
    removed = encode_concept_features([{e.group: e.old_value or ()} for e in edits], names)
    added = encode_concept_features([{e.group: e.new_value or ()} for e in edits], names)
    gains, required_gains = slopes @ (removed - added).T, margins + _MIN_MARGIN

    # Gains are additive, so a greedy choice gives the minimum edit count against each class.
    sorted_gains = -np.sort(-np.maximum.reduceat(gains, offsets[:-1], axis=1))
    is_sufficient = sorted_gains.cumsum(axis=1) > required_gains[:, None]
    if not is_sufficient.any():
        return None
    edit_count = int(is_sufficient.any(axis=0).argmax()) + 1
    best = KnapsackSelection(inf, 0, ())
    for class_index in is_sufficient[:, edit_count - 1].nonzero()[0]:
        items = [
            KnapsackSelection(edits[index].cost, gain, (index,))
            for index, gain in enumerate(gains[class_index].tolist())
        ]
        candidate_groups = [items[start:stop] for start, stop in pairwise(offsets.tolist())]
        required_gain = float(required_gains[class_index])
        best = solve_knapsack(candidate_groups, edit_count, required_gain, best.cost) or best

    corrections = _apply_edits(schema, concepts, [edits[i] for i in sorted(best.item_indices)])
    class_probabilities = classifier.predict_probabilities(
        encode_concept_features([{**concepts, **corrections}], names)
    )
    return Counterfactual(corrections, classifier.classes[class_probabilities.argmax()])


def _iter_edit_groups(
    schema: Schema,
    concepts: Annotation,
    concept_probabilities: FloatArray,
    frozen_groups: Collection[str],
) -> Iterator[list[_Edit]]:
    """Yield every possible edit, in lists of mutually exclusive edits."""
    clipped = concept_probabilities.astype(float).clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    by_column = dict(zip(get_concept_columns(schema), clipped.tolist(), strict=True))
    for name, group in schema.groups.items():
        if name in frozen_groups:
            continue
        current = concepts[name]
        probabilities = {value: by_column[f"{name}={value}"] for value in group.values}
        if isinstance(current, str):
            yield [
                _Edit(name, current, value, log(probabilities[current] / probability))
                for value, probability in probabilities.items()
                if value != current
            ]
            continue
        for value, probability in probabilities.items():
            logit = log(probability / (1 - probability))
            if value in current:
                yield [_Edit(name, value, None, logit)]
            else:
                yield [_Edit(name, None, value, -logit)]


def _apply_edits(schema: Schema, concepts: Annotation, edits: list[_Edit]) -> Annotation:
    """Return the new value of each edited group."""
    selected = {edit.group: set(to_value_tuple(concepts[edit.group])) for edit in edits}
    for edit in edits:
        selected[edit.group] ^= {value for value in (edit.old_value, edit.new_value) if value}
    return {group: schema.parse_value(group, values) for group, values in selected.items()}


def solve_knapsack(
    candidate_groups: Sequence[Sequence[KnapsackSelection]],
    item_count: int,
    required_gain: float,
    budget: float = inf,
) -> KnapsackSelection | None:
    """Return the cheapest `item_count` items, at most one from each of `candidate_groups`.

    Their gain must exceed `required_gain` and their cost must be below `budget`. The search is an
    exact branch and bound: it visits the groups in descending order of maximum gain, and keeps
    only the partial selections that are still feasible and Pareto-optimal in cost and gain.
    """
    groups = sorted(candidate_groups, key=lambda items: -max(item.gain for item in items))
    gain_bounds = [0.0, *accumulate(max(item.gain for item in items) for items in groups)]
    min_costs = [min(item.cost for item in items) for items in groups]
    cost_bounds = list(accumulate(reversed(min_costs), min))[::-1]
    best, frontier = None, [KnapsackSelection(0.0, 0.0, ())]
    for index, items in enumerate(groups):
        frontier = _filter_pareto_optimal(
            [
                selection
                for selection in frontier
                if (end := index + item_count - len(selection.item_indices)) < len(gain_bounds)
                and selection.gain + gain_bounds[end] - gain_bounds[index] > required_gain
                and selection.cost + (end - index) * cost_bounds[index] < budget
            ]
        )
        if not frontier:
            break
        for extended in [_add_item(selection, item) for selection in frontier for item in items]:
            if len(extended.item_indices) < item_count:
                frontier.append(extended)
            elif extended.gain > required_gain and extended.cost < budget:
                best, budget = extended, extended.cost
    return best


def _add_item(selection: KnapsackSelection, item: KnapsackSelection) -> KnapsackSelection:
    return KnapsackSelection(
        selection.cost + item.cost,
        selection.gain + item.gain,
        selection.item_indices + item.item_indices,
    )


def _filter_pareto_optimal(selections: list[KnapsackSelection]) -> list[KnapsackSelection]:
    """Drop each selection that another of the same size dominates in both cost and gain."""
    optimal, max_gain_by_size = [], dict[int, float]()
    for selection in sorted(selections, key=lambda selection: (selection.cost, -selection.gain)):
        size = len(selection.item_indices)
        if selection.gain > max_gain_by_size.get(size, -inf):
            max_gain_by_size[size] = selection.gain
            optimal.append(selection)
    return optimal
