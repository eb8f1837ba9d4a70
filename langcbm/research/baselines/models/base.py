"""The interface of a trained baseline, and the types that it takes and returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from langcbm.concepts.schema import Schema
from langcbm.research.baselines.settings import BaselineSettings
from langcbm.training.sft.concept_loss import ConceptLoss


@dataclass(frozen=True)
class FeatureBatch:
    """The features, concept labels and class indices of a set of images."""

    features: Tensor
    concept_labels: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Tensor | slice) -> Self:
        return type(self)(self.features[index], self.concept_labels[index], self.labels[index])


LossFunction = Callable[[FeatureBatch], Tensor]


@dataclass(frozen=True)
class BaselineTask:
    schema: Schema
    classes: Sequence[str]
    feature_count: int
    concept_loss: ConceptLoss
    settings: BaselineSettings

    @property
    def value_count(self) -> int:
        return len(self.concept_loss.priors)

    def impute_priors(self, concept_labels: Tensor) -> Tensor:
        """Replace the NaN of each unannotated group by its values' priors."""
        return fill_nan(self.concept_loss.priors, concept_labels)


@dataclass(frozen=True)
class BaselineOutput:
    """The result of inference on a batch. A model without concepts has only `classify`."""

    classify: Callable[[Tensor, Tensor], Tensor]
    """Maps image indices and their interventions (NaN for none) to class probabilities."""
    concept_probabilities: Tensor | None = None
    bottleneck: Tensor | None = None


@dataclass(frozen=True)
class HeadTrainingStage:
    """A submodule that is trained alone, with the vision encoder and the other modules frozen."""

    module: nn.Module
    loss_function: LossFunction
    uses_features: bool = True
    """False if it is trained on annotations alone."""


class BaselineModel(nn.Module):
    def __init__(self, task: BaselineTask) -> None:
        super().__init__()
        self.task = task

    def compute_loss(self, batch: FeatureBatch) -> Tensor:
        """Return the loss that also trains the vision encoder."""
        raise NotImplementedError

    def get_warmup_stages(self) -> list[HeadTrainingStage]:
        """Return the stages that initialize submodules before joint training."""
        return []

    def get_second_stage(self) -> HeadTrainingStage | None:
        """Return the stage that runs after the vision encoder is trained."""
        return None

    def fit_statistics(self, load_batch: Callable[[], FeatureBatch]) -> None:
        """Record statistics of training images. They are encoded only if `load_batch` is called."""

    def infer(self, features: Tensor) -> BaselineOutput:
        raise NotImplementedError

    def compute_concept_loss(self, logits: Tensor, concept_labels: Tensor) -> Tensor:
        """Summed over each image's annotated groups, and averaged over the images."""
        losses: Tensor = self.task.concept_loss(logits, concept_labels)
        return losses.sum() / len(concept_labels)

    def sample_interventions(self, concept_labels: Tensor, probability: float) -> Tensor:
        """Sample training-time interventions, NaN elsewhere. In evaluation mode all are NaN."""
        is_skipped = torch.rand_like(concept_labels) >= probability * self.training
        return concept_labels.masked_fill(is_skipped, torch.nan)


def fill_nan(fallback: Tensor, values: Tensor) -> Tensor:
    """Return `values`, with `fallback` where they are NaN."""
    return torch.where(values.isnan(), fallback, values)
