"""Measures a readout's latency, throughput and memory, and formats the `langcbm bench` table.

The roofline is a lower bound on the time for one image: its operation count divided by the
machine's matrix multiplication rate.
"""

import statistics
import time
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from langcbm.concepts.schema import Schema
from langcbm.images.preprocessing import Pixels
from langcbm.vlm.backbone import Backbone
from langcbm.vlm.generate import GenerateReadout
from langcbm.vlm.hardware import (
    get_device,
    get_dtype,
    get_peak_memory_bytes,
    has_cuda,
    has_onednn,
    use_cpu_eager_attention,
)
from langcbm.vlm.kernels import NO_ACTIVATION, ActivationQuantizer, Int8Linear, PackedLinear
from langcbm.vlm.one_pass import OnePassReadout
from langcbm.vlm.outputs import Readout, ReadoutName, VlmOutput

LATENCY_IMAGE_COUNT = 5
GENERATE_BATCH_SIZES = (32, 64, 128)


@dataclass(frozen=True)
class Roofline:
    operation_count: int
    """The operations in the matrix products of one image's forward pass."""
    operations_per_second: float
    """Measured on a large matrix product of the same precision."""

    @property
    def roofline_seconds(self) -> float:
        return self.operation_count / self.operations_per_second


@dataclass(frozen=True)
class ThroughputRun:
    batch_size: int
    seconds_per_image: float
    peak_bytes: int
    vlm_outputs: list[VlmOutput]


@dataclass(frozen=True)
class ReadoutTiming:
    runs: list[ThroughputRun]
    latency_seconds: float
    """The median time for a batch of one image."""

    @property
    def fastest_run(self) -> ThroughputRun:
        return min(self.runs, key=lambda run: run.seconds_per_image)


@dataclass(frozen=True)
class SpeedComparison:
    readout_name: ReadoutName
    one_pass_timing: ReadoutTiming
    generate_timing: ReadoutTiming
    roofline: Roofline

    def __str__(self) -> str:
        one_pass, generate = self.one_pass_timing.fastest_run, self.generate_timing.fastest_run
        roofline = self.roofline
        latencies = (self.one_pass_timing.latency_seconds, self.generate_timing.latency_seconds)
        table = [
            ("", self.readout_name, "generate", "gain"),
            (
                "Images a second",
                *(f"{1 / run.seconds_per_image:.1f}" for run in (one_pass, generate)),
                f"{generate.seconds_per_image / one_pass.seconds_per_image:.1f}x",
            ),
            ("  at batch size", one_pass.batch_size, generate.batch_size, ""),
            (
                "One image alone, ms",
                *(round(s * 1e3) for s in latencies),
                f"{latencies[1] / latencies[0]:.1f}x",
            ),
            (
                "Peak memory, GB",
                *(f"{run.peak_bytes / 1e9:.2f}" for run in (one_pass, generate)),
                "",
            ),
        ]
        generate_rates = ", ".join(
            f"{run.batch_size}: {1 / run.seconds_per_image:.1f}"
            for run in self.generate_timing.runs
        )
        lines = [
            f"{len(one_pass.vlm_outputs)} images, {get_device()}, {get_dtype()}, merged weights",
            *("{:<20}{:>15}{:>11}{:>8}".format(*row).rstrip() for row in table),
            f"generate's images a second by batch size: {generate_rates}",
            f"Floor: {roofline.operation_count / 1e9:.1f} G operations an image at "
            f"{roofline.operations_per_second / 1e9:.0f} G a second is "
            f"{roofline.roofline_seconds * 1e3:.1f} ms; "
            f"ours takes {one_pass.seconds_per_image * 1e3:.1f} ms",
        ]
        return "\n".join(lines)


def time_readout(readout: Readout, pixels: Pixels) -> ReadoutTiming:
    """Time one-pass at the batch size that scoring uses, and `generate` at several sizes."""
    batch_sizes = [readout.batch_size]
    if isinstance(readout, GenerateReadout):
        readout.output_logits = False
        batch_sizes = [min(size, readout.max_batch_size) for size in GENERATE_BATCH_SIZES]
    readout.describe_images(pixels[:1])
    latency = statistics.median(
        _time_batches(readout, image[None], 1)[0] for image in pixels[:LATENCY_IMAGE_COUNT]
    )
    runs = []
    for size in sorted({min(size, len(pixels)) for size in batch_sizes}):
        # Kernels are compiled for each shape on first use, which is negligible in a long job.
        readout.describe_images(pixels[:size])
        padded_pixels = np.resize(pixels, (-(-len(pixels) // size) * size, *pixels.shape[1:]))
        seconds, vlm_outputs = _time_batches(readout, padded_pixels, size)
        runs.append(
            ThroughputRun(size, seconds, get_peak_memory_bytes(), vlm_outputs[: len(pixels)])
        )
    return ReadoutTiming(runs, latency)


def _time_batches(readout: Readout, pixels: Pixels, size: int) -> tuple[float, list[VlmOutput]]:
    start = time.perf_counter()
    batches = (pixels[offset : offset + size] for offset in range(0, len(pixels), size))
    vlm_outputs = [output for batch in batches for output in readout.describe_images(batch)]
    return (time.perf_counter() - start) / len(pixels), vlm_outputs


def measure_roofline(backbone: Backbone, schema: Schema, pixels: Pixels, *, int8: bool) -> Roofline:
    backbone.model.requires_grad_(False)
    use_cpu_eager_attention(backbone.model)  # the counter ignores the fused kernel
    readout = OnePassReadout(backbone, schema)
    with FlopCounterMode(display=False) as counter:
        readout.describe_images(pixels[:1])
    return Roofline(counter.get_total_flops(), _measure_matmul_rate(int8=int8))


@torch.inference_mode()
def _measure_matmul_rate(*, int8: bool) -> float:
    size = 8192 if has_cuda() else 2048  # large enough to saturate the device
    linear = nn.Linear(size, size, device=get_device(), dtype=get_dtype())
    inputs = torch.rand_like(linear.weight)
    layer: nn.Module = linear
    if int8:
        ranges = torch.stack([inputs.amin(0), inputs.amax(0)]).float()
        layer = Int8Linear(linear, NO_ACTIVATION, ActivationQuantizer([linear], ranges))
    elif has_onednn():
        layer = PackedLinear(linear, NO_ACTIVATION)
    return 2 * size**3 / min(_time_layer(layer, inputs) for _ in range(20))


def _time_layer(layer: nn.Module, inputs: Tensor) -> float:
    start = time.perf_counter()
    layer(inputs)[0, 0].item()  # synchronizes with the GPU
    return time.perf_counter() - start
