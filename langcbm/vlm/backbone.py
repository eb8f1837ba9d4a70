"""A base VLM with its prompt, and the only code that builds the VLM's inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from PIL import Image
from torch import Tensor

from langcbm.concepts.schema import Schema
from langcbm.errors import LangCBMError
from langcbm.images.preprocessing import ImageSettings, Pixels
from langcbm.vlm.architectures import detect_architecture
from langcbm.vlm.architectures.base import VlmArchitecture
from langcbm.vlm.hardware import disable_malloc_trim, get_dtype


@dataclass(frozen=True)
class Backbone:
    """Provides the token ids and pixel values for training and for every readout."""

    model: Any
    processor: Any
    architecture: VlmArchitecture
    chat_prompt: str
    """The prompt in the model's chat format, up to the start of the completion."""
    prompt_ids: list[int]
    eos_token_id: int

    @classmethod
    def load(cls, model_directory: Path, prompt: str, image_settings: ImageSettings) -> Self:
        """Load the model on the CPU, in evaluation mode.

        Raises:
            LangCBMError: for an unsupported architecture or `image_settings.size`.
        """
        disable_malloc_trim()
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            architecture, config = detect_architecture(model_directory)
            # By default, `backend` depends on whether torchvision is installed.
            processor = transformers.AutoProcessor.from_pretrained(model_directory, backend="pil")
            architecture.configure(config, processor, image_settings)
            model = transformers.AutoModelForImageTextToText.from_pretrained(
                model_directory, config=config, dtype=get_dtype(), use_safetensors=True
            )
        except (OSError, ValueError) as error:
            raise LangCBMError(
                f"Cannot use the base model in {model_directory}: {error}"
            ) from error
        architecture.adapt_weights(model, image_settings)
        # This layer's output is transposed, and every later residual sum would inherit its strides.
        architecture.get_vision_encoder(model).embeddings.register_forward_hook(
            lambda _, inputs, patches: patches.contiguous()
        )
        chat_prompt, prompt_ids = _encode_prompt(processor, prompt, image_settings.size)
        eos_token_id = processor.tokenizer.eos_token_id
        return cls(model.eval(), processor, architecture, chat_prompt, prompt_ids, eos_token_id)

    @property
    def vision_encoder(self) -> Any:
        return self.architecture.get_vision_encoder(self.model)

    @property
    def connector(self) -> Any:
        return self.architecture.get_connector(self.model)

    @property
    def language_model(self) -> Any:
        return self.architecture.get_language_model(self.model)

    def encode_completions(self, texts: Sequence[str]) -> list[list[int]]:
        """Tokenize each text as the start of a completion, with special tokens as plain text."""
        # Tokenization depends on the preceding text, so prepend the prompt's last character.
        anchor = self.chat_prompt[-1]
        (anchor_ids, *encoded) = self.processor.tokenizer(
            [anchor, *(f"{anchor} {text}" if text else anchor for text in texts)],
            add_special_tokens=False,
            split_special_tokens=True,
        )["input_ids"]
        return [ids[len(anchor_ids) :] for ids in encoded]

    def to_pixel_values(self, pixels: Pixels) -> Tensor:
        """Rescale and normalize preprocessed images, as the model's processor would."""
        processor = self.processor.image_processor
        values: Tensor = torch.tensor(pixels).float() * processor.rescale_factor
        values = (values - torch.tensor(processor.image_mean)) / torch.tensor(processor.image_std)
        values = values.permute(0, 3, 1, 2).to(self.model.dtype).contiguous()
        return self.architecture.reshape_pixel_values(values)

    def encode_images(self, pixel_values: Tensor) -> Tensor:
        """Return the image tokens for the language model: (images, tokens, hidden)."""
        features = self.model.model.get_image_features(pixel_values, return_dict=True)
        return torch.stack(list(features.pooler_output))

    def embed_inputs(
        self, input_ids: Tensor, image_tokens: Tensor, prefix_length: int | None = None
    ) -> Tensor:
        """Embed `input_ids`, and replace each row's image placeholders with its `image_tokens`.

        A placeholder id after the first `prefix_length` columns is embedded as an ordinary token.
        """
        embeddings: Tensor = self.language_model.get_input_embeddings()(input_ids)
        is_placeholder = input_ids == self.model.config.image_token_id
        if prefix_length is not None:
            is_placeholder[:, prefix_length:] = False
        return embeddings.masked_scatter(
            is_placeholder[..., None], image_tokens.to(embeddings.dtype)
        )


def compute_token_limit(backbone: Backbone, schema: Schema) -> int:
    """Return the maximum completion length, for scoring and for GRPO.

    It is twice the schema's longest description plus 16 tokens, which allows for paraphrases.
    """
    sentences: list[str] = []
    for name, concepts in schema.concepts_by_group.items():
        group_sentences = [concept.sentence for concept in concepts]
        if schema.groups[name].is_multi_label:
            sentences += group_sentences
        else:
            lengths = map(len, backbone.encode_completions(group_sentences))
            sentences.append(max(zip(lengths, group_sentences, strict=True))[1])
    return 2 * len(backbone.encode_completions([schema.join_statements(sentences)])[0]) + 16


def _encode_prompt(processor: Any, prompt: str, image_size: int) -> tuple[str, list[int]]:
    """Return the chat prompt, and its token ids with the image's placeholders."""
    # The text precedes the image, so that its keys and values are the same for every image.
    content = [{"type": "text", "text": prompt}, {"type": "image"}]
    chat_prompt = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    ).rstrip(" ")
    bos_token = processor.tokenizer.bos_token
    encoded = processor(
        text=chat_prompt,
        images=[Image.new("RGB", (image_size, image_size))],
        add_special_tokens=not (bos_token and chat_prompt.startswith(bos_token)),
    )
    return chat_prompt, [int(token_id) for token_id in encoded["input_ids"][0]]
