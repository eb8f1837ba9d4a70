"""The real review server on a free port, and the requests that its page would make."""

import json
import secrets
import threading

from langcbm.deploy.server.auth import AccessPolicy
from langcbm.deploy.server.listener import bind_socket, create_http_server, get_socket_url
from langcbm.review.app import create_review_app
from langcbm.review.cases import ReviewSession
from tests.deploy.server.running import connect

CERTAIN_ROW, UNCERTAIN_ROW, OOD_ROW, INCOMPLETE_ROW, FAILED_ROW = range(5)
SKY_CONCEPTS = {"colour": "blue", "bar": "no", "spots": ("red",)}


def build_case_request(case):
    return {
        "who": "reader 1",
        "model_hash": case["model_hash"],
        "seen_entry_ids": [entry["id"] for entry in case["history"]],
        "entry_id": secrets.token_hex(8),
    }


class ReviewServer:
    def __init__(self, results, token=None, port=0, **open_options):
        self.port, self._token = port, token
        self.session = ReviewSession.open(results, **open_options)
        self._server = create_http_server(
            create_review_app(self.session, AccessPolicy(token=token))
        )

    def __enter__(self):
        self._listener = bind_socket("127.0.0.1", self.port)
        self.port = self._listener.getsockname()[1]
        self.url = get_socket_url(self._listener)
        self.client = connect(self.url)
        if self._token:
            self.client.headers["authorization"] = f"Bearer {self._token}"
        self._thread = threading.Thread(target=self._server.run, args=([self._listener],))
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self.client.close()
        self._server.should_exit = True
        self._thread.join()
        self._listener.close()

    def get(self, path, **query):
        return self.client.get(f"/api/{path}", params=query).raise_for_status().json()

    def query_queue(self, **query):
        return self.client.post("/api/queue", json=query).raise_for_status().json()["page"]

    def case(self, row):
        """`row` is of the results as they were when the server started."""
        return self.get(f"cases/{self.session.get_case_id(row)}")

    def request_image(self, row):
        return self.client.get(f"/api/cases/{self.session.get_case_id(row)}/picture")

    def post(self, case, endpoint, **body):
        """`case` is a row, or a case that was fetched earlier."""
        case = self.case(case) if isinstance(case, int) else case
        content = json.dumps(build_case_request(case) | body)
        headers = {"content-type": "application/json"}
        return self.client.post(
            f"/api/cases/{case['id']}/{endpoint}", content=content, headers=headers
        )

    def edit(self, case, values, **body):
        return self.post(case, "say", said=values, **body).raise_for_status().json()

    def undo(self, row, who="reader 1"):
        """Undo the latest active entry of `who`."""
        case = self.case(row)
        entry_ids = [entry["id"] for entry in case["history"] if entry["who"] == who]
        target_id = [entry_id for entry_id in case["standing"] if entry_id in entry_ids][-1]
        return self.post(case, "undo", who=who, target_id=target_id).raise_for_status().json()

    def read_log(self):
        path = self.session.corrections.path
        return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []
