"""The remote back end under faults. test_served_model.py runs it against a real server."""

import base64
import io
import json
import pickle
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from threading import Event

import numpy as np
import pytest
from PIL import Image

from langcbm.errors import LangCBMError, VlmUnavailableError
from langcbm.images.preprocessing import ImageSettings
from langcbm.vlm.backends import remote, transport
from langcbm.vlm.settings import VlmServerSettings, get_endpoint_url
from tests.fake_vlm_server import FakeResponse, FakeVlmServer
from tests.tiny import IMAGE_SIZE, PROMPT, SCHEMA


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(transport, "INITIAL_BACKOFF_SECONDS", 0.002)
    monkeypatch.setattr(remote, "CANARY_INTERVAL_SECONDS", 3600)
    with FakeVlmServer(SCHEMA) as server:
        yield server


@pytest.fixture
def connect(server, tmp_path):
    def connect(changes=None, **settings):
        file = tmp_path / "canaries.json"
        FakeVlmServer(SCHEMA).record_canaries(IMAGE_SIZE).model_copy(update=changes).write_json(
            file
        )
        settings = VlmServerSettings(**{"url": server.url} | settings)
        return remote.RemoteBackend(
            settings, PROMPT, ImageSettings(size=IMAGE_SIZE), SCHEMA, file
        ).readout

    return connect


def get_expected_descriptions(server, pixels):
    return [
        SCHEMA.format_description(server.get_annotation(remote.to_data_url(image)))
        for image in pixels
    ]


def test_request_holds_exact_pixels_and_settings(server, connect, pixels, monkeypatch):
    monkeypatch.setenv("LANGCBM_VLM_API_KEY", "sesame")
    monkeypatch.setenv("LANGCBM_VLM_MODEL", "cells")
    (output,) = connect().describe_images(pixels[:1])

    _, headers, request = server.last_request
    text, image = request.pop("messages")[0]["content"]
    png = base64.b64decode(image["image_url"]["url"].removeprefix("data:image/png;base64,"))
    assert np.array_equal(Image.open(io.BytesIO(png)), pixels[0])
    assert (text["text"], headers["Authorization"]) == (PROMPT, "Bearer sesame")
    assert request == {
        "model": "cells",
        "temperature": 0,
        "max_completion_tokens": 2000,
        "logprobs": True,
        "top_logprobs": 20,
    }
    assert output.finished
    assert sorted(output.logits["bar"].values()) == pytest.approx([np.log(1e-5), 0], abs=1e-3)


def test_threads_use_bounded_number_of_connections(server, connect, pixels):
    readout, server.delay = connect(concurrency=3), 0.01
    with ThreadPoolExecutor(4) as pool:
        batches = list(pool.map(readout.describe_images, [pixels] * 4))
    for batch in batches:
        assert [output.description for output in batch] == get_expected_descriptions(server, pixels)
    assert server.max_in_flight <= server.connection_count <= 3


def test_completion_at_token_limit_is_unfinished(connect, pixels):
    assert not any(output.finished for output in connect({"max_tokens": 7}).describe_images(pixels))


def test_transient_errors_are_retried(server, connect, pixels):
    readout = connect()
    aborted = {"choices": [{"message": {"content": "It has"}, "finish_reason": "abort"}]}
    server.faults += [
        FakeResponse(),
        FakeResponse(500),
        FakeResponse(429),
        FakeResponse(408),
        FakeResponse(200, json.dumps(aborted)),
    ]
    assert [
        output.description for output in readout.describe_images(pixels)
    ] == get_expected_descriptions(server, pixels)
    assert list(server.images.values()) == [1] * len(pixels)


