"""The defining property of variant baseline model, on synthetic features."""

from dataclasses import replace

import pytest
import torch

from langcbm.research.baselines.baseline import BASELINE_FACTORIES
from langcbm.research.baselines.models.base import BaselineTask, FeatureBatch
from langcbm.research.baselines.settings import BASELINE_NAMES, BaselineSettings
from langcbm.research.baselines.train import (
    HEAD_LEARNING_RATES,
    TrainingSchedule,
    fit_head,
    fit_model,
)
from langcbm.training.sft.batches import build_concept_label_tensor
from langcbm.training.sft.concept_loss import ConceptLoss
from tests.tiny import SCHEMA

FEATURE_COUNT = 12
COLOUR, BAR, SPOTS = slice(0, 3), slice(3, 5), slice(5, 7)


@pytest.fixture
def batch(tiny_examples):
    torch.manual_seed(0)
    concept_labels = build_concept_label_tensor(tiny_examples, SCHEMA)
    features = concept_labels @ torch.randn(7, FEATURE_COUNT) + 0.3 * torch.randn(
        len(concept_labels), FEATURE_COUNT
    )
    return FeatureBatch(
        features - features.mean(0), concept_labels, concept_labels[:, COLOUR].argmax(1)
    )


def build_model(name, batch, **settings):
    torch.manual_seed(0)
    concepts = ConceptLoss(SCHEMA, batch.concept_labels, balance=0)
    return BASELINE_FACTORIES[name](
        BaselineTask(SCHEMA, "abc", FEATURE_COUNT, concepts, BaselineSettings(**settings))
    ).eval()


def make_nan_labels(batch):
    return torch.full_like(batch.concept_labels, torch.nan)


@torch.no_grad()
def classify(model, batch, interventions):
    return model.infer(batch.features).classify(torch.arange(len(batch)), interventions)


def depends_on_image_after_intervention(model, batch):
    same_for_all = batch.concept_labels[:1].expand_as(batch.concept_labels)
    return classify(model, batch, same_for_all).std(0).max() > 1e-5


@pytest.mark.parametrize("name", ["cbm-sequential", "prob-cbm"])
def test_initial_probability_of_rare_value_is_low(name, batch):
    batch.concept_labels[:, SPOTS] = 0
    batch.concept_labels[:4, SPOTS] = 1
    with torch.no_grad():
        probabilities = (
            build_model(name, batch).infer(torch.zeros(1, FEATURE_COUNT)).concept_probabilities
        )
    assert probabilities[0, SPOTS].max() < 0.1


def test_black_box_loss_ignores_concept_labels(batch):
    model = build_model("black-box", batch)
    assert model.compute_loss(batch) == model.compute_loss(
        replace(batch, concept_labels=make_nan_labels(batch))
    )
    assert model.infer(batch.features).concept_probabilities is None


@pytest.mark.parametrize("name", BASELINE_NAMES[1:])
def test_label_affects_feature_gradient_only_in_joint_training(name, batch):
    model, relabelled = build_model(name, batch), replace(batch, labels=batch.labels.roll(1))
    gradients = []
    for variant in (batch, relabelled):
        features = variant.features.clone().requires_grad_()
        model.compute_loss(replace(variant, features=features)).backward()
        gradients.append(features.grad)
    assert torch.equal(*gradients) != (name in ("cbm-joint", "cbm-joint-hard", "cem"))


@pytest.mark.parametrize("name", BASELINE_NAMES[1:])
def test_only_cem_depends_on_image_after_full_intervention(name, batch):
    assert depends_on_image_after_intervention(build_model(name, batch), batch) == (name == "cem")


@pytest.mark.parametrize("name", BASELINE_NAMES[1:])
def test_missing_concept_labels_add_no_loss(name, batch):
    model, blank = build_model(name, batch), replace(batch, concept_labels=make_nan_labels(batch))
    reweighted = build_model(name, batch, joint_concept_weight=99, cem_concept_weight=99)
    learns_labels = name in ("cbm-joint", "cbm-joint-hard", "cem")
    assert model.compute_loss(blank) == (reweighted.compute_loss(blank) if learns_labels else 0)
    if stage := model.get_second_stage():
        assert stage.loss_function(blank).isfinite()


@pytest.mark.parametrize(
    ("name", "uses_ground_truth"),
    [("cbm-independent", True), ("cbm-sequential", False), ("hard-ar", True)],
)
def test_second_stage_trains_on_ground_truth_or_predictions(name, uses_ground_truth, batch):
    loss = build_model(name, batch).train().get_second_stage().loss_function
    assert (loss(replace(batch, features=-batch.features)) == loss(batch)) == uses_ground_truth
    assert (
        loss(replace(batch, concept_labels=batch.concept_labels.roll(1, 0))) == loss(batch)
    ) != uses_ground_truth


def test_joint_loss_adds_concept_loss_with_default_weight(batch):
    joint, sequential = build_model("cbm-joint", batch), build_model("cbm-sequential", batch)
    expected = sequential.get_second_stage().loss_function(batch) + 0.01 * sequential.compute_loss(
        batch
    )
    torch.testing.assert_close(joint.compute_loss(batch), expected)


@pytest.mark.parametrize("name", [name for name in BASELINE_NAMES if name.endswith("-hard")])
def test_hard_cbm_bottleneck_is_binary(name, batch):
    model = build_model(name, batch)
    with torch.no_grad():
        bottleneck = model.infer(batch.features).bottleneck
    assert set(bottleneck.unique().tolist()) == {0, 1}
    assert (bottleneck[:, COLOUR].sum(1) == 1).all()
    assert torch.equal(
        classify(model, batch, bottleneck), classify(model, batch, make_nan_labels(batch))
    )


