"""Converts a decoded image to a model's inputs.

These are the square that the VLM receives, with the geometry that maps it back to the image, and
the color and texture features for OOD detection, which need no network.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import Field

from langcbm.images.source import LATEST_DECODER_VERSION, DecoderVersion
from langcbm.serialization import StrictModel

Pixels = NDArray[np.uint8]
"""Shape (size, size, 3), or (images, size, size, 3)."""

_THUMBNAIL_SIDE = 64
_SCALE_COUNT = 4
# The opponent color channels: luminance, red-green and blue-yellow.
_OPPONENT_MATRIX = np.array([[1, 1, 1], [1.5, -1.5, 0], [-0.75, -0.75, 1.5]], np.float32) / 3
_QUANTILE_INDICES = (np.array([0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99]) * _THUMBNAIL_SIDE**2).astype(
    int
)


class ImageSettings(StrictModel):
    """The `image` section of params.yaml."""

    size: int = Field(ge=16, le=2048)
    crop: float | None = Field(default=None, gt=0, le=1)
    """The side of a center crop, as a fraction of the shorter side. None keeps the whole image."""
    centred_positions: bool = False
    """Whether SmolVLM gives a small image the central position embeddings of a full-size one."""
    tower_layers: int | None = Field(default=None, gt=0)
    """The vision encoder keeps at most this many layers, its lowest. None keeps them all."""
    decoder_version: DecoderVersion = LATEST_DECODER_VERSION
    """The rules that turn a file into pixels. A model keeps those that it was trained with."""

    def compute_square_side(self, image: Image.Image) -> float:
        """Return the side of the square that the VLM receives, in pixels of `image`."""
        return max(image.size) if self.crop is None else self.crop * min(image.size)


@dataclass(frozen=True, slots=True)
class ImageGeometry:
    """Relates the model's square to the source image, as decoded and with EXIF orientation applied.

    Coordinates are continuous, as in Pillow: pixel (x, y) has its center at (x + 0.5, y + 0.5).

    Attributes:
        crop_box: The region of the source that is kept, as (left, top, right, bottom).
        scaled_size: The width and height of that region in the square.
        padding: The width of the square's black border at the left and at the top.
    """

    crop_box: tuple[float, float, float, float]
    scaled_size: tuple[int, int]
    padding: tuple[int, int]

    @property
    def scale(self) -> tuple[float, float]:
        """Model pixels per source pixel along x and y, which differ only by rounding."""
        left, top, right, bottom = self.crop_box
        return self.scaled_size[0] / (right - left), self.scaled_size[1] / (bottom - top)

    def map_to_source(self, x: float, y: float) -> tuple[float, float]:
        """Map a point of the square to the source. A point in the padding is outside `crop_box`."""
        (left, top, _, _), (scale_x, scale_y) = self.crop_box, self.scale
        return left + (x - self.padding[0]) / scale_x, top + (y - self.padding[1]) / scale_y


def preprocess_image(image: Image.Image, settings: ImageSettings) -> Pixels:
    """Return only the pixels of `preprocess_with_geometry`."""
    return preprocess_with_geometry(image, settings)[0]


def preprocess_with_geometry(
    image: Image.Image, settings: ImageSettings
) -> tuple[Pixels, ImageGeometry]:
    """Crop or pad `image` to a square and resize it. Stretching it would distort shapes."""
    geometry = _compute_geometry(image, settings)
    scaled = image.resize(geometry.scaled_size, Image.Resampling.BICUBIC, box=geometry.crop_box)
    square = Image.new("RGB", (settings.size, settings.size))
    square.paste(scaled, geometry.padding)
    return np.asarray(square), geometry


def _compute_geometry(image: Image.Image, settings: ImageSettings) -> ImageGeometry:
    side, size = settings.compute_square_side(image), settings.size
    width, height = (min(side, length) for length in image.size)
    left, top = (image.width - width) / 2, (image.height - height) / 2
    scaled_width, scaled_height = (
        min(size, math.ceil(size * length / side)) for length in (width, height)
    )
    return ImageGeometry(
        crop_box=(left, top, left + width, top + height),
        scaled_size=(scaled_width, scaled_height),
        padding=((size - scaled_width) // 2, (size - scaled_height) // 2),
    )


def create_thumbnail(pixels: Pixels) -> Pixels:
    """Resize one preprocessed image to the input size of `compute_color_texture_features`."""
    return np.asarray(
        Image.fromarray(pixels).resize((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), Image.Resampling.BOX)
    )


def compute_color_texture_features(thumbnails: Pixels) -> NDArray[np.float32]:
    """Map `thumbnails` of shape (images, 64, 64, 3) to shape (images, features).

    For each opponent color channel: its quantiles, its mean in the center, and at each scale the
    log of the mean contrast and of the ratio of RMS to mean contrast, which measures edge sparsity.
    """
    planes = np.moveaxis(thumbnails.astype(np.float32) @ _OPPONENT_MATRIX.T, -1, 1).copy()
    center = slice(_THUMBNAIL_SIDE // 4, -_THUMBNAIL_SIDE // 4)
    features = [
        np.sort(planes.reshape(len(planes), 3, -1))[..., _QUANTILE_INDICES] / 32,
        planes[..., center, center].mean((2, 3))[..., None] / 32,
    ]
    for _ in range(_SCALE_COUNT):
        a, b, c, d = (planes[..., y::2, x::2] for y in (0, 1) for x in (0, 1))
        contrast = np.abs(a - d) + np.abs(b - c) + 1
        mean, rms = contrast.mean((2, 3)), np.sqrt(np.square(contrast).mean((2, 3)))
        features.append(np.log(np.stack([mean, rms / mean], axis=-1)))
        planes = (a + b + c + d) / 4
    return np.concatenate(features, axis=-1, dtype=np.float32).reshape(len(thumbnails), -1)
