import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from langcbm.training.sft.batches import build_concept_label_tensor
from langcbm.training.sft.concept_loss import ConceptLoss
from tests.tiny import SCHEMA


@pytest.fixture
def labels(tiny_examples):
    return build_concept_label_tensor(tiny_examples[:9], SCHEMA)


def test_forward_equals_logit_adjusted_cross_entropy_per_group(labels):
    loss = ConceptLoss(SCHEMA, labels, balance=0.5)
    logits = torch.randn(9, 7, generator=torch.Generator().manual_seed(0))
    exclusive, independent = logits + 0.5 * loss.priors.log(), logits + 0.5 * loss.priors.logit()
    expected = [
        cross_entropy(exclusive[:, :3], labels[:, :3], reduction="none"),
        cross_entropy(exclusive[:, 3:5], labels[:, 3:5], reduction="none"),
        binary_cross_entropy_with_logits(independent[:, 5:], labels[:, 5:], reduction="none").sum(
            1
        ),
    ]
    torch.testing.assert_close(loss(logits, labels), torch.stack(expected, 1).flatten())


def test_initial_bias_minimizes_loss(labels):
    labels = labels.repeat(200, 1)  # so that the priors' smoothing hardly counts
    loss = ConceptLoss(SCHEMA, labels, balance=0.3)
    logits = loss.compute_initial_bias().requires_grad_()
    loss(logits.expand_as(labels), labels).mean().backward()
    assert logits.grad.abs().max() < 1e-3


def test_distillation_loss_depends_only_on_log_odds_of_annotated_groups(labels):
    loss, teacher = ConceptLoss(SCHEMA, labels, balance=0), torch.randn(9, 7)
    labels[0, :3] = torch.nan
    shifted = teacher + torch.tensor([5, 5, 5, -2, -2, 0, 0])
    assert loss.compute_distillation_loss(shifted, teacher, labels).tolist() == pytest.approx(
        [0] * 26, abs=1e-5
    )
    # A log odds error of 2 costs the same in a two-value group as in an any-of value.
    perturbed = teacher + torch.tensor([0, 0, 0, 2, 0, 2, 0])
    assert loss.compute_distillation_loss(perturbed, teacher, labels)[
        -3:
    ].tolist() == pytest.approx([0, 2, 2], abs=1e-5)


def test_distillation_loss_applies_logit_adjustment(labels):
    loss = ConceptLoss(SCHEMA, labels, balance=0.3)
    priors = ConceptLoss(SCHEMA, labels, balance=0).compute_initial_bias()[None]
    assert (
        loss.compute_distillation_loss(loss.compute_initial_bias()[None], priors, labels[:1]).max()
        < 1e-6
    )


def test_unannotated_group_has_no_loss_and_no_gradient(labels):
    labels[:, :3] = torch.nan
    loss = ConceptLoss(SCHEMA, labels, balance=0.3)
    for criterion, count in ((loss, 9 * 2), (loss.compute_binary_loss, 9 * 4)):
        logits = torch.zeros(9, 7, requires_grad=True)
        losses = criterion(logits, labels)
        losses.sum().backward()
        assert len(losses) == count
        assert not logits.grad[:, :3].any()
        assert logits.grad[:, 3:].all()


def test_predict_hard_concepts_selects_one_exclusive_value_in_tie(labels):
    logits = torch.tensor([[0.0, 0, 0, 0, 0, 0, 0], [-3, -1, -2, 1, 2, 1, 2]])
    chosen = ConceptLoss(SCHEMA, labels, balance=0).predict_hard_concepts(logits)
    assert chosen.tolist() == [[1, 0, 0, 1, 0, 0, 0], [0, 1, 0, 0, 1, 1, 1]]
