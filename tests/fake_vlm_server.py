"""An instant OpenAI-compatible server on loopback, with no torch, for faults and benchmarks.

    directory = copy_model_with_canaries(tiny_bundle, tmp_path / "model")
    with FakeVlmServer.from_model_directory(directory) as server:
        langcbm.load(directory, vlm_url=server.url).predict(images)

`python -m tests.fake_vlm_server DIRECTORY` prints its URL, and serves until its input closes.
Its answers are a hash of the pixels: the same for the same image, and unrelated to what it shows.
A client keeps trying a dead server for LANGCBM_VLM_PATIENCE seconds, so a test sets that low.
"""

import json
import math
import random
import re
import shutil
import socket
import sys
import time
from collections import Counter, deque
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Lock, Thread

from langcbm.concepts.schema import Schema
from langcbm.hashing import hash_file
from langcbm.vlm import canaries
from langcbm.vlm.backends.remote import to_data_url
from langcbm.vlm.backends.transport import ChatCompletion

EOS_TOKEN = "</s>"
PROMPT_TOKEN_COUNT = 30
MAX_TOKENS = 2000


@dataclass(frozen=True)
class FakeResponse:
    """An HTTP response. With no status, the connection is dropped.

    The bytes from the offset `trickle_from` on are sent one at a time, 20 ms apart.
    """

    status: int | None = None
    body: str = ""
    headers: dict = field(default_factory=dict)
    trickle_from: int | None = None


