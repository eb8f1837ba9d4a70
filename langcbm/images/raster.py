"""Decodes a JPEG, PNG, TIFF, BMP or WebP file, or a PIL image, to upright 8-bit RGB."""

import io
import math
import re
import struct
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from langcbm.images.bit_depth import scale_signed, scale_to_uint8, scale_unsigned
from langcbm.images.memory import check_decoder_memory, raise_if_allocation_failed
from langcbm.images.source import (
    MAX_PIXELS,
    MAX_SIDE,
    DecodedImage,
    DecoderError,
    DecoderVersion,
    ImageContent,
    UnreadableImageError,
    check_frame_count,
    check_pixel_count,
    is_image,
)

RASTER_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP")

_Tag = ExifTags.Base
_PNG_BIT_DEPTH_OFFSET = 24
_IMAGE_DEPTH_TAG = 32997
_METAMORPH_PLANES_TAG = 33629  # one entry for each plane of an STK file
_PREMULTIPLIED_ALPHA = 1  # of ExtraSamples, where 0 is a channel of any other meaning
_SIGNED_INTEGER = 2  # of SampleFormat

# `check_pixel_count` rejects such images with a reason, so Pillow's warning is redundant.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
# glibc keeps freed blocks of up to 32 MiB in each thread's arena, and returns larger ones at once.
Image.core.set_block_size(64 << 20)


class RasterImage:
    """An image whose header has been read. Every method raises `UnreadableImageError`."""

    def __init__(self, content: ImageContent) -> None:
        self._content = content if isinstance(content, bytes) else b""
        with _translate_errors(self._content):
            self._image = self._open() if isinstance(content, bytes) else content
        self.size = self._image.size
        check_pixel_count(*self.size)
        self.pixel_count = math.prod(self.size)

    def may_have_defect(self) -> bool:
        """False if the header shows that the image passes every check once it decodes."""
        image = self._image
        return image.format == "TIFF" or image.has_transparency_data or max(self.size) > MAX_SIDE

    def decode(self, decoder_version: DecoderVersion) -> DecodedImage:
        """Call once: the result may share this object's pixels."""
        with _translate_errors(self._content):
            check_frame_count(_count_frames(self._image))
            defect = _describe_dropped_planes(_get_tiff_tags(self._image), self.pixel_count)
            image = _convert_to_upright_uint8(self._image, self._content, decoder_version)
            if image.mode == "CMYK" and image.info.get("icc_profile"):
                image = _apply_cmyk_profile(image)
            if image.has_transparency_data:
                image = image if image.mode == "RGBA" else image.convert("RGBA")
                alpha_range = image.getchannel("A").getextrema()
                if alpha_range == (0, 0):
                    defect = "every pixel is fully transparent"
                if alpha_range != (255, 255):
                    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
            return DecodedImage(image if image.mode == "RGB" else image.convert("RGB"), defect)

    def _open(self) -> Image.Image:
        try:
            return Image.open(io.BytesIO(self._content), formats=RASTER_FORMATS)
        except OSError:
            # libwebp allocates its canvas on opening, before Pillow reports the size.
            if pixel_count := _count_webp_pixels(self._content):
                check_decoder_memory(min(pixel_count, MAX_PIXELS))
            raise


@contextmanager
def _translate_errors(content: bytes) -> Iterator[None]:
    try:
        yield
    except UnreadableImageError:
        raise
    except UnidentifiedImageError as error:
        if is_image(content):
            raise UnreadableImageError("its header is truncated, damaged or unusual") from error
        raise UnreadableImageError("not a JPEG, PNG, TIFF, BMP, WebP or DICOM image") from error
    except Image.DecompressionBombError as error:
        raise UnreadableImageError("has far more pixels than the limit") from error
    except Exception as error:  # on damaged bytes, Pillow's decoders raise any exception type
        raise_if_allocation_failed(error)
        raise DecoderError(str(error) or "damaged") from error


def _convert_to_upright_uint8(
    image: Image.Image, content: bytes, decoder_version: DecoderVersion
) -> Image.Image:
    if image.mode == "F":
        raise UnreadableImageError(
            "floating-point pixels have no fixed range; save as 8 or 16 bits"
        )
    is_signed = _get_tiff_tags(image).get(_Tag.SampleFormat, (1,))[0] == _SIGNED_INTEGER
    if image.mode.startswith("I") or (is_signed and decoder_version > 1):
        return _decode_16_bit_grayscale(image, is_signed, decoder_version)
    color_modes = ("RGB",) if decoder_version == 1 else ("RGB", "RGBA")
    if content and image.mode in color_modes and _get_declared_bit_depth(image, content) == 16:
        return _decode_16_bit_color(image, content, decoder_version)
    if not content:  # the caller's image, which must not be modified
        return ImageOps.exif_transpose(image)
    ImageOps.exif_transpose(image, in_place=True)
    return image


def _count_frames(image: Image.Image) -> int:
    """Count frames, excluding TIFF thumbnails and the previews and depth maps of an MPO file."""
    frame_count: int = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
    if frame_count == 1 or not isinstance(image, TiffImageFile):
        return frame_count
    current_page, full_size_count = image.tell(), 1
    for page in range(1, frame_count):
        image.seek(page)
        full_size_count += not image.tag_v2.get(_Tag.NewSubfileType, 0) & 1
    image.seek(current_page)
    return full_size_count


