"""The paper's readout: the VLM generates its description by greedy decoding."""

from functools import cache

import numpy as np
import torch
from tokenizers.decoders import DecodeStream
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList

from langcbm.concepts.schema import Schema
from langcbm.images.preprocessing import Pixels
from langcbm.vlm.backbone import Backbone, compute_token_limit
from langcbm.vlm.canaries import CANARY_COUNT, CANARY_TOKEN_COUNT, Canaries, create_canary_image
from langcbm.vlm.hardware import get_memory_budget_bytes
from langcbm.vlm.logprobs import LogprobParser
from langcbm.vlm.outputs import TOP_LOGPROB_COUNT, Generation, Token, VlmOutput

_PREFERRED_BATCH_SIZE = 64

_Candidates = list[tuple[int, float]]
"""The most probable tokens of one decoding step, as ids and log probabilities."""


class GenerateReadout:
    output_logits = True
    """If False, no log probabilities are recorded, and this is a plain call of `generate`."""

    def __init__(
        self,
        backbone: Backbone,
        schema: Schema,
        max_tokens: int | None = None,
        *,
        batch_size: int | None = None,
    ) -> None:
        self._backbone = backbone
        self._logprob_parser = LogprobParser(schema)
        self._decode_token = cache(backbone.processor.tokenizer.decode)
        self._max_tokens = max_tokens or compute_token_limit(backbone, schema)
        self.max_batch_size = _compute_max_batch_size(backbone, self._max_tokens)
        self.batch_size = batch_size or compute_default_batch_size(backbone, schema, max_tokens)

    def describe_images(self, pixels: Pixels) -> list[VlmOutput]:
        generations = self.generate(pixels, self._max_tokens)
        return [self._logprob_parser.parse_generation(generation) for generation in generations]

    def record_canaries(self, image_size: int) -> Canaries:
        pixels = np.stack([create_canary_image(seed, image_size) for seed in range(CANARY_COUNT)])
        generations: list[Generation] = []
        for start in range(0, len(pixels), self.batch_size):
            generations += self.generate(
                pixels[start : start + self.batch_size], CANARY_TOKEN_COUNT
            )
        eos_token = self._decode_token(self._backbone.eos_token_id)
        return Canaries.from_generations(generations, self._max_tokens, eos_token)

    @torch.inference_mode()
    def generate(self, pixels: Pixels, max_tokens: int) -> list[Generation]:
        backbone, device = self._backbone, self._backbone.model.device
        # Every row has the same prompt, so no padding is needed.
        prompt_ids = torch.tensor([backbone.prompt_ids] * len(pixels), device=device)
        recorder = _TopLogprobRecorder()
        completions = backbone.model.generate(
            input_ids=prompt_ids,
            attention_mask=torch.ones_like(prompt_ids),
            pixel_values=backbone.to_pixel_values(pixels).to(device),
            do_sample=False,
            repetition_penalty=1.0,
            max_new_tokens=max_tokens,
            eos_token_id=backbone.eos_token_id,
            pad_token_id=backbone.eos_token_id,
            logits_processor=LogitsProcessorList([recorder] if self.output_logits else []),
        )[:, prompt_ids.shape[1] :].tolist()
        texts = backbone.processor.tokenizer.batch_decode(completions, skip_special_tokens=True)
        return [
            Generation(
                text,
                backbone.eos_token_id in token_ids,
                self._build_tokens(token_ids, recorder.get_candidates(row_index)),
                len(backbone.prompt_ids),
            )
            for row_index, (text, token_ids) in enumerate(zip(texts, completions, strict=True))
        ]

    def _build_tokens(self, token_ids: list[int], steps: list[_Candidates]) -> list[Token]:
        """As in vLLM, a character that spans several tokens is the text of the last of them."""
        stream, tokens = DecodeStream(skip_special_tokens=False), []
        tokenizer = self._backbone.processor.tokenizer.backend_tokenizer
        for chosen_id, candidates in zip(token_ids, steps, strict=False):
            alternatives = [
                (self._decode_token(token_id), logprob)
                for token_id, logprob in candidates
                if token_id != chosen_id
            ]
            text = stream.step(tokenizer, chosen_id) or ""
            tokens.append(Token(text, candidates[0][1], alternatives))
            if chosen_id == self._backbone.eos_token_id:
                break
        return tokens


def compute_default_batch_size(
    backbone: Backbone, schema: Schema, max_tokens: int | None = None
) -> int:
    max_tokens = max_tokens or compute_token_limit(backbone, schema)
    return min(_PREFERRED_BATCH_SIZE, _compute_max_batch_size(backbone, max_tokens))


def _compute_max_batch_size(backbone: Backbone, max_tokens: int) -> int:
    """Return the largest batch whose key-value cache fits in the memory budget."""
    config = backbone.model.config.get_text_config()
    key_size = config.hidden_size * config.num_key_value_heads // config.num_attention_heads
    token_bytes = 2 * config.num_hidden_layers * key_size * backbone.model.dtype.itemsize
    row_bytes: int = token_bytes * (len(backbone.prompt_ids) + max_tokens)
    return max(1, get_memory_budget_bytes() // row_bytes)


class _TopLogprobRecorder(LogitsProcessor):
    """Keeps each step's most probable tokens. `output_scores` would keep the whole vocabulary."""

    def __init__(self) -> None:
        self._token_ids: list[Tensor] = []
        self._logprobs: list[Tensor] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        top = scores.topk(TOP_LOGPROB_COUNT)
        self._token_ids.append(top.indices)
        self._logprobs.append(top.values - scores.logsumexp(-1, keepdim=True))
        return scores

    def get_candidates(self, row_index: int) -> list[_Candidates]:
        return [
            list(zip(token_ids[row_index].tolist(), logprobs[row_index].tolist(), strict=True))
            for token_ids, logprobs in zip(self._token_ids, self._logprobs, strict=True)
        ]
