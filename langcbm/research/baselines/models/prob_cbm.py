"""The probabilistic concept bottleneck model of Kim et al. (2023)."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, logsigmoid, nll_loss, normalize

from langcbm.research.baselines.models.base import (
    BaselineModel,
    BaselineOutput,
    BaselineTask,
    FeatureBatch,
    HeadTrainingStage,
)

_EMBEDDING_SIZE = 16
_CLASS_EMBEDDING_SIZE = 128
_SAMPLE_COUNT = 50
_KL_WEIGHT = 5e-5
_INTERVENTION_PROBABILITY = 0.5

_INITIAL_SCALE = 5.0
_INITIAL_PRIOR_WEIGHT = 1.4  # offsets the bias to the likelier anchor, which is slow to learn
_INITIAL_STD = 0.1  # small relative to the unit sphere on which the anchors lie
_CLASS_TRAINING_SAMPLE_COUNT = 4  # resampled at each step, so a few are enough


class ProbCbm(BaselineModel):
    """Each value is a Gaussian embedding, classified by its distance to two anchors."""

    noise: Tensor
    """(samples, values, size). It is stored, so that inference is deterministic."""

    def __init__(self, task: BaselineTask) -> None:
        super().__init__(task)
        self.gaussians = nn.Linear(task.feature_count, task.value_count * 2 * _EMBEDDING_SIZE)
        self.anchors = nn.Parameter(
            torch.randn(task.value_count, 2, _EMBEDDING_SIZE) / _EMBEDDING_SIZE**0.5
        )
        negative, positive = normalize(self.anchors.data, dim=2).unbind(1)
        prior_offset = (
            _INITIAL_PRIOR_WEIGHT
            * task.concept_loss.priors.logit()[:, None]
            * (positive - negative)
        )
        self.gaussians.bias.data.view(task.value_count, 2, _EMBEDDING_SIZE)[:, 0] += prior_offset
        self.scale = nn.Parameter(torch.tensor(_INITIAL_SCALE))
        self.classifier = _PrototypeClassifier(task)
        self.register_buffer("noise", torch.randn(_SAMPLE_COUNT, task.value_count, _EMBEDDING_SIZE))

    def compute_loss(self, batch: FeatureBatch) -> Tensor:
        means, stds = self._predict_gaussians(batch.features)
        losses = self.task.concept_loss.compute_binary_loss(
            self._compute_logits(means, stds), batch.concept_labels
        )
        kl = (means**2 + stds**2 - 1).sum(2) / 2 - stds.log().sum(2)
        return (
            losses.sum() + _KL_WEIGHT * kl[batch.concept_labels.isfinite()].sum()
        ) / batch.concept_labels.numel()

    def get_second_stage(self) -> HeadTrainingStage:
        return HeadTrainingStage(self.classifier, self._compute_label_loss)

    def infer(self, features: Tensor) -> BaselineOutput:
        means, stds = self._predict_gaussians(features)
        logits, concept_loss = self._compute_logits(means, stds), self.task.concept_loss
        # Each value has an independent sigmoid, so exclusive values are renormalized.
        log_odds = concept_loss.compute_log_odds(
            torch.where(concept_loss.exclusive, logsigmoid(logits), logits)
        )

        def classify(indices: Tensor, interventions: Tensor) -> Tensor:
            return self._classify(means[indices], stds[indices], interventions, self.noise).exp()

        return BaselineOutput(classify, log_odds.sigmoid(), means.flatten(1))

    def _predict_gaussians(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return means and standard deviations, each (images, values, size)."""
        means, stds = (
            self.gaussians(features).unflatten(1, (-1, 2 * _EMBEDDING_SIZE)).chunk(2, dim=2)
        )
        return normalize(means, dim=2), (stds + math.log(_INITIAL_STD)).clamp(-10, 2).exp()

    def _compute_logits(self, means: Tensor, stds: Tensor) -> Tensor:
        """Return the log odds of the samples' mean probability."""
        noise = torch.randn_like(self.noise) if self.training else self.noise
        offsets = means[:, :, None] - normalize(self.anchors, dim=2)
        # |offset + std x noise|^2, expanded so that the samples are never materialized.
        squares = (
            offsets.square().sum(3, keepdim=True)
            + torch.einsum("ivad,svd->ivas", 2 * offsets * stds[:, :, None], noise)
            + torch.einsum("ivd,svd->ivs", stds**2, noise**2)[:, :, None]
        )
        negative_distances, positive_distances = squares.clamp_min(1e-8).sqrt().unbind(2)
        margins = self.scale * (negative_distances - positive_distances)
        return logsigmoid(margins).logsumexp(2) - logsigmoid(-margins).logsumexp(2)

    def _compute_label_loss(self, batch: FeatureBatch) -> Tensor:
        noise_template = self.noise[:_CLASS_TRAINING_SAMPLE_COUNT]
        noise = torch.randn_like(noise_template) if self.training else self.noise
        interventions = self.sample_interventions(batch.concept_labels, _INTERVENTION_PROBABILITY)
        return nll_loss(
            self._classify(*self._predict_gaussians(batch.features), interventions, noise),
            batch.labels,
        )

    def _classify(
        self, means: Tensor, stds: Tensor, interventions: Tensor, noise: Tensor
    ) -> Tensor:
        """Return class log probabilities, replacing each intervened value by its anchor."""
        negative, positive = normalize(self.anchors, dim=2).unbind(1)
        is_predicted = interventions.isnan()[..., None]
        centres = torch.where(
            is_predicted, means, torch.where(interventions[..., None] == 1, positive, negative)
        )
        log_probabilities: Tensor = self.classifier(centres, stds * is_predicted, noise)
        return log_probabilities


class _PrototypeClassifier(nn.Module):
    def __init__(self, task: BaselineTask) -> None:
        super().__init__()
        self.project = nn.Linear(task.value_count * _EMBEDDING_SIZE, _CLASS_EMBEDDING_SIZE)
        self.vectors = nn.Parameter(
            torch.randn(len(task.classes), _CLASS_EMBEDDING_SIZE) / _CLASS_EMBEDDING_SIZE**0.5
        )
        self.scale = nn.Parameter(torch.tensor(_INITIAL_SCALE))

    def forward(self, centres: Tensor, stds: Tensor, noise: Tensor) -> Tensor:
        """Return the log mean class probabilities over the samples centre + std x noise."""
        # Consecutive rows that try the values of one group have equal stds: project them once.
        is_new = torch.cat([torch.tensor([True]), stds.diff(dim=0).flatten(1).any(1)])
        projected_noise = linear((stds[is_new, None] * noise).flatten(2), self.project.weight)
        points = self.project(centres.flatten(1))[:, None] + projected_noise[is_new.cumsum(0) - 1]
        log_probabilities = (-self.scale * torch.cdist(points, self.vectors[None])).log_softmax(2)
        return log_probabilities.logsumexp(1) - math.log(len(noise))
