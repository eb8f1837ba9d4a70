"""Statuses of out-of-distribution images: abstention.py MODEL [INPUT ...]

Each INPUT is a directory or a manifest. Blank frames and noise are always added.
"""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

import langcbm
from langcbm.images.source import ImageSource
from langcbm.scoring.inputs import find_inputs
from langcbm.scoring.model import Model

IMAGE_COUNT, IMAGE_SIZE = 100, 360


def generate_blank_images() -> Iterator[Image.Image]:
    colours = np.random.default_rng(1).integers(256, size=(IMAGE_COUNT - 2, 3)).tolist()
    for colour in [(0, 0, 0), (255, 255, 255), *colours]:
        yield Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), tuple(colour))


def generate_noise_images() -> Iterator[Image.Image]:
    """Gaussian noise with a random resolution, standard deviation and mean colour."""
    rng = np.random.default_rng(2)
    for _ in range(IMAGE_COUNT):
        cells, mean, spread = (
            rng.integers(4, IMAGE_SIZE),
            rng.uniform(0, 255, 3),
            rng.uniform(5, 120),
        )
        levels = rng.normal(mean, spread, (cells, cells, 3)).clip(0, 255).astype(np.uint8)
        yield Image.fromarray(levels).resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BICUBIC)


def print_status_row(model: Model, name: str, images: Iterable[ImageSource]) -> None:
    counts = Counter("foreign" if p.foreign else p.status for p in model.stream(images))
    fractions = (
        f"{counts[k] / counts.total():.1%}" for k in ("scored", "review", "foreign", "failed")
    )
    print("", name, counts.total(), *fractions, "", sep=" | ", flush=True)


def main() -> None:
    model = langcbm.load(sys.argv[1])
    print(" | Input | Images | Scored | Other review | Foreign | Failed |")
    for source in sys.argv[2:]:
        inputs = find_inputs(Path(source))
        print_status_row(model, source, (inputs.root / name for name in inputs.names))
    print_status_row(model, "Blank frames", generate_blank_images())
    print_status_row(model, "Noise", generate_noise_images())


if __name__ == "__main__":
    main()
