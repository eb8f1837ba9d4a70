"""The supported VLM families. To add one, subclass `VlmArchitecture` and list it below."""

from pathlib import Path
from typing import Any

from transformers import AutoConfig

from langcbm.vlm.architectures.base import VlmArchitecture
from langcbm.vlm.architectures.llava import LlavaArchitecture
from langcbm.vlm.architectures.smolvlm import SmolVlmArchitecture

ARCHITECTURES: tuple[VlmArchitecture, ...] = (
    LlavaArchitecture(),
    SmolVlmArchitecture(),
)


def detect_architecture(model_directory: Path) -> tuple[VlmArchitecture, Any]:
    """Return the architecture of the model in `model_directory`, and its transformers config.

    Raises:
        ValueError: if no architecture has the config's `model_type`.
    """
    for architecture in ARCHITECTURES:
        architecture.reject_unconverted_checkpoint(model_directory)
    config = AutoConfig.from_pretrained(model_directory)
    for architecture in ARCHITECTURES:
        if architecture.model_type == config.model_type:
            return architecture, config
    supported = " or ".join(architecture.display_name for architecture in ARCHITECTURES)
    raise ValueError(f"its type is {config.model_type}, not {supported}")
