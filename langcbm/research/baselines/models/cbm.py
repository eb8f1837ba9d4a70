"""The concept bottleneck model of Koh et al. (2020): one logit per value, then a linear head."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from langcbm.research.baselines.models.base import (
    BaselineModel,
    BaselineOutput,
    BaselineTask,
    FeatureBatch,
    HeadTrainingStage,
    fill_nan,
)

_INTERVENTION_PERCENTILES = (0.05, 0.95)


class Cbm(BaselineModel):
    """The head's input is binary if `hard`, else probabilities if independent, else log odds."""

    extremes: Tensor
    """(2, values): the head input that an intervention sets for an absent and a present value."""

    def __init__(
        self,
        task: BaselineTask,
        scheme: Literal["independent", "sequential", "joint"],
        hard: bool = False,
    ) -> None:
        super().__init__(task)
        self._scheme, self._hard = scheme, hard
        self._uses_log_odds = not hard and scheme != "independent"
        self.concepts = nn.Linear(task.feature_count, task.value_count)
        # With more features than images, the weights would fit them before a bias had moved.
        self.concepts.bias.data = task.concept_loss.compute_initial_bias()
        self.head = nn.Linear(task.value_count, len(task.classes))
        self.register_buffer("extremes", torch.arange(2.0)[:, None].repeat(1, task.value_count))

    def compute_loss(self, batch: FeatureBatch) -> Tensor:
        loss = self._compute_concept_head_loss(batch)
        if self._scheme == "joint":
            return self._compute_label_loss(batch) + self.task.settings.joint_concept_weight * loss
        return loss

    def get_warmup_stages(self) -> list[HeadTrainingStage]:
        """From random weights, the joint loss barely fits the concepts in a short run."""
        stages = [
            HeadTrainingStage(self.concepts, self._compute_concept_head_loss),
            HeadTrainingStage(self.head, self._compute_label_loss),
        ]
        return stages if self._scheme == "joint" else []

    def get_second_stage(self) -> HeadTrainingStage | None:
        if self._scheme == "joint":
            return None
        return HeadTrainingStage(
            self.head, self._compute_label_loss, uses_features=self._scheme == "sequential"
        )

    def fit_statistics(self, load_batch: Callable[[], FeatureBatch]) -> None:
        """Use Koh's percentiles, widened to the median over the images with that concept label.

        A rare value's 95th percentile comes from an image without it, so an intervention that set
        it for "present" would lower the log odds.
        """
        if not self._uses_log_odds:
            return
        batch = load_batch()
        log_odds = self._compute_log_odds(batch.features)
        low, high = log_odds.quantile(torch.tensor(_INTERVENTION_PERCENTILES), 0)
        absent, present = (
            log_odds.where(batch.concept_labels == n, torch.nan).nanmedian(0)[0] for n in (0, 1)
        )
        self.extremes[:] = torch.stack([low.fmin(absent), high.fmax(present)])

    def infer(self, features: Tensor) -> BaselineOutput:
        bottleneck = self._compute_bottleneck(features)

        def classify(indices: Tensor, interventions: Tensor) -> Tensor:
            low, high = self.extremes
            logits: Tensor = self.head(fill_nan(bottleneck[indices], low.lerp(high, interventions)))
            return logits.softmax(1)

        return BaselineOutput(classify, self._compute_log_odds(features).sigmoid(), bottleneck)

    def _compute_concept_head_loss(self, batch: FeatureBatch) -> Tensor:
        return self.compute_concept_loss(self.concepts(batch.features), batch.concept_labels)

    def _compute_label_loss(self, batch: FeatureBatch) -> Tensor:
        # An independent head is validated on predicted concepts. Selected on the ground truth, it
        # would weight rare values so heavily that slight uncertainty about them flips the label.
        uses_ground_truth = self._scheme == "independent" and self.training
        inputs = (
            self.task.impute_priors(batch.concept_labels)
            if uses_ground_truth
            else self._compute_bottleneck(batch.features)
        )
        return cross_entropy(self.head(inputs), batch.labels)

    def _compute_log_odds(self, features: Tensor) -> Tensor:
        return self.task.concept_loss.compute_log_odds(self.concepts(features))

    def _compute_bottleneck(self, features: Tensor) -> Tensor:
        log_odds = self._compute_log_odds(features)
        if self._uses_log_odds:
            return log_odds
        probabilities = log_odds.sigmoid()
        if not self._hard:
            return probabilities
        # Straight-through estimator: a hard concept takes the gradient of its probability.
        hard_concepts = self.task.concept_loss.predict_hard_concepts(log_odds)
        return hard_concepts + (probabilities - probabilities.detach())
