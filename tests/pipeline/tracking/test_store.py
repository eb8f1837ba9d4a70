import shutil
import socket
import stat
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread

import pytest
from mlflow.tracking._tracking_service.utils import _artifact_repos_cache

import langcbm
from langcbm import LangCBMError
from langcbm.errors import UnavailableError
from langcbm.pipeline import paths
from langcbm.pipeline.tracking.promotion import promote_version
from langcbm.pipeline.tracking.ui import TRAINING_VIEW_QUERY, format_version_link, serve_ui
from langcbm.runtime import UMASK_VARIABLE, apply_data_umask
from langcbm.scoring.registry.download import pull_model
from langcbm.scoring.registry.store import open_store


def test_store_is_found_from_subdirectory_and_writes_only_to_its_directory(
    project, register_version, monkeypatch
):
    register_version(0.9)
    monkeypatch.chdir("outputs")

    assert langcbm.load("models:/cells/1").version == "cells/1"
    assert sorted(p.name for p in project.iterdir()) == [
        "dvc.yaml",
        "mlflow",
        "outputs",
        "params.yaml",
    ]
    assert not [*project.rglob("mlruns"), *Path().rglob("mlflow.db")]


@pytest.mark.parametrize(
    "read",
    [
        lambda: langcbm.load("models:/cells/1"),
        lambda: promote_version("cells", 1),
        lambda: serve_ui(5000),
    ],
)
def test_read_operations_create_no_store(empty_project, tmp_path, monkeypatch, read):
    shutil.rmtree("mlflow")
    with pytest.raises(LangCBMError, match=r"no model registry at .*dvc repro"):
        read()

    monkeypatch.chdir(tmp_path)
    with pytest.raises(LangCBMError, match="not inside a project"):
        read()

    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///typo/store.db")
    with pytest.raises(LangCBMError, match=r"no model registry at .*typo"):
        read()
    assert {path.name for path in tmp_path.rglob("*")} == {"my project", "dvc.yaml", "params.yaml"}


def test_store_uses_tracking_uri(project, register_version, tmp_path, monkeypatch):
    shared = Path("mlflow").rename(tmp_path / "shared")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{shared}/mlflow.db")
    register_version(0.9)

    assert langcbm.load("models:/cells/1").bundle.directory.is_relative_to(shared / "artifacts")
    assert sorted(p.name for p in project.iterdir()) == ["dvc.yaml", "outputs", "params.yaml"]


def test_moved_project_keeps_versions(project, register_version, tmp_path):
    register_version(0.8)
    moved = project.rename(tmp_path / "moved")
    _artifact_repos_cache.clear()  # a new process would not have cached the old location

    assert langcbm.load("models:/cells/1").bundle.directory.is_relative_to(moved)
    assert register_version(0.8).version == 1
    assert register_version(0.9).version == 2
    assert not project.exists()


def test_corrupt_database_raises_user_error(empty_project):
    Path("mlflow/mlflow.db").write_text("not a database, though long enough to look like one")
    with pytest.raises(LangCBMError, match="Cannot use the MLflow store"), open_store():
        pass


def test_server_failure_is_outage_and_rejected_login_is_not(monkeypatch):
    class ErrorHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(self.server.status)

    def is_outage():
        with pytest.raises(LangCBMError, match="Cannot use the MLflow store") as caught:
            langcbm.load("models:/cells/1")
        return isinstance(caught.value, UnavailableError)

    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), ErrorHandler) as server:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.server_port}")
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        for server.status in (401, 503):
            assert is_outage() == (server.status == 503)
        server.shutdown()
    assert is_outage()


def test_ui_rejects_port_in_use(empty_project):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(LangCBMError, match=f"Cannot listen on 127.0.0.1, port {port}"):
            serve_ui(port)


@pytest.mark.parametrize(
    ("status", "body", "expected"),
    [
        (401, "You are not authenticated.", "Set MLFLOW_TRACKING_USERNAME"),
        (403, "Permission denied", r"'bo b' lacks(.*\n  curl .*\"bo b\".*EDIT.*/grant){2}$"),
        (403, "Invalid Host header", "MLFLOW_PUBLIC_HOST"),
    ],
)
def test_authorization_error_names_fix_without_password(monkeypatch, status, body, expected):
    class RejectingHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(status, explain=body)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "bo b")
    with HTTPServer(("127.0.0.1", 0), RejectingHandler) as server:
        address = f"127.0.0.1:{server.server_port}"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://user:secret@{address}/")
        Thread(target=server.handle_request, daemon=True).start()
        with pytest.raises(LangCBMError, match=expected) as caught:
            promote_version("cells", 1)

    assert "secret" not in str(caught.value)
    with open_store() as store:
        link = format_version_link(store, "my cells", 2)
    assert link == f"Its page: http://{address}/#/models/my%20cells/versions/2{TRAINING_VIEW_QUERY}"


def get_modes(directory):
    return {stat.S_IMODE(path.stat().st_mode) for path in (directory, *directory.rglob("*"))}


@pytest.mark.parametrize(("umask", "expected"), [("", {0o700, 0o600}), ("007", {0o770, 0o660})])
def test_store_modes_follow_umask_and_pull_does_not_inherit_them(
    project, register_version, tmp_path, monkeypatch, umask, expected
):
    monkeypatch.setenv(UMASK_VARIABLE, umask)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/new/store.db")
    (paths.CHECKS / "report.html").chmod(0o444)  # as DVC links it from its cache
    with apply_data_umask():
        register_version(0.9)

    assert get_modes(tmp_path / "new") == expected
    pull_model("models:/cells/1", Path("pulled"))
    assert get_modes(Path("pulled")) == {
        stat.S_IMODE(path.stat().st_mode) for path in (project, paths.PARAMS)
    }


@pytest.mark.parametrize("tracking_uri", ["", "sqlite:///mlflow/mlflow.db"])
def test_temporary_dvc_experiment_registers_in_project_store(
    project, register_version, tmp_path, monkeypatch, tracking_uri
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri)
    register_version(0.8)
    copy = shutil.copytree(project, tmp_path / "copy", ignore=shutil.ignore_patterns("mlflow"))
    workspace = project / ".dvc/tmp/exps/standalone/tmp1234"
    workspace.parent.mkdir(parents=True)
    monkeypatch.chdir(copy.rename(workspace))
    registered = register_version(0.9)
    monkeypatch.chdir(project)
    shutil.rmtree(workspace)

    assert registered.version == 2
    assert langcbm.load(registered.uri).content_hash == registered.content_hash
