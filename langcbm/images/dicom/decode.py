"""Decodes a DICOM file to 8-bit RGB.

The module is also a pydicom plug-in (`is_available` and `decode_frame`) that decodes the JPEG
family with imagecodecs. Of pydicom's plug-ins for lossless JPEG, one is under the GPL and the other
aborts the process on a damaged file.
"""

import struct
from collections.abc import Iterator
from functools import cache
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydicom import Dataset, uid
from pydicom.encaps import generate_fragments, get_frame
from pydicom.pixels import apply_color_lut, get_decoder
from pydicom.pixels.decoders.base import Decoder, DecodeRunner

from langcbm.images.bit_depth import Samples, scale_to_uint8, scale_unsigned
from langcbm.images.dicom.dataset import measure_inflated_size, read_dicom, redact_dicom_errors
from langcbm.images.dicom.grayscale import render_grayscale
from langcbm.images.source import (
    DecodedImage,
    DecoderVersion,
    UnreadableImageError,
    check_frame_count,
    check_pixel_count,
)

_JPEG_START = b"\xff\xd8\xff"
_JPEG_2000_START = b"\xff\x4f\xff\x51"

_END_MARKER = b"\xff\xd9"
_FRAME_MARKERS = {0xC0, 0xC1, 0xC2, 0xC3, 0xF7}
_LOSSY_JPEG = {uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit}
_JPEG = {*_LOSSY_JPEG, uid.JPEGLossless, uid.JPEGLosslessSV1}
_JPEG_2000 = {
    uid.JPEG2000Lossless,
    uid.JPEG2000,
    uid.HTJ2KLossless,
    uid.HTJ2KLosslessRPCL,
    uid.HTJ2K,
}
_DAMAGED_HEADER = "its DICOM header is truncated or damaged"


class DicomImage:
    """A DICOM file. It raises `UnreadableImageError`, whose message quotes no header text."""

    def __init__(self, content: bytes) -> None:
        self._content = content
        self._dataset: Dataset | None = None
        with redact_dicom_errors(_DAMAGED_HEADER):
            # A deflated header cannot be parsed without inflating the pixels, so count its bytes.
            self.pixel_count = measure_inflated_size(content)
            if not self.pixel_count:
                self._dataset = read_dicom(content)
                width, height = _get_size(self._dataset)
                check_pixel_count(width, height)
                self.pixel_count = max(0, width * height)

    def decode(self, decoder_version: DecoderVersion) -> DecodedImage:
        """Call once: it may correct the dataset's photometric interpretation."""
        dataset, defect = self._dataset or read_dicom(self._content), ""
        with redact_dicom_errors(_DAMAGED_HEADER):
            _check_header(dataset)
        with redact_dicom_errors("its DICOM pixel data is truncated or damaged"):
            if _has_mislabeled_ycbcr(dataset):
                if decoder_version == 1:
                    defect = "its JPEG stream is YCbCr, and its DICOM header says RGB"
                else:
                    dataset.PhotometricInterpretation = "YBR_FULL"
            samples, layout = _decode_pixel_data(dataset)
        with redact_dicom_errors("its DICOM window or look-up table is damaged"):
            color_space = layout["photometric_interpretation"]
            if color_space in ("MONOCHROME1", "MONOCHROME2") and samples.ndim == 2:
                return render_grayscale(samples, dataset, decoder_version)
            colors = _convert_to_rgb(samples, color_space, dataset, decoder_version)
            return DecodedImage(Image.fromarray(colors), defect)


def _get_size(dataset: Dataset) -> tuple[int, int]:
    return int(dataset.get("Columns") or 0), int(dataset.get("Rows") or 0)


def _has_mislabeled_ycbcr(dataset: Dataset) -> bool:
    syntax = dataset.file_meta.TransferSyntaxUID
    return bool(
        _select_decoder(syntax).is_encapsulated
        and (dataset.SamplesPerPixel, dataset.PhotometricInterpretation) == (3, "RGB")
        and _is_undeclared_ycbcr(get_frame(dataset.PixelData, 0, number_of_frames=1), syntax)
    )


def _check_header(dataset: Dataset) -> None:
    check_frame_count(int(dataset.get("NumberOfFrames") or 1))
    check_pixel_count(*_get_size(dataset))
    if (dataset.get("BitsAllocated") or 0) > 16:
        raise UnreadableImageError("has more than 16 bits a sample")
    if not dataset.get("PixelData"):
        raise UnreadableImageError("a DICOM file without pixel data: truncated, or not an image")
    if dataset.SamplesPerPixel not in (1, 3):
        raise UnreadableImageError("its DICOM colour space is not one that is read")


def _decode_pixel_data(dataset: Dataset) -> tuple[Samples, dict[str, Any]]:
    """Decode the pixel data, counting the stored frames since NumberOfFrames may be too low."""
    decoder = _select_decoder(dataset.file_meta.TransferSyntaxUID)
    if decoder.is_encapsulated:
        fragments = generate_fragments(dataset.PixelData)
        check_frame_count(
            sum(part.startswith((_JPEG_START, _JPEG_2000_START)) for part in fragments)
        )
    samples, layout = decoder.as_array(dataset)
    check_frame_count(int(layout["number_of_frames"]))
    return samples, layout


