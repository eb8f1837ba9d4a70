"""The concept embedding model of Zarlenga et al. (2022)."""

from torch import Tensor, nn
from torch.nn.functional import cross_entropy, leaky_relu

from langcbm.research.baselines.models.base import (
    BaselineModel,
    BaselineOutput,
    BaselineTask,
    FeatureBatch,
    fill_nan,
)

_EMBEDDING_SIZE = 16
_INTERVENTION_PROBABILITY = 0.25


class Cem(BaselineModel):
    """Each value has a negative and a positive embedding, mixed by its probability."""

    def __init__(self, task: BaselineTask) -> None:
        super().__init__(task)
        self.embed = nn.Linear(task.feature_count, task.value_count * 2 * _EMBEDDING_SIZE)
        self.score = nn.Linear(2 * _EMBEDDING_SIZE, 1)
        self.head = nn.Linear(task.value_count * _EMBEDDING_SIZE, len(task.classes))

    def compute_loss(self, batch: FeatureBatch) -> Tensor:
        pairs, logits, probabilities = self._embed_concepts(batch.features)
        interventions = self.sample_interventions(batch.concept_labels, _INTERVENTION_PROBABILITY)
        embeddings = _mix_embeddings(pairs, fill_nan(probabilities, interventions))
        weight = self.task.settings.cem_concept_weight / self.task.value_count
        concept_loss = self.compute_concept_loss(logits, batch.concept_labels)
        return cross_entropy(self.head(embeddings), batch.labels) + weight * concept_loss

    def infer(self, features: Tensor) -> BaselineOutput:
        pairs, _, probabilities = self._embed_concepts(features)

        def classify(indices: Tensor, interventions: Tensor) -> Tensor:
            embeddings = _mix_embeddings(
                pairs[indices], fill_nan(probabilities[indices], interventions)
            )
            logits: Tensor = self.head(embeddings)
            return logits.softmax(1)

        return BaselineOutput(classify, probabilities, _mix_embeddings(pairs, probabilities))

    def _embed_concepts(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the embedding pairs (images, values, 2 x size), logits and probabilities."""
        pairs = leaky_relu(self.embed(features)).unflatten(1, (-1, 2 * _EMBEDDING_SIZE))
        logits = self.score(pairs)[..., 0]
        return pairs, logits, self.task.concept_loss.compute_log_odds(logits).sigmoid()


def _mix_embeddings(pairs: Tensor, probabilities: Tensor) -> Tensor:
    negative, positive = pairs.chunk(2, dim=2)
    return negative.lerp(positive, probabilities[..., None]).flatten(1)
