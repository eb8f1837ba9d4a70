"""The zero-shot VLM baseline: the base model, without fine-tuning, answers concept questions.

Each image is encoded once, and each question is asked independently of the others. The replies form
a description, from which the label follows as it does for LangCBM.
"""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import AutoConfig, Cache

from langcbm.concepts.schema import Group, Schema, ValueDefinition
from langcbm.errors import LangCBMError
from langcbm.images.preprocessing import ImageSettings, Pixels, preprocess_image
from langcbm.vlm.backbone import Backbone
from langcbm.vlm.hardware import get_device
from langcbm.vlm.outputs import GroupLogits, VlmOutput, select_most_probable_values
from langcbm.vlm.trie import SentenceTrie
from langcbm.vlm.trie_forward import GroupLogitHead, forward_trie

ZERO_SHOT_PROMPT = "Look at the picture."
"""The backbone's prompt. Each question follows this text and the image, in the same user turn."""

_YES_NO_SCHEMA = Schema(
    groups={
        "reply": Group(
            kind="yes-no",
            values={"yes": ValueDefinition(sentence="Yes."), "no": ValueDefinition(sentence="No.")},
        )
    }
)


@dataclass(frozen=True, slots=True)
class ZeroShotQuestion:
    """One question about a group.

    Attributes:
        reply_schema: A schema of one group, whose sentences are the only allowed replies.
        value: In an any-of group, the value that the first reply affirms and the second denies.
    """

    group: str
    text: str
    reply_schema: Schema
    value: str | None = None


@dataclass(frozen=True, slots=True)
class _EncodedQuestion:
    question: ZeroShotQuestion
    token_ids: list[int]
    """From the start of the question to the start of the reply."""
    reply_trie: SentenceTrie
    head: GroupLogitHead


class ZeroShotReadout:
    """Resizes images to `image_size`, which must be the size that `backbone` was loaded with."""

    batch_size = 16

    def __init__(self, backbone: Backbone, schema: Schema, image_size: int) -> None:
        self._backbone = backbone
        self._schema = schema
        self._image_settings = ImageSettings(size=image_size)
        generation_prompt_ids = _encode_generation_prompt(backbone)
        self._shared_ids = backbone.prompt_ids[: -len(generation_prompt_ids)]
        self._questions = []
        for question in build_questions(schema):
            question_ids, reply_prefix_ids = backbone.encode_completions(
                [question.text, question.reply_schema.format_prefix([])]
            )
            token_ids = question_ids + generation_prompt_ids + reply_prefix_ids
            trie = SentenceTrie(backbone, question.reply_schema)
            head = GroupLogitHead(backbone, trie).to(backbone.model.device)
            self._questions.append(_EncodedQuestion(question, token_ids, trie, head))

    @torch.inference_mode()
    def describe_images(self, pixels: Pixels) -> list[VlmOutput]:
        backbone, device = self._backbone, self._backbone.model.device
        resized = np.stack(
            [preprocess_image(Image.fromarray(image), self._image_settings) for image in pixels]
        )
        image_tokens = backbone.encode_images(backbone.to_pixel_values(resized).to(device))
        shared_ids = torch.tensor([self._shared_ids] * len(pixels), device=device)
        embeddings = backbone.embed_inputs(shared_ids, image_tokens)
        cache = backbone.language_model(inputs_embeds=embeddings, use_cache=True).cache

        logits: list[defaultdict[str, dict[str, float]]] = [defaultdict(dict) for _ in pixels]
        for encoded in self._questions:
            question = encoded.question
            rows = self._compute_reply_logprobs(encoded, image_tokens, cache).tolist()
            for image_logits, reply_logprobs in zip(logits, rows, strict=True):
                image_logits[question.group] |= self._to_value_logits(question, reply_logprobs)
        return [self._build_output(dict(image_logits)) for image_logits in logits]

    def _compute_reply_logprobs(
        self, encoded: _EncodedQuestion, image_tokens: Tensor, cache: Cache
    ) -> Tensor:
        """Return (images, replies). `cache` holds the shared tokens, and is restored to that."""
        hidden_states = forward_trie(
            self._backbone,
            self._shared_ids + encoded.token_ids,
            [encoded.reply_trie],
            image_tokens,
            cache=cache,
            cached_length=len(self._shared_ids),
        )
        cache.crop(-len(encoded.token_ids + encoded.reply_trie.token_ids))
        group_logits: dict[str, Tensor] = encoded.head(hidden_states)
        (reply_logprobs,) = group_logits.values()
        return reply_logprobs

    def _to_value_logits(
        self, question: ZeroShotQuestion, reply_logprobs: list[float]
    ) -> dict[str, float]:
        if question.value is None:
            values = self._schema.groups[question.group].values
            return dict(zip(values, reply_logprobs, strict=True))
        yes_logprob, no_logprob = reply_logprobs
        return {question.value: yes_logprob - no_logprob}

    def _build_output(self, logits: GroupLogits) -> VlmOutput:
        values = select_most_probable_values(self._schema, logits)
        return VlmOutput(self._schema.format_description(values), logits=logits)


def load_zero_shot_readout(
    base_directory: Path, image_settings: ImageSettings, schema: Schema
) -> ZeroShotReadout:
    """Load the base model at its pretraining image size, or at `image_settings.size` if larger.

    Fine-tuning adapts a model to fewer image tokens, but the base model performs poorly with them.
    """
    try:
        native_size = AutoConfig.from_pretrained(base_directory).vision_config.image_size
    except (OSError, ValueError, AttributeError) as error:
        raise LangCBMError(f"Cannot use the base model in {base_directory}: {error}") from error
    image_size = max(image_settings.size, native_size)
    backbone = Backbone.load(base_directory, ZERO_SHOT_PROMPT, ImageSettings(size=image_size))
    backbone.model.to(get_device())
    return ZeroShotReadout(backbone, schema, image_size)


def build_questions(schema: Schema) -> list[ZeroShotQuestion]:
    """Build one multiple-choice question for each group, from the schema's sentences.

    Several values of an any-of group may apply, so it gets one yes/no question for each value.
    """
    questions = []
    for name, group in schema.groups.items():
        quoted_sentences = {
            concept.value: f'"{schema.join_statements([concept.sentence])}"'
            for concept in schema.concepts_by_group[name]
            if concept.value is not None
        }
        if group.is_multi_label:
            questions += [
                ZeroShotQuestion(
                    name, f"Is this true: {sentence} Answer yes or no.", _YES_NO_SCHEMA, value
                )
                for value, sentence in quoted_sentences.items()
            ]
        else:
            text = f"Which is true: {' or '.join(quoted_sentences.values())}?"
            reply_schema = Schema(list_lead=schema.list_lead, groups={name: group})
            questions.append(ZeroShotQuestion(name, text, reply_schema))
    return questions


def _encode_generation_prompt(backbone: Backbone) -> list[int]:
    """Return the chat template's tokens from the end of the user's content to the completion."""
    contents = "|".join(map(re.escape, [ZERO_SHOT_PROMPT, str(backbone.processor.image_token)]))
    generation_prompt = re.split(contents, backbone.chat_prompt)[-1]
    # Tokenization depends on the preceding text.
    prompt_ids, all_ids = backbone.processor.tokenizer(
        [ZERO_SHOT_PROMPT, ZERO_SHOT_PROMPT + generation_prompt], add_special_tokens=False
    )["input_ids"]
    return list(all_ids[len(prompt_ids) :])
