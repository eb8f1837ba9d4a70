"""Binds a socket, configures logging, and runs an application until a signal stops it."""

import gc
import logging
import signal
import socket
import sys

import uvicorn
from fastapi import FastAPI

from langcbm.errors import LangCBMError

SHUTDOWN_TIMEOUT_SECONDS = 30

_CONTENT_SECURITY_POLICY = (
    "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "object-src 'none'; require-trusted-types-for 'script'"
)
_SECURITY_HEADERS = [
    ("Cache-Control", "no-store"),
    ("Content-Security-Policy", _CONTENT_SECURITY_POLICY),
    ("Cross-Origin-Resource-Policy", "same-origin"),
    ("X-Content-Type-Options", "nosniff"),
]


def bind_socket(host: str, port: int) -> socket.socket:
    """Return a listening socket. A `port` of 0 selects any free port."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise LangCBMError(f"Cannot listen on {host}, port {port}: {error.strerror}") from error
    # asyncio sets this only on sockets that it creates.
    # Without it, each response waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def get_socket_url(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def create_http_server(app: FastAPI) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        ws="none",
        headers=_SECURITY_HEADERS,
        server_header=False,
        proxy_headers=False,
        log_config=None,
        access_log=False,  # it would quote each path and query
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
    )
    return uvicorn.Server(config)


def configure_server_logging(package_level: int = logging.INFO) -> None:
    """Log only `langcbm` and uvicorn: other libraries quote the input that they fail to parse."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.captureWarnings(True)
    logging.getLogger().addHandler(logging.NullHandler())
    for name, level in (("langcbm", package_level), ("uvicorn", logging.WARNING)):
        logging.getLogger(name).setLevel(level)
        logging.getLogger(name).addHandler(handler)


def run_server(app: FastAPI, listener: socket.socket) -> None:
    """Serve until SIGTERM or Ctrl-C, then finish the requests in progress and exit with 0."""
    # The CLI makes garbage collection rare, but here a reference cycle may hold an upload.
    gc.set_threshold(700)
    # uvicorn raises the signal again once it has drained, which would skip Python's exit handlers.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: sys.exit(0))
    create_http_server(app).run([listener])
