"""Decodes a file, its content or a PIL image under a model's decoder version.

Version 1 is frozen: it returns the pixels that its models were trained on, or rejects the file.
Every public function raises `UnreadableImageError`, or its subclass `OutOfMemoryError`.
"""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

from PIL import Image

from langcbm.images.memory import (
    PIXEL_BUDGET,
    call_with_retry,
    check_decoder_memory,
    enter_with_retry,
    open_source,
    raise_if_allocation_failed,
)
from langcbm.images.preprocessing import (
    ImageGeometry,
    ImageSettings,
    Pixels,
    preprocess_with_geometry,
)
from langcbm.images.raster import RasterImage
from langcbm.images.source import (
    LATEST_DECODER_VERSION,
    DecodedImage,
    DecoderError,
    DecoderVersion,
    ImageContent,
    ImageSource,
    UnreadableImageError,
    check_side_lengths,
    is_dicom,
    is_non_image_dicom,
)


class _EncodedImage(Protocol):
    """An image file whose header has been read, and whose pixels have not."""

    pixel_count: int

    def decode(self, decoder_version: DecoderVersion) -> DecodedImage: ...


def load_pixels(
    source: ImageSource,
    settings: ImageSettings,
    augment: Callable[[Image.Image], Image.Image] | None = None,
) -> Pixels:
    """Return only the pixels of `load_pixels_with_geometry`."""
    return load_pixels_with_geometry(source, settings, augment)[0]


def load_pixels_with_geometry(
    source: ImageSource,
    settings: ImageSettings,
    augment: Callable[[Image.Image], Image.Image] | None = None,
) -> tuple[Pixels, ImageGeometry]:
    """Decode and preprocess `source`. Every model input is made by this function.

    With `augment`, the geometry refers to the augmented image.
    """

    def preprocess(content: ImageContent, exclusive: bool) -> tuple[Pixels, ImageGeometry]:
        with _open_checked(content, settings.decoder_version, exclusive) as image:
            try:
                return preprocess_with_geometry(augment(image) if augment else image, settings)
            except Exception as error:  # one image must not stop a job
                raise_if_allocation_failed(error)
                raise UnreadableImageError(
                    f"its {image.width} x {image.height} pixels cannot be preprocessed: {error!r}"
                ) from error

    with open_source(source) as content:
        return call_with_retry(lambda exclusive: preprocess(content, exclusive))


@contextmanager
def open_image(source: ImageSource, decoder_version: DecoderVersion) -> Iterator[Image.Image]:
    """Yield the decoded image while its pixels are reserved in the process-wide budget.

    Do not nest calls, and do not keep the image after the block.
    """
    with (
        open_source(source) as content,
        enter_with_retry(
            lambda exclusive: _open_checked(content, decoder_version, exclusive)
        ) as image,
    ):
        yield image


def decode_image(
    source: ImageSource, decoder_version: DecoderVersion = LATEST_DECODER_VERSION
) -> Image.Image:
    """Return the image as a viewer shows it: upright, windowed, and composited on white.

    The result is outside the pixel budget. Concurrent callers use `open_image`.
    """
    with open_image(source, decoder_version) as image:
        return image.copy()


def check_image(source: ImageSource) -> None:
    """Raise if the latest decoder rejects an image for which `hash_image` has succeeded.

    The pixels are decoded only if the header is inconclusive.
    """
    with open_source(source) as content:
        encoded = call_with_retry(lambda _: _read_header(content))
        if not isinstance(encoded, RasterImage) or encoded.may_have_defect():
            with open_image(content, LATEST_DECODER_VERSION):
                pass


def hash_image(source: ImageSource) -> str:
    """Return the image's identity, which `splits.json` and confirmed cases store.

    It is the hash of decoder version 1's pixels, even where those have a defect, so it never
    changes. Only where they are uniform and the file is not, it is the hash of the latest
    version's pixels, or else of the file. `check_image` tells whether a model can use the image.
    """

    def compute_hash(content: ImageContent, exclusive: bool) -> str:
        with _reserve_pixels(encoded := _read_header(content), exclusive):
            image = encoded.decode(1).image
            if not _is_uniform(image):
                return hash_pixels(image)
            latest = _read_header(content).decode(LATEST_DECODER_VERSION)
            if not _is_uniform(latest.image):
                return hash_pixels(latest.image)
            if not latest.defect:
                return hash_pixels(image)
            file_bytes = content if isinstance(content, bytes) else content.tobytes()
            return hashlib.sha256(file_bytes).hexdigest()

    with open_source(source) as content:
        return call_with_retry(lambda exclusive: compute_hash(content, exclusive))


def hash_pixels(image: Image.Image) -> str:
    """Return a hash of the size and pixels of `image`, independent of its file format."""
    digest = hashlib.sha256(repr(image.size).encode())
    digest.update(image.tobytes())
    return digest.hexdigest()


@contextmanager
def _open_checked(
    content: ImageContent, decoder_version: DecoderVersion, exclusive: bool
) -> Iterator[Image.Image]:
    if isinstance(content, bytes) and is_non_image_dicom(content):
        raise UnreadableImageError("a DICOM object that is not an image")
    encoded = _read_header(content)
    if isinstance(encoded, RasterImage):  # DICOM's sides have 16 bits
        check_side_lengths(*encoded.size)
    with _reserve_pixels(encoded, exclusive):
        decoded = encoded.decode(decoder_version)
        if decoder_version == 1 and (decoded.defect or _is_uniform(decoded.image)):
            _check_version_1(decoded, _read_header(content).decode(LATEST_DECODER_VERSION))
        if decoded.defect:
            raise UnreadableImageError(decoded.defect)
        yield decoded.image


def _check_version_1(decoded: DecodedImage, latest: DecodedImage) -> None:
    """Raise if version 1's image is wrong or blank because of the version or of the file."""
    if latest.defect:
        raise UnreadableImageError(
            f"{latest.defect} (a model that was trained on such files needs retraining)"
        )
    if decoded.defect or not _is_uniform(latest.image):
        raise UnreadableImageError(
            "the model's decoder (`decoder_version` 1) misreads this kind of file; "
            "the model needs retraining to score it"
        )


def _read_header(content: ImageContent) -> _EncodedImage:
    if not isinstance(content, bytes) or not is_dicom(content):
        return RasterImage(content)
    try:
        from langcbm.images.dicom.decode import DicomImage
    except ImportError as error:
        raise_if_allocation_failed(error)
        raise
    return DicomImage(content)


@contextmanager
def _reserve_pixels(encoded: _EncodedImage, exclusive: bool) -> Iterator[None]:
    with PIXEL_BUDGET.reserve(encoded.pixel_count, exclusive=exclusive):
        try:
            yield
        except DecoderError:
            check_decoder_memory(encoded.pixel_count)
            raise


def _is_uniform(image: Image.Image) -> bool:
    return image.getcolors(1) is not None  # stops at the second color
