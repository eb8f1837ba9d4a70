"""Image sources: their types, size limits and errors, and reading and identifying their files.

A file's format is detected from its signature (its first bytes), without decoding it.
"""

import errno
import hashlib
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Final, Literal

from PIL import Image

from langcbm.errors import LangCBMError

ImageSource = str | os.PathLike[str] | bytes | Image.Image
"""A file's path, a file's content, or a PIL image."""
ImageContent = bytes | Image.Image
"""A source that is in memory."""

DecoderVersion = Literal[1, 2]
LATEST_DECODER_VERSION: Final = 2

MAX_IMAGE_BYTES = 1 << 30
MAX_PIXELS = 100_000_000
MAX_SIDE = 1_000_000
"""Resampling allocates about 32 bytes for each row and column, whatever the pixel count."""

IMAGE_EXTENSIONS = frozenset(
    {".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp", ".dcm", ".dicom", ".ima"}
)
"""The usual extensions of the supported formats. An image file need not have one."""

_SIGNATURE_BYTES = 512
_RASTER_PATTERN = re.compile(
    rb"\xff\xd8\xff | \x89PNG\r\n | II[*+]\0 | MM\0[*+] | RIFF.{4}WEBP | BM.{13}\0\0\0",
    re.DOTALL | re.VERBOSE,
)
# Without a preamble, a file starts at one of the first tags of group 2 or 8.
_DICOM_PATTERN = re.compile(rb".{128}DICM | [\x02\x08]\0[\0-\x16]\0", re.DOTALL | re.VERBOSE)
# An explicit list, so that an unknown image class gets a `failed` row and is not skipped.
_NON_IMAGE_SOP_CLASS_PATTERN = re.compile(
    rb"""
    (\x02\0\x02\0|\x08\0\x16\0) .{4}  # the SOP class
    1\.2\.840\.10008\.(
        1\.3\.10                      # DICOMDIR
        | 5\.1\.4\.(34|38|39|4[345])  # delivery instructions, layouts, palettes, implant templates
        | 5\.1\.4\.1\.1\.(
            8|9|10|11|129|131         # overlays, waveforms, curves, LUTs, presentation states
            | 88|104|90|91            # reports, documents, assessments, annotations
            | 66|67|68                # raw data, registrations, segmentations, mappings, surfaces
            | 4\.2|77\.1\.5\.3|78|79|80  # spectroscopy, ophthalmic measurements
            | 200|201                 # protocols, inventories
            | 481\.([2-9]|1\d|2[0-25])  # radiotherapy doses, structures, plans and records
        )
    )(?!\d)
    """,
    re.DOTALL | re.VERBOSE,
)


@dataclass(frozen=True, slots=True)
class DecodedImage:
    """The result of one decoder version for one file."""

    image: Image.Image
    defect: str = ""
    """Why `image` misrepresents the file, if it does. It is then valid only for `hash_image`."""


class UnreadableImageError(LangCBMError):
    """The input is not one complete image. The message is the reason, without the path."""


class DecoderError(UnreadableImageError):
    """A decoding library raised an exception. The cause is damage, or else a lack of memory."""


class OutOfMemoryError(UnreadableImageError):
    """The image did not fit in memory. The file may be intact."""


def read_file(path: str | os.PathLike[str], length: int | None = None) -> bytes:
    """Return the content of `path`, or its first `length` bytes.

    Raises:
        UnreadableImageError: if the file is missing, over `MAX_IMAGE_BYTES`, or a pipe or device.
    """
    size = get_file_size(path)
    if length is None:
        check_byte_count(size)
    with _translate_file_errors(), open(path, "rb") as file:  # noqa: PTH123
        return file.read(length or size)


def get_file_size(path: str | os.PathLike[str]) -> int:
    """Raises `UnreadableImageError` unless `path` is a regular file."""
    with _translate_file_errors():
        status = os.stat(path)  # noqa: PTH116  (a Path for each of a million files is slow)
    # Opening a pipe waits for a writer, and a device may never end.
    if not stat.S_ISREG(status.st_mode):
        raise UnreadableImageError("not a file")
    return status.st_size


@contextmanager
def _translate_file_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) == errno.ENOMEM:
            raise MemoryError from error
        raise UnreadableImageError(getattr(error, "strerror", None) or str(error)) from error


def hash_source(source: ImageSource) -> str | None:
    """Return the file's SHA-256, or None if there is no readable file. A path is read in chunks."""
    if isinstance(source, ImageContent):
        return hashlib.sha256(source).hexdigest() if isinstance(source, bytes) else None
    try:
        check_byte_count(get_file_size(source))
        with _translate_file_errors(), open(source, "rb") as file:  # noqa: PTH123
            return hashlib.file_digest(file, "sha256").hexdigest()
    except UnreadableImageError:
        return None


def check_byte_count(count: int) -> None:
    if count > MAX_IMAGE_BYTES:
        raise UnreadableImageError(f"larger than the limit of {MAX_IMAGE_BYTES:,} bytes")


def check_pixel_count(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise UnreadableImageError(f"{width} x {height} pixels is over the limit of {MAX_PIXELS:,}")


def check_side_lengths(width: int, height: int) -> None:
    if not 0 < min(width, height) <= max(width, height) <= MAX_SIDE:
        raise UnreadableImageError(f"{width} x {height} pixels: a side must be 1 to {MAX_SIDE:,}")


def check_frame_count(count: int) -> None:
    if count > 1:
        raise UnreadableImageError(f"holds {count} frames; save each as its own image")


def read_file_signature(path: str | os.PathLike[str]) -> bytes | None:
    """Return the bytes that `is_image` and `is_dicom` need, or None if `path` is unreadable."""
    try:
        return read_file(path, _SIGNATURE_BYTES)
    except UnreadableImageError:
        return None


def is_image(signature: bytes) -> bool:
    return (
        not is_non_image_dicom(signature)
        if is_dicom(signature)
        else bool(_RASTER_PATTERN.match(signature))
    )


def is_dicom(signature: bytes) -> bool:
    return bool(_DICOM_PATTERN.match(signature))


def is_non_image_dicom(signature: bytes) -> bool:
    """Whether it is a kind of DICOM object that is not an image, even if it has pixel data."""
    return is_dicom(signature) and bool(
        _NON_IMAGE_SOP_CLASS_PATTERN.search(signature, 0, _SIGNATURE_BYTES)
    )
