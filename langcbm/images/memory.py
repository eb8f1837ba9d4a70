"""Bounds the memory of concurrent decoding, and distinguishes allocation failures from damage."""

import mmap
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import TypeVar

from langcbm.images.source import (
    DecoderError,
    ImageContent,
    ImageSource,
    OutOfMemoryError,
    get_file_size,
    read_file,
)

T = TypeVar("T")

# Upper estimates of a decoder's working memory. JPEG 2000 needs the most.
_DECODER_BASE_BYTES = 16 << 20
_DECODER_BYTES_PER_PIXEL = 24
_ALLOCATION_FAILURE = re.compile(
    r"(out of|insufficient|not enough) memory|(unable to|cannot|can't|could not|failed to) allocate"
    r"|bad_alloc|failed to map segment|decoder error -9\b|error -4 while decompressing",
    re.IGNORECASE,
)


class WeightedSemaphore:
    """A weighted semaphore. An amount over `capacity` is granted once nothing else is reserved.

    Not reentrant: a thread must leave one reservation before it makes another.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._available = capacity
        self._released = threading.Condition()
        # Only the holder waits for capacity, so small amounts cannot starve a large one.
        self._queue_lock = threading.Lock()

    @contextmanager
    def reserve(self, amount: int, *, exclusive: bool = False) -> Iterator[None]:
        amount = self.capacity if exclusive else min(amount, self.capacity)
        with self._queue_lock, self._released:
            self._released.wait_for(lambda: amount <= self._available)
            self._available -= amount
        try:
            yield
        finally:
            with self._released:
                self._available += amount
                self._released.notify()


# A thread that needs both reserves file bytes first, so they cannot deadlock.
FILE_BYTE_BUDGET = WeightedSemaphore(128 << 20)
PIXEL_BUDGET = WeightedSemaphore(50_000_000)


@contextmanager
def open_source(source: ImageSource) -> Iterator[ImageContent]:
    """Yield the content of a path, reserved in `FILE_BYTE_BUDGET`, or any other source as it is."""
    if isinstance(source, ImageContent):
        yield source
        return
    with enter_with_retry(lambda exclusive: _open_file(source, exclusive)) as content:
        yield content


@contextmanager
def _open_file(path: str | os.PathLike[str], exclusive: bool) -> Iterator[bytes]:
    with FILE_BYTE_BUDGET.reserve(get_file_size(path), exclusive=exclusive):
        yield read_file(path)


@contextmanager
def enter_with_retry(create_context: Callable[[bool], AbstractContextManager[T]]) -> Iterator[T]:
    """`call_with_retry` for entering a context. The caller's block runs once."""
    with ExitStack() as stack:
        yield call_with_retry(lambda exclusive: stack.enter_context(create_context(exclusive)))


def call_with_retry(attempt: Callable[[bool], T]) -> T:
    """Call `attempt(exclusive)` with False, then with True if it may have run out of memory.

    Raises:
        OutOfMemoryError: if the exclusive attempt raises `MemoryError`.
    """
    with suppress(MemoryError, DecoderError):
        return attempt(False)
    # Outside the handlers, whose tracebacks keep the failed attempt's buffers alive.
    with suppress(MemoryError):
        return attempt(True)
    raise OutOfMemoryError("not enough memory to decode it, even with no other image in progress")


def is_allocation_failure(error: Exception) -> bool:
    """Whether `error` is a `MemoryError`, or a native library's report of the same."""
    return isinstance(error, MemoryError) or bool(_ALLOCATION_FAILURE.search(str(error)))


def raise_if_allocation_failed(error: Exception) -> None:
    if is_allocation_failure(error):
        raise MemoryError from None


def check_decoder_memory(pixel_count: int) -> None:
    """Raise `MemoryError` unless a decoder's working memory for `pixel_count` can be mapped.

    libjpeg, libwebp and OpenJPEG failures reach Python with one message for damaged data and
    for a failed allocation. The mapping is never written, so it uses no physical memory.
    """
    size = _DECODER_BASE_BYTES + _DECODER_BYTES_PER_PIXEL * pixel_count
    try:
        mmap.mmap(-1, size, access=mmap.ACCESS_COPY).close()
    except OSError:
        raise MemoryError from None
