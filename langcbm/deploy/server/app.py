"""Builds a FastAPI application with request logging, authentication and body size limits.

The scoring server and the review page share it. No log line or metric holds text from a client.
"""

import asyncio
import logging
import time
import traceback
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from fastapi import APIRouter, FastAPI
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from langcbm.deploy.server.auth import PROBE_PATHS, AccessPolicy, AuthMiddleware
from langcbm.deploy.server.metrics import ServerMetrics
from langcbm.deploy.server.responses import (
    RetryAfterError,
    build_error_response,
    register_exception_handlers,
)

CLIENT_CLOSED_REQUEST = 499  # as nginx logs it
MAX_JSON_BYTES = 4_000_000
MAX_BUFFERED_BODIES = 16
"""The requests in progress on one path may hold this many times its limit in total."""
BODY_READ_TIMEOUT_SECONDS = 60.0

_logger = logging.getLogger(__name__)


def create_app(
    routers: Iterable[APIRouter],
    access: AccessPolicy,
    metrics: ServerMetrics,
    upload_limits: Mapping[str, int],
) -> FastAPI:
    """`upload_limits` gives the maximum body size in bytes for each path that accepts files."""
    app = FastAPI(
        title="LangCBM",
        # These two pages load their scripts from a CDN.
        docs_url=None,
        redoc_url=None,
        # FastAPI would send requests to any OpenTelemetry exporter that the environment names.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        middleware=[
            Middleware(RequestLogMiddleware, metrics),
            Middleware(AuthMiddleware, access),
            Middleware(BodyLimitMiddleware, upload_limits),
        ],
    )
    register_exception_handlers(app)
    for router in routers:
        app.include_router(router)
    return app


def log_error(error: Exception) -> None:
    """Log the type and the traceback, without the message, which may quote a request."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    _logger.error("%s, raised at\n%s", type(error).__name__, frames)


@dataclass(frozen=True)
class RequestLogMiddleware:
    """Logs and counts each request. Catches unexpected errors, whose messages may quote it."""

    app: ASGIApp
    metrics: ServerMetrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        start_time, status_code = time.perf_counter(), CLIENT_CLOSED_REQUEST

        async def send_and_record_status(message: Message) -> None:
            nonlocal status_code
            status_code = message.get("status", status_code)
            await send(message)

        try:
            await self.app(scope, receive, send_and_record_status)
        except ClientDisconnect:
            pass
        except Exception as error:
            log_error(error)
            response = build_error_response(500, "The server failed. Its log says where.")
            await response(scope, receive, send_and_record_status)
        route = scope["route"].path if "route" in scope else "other"
        seconds = time.perf_counter() - start_time
        self.metrics.request_counter.labels(route, status_code).inc()
        self.metrics.request_seconds.labels(route).observe(seconds)
        if route not in (*PROBE_PATHS, "/metrics"):
            _logger.info("%s %d %.0f ms", route, status_code, 1000 * seconds)


class BodyLimitMiddleware:
    """Bounds each body's size, their total and the read time. Starlette bounds only the first."""

    def __init__(self, app: ASGIApp, limits: Mapping[str, int]) -> None:
        """`limits` gives the maximum bytes by path. Other paths get `MAX_JSON_BYTES`."""
        self._app = app
        self._limits = limits
        self._buffered_bytes: Counter[str] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        pool = scope["path"] if scope["path"] in self._limits else "json"
        limit = self._limits.get(pool, MAX_JSON_BYTES)
        too_large_detail = f"The body is over the limit of {limit:,} bytes."
        declared_bytes, received_bytes, is_complete = (
            int(Headers(scope=scope).get("content-length", 0)),
            0,
            False,
        )

        async def receive_within_limits() -> Message:
            nonlocal received_bytes, is_complete
            if declared_bytes > limit:
                raise HTTPException(413, too_large_detail)
            try:
                async with asyncio.timeout(None if is_complete else BODY_READ_TIMEOUT_SECONDS):
                    message = await receive()
            except TimeoutError:
                raise HTTPException(408, "The body stopped arriving.") from None
            size, is_complete = len(message.get("body", b"")), not message.get("more_body")
            received_bytes += size
            self._buffered_bytes[pool] += size
            if received_bytes > limit:
                raise HTTPException(413, too_large_detail)
            if size and self._buffered_bytes[pool] > MAX_BUFFERED_BODIES * limit:
                raise RetryAfterError(429, "The server holds as many uploads as it can.")
            return message

        try:
            await self._app(scope, receive_within_limits, send)
        finally:
            self._buffered_bytes[pool] -= received_bytes
