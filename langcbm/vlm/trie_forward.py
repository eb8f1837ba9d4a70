"""The token trie on torch: its forward pass, and the head that turns it into group logits.

The one-pass readout, SFT, GRPO and the zero-shot baseline all use this forward pass.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from langcbm.vlm.backbone import Backbone
from langcbm.vlm.trie import SentenceTrie, TokenTrie

_PADDING_TOKEN_ID = 0  # any id would do, since nothing attends to padding


def forward_trie(
    backbone: Backbone,
    prefix_ids: Sequence[int],
    tries: Sequence[TokenTrie],
    image_tokens: Tensor,
    *,
    cache: Cache | None = None,
    cached_length: int = 0,
    forward: Callable[..., Tensor] | None = None,
) -> Tensor:
    """Run the language model on `prefix_ids` followed by a trie, in one row for each image.

    Args:
        backbone: The model.
        prefix_ids: The prompt with its image placeholders, and any text that follows it.
        tries: One trie for all images, or one for each image. Smaller tries are padded.
        image_tokens: (images, tokens, hidden), from `Backbone.encode_images`.
        cache: The keys and values of `prefix_ids[:cached_length]`.
        cached_length: How many tokens of the prefix are in `cache`, and so are not run again.
        forward: Called instead of the language model, with `inputs_embeds`, `position_ids` and
            `attention_mask`. A trainer passes this to run through its distributed wrapper.

    Returns:
        The last hidden states, or else the outputs of `forward`, at the root and at each node:
        (images, 1 + nodes, features).
    """
    device, dtype = image_tokens.device, backbone.model.dtype
    node_count = max(len(trie.token_ids) for trie in tries)
    uncached_ids = prefix_ids[cached_length:]
    rows = [
        [*uncached_ids, *trie.token_ids, *[_PADDING_TOKEN_ID] * (node_count - len(trie.token_ids))]
        for trie in tries
    ]
    input_ids = torch.tensor(rows, device=device).expand(len(image_tokens), -1)
    layouts = [trie.build_attention_mask(len(prefix_ids), node_count) for trie in tries]
    position_ids, mask = (
        torch.from_numpy(np.stack(arrays)[:, cached_length:]).to(device)
        for arrays in zip(*layouts, strict=True)
    )
    # An additive mask, because eager attention would add a boolean one as 0 and 1.
    bias = torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, torch.finfo(dtype).min)
    inputs = {
        # A sampled completion may contain the image placeholder's id.
        "inputs_embeds": backbone.embed_inputs(input_ids, image_tokens, len(uncached_ids)),
        "position_ids": position_ids,
        "attention_mask": bias[:, None],
    }
    outputs: Tensor = (
        forward(**inputs)
        if forward
        else backbone.language_model(**inputs, cache=cache).last_hidden_state
    )
    return outputs[:, -(1 + node_count) :]


class GroupLogitHead(torch.nn.Module):
    """Computes each group's logits from the hidden states of a `SentenceTrie`."""

    branch_nodes: Tensor  # (branches,)
    choice_branches: Tensor  # (choices,)
    choice_weight: Tensor  # (choices, hidden): the output layer's rows for the allowed tokens
    branch_choice_mask: Tensor  # (branches, choices)
    choice_sentences: Tensor  # (choices, sentences): 1 where the sentence makes the choice

    def __init__(self, backbone: Backbone, trie: SentenceTrie) -> None:
        super().__init__()
        self._schema = trie.schema
        choice_branches = torch.tensor(trie.choice_branches)
        output_weight = backbone.model.get_output_embeddings().weight.detach()
        for name, tensor in {
            "branch_nodes": torch.tensor(trie.branch_nodes),
            "choice_branches": choice_branches,
            "choice_weight": output_weight[trie.choice_token_ids].float(),
            "branch_choice_mask": torch.arange(len(trie.branch_nodes))[:, None] == choice_branches,
            "choice_sentences": torch.tensor(trie.sentence_choices).T.float(),
        }.items():
            self.register_buffer(name, tensor, persistent=False)

    def forward(self, hidden_states: Tensor) -> dict[str, Tensor]:
        """Map the result of `forward_trie`, (images, 1 + nodes, hidden), to logits.

        Returns:
            For each group, (images, values): in an any-of group each value's log odds against the
            "none" sentence, and in other groups log probabilities.
        """
        with torch.autocast(hidden_states.device.type, enabled=False):
            states = hidden_states[:, self.branch_nodes].float()[:, self.choice_branches]
            logits = (states * self.choice_weight).sum(-1)
            branch_logits = logits[:, None].masked_fill(~self.branch_choice_mask, -torch.inf)
            logprobs = logits - branch_logits.logsumexp(-1)[:, self.choice_branches]
            sentence_scores = logprobs @ self.choice_sentences
        group_sizes = [len(concepts) for concepts in self._schema.concepts_by_group.values()]
        return {
            name: scores[:, :-1] - scores[:, -1:]
            if group.is_multi_label
            else scores.log_softmax(-1)
            for (name, group), scores in zip(
                self._schema.groups.items(), sentence_scores.split(group_sizes, dim=1), strict=True
            )
        }