@torch.no_grad()
def test_intervention_sets_logit_to_5th_or_95th_percentile(batch):
    model = build_model("cbm-sequential", batch)
    model.fit_statistics(lambda: batch)
    logits, interventions = model.infer(batch.features).bottleneck, make_nan_labels(batch)
    interventions[:, SPOTS] = torch.tensor([1.0, 0.0])
    logits[:, 5], logits[:, 6] = logits[:, 5].quantile(0.95), logits[:, 6].quantile(0.05)
    torch.testing.assert_close(classify(model, batch, interventions), model.head(logits).softmax(1))


@torch.no_grad()
def test_confirming_rare_value_keeps_its_log_odds(batch):
    model = build_model("cbm-sequential", batch)
    concept_labels, rare = batch.concept_labels.clone(), torch.arange(len(batch)) < 3
    concept_labels[:, 5] = rare
    features = torch.zeros_like(batch.features)
    features[:, 0] = torch.where(rare, 4, -4)
    model.concepts.weight[5], model.concepts.bias[5] = torch.eye(FEATURE_COUNT)[0], 0
    batch = FeatureBatch(features, concept_labels, batch.labels)
    model.fit_statistics(lambda: batch)
    interventions = make_nan_labels(batch)
    interventions[:, 5] = concept_labels[:, 5]
    torch.testing.assert_close(
        classify(model, batch, interventions), classify(model, batch, make_nan_labels(batch))
    )


def test_cem_samples_interventions_only_in_training(batch):
    model = build_model("cem", batch)
    assert model.compute_loss(batch) == model.compute_loss(batch)
    assert model.train().compute_loss(batch) != model.compute_loss(batch)
    assert model.sample_interventions(
        batch.concept_labels, 0.25
    ).isfinite().float().mean() == pytest.approx(0.25, abs=0.04)


@torch.no_grad()
def test_prob_cbm_matches_explicit_sampling(batch):
    model = build_model("prob-cbm", batch)
    inference = model.infer(batch.features)
    means, stds = model._predict_gaussians(batch.features)
    torch.testing.assert_close(means.norm(dim=2), torch.ones(len(batch), 7))
    samples = means[:, None] + stds[:, None] * model.noise
    anchors = torch.nn.functional.normalize(model.anchors, dim=2)
    negative_distances, positive_distances = (
        (samples[..., None, :] - anchors).norm(dim=-1).unbind(-1)
    )
    probabilities = (model.scale * (negative_distances - positive_distances)).sigmoid().mean(1)
    torch.testing.assert_close(inference.concept_probabilities[:, SPOTS], probabilities[:, SPOTS])
    normalized = probabilities[:, COLOUR] / probabilities[:, COLOUR].sum(1, keepdim=True)
    torch.testing.assert_close(inference.concept_probabilities[:, COLOUR], normalized)

    indices, interventions = torch.tensor([0, 0, 0, 1]), make_nan_labels(batch[:4])
    interventions[1:, BAR] = torch.tensor([[1.0, 0], [0, 1], [0, 1]])
    samples = samples[indices]
    samples[1:, :, BAR] = anchors[[3, 4], interventions[1:, BAR].long()][:, None]
    head = model.classifier
    distances = (head.project(samples.flatten(2))[:, :, None] - head.vectors).norm(dim=3)
    expected = (-head.scale * distances).softmax(2).mean(1)
    torch.testing.assert_close(inference.classify(indices, interventions), expected)


def test_hard_ar_propagates_interventions_in_both_directions(batch):
    """The features are constant, the colour determines the class, and only blue has a red spot."""
    batch.concept_labels[:, 5] = batch.concept_labels[:, 0]
    batch = replace(batch, features=torch.zeros_like(batch.features))
    model = build_model("hard-ar", batch)
    for submodule, loss in (
        (model, model.compute_loss),
        (model.head, model.get_second_stage().loss_function),
    ):
        optimizer = torch.optim.Adam(submodule.parameters(), 0.03)
        fit_model(model, loss, [batch] * 80, lambda: batch, [optimizer], TrainingSchedule(80))
    pair = batch[:2]
    interventions = make_nan_labels(pair)
    assert abs(classify(model, pair, interventions)[0, 0] - batch.concept_labels[:, 0].mean()) < 0.1
    interventions[:, SPOTS] = torch.tensor([[1.0, 0], [0, 0]])
    assert classify(model, pair, interventions)[:, 0].tolist() == pytest.approx([1, 0], abs=0.05)

    interventions = make_nan_labels(pair)
    interventions[:, COLOUR] = torch.eye(3)[:2]
    with torch.no_grad():
        later = model._sample_concepts(pair.features, interventions)[0][..., 5]
    assert later.mean(1).tolist() == pytest.approx([1, 0], abs=0.05)


def test_fit_head_selects_learning_rate_on_validation_data(batch):
    misleading = replace(batch, labels=(batch.labels + 1) % 3)
    rates = []
    for validation in (batch, misleading):
        model = build_model("black-box", batch)
        rates.append(fit_head(model, model, model.compute_loss, batch, validation))
    assert rates == [max(HEAD_LEARNING_RATES), min(HEAD_LEARNING_RATES)]


def test_fit_model_restores_weights_with_lowest_validation_loss(batch):
    model, measured = build_model("black-box", batch), []
    misleading = replace(batch, labels=(batch.labels + 1) % 3)

    def validation():
        measured.append(model.compute_loss(misleading).item())
        return misleading

    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    fit_model(
        model,
        model.compute_loss,
        [batch] * 20,
        validation,
        [optimizer],
        TrainingSchedule(20, evaluation_count=4),
    )
    assert model.compute_loss(misleading).item() == min(measured) < measured[-1]
