"""The baselines' vision encoders, the VLM's or a ResNet, and caches of their features."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from tqdm import tqdm

from langcbm.data.examples import Example
from langcbm.errors import LangCBMError
from langcbm.files import atomic_write
from langcbm.hashing import hash_text
from langcbm.images.preprocessing import ImageSettings, Pixels
from langcbm.images.source import hash_source
from langcbm.research.baselines.settings import BaselineSettings, ResNetSettings
from langcbm.training.lora import add_adapter
from langcbm.training.sft.batches import load_example_pixels
from langcbm.training.sft.config import SftRunConfig
from langcbm.training.trainer import (
    build_adapter_optimizer,
    get_dataloader_options,
    load_training_backbone,
)
from langcbm.vlm.hardware import create_autocast, get_device
from langcbm.vlm.settings import resolve_model_directory

_FEATURE_CACHE_VERSION = "1"
_ENCODING_BATCH_SIZE = 16


class VisionEncoder(nn.Module):
    """It always runs in evaluation mode, so that fine-tuning starts from the frozen features."""

    model: Any
    processor: Any

    def forward(self, pixels: Pixels) -> Tensor:
        """Return (images, width) on the CPU, where the heads run: they are too small for a GPU."""
        with create_autocast(self.model.device):
            return self._compute_features(pixels).float().cpu()

    def unfreeze(self) -> Optimizer:
        """Make the encoder trainable, and return the optimizer of its trainable weights."""
        raise NotImplementedError

    def _compute_features(self, pixels: Pixels) -> Tensor:
        raise NotImplementedError


class VlmVisionEncoder(VisionEncoder):
    """The features are the mean of the image tokens that the language model would receive."""

    def __init__(self, config: SftRunConfig, learning_rate: float) -> None:
        super().__init__()
        self._config, self._learning_rate = config, learning_rate
        self._backbone = load_training_backbone(config.vlm, config.image)
        self.model, self.processor = self._backbone.model, self._backbone.processor.image_processor
        self._backbone.architecture.remove_language_model(self.model)
        self.model.to(get_device())

    def unfreeze(self) -> Optimizer:
        add_adapter(self._backbone, self._config.lora)
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        parameter_group = {"params": weights, "lr": self._learning_rate}
        return build_adapter_optimizer([parameter_group], self._config.sft)

    def _compute_features(self, pixels: Pixels) -> Tensor:
        pixel_values = self._backbone.to_pixel_values(pixels).to(self.model.device)
        return self._backbone.encode_images(pixel_values).float().mean(1)


class _ResNetEncoder(VisionEncoder):
    def __init__(self, settings: ResNetSettings) -> None:
        super().__init__()
        self._learning_rate = settings.learning_rate
        directory = resolve_model_directory(
            settings.model, settings.revision, "baselines.resnet.model", "baselines.resnet.revision"
        )
        try:
            config = transformers.AutoConfig.from_pretrained(directory)
            if not isinstance(config, transformers.ResNetConfig):
                raise ValueError(f"its type is {config.model_type}")
            self.processor = transformers.AutoImageProcessor.from_pretrained(
                directory, backend="pil"
            )
            self.model = transformers.ResNetModel.from_pretrained(directory, use_safetensors=True)
        except (OSError, ValueError) as error:
            raise LangCBMError(f"Cannot use {directory} as a ResNet: {error}") from error
        self.model.to(get_device(), torch.float32)

    def unfreeze(self) -> Optimizer:
        return torch.optim.AdamW(self.parameters(), self._learning_rate, fused=True)

    def _compute_features(self, pixels: Pixels) -> Tensor:
        inputs = self.processor(list(pixels), do_resize=False, return_tensors="pt")
        output = self.model(inputs["pixel_values"].to(self.model.device))
        feature_maps: Tensor = output.last_hidden_state
        return feature_maps.float().mean((2, 3))


def load_vision_encoder(config: SftRunConfig, settings: BaselineSettings) -> VisionEncoder:
    if settings.backbone == "resnet":
        return _ResNetEncoder(settings.resnet)
    return VlmVisionEncoder(config, settings.learning_rate)


class FeatureCache:
    """Encodes each image once, without augmentation. `vision_encoder` must not train further."""

    def __init__(self, vision_encoder: VisionEncoder, image_settings: ImageSettings) -> None:
        self.vision_encoder, self._image_settings = vision_encoder, image_settings
        self._features: dict[str, Tensor] = {}

    def __call__(self, examples: Sequence[Example]) -> Tensor:
        if missing := {e.image: e for e in examples if e.image not in self._features}:
            self._features |= zip(missing, self._encode_examples([*missing.values()]), strict=True)
        return torch.stack([self._features[example.image] for example in examples])

    @torch.no_grad()
    def _encode_examples(self, examples: Sequence[Example]) -> Iterable[Tensor]:
        loader = build_image_loader(examples, _ENCODING_BATCH_SIZE, self._load_pixels)
        batches = tqdm(loader, "Encoding images", unit="batch", mininterval=2, delay=2)
        return [row for pixels in batches for row in self.vision_encoder(pixels)]

    def _load_pixels(self, examples: Sequence[Example]) -> Pixels:
        return np.stack([load_example_pixels(e, self._image_settings) for e in examples])


class DiskFeatureCache(FeatureCache):
    """Also stores features on disk, keyed by image content, encoder weights and preprocessing."""

    def __init__(
        self, vision_encoder: VisionEncoder, image_settings: ImageSettings, root: Path
    ) -> None:
        super().__init__(vision_encoder, image_settings)
        weights_hash = hashlib.sha256()
        for tensor in vision_encoder.state_dict().values():
            weights_hash.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
        key = hash_text(
            _FEATURE_CACHE_VERSION,
            weights_hash.hexdigest(),
            image_settings.model_dump_json(),
            vision_encoder.processor.to_json_string(),
        )
        self._directory = root / key[:16]

    def _encode_examples(self, examples: Sequence[Example]) -> Iterable[Tensor]:
        paths = [self._directory / f"{hash_source(Path(e.image))}.npy" for e in examples]
        missing = {path: e for path, e in zip(paths, examples, strict=True) if not path.exists()}
        for path, row in zip(missing, super()._encode_examples([*missing.values()]), strict=True):
            # The directory needs no fsync: an entry that a crash loses is recomputed.
            with (
                atomic_write(path, sync_parent=False) as temporary_path,
                temporary_path.open("wb") as stream,
            ):
                np.save(stream, row.numpy())
        return [torch.from_numpy(np.load(path)) for path in paths]


def build_image_loader(
    items: Any, batch_size: int, load_pixels: Callable[[Any], Pixels]
) -> DataLoader[Any]:
    return DataLoader(
        items,
        batch_size,
        collate_fn=load_pixels,
        generator=torch.Generator(),  # otherwise a cache miss would advance the global RNG
        **get_dataloader_options(),
    )
