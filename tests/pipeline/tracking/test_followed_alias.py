"""`langcbm serve` on a registry URI. These tests need this directory's store fixtures."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from langcbm.deploy.server import reloader
from langcbm.scoring.registry.store import PROJECT_DATABASE
from tests.deploy.server.running import running, wait_until


@pytest.fixture
def set_champion_alias(client):
    return lambda version: client.set_registered_model_alias("cells", "champion", str(version))


@pytest.fixture
def server(register_version, set_champion_alias):
    set_champion_alias(register_version(0.8).version)
    with running("models:/cells@champion") as server:
        yield server


@pytest.fixture
def loaded_uris(server, monkeypatch):
    uris, load = [], reloader.load_model
    monkeypatch.setattr(reloader, "load_model", lambda uri, vlm: uris.append(uri) or load(uri, vlm))
    return uris


def get_model_version(reply):
    return reply.raise_for_status().json()["predictions"][0]["model_version"]


def test_server_reloads_alias_without_dropping_requests(
    server, register_version, set_champion_alias, loaded_uris, images
):
    newer, file = register_version(0.9), images[0].read_bytes()
    old_readout, stop_event, versions_by_client = (
        weakref.ref(server.live.model.readout),
        threading.Event(),
        ([], []),
    )

    def request_until_stopped(versions):
        while not stop_event.wait(0.02):
            versions.append(get_model_version(server.predict(file)))

    with ThreadPoolExecutor() as pool, server.live.poll_in_background(0.1):
        clients = [pool.submit(request_until_stopped, versions) for versions in versions_by_client]
        try:
            wait_until(lambda: all(versions_by_client))
            set_champion_alias(newer.version)
            wait_until(lambda: all("cells/2" in versions for versions in versions_by_client))
        finally:
            stop_event.set()

    assert [client.exception() for client in clients] == [None, None]
    assert all(
        versions == sorted(versions) and versions[0] == "cells/1" for versions in versions_by_client
    )
    assert loaded_uris == ["models:/cells/2"]
    assert server.metric("langcbm_model") == server.metric("langcbm_model", model_version="cells/2")
    wait_until(lambda: server.live.poll() or old_readout() is None)


def test_server_keeps_version_if_new_one_failed_gate_or_registry_is_missing(
    server, register_version, set_champion_alias, loaded_uris, images, caplog
):
    def poll_twice():
        server.live.poll()
        server.live.poll()
        stale = server.metric("langcbm_alias_stale")
        return get_model_version(server.predict(images[0].read_bytes())), stale

    set_champion_alias(register_version(0.5, threshold_failures=("Too low.",)).version)
    assert poll_twice() == ("cells/1", 1)
    set_champion_alias(1)
    assert poll_twice() == ("cells/1", 0)
    PROJECT_DATABASE.rename("elsewhere.db")
    assert poll_twice() == ("cells/1", 1)

    assert loaded_uris == ["models:/cells/2"]
    assert caplog.text.count("Too low.") == caplog.text.count("no model registry") == 1


def test_server_reloads_different_model_with_same_version_number(
    server, register_version, set_champion_alias, loaded_uris, images, client
):
    (earlier,) = server.predict(images[0].read_bytes()).json()["predictions"]
    client.delete_registered_model("cells")
    set_champion_alias(register_version(0.9).version)

    server.live.poll()
    server.live.poll()

    (later,) = server.predict(images[0].read_bytes()).json()["predictions"]
    assert earlier["model_version"] == later["model_version"] == "cells/1"
    assert earlier["model_hash"] != later["model_hash"]
    assert loaded_uris == ["models:/cells/1"]
    body = {"prediction": earlier, "corrections": {"bar": "no"}}
    assert server.client.post("/v1/intervene", json=body).status_code == 409
