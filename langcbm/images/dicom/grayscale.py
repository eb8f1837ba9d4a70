"""DICOM's grayscale pipeline (PS3.3 C.11): stored value, modality value, window, polarity."""

import numpy as np
from PIL import Image
from pydicom import Dataset
from pydicom.errors import BytesLengthException

from langcbm.images.bit_depth import (
    Samples,
    estimate_bit_depth,
    estimate_white_level,
    get_max_sample_value,
    quantize_brightness,
    trim_outliers,
)
from langcbm.images.source import DecodedImage, DecoderVersion

_MAX_RANGE_RATIO = 4
"""Without a window, the displayed range is at most this many times the image's value range."""


def render_grayscale(
    samples: Samples, dataset: Dataset, decoder_version: DecoderVersion
) -> DecodedImage:
    # There are at most 65,536 stored values, so a lookup table avoids holding the image as floats.
    lowest = int(samples.min())
    stored = np.arange(lowest, int(samples.max()) + 1)
    indices = np.subtract(samples, lowest, dtype=np.int32)
    is_padding = _find_padding(stored, dataset)
    is_content = np.zeros(len(stored), bool)
    is_content[indices] = True
    is_content &= ~is_padding

    modality = _find_module(dataset, "PixelValueTransformationSequence")
    values = _apply_modality_lut(stored, modality)
    brightness = _apply_voi_lut(values, dataset, decoder_version)
    if brightness is None:
        if decoder_version == 1:
            first, last = _get_version_1_range(samples, dataset)
        else:
            has_both = is_padding.any() and is_content.any()
            pixels = samples[is_content[indices]] if has_both else samples.ravel()
            first, last = _estimate_display_range(pixels, dataset)
        span = _apply_modality_lut(np.arange(first, last + 1), modality)
        brightness = (values - span.min()) / (np.ptp(span) or 1)
    if not np.isfinite(brightness).all():
        raise ValueError("the rescale or the window is not a number")
    levels = quantize_brightness(brightness)
    # A file that declares both is inverted once.
    is_inverse = dataset.get("PresentationLUTShape") == "INVERSE"
    if is_inverse or dataset.PhotometricInterpretation == "MONOCHROME1":
        levels = ~levels
    if decoder_version > 1:
        levels[is_padding] = 0
    image = Image.fromarray(levels[indices]).convert("RGB")
    return DecodedImage(image, _describe_blank(levels[is_content]))


def _describe_blank(content_levels: Samples) -> str:
    """`content_levels` has the displayed level of each distinct stored value but padding."""
    if not len(content_levels):
        return "every pixel is DICOM padding"
    if len(content_levels) > 1 and not np.ptp(content_levels):
        return "its DICOM window or look-up table misses every pixel, so the image is blank"
    return ""


def _find_padding(stored: Samples, dataset: Dataset) -> Samples:
    """Mask the stored values that are no part of the image (PS3.3 C.7.5.1.1.2)."""
    # Writers confuse the VRs US and SS, so only the 16 bits count.
    limits = [
        _reinterpret_word(value, signed=bool(dataset.PixelRepresentation))
        for keyword in ("PixelPaddingValue", "PixelPaddingRangeLimit")
        if isinstance(value := _get_optional(dataset, keyword), int)
    ]
    if not limits:
        return np.zeros(len(stored), bool)
    is_padding: Samples = (min(limits) <= stored) & (stored <= max(limits))
    return is_padding


def _get_optional(dataset: Dataset, keyword: str) -> object:
    """Return None for an element of the wrong length, which no pixel depends on."""
    try:
        return dataset.get(keyword)
    except BytesLengthException:
        return None


def _get_version_1_range(samples: Samples, dataset: Dataset) -> tuple[int, int]:
    if dataset.PixelRepresentation:
        return int(samples.min()), int(samples.max())
    return 0, get_max_sample_value(estimate_bit_depth(samples, dataset.BitsStored))


