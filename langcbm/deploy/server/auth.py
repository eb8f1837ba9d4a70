"""Authentication: a bearer token, and on loopback, checks of the Host and Origin headers."""

import hmac
import ipaddress
import os
import re
from dataclasses import dataclass, field
from typing import Self

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from langcbm.deploy.server.responses import build_error_response
from langcbm.errors import LangCBMError

TOKEN_VARIABLE = "LANGCBM_TOKEN"
PROBE_PATHS = ("/health", "/ready")
"""These need no token, since a load balancer has none. They reveal nothing."""

_TOKEN_PATTERN = re.compile(r"[!-~]{16,}")
_HOST_PATTERN = re.compile(r"(?:\[(?P<ipv6>.+)\]|(?P<name>[^:]+))(?::[0-9]+)?")


@dataclass(frozen=True)
class AccessPolicy:
    is_loopback: bool = True
    token: str | None = field(default=None, repr=False)
    public_paths: tuple[str, ...] = PROBE_PATHS
    """The paths that need no token."""

    @classmethod
    def from_host(cls, host: str) -> Self:
        """Raises LangCBMError if `host` needs a token and has none, or if the token is weak."""
        token = os.environ.get(TOKEN_VARIABLE, "").strip() or None
        if token and not _TOKEN_PATTERN.fullmatch(token):
            raise LangCBMError(
                f"{TOKEN_VARIABLE} must have at least 16 ASCII characters and no space. "
                "`openssl rand -hex 32` makes one."
            )
        if not token and not _is_loopback(host):
            raise LangCBMError(
                f"Other machines could reach {host!r}, so it needs a token. Set {TOKEN_VARIABLE}, "
                "for instance to the output of `openssl rand -hex 32`."
            )
        return cls(_is_loopback(host), token)

    def check_access(self, path: str, headers: Headers) -> Response | None:
        """Return the error response for a request that is denied, or None."""
        if self.is_loopback:
            # Any web page can send to loopback, and can read the response through DNS rebinding.
            host = headers.get("host", "")
            parts = _HOST_PATTERN.fullmatch(host)
            if not parts or not _is_loopback(parts["ipv6"] or parts["name"]):
                return build_error_response(
                    403, "The Host header must be localhost or a loopback address."
                )
            if headers.get("origin") not in (None, f"http://{host}"):
                return build_error_response(403, "Pages of another origin may not use this server.")
        if self.token and path not in self.public_paths:
            scheme, _, credentials = headers.get("authorization", "").partition(" ")
            matches = hmac.compare_digest(credentials.strip().encode(), self.token.encode())
            if scheme.lower() != "bearer" or not matches:
                detail = "Send this server's token in the header `Authorization: Bearer TOKEN`."
                return build_error_response(401, detail, {"WWW-Authenticate": "Bearer"})
        return None


@dataclass(frozen=True)
class AuthMiddleware:
    """Rejects a request before any of its body is read."""

    app: ASGIApp
    access: AccessPolicy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error_response = None
        if scope["type"] != "lifespan":
            error_response = self.access.check_access(scope["path"], Headers(scope=scope))
        await (error_response or self.app)(scope, receive, send)


def _is_loopback(host: str) -> bool:
    """Never resolves a host name, since the owner of a name controls its address."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
