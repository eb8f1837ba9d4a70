"""LLaVA, which includes LLaVA-Med after `langcbm convert`."""

import json
from pathlib import Path
from typing import Any

from langcbm.errors import LangCBMError
from langcbm.images.preprocessing import ImageSettings
from langcbm.vlm.architectures.base import SubmoduleNames, VlmArchitecture

MODEL_CONFIG_FILENAME = "config.json"


class LlavaArchitecture(VlmArchitecture):
    """Runs only at its pretraining image size, and with every layer of its vision encoder."""

    display_name = "LLaVA"
    model_type = "llava"
    submodule_names = SubmoduleNames("vision_tower", "multi_modal_projector", "language_model")

    def reject_unconverted_checkpoint(self, model_directory: Path) -> None:
        """transformers' error for the original layout advises an upgrade, which does not help."""
        config = json.loads((model_directory / MODEL_CONFIG_FILENAME).read_bytes())
        if config.get("model_type") == "llava_mistral":
            raise LangCBMError(
                f"The base model in {model_directory} is in the original LLaVA layout. "
                f"Run `langcbm convert {model_directory} DIR`, and set vlm.base to DIR."
            )

    def configure(self, config: Any, processor: Any, image_settings: ImageSettings) -> None:
        native_size = config.vision_config.image_size
        if image_settings.size != native_size:
            raise ValueError(f"image.size must be {native_size}, not {image_settings.size}")
