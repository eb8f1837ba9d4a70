"""An entailment scorer that queries an OpenAI-compatible chat server."""

import math
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from threading import Event

from langcbm.bottleneck.judge.hypotheses import NEGATIVE_CONTROL, JudgeRequest, build_judge_messages
from langcbm.bottleneck.judge.settings import JUDGE_API_KEY_VARIABLE, JudgeSettings
from langcbm.errors import LangCBMError
from langcbm.vlm.backends.transport import BadRequestError, RemoteService, Transport
from langcbm.vlm.outputs import Generation

JUDGE_TIMEOUT_SECONDS = 120.0
JUDGE_RETRY_TIMEOUT_SECONDS = 30.0

_SERVICE = RemoteService("The judge", JUDGE_API_KEY_VARIABLE, "judge.model")
_PROBABILITY_BY_WORD = {"yes": 1.0, "no": 0.0}


class RemoteScorer:
    """Sends one HTTP request per hypothesis."""

    def __init__(self, settings: JudgeSettings) -> None:
        """Raises LangCBMError unless the server answers a probe request with yes or no."""
        self._settings = settings
        self._transport = Transport(
            _SERVICE,
            str(settings.url),
            concurrency=settings.concurrency,
            timeout_seconds=JUDGE_TIMEOUT_SECONDS,
            retry_timeout_seconds=JUDGE_RETRY_TIMEOUT_SECONDS,
        )
        self._logprob_options = {"logprobs": True, "top_logprobs": 5}
        try:
            probe = self._request_judgment(NEGATIVE_CONTROL.text, NEGATIVE_CONTROL.text, Event())
        except BadRequestError:
            self._logprob_options = {}
            probe = self._request_judgment(NEGATIVE_CONTROL.text, NEGATIVE_CONTROL.text, Event())
        if _parse_yes_probability(probe) is None:
            response_text = self._transport.redact_and_truncate(probe.text)
            raise LangCBMError(
                f"{self._transport.name} answers {response_text!r} where yes or no is needed."
            )

    def score_requests(self, requests: Sequence[JudgeRequest]) -> Iterator[list[float]]:
        pairs = [
            (request.premise, hypothesis.text)
            for request in requests
            for hypothesis in request.hypotheses
        ]
        pool, cancel_event = ThreadPoolExecutor(self._settings.concurrency), Event()
        try:
            generations = pool.map(
                lambda pair: self._request_judgment(pair[0], pair[1], cancel_event), pairs
            )
            for request in requests:
                batch = islice(generations, len(request.hypotheses))
                yield [_parse_yes_probability(generation) or 0.0 for generation in batch]
        finally:
            cancel_event.set()
            pool.shutdown(cancel_futures=True)

    def _request_judgment(self, premise: str, hypothesis: str, cancel_event: Event) -> Generation:
        body = {
            "model": self._settings.model,
            "messages": build_judge_messages(premise, hypothesis),
            "temperature": 0,
            "max_completion_tokens": 3,  # room for a quotation mark or asterisks before the word
            **self._logprob_options,
        }
        return self._transport.request_completion(body, cancel_event)


def _parse_yes_probability(generation: Generation) -> float | None:
    """Return P(yes) from the first token's logprobs, else 1 or 0 from the text, else None."""
    if generation.tokens and _get_first_word(generation.tokens[0].text) in _PROBABILITY_BY_WORD:
        first_token = generation.tokens[0]
        logprobs = dict(first_token.others) | {first_token.text: first_token.logprob}
        return sum(
            math.exp(logprob)
            for text, logprob in logprobs.items()
            if _get_first_word(text) == "yes"
        )
    return _PROBABILITY_BY_WORD.get(_get_first_word(generation.text))


def _get_first_word(text: str) -> str:
    word = re.search(r"[^\W_]+", text.lower())
    return word[0] if word else ""