def test_backoff_grows_and_respects_retry_after(server, pixels):
    delays = []
    cancel_event = Event()
    cancel_event.wait = delays.append
    client = remote.ChatClient(VlmServerSettings(url=server.url), PROMPT)
    retry_after_values = ["7", formatdate(time.time() + 25, usegmt=True)]
    server.faults += [FakeResponse(503)] * 5 + [
        FakeResponse(429, headers={"Retry-After": t}) for t in retry_after_values
    ]
    client.describe_image(pixels[0], 50, cancel_event)
    assert delays[:5] == sorted(delays[:5])
    assert (delays[5], delays[6]) == (7, pytest.approx(20, abs=5))

    server.faults += [FakeResponse(429, headers={"Retry-After": "3600"})]
    with pytest.raises(VlmUnavailableError, match="try again in 3600 s"):
        client.describe_image(pixels[0], 50, cancel_event)


def test_stopped_or_unresponsive_server_is_unavailable(server, connect, pixels):
    readout = connect(retry_timeout_seconds=0.05)
    server.stop()
    with pytest.raises(VlmUnavailableError, match=f"{server.url} is unavailable"):
        readout.describe_images(pixels)
    with pytest.raises(VlmUnavailableError, match="ConnectError"):
        connect(retry_timeout_seconds=0)

    server.start()
    assert len(readout.describe_images(pixels)) == len(pixels)
    server.delay = 5
    with pytest.raises(VlmUnavailableError, match="Timeout"):
        connect(timeout_seconds=0.05, retry_timeout_seconds=0)


HTML_HEADERS = {"Content-Type": "text/html"}
CONFIGURATION_ERRORS = [
    (FakeResponse(401, "no", HTML_HEADERS), "401 Unauthorized: no Check LANGCBM_VLM_API_KEY"),
    (FakeResponse(404, '{"detail": "Not Found"}'), "LANGCBM_VLM_MODEL"),
    (FakeResponse(200, '{"ok": true}'), 'no chat completion, but: {"ok"'),
    (FakeResponse(301, "", HTML_HEADERS | {"Location": "/secure"}), "to /secure"),
]
MAINTENANCE_PAGES = [
    FakeResponse(200, "<h1>Maintenance</h1>", HTML_HEADERS),
    FakeResponse(404, "404 page not found", HTML_HEADERS),
    FakeResponse(302, "", HTML_HEADERS | {"Location": "/maintenance"}),
]


@pytest.mark.parametrize(
    ("response", "message"),
    [
        *CONFIGURATION_ERRORS,
        (FakeResponse(422, '{"input": "data:image/png;base64,iVBOR/w0+="}'), 'data:image/png;…"}$'),
    ],
)
def test_configuration_error_is_explained_and_not_retried(server, pixels, response, message):
    server.faults += [response]
    with pytest.raises(LangCBMError, match=message) as caught:
        remote.ChatClient(VlmServerSettings(url=server.url), PROMPT).describe_image(
            pixels[0], 5, Event()
        )
    assert not isinstance(caught.value, VlmUnavailableError)
    assert server.request_count == 1


@pytest.mark.parametrize(
    "response", [*MAINTENANCE_PAGES, *(response for response, _ in CONFIGURATION_ERRORS)]
)
def test_unexpected_response_during_run_is_outage(server, connect, pixels, response):
    readout = connect(retry_timeout_seconds=0.2)
    server.faults += [response]
    assert [
        output.description for output in readout.describe_images(pixels)
    ] == get_expected_descriptions(server, pixels)
    server.faults += [response] * 10_000
    with pytest.raises(VlmUnavailableError):
        readout.describe_images(pixels)


@pytest.mark.parametrize("response", MAINTENANCE_PAGES)
def test_maintenance_page_at_start_is_outage(server, connect, response):
    server.faults += [response] * 100
    with pytest.raises(VlmUnavailableError):
        connect(retry_timeout_seconds=0)


@pytest.mark.parametrize("offset", [0, 100], ids=["headers", "body"])
def test_slow_response_times_out(server, pixels, offset):
    server.faults += [FakeResponse(200, " " * 100_000, trickle_from=offset)]
    client = remote.ChatClient(
        VlmServerSettings(url=server.url, timeout_seconds=0.2, retry_timeout_seconds=0), PROMPT
    )
    with pytest.raises(VlmUnavailableError, match=r"no complete response in 0\.2 s"):
        client.describe_image(pixels[0], 5, Event())


