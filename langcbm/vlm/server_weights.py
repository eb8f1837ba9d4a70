"""Exports a trained VLM as a directory that vLLM or `transformers serve` can load.

The adapter is merged, because vLLM would ignore its vision encoder weights.
"""

import json
from pathlib import Path

import numpy as np
from PIL import Image
from transformers import GenerationConfig

from langcbm.errors import LangCBMError
from langcbm.vlm.backbone import Backbone


def write_server_weights(backbone: Backbone, image_size: int, output_directory: Path) -> None:
    """Save the model, and the processor as `Backbone` configured it for `image_size`."""
    model, processor = backbone.model, backbone.processor
    # The template ignores its input and renders the training prompt. Servers pass messages in
    # different forms, and one of vLLM's would put the image before the text.
    prompt_literal = json.dumps(_find_server_prompt(backbone, image_size), ensure_ascii=False)
    processor.chat_template = processor.tokenizer.chat_template = f"{{{{ {prompt_literal} }}}}"
    model.generation_config = GenerationConfig(
        do_sample=False, eos_token_id=backbone.eos_token_id, pad_token_id=backbone.eos_token_id
    )
    blank_image = backbone.to_pixel_values(np.zeros((1, image_size, image_size, 3), np.uint8))
    backbone.architecture.prepare_server_export(
        model, image_size, lambda: backbone.encode_images(blank_image.to(model.device))
    )
    model.save_pretrained(output_directory)
    processor.save_pretrained(output_directory)


def _find_server_prompt(backbone: Backbone, image_size: int) -> str:
    """Return the text that tokenizes to `backbone.prompt_ids` when no BOS token is added."""
    blank_image = Image.new("RGB", (image_size, image_size))
    bos_token = backbone.processor.tokenizer.bos_token
    # SentencePiece marks a text's first word. After a BOS token, that mark may need a space.
    for prefix in ("", f"{bos_token}", f"{bos_token} "):
        text = prefix + backbone.chat_prompt
        encoded = backbone.processor(text=text, images=[blank_image], add_special_tokens=False)
        if list(encoded["input_ids"][0]) == backbone.prompt_ids:
            return text
    raise LangCBMError("No chat template gives a server the token ids that this model trained on.")
