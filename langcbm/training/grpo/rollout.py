"""GRPO's rollout: sample completions for each image, reward them, and compute their logprobs.

The completions of one image share the computation of the image, the prompt and any common prefix,
both in sampling and in the forward and backward passes.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from langcbm.bottleneck.extractor import Extractor
from langcbm.errors import LangCBMError
from langcbm.training.grpo.reward import compute_rewards
from langcbm.training.settings import GrpoSettings
from langcbm.training.sft.batches import SftCollator
from langcbm.vlm.backbone import Backbone
from langcbm.vlm.outputs import VlmOutput
from langcbm.vlm.trie import TokenTrie
from langcbm.vlm.trie_forward import forward_trie

CompletionIds = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class RolloutSample:
    target_index: int
    """The index in the collator's targets, which is the same for all samples of one image."""
    pixel_values: Tensor
    completion_ids: CompletionIds
    vlm_output: VlmOutput
    reward: int
    target_text: str


@dataclass(frozen=True)
class Rollout:
    collator: SftCollator
    """SFT's collator, so that both stages preprocess an image identically."""
    extractor: Extractor
    settings: GrpoSettings
    max_tokens: int

    def __call__(self, target_indices: Sequence[int]) -> list[RolloutSample]:
        """Return `settings.generations` consecutive samples for each of `target_indices`."""
        collator, backbone = self.collator, self.collator.backbone
        targets = [collator.targets[index] for index in target_indices]
        pixel_values = collator.load_pixel_values(targets).to(backbone.model.device)
        completions = sample_completions(backbone, pixel_values, self.settings, self.max_tokens)
        texts = backbone.processor.tokenizer.batch_decode(completions, skip_special_tokens=True)
        vlm_outputs = [
            VlmOutput(text.strip(), finished=completion[-1] == backbone.eos_token_id)
            for text, completion in zip(texts, completions, strict=True)
        ]
        rows = [row for row in range(len(targets)) for _ in range(self.settings.generations)]
        annotations = [collator.examples[targets[row].id].annotation for row in rows]
        # The judge runs in its own dtype.
        with torch.autocast(pixel_values.device.type, enabled=False):
            rewards = compute_rewards(collator.schema, self.extractor, vlm_outputs, annotations)
        return [
            RolloutSample(
                target_indices[row],
                pixel_values[row],
                tuple(completion),
                vlm_output,
                reward,
                targets[row].text,
            )
            for row, completion, vlm_output, reward in zip(
                rows, completions, vlm_outputs, rewards, strict=True
            )
        ]


@torch.no_grad()
def sample_completions(
    backbone: Backbone, pixel_values: Tensor, settings: GrpoSettings, max_tokens: int
) -> list[list[int]]:
    """Return `settings.generations` consecutive completions for each image.

    A finished completion ends in the EOS token. Completions that are equal so far occupy one row of
    the batch, which is duplicated where they diverge.
    """
    language_model, device = backbone.language_model, pixel_values.device
    prompt_ids = torch.tensor([backbone.prompt_ids] * len(pixel_values), device=device)
    embeddings = backbone.embed_inputs(prompt_ids, backbone.encode_images(pixel_values))
    rows = torch.arange(len(prompt_ids), device=device).repeat_interleave(settings.generations)
    completions: list[list[int]] = [[] for _ in rows]
    unfinished, cache = completions, None
    for _ in range(max_tokens):
        output = language_model(inputs_embeds=embeddings, cache=cache, use_cache=True)
        logits = backbone.model.get_output_embeddings()(output.last_hidden_state[:, -1])
        weights, candidate_ids = filter_top_p(logits, settings.temperature, settings.top_p)
        token_ids = candidate_ids[rows, weights[rows].multinomial(1)[:, 0]]
        for completion, token_id in zip(unfinished, token_ids.tolist(), strict=True):
            completion.append(token_id)
        unfinished = [ids for ids in unfinished if ids[-1] != backbone.eos_token_id]
        if not unfinished:
            break
        row_token_pairs = torch.stack([rows, token_ids], dim=1)[token_ids != backbone.eos_token_id]
        unique_pairs, rows = row_token_pairs.unique(dim=0, return_inverse=True)
        cache = output.cache
        cache.batch_select_indices(unique_pairs[:, 0])
        embeddings = language_model.get_input_embeddings()(unique_pairs[:, 1:])
    return completions


def filter_top_p(logits: Tensor, temperature: float, top_p: float) -> tuple[Tensor, Tensor]:
    """Map (rows, vocabulary) to the weights and ids, (rows, k), of each row's top-p nucleus.

    Tokens below (1 - top_p) / vocabulary sum to at most 1 - top_p, so they are not sorted.
    """
    probabilities = (logits.float() / temperature).softmax(dim=1)
    candidate_counts = (probabilities > (1 - top_p) / logits.shape[1]).sum(dim=1)
    if not candidate_counts.all():
        raise LangCBMError("The model's output is no longer finite. Lower `grpo.learning_rate`.")
    weights, token_ids = probabilities.topk(int(candidate_counts.max()))
    return weights * (weights.cumsum(dim=1) - weights < top_p), token_ids


def compute_completion_log_probs(
    model: torch.nn.Module,
    backbone: Backbone,
    pixel_values: Tensor,
    completions: Sequence[tuple[int, CompletionIds]],
    temperature: float,
) -> Tensor:
    """Return (completions, max length) log probabilities, arbitrary past a completion's end.

    Args:
        model: The trainer's wrapper of the backbone, which synchronizes gradients across GPUs.
        backbone: The model inside that wrapper.
        pixel_values: One row for each image.
        completions: For each completion, its image's row and its token ids.
        temperature: The temperature at which they were sampled.
    """
    # A completion's last token predicts nothing, so it is not in the trie.
    tries = [
        TokenTrie(ids[:-1] for row, ids in completions if row == image_row)
        for image_row in range(len(pixel_values))
    ]
    logit_count = 1 + max(len(trie.token_ids) for trie in tries)
    logits = forward_trie(
        backbone,
        backbone.prompt_ids,
        tries,
        backbone.encode_images(pixel_values),
        forward=lambda **inputs: (
            model(**inputs, use_cache=False, logits_to_keep=logit_count).logits
        ),
    )
    return (logits.float() / temperature).log_softmax(dim=-1)[
        torch.tensor([[row] for row, _ in completions]),
        _pad_rows(tries[row].find_nodes(ids[:-1]) for row, ids in completions),
        _pad_rows(ids for _, ids in completions),
    ]


def _pad_rows(rows: Iterable[Sequence[int]]) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
