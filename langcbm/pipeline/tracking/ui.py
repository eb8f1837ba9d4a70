"""`langcbm ui`: MLflow's web application on loopback behind a token, and the URLs of its pages."""

import logging
import os
import secrets
import signal
import sys
import warnings
from dataclasses import dataclass
from urllib.parse import quote

import uvicorn
from starlette.requests import HTTPConnection
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from langcbm.deploy.server.auth import AccessPolicy
from langcbm.deploy.server.listener import bind_socket, get_socket_url
from langcbm.errors import LangCBMError
from langcbm.pipeline.tracking.runs import read_model_name
from langcbm.scoring.registry.store import (
    MlflowStore,
    find_project_directory,
    get_server_url,
    open_store,
)
from langcbm.scoring.registry.versions import find_registered_model

_HOST = "127.0.0.1"
_DEFAULT_PORT = 5000
TRAINING_VIEW_QUERY = "?workflowType=machine_learning"
"""A route suffix. Without it MLflow shows its GenAI menu, which has no link to the models."""
_SHUTDOWN_TIMEOUT_SECONDS = 5

_ENVIRONMENT = {
    # Background jobs serve only MLflow's LLM features, and start several more processes.
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    # MLflow's chat assistant would call any coding agent found there, and Docker on starting.
    "PATH": "",
}

_LOGIN_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><title>LangCBM: token required</title>
<body style="font: 1rem/1.5 system-ui; max-width: 36rem; margin: 4rem auto">
<h1>Token required</h1>
<p>The token is missing or wrong. Open the address that <code>langcbm ui</code> printed,
or enter the text between <code>token=</code> and <code>#</code> in it.
If <code>LANGCBM_TOKEN</code> is set, enter its value.</p>
<form><label>Token <input name="token" type="password" required autofocus></label>
<button>Open</button></form>
"""


def serve_ui(port: int) -> None:
    """Serve the store's UI in this process, until SIGTERM or Ctrl-C. Port 0 takes a free one."""
    configured_token = AccessPolicy.from_host(_HOST).token
    token = configured_token or secrets.token_hex(24)
    with open_store() as store:
        start_route = _get_start_route(store)
        listener = bind_socket(_HOST, port)
        warnings.simplefilter("ignore")  # deprecations inside MLflow, which a user cannot act on
        app = _create_mlflow_app(store)
    # Browsers share cookies between the ports of a host, so the name includes the port.
    cookie_name = f"langcbm-ui-{listener.getsockname()[1]}"
    config = uvicorn.Config(
        _CookieAuthMiddleware(
            app, AccessPolicy(token=token, public_paths=("/health",)), cookie_name
        ),
        ws="none",
        proxy_headers=False,
        log_level="warning",
        access_log=False,  # it would log the token
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    # uvicorn raises the signal again after its shutdown.
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, lambda *_: sys.exit(0))
    # A configured token outlives the process, so it is never printed. The login page asks for it.
    query = "" if configured_token else f"?token={token}"
    print("The MLflow UI is at this address. Keep its token private. Ctrl-C stops it.")
    print(f"{get_socket_url(listener)}/{query}{start_route}", flush=True)
    uvicorn.Server(config).run([listener])


def _create_mlflow_app(store: MlflowStore) -> ASGIApp:
    """Return MLflow's UI and REST API, which have no authentication. Call it only once.

    Raises:
        LangCBMError: if `store` is a tracking server.
    """
    if server_url := get_server_url(store.tracking_uri):
        raise LangCBMError(
            "MLFLOW_TRACKING_URI names a server, which has its own UI. "
            f"Open {server_url}/{_get_start_route(store)}"
        )
    os.environ.update(_ENVIRONMENT)
    # MLflow retries this optional import in each GraphQL request. Concurrent requests then see a
    # partially initialized module, and fail with status 500.
    sys.modules["mlflow.server.auth"] = None  # type: ignore[assignment]
    # The front end asks for a presigned URL before each download, and falls back without one.
    logging.getLogger("mlflow.server.handlers").addFilter(
        lambda record: "Presigned download is not supported" not in record.getMessage()
    )
    # These read the environment on import.
    from mlflow.server.fastapi_app import create_fastapi_app
    from mlflow.server.handlers import initialize_backend_stores

    initialize_backend_stores(store.tracking_uri, store.tracking_uri, store.artifact_root)
    app: ASGIApp = create_fastapi_app()
    return app


@dataclass(frozen=True)
class _CookieAuthMiddleware:
    """Middleware that applies `access`, and also takes the token from `/?token=` or a cookie.

    MLflow's front end sends no `Authorization` header, so a browser needs the cookie.
    """

    app: ASGIApp
    access: AccessPolicy
    cookie_name: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = None if scope["type"] == "lifespan" else self._intercept(HTTPConnection(scope))
        await (response or self.app)(scope, receive, send)

    def _intercept(self, request: HTTPConnection) -> Response | None:
        """Return an error response or the login redirect, or None to forward the request."""
        path = request.scope["path"]
        query_token = request.query_params.get("token") if path == "/" else None
        headers = request.headers.mutablecopy()
        if token := query_token or request.cookies.get(self.cookie_name):
            headers["authorization"] = f"Bearer {token if token.isascii() else ''}"
        if error_response := self.access.check_access(path, headers):
            is_login = path == "/" and error_response.status_code == 401
            return HTMLResponse(_LOGIN_PAGE, 401) if is_login else error_response
        if not query_token:
            return None
        # The redirect removes the token from the address bar. The browser keeps the fragment.
        redirect = RedirectResponse("/", 303)
        redirect.set_cookie(self.cookie_name, query_token, httponly=True, samesite="lax")
        return redirect


def _get_start_route(store: MlflowStore) -> str:
    """Return the route of the project's model, or of the model list if there is none."""
    project_directory = find_project_directory()
    name = read_model_name(project_directory) if project_directory else None
    route = _get_model_route(name) if name and find_registered_model(store, name) else "#/models"
    return route + TRAINING_VIEW_QUERY


def get_run_route(store: MlflowStore, run_id: str) -> str:
    return f"#/experiments/{store.client.get_run(run_id).info.experiment_id}/runs/{run_id}"


def format_version_link(store: MlflowStore, name: str, version: int) -> str:
    """Return a line for the terminal with the URL of the version's page."""
    route = f"{_get_model_route(name)}/versions/{version}{TRAINING_VIEW_QUERY}"
    if server_url := get_server_url(store.tracking_uri):
        return f"Its page: {server_url}/{route}"
    return f"Its page, while `langcbm ui` runs: http://{_HOST}:{_DEFAULT_PORT}/{route}"


def _get_model_route(name: str) -> str:
    return f"#/models/{quote(name, safe='')}"
