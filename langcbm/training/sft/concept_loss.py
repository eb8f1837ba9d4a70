"""The concept loss, log odds and hard predictions, from one logit for each concept value.

Values lie on the last axis. `concept_labels` holds 1, 0, or NaN where a group is not annotated.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid, one_hot, pad
from torch.nn.utils.rnn import pad_sequence

from langcbm.concepts.schema import Schema, get_group_slices

# The two columns that `_gather_competitor_logits` appends.
_ABSENT_COLUMN = -2  # logit 0: the only competitor of a value in an any-of group
_PADDING_COLUMN = -1  # logit -inf


class ConceptLoss(nn.Module):
    """Logit-adjusted cross-entropy: `balance` x log prior is added, which favours rare values.

    Attributes:
        exclusive: (values,): whether the value competes with the others of its group.
        priors: (values,): each value's smoothed frequency in the training set's `concept_labels`.
    """

    exclusive: Tensor
    priors: Tensor
    _competitors: Tensor  # (values, most competitors): column indices
    _membership: Tensor  # (values, groups): one-hot

    def __init__(self, schema: Schema, concept_labels: Tensor, balance: float) -> None:
        super().__init__()
        self._balance = balance
        competitor_lists, group_indices = [], []
        for group_index, (name, span) in enumerate(get_group_slices(schema).items()):
            columns = range(span.start, span.stop)
            competitor_lists += [
                torch.tensor([other for other in decision if other != column] or [_ABSENT_COLUMN])
                for decision in schema.groups[name].split_decisions(columns)
                for column in decision
            ]
            group_indices += [group_index] * len(columns)
        competitors = pad_sequence(
            competitor_lists, batch_first=True, padding_value=_PADDING_COLUMN
        )
        priors = (concept_labels.nansum(0) + 1) / (concept_labels.isfinite().sum(0) + 2)
        membership = one_hot(torch.tensor(group_indices)).float()
        self.register_buffer("exclusive", competitors[:, 0] >= 0, persistent=False)
        self.register_buffer("priors", priors)
        self.register_buffer("_competitors", competitors, persistent=False)
        self.register_buffer("_membership", membership, persistent=False)

    def forward(self, logits: Tensor, concept_labels: Tensor) -> Tensor:
        """Return one loss for each annotated group of each row, flattened."""
        adjusted = logits + self._balance * self._compute_prior_logits()
        present, absent = self.compute_log_probabilities(self.compute_log_odds(adjusted))
        losses = -torch.where(concept_labels == 1, present, absent)
        return self._sum_by_group(losses, concept_labels)

    def compute_distillation_loss(
        self, logits: Tensor, teacher_logits: Tensor, concept_labels: Tensor
    ) -> Tensor:
        """Return the squared error to `teacher_logits`, adjusted and laid out as in `forward`."""
        errors = logits + self._balance * self._compute_prior_logits() - teacher_logits
        # A softmax is invariant to a shift of all its logits, so each group's errors are centred.
        group_means = (errors[..., None] * self._membership).sum(-2) / self._membership.sum(0)
        centred = errors - group_means[..., self._membership.argmax(1)]
        losses = torch.where(self.exclusive, centred**2, errors**2 / 2)
        return self._sum_by_group(losses, concept_labels)

    def compute_binary_loss(self, logits: Tensor, concept_labels: Tensor) -> Tensor:
        """Return the binary cross-entropy of each annotated value, flattened, ignoring groups."""
        is_annotated = concept_labels.isfinite()
        adjusted = (logits + self._balance * self.priors.logit())[is_annotated]
        return -logsigmoid(torch.where(concept_labels[is_annotated] == 1, adjusted, -adjusted))

    def compute_initial_bias(self) -> Tensor:
        """Return the constant logits that minimize the loss."""
        return (1 - self._balance) * self._compute_prior_logits()

    def compute_log_odds(self, logits: Tensor) -> Tensor:
        """Their sigmoid is the softmax within a group, or a plain sigmoid in an any-of group."""
        return logits - self._gather_competitor_logits(logits).logsumexp(-1)

    def compute_log_probabilities(self, log_odds: Tensor) -> tuple[Tensor, Tensor]:
        """Return each value's term in its group's log probability, if present and if absent."""
        return logsigmoid(log_odds), logsigmoid(-log_odds) * ~self.exclusive

    def predict_hard_concepts(self, logits: Tensor) -> Tensor:
        """Return 1 for a group's argmax, or for each positive logit of an any-of group, else 0."""
        competitor_logits, value_logits = self._gather_competitor_logits(logits), logits[..., None]
        columns = torch.arange(len(self._competitors), device=logits.device)
        wins_tie = self._competitors > columns[:, None]
        wins = torch.where(
            wins_tie, value_logits >= competitor_logits, value_logits > competitor_logits
        )
        return wins.all(-1).float()

    def _sum_by_group(self, losses: Tensor, concept_labels: Tensor) -> Tensor:
        is_annotated = concept_labels.isfinite().float() @ self._membership > 0
        return (losses[..., None] * self._membership).sum(-2)[is_annotated]

    def _compute_prior_logits(self) -> Tensor:
        return torch.where(self.exclusive, self.priors.log(), self.priors.logit())

    def _gather_competitor_logits(self, logits: Tensor) -> Tensor:
        return pad(pad(logits, (0, 1)), (0, 1), value=-torch.inf)[..., self._competitors]
