import cmath
import math
import random
from collections import Counter

import numpy as np
import pytest
from scipy import ndimage

from langcbm.concepts.schema import Schema
from langcbm.data.lines import (
    LinesSettings,
    StraightLine,
    count_intersections,
    generate_lines_dataset,
    is_countable,
    sample_paper_lines,
)
from langcbm.files import PACKAGE_DATA_DIRECTORY
from langcbm.images.decode import decode_image, hash_pixels

SCHEMA = Schema.load(PACKAGE_DATA_DIRECTORY / "pipelines/presets/lines/concepts.yaml")


def create_line(x, y, degrees):
    return StraightLine(complex(x, y), cmath.rect(1, math.radians(degrees)))


def test_generated_counts_are_balanced_and_pixels_match_label(tmp_path):
    examples = generate_lines_dataset(
        LinesSettings(train=64, validation=8, test=8), SCHEMA, tmp_path
    ).examples
    assert Counter(e.annotation["intersections"] for e in examples) == dict.fromkeys("0123", 20)
    for example in examples:
        image = decode_image(example.image)
        assert hash_pixels(image) == example.pixel_hash
        is_background = np.asarray(image.resize((128, 128)).convert("L")) > 190
        component_count = ndimage.label(~is_background, np.ones((3, 3)))[1]
        regions = ndimage.label(is_background)[0]
        border_regions = {*regions[0], *regions[-1], *regions[:, 0], *regions[:, -1]}
        large_regions = set(np.flatnonzero(np.bincount(regions.ravel()) > 10)) - {0}
        assert bool(large_regions - border_regions) == (example.label == "triangle")
        assert 1 <= component_count <= max(1, 3 - int(example.annotation["intersections"]))


def test_generated_image_depends_only_on_seed_split_and_index(tmp_path):
    def generate_hashes(**sizes):
        settings = LinesSettings(validation=2, test=2, **sizes)
        return {e.pixel_hash for e in generate_lines_dataset(settings, SCHEMA, tmp_path).examples}

    assert generate_hashes(train=2) < generate_hashes(train=5)
    assert not generate_hashes(train=2) & generate_hashes(train=2, seed=1)


@pytest.mark.parametrize(
    "lines",
    [
        pytest.param(
            [create_line(0.5, 0.5, 0), create_line(0.03, 0.5, 60)], id="crossing at the border"
        ),
        pytest.param(
            [create_line(0.5, 0.5, 0), create_line(-0.05, 0.5, 45)], id="crossing just outside"
        ),
        pytest.param([create_line(0.5, 0.5, 0), create_line(0.5, 0.5, 8)], id="near-parallel"),
        pytest.param([create_line(0.5, 0.5, 0), create_line(0.5, 0.53, 0)], id="nearly touching"),
        pytest.param(
            [create_line(0.5, 0.5, 0), create_line(0.5, 0.5, 60), create_line(0.53, 0.5, 120)],
            id="merging",
        ),
        pytest.param([create_line(0.05, 0.05, 135)], id="in a corner"),
        pytest.param([create_line(0.5, 0.02, 0)], id="along the border"),
    ],
)
def test_is_countable_rejects_ambiguous_lines(lines):
    assert not is_countable(lines)


def test_paper_recipe_rarely_generates_triangle():
    rng = random.Random(0)
    counts = Counter(count_intersections(sample_paper_lines(rng)) for _ in range(20_000))
    assert counts[3] / 20_000 == pytest.approx(0.007, abs=0.002)
