"""`langcbm bench`: compares the one-pass and `generate` readouts on the same weights and images."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from langcbm.deploy.benchmark_timing import (
    ReadoutTiming,
    SpeedComparison,
    measure_roofline,
    time_readout,
)
from langcbm.errors import LangCBMError
from langcbm.images.decode import load_pixels
from langcbm.images.preprocessing import Pixels
from langcbm.images.source import UnreadableImageError
from langcbm.loading import load_model
from langcbm.scoring.inputs import find_inputs
from langcbm.scoring.model import Model
from langcbm.vlm.backends.local import TorchBackend
from langcbm.vlm.outputs import ReadoutName
from langcbm.vlm.settings import InferenceConfig


@dataclass(frozen=True)
class ReadoutComparison:
    speed: SpeedComparison
    group_agreement: float
    label_agreement: float

    def __str__(self) -> str:
        agreement = f"{self.group_agreement:.1%} of groups, {self.label_agreement:.1%} of labels"
        return f"{self.speed}\nAgreement: {agreement}"


def compare_readouts(model: Model, source: Path, limit: int) -> ReadoutComparison:
    """Compare the readouts on up to `limit` images, evenly spaced over those in `source`."""
    pixels = _load_pixels(model, source, limit)
    prefers_int8 = model.bundle.manifest.readout == "one-pass-int8"
    config, one_pass = _time_in_subprocess(
        model, "one-pass-int8" if prefers_int8 else "one-pass", pixels
    )
    int8 = config.precision == "int8"
    _, generate = _time_in_subprocess(model, "generate", pixels)
    predict_labels = model.bundle.bottleneck(model.bundle.manifest.readout).predict_labels
    pairs = list(
        zip(
            predict_labels(one_pass.fastest_run.vlm_outputs),
            predict_labels(generate.fastest_run.vlm_outputs),
            strict=True,
        )
    )
    group_matches = [
        a.concepts[g] == b.concepts.get(g) for a, b in pairs for g in model.schema.groups
    ]
    roofline = measure_roofline(model.vlm.load_backbone(), model.schema, pixels, int8=int8)
    return ReadoutComparison(
        SpeedComparison("one-pass-int8" if int8 else "one-pass", one_pass, generate, roofline),
        group_agreement=float(np.mean(group_matches)),
        label_agreement=float(np.mean([a.label == b.label for a, b in pairs])),
    )


def _load_pixels(model: Model, source: Path, limit: int) -> Pixels:
    inputs = find_inputs(source)
    images = []
    for name in inputs.names[:: max(1, len(inputs.names) // limit)][:limit]:
        try:
            images.append(load_pixels(inputs.root / name, model.bundle.manifest.image))
        except UnreadableImageError as error:
            raise LangCBMError(f"{inputs.root / name}: {error}") from error
    return np.stack(images)


def _time_in_subprocess(
    model: Model, name: ReadoutName, pixels: Pixels
) -> tuple[InferenceConfig, ReadoutTiming]:
    """Use a new process, so that the peak memory is of this readout alone."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(_time_model, model.bundle.directory, name, pixels).result()


def _time_model(
    model_directory: Path, name: ReadoutName, pixels: Pixels
) -> tuple[InferenceConfig, ReadoutTiming]:
    backend = TorchBackend(load_model(str(model_directory)).vlm, name)
    return backend.config, time_readout(backend.readout, pixels)
