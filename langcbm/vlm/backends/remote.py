"""The remote back end: the `generate` readout on an OpenAI-compatible server.

Canary images verify that the server runs this model, both on connection and during a job.
"""

import base64
import io
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import cycle
from pathlib import Path
from threading import Event
from typing import Any

from PIL import Image

from langcbm.concepts.schema import Schema
from langcbm.errors import LangCBMError, VlmUnavailableError
from langcbm.images.preprocessing import ImageSettings, Pixels
from langcbm.vlm.backends.transport import BadRequestError, RemoteService, Transport
from langcbm.vlm.canaries import (
    CANARY_COUNT_WITH_LOGPROBS,
    CANARY_LOGPROB_TOLERANCE,
    CANARY_TOKEN_COUNT,
    MAX_CANARY_MISMATCH_FRACTION,
    Canaries,
    create_canary_image,
)
from langcbm.vlm.logprobs import LogprobParser
from langcbm.vlm.outputs import TOP_LOGPROB_COUNT, Generation, Readout, VlmOutput
from langcbm.vlm.settings import (
    VLM_API_KEY_VARIABLE,
    VLM_MODEL_VARIABLE,
    InferenceConfig,
    VlmServerSettings,
)

CANARY_INTERVAL_SECONDS = 1.0
"""A canary follows a batch if this long has passed since the last one. No restart is faster."""

_MISMATCH_HINT = "Serve the directory that `langcbm pull --server-weights` writes for this version."

_ISOLATION_ATTEMPTS = 2
"""How often an image must fail between two control requests that succeed, to count as rejected."""


_SERVICE = RemoteService(
    "The VLM server", VLM_API_KEY_VARIABLE, VLM_MODEL_VARIABLE, VlmUnavailableError
)


class RemoteBackend:
    """Verifies the server with the canaries, before any of the user's images is sent.

    Raises:
        VlmUnavailableError: if the server is down.
        LangCBMError: if it rejects the requests, or runs another model.
    """

    def __init__(
        self,
        server: VlmServerSettings,
        prompt: str,
        image_settings: ImageSettings,
        schema: Schema,
        canaries_path: Path,
    ) -> None:
        if not canaries_path.is_file():
            raise LangCBMError(
                f"The model has no {canaries_path.name}, so no server can be checked against it. "
                "Run `dvc repro` with `generate` in `describe.readouts`."
            )
        self.config = InferenceConfig(
            backend="remote",
            readout="generate",
            precision=None,
            device=None,
            # Several rounds of requests, since the server idles while a batch's last ones finish.
            batch_size=4 * server.concurrency,
        )
        canaries = Canaries.read_json(canaries_path)
        self.readout: Readout = RemoteReadout(
            server, prompt, image_settings, schema, canaries, self.config.batch_size
        )


