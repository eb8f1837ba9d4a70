import math
import subprocess
import sys
import threading

import pytest

from langcbm.bottleneck.judge import remote
from langcbm.bottleneck.judge.hypotheses import NEGATIVE_CONTROL, Hypothesis, JudgeRequest
from langcbm.bottleneck.judge.judge import open_judge
from langcbm.bottleneck.judge.remote import RemoteScorer
from langcbm.bottleneck.judge.settings import JUDGE_API_KEY_VARIABLE
from langcbm.errors import LangCBMError, UnavailableError

JUDGE_REQUEST = JudgeRequest("A bar.", (Hypothesis("It has a bar.", None),))
ABORTED = {"choices": [{"message": {"content": ""}, "finish_reason": "abort"}]}


def test_remote_scorer_sums_yes_logprobs(server):
    options = {"Yes": 0.5, " yes": 0.1, "No": 0.2, "Not": 0.2}
    top = [{"token": token, "logprob": math.log(p)} for token, p in options.items()]
    logprobs = {"content": [{**top[0], "top_logprobs": top}]}
    server.respond = lambda _: server.build_completion("Yes", logprobs)
    assert list(RemoteScorer(server.build_settings()).score_requests([JUDGE_REQUEST])) == [
        [pytest.approx(0.6)]
    ]


def test_remote_scorer_parses_text_when_server_rejects_logprobs(server):
    server.respond = lambda request: (
        (422, {}) if "logprobs" in request else server.build_completion("**Yes**")
    )
    assert list(RemoteScorer(server.build_settings()).score_requests([JUDGE_REQUEST])) == [[1.0]]


def test_remote_scorer_retries_after_429(server):
    scorer, replies = (
        RemoteScorer(server.build_settings()),
        [server.build_completion("yes"), (429, {})],
    )
    server.respond = lambda _: replies.pop()
    assert list(scorer.score_requests([JUDGE_REQUEST])) == [[1.0]]


def test_retry_after_beyond_timeout_fails_immediately(server):
    server.respond, server.retry_after = lambda _: (429, {}), 3600
    with pytest.raises(UnavailableError, match="try again in 3600 s"):
        RemoteScorer(server.build_settings())
    assert len(server.requests) == 1


def test_request_appends_v1_and_omits_deprecated_fields(server):
    RemoteScorer(server.build_settings(url=server.build_settings().url.removesuffix("/v1")))
    (request,) = server.requests
    assert (request["path"], request["max_completion_tokens"]) == ("/v1/chat/completions", 3)
    assert "max_tokens" not in request


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((401, {"error": "bad key sk-secret"}), "401.*bad key.*Check LANGCBM_JUDGE_API_KEY"),
        ((307, {}), "307.*only to the URL"),
        ((503, {}), "unavailable.*503"),
        ((200, {"choices": []}), "no chat completion"),
        (
            (200, {"choices": [{"message": {"content": "<sk-secret>"}}]}),
            "where yes or no is needed",
        ),
    ],
)
def test_server_error_is_explained_with_api_key_redacted(server, monkeypatch, reply, message):
    monkeypatch.setenv(JUDGE_API_KEY_VARIABLE, "sk-secret\n")
    monkeypatch.setattr(remote, "JUDGE_RETRY_TIMEOUT_SECONDS", 0)
    server.respond = lambda _: reply
    with pytest.raises(LangCBMError, match=message) as failure:
        RemoteScorer(server.build_settings())
    assert "sk-secret" not in str(failure.value)
    sent = {(request["path"], request["headers"]["Authorization"]) for request in server.requests}
    assert sent == {("/v1/chat/completions", "Bearer sk-secret")}


def test_proxy_environment_variable_is_ignored(server, monkeypatch):
    """A request meant for a proxy would have the absolute URL as its path."""
    monkeypatch.setenv("http_proxy", server.build_settings().url.removesuffix("/v1"))
    monkeypatch.setenv("no_proxy", "")
    RemoteScorer(server.build_settings())
    assert {request["path"] for request in server.requests} == {"/v1/chat/completions"}


def test_requests_run_concurrently_up_to_limit_and_keep_order(server):
    scorer, barrier, pending = (
        RemoteScorer(server.build_settings(concurrency=3)),
        threading.Barrier(3),
        [],
    )
    pending_counts = []

    def respond(request):
        pending.append(request)
        pending_counts.append(len(pending))
        barrier.wait(timeout=30)
        pending.pop()
        return server.build_completion(request["text"])

    server.respond = respond
    words = ["yes", "no", "no", "yes", "maybe", "yes"]
    scores = scorer.score_requests(
        [JudgeRequest(word, (NEGATIVE_CONTROL, NEGATIVE_CONTROL)) for word in words]
    )
    assert list(scores) == [[float(word == "yes")] * 2 for word in words]
    assert max(pending_counts) == 3


@pytest.mark.parametrize("outage", [(500, {}), (200, ABORTED)])
def test_outage_keeps_only_completed_judgments(server, schema, monkeypatch, outage):
    monkeypatch.setattr(remote, "JUDGE_RETRY_TIMEOUT_SECONDS", 0)
    judge = open_judge(server.build_settings(), schema)
    server.respond = lambda request: (
        outage if "thin" in request["text"] else server.build_completion("no")
    )
    with pytest.raises(UnavailableError, match="The judge at"):
        judge.match_statements(["A wide bar.", "A thin bar."])
    assert judge.judgments == {"A wide bar.": ()}


def test_remote_judge_runs_without_torch(server, schema):
    server.entailed_hypotheses = {"It has a bar."}
    script = f"""
import sys
sys.modules["torch"] = sys.modules["transformers"] = None
import langcbm.bottleneck.judge.settings, langcbm.bottleneck.judge.judge
assert "httpx" not in sys.modules
from langcbm.bottleneck.judge.judge import JudgeSettings, Schema, open_judge
settings = JudgeSettings.model_validate_json({server.build_settings().model_dump_json()!r})
judge = open_judge(settings, Schema.model_validate_json({schema.model_dump_json()!r}))
assert judge.match_statements(["A wide bar."])["A wide bar."]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
