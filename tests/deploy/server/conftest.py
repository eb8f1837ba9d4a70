import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import langcbm
from tests.deploy.server.running import running
from tests.fake_vlm_server import FakeVlmServer, copy_model_with_canaries


@pytest.fixture(scope="session")
def model(tiny_bundle):
    return langcbm.load(tiny_bundle)


@pytest.fixture(scope="session")
def files(tiny_images):
    return [path.read_bytes() for path in sorted(tiny_images.glob("*.png"))]


@pytest.fixture(scope="module")
def server(tiny_bundle):
    with running(tiny_bundle, queued_images=20) as server:
        yield server


@pytest.fixture
def start_server(tiny_bundle):
    """Return a function that starts a server for this test only."""
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(running(tiny_bundle, **settings))


@pytest.fixture(scope="session")
def remote_model_directory(tiny_bundle, tmp_path_factory):
    return copy_model_with_canaries(tiny_bundle, tmp_path_factory.mktemp("remote") / "model")


@pytest.fixture
def vlm(remote_model_directory):
    with FakeVlmServer.from_model_directory(remote_model_directory) as vlm:
        yield vlm


class BlockingVlm:
    """Wraps the real readout: records each batch's size, and blocks until `release`."""

    def __init__(self, readout):
        self._describe_images, self._released, self.batches = (
            readout.describe_images,
            threading.Event(),
            [],
        )
        self.release = self._released.set

    def describe_images(self, pixels):
        self.batches.append(len(pixels))
        assert self._released.wait(60)
        return self._describe_images(pixels)


@pytest.fixture
def clients():
    with ThreadPoolExecutor(20) as pool:
        yield pool


@pytest.fixture
def blocking_vlm(server, clients, monkeypatch):
    vlm = BlockingVlm(server.live.model.readout)
    monkeypatch.setattr(server.live.model.readout, "describe_images", vlm.describe_images)
    yield vlm
    vlm.release()
