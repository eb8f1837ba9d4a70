"""The real server on a free loopback port, in a thread."""

import socket
import threading
import time
from contextlib import contextmanager
from dataclasses import asdict, dataclass

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from langcbm.deploy.server.api import ServerLimits, create_scoring_app
from langcbm.deploy.server.auth import AccessPolicy
from langcbm.deploy.server.listener import bind_socket, create_http_server, get_socket_url
from langcbm.deploy.server.metrics import ServerMetrics
from langcbm.deploy.server.reloader import ModelReloader

LOOPBACK = AccessPolicy()


@dataclass
class RunningServer:
    live: ModelReloader
    client: httpx.Client

    def predict(self, file):
        return self.client.post("/v1/predict", content=file)

    def predict_form(self, files):
        return self.client.post("/v1/predict", files=[("image", file) for file in files])

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.client.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def open_connection(self):
        """Return a raw socket, for incomplete requests that an HTTP client cannot send."""
        return socket.create_connection(("127.0.0.1", self.client.base_url.port), timeout=60)


@contextmanager
def running(uri, *, vlm=None, access=LOOPBACK, body_bytes=10**6, queued_images=256):
    metrics = ServerMetrics()
    reloader = ModelReloader(str(uri), vlm, metrics)
    app = create_scoring_app(reloader, access, ServerLimits(body_bytes, queued_images), metrics)
    server = create_http_server(app)
    with bind_socket("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with connect(get_socket_url(listener)) as client:
                yield RunningServer(reloader, client)
        finally:
            server.should_exit = True
            thread.join()


def connect(url):
    return httpx.Client(base_url=url, timeout=60, trust_env=False, verify=False)


def wait_until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("The condition was still false after 30 seconds.")


def assert_matches_prediction(response_prediction, prediction):
    """Compare approximately, since a different batch composition changes rounding."""
    expected = asdict(prediction)
    expected["concepts"] = {
        group: value if isinstance(value, str) else list(value)
        for group, value in prediction.concepts.items()
    }
    for key in ("status", "label", "description", "concepts", "foreign", "sha256"):
        assert response_prediction[key] == expected[key]
    assert response_prediction.keys() == {*expected, "model_version", "model_hash"}
    assert response_prediction["confidence"] == pytest.approx(prediction.confidence, abs=0.02)
    for group, probabilities in prediction.probabilities.items():
        assert response_prediction["probabilities"][group] == pytest.approx(probabilities, abs=0.02)
