"""Holds the model that is being served, and reloads it when its alias moves."""

import gc
import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from PIL import Image

from langcbm.deploy.server.metrics import ServerMetrics
from langcbm.errors import LangCBMError, VlmUnavailableError
from langcbm.loading import load_model
from langcbm.scoring.model import Model
from langcbm.vlm.settings import VlmServerSettings

RELOAD_BACKOFF_SECONDS = 300
"""A version that could not be loaded is not retried for this long."""

_Identity = tuple[str, str | None]
"""`NAME/N` and the content hash. A replaced registry can reuse a number for another model."""

_logger = logging.getLogger(__name__)


class ModelReloader:
    """A request reads `model` once and keeps it, so it is served by a single version."""

    def __init__(self, uri: str, server: VlmServerSettings | None, metrics: ServerMetrics) -> None:
        """Raises LangCBMError if the model cannot score, unless its VLM server is only down."""
        self._uri = uri
        self._metrics = metrics
        self._last_failure: tuple[_Identity | None, float] = (None, 0.0)
        self._logged_causes: dict[str, str] = {}
        self._needs_garbage_collection = False
        self.model = load_model(uri, server)
        self._loaded_identity: _Identity = (self.model.version, self.model.content_hash)
        self.ready_model: Model | None = None
        """`model`, while its VLM works."""
        metrics.model_info.labels(self.model.version).set(1)
        try:
            self._activate_model(self.model)
        except VlmUnavailableError as error:
            self._log_warning_once("Images cannot be scored yet.", error)

    def mark_vlm_unavailable(self, model: Model) -> None:
        """Reject images immediately until a poll succeeds, so that none waits through retries."""
        if self.ready_model is model:
            self.ready_model = None
            _logger.warning("The VLM server failed. Images are rejected until it is back.")

    @contextmanager
    def poll_in_background(self, interval_seconds: float) -> Iterator[None]:
        stop_event = threading.Event()

        def keep_polling() -> None:
            while not stop_event.wait(interval_seconds):
                self.poll()

        # A daemon, so that a registry that hangs cannot block the exit.
        threading.Thread(target=keep_polling, name="poll", daemon=True).start()
        try:
            yield
        finally:
            stop_event.set()

    def poll(self) -> None:
        """Follow the alias, and retry an unavailable VLM server. A failure changes nothing."""
        if self._needs_garbage_collection:
            self._needs_garbage_collection = False
            gc.collect()  # torch's modules form reference cycles, which keep their weights alive
        if self._uri.startswith("models:") and "@" in self._uri:
            with self._log_failure(
                f"Cannot follow {self._uri}, so {self.model.version} stays in use."
            ):
                self._follow_alias()
        if self.ready_model is None:
            with self._log_failure("Images cannot be scored yet."):
                self._activate_model(self.model)

    def _follow_alias(self) -> None:
        from langcbm.scoring.registry.store import open_store
        from langcbm.scoring.registry.versions import CONTENT_HASH_TAG, resolve_model_uri

        is_stale = True
        try:
            with open_store() as store:
                target = resolve_model_uri(store, self._uri)
            version, (failed_identity, failure_time) = (
                f"{target.name}/{target.version}",
                self._last_failure,
            )
            identity = (version, target.tags.get(CONTENT_HASH_TAG))
            # No backoff while the VLM server is down: it is probably being updated to this version.
            is_backing_off = (
                identity == failed_identity
                and time.monotonic() < failure_time + RELOAD_BACKOFF_SECONDS
            )
            if identity != self._loaded_identity and not (is_backing_off and self.ready_model):
                self._last_failure = (identity, time.monotonic())
                self._activate_model(load_model(f"models:/{version}", self.model.server))
                self._loaded_identity, self._last_failure = identity, (None, 0.0)
            is_stale = identity != self._loaded_identity
        finally:
            self._metrics.alias_stale.set(is_stale)

    def _activate_model(self, model: Model) -> None:
        """Load the VLM and run it on one image before routing requests to `model`."""
        size = model.bundle.manifest.image.size
        # In a temporary thread: an idle torch thread pool would slow the inference thread's pool.
        with ThreadPoolExecutor(1, "load") as loader:
            loader.submit(model.predict, [Image.new("RGB", (size, size))]).result()
        self._needs_garbage_collection = model is not self.model
        self.model = self.ready_model = model
        self._logged_causes.clear()
        self._metrics.model_info.clear()
        self._metrics.model_info.labels(model.version).set(1)
        _logger.info("Model %s is in use. Its hash is %s.", model.version, model.content_hash)

    @contextmanager
    def _log_failure(self, consequence: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # no failure of the registry or a new version may stop serving
            self._log_warning_once(consequence, error)

    def _log_warning_once(self, consequence: str, error: Exception) -> None:
        cause = str(error) if isinstance(error, LangCBMError) else repr(error)
        if self._logged_causes.get(consequence) != cause:
            self._logged_causes[consequence] = cause
            _logger.warning("%s %s", consequence, cause)