def test_response_over_size_limit_is_dropped(server, connect, monkeypatch):
    monkeypatch.setattr(transport, "MAX_RESPONSE_BYTES", 100)
    with pytest.raises(VlmUnavailableError, match="over 100 bytes"):
        connect(retry_timeout_seconds=0)


@pytest.mark.parametrize(
    "response", [FakeResponse(400, "bad"), FakeResponse(413), FakeResponse(500), FakeResponse()]
)
def test_always_rejected_image_fails_alone(server, connect, pixels, response):
    server.rejected[remote.to_data_url(pixels[1])] = response
    outputs = connect(retry_timeout_seconds=0.02).describe_images(pixels)
    rejected = outputs.pop(1)
    assert rejected.rejection.startswith("for this image only")
    assert str(response.status or "RemoteProtocolError") in rejected.rejection
    assert [output.description for output in outputs] == get_expected_descriptions(
        server, np.delete(pixels, 1, 0)
    )
    assert not any(output.rejection for output in outputs)


def test_no_image_fails_alone_when_every_request_is_rejected(server, connect, pixels):
    readout = connect()
    server.faults += [FakeResponse(400, "max_tokens is too large")] * 100
    with pytest.raises(LangCBMError, match="max_tokens is too large"):
        readout.describe_images(pixels)


