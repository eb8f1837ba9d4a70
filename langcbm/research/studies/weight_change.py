"""Measure how much each training mode changes each layer's weights (the paper's Figure 3)."""

import json
import math
import re
from collections import defaultdict
from pathlib import Path

from safetensors.torch import load_file

from langcbm.research.studies.adapters import get_or_train_adapter
from langcbm.research.studies.project import StudyProject, Trial
from langcbm.research.studies.results import LayerChange, MeanStd, VlmComponent, WeightChangeResult
from langcbm.research.studies.settings import VARIANTS, StudySample
from langcbm.vlm.architectures import ARCHITECTURES
from langcbm.vlm.settings import ADAPTER_CONFIG_FILENAME, ADAPTER_WEIGHTS_FILENAME

_COMPONENTS: tuple[VlmComponent, ...] = ("vision", "connector", "language")
_COMPONENT_BY_MODULE = {
    getattr(architecture.submodule_names, component): component
    for architecture in ARCHITECTURES
    for component in _COMPONENTS
}
_TENSOR_NAME_PATTERN = re.compile(r"base_model\.model\.model\.(\w+)\.(?:.*\blayers\.(\d+)\.)?")


def measure_weight_change(project: StudyProject) -> WeightChangeResult:
    seeds, changes = project.settings.variant_seeds, []
    # A readout changes no weight, so two readouts of one adapter give one curve.
    for model in dict.fromkeys(mode.partition("/")[0] for mode in project.settings.modes):
        runs = [
            _compute_layer_norms(get_or_train_adapter(project, Trial(model, seed)).directory)
            for seed in seeds
        ]
        for component in runs[0]:
            norms = tuple(
                map(MeanStd.from_values, zip(*(run[component] for run in runs), strict=True))
            )
            title = VARIANTS[model].title
            changes.append(LayerChange(model=model, title=title, part=component, norms=norms))
    return WeightChangeResult(
        setup=project.build_setup(StudySample([], [], []), seeds), changes=tuple(changes)
    )


def _compute_layer_norms(adapter_directory: Path) -> dict[VlmComponent, list[float]]:
    """The Frobenius norm of (alpha / r) B A, over all of a layer's adapted matrices.

    B starts at zero, so that is the change since training began.
    """
    config = json.loads((adapter_directory / ADAPTER_CONFIG_FILENAME).read_bytes())
    tensors = load_file(adapter_directory / ADAPTER_WEIGHTS_FILENAME)
    squared_norms: dict[VlmComponent, defaultdict[int, float]] = {
        component: defaultdict(float) for component in _COMPONENTS
    }
    for name in tensors:
        if ".lora_A." in name and (match := _TENSOR_NAME_PATTERN.match(name)):
            down, up = (tensors[name.replace("lora_A", f"lora_{x}")].double() for x in "AB")
            # Two rank-sized products give |B A|^2 without the full matrix.
            squared_norm = float(((up.T @ up) * (down @ down.T)).sum())
            squared_norms[_COMPONENT_BY_MODULE[match[1]]][int(match[2] or 0)] += squared_norm
    scale = config["lora_alpha"] / config["r"]
    return {
        component: [scale * math.sqrt(by_layer[layer]) for layer in range(max(by_layer) + 1)]
        for component, by_layer in squared_norms.items()
        if by_layer
    }
