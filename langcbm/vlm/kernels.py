"""Faster linear layers for an x86 CPU, on the oneDNN kernels that ship with torch.

Both kinds prepack their weights for the kernel, and fuse the GELU that follows them, which unfused
costs as much as the matrix product.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary
from transformers.activations import GELUTanh

from langcbm.vlm.backbone import Backbone

ActivationRanges = Mapping[str, Tensor]
"""For each linear layer, the minimum and maximum of each input feature: (2, features)."""

_Activation = tuple[str, list[float], str]
NO_ACTIVATION: _Activation = ("none", [], "")
_GELU: _Activation = ("gelu", [], "tanh")
_SHARED_INPUT_SUFFIX = re.compile(r"\.(q|k|v|gate|up)_proj$")


class PackedLinear(nn.Module):
    def __init__(self, layer: nn.Linear, activation: _Activation) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 256)
        self._bias = layer.bias
        self._activation = activation

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = torch.ops.mkldnn._linear_pointwise(
            x, self._weight, self._bias, *self._activation
        )
        return y


class ActivationQuantizer:
    """Quantizes the common input of `layers` to uint8.

    Each feature is centered, and its range is balanced against its column of W (SmoothQuant, Xiao
    et al. 2023), so that a few outlier features do not reduce the others' precision. The scales are
    static, so a row's result does not depend on its batch.
    """

    def __init__(self, layers: Sequence[nn.Linear], activation_ranges: Tensor) -> None:
        weight = torch.cat([layer.weight.detach() for layer in layers])
        low, high = activation_ranges
        half_range = ((high - low) / 2).clamp(min=1e-3)
        scale = (weight.abs().amax(0).float().clamp(min=1e-4) / half_range).sqrt()
        scale *= 127 / (half_range * scale).max()
        self.scale = scale.to(weight.dtype)
        self.offset = (128 - scale * (low + high) / 2).to(weight.dtype)
        self._cache: WeakTensorKeyDictionary = WeakTensorKeyDictionary()

    def __call__(self, x: Tensor) -> Tensor:
        if x not in self._cache:
            # torch's cast to int16 is vectorized, and its direct cast to uint8 is not.
            rounded = torch.addcmul(self.offset, x, self.scale).round_().short()
            self._cache[x] = rounded.clamp_(0, 255).byte()
        quantized: Tensor = self._cache[x]
        return quantized


class Int8Linear(nn.Module):
    """y = W x + b, with 8-bit weights and inputs."""

    def __init__(
        self, layer: nn.Linear, activation: _Activation, quantizer: ActivationQuantizer
    ) -> None:
        super().__init__()
        weight = layer.weight.detach() / quantizer.scale.float()
        self._bias = weight @ (128 - quantizer.offset.float())  # undoes the centering
        if layer.bias is not None:
            self._bias += layer.bias.detach()
        self._weight_scales = weight.abs().amax(1).clamp(min=1e-12) / 127
        quantized = weight.div_(self._weight_scales[:, None]).round_()
        self._weight = torch.ops.onednn.qlinear_prepack(quantized.to(torch.int8), None)
        self._weight_zero_points = torch.zeros(len(weight), dtype=torch.long)
        self._quantizer = quantizer
        self._activation = activation

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = torch.ops.onednn.qlinear_pointwise(
            *(self._quantizer(x), 1.0, 128),  # signed inputs would select a very slow kernel
            *(self._weight, self._weight_scales, self._weight_zero_points, self._bias),
            *(1.0, 0, x.dtype),
            *self._activation,
        )
        return y


def replace_linear_layers(backbone: Backbone, activation_ranges: ActivationRanges | None) -> None:
    """Replace the vision and language layers: with int8 ones if given `activation_ranges`."""
    model = backbone.model
    names_by_input: defaultdict[str, list[str]] = defaultdict(list)
    for name in _list_linear_layers(backbone):
        names_by_input[_SHARED_INPUT_SUFFIX.sub("", name)].append(name)
    for names in names_by_input.values():
        layers = [model.get_submodule(name) for name in names]
        quantizer = (
            ActivationQuantizer(layers, activation_ranges[names[0]])
            if activation_ranges and names[0] in activation_ranges
            else None
        )
        for name, layer in zip(names, layers, strict=True):
            parent, activation = model.get_submodule(name.rpartition(".")[0]), NO_ACTIVATION
            if name.endswith(".fc1") and isinstance(parent.activation_fn, GELUTanh):
                parent.activation_fn, activation = nn.Identity(), _GELU
            if quantizer:
                model.set_submodule(name, Int8Linear(layer, activation, quantizer))
            else:
                model.set_submodule(name, PackedLinear(layer, activation))


def measure_activation_ranges(backbone: Backbone, run: Callable[[], object]) -> dict[str, Tensor]:
    """Return the range of each linear layer's input features during `run`."""
    names = {backbone.model.get_submodule(name): name for name in _list_linear_layers(backbone)}
    activation_ranges: dict[str, Tensor] = {}

    def update_range(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        rows = inputs[0].flatten(0, -2).float()
        rows = torch.cat([rows, activation_ranges.get(names[layer], rows[:0])])
        activation_ranges[names[layer]] = torch.stack([rows.amin(0), rows.amax(0)])

    hooks = [layer.register_forward_pre_hook(update_range) for layer in names]
    run()
    for hook in hooks:
        hook.remove()
    return activation_ranges


def _list_linear_layers(backbone: Backbone) -> list[str]:
    prefixes = (
        f"model.{backbone.architecture.submodule_names.vision}.",
        f"model.{backbone.architecture.submodule_names.language}.",
    )
    return [
        name
        for name, module in backbone.model.named_modules()
        if name.startswith(prefixes) and isinstance(module, nn.Linear)
    ]
