"""Error responses, each with one sentence in JSON: `{"detail": "..."}`."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from langcbm.errors import LangCBMError, UnavailableError, format_list


class RetryAfterError(HTTPException):
    def __init__(self, status: int, detail: str, seconds: int = 1) -> None:
        super().__init__(status, detail, {"Retry-After": str(seconds)})


def create_vlm_unavailable_error() -> RetryAfterError:
    return RetryAfterError(503, "The VLM server is down, or runs another model.", 10)


def build_error_response(
    status: int, detail: str, headers: Mapping[str, str] | None = None
) -> Response:
    # Escaped to ASCII, since `detail` may quote a lone surrogate, which UTF-8 cannot encode.
    return Response(json.dumps({"detail": detail}), status, headers, "application/json")


def register_exception_handlers(app: FastAPI) -> None:
    @app.exception_handler(HTTPException)
    async def handle_http_exception(_: Request, error: HTTPException) -> Response:
        if isinstance(error.__cause__, RecursionError):
            return build_error_response(422, "The JSON is nested too deeply.")
        return build_error_response(error.status_code, error.detail, error.headers)

    @app.exception_handler(UnavailableError)
    async def handle_unavailable_error(_: Request, error: UnavailableError) -> Response:
        return build_error_response(503, str(error), {"Retry-After": "10"})

    @app.exception_handler(LangCBMError)
    async def handle_user_error(_: Request, error: LangCBMError) -> Response:
        return build_error_response(422, str(error))

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(_: Request, error: RequestValidationError) -> Response:
        """FastAPI's default response would repeat the whole input for each problem."""
        if isinstance(error.body, bytes):
            return build_error_response(
                415, "Send JSON, with the header `Content-Type: application/json`."
            )
        problems = error.errors()
        is_too_long = any(problem["type"].endswith("too_long") for problem in problems)
        return build_error_response(
            413 if is_too_long else 422, format_list(map(_format_problem, problems), 5)
        )


def _format_problem(problem: Mapping[str, Any]) -> str:
    return f"{'.'.join(str(part)[:80] for part in problem['loc'])}: {problem['msg']}"