class RemoteReadout:
    """Thread-safe. All callers together have at most `server.concurrency` requests in flight."""

    def __init__(
        self,
        server: VlmServerSettings,
        prompt: str,
        image_settings: ImageSettings,
        schema: Schema,
        canaries: Canaries,
        batch_size: int,
    ) -> None:
        self.batch_size = batch_size
        self._client = ChatClient(server, prompt)
        self._transport = self._client.transport
        self._pool = ThreadPoolExecutor(server.concurrency, "vlm")
        self._logprob_parser = LogprobParser(schema)
        self._canaries, self._image_size = canaries, image_settings.size
        self._verified_time: float | None = None
        self._last_canary_time = 0.0
        self._verify_server(LangCBMError)

    def describe_images(self, pixels: Pixels) -> list[VlmOutput]:
        """Raises VlmUnavailableError if the server is down, or has changed its model."""
        if self._needs_verification():
            self._verify_server(VlmUnavailableError)
        seeds = []
        if time.monotonic() - self._last_canary_time >= CANARY_INTERVAL_SECONDS:
            seeds, self._last_canary_time = [next(self._monitoring_seeds)], time.monotonic()
        vlm_outputs, generations = self._describe_concurrently(pixels, seeds)
        if self._needs_verification() or self._find_mismatches(seeds, generations):
            self._verify_server(VlmUnavailableError)
        return vlm_outputs

    def _needs_verification(self) -> bool:
        return self._verified_time is None or self._transport.last_outage_time > self._verified_time

    def _verify_server(self, error_type: type[LangCBMError]) -> None:
        self._verified_time = None
        seeds = range(len(self._canaries.answers))
        _, generations = self._describe_concurrently([], seeds[:CANARY_COUNT_WITH_LOGPROBS])
        if generations[0].prompt_token_count not in (None, self._canaries.prompt_tokens):
            raise error_type(
                f"{self._transport.name} makes {generations[0].prompt_token_count} tokens of the "
                "prompt and image, and this model was trained on "
                f"{self._canaries.prompt_tokens}. {_MISMATCH_HINT}"
            )
        if not generations[0].has_logprobs:  # text alone is weaker evidence, so use more canaries
            generations += self._describe_concurrently([], seeds[len(generations) :])[1]
        seeds = seeds[: len(generations)]
        mismatches = self._find_mismatches(seeds, generations)
        if len(mismatches) > MAX_CANARY_MISMATCH_FRACTION * len(seeds):
            raise error_type(
                f"{self._transport.name} does not run this model: it answers {len(mismatches)} of "
                f"{len(seeds)} canary images differently. {_MISMATCH_HINT}"
            )
        self._monitoring_seeds = cycle([seed for seed in seeds if seed not in mismatches])
        self._verified_time = self._last_canary_time = time.monotonic()

    def _find_mismatches(
        self, seeds: Sequence[int], generations: Sequence[Generation]
    ) -> list[int]:
        pairs = zip(seeds, generations, strict=True)
        return [
            seed
            for seed, generation in pairs
            if self._canaries.compute_distance(seed, generation) > CANARY_LOGPROB_TOLERANCE
        ]

    def _describe_concurrently(
        self, images: Iterable[Pixels], seeds: Sequence[int]
    ) -> tuple[list[VlmOutput], list[Generation]]:
        """Describe `images` and the canaries of `seeds` concurrently. An error cancels the rest."""
        cancel_event = Event()
        image_futures = [
            self._pool.submit(self._describe_image, image, cancel_event) for image in images
        ]
        canary_futures = [
            self._pool.submit(self._describe_canary, seed, cancel_event) for seed in seeds
        ]
        futures: list[Future[Any]] = [*image_futures, *canary_futures]
        try:
            return [f.result() for f in image_futures], [f.result() for f in canary_futures]
        finally:
            cancel_event.set()
            for future in futures:
                future.cancel()

    def _describe_canary(self, seed: int, cancel_event: Event) -> Generation:
        # One token more than was recorded, since servers differ when EOS falls on the limit.
        image = create_canary_image(seed, self._image_size)
        return self._client.describe_image(image, CANARY_TOKEN_COUNT + 1, cancel_event)

    def _describe_image(self, image: Pixels, cancel_event: Event) -> VlmOutput:
        try:
            generation = self._client.describe_image(image, self._canaries.max_tokens, cancel_event)
        except (BadRequestError, VlmUnavailableError):
            if cancel_event.is_set():
                raise
            return self._isolate_failure(image)
        return self._logprob_parser.parse_generation(generation)

    def _isolate_failure(self, image: Pixels) -> VlmOutput:
        """Reject `image` only if the same request with a canary succeeds before and after it.

        Raises:
            LangCBMError: as `Transport.request_completion` does, if that control request fails too.
        """
        no_retry = Event()
        no_retry.set()
        describe = partial(
            self._client.describe_image, max_tokens=self._canaries.max_tokens, cancel_event=no_retry
        )
        control_image = create_canary_image(0, self._image_size)
        describe(control_image)
        for _ in range(_ISOLATION_ATTEMPTS):
            try:
                return self._logprob_parser.parse_generation(describe(image))
            except (BadRequestError, VlmUnavailableError) as error:
                detail = str(error).removeprefix(self._transport.name)
            describe(control_image)
        return VlmOutput("", rejection=f"for this image only, the VLM server{detail}")


class ChatClient:
    """Requests the description of one image. Thread-safe."""

    def __init__(self, server: VlmServerSettings, prompt: str) -> None:
        self._model, self._prompt = server.model, prompt
        self.transport = Transport(
            _SERVICE,
            server.url,
            concurrency=server.concurrency,
            timeout_seconds=server.timeout_seconds,
            retry_timeout_seconds=server.retry_timeout_seconds,
        )

    def describe_image(self, pixels: Pixels, max_tokens: int, cancel_event: Event) -> Generation:
        """Raises as `Transport.request_completion` does."""
        content = [
            {"type": "text", "text": self._prompt},
            {"type": "image_url", "image_url": {"url": to_data_url(pixels)}},
        ]
        request = {
            **({"model": self._model} if self._model else {}),
            "messages": [{"role": "user", "content": content}],
            "temperature": 0,
            "max_completion_tokens": max_tokens,
            "logprobs": True,
            "top_logprobs": TOP_LOGPROB_COUNT,
        }
        return self.transport.request_completion(request, cancel_event)


def to_data_url(pixels: Pixels) -> str:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(buffer.getbuffer()).decode()}"
