"""The one-pass readout: every group's value and probability from a single forward pass."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import DynamicCache

from langcbm.concepts.schema import Annotation, Schema
from langcbm.images.preprocessing import Pixels
from langcbm.vlm.backbone import Backbone
from langcbm.vlm.outputs import VlmOutput, select_most_probable_values
from langcbm.vlm.trie import SentenceTrie
from langcbm.vlm.trie_forward import GroupLogitHead, forward_trie

ONE_PASS_BATCH_SIZE = 16


class OnePassReadout:
    def __init__(
        self, backbone: Backbone, schema: Schema, *, batch_size: int = ONE_PASS_BATCH_SIZE
    ) -> None:
        self.batch_size = batch_size
        self._backbone = backbone
        self._schema = schema
        self._trie = SentenceTrie(backbone, schema)
        self._head = GroupLogitHead(backbone, self._trie).to(backbone.model.device)
        self._cached_length = backbone.prompt_ids.index(backbone.model.config.image_token_id)
        self._cache = _PrefixCache(backbone, backbone.prompt_ids[: self._cached_length])

    @torch.inference_mode()
    def describe_images(
        self, pixels: Pixels, fixed_values: Annotation | None = None
    ) -> list[VlmOutput]:
        """The groups in `fixed_values` keep those values. The others are conditioned on them."""
        backbone, fixed_values = self._backbone, fixed_values or {}
        fixed_text = self._schema.format_prefix(
            [concept.sentence for concept in self._schema.get_stated_concepts(fixed_values)]
        )
        pixel_values = backbone.to_pixel_values(pixels).to(backbone.model.device)
        image_tokens = backbone.encode_images(pixel_values)
        hidden_states = forward_trie(
            backbone,
            backbone.prompt_ids + backbone.encode_completions([fixed_text])[0],
            [self._trie],
            image_tokens,
            cache=self._cache,
            cached_length=self._cached_length,
        )
        batch_logits = {
            name: logits.tolist()
            for name, logits in self._head(hidden_states).items()
            if name not in fixed_values
        }
        return [
            self._build_output(
                {name: rows[index] for name, rows in batch_logits.items()}, fixed_values, embedding
            )
            for index, embedding in enumerate(image_tokens.float().mean(1).cpu().numpy())
        ]

    def _build_output(
        self,
        group_logits: Mapping[str, list[float]],
        fixed_values: Annotation,
        embedding: NDArray[np.float32],
    ) -> VlmOutput:
        logits = {
            name: dict(zip(self._schema.groups[name].values, row, strict=True))
            for name, row in group_logits.items()
        }
        values = {**fixed_values, **select_most_probable_values(self._schema, logits)}
        return VlmOutput(
            self._schema.format_description(values), logits=logits, embedding=embedding
        )


class _PrefixCache(DynamicCache):
    """The keys and values of the tokens before the image, which are the same for every image."""

    @torch.inference_mode()
    def __init__(self, backbone: Backbone, token_ids: list[int]) -> None:
        super().__init__()
        input_ids = torch.tensor([token_ids], device=backbone.model.device)
        output = backbone.language_model(input_ids, use_cache=True)
        self.layers = self._prefix_layers = output.cache.layers

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Prepend the prefix's keys and values. Unlike other caches, store nothing."""
        prefix, shape = self._prefix_layers[layer_idx], (len(key_states), -1, -1, -1)
        return (
            torch.cat([prefix.keys.expand(shape), key_states], dim=2),
            torch.cat([prefix.values.expand(shape), value_states], dim=2),
        )
