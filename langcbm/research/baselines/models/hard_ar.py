"""The hard autoregressive concept bottleneck model of Havasi et al. (2022)."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear, one_hot

from langcbm.concepts.schema import Schema, get_group_slices
from langcbm.research.baselines.models.base import (
    BaselineModel,
    BaselineOutput,
    BaselineTask,
    FeatureBatch,
    HeadTrainingStage,
    fill_nan,
)

_PROJECTION_SIZE = 50
_HIDDEN_SIZE = 50
_CLASS_HIDDEN_SIZE = 200
_SAMPLE_COUNT = 200
_INFERENCE_BATCH_SIZE = 32


class HardAr(BaselineModel):
    """Each value is predicted from the image and the earlier values. The head's input is binary."""

    causal_mask: Tensor
    noise: Tensor
    """(samples, values), uniform. It is stored, so that inference is deterministic."""

    def __init__(self, task: BaselineTask) -> None:
        super().__init__(task)
        values, self._steps = task.value_count, _get_sampling_steps(task.schema)
        self.project = nn.Linear(task.feature_count, _PROJECTION_SIZE)
        self.from_image = nn.Linear(_PROJECTION_SIZE, values * _HIDDEN_SIZE)
        self.from_values = nn.Parameter(torch.zeros(values, _HIDDEN_SIZE, values))
        self.out = nn.Parameter(torch.randn(values, _HIDDEN_SIZE) / _HIDDEN_SIZE)
        self.bias = nn.Parameter(torch.zeros(values))
        self.head = nn.Sequential(
            nn.Linear(values, _CLASS_HIDDEN_SIZE),
            nn.ReLU(),
            nn.Linear(_CLASS_HIDDEN_SIZE, len(task.classes)),
        )
        starts = torch.tensor([s.start for s in self._steps for _ in range(s.start, s.stop)])
        self.register_buffer(
            "causal_mask", torch.arange(values) < starts[:, None, None], persistent=False
        )
        self.register_buffer("noise", torch.rand(_SAMPLE_COUNT, values).clamp_min(1e-9))

    def compute_loss(self, batch: FeatureBatch) -> Tensor:
        logits = self._compute_logits(
            self._project_features(batch.features),
            self.task.impute_priors(batch.concept_labels),
            slice(None),
        )
        return self.compute_concept_loss(logits, batch.concept_labels)

    def get_second_stage(self) -> HeadTrainingStage:
        def compute_label_loss(batch: FeatureBatch) -> Tensor:
            return cross_entropy(
                self.head(self.task.impute_priors(batch.concept_labels)), batch.labels
            )

        return HeadTrainingStage(self.head, compute_label_loss, uses_features=False)

    def infer(self, features: Tensor) -> BaselineOutput:
        def classify(indices: Tensor, interventions: Tensor) -> Tensor:
            """Weight each sample by its likelihood of the intervened values."""
            samples, log_odds = self._sample_concepts(features[indices], interventions)
            present, absent = self.task.concept_loss.compute_log_probabilities(log_odds)
            weights = (
                present * (interventions == 1)[:, None] + absent * (interventions == 0)[:, None]
            ).sum(2)
            probabilities: Tensor = self.head(samples).softmax(2)
            return (probabilities * weights.softmax(1)[..., None]).sum(1)

        no_interventions = torch.full((1, self.task.value_count), torch.nan)
        chunks = (
            self._sample_concepts(chunk, no_interventions)
            for chunk in features.split(_INFERENCE_BATCH_SIZE)
        )
        means = [(log_odds.sigmoid().mean(1), samples.mean(1)) for samples, log_odds in chunks]
        return BaselineOutput(classify, *map(torch.cat, zip(*means, strict=True)))

    def _project_features(self, features: Tensor) -> Tensor:
        image_hidden: Tensor = self.from_image(self.project(features)).unflatten(
            -1, (-1, _HIDDEN_SIZE)
        )
        return image_hidden

    def _compute_logits(self, image_hidden: Tensor, values: Tensor, columns: slice) -> Tensor:
        weights = (self.from_values[columns] * self.causal_mask[columns]).flatten(0, 1)
        inputs = slice(columns.stop)
        value_hidden = linear(2 * values[..., inputs] - 1, weights[:, inputs])
        hidden: Tensor = (
            value_hidden.unflatten(-1, (-1, _HIDDEN_SIZE)) + image_hidden[..., columns, :]
        )
        return (hidden.relu() * self.out[columns]).sum(-1) + self.bias[columns]

    def _sample_concepts(self, features: Tensor, interventions: Tensor) -> tuple[Tensor, Tensor]:
        """Return ancestral samples, and each value's log odds in each sample.

        An intervened value is clamped at its step, so that later values are conditioned on it.
        """
        image_hidden = self._project_features(features)[:, None]
        samples, logits = torch.zeros(2, len(features), _SAMPLE_COUNT, self.task.value_count)
        for step in self._steps:
            step_logits = logits[..., step] = self._compute_logits(image_hidden, samples, step)
            noise, size = self.noise[:, step], step.stop - step.start
            if size == 1:
                sampled = step_logits.sigmoid() > noise
            else:  # the Gumbel-max trick
                sampled = one_hot((step_logits - (-noise.log()).log()).argmax(2), size)
            samples[..., step] = fill_nan(sampled.float(), interventions[:, None, step])
        return samples, self.task.concept_loss.compute_log_odds(logits)


def _get_sampling_steps(schema: Schema) -> list[slice]:
    """Return the columns sampled at each step: one value of an any-of group, or a whole group."""
    return [
        slice(columns[0], columns[-1] + 1)
        for name, span in get_group_slices(schema).items()
        for columns in schema.groups[name].split_decisions(range(span.start, span.stop))
    ]
