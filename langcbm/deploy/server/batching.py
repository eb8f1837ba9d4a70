"""Dynamic batching: decodes the images of concurrent requests, and batches them for the VLM."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from PIL import Image

from langcbm.deploy.server.app import log_error
from langcbm.deploy.server.metrics import ServerMetrics
from langcbm.errors import LangCBMError
from langcbm.images.memory import is_allocation_failure
from langcbm.prediction import Prediction, ReasonCode
from langcbm.scoring.model import Model
from langcbm.vlm.batching import DECODER_THREAD_COUNT, PreprocessedImage, preprocess_source


class QueueFullError(Exception):
    """The images do not fit in the queue now. The same request can be retried."""


@dataclass(frozen=True, eq=False)
class _QueuedImage:
    model: Model
    image: PreprocessedImage
    future: asyncio.Future[Prediction]


class BatchingQueue:
    """Its state belongs to the event loop. Only decoding and the model run in threads."""

    def __init__(self, capacity: int, metrics: ServerMetrics) -> None:
        self.capacity = capacity
        self._metrics = metrics
        self._pending_tasks: set[asyncio.Task[Prediction]] = set()
        self._decoded_images: list[_QueuedImage] = []
        self._image_decoded = asyncio.Event()
        self._decode_executor = ThreadPoolExecutor(DECODER_THREAD_COUNT, "decode")
        # Always the same thread, since torch starts a thread pool for each calling thread.
        self._vlm_executor = ThreadPoolExecutor(1, "vlm")
        metrics.queued_images.set_function(lambda: len(self._pending_tasks))

    @asynccontextmanager
    async def run_worker(self) -> AsyncIterator[None]:
        with self._decode_executor, self._vlm_executor:
            worker = asyncio.create_task(self._process_batches())
            yield
            worker.cancel()

    def check_capacity(self, image_count: int) -> None:
        """Raise `QueueFullError` unless `image_count` more images fit."""
        if len(self._pending_tasks) + image_count > self.capacity:
            raise QueueFullError(f"The queue is full: it holds {self.capacity} images.")

    async def predict(self, model: Model, files: Sequence[bytes]) -> list[Prediction]:
        """Return `model.predict(files)`. Cancellation drops the images that the VLM has not begun.

        Raises:
            QueueFullError: if `files` do not all fit in the queue.
            LangCBMError: if the VLM server fails.
        """
        self.check_capacity(len(files))
        tasks = [asyncio.create_task(self._predict_one(model, file)) for file in files]
        self._pending_tasks.update(tasks)
        for task in tasks:
            task.add_done_callback(self._pending_tasks.discard)
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _predict_one(self, model: Model, file: bytes) -> Prediction:
        loop, settings = asyncio.get_running_loop(), model.bundle.manifest.image
        image = await loop.run_in_executor(self._decode_executor, preprocess_source, file, settings)
        if image.pixels is None:
            return _create_failure(image, image.reason, image.reason_code)
        self._decoded_images.append(item := _QueuedImage(model, image, loop.create_future()))
        self._image_decoded.set()
        return await item.future

    async def _process_batches(self) -> None:
        pending_count, last_batch_seconds = 0, 0.0
        while True:
            await self._wait_for_images(1)
            # Clients tend to send again as soon as they have a response. Without a short wait
            # they would split into two small batches that alternate indefinitely.
            expected_count = max(pending_count, len(self._pending_tasks))
            with suppress(TimeoutError):
                async with asyncio.timeout(0.01 + last_batch_seconds / 10):
                    await self._wait_for_images(
                        min(expected_count, self._decoded_images[0].model.readout.batch_size)
                    )
            start_time = time.perf_counter()
            await self._process_batch(self._take_batch())
            pending_count, last_batch_seconds = (
                len(self._pending_tasks),
                time.perf_counter() - start_time,
            )

    async def _wait_for_images(self, image_count: int) -> None:
        while len(self._decoded_images) < image_count:
            self._image_decoded.clear()
            await self._image_decoded.wait()

    def _take_batch(self) -> list[_QueuedImage]:
        """Remove and return the oldest images that are not cancelled, all for one model."""
        model = self._decoded_images[0].model
        active_items = [item for item in self._decoded_images if not item.future.done()]
        batch = [item for item in active_items if item.model is model][: model.readout.batch_size]
        self._decoded_images = [item for item in active_items if item not in batch]
        return batch

    async def _process_batch(self, batch: list[_QueuedImage]) -> None:
        if not batch:
            return
        self._metrics.batch_size.observe(len(batch))
        model, images = batch[0].model, [item.image for item in batch]
        try:
            loop = asyncio.get_running_loop()
            predictions = await loop.run_in_executor(
                self._vlm_executor, _predict_batch, model, images
            )
        except LangCBMError as error:  # a VLM server failure, which affects every queued image
            _set_exception(
                [*batch, *(item for item in self._decoded_images if item.model is model)], error
            )
        except Exception as error:
            if len(batch) == 1:
                _set_exception(batch, error)
            else:  # retry singly, so that only the image that caused it fails
                for item in batch:
                    await self._process_batch([item])
        else:
            for item, prediction in zip(batch, predictions, strict=True):
                if not item.future.done():
                    item.future.set_result(prediction)


def _predict_batch(model: Model, images: list[PreprocessedImage]) -> list[Prediction]:
    """Call `model.predict_preprocessed`. If it raises on a single image, that image is `failed`.

    Raises if a control image fails too, since the fault is then the server's.
    """
    try:
        return model.predict_preprocessed(images)
    except Exception as error:
        if len(images) > 1 or isinstance(error, LangCBMError):
            raise
        log_error(error)
        # Only the type: the message may quote the image.
        reason = f"the model raised {type(error).__name__} on this image"
        reason_code: ReasonCode = (
            "out_of_memory" if is_allocation_failure(error) else "vlm_rejected"
        )
    size = model.bundle.manifest.image.size
    model.predict([Image.new("RGB", (size, size), "gray")])
    return [_create_failure(images[0], reason, reason_code)]


def _create_failure(image: PreprocessedImage, reason: str, reason_code: ReasonCode) -> Prediction:
    return Prediction("failed", reason, sha256=image.sha256, reason_code=reason_code)


def _set_exception(items: list[_QueuedImage], error: Exception) -> None:
    for item in items:
        if not item.future.done():
            item.future.set_exception(error)
