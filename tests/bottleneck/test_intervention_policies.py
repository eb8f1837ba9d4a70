from dataclasses import replace
from itertools import combinations, product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from langcbm.bottleneck.classifier import encode_concept_features
from langcbm.bottleneck.counterfactual import KnapsackSelection, solve_knapsack
from langcbm.bottleneck.intervention_policies import suggest_interventions
from langcbm.concepts.schema import to_value_tuple
from langcbm.vlm.outputs import VlmOutput
from tests.bottleneck.linear_models import SHAPES, random_bottleneck, random_vlm_output
from tests.strategies import schemas


def list_possible_values(group):
    if not group.is_multi_label:
        return list(group.values)
    return [subset for size in range(6) for subset in combinations(group.values, size)]


def compute_edit_count_and_cost(prediction, concepts):
    size, cost = 0, 0
    for group, value in concepts.items():
        before, probabilities = prediction.concepts[group], prediction.probabilities[group]
        if isinstance(value, str):
            size += value != before
            cost -= np.log(probabilities[value])
        else:
            size += len(set(value) ^ set(before))
            cost -= sum(np.log(p if v in value else 1 - p) for v, p in probabilities.items())
    return size, cost


@settings(max_examples=30)
@given(schemas(), st.integers(2, 5), st.integers(0, 999), st.sets(st.sampled_from(["g0", "g1"])))
def test_counterfactual_matches_exhaustive_search(schema, class_count, seed, confirmed):
    rng, confirmed = np.random.default_rng(seed), confirmed | {"g3"}
    bottleneck = random_bottleneck(schema, class_count, rng)
    classifier = bottleneck.classifier
    (prediction,) = bottleneck.predict_labels([random_vlm_output(schema, rng)])
    options = [
        [prediction.concepts[name]] if name in confirmed else list_possible_values(group)
        for name, group in schema.groups.items()
    ]
    candidates = [dict(zip(schema.groups, values, strict=True)) for values in product(*options)]
    label_indices = classifier.predict_probabilities(
        encode_concept_features(candidates, classifier.feature_names)
    ).argmax(axis=1)
    flips = [
        (
            compute_edit_count_and_cost(prediction, candidate),
            candidate,
            classifier.classes[label_index],
        )
        for candidate, label_index in zip(candidates, label_indices, strict=True)
        if classifier.classes[label_index] != prediction.label
    ]
    change = suggest_interventions(bottleneck, prediction, confirmed).change
    if flips:
        _, candidate, label = min(flips, key=lambda flip: flip[0])
        assert ({**prediction.concepts, **change.corrections}, change.label) == (candidate, label)
    else:
        assert change is None


@pytest.mark.parametrize("seed", range(10))
def test_solve_knapsack_matches_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    candidate_groups = [
        [KnapsackSelection(*rng.normal(0.5, 1, 2), (2 * s + i,)) for i in range(2)]
        for s in range(8)
    ]
    selections = [
        selection for groups in combinations(candidate_groups, 4) for selection in product(*groups)
    ]
    required_gain = 0.7 * max(sum(item.gain for item in selection) for selection in selections)
    feasible = [
        selection
        for selection in selections
        if sum(item.gain for item in selection) > required_gain
    ]
    min_cost = min(sum(item.cost for item in selection) for selection in feasible)
    assert solve_knapsack(candidate_groups, 4, required_gain).cost == pytest.approx(min_cost)
    assert solve_knapsack(candidate_groups, 4, required_gain, budget=min_cost - 0.01) is None


@pytest.fixture(scope="module")
def case():
    rng = np.random.default_rng(0)
    bottleneck = random_bottleneck(SHAPES, 3, rng)
    return bottleneck, bottleneck.predict_labels([random_vlm_output(SHAPES, rng)])[0]


@pytest.mark.parametrize("uncertain_group", SHAPES.groups)
def test_suggest_interventions_ranks_uncertain_group_first_unless_confirmed(case, uncertain_group):
    bottleneck, prediction = case
    probabilities = {
        name: {value: float(value in to_value_tuple(prediction.concepts[name])) for value in values}
        for name, values in prediction.probabilities.items()
    }
    probabilities[uncertain_group] = prediction.probabilities[uncertain_group]
    prediction = replace(prediction, probabilities=probabilities)
    first, second, _ = suggest_interventions(bottleneck, prediction).checks
    assert first.group == uncertain_group
    assert first.expected_gain > 1e-3 > second.expected_gain
    remaining = suggest_interventions(bottleneck, prediction, [uncertain_group]).checks
    assert {check.group for check in remaining} == SHAPES.groups.keys() - {uncertain_group}


def test_suggest_interventions_ranks_groups_without_probabilities(case):
    bottleneck, prediction = case
    a, b, c = suggest_interventions(bottleneck, replace(prediction, probabilities={})).checks
    assert a.expected_gain > b.expected_gain > c.expected_gain > 1e-6


def test_suggest_interventions_ranks_unanswered_group_first_without_label(case):
    bottleneck, _ = case
    (prediction,) = bottleneck.predict_labels([VlmOutput("The ground is blue. It has no spot.")])
    advice = suggest_interventions(bottleneck, prediction)
    assert [check.group for check in advice.checks if check.is_unanswered] == ["bar"]
    assert (advice.checks[0].group, advice.contributions, advice.change) == ("bar", {}, None)


def test_contributions_cover_every_stated_value_and_start_with_top_contributions(case):
    bottleneck, prediction = case
    contributions = suggest_interventions(bottleneck, prediction).contributions
    stated = SHAPES.get_stated_concepts(prediction.concepts)
    assert contributions.keys() == {concept.name for concept in stated if concept.value}
    leading = dict(list(contributions.items())[: len(prediction.evidence)])
    assert leading
    assert leading == pytest.approx(prediction.evidence, abs=0.005)