def test_requests_use_no_proxy_and_follow_no_redirect(server, connect, pixels, monkeypatch):
    with FakeVlmServer(SCHEMA) as other_server:
        for variable in ("http_proxy", "all_proxy"):
            monkeypatch.setenv(variable, other_server.url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        readout = connect(retry_timeout_seconds=0)
        redirect = FakeResponse(307, headers={"Location": f"{other_server.url}/chat/completions"})
        server.faults += [redirect] * 2
        with pytest.raises(LangCBMError, match="only to the URL that you give"):
            readout.describe_images(pixels[:1])
    assert other_server.connection_count == 0


@pytest.mark.parametrize("logprobs", [True, False])
def test_other_model_is_rejected_before_any_image_is_sent(server, connect, logprobs):
    server.seed, server.logprobs = 1, logprobs
    with pytest.raises(LangCBMError, match=f"not run this model.* of {8 if logprobs else 32} "):
        connect()
    assert not server.images


def test_same_text_with_other_logprobs_or_prompt_length_is_rejected(server, connect):
    with pytest.raises(LangCBMError, match=r"makes 30 tokens .* trained on 31"):
        connect({"prompt_tokens": 31})
    server.alternative_probability = 0.45
    with pytest.raises(LangCBMError, match="does not run this model"):
        connect()


@pytest.mark.parametrize("signal", ["a canary", "a dropped connection"])
def test_model_swap_during_run_is_detected(server, connect, pixels, monkeypatch, signal):
    readout, expected = connect(), get_expected_descriptions(server, pixels)
    server.seed = 1
    if signal == "a canary":
        monkeypatch.setattr(remote, "CANARY_INTERVAL_SECONDS", 0)
    else:
        server.faults += [FakeResponse()]
    for _ in range(2):
        with pytest.raises(VlmUnavailableError, match="does not run this model"):
            readout.describe_images(pixels)
        assert server.described_count == len(pixels)

    server.seed = 0
    assert [output.description for output in readout.describe_images(pixels)] == expected


def test_backend_rejects_model_without_canaries(server, tmp_path):
    settings, image = VlmServerSettings(url=server.url), ImageSettings(size=IMAGE_SIZE)
    with pytest.raises(LangCBMError, match=r"no canaries\.json"):
        remote.RemoteBackend(settings, PROMPT, image, SCHEMA, tmp_path / "canaries.json")


def test_remote_backend_trie_and_settings_import_no_torch():
    check = (
        "import sys, langcbm.vlm.backends.remote, langcbm.vlm.settings, langcbm.vlm.trie\n"
        "assert not {'torch', 'transformers'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.parametrize("path", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
def test_get_endpoint_url_accepts_usual_forms(path):
    assert (
        get_endpoint_url(f"https://127.0.0.1/vlm{path}")
        == "https://127.0.0.1/vlm/v1/chat/completions"
    )


def test_get_endpoint_url_keeps_endpoint_without_v1():
    assert (
        get_endpoint_url("https://127.0.0.1/api/chat/completions")
        == "https://127.0.0.1/api/chat/completions"
    )


def test_pickled_settings_hold_no_key_and_worker_reads_its_environment(server, pixels, monkeypatch):
    monkeypatch.setenv("LANGCBM_VLM_API_KEY", "sesame")
    pickled = pickle.dumps(VlmServerSettings(url=server.url))
    assert b"sesame" not in pickled

    monkeypatch.setenv("LANGCBM_VLM_API_KEY", "barley")
    remote.ChatClient(pickle.loads(pickled), PROMPT).describe_image(pixels[0], 5, Event())
    assert server.last_request[1]["Authorization"] == "Bearer barley"

    monkeypatch.setenv("LANGCBM_VLM_API_KEY", "two words")
    with pytest.raises(LangCBMError, match="LANGCBM_VLM_API_KEY: a key is made of"):
        remote.ChatClient(pickle.loads(pickled), PROMPT)


@pytest.mark.parametrize("status", [200, 307, 401, 503])
def test_key_quoted_by_server_is_redacted(server, pixels, monkeypatch, status):
    monkeypatch.setenv("LANGCBM_VLM_API_KEY", "open/sesame")
    body = rf"open/sesame open\/sesame {'x' * 270} open/sesame"
    server.faults += [FakeResponse(status, body, {"Location": "/login?open/sesame"})]
    client = remote.ChatClient(VlmServerSettings(url=server.url, retry_timeout_seconds=0), PROMPT)
    with pytest.raises(LangCBMError, match=r"\[key\]") as caught:
        client.describe_image(pixels[0], 5, Event())
    assert "open" not in str(caught.value)


def test_settings_read_environment_and_errors_name_their_source(monkeypatch):
    url = "http://127.0.0.1:8000"
    monkeypatch.setenv("LANGCBM_VLM_CONCURRENCY", "4")
    assert VlmServerSettings(url=url).concurrency == 4
    assert VlmServerSettings(url=url, concurrency=2).concurrency == 2
    for invalid_url in ("127.0.0.1:8000", "http://127.0.0.1:port", "http://me:sesame@127.0.0.1"):
        with pytest.raises(LangCBMError, match="The VLM server's url") as caught:
            VlmServerSettings(url=invalid_url)
        assert "sesame" not in str(caught.value)
    monkeypatch.setenv("LANGCBM_VLM_TIMEOUT", "soon")
    with pytest.raises(LangCBMError, match=r"LANGCBM_VLM_TIMEOUT: .* number"):
        VlmServerSettings(url=url)


def test_timeouts_read_documented_variables_and_blank_means_unset(monkeypatch):
    monkeypatch.setenv("LANGCBM_VLM_PATIENCE", " 7 ")
    monkeypatch.setenv("LANGCBM_VLM_TIMEOUT", "9")
    monkeypatch.setenv("LANGCBM_VLM_MODEL", "")
    monkeypatch.setenv("LANGCBM_VLM_CONCURRENCY", "  ")
    settings = VlmServerSettings(url="http://127.0.0.1:8000")
    assert (settings.retry_timeout_seconds, settings.timeout_seconds) == (7, 9)
    assert (settings.model, settings.concurrency) == (None, 16)
    assert VlmServerSettings(url=settings.url, retry_timeout_seconds=0).retry_timeout_seconds == 0
