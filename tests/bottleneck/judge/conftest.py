import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from langcbm.bottleneck.judge.settings import JudgeSettings
from langcbm.concepts.schema import Schema
from langcbm.vlm.backends import transport


@pytest.fixture(scope="session")
def schema():
    return Schema.load(Path(__file__).parents[2] / "shapes.yaml")


class FakeJudgeServer(ThreadingHTTPServer):
    """Replies yes to `entailed_hypotheses`, unless a test replaces `respond`."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.requests, self.entailed_hypotheses = [], set()
        self.retry_after = 0

    def build_settings(self, **changes):
        url = f"http://127.0.0.1:{self.server_port}/v1"
        return JudgeSettings(**{"model": "judge", "url": url} | changes)

    def respond(self, request):
        return self.build_completion(
            "Yes." if request["hypothesis"] in self.entailed_hypotheses else "No."
        )

    @staticmethod
    def build_completion(word, logprobs=None):
        choice = {"message": {"role": "assistant", "content": word}, "logprobs": logprobs}
        return 200, {"object": "chat.completion", "choices": [choice]}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        _, text, _, hypothesis, _ = request["messages"][0]["content"].split('"')
        request.update(path=self.path, headers=self.headers, text=text, hypothesis=hypothesis)
        self.server.requests.append(request)
        status, body = self.server.respond(request)
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.send_header("Retry-After", str(self.server.retry_after))
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(transport, "INITIAL_BACKOFF_SECONDS", 0.002)
    with FakeJudgeServer() as chat_server:
        threading.Thread(target=chat_server.serve_forever, args=(0.01,), daemon=True).start()
        yield chat_server
        chat_server.shutdown()