class FakeVlmServer:
    """The attributes may be changed while it runs.

    Attributes:
        seed: Which model it is. Only 0 passes the canaries of `copy_model_with_canaries`.
        logprobs: Whether answers come with log probabilities.
        alternative_probability: The probability of each token that is passed over.
        delay: Seconds before each answer.
        faults: A `FakeResponse` for each of the next requests, in place of its answer.
        rejected: The `FakeResponse` that an image always gets, by its data URL.
        fail_after: Answer 503 to everything once this many images were described.
        request_count: How many requests came, canaries and faults included.
        images: How often each image was described, by hash. Canaries do not count.
        connection_count, max_in_flight: How many connections came, and the most requests in flight.
        last_request: The path, headers and body of the latest one.
    """

    def __init__(
        self, schema, *, seed=0, logprobs=True, alternative_probability=1e-5, delay=0, port=0
    ):
        self.schema, self.seed, self.logprobs, self.alternative_probability = (
            schema,
            seed,
            logprobs,
            alternative_probability,
        )
        self.delay, self.port, self.faults, self.fail_after = delay, port, deque(), math.inf
        self.request_count = self.connection_count = self.max_in_flight = self.described_count = 0
        self.images, self.last_request, self.rejected = Counter(), None, {}
        self._lock, self._sockets, self._in_flight, self._http = Lock(), set(), 0, None

    @classmethod
    def from_model_directory(cls, directory, **settings):
        return cls(Schema.load(Path(directory, "concepts.yaml")), **settings)

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/v1"

    def start(self):
        """After `stop`, it comes back on the same port."""
        self._http = _Server(("127.0.0.1", self.port), _Handler)
        self._http.fake_server, self.port = self, self._http.server_address[1]
        Thread(target=self._http.serve_forever, args=[0.01], daemon=True).start()
        return self

    def stop(self, *_):
        """Go down, and cut the open connections."""
        if self._http:
            self._http.shutdown()
            self._http.server_close()
            self._http = None
        for connection in list(self._sockets):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    __enter__, __exit__ = start, stop

    def get_annotation(self, image_url):
        """Return the concepts for the data URL of a preprocessed image."""
        rng = random.Random(f"{self.seed} {image_url}")
        return {
            name: tuple(value for value in group.values if rng.random() < 0.5)
            if group.kind == "any-of"
            else rng.choice(list(group.values))
            for name, group in self.schema.groups.items()
        }

    def build_completion(self, image_url, max_tokens):
        text = self.schema.format_description(self.get_annotation(image_url))
        words = [*re.findall(r" ?\w+|.", f" {text}"), EOS_TOKEN]
        emitted = words[:max_tokens]
        choice = {
            "message": {"role": "assistant", "content": "".join(emitted).removesuffix(EOS_TOKEN)},
            "finish_reason": "stop" if emitted == words else "length",
            "logprobs": {"content": [self._step(w) for w in emitted]} if self.logprobs else None,
        }
        return {"choices": [choice], "usage": {"prompt_tokens": PROMPT_TOKEN_COUNT}}

    def record_canaries(self, image_size):
        images = [
            canaries.create_canary_image(seed, image_size) for seed in range(canaries.CANARY_COUNT)
        ]
        answers = [
            self.build_completion(to_data_url(image), canaries.CANARY_TOKEN_COUNT)
            for image in images
        ]
        generations = [ChatCompletion.model_validate(answer).to_generation() for answer in answers]
        return canaries.Canaries.from_generations(generations, MAX_TOKENS, EOS_TOKEN)

    def _step(self, word):
        chosen = {"token": word, "logprob": math.log1p(-self.alternative_probability)}
        return chosen | {
            "top_logprobs": [
                chosen,
                {"token": "~", "logprob": math.log(self.alternative_probability)},
            ]
        }

    def _respond(self, path, headers, body):
        request = json.loads(body)
        image_url = request["messages"][0]["content"][1]["image_url"]["url"]
        max_tokens = request["max_completion_tokens"]
        with self._lock:
            self.request_count += 1
            self.last_request = (path, headers, request)
            if path != "/v1/chat/completions":
                return FakeResponse(404, '{"detail": "Not Found"}')
            if self.faults:
                return self.faults.popleft()
            if image_url in self.rejected:
                return self.rejected[image_url]
            if self.described_count >= self.fail_after:
                return FakeResponse(503)
            if max_tokens != canaries.CANARY_TOKEN_COUNT + 1:
                self.described_count += 1
                self.images[sha256(image_url.encode()).hexdigest()] += 1
            self._in_flight += 1
            self.max_in_flight = max(self.max_in_flight, self._in_flight)
        if self.delay:
            time.sleep(self.delay)
        with self._lock:
            self._in_flight -= 1
        return FakeResponse(200, json.dumps(self.build_completion(image_url, max_tokens)))


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        fake_server = self.server.fake_server
        with fake_server._lock:
            fake_server.connection_count += 1
            fake_server._sockets.add(self.connection)
        with suppress(OSError):  # tests kill clients
            super().handle()
        fake_server._sockets.discard(self.connection)

    def do_POST(self):
        length = int(self.headers["Content-Length"])
        body = self.rfile.read(length)
        reply = FakeResponse()
        if len(body) == length:
            reply = self.server.fake_server._respond(self.path, self.headers, body)
        if reply.status is None:
            self.close_connection = True
            return
        content = reply.body.encode()
        headers = {"Content-Type": "application/json", "Content-Length": len(content)}
        lines = [f"HTTP/1.1 {reply.status} {self.responses[reply.status][0]}"]
        lines += [f"{name}: {value}" for name, value in (headers | reply.headers).items()]
        message = "\r\n".join([*lines, "", ""]).encode() + content
        prompt_part = message[: reply.trickle_from]
        self.wfile.write(prompt_part)
        for byte in message[len(prompt_part) :]:
            time.sleep(0.02)
            self.wfile.write(bytes([byte]))


def copy_model_with_canaries(model, copy, record=None):
    """Copy a model directory, with the canaries in `record` or else those of seed 0."""
    copy = Path(shutil.copytree(model, copy))
    manifest = json.loads((copy / "model.json").read_bytes())
    record = record or FakeVlmServer.from_model_directory(copy).record_canaries(
        manifest["image"]["size"]
    )
    record.write_json(copy / "canaries.json")
    manifest["files"]["canaries.json"] = hash_file(copy / "canaries.json")
    (copy / "model.json").write_text(json.dumps(manifest))
    return copy


if __name__ == "__main__":
    with FakeVlmServer.from_model_directory(sys.argv[1]) as server:
        print(server.url, flush=True)
        sys.stdin.read()
