"""Converts samples of up to 16 bits to 8 bits, identically for every file format."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from langcbm.images.source import DecoderVersion, UnreadableImageError

Samples = NDArray[Any]

_PIXELS_PER_OUTLIER = 1000


def scale_to_uint8(samples: Samples, bits: int = 16) -> NDArray[np.uint8]:
    """Scale unsigned `samples` that declare `bits` to 8 bits, by their estimated bit depth."""
    bits = estimate_bit_depth(samples, bits)
    scaled = (
        samples >> (bits - 8)
        if bits >= 8
        else samples.astype(np.uint16) * 255 // get_max_sample_value(bits)
    )
    return scaled.astype(np.uint8)


def scale_unsigned(
    samples: Samples, bits: int, decoder_version: DecoderVersion, visible: Samples | None = None
) -> NDArray[np.uint8]:
    """Scale an image with black at 0 to 8 bits. `visible` masks the pixels that set the scale."""
    if decoder_version == 1 or bits <= 8:
        return scale_to_uint8(samples, bits)
    _check_range(samples, 0, get_max_sample_value(16))
    pixels = samples.reshape(-1, *samples.shape[2:]) if visible is None else samples[visible]
    white_level = estimate_white_level(trim_outliers(pixels), min(bits, 16))
    return _apply_range(samples, 0, white_level)


def scale_signed(samples: Samples, decoder_version: DecoderVersion) -> NDArray[np.uint8]:
    """Scale a grayscale image that has no natural black to 8 bits, by its value range."""
    _check_range(samples, -(1 << 15), get_max_sample_value(15))
    inliers = samples if decoder_version == 1 else trim_outliers(samples.ravel())
    return _apply_range(samples, int(inliers.min()), int(inliers.max()))


def trim_outliers(pixels: Samples) -> Samples:
    """Return the samples of `pixels` (count, or count x channels) without the extremes.

    0.1% of the pixels, and at least 2, are dropped at each end. If the remainder is uniform,
    those pixels are the image's content, and all are returned.
    """
    pixel_count, samples = len(pixels), pixels.ravel()
    outlier_count = min(max(2, pixel_count // _PIXELS_PER_OUTLIER), pixel_count // 100)
    first = outlier_count * samples.size // pixel_count
    last = samples.size - 1 - first
    ordered = np.partition(samples, (first, last))
    return ordered[first : last + 1] if ordered[first] < ordered[last] else ordered


def estimate_white_level(inliers: Samples, bits: int) -> int:
    """Return the value to display as white, for unsigned samples that declare `bits`.

    It is the top of the declared depth, of 12 bits or of 8 bits, if the highest sample lies in
    the upper half of that depth. In between it is interpolated, so that it has no steps.
    """
    if bits <= 8 or (bits == 16 and _is_widened_from_eight_bits(inliers)):
        return get_max_sample_value(bits)
    knots = [(get_max_sample_value(8), get_max_sample_value(8))]
    for depth in (12, bits) if bits > 13 else (bits,):
        knots += [
            (1 << (depth - 1), get_max_sample_value(depth)),
            (get_max_sample_value(depth), get_max_sample_value(depth)),
        ]
    return round(float(np.interp(int(inliers.max()), *np.transpose(knots))))


def estimate_bit_depth(samples: Samples, bits: int) -> int:
    """Return the bit depth that `samples` use, where the file declares `bits`.

    Cameras and converters store 8 or 12 bits unscaled in 16, which would display nearly black.
    Depths of 10 and 14 are not inferred, since an ordinary dark image is indistinguishable.
    """
    _check_range(samples, 0, get_max_sample_value(16))
    maximum = int(samples.max())
    if bits < 16 or maximum > get_max_sample_value(12):
        return min(bits, 16)
    if _is_widened_from_eight_bits(samples):
        return 16
    return 12 if maximum > get_max_sample_value(8) else 8


def quantize_brightness(brightness: Samples) -> NDArray[np.uint8]:
    """Quantize `brightness`, black at 0 and white at 1, to 256 levels of equal width."""
    levels: NDArray[np.uint8] = np.clip(256 * brightness, 0, 255).astype(np.uint8)
    return levels


def get_max_sample_value(bits: int) -> int:
    return (1 << bits) - 1


def _apply_range(samples: Samples, black_level: int, white_level: int) -> NDArray[np.uint8]:
    """Use a lookup table, so that no image is held as floats. Negative indices count back."""
    values = np.arange(min(0, int(samples.min())), max(0, int(samples.max())) + 1)
    table = np.empty(len(values), np.uint8)
    table[values] = quantize_brightness((values - black_level) / (white_level - black_level or 1))
    levels: NDArray[np.uint8] = table[samples]
    return levels


def _is_widened_from_eight_bits(samples: Samples) -> bool:
    return not (samples % np.uint16(257)).any() or not (samples % np.uint16(256)).any()


def _check_range(samples: Samples, minimum: int, maximum: int) -> None:
    if int(samples.min()) < minimum or int(samples.max()) > maximum:
        raise UnreadableImageError("pixel values do not fit in 16 bits")
