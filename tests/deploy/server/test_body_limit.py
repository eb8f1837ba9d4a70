from contextlib import ExitStack
from http.client import HTTPResponse

import pytest

from langcbm.deploy.server import app
from tests.deploy.server.running import wait_until


def send_partial_request(connection, path, framing, start=b""):
    request_head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    connection.sendall(f"{request_head}{framing}\r\n\r\n".encode() + start)


def read_response(connection):
    (response := HTTPResponse(connection)).begin()
    return response.status, response.read().decode()


@pytest.mark.parametrize(("path", "limit"), [("/v1/predict", 10**6), ("/v1/classify", 4 * 10**6)])
@pytest.mark.parametrize("chunked", [False, True])
def test_body_over_limit_is_rejected_before_it_ends(server, path, limit, chunked):
    with server.open_connection() as connection:
        if chunked:
            chunk = b"%x\r\n" % (limit + 1) + b" " * (limit + 1)
            send_partial_request(connection, path, "Transfer-Encoding: chunked", chunk)
        else:
            send_partial_request(connection, path, f"Content-Length: {limit + 1}")
        code, text = read_response(connection)

    assert code == 413
    assert f"{limit:,} bytes" in text


def test_body_at_limit_is_accepted(server):
    assert server.predict(iter([b"x" * 500_000] * 2)).status_code == 200


def test_stalled_body_gets_408(server, monkeypatch):
    monkeypatch.setattr(app, "BODY_READ_TIMEOUT_SECONDS", 0.05)
    with server.open_connection() as connection:
        send_partial_request(connection, "/v1/predict", "Content-Length: 10", b"half")

        assert read_response(connection)[0] == 408


def test_total_upload_limit_does_not_block_json_routes(start_server):
    server = start_server(body_bytes=1000)
    with ExitStack() as stack:
        for _ in range(app.MAX_BUFFERED_BODIES):
            connection = stack.enter_context(server.open_connection())
            send_partial_request(connection, "/v1/predict", "Content-Length: 1000", b"x" * 999)

        wait_until(lambda: server.predict(b"x" * 17).status_code == 429)
        assert server.client.post("/v1/classify", json={"descriptions": ["a"]}).status_code == 200
    wait_until(lambda: server.predict(b"x" * 1000).status_code == 200)
