"""The interface to everything that differs between VLM families."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from langcbm.images.preprocessing import ImageSettings


@dataclass(frozen=True)
class SubmoduleNames:
    """The attributes of `model.model` that hold the three components of a VLM."""

    vision: str
    connector: str
    language: str


class VlmArchitecture:
    """A subclass sets the class attributes and overrides the methods whose default does not fit.

    `model`, `config` and `processor` are the family's transformers objects.
    """

    display_name: ClassVar[str]
    model_type: ClassVar[str]
    """The value of `model_type` in the family's config.json."""
    submodule_names: ClassVar[SubmoduleNames]
    connector_layer_pattern: ClassVar[str] = r"(.*\.proj|linear_\d)"
    """A regex for the connector's LoRA targets, relative to the connector. Adapters store it."""

    def reject_unconverted_checkpoint(self, model_directory: Path) -> None:
        """Raise LangCBMError for a checkpoint of this family that transformers cannot load."""

    def configure(self, config: Any, processor: Any, image_settings: ImageSettings) -> None:
        """Apply `image_settings` to `config` and `processor`, before the weights are loaded.

        Raises:
            ValueError: if the model does not support `image_settings.size`.
        """
        raise NotImplementedError

    def adapt_weights(self, model: Any, image_settings: ImageSettings) -> None:
        """Apply `image_settings` to the loaded weights."""

    def reshape_pixel_values(self, pixel_values: Tensor) -> Tensor:
        """Convert (images, 3, size, size) to the shape that the model takes."""
        return pixel_values

    def get_patches_per_token(self, config: Any) -> int:
        """Return how many patches are concatenated in one input of the connector's last layer."""
        return 1

    def prepare_server_export(
        self, model: Any, image_size: int, encode_blank_image: Callable[[], object]
    ) -> None:
        """Modify `model` so that a stock server computes the same outputs at `image_size`."""

    def get_vision_encoder(self, model: Any) -> Any:
        return getattr(model.model, self.submodule_names.vision)

    def get_connector(self, model: Any) -> Any:
        return getattr(model.model, self.submodule_names.connector)

    def get_language_model(self, model: Any) -> Any:
        return getattr(model.model, self.submodule_names.language)

    def remove_language_model(self, model: Any) -> None:
        """Delete the language model and the output layer, so that `model` only encodes images."""
        delattr(model.model, self.submodule_names.language)
        del model.lm_head
