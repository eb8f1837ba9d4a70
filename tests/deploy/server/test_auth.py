import pytest

from langcbm import LangCBMError
from langcbm.deploy.server.auth import AccessPolicy

TOKEN = "0123456789abcdef"


@pytest.fixture(autouse=True)
def unset_token(monkeypatch):
    monkeypatch.delenv("LANGCBM_TOKEN", raising=False)


@pytest.mark.parametrize("host", ["127.0.0.1", "127.8.0.1", "::1", "localhost"])
def test_loopback_host_needs_no_token(host):
    assert AccessPolicy.from_host(host) == AccessPolicy(is_loopback=True, token=None)


@pytest.mark.parametrize("host", ["0.0.0.0", "", "::", "192.0.2.7", "localhost.example.org"])
def test_non_loopback_host_requires_token(host, monkeypatch):
    with pytest.raises(LangCBMError, match="needs a token"):
        AccessPolicy.from_host(host)
    monkeypatch.setenv("LANGCBM_TOKEN", f"{TOKEN}\n")
    assert AccessPolicy.from_host(host) == AccessPolicy(is_loopback=False, token=TOKEN)


def test_weak_token_is_rejected_without_being_quoted(monkeypatch):
    monkeypatch.setenv("LANGCBM_TOKEN", "hunter2")

    with pytest.raises(LangCBMError, match="at least 16") as error:
        AccessPolicy.from_host("127.0.0.1")
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"host": "LocalHost:9"}, 200),
        ({"host": "[::1]:9", "origin": "http://[::1]:9"}, 200),
        ({"host": "example.org"}, 403),
        ({"host": "127.0.0.1.example.org:9"}, 403),
        ({"host": "localhost:9@example.org"}, 403),
        ({"host": ""}, 403),
        ({"origin": "https://example.org"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "localhost:9", "origin": "http://localhost:10"}, 403),
    ],
)
def test_loopback_server_rejects_other_hosts_and_origins(server, headers, code):
    assert server.client.get("/v1/schema", headers=headers).status_code == code


def test_only_probe_paths_are_public_with_token(start_server, files):
    client = start_server(access=AccessPolicy(is_loopback=False, token=TOKEN)).client
    client.headers["host"] = "scorer.example.org"

    assert [client.get(path).status_code for path in ("/health", "/ready")] == [200, 200]
    for path in ("/metrics", "/v1/schema", "/openapi.json", "/health/"):
        assert client.get(path).headers["www-authenticate"] == "Bearer"
    for authorization, code in {
        f"Bearer {TOKEN}": 200,
        f"bearer {TOKEN}": 200,
        f"Bearer {TOKEN[:-1]}": 401,
        f"Basic {TOKEN}": 401,
        "Bearer ü": 401,
        "": 401,
    }.items():
        headers = {"authorization": authorization.encode()}
        assert client.post("/v1/predict", content=files[0], headers=headers).status_code == code


def test_token_is_also_required_on_loopback(start_server):
    client = start_server(access=AccessPolicy(is_loopback=True, token=TOKEN)).client

    assert client.get("/v1/schema").status_code == 401
