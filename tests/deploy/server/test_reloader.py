"""The reloader with a VLM server. tests/pipeline/tracking tests how it follows an alias."""

import pytest

import langcbm
from langcbm import LangCBMError
from langcbm.deploy.server.metrics import ServerMetrics
from langcbm.deploy.server.reloader import ModelReloader
from langcbm.vlm.settings import VlmServerSettings
from tests.deploy.server.running import assert_matches_prediction, running
from tests.fake_vlm_server import FakeResponse, FakeVlmServer


def test_vlm_outage_gives_503_for_images_but_not_for_text(remote_model_directory, vlm, files):
    def get_status_codes():
        text = server.client.post("/v1/classify", json={"descriptions": ["a"]})
        responses = (server.predict(files[0]), server.client.get("/ready"), text)
        return [response.status_code for response in responses]

    vlm.stop()
    with running(
        remote_model_directory, vlm=VlmServerSettings(url=vlm.url, retry_timeout_seconds=0)
    ) as server:
        for _ in ("down from the start", "down later"):
            assert get_status_codes() == [503, 503, 200]
            vlm.start()
            server.live.poll()
            assert get_status_codes() == [200, 200, 200]
            (prediction,) = server.predict(files[0]).json()["predictions"]
            assert_matches_prediction(
                prediction,
                langcbm.load(remote_model_directory, vlm_url=vlm.url).predict(files[:1])[0],
            )
            vlm.stop()


def test_vlm_server_rejection_gives_503_and_is_not_quoted(
    remote_model_directory, vlm, files, caplog
):
    with running(remote_model_directory, vlm=VlmServerSettings(url=vlm.url)) as server:
        vlm.faults.extend([FakeResponse(400, "Planted")] * 2)  # a canary may go with the image
        response = server.predict(files[0])

    assert (response.status_code, response.headers["retry-after"]) == (503, "10")
    assert "Planted" not in response.text + caplog.text


def test_reloader_rejects_vlm_server_of_another_model(remote_model_directory):
    with (
        FakeVlmServer.from_model_directory(remote_model_directory, seed=1) as other,
        pytest.raises(LangCBMError, match="does not run"),
    ):
        ModelReloader(
            str(remote_model_directory), VlmServerSettings(url=other.url), ServerMetrics()
        )
