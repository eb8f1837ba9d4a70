"""The black box: a linear layer from the features to the class."""

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from langcbm.research.baselines.models.base import (
    BaselineModel,
    BaselineOutput,
    BaselineTask,
    FeatureBatch,
)


class BlackBox(BaselineModel):
    def __init__(self, task: BaselineTask) -> None:
        super().__init__(task)
        self.head = nn.Linear(task.feature_count, len(task.classes))

    def compute_loss(self, batch: FeatureBatch) -> Tensor:
        return cross_entropy(self.head(batch.features), batch.labels)

    def infer(self, features: Tensor) -> BaselineOutput:
        probabilities = self.head(features).softmax(1)
        return BaselineOutput(lambda indices, _: probabilities[indices])
