from dataclasses import dataclass
from itertools import product

import numpy as np
import pytest

from langcbm.bottleneck.intervention_policies import (
    BEST_NON_ORACLE_POLICY,
    INTERVENTION_POLICIES,
    score_expected_change,
)
from langcbm.bottleneck.interventions import IntervenablePredictions, InterventionBatch
from langcbm.concepts.schema import Schema, encode_concept_labels, to_value_tuple
from langcbm.data.examples import Example
from langcbm.errors import LangCBMError
from langcbm.evaluation import intervention_curves
from langcbm.evaluation.intervention_curves import (
    compute_evaluation_curves,
    compute_intervention_curve,
    simulate_expert_labels,
)
from langcbm.vlm.outputs import VlmOutput
from tests.bottleneck.linear_models import (
    SHAPES,
    random_annotation,
    random_bottleneck,
    random_vlm_output,
)

SWITCHES = Schema(
    groups={g: {"template": f"Switch {g} is {{value}}.", "values": ["on", "off"]} for g in "abcd"}
)
ALL_ON = dict.fromkeys("abcd", "on")


@dataclass
class SingleSwitchModel:
    """Predicts switch c as the class. It mispredicts c as off, and is least confident of a."""

    image_count: int
    classes = ("on", "off")

    @property
    def concept_probabilities(self):
        return np.tile([0.5, 0.5, 0.9, 0.1, 0.3, 0.7, 0.9, 0.1], (self.image_count, 1))

    def predict_class_probabilities(self, rows, interventions):
        return np.where(np.isnan(interventions), self.concept_probabilities[rows], interventions)[
            :, 4:6
        ]


def compute_switch_curve(annotations, *args):
    concept_labels, image_count = encode_concept_labels(annotations, SWITCHES), len(annotations)
    return compute_intervention_curve(
        SWITCHES, SingleSwitchModel(image_count), concept_labels, ["on"] * image_count, *args
    )


@pytest.mark.parametrize(
    ("policy", "accuracy", "area", "halfway"),
    [
        ("random", [0, 0.25, 0.5, 0.75, 1], 0.5, 2),
        ("uncertainty", [0, 0, 1, 1, 1], 0.625, 1.5),
        ("expected-change", [0, 1, 1, 1, 1], 0.875, 0.5),
        ("oracle", [0, 1, 1, 1, 1], 0.875, 0.5),
    ],
)
def test_each_policy_corrects_decisive_group_at_expected_step(policy, accuracy, area, halfway):
    curve = compute_switch_curve([ALL_ON] * 600, policy)
    assert curve.accuracy == pytest.approx(accuracy, abs=0.02)
    assert (curve.area, curve.halfway) == pytest.approx((area, halfway), rel=0.04)
    assert (curve.corrections, curve.correctable_errors) == ((0, 1, 2, 3, 4), 600)


def test_triage_spends_same_budget_on_uncertain_images():
    class AllSwitchesModel:
        """Confident and correct on three images in four."""

        classes = ("off", "on")
        concept_probabilities = np.tile([[0.7, 0.3], *[[0.999, 0.001]] * 3], (5, 4))

        def predict_class_probabilities(self, rows, arguments):
            on = np.where(np.isnan(arguments), self.concept_probabilities[rows], arguments)[
                :, ::2
            ].prod(axis=1)
            return np.column_stack([1 - on, on])

    arguments = (
        SWITCHES,
        AllSwitchesModel(),
        encode_concept_labels([ALL_ON] * 20, SWITCHES),
        ["on"] * 20,
    )
    uniform, triage = (
        compute_intervention_curve(*arguments, policy) for policy in ("expected-change", "triage")
    )
    assert uniform.corrections == triage.corrections
    assert uniform.accuracy == (0.75, 0.75, 0.75, 1, 1)
    assert triage.accuracy == (0.75, 1, 1, 1, 1)


def test_blank_annotation_is_never_queried_or_counted():
    curve = compute_switch_curve([{"c": "on"}, {"a": "on", "b": "on"}], "uncertainty")
    assert curve.accuracy == (0, 0.5, 0.5, 0.5, 0.5)
    assert curve.corrections == (0, 1, 1.5, 1.5, 1.5)
    assert compute_switch_curve([{}], "random").halfway is None


def test_noisy_expert_makes_same_errors_for_every_policy():
    (end,) = {
        compute_switch_curve([ALL_ON] * 600, policy, 0.8).accuracy[-1]
        for policy in INTERVENTION_POLICIES
    }
    assert end == pytest.approx(0.8, abs=0.03)
    assert compute_switch_curve([ALL_ON] * 100, "oracle", 0.2).halfway is None


def test_simulate_expert_labels_returns_valid_incorrect_values():
    rng = np.random.default_rng(0)
    concept_labels = encode_concept_labels(
        [{}, *(random_annotation(SHAPES, rng) for _ in range(50))], SHAPES
    )
    expert_labels = simulate_expert_labels(concept_labels, SHAPES, 0, rng)
    assert np.isnan(expert_labels[0]).all()
    assert (expert_labels[1:, :3].sum(axis=1) == 1).all()
    assert ((expert_labels != concept_labels)[1:].sum(axis=1) == 2 + 2 + 1).all()


