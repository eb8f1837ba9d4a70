"""The SFT loss in the token trie layout, which the one-pass readout uses.

In the trie, no gradient is spent on predicting the order of sentences. A fraction of each batch is
also trained on its whole description, which keeps the adapter able to generate.
"""

import math
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from langcbm.concepts.schema import Schema
from langcbm.training.sft.batches import IGNORE_INDEX
from langcbm.training.sft.concept_loss import ConceptLoss
from langcbm.training.sft.config import SftSettings
from langcbm.training.sft.probe import ProbedVisionEncoder
from langcbm.vlm.backbone import Backbone
from langcbm.vlm.trie import SentenceTrie
from langcbm.vlm.trie_forward import GroupLogitHead, forward_trie

_TEACHER_LOGIT_SCALE = 1.5  # the probe's logits are underconfident
_DISTILLATION_WEIGHT = 0.4


class OnePassLoss:
    """With a `teacher`, the fraction `probe_share` of the concept loss distills its probe's logits.

    Hard labels locate a decision boundary only through the few images near it, whereas the probe's
    logits give a signal for every image.
    """

    def __init__(
        self,
        backbone: Backbone,
        schema: Schema,
        concept_loss: ConceptLoss,
        settings: SftSettings,
        teacher: ProbedVisionEncoder | None,
    ) -> None:
        self._backbone, self._concept_loss = backbone, concept_loss
        self._settings, self._teacher = settings, teacher
        self._trie = SentenceTrie(backbone, schema)
        self._head = GroupLogitHead(backbone, self._trie)
        self._prefix_ids = (
            backbone.prompt_ids + backbone.encode_completions([schema.format_prefix([])])[0]
        )

    def __call__(self, model: torch.nn.Module, batch: Mapping[str, Tensor]) -> Tensor:
        """Return the mean loss over annotated groups, plus the losses that preserve generation."""
        if self._teacher:
            image_tokens, teacher_logits = self._teacher.encode_with_logits(batch["pixel_values"])
        else:
            image_tokens, teacher_logits = self._backbone.encode_images(batch["pixel_values"]), None
        forward = partial(self._compute_hidden_states, model)
        hidden_states = forward_trie(
            self._backbone, self._prefix_ids, [self._trie], image_tokens, forward=forward
        )
        loss = self._compute_concept_loss(hidden_states, batch["concept_labels"], teacher_logits)
        if row_count := math.ceil(len(image_tokens) * self._settings.description_share):
            input_ids, labels = batch["input_ids"][:row_count], batch["labels"][:row_count]
            loss = loss + self._compute_description_loss(
                model, image_tokens[:row_count], input_ids, labels
            )
            loss = loss + self._compute_invalid_token_loss(hidden_states[:row_count])
        return loss

    def _compute_concept_loss(
        self, hidden_states: Tensor, concept_labels: Tensor, teacher_logits: Tensor | None
    ) -> Tensor:
        group_logits = self._head.to(hidden_states.device)(hidden_states)
        logits = torch.cat([*group_logits.values()], dim=1)
        concept_loss = self._concept_loss.to(logits.device)
        loss: Tensor = concept_loss(logits, concept_labels).mean()
        if teacher_logits is None:
            return loss
        distillation_loss = concept_loss.compute_distillation_loss(
            logits, _TEACHER_LOGIT_SCALE * teacher_logits, concept_labels
        ).mean()
        return loss.lerp(_DISTILLATION_WEIGHT * distillation_loss, self._settings.probe_share)

    def _compute_invalid_token_loss(self, hidden_states: Tensor) -> Tensor:
        """Penalize probability on tokens outside the trie, which the concept loss ignores."""
        output_layer = self._backbone.model.get_output_embeddings()
        logprobs = output_layer(hidden_states).float().log_softmax(-1)
        nodes = zip(logprobs.unbind(1), self._trie.allowed_token_ids, strict=True)
        return -torch.stack([node[:, allowed].logsumexp(-1) for node, allowed in nodes]).mean()

    def _compute_description_loss(
        self, model: torch.nn.Module, image_tokens: Tensor, input_ids: Tensor, labels: Tensor
    ) -> Tensor:
        prompt_length = len(self._backbone.prompt_ids)
        embeddings = self._backbone.embed_inputs(input_ids[:, :-1], image_tokens)
        hidden_states = self._compute_hidden_states(model, embeddings)[:, prompt_length - 1 :]
        logits = self._backbone.model.get_output_embeddings()(hidden_states.flatten(0, 1))
        targets = labels[:, prompt_length:].flatten()
        return functional.cross_entropy(logits.float(), targets, ignore_index=IGNORE_INDEX)

    def _compute_hidden_states(
        self, model: torch.nn.Module, inputs_embeds: Tensor, **attention_inputs: Tensor
    ) -> Tensor:
        """Run through `model`, the trainer's wrapper, which synchronizes gradients across GPUs."""
        outputs = []
        language_model = self._backbone.language_model
        with language_model.register_forward_hook(lambda _, inputs, output: outputs.append(output)):
            model(
                inputs_embeds=inputs_embeds,
                use_cache=False,
                # No logits: each loss computes the few that it needs.
                logits_to_keep=inputs_embeds.new_empty(0, dtype=torch.long),
                **attention_inputs,
            )
        hidden_states: Tensor = outputs[0].last_hidden_state
        return hidden_states
