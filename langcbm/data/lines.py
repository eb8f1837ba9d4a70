"""Generate the synthetic lines dataset: one to three lines across the unit square.

The concept is the intersection count, and three intersections form a triangle. The `balanced`
recipe rejects images whose intersections a person could not count.
"""

import colorsys
import math
import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import combinations, permutations
from pathlib import Path
from typing import Literal

from PIL import Image, ImageDraw
from pydantic import Field

from langcbm.concepts.schema import Schema
from langcbm.data.examples import SPLITS, Example, PreparedDataset, Split
from langcbm.hashing import hash_text
from langcbm.images.decode import hash_pixels
from langcbm.serialization import StrictModel

Point = complex

_BORDER_MARGIN = 0.1
"""The minimum distance of an intersection from the border, inside or outside the square."""
_MIN_LINE_CLEARANCE = 0.1
"""The minimum distance from a line to each line and intersection that it does not touch."""
_MIN_LINE_LENGTH = 0.5
_MIN_INTERSECTION_ANGLE = math.radians(25)
_LINES_GROUP_NAME = "intersections"
_LINES_IMAGE_SIZE = 256
_LINE_WIDTH = 6
_SUPERSAMPLING_FACTOR = 2  # Pillow does not antialias lines


class LinesSettings(StrictModel):
    """The `data` section of params.yaml for `source: lines`."""

    source: Literal["lines"] = "lines"
    recipe: Literal["balanced", "paper"] = "balanced"
    train: int = Field(gt=0)
    validation: int = Field(gt=0)
    test: int = Field(gt=0)
    seed: int = 0


@dataclass(frozen=True, slots=True)
class StraightLine:
    """The line through `point` along the unit vector `direction`."""

    point: Point
    direction: Point

    def compute_endpoints(self) -> tuple[Point, Point]:
        """Return the two points where the line intersects the square's border."""
        point, direction = self.point, self.direction
        spans = [
            sorted((-start / step, (1 - start) / step))
            for start, step in ((point.real, direction.real), (point.imag, direction.imag))
            if step
        ]
        first, last = max(span[0] for span in spans), min(span[1] for span in spans)
        return point + first * direction, point + last * direction

    def compute_distance(self, point: Point) -> float:
        return abs(_cross_product(self.direction, point - self.point))

    def compute_intersection(self, other: "StraightLine") -> Point:
        sine = _cross_product(self.direction, other.direction) or 1e-12  # parallel: very far away
        offset = _cross_product(other.point - self.point, other.direction) / sine
        return self.point + offset * self.direction


def generate_lines_dataset(
    settings: LinesSettings, schema: Schema, directory: Path
) -> PreparedDataset:
    """Render the images into `directory`. Each depends only on recipe, seed, split and index."""

    def generate_example(key: tuple[Split, int]) -> Example:
        split, index = key
        seed = f"{settings.seed} {split} {index}"
        rng = random.Random(seed)
        lines = (
            sample_paper_lines(rng)
            if settings.recipe == "paper"
            else _sample_countable_lines(index % 4, rng)
        )
        image, intersection_count = _render_lines(lines, rng), count_intersections(lines)
        path = directory / f"{hash_text(seed)[:16]}.png"  # the index would leak the class
        image.save(path, compress_level=1)
        return Example(
            id=f"{split} drawing {index + 1}",
            image=path.as_posix(),
            pixel_hash=hash_pixels(image),
            label="triangle" if intersection_count == 3 else "no triangle",
            split=split,
            annotation={
                _LINES_GROUP_NAME: schema.parse_value(_LINES_GROUP_NAME, str(intersection_count))
            },
        )

    directory.mkdir(parents=True, exist_ok=True)
    keys = [(split, index) for split in SPLITS for index in range(getattr(settings, split))]
    with ThreadPoolExecutor() as pool:
        examples = list(pool.map(generate_example, keys))
    return PreparedDataset(
        examples, [f"Drew {len(examples):,} images by the {settings.recipe} recipe."]
    )


