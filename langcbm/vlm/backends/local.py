"""The torch back end: loads the base model in this process, and merges its LoRA adapter."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from langcbm.concepts.schema import Schema
from langcbm.errors import LangCBMError, format_list
from langcbm.images.preprocessing import ImageSettings
from langcbm.images.source import ImageSource
from langcbm.vlm.backbone import Backbone
from langcbm.vlm.batching import describe_in_batches
from langcbm.vlm.generate import GenerateReadout, compute_default_batch_size
from langcbm.vlm.hardware import get_device, has_int8, has_onednn, use_cpu_eager_attention
from langcbm.vlm.kernels import measure_activation_ranges, replace_linear_layers
from langcbm.vlm.one_pass import ONE_PASS_BATCH_SIZE, OnePassReadout
from langcbm.vlm.outputs import Readout, ReadoutName
from langcbm.vlm.settings import (
    ADAPTER_CONFIG_FILENAME,
    ADAPTER_WEIGHTS_FILENAME,
    InferenceConfig,
    Precision,
)

_PRECISIONS: dict[torch.dtype, Precision] = {torch.float32: "float32", torch.bfloat16: "bfloat16"}


@dataclass(frozen=True)
class TrainedVlm:
    """The files and settings of a trained VLM. No weights are loaded until a method is called."""

    base_directory: Path
    adapter_directory: Path
    activation_ranges_path: Path
    """The calibration data from which int8 quantization takes its scales."""
    prompt: str
    image_settings: ImageSettings
    schema: Schema

    def load_backbone(self) -> Backbone:
        """Load the base model, merge the adapter, and move the result to `get_device()`."""
        backbone = Backbone.load(self.base_directory, self.prompt, self.image_settings)
        merge_adapter(backbone.model, self.adapter_directory)
        backbone.model.to(get_device())
        return backbone

    def load_readout(self, name: ReadoutName) -> Readout:
        return TorchBackend(self, name).readout

    def load_one_pass_readout(self, *, int8: bool = False) -> Readout:
        return self.load_readout("one-pass-int8" if int8 else "one-pass")

    def save_activation_ranges(self, images: Iterable[ImageSource]) -> None:
        backbone = self.load_backbone()
        readout = OnePassReadout(backbone, self.schema)
        batches = describe_in_batches(readout, images, self.image_settings)
        activation_ranges = measure_activation_ranges(backbone, lambda: list(batches))
        save_file(activation_ranges, self.activation_ranges_path)


class TorchBackend:
    """Without int8 instructions, `one-pass-int8` runs unquantized, and `config` records that."""

    def __init__(self, vlm: TrainedVlm, readout_name: ReadoutName) -> None:
        backbone = vlm.load_backbone()
        self.config = _resolve_config(backbone, vlm.schema, readout_name)
        self.readout = _build_readout(backbone, vlm, self.config)


def _resolve_config(
    backbone: Backbone, schema: Schema, readout_name: ReadoutName
) -> InferenceConfig:
    is_generate = readout_name == "generate"
    is_quantized = readout_name == "one-pass-int8" and has_int8()
    return InferenceConfig(
        backend="torch",
        readout="generate" if is_generate else "one-pass",
        precision="int8" if is_quantized else _PRECISIONS[backbone.model.dtype],
        device=str(backbone.model.device),
        batch_size=(
            compute_default_batch_size(backbone, schema) if is_generate else ONE_PASS_BATCH_SIZE
        ),
    )


def _build_readout(backbone: Backbone, vlm: TrainedVlm, config: InferenceConfig) -> Readout:
    if config.readout == "generate":
        return GenerateReadout(backbone, vlm.schema, batch_size=config.batch_size)
    # Built before quantization: it caches the prompt's first tokens, whose activations are too
    # large for int8.
    readout = OnePassReadout(backbone, vlm.schema, batch_size=config.batch_size)
    is_quantized = config.precision == "int8"
    if is_quantized or has_onednn():
        use_cpu_eager_attention(backbone.model)
        activation_ranges = load_file(vlm.activation_ranges_path) if is_quantized else None
        replace_linear_layers(backbone, activation_ranges)
    return readout


@torch.no_grad()
def merge_adapter(model: torch.nn.Module, adapter_directory: Path) -> None:
    """Add (alpha / r) B A to each adapted weight, in place.

    Raises:
        LangCBMError: if an adapter tensor matches no layer. PEFT would only warn, and then run
            the base model.
    """
    config = json.loads((adapter_directory / ADAPTER_CONFIG_FILENAME).read_bytes())
    tensors = load_file(adapter_directory / ADAPTER_WEIGHTS_FILENAME)
    for name, layer in model.named_modules():
        keys = [f"base_model.model.{name}.lora_{matrix}.weight" for matrix in "BA"]
        if isinstance(layer, torch.nn.Linear) and all(key in tensors for key in keys):
            lora_b, lora_a = (tensors[key].to(layer.weight.dtype) for key in keys)
            if (lora_b.shape[0], lora_a.shape[1]) == layer.weight.shape:
                layer.weight.addmm_(lora_b, lora_a, alpha=config["lora_alpha"] / config["r"])
                del tensors[keys[0]], tensors[keys[1]]
    if tensors:
        raise LangCBMError(
            f"The adapter in {adapter_directory} does not fit the base model: "
            f"{format_list(tensors, 3)}."
        )
