import logging
import signal
import socket
import subprocess
import sys
from http.client import HTTPResponse
from pathlib import Path

import pytest

from langcbm import LangCBMError
from langcbm.cli.scoring import serve
from langcbm.deploy.server import listener
from tests.deploy.server.running import connect, wait_until
from tests.deploy.server.test_routes import convert_to_dicom


def test_serve_reports_address_errors_before_loading_model(monkeypatch):
    monkeypatch.delenv("LANGCBM_TOKEN", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        port = occupied_socket.getsockname()[1]
        with pytest.raises(LangCBMError, match=f"port {port}: Address already in use"):
            serve("no model", port=port)
    monkeypatch.delattr(listener, "bind_socket")  # so that the address is never bound
    with pytest.raises(LangCBMError, match="needs a token"):
        serve("no model", host="0.0.0.0")


def test_server_logging_shows_every_langcbm_module_and_no_other_library(monkeypatch, capsys):
    monkeypatch.setattr(logging, "captureWarnings", lambda _: None)
    root = logging.RootLogger(logging.WARNING)
    manager = root.manager = logging.Manager(root)  # leaves the process's loggers unchanged
    monkeypatch.setattr(logging, "root", root)
    monkeypatch.setattr(logging.Logger, "manager", manager)
    logger_names = [
        "langcbm.deploy.server.app",
        "langcbm.review.app",
        "langcbm.pipeline.tracking.ui",
    ]

    listener.configure_server_logging()
    for name in logger_names:
        logging.getLogger(name).info(name)
    logging.getLogger("python_multipart").error("Planted")
    monkeypatch.undo()

    assert [line.split()[-1] for line in capsys.readouterr().err.splitlines()] == logger_names


def is_port_closed(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def test_serve_logs_no_request_content_and_drains_on_sigterm(remote_model_directory, vlm, files):
    command = [
        Path(sys.executable).with_name("langcbm"),
        "serve",
        "--model",
        remote_model_directory,
    ]
    command += ["--vlm-url", vlm.url, "--port", "0"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    try:
        with connect(process.stdout.readline().split()[-1]) as client:
            port, dicom = client.base_url.port, convert_to_dicom(files[0])
            pending_connection = socket.create_connection(("127.0.0.1", port), timeout=60)
            request_head = (
                f"POST /v1/predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(dicom)}"
            )
            pending_connection.sendall(f"{request_head}\r\n\r\n".encode())
            form = {"content-type": "multipart/form-data; boundary=Planted"}
            responses = [
                client.post("/v1/predict?Planted", files={"image": ("Planted.dcm", dicom)}),
                client.post("/v1/predict", content=b"--Planted\r\nPlanted Name", headers=form),
                client.post("/v1/classify", json={"descriptions": ["Planted"], "Planted": 1}),
                client.get("/Planted", headers={"origin": "Planted", "authorization": "Planted"}),
            ]
        process.send_signal(signal.SIGTERM)
        wait_until(lambda: is_port_closed(port))
        with pending_connection:
            pending_connection.sendall(dicom)
            (last_response := HTTPResponse(pending_connection)).begin()
        log = "".join(process.communicate(timeout=60))
    finally:
        process.kill()

    assert [response.status_code for response in responses] == [200, 422, 422, 403]
    assert responses[0].headers["cache-control"] == "no-store"
    assert (last_response.status, process.returncode) == (200, 0)
    assert log.count("/v1/predict 200") == 2
    assert "Planted" not in log
    assert "Traceback" not in log