def _render_lines(lines: Sequence[StraightLine], rng: random.Random) -> Image.Image:
    side = _LINES_IMAGE_SIZE * _SUPERSAMPLING_FACTOR
    image = Image.new("RGB", (side, side), tuple(rng.randint(225, 255) for _ in range(3)))
    canvas = ImageDraw.Draw(image)
    for line in lines:
        colour = colorsys.hsv_to_rgb(rng.random(), rng.uniform(0.6, 1), rng.uniform(0.25, 0.6))
        ends = (side * (line.point + offset * line.direction) for offset in (-2, 2))
        canvas.line(
            [(end.real, end.imag) for end in ends],
            fill=tuple(round(255 * channel) for channel in colour),
            width=_LINE_WIDTH * _SUPERSAMPLING_FACTOR,
        )
    return image.reduce(_SUPERSAMPLING_FACTOR)


def count_intersections(lines: Sequence[StraightLine]) -> int:
    return sum(
        _compute_border_distance(a.compute_intersection(b)) > 0 for a, b in combinations(lines, 2)
    )


def _compute_border_distance(point: Point) -> float:
    """Return the signed distance from `point` to the square's border; negative outside."""
    return min(point.real, point.imag, 1 - point.real, 1 - point.imag)


def sample_paper_lines(rng: random.Random) -> list[StraightLine]:
    """Sample one to three lines with a uniform angle, at distance 0.2 to 1 from a corner.

    Many of these lines do not intersect the square.
    """
    return [_sample_line(0j, rng.uniform(0.2, 1), rng) for _ in range(rng.randint(1, 3))]


def _sample_countable_lines(intersection_count: int, rng: random.Random) -> list[StraightLine]:
    """Sample one to three lines with `intersection_count` clearly visible intersections."""
    line_count = rng.randint(min(intersection_count + 1, 3), 3)
    while True:
        lines = [_sample_line(0.5 + 0.5j, rng.uniform(0, 0.45), rng) for _ in range(line_count)]
        if count_intersections(lines) == intersection_count and is_countable(lines):
            return lines


def is_countable(lines: Sequence[StraightLine]) -> bool:
    return (
        all(_is_clear_pair(a, b) for a, b in combinations(lines, 2))
        and all(_is_visible(line) for line in lines)
        and all(
            _compute_border_distance(a.compute_intersection(b)) < 0
            or third.compute_distance(a.compute_intersection(b)) >= _MIN_LINE_CLEARANCE
            for a, b, third in permutations(lines, 3)
        )
    )


def _is_visible(line: StraightLine) -> bool:
    start, end = line.compute_endpoints()
    return (
        abs(end - start) >= _MIN_LINE_LENGTH
        and _compute_border_distance((start + end) / 2) >= _BORDER_MARGIN
    )


def _is_clear_pair(a: StraightLine, b: StraightLine) -> bool:
    border_distance = _compute_border_distance(a.compute_intersection(b))
    if border_distance > 0:
        return border_distance >= _BORDER_MARGIN and abs(
            _cross_product(a.direction, b.direction)
        ) >= math.sin(_MIN_INTERSECTION_ANGLE)
    distances = [a.compute_distance(end) for end in b.compute_endpoints()] + [
        b.compute_distance(end) for end in a.compute_endpoints()
    ]
    return border_distance <= -_BORDER_MARGIN and min(distances) >= _MIN_LINE_CLEARANCE


def _sample_line(origin: Point, offset: float, rng: random.Random) -> StraightLine:
    angle = rng.uniform(-math.pi, math.pi)
    normal = complex(math.cos(angle), math.sin(angle))
    return StraightLine(origin + offset * normal, normal * 1j)


def _cross_product(a: Point, b: Point) -> float:
    return a.real * b.imag - a.imag * b.real
