import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from langcbm.images.decode import load_pixels_with_geometry
from langcbm.images.preprocessing import ImageSettings, preprocess_image
from langcbm.training.augmentation import Augmentation

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), dtype=np.uint8))
UNCROPPED = ImageSettings(size=32)


@given(st.integers(1, 300), st.integers(1, 300), st.none() | st.floats(0.05, 1))
def test_preprocess_image_gives_square_for_any_size(width, height, crop):
    pixels = preprocess_image(
        Image.new("RGB", (width, height), "red"), ImageSettings(size=32, crop=crop)
    )
    assert pixels.shape == (32, 32, 3)
    assert (pixels[..., 0] == 255).all() if crop else (pixels[..., 0] == 255).any()


def test_preprocess_image_without_crop_pads_and_keeps_aspect_ratio():
    white = preprocess_image(Image.new("RGB", (128, 64), "white"), UNCROPPED)[..., 0] == 255
    assert white[8:24].all()
    assert white.sum() == 32 * 16


def test_preprocess_image_crops_the_center():
    pixels = preprocess_image(NOISE, ImageSettings(size=16, crop=0.5))
    np.testing.assert_array_equal(pixels, np.asarray(NOISE)[8:24, 8:24])


@pytest.mark.parametrize("source_size", [(50, 31), (31, 50), (301, 97), (64, 64)])
@pytest.mark.parametrize("crop", [None, 1, 0.6])
def test_geometry_maps_marked_pixel_back_to_source(source_size, crop):
    image = Image.new("RGB", source_size)
    x, y = image.width // 2 + 5, image.height // 2 - 4
    image.putpixel((x, y), (255, 255, 255))

    pixels, geometry = load_pixels_with_geometry(image, ImageSettings(size=224, crop=crop))

    rows, columns = np.indices((224, 224)) + 0.5
    centroid = (np.average(axis, weights=pixels[..., 0]) for axis in (columns, rows))
    assert geometry.map_to_source(*centroid) == pytest.approx((x + 0.5, y + 0.5), abs=0.15)


def test_default_augmentation_is_identity():
    assert Augmentation().apply(NOISE, UNCROPPED, random.Random(0)).tobytes() == NOISE.tobytes()


def test_flips_and_quarter_turns_give_eight_symmetries():
    augmentation = Augmentation(flip=True, rotate="quarter")
    outputs = {
        augmentation.apply(NOISE, UNCROPPED, random.Random(seed)).tobytes() for seed in range(99)
    }
    sides = (np.asarray(NOISE), np.fliplr(NOISE))
    assert outputs == {np.rot90(side, turns).tobytes() for side in sides for turns in range(4)}