def _describe_dropped_planes(tags: Mapping[int, Any], pixel_count: int) -> str:
    """Name the channels or slices of one TIFF directory that Pillow does not read, if any."""
    sample_count = tags.get(_Tag.SamplesPerPixel, 1)
    extra_samples = tags.get(_Tag.ExtraSamples, ())
    # One extra sample beside RGB or CMYK is the usual padding to a whole word.
    padding_count = sample_count - len(extra_samples) > 1
    if extra_samples.count(0) > padding_count:
        return f"holds {sample_count} channels; save it as RGB, or each channel as its own image"
    # These writers store a stack behind one directory, and state its length elsewhere.
    description = str(tags.get(_Tag.ImageDescription, ""))
    frame_counts = [tags.get(_IMAGE_DEPTH_TAG, 1), np.size(tags.get(_METAMORPH_PLANES_TAG, 0))]
    if match := re.match(
        r"(?:ImageJ|SCIFIO)=.*?^images=(\d+)", description, re.DOTALL | re.MULTILINE
    ):
        frame_counts.append(int(match[1]))
    if match := re.match(r'\{"shape": \[([\d, ]+)\].*"truncated": true', description):
        shape = map(int, match[1].split(","))
        frame_counts.append(math.prod(shape) // (pixel_count * sample_count))
    frame_count = max(frame_counts)
    return f"holds {frame_count} frames; save each as its own image" if frame_count > 1 else ""


def _get_tiff_tags(image: Image.Image) -> Mapping[int, Any]:
    return image.tag_v2 if isinstance(image, TiffImageFile) else {}


def _count_webp_pixels(content: bytes) -> int:
    """Return the canvas area in a WebP header (RFC 9649), or 0 for any other content."""
    chunk = content[8:16] if len(content) >= 30 else b""
    if chunk == b"WEBPVP8X":
        return math.prod(
            int.from_bytes(content[offset : offset + 3], "little") + 1 for offset in (24, 27)
        )
    if chunk == b"WEBPVP8L":
        packed = int.from_bytes(content[21:25], "little")
        return ((packed & 0x3FFF) + 1) * ((packed >> 14 & 0x3FFF) + 1)
    if chunk == b"WEBPVP8 ":
        return math.prod(int(side) & 0x3FFF for side in struct.unpack_from("<2H", content, 26))
    return 0


def _get_declared_bit_depth(image: Image.Image, content: bytes) -> int:
    if isinstance(image, TiffImageFile):
        return int(image.tag_v2.get(_Tag.BitsPerSample, (1,))[0])
    return content[_PNG_BIT_DEPTH_OFFSET] if image.format == "PNG" else 8


def _decode_16_bit_grayscale(
    image: Image.Image, is_signed: bool, decoder_version: DecoderVersion
) -> Image.Image:
    tags = _get_tiff_tags(image)
    bits = tags.get(_Tag.BitsPerSample, (16,))[0]
    samples = np.asarray(ImageOps.exif_transpose(image))
    if bits == 8:  # Pillow reads signed bytes as unsigned
        samples = samples.view(np.int8)
    # Pillow saves any 32-bit image as signed, so there the declared sign is uninformative.
    if samples.min() < 0 or (is_signed and bits <= 16 and decoder_version > 1):
        gray = scale_signed(samples, decoder_version)
    else:
        gray = scale_unsigned(samples, bits, decoder_version)
    # Pillow inverts a TIFF whose zero is white at 8 bits, but not at 16.
    return Image.fromarray(~gray if tags.get(_Tag.PhotometricInterpretation) == 0 else gray)


def _decode_16_bit_color(
    image: Image.Image, content: bytes, decoder_version: DecoderVersion
) -> Image.Image:
    """Decode 16-bit color. Pillow keeps only the high bytes, which loses most of a 12-bit image."""
    from imagecodecs import png_decode, tiff_decode

    tags = _get_tiff_tags(image)
    orientation = image.getexif().get(_Tag.Orientation, 1)
    image.load()  # rejects a damaged file
    samples = tiff_decode(content, 0) if tags else png_decode(content)
    if tags.get(_Tag.PlanarConfiguration) == 2:
        samples = np.moveaxis(samples, 0, -1)
    if image.mode == "RGB":
        decoded = Image.fromarray(scale_unsigned(samples[..., :3], 16, decoder_version))
    else:
        if samples.shape[-1] == 2:  # a PNG with grayscale and alpha
            samples = samples[..., [0, 0, 0, 1]]
        alpha = scale_to_uint8(samples[..., 3])
        visible = alpha > 0 if alpha.any() else None
        colors = scale_unsigned(samples[..., :3], 16, decoder_version, visible)
        mode = "RGBa" if _PREMULTIPLIED_ALPHA in tags.get(_Tag.ExtraSamples, ()) else "RGBA"
        size = (alpha.shape[1], alpha.shape[0])
        decoded = Image.frombytes(mode, size, np.dstack([colors, alpha]).tobytes()).convert("RGBA")
    decoded.getexif()[_Tag.Orientation] = orientation
    return ImageOps.exif_transpose(decoded)


def _apply_cmyk_profile(image: Image.Image) -> Image.Image:
    from PIL import ImageCms

    cmyk_profile, srgb_profile = (
        io.BytesIO(image.info["icc_profile"]),
        ImageCms.createProfile("sRGB"),
    )
    return ImageCms.buildTransform(cmyk_profile, srgb_profile, "CMYK", "RGB").apply(image)