def _estimate_display_range(pixels: Samples, dataset: Dataset) -> tuple[int, int]:
    """Return the stored values to display as the two ends of the gray scale, with no window."""
    if not dataset.PixelRepresentation and dataset.BitsStored <= 8:
        return 0, get_max_sample_value(dataset.BitsStored)
    inliers = trim_outliers(pixels)
    low, high = int(inliers.min()), int(inliers.max())
    if dataset.PixelRepresentation:  # a signed image has no natural black
        return low, high
    # An unsigned image starts from 0, as in a PNG, unless that leaves it little contrast.
    white_level, extent = estimate_white_level(inliers, dataset.BitsStored), high - low
    width = _MAX_RANGE_RATIO * extent
    if not 0 < width < white_level:
        return 0, white_level
    first = low * (white_level - width) // (white_level - extent)
    return first, first + width


def _find_module(dataset: Dataset, sequence: str) -> Dataset:
    """Return `sequence` from an enhanced image's functional groups, or else `dataset` itself."""
    for groups in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        if dataset.get(groups) and dataset[groups][0].get(sequence):
            module: Dataset = dataset[groups][0][sequence][0]
            return module
    return dataset


def _apply_modality_lut(stored: Samples, module: Dataset) -> Samples:
    if module.get("ModalityLUTSequence"):
        lut = module.ModalityLUTSequence[0]
        return _apply_lut(stored, lut, int(lut.LUTDescriptor[1])).astype(float)
    return stored * (_get_first_number(module, "RescaleSlope") or 1.0) + _get_first_number(
        module, "RescaleIntercept"
    )


def _apply_voi_lut(
    values: Samples, dataset: Dataset, decoder_version: DecoderVersion
) -> Samples | None:
    """Return brightness in [0, 1] by the first VOI LUT or window, or None if there is neither."""
    module = _find_module(dataset, "FrameVOILUTSequence")
    if module.get("VOILUTSequence"):
        lut = module.VOILUTSequence[0]
        first_mapped = int(lut.LUTDescriptor[1])
        # Implicit VR does not say whether it is signed, and some writers give US for SS.
        if decoder_version > 1 and (lut.original_encoding[0] or first_mapped > values.max()):
            first_mapped = _reinterpret_word(first_mapped, signed=_is_voi_input_signed(dataset))
        white_level = get_max_sample_value(
            estimate_bit_depth(_read_lut_entries(lut), lut.LUTDescriptor[2])
        )
        return _apply_lut(values, lut, first_mapped) / white_level
    center, width = (
        _get_first_number(module, "WindowCenter"),
        _get_first_number(module, "WindowWidth"),
    )
    if width <= 0:
        return None
    function = module.get("VOILUTFunction")
    if function == "SIGMOID":
        return 0.5 + 0.5 * np.tanh(2 * (values - center) / width)
    ramp_width = width if function == "LINEAR_EXACT" or width < 1 else max(width - 1, 1e-9)
    return (values - (center - width / 2)) / ramp_width


def _is_voi_input_signed(dataset: Dataset) -> bool:
    """Whether any possible stored value has a negative modality value (PS3.3 C.11.2.1.1)."""
    lowest = -(1 << (dataset.BitsStored - 1)) if dataset.PixelRepresentation else 0
    extremes = np.array([lowest, lowest + get_max_sample_value(dataset.BitsStored)])
    modality = _find_module(dataset, "PixelValueTransformationSequence")
    return bool(_apply_modality_lut(extremes, modality).min() < 0)


def _reinterpret_word(value: int, *, signed: bool) -> int:
    return int.from_bytes((value & 0xFFFF).to_bytes(2), signed=signed)


def _apply_lut(values: Samples, lut: Dataset, first_mapped: int) -> Samples:
    """Apply `lut`. pydicom's function wraps the indices at 256 where the entries have 8 bits."""
    indices = np.rint(values).astype(np.int64) - first_mapped
    return _read_lut_entries(lut).take(indices, mode="clip")


def _read_lut_entries(lut: Dataset) -> Samples:
    if not isinstance(lut.LUTData, bytes):
        return np.asarray(lut.LUTData, np.uint16)
    is_packed = len(lut.LUTData) == (lut.LUTDescriptor[0] or 1 << 16)
    word_dtype = "<u2" if lut.original_encoding[1] else ">u2"
    return np.frombuffer(lut.LUTData, "u1" if is_packed else word_dtype)


def _get_first_number(module: Dataset, keyword: str) -> float:
    """Return the first number of the element `keyword`, or 0 if it is missing or empty."""
    return float(np.ravel(module.get(keyword) or 0)[0])