def _convert_to_rgb(
    samples: Samples, color_space: str, dataset: Dataset, decoder_version: DecoderVersion
) -> NDArray[np.uint8]:
    """`color_space` is that of `samples`, which are already RGB where the file declares YBR."""
    if color_space == "PALETTE COLOR" and samples.ndim == 2:
        colors = apply_color_lut(samples, dataset)[..., :3]
        return scale_to_uint8(colors, 8 * colors.itemsize)
    if color_space == "RGB" and samples.ndim == 3:
        return scale_unsigned(samples, dataset.BitsStored, decoder_version)
    raise UnreadableImageError("its DICOM colour space is not one that is read")


@cache
def _select_decoder(syntax: uid.UID) -> Decoder:
    if is_available(syntax):
        decoder = Decoder(syntax)
        decoder.add_plugin("imagecodecs", (__name__, decode_frame.__name__))
        return decoder
    if syntax in (*uid.UncompressedTransferSyntaxes, uid.RLELossless):
        return get_decoder(syntax)
    raise UnreadableImageError("its DICOM transfer syntax is not one that is read")


def is_available(syntax: str) -> bool:
    return syntax in _JPEG or syntax in _JPEG_2000 or syntax in uid.JPEGLSTransferSyntaxes


def decode_frame(frame: bytes, runner: DecodeRunner) -> bytes:
    # Decoders fill in the rest of a truncated frame, and allocate whatever size it declares.
    # Any padding may follow the end marker. An embedded thumbnail's precedes the frame header.
    header_offset = _find_frame_header(frame, runner.transfer_syntax)
    if frame.rfind(_END_MARKER) < header_offset:
        raise ValueError("the frame is truncated")
    if _read_frame_size(frame, header_offset, runner.transfer_syntax) != (
        runner.rows,
        runner.columns,
    ):
        raise ValueError("the frame's size differs from Rows and Columns")
    try:
        return _decode_samples(frame, runner)
    except MemoryError:  # pydicom keeps only the message of a plug-in's exception
        raise RuntimeError("out of memory") from None


def _is_undeclared_ycbcr(frame: bytes, syntax: str) -> bool:
    """Whether a three-component frame is YCbCr by signs that pydicom does not look for.

    Those are chroma subsampling and Adobe's transform flag. pydicom acts on a JFIF marker and on
    components named R, G and B.
    """
    if syntax not in _LOSSY_JPEG:
        return False
    prefixes = [frame[offset + 4 : offset + 16] for offset in _iterate_segments(frame)]
    offset = _find_frame_header(frame, syntax) + 10
    components = frame[offset : offset + 9]  # identifier, sampling factors, table; three times
    if components[::3].upper() == b"RGB" or any(p.startswith(b"JFIF") for p in prefixes):
        return False
    is_subsampled = len(set(components[1::3])) > 1
    return is_subsampled or any(p.startswith(b"Adobe") and p[11] == 1 for p in prefixes)


def _decode_samples(frame: bytes, runner: DecodeRunner) -> bytes:
    if runner.transfer_syntax in _JPEG:
        samples = _decode_jpeg(frame, runner)
    elif runner.transfer_syntax in _JPEG_2000:
        samples = imagecodecs.jpeg2k_decode(frame, planar=False)
        if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):
            runner.set_option("photometric_interpretation", "RGB")
    else:
        samples = imagecodecs.jpegls_decode(frame)
    runner.set_option("planar_configuration", 0)
    runner.set_option("bits_allocated", 8 * samples.itemsize)
    return samples.tobytes()


def _decode_jpeg(frame: bytes, runner: DecodeRunner) -> Samples:
    """Take the color space from the DICOM header, since the JPEG stream often omits it."""
    if runner.samples_per_pixel == 1:
        return imagecodecs.jpeg8_decode(frame)
    if runner.transfer_syntax in _LOSSY_JPEG and "YBR" in runner.photometric_interpretation:
        runner.set_option("photometric_interpretation", "RGB")
        return imagecodecs.jpeg8_decode(frame, colorspace="YCbCr", outcolorspace="RGB")
    return imagecodecs.jpeg8_decode(frame, colorspace="RGB", outcolorspace="RGB")


def _read_frame_size(frame: bytes, header_offset: int, syntax: str) -> tuple[int, ...]:
    """Return the rows and columns that the frame header declares."""
    if syntax in _JPEG_2000:
        right, bottom, left, top = struct.unpack_from(">4I", frame, header_offset + 8)
        return bottom - top, right - left
    return struct.unpack_from(">2H", frame, header_offset + 5)


def _find_frame_header(frame: bytes, syntax: str) -> int:
    if syntax in _JPEG_2000:
        return frame.index(_JPEG_2000_START)
    return max(_iterate_segments(frame))


def _iterate_segments(frame: bytes) -> Iterator[int]:
    """Yield the offset of each JPEG segment, up to and including the frame header."""
    offset = 2
    while (marker := frame[offset + 1]) not in _FRAME_MARKERS:
        yield offset
        offset += 1 if marker == 0xFF else 2 + int.from_bytes(frame[offset + 2 : offset + 4])
    yield offset