def test_expected_change_equals_mean_divergence_over_outcomes():
    rng = np.random.default_rng(1)
    bottleneck = random_bottleneck(SHAPES, 4, rng)
    (prediction,) = bottleneck.predict_labels([random_vlm_output(SHAPES, rng)])
    model, rows = IntervenablePredictions(bottleneck, [prediction]), np.arange(1)

    def predict_classes(interventions):
        return model.predict_class_probabilities(
            rows, encode_concept_labels([interventions], SHAPES)
        )[0]

    def compute_term(group, outcome):
        probabilities, after = prediction.probabilities[group], predict_classes({group: outcome})
        probability = probabilities.get(outcome) or np.prod(
            [p if value in to_value_tuple(outcome) else 1 - p for value, p in probabilities.items()]
        )
        return probability * (after * np.log(after / predict_classes({}))).sum()

    outcomes_by_group = {name: list(group.values) for name, group in SHAPES.groups.items()}
    outcomes_by_group["spots"] = [a + b for a, b in product([(), ("red",)], [(), ("yellow",)])]
    expected = [
        sum(compute_term(group, outcome) for outcome in outcomes)
        for group, outcomes in outcomes_by_group.items()
    ]
    assert score_expected_change(InterventionBatch(SHAPES, model, rows), rows)[0] == pytest.approx(
        expected, 1e-4
    )


def create_labelled_examples(bottleneck, count, rng):
    annotations = [random_annotation(SHAPES, rng) for _ in range(count)]
    predictions = bottleneck.predict_labels(
        [VlmOutput(SHAPES.format_description(annotation)) for annotation in annotations]
    )
    return [
        Example("", "", None, prediction.label, "test", prediction.concepts)
        for prediction in predictions
    ]


def test_withheld_label_is_incorrect_until_missing_groups_are_filled():
    rng = np.random.default_rng(2)
    bottleneck = random_bottleneck(SHAPES, 3, rng)
    examples = create_labelled_examples(bottleneck, 30, rng)
    texts = [
        SHAPES.format_description({"colour": example.annotation["colour"]}) for example in examples
    ]
    random_curve, guided_curve = compute_evaluation_curves(
        bottleneck, examples, bottleneck.predict_labels([*map(VlmOutput, texts)])
    )
    assert (guided_curve.policy, guided_curve.accuracy) == (BEST_NON_ORACLE_POLICY, (0, 0.5, 1, 1))
    assert random_curve.accuracy == pytest.approx((0, 0, 1 / 3, 1), abs=0.1)


@pytest.mark.parametrize("policy", ["expected-change", "triage", "oracle"])
def test_batching_and_partial_rescoring_do_not_change_curve(policy, monkeypatch):
    rng = np.random.default_rng(3)
    bottleneck = random_bottleneck(SHAPES, 5, rng)
    examples = create_labelled_examples(bottleneck, 100, rng)
    predictions = bottleneck.predict_labels([random_vlm_output(SHAPES, rng) for _ in examples])
    concept_labels = encode_concept_labels([example.annotation for example in examples], SHAPES)
    arguments = (
        SHAPES,
        IntervenablePredictions(bottleneck, predictions),
        concept_labels,
        [e.label for e in examples],
    )
    expected = compute_intervention_curve(*arguments, policy)
    apply_intervention = InterventionBatch.apply_intervention

    def apply_and_rescore_all(self, cases, *rest):
        apply_intervention(self, cases, *rest)
        return cases

    monkeypatch.setattr(InterventionBatch, "apply_intervention", apply_and_rescore_all)
    monkeypatch.setattr(intervention_curves, "_SIMULATION_BATCH_SIZE", 7)
    assert compute_intervention_curve(*arguments, policy) == expected
    assert expected.accuracy[0] < expected.accuracy[-1] == 1


def test_invalid_arguments_are_rejected():
    with pytest.raises(LangCBMError, match="no images"):
        compute_switch_curve([])
    with pytest.raises(LangCBMError, match="no policy 'best'"):
        compute_switch_curve([ALL_ON], "best")
    with pytest.raises(LangCBMError, match="not 90"):
        compute_switch_curve([ALL_ON], "random", 90)
    with pytest.raises(LangCBMError, match=r"\(2, 8\), but concept_labels has shape \(1, 8\)"):
        compute_intervention_curve(
            SWITCHES, SingleSwitchModel(2), encode_concept_labels([ALL_ON], SWITCHES), ["on"]
        )


def test_correctable_errors_is_negative_if_corrections_make_labels_incorrect():
    concept_labels = encode_concept_labels([ALL_ON] * 5, SWITCHES)
    curve = compute_intervention_curve(SWITCHES, SingleSwitchModel(5), concept_labels, ["off"] * 5)
    assert (curve.correctable_errors, curve.halfway) == (-5, None)
