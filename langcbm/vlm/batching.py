"""Runs a readout over any number of images, decoding the next batch during inference."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np

from langcbm.images.decode import load_pixels
from langcbm.images.memory import PIXEL_BUDGET, call_with_retry, open_source
from langcbm.images.preprocessing import (
    ImageSettings,
    Pixels,
    compute_color_texture_features,
    create_thumbnail,
)
from langcbm.images.source import ImageSource, OutOfMemoryError, UnreadableImageError, hash_source
from langcbm.prediction import ReasonCode
from langcbm.vlm.outputs import Readout, VlmOutput

DECODER_THREAD_COUNT = 4


@dataclass(frozen=True, slots=True)
class ImageResult:
    """The VLM's output for one input, or else the reason that it has none."""

    vlm_output: VlmOutput | None
    reason: str
    sha256: str | None
    reason_code: ReasonCode = ""


@dataclass(frozen=True, slots=True)
class PreprocessedImage:
    """The VLM's input for one image, or else the reason that it could not be decoded."""

    sha256: str | None
    reason: str = ""
    pixels: Pixels | None = None
    thumbnail: Pixels | None = None
    reason_code: ReasonCode = ""


def describe_in_batches(
    readout: Readout, sources: Iterable[ImageSource], settings: ImageSettings
) -> Iterator[list[ImageResult]]:
    """Yield batches with one result for each of `sources`, in order."""
    remaining = iter(sources)
    pending: deque[Future[PreprocessedImage]] = deque()
    with ThreadPoolExecutor(DECODER_THREAD_COUNT) as pool:
        while True:
            prefetch_count = 2 * readout.batch_size - len(pending)
            pending += (
                pool.submit(preprocess_source, source, settings)
                for source in islice(remaining, prefetch_count)
            )
            if not pending:
                return
            batch_size = min(readout.batch_size, len(pending))
            yield describe_batch(readout, [pending.popleft().result() for _ in range(batch_size)])


def preprocess_source(source: ImageSource, settings: ImageSettings) -> PreprocessedImage:
    """Read `source` once, so that the hash is of exactly the bytes that are scored."""
    sha256 = None
    try:
        with open_source(source) as content:
            sha256 = hash_source(content)
            pixels = load_pixels(content, settings)
        thumbnail = call_with_retry(partial(_create_thumbnail, pixels))
    except OutOfMemoryError as error:
        return PreprocessedImage(sha256, str(error), reason_code="out_of_memory")
    except UnreadableImageError as error:
        return PreprocessedImage(sha256, str(error), reason_code="unreadable")
    return PreprocessedImage(sha256, pixels=pixels, thumbnail=thumbnail)


def _create_thumbnail(pixels: Pixels, exclusive: bool) -> Pixels:
    """Even this small allocation can fail while another thread decodes a large image."""
    with PIXEL_BUDGET.reserve(0, exclusive=exclusive):
        return create_thumbnail(pixels)


def describe_batch(readout: Readout, batch: Sequence[PreprocessedImage]) -> list[ImageResult]:
    pixels = [item.pixels for item in batch if item.pixels is not None]
    thumbnails = [item.thumbnail for item in batch if item.thumbnail is not None]
    vlm_outputs = iter(
        add_color_texture_features(readout.describe_images(np.stack(pixels)), thumbnails)
        if pixels
        else ()
    )
    results = []
    for item in batch:
        if item.pixels is None:
            results.append(ImageResult(None, item.reason, item.sha256, item.reason_code))
        elif (vlm_output := next(vlm_outputs)).rejection:
            results.append(ImageResult(None, vlm_output.rejection, item.sha256, "vlm_rejected"))
        else:
            results.append(ImageResult(vlm_output, "", item.sha256))
    return results


def add_color_texture_features(
    vlm_outputs: Sequence[VlmOutput], thumbnails: Sequence[Pixels]
) -> list[VlmOutput]:
    pairs = zip(vlm_outputs, compute_color_texture_features(np.stack(thumbnails)), strict=True)
    return [replace(vlm_output, appearance=features) for vlm_output, features in pairs]
