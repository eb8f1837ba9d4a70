"""HTTP requests to an OpenAI-compatible server, with retries. The VLM and the judge use it."""

import asyncio
import json
import os
import random
import re
import ssl
import time
import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from threading import Event, Thread

import httpx
from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from langcbm.errors import LangCBMError, UnavailableError
from langcbm.vlm.outputs import Generation, Token
from langcbm.vlm.settings import get_endpoint_url

INITIAL_BACKOFF_SECONDS = 0.25
MAX_BACKOFF_SECONDS = 8.0
MAX_RESPONSE_BYTES = 64 * 2**20


@dataclass(slots=True)
class _TopLogprob:
    token: str
    logprob: FiniteFloat


class _TokenLogprob(BaseModel):
    token: str
    logprob: FiniteFloat
    top_logprobs: list[_TopLogprob] | None = None

    def to_token(self) -> Token:
        alternatives = [
            (candidate.token, candidate.logprob) for candidate in self.top_logprobs or ()
        ]
        if (self.token, self.logprob) in alternatives:
            alternatives.remove((self.token, self.logprob))
        return Token(self.token, self.logprob, alternatives)


class _Logprobs(BaseModel):
    content: list[_TokenLogprob] | None = None


class _Message(BaseModel):
    content: str | None = None


class _CompletionChoice(BaseModel):
    message: _Message
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None


class _Usage(BaseModel):
    prompt_tokens: int | None = None


class ChatCompletion(BaseModel):
    """The fields of an OpenAI chat completion that are used. Other fields are ignored."""

    choices: list[_CompletionChoice] = Field(min_length=1)
    usage: _Usage | None = None

    @property
    def is_aborted(self) -> bool:
        """vLLM responds with status 200 to a request that it aborts during shutdown."""
        return self.choices[0].finish_reason in ("abort", "error")

    def to_generation(self) -> Generation:
        choice = self.choices[0]
        entries = choice.logprobs.content if choice.logprobs else None
        return Generation(
            choice.message.content or "",
            choice.finish_reason == "stop",
            [entry.to_token() for entry in entries or ()],
            self.usage.prompt_tokens if self.usage else None,
        )


@dataclass(frozen=True)
class RemoteService:
    """A server's role, and the settings that its error messages refer to."""

    display_name: str
    api_key_variable: str
    model_setting: str
    unavailable_error_type: type[UnavailableError] = UnavailableError


class BadRequestError(LangCBMError):
    """The server rejected the request's content."""


class _TransientError(Exception):
    """A failure that a retry may resolve, after at least `min_delay_seconds`."""

    def __init__(self, reason: str, min_delay_seconds: float = 0) -> None:
        super().__init__(reason)
        self.min_delay_seconds = min_delay_seconds


class Transport:
    """Thread-safe. The API key is read here, so that no settings object holds it."""

    def __init__(
        self,
        service: RemoteService,
        url: str,
        *,
        concurrency: int,
        timeout_seconds: float,
        retry_timeout_seconds: float,
    ) -> None:
        self.name = f"{service.display_name} at {url}"
        self.last_outage_time = -1.0
        """When a request last failed in a way that a restart would cause, by `time.monotonic`."""
        self._service = service
        self._timeout_seconds = timeout_seconds
        self._retry_timeout_seconds = retry_timeout_seconds
        self._has_responded = self._has_completed = False
        self._endpoint = httpx.URL(get_endpoint_url(url))
        self._api_key = _read_api_key(service.api_key_variable)
        # The system's certificates include a hospital's private CA. Loading them is slow.
        ssl_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if self._endpoint.scheme == "https":
            ssl_context.load_default_certs()
        self._client = httpx.AsyncClient(
            headers={"Authorization": f"Bearer {self._api_key}"} if self._api_key else None,
            verify=ssl_context,
            timeout=httpx.Timeout(None, connect=5),
            # uvicorn drops a connection after 5 idle seconds, perhaps just as a request is sent.
            limits=httpx.Limits(max_keepalive_connections=concurrency, keepalive_expiry=4),
            # Patients' images and descriptions go to the given URL and nowhere else.
            trust_env=False,
            follow_redirects=False,
        )
        self._loop = asyncio.new_event_loop()
        Thread(target=_run_event_loop, args=(self._loop, self._client), daemon=True).start()
        weakref.finalize(self, self._loop.call_soon_threadsafe, self._loop.stop).atexit = False

    def request_completion(self, request: Mapping[str, object], cancel_event: Event) -> Generation:
        """Retry with exponential backoff until the retry timeout expires or `cancel_event` is set.

        Raises:
            UnavailableError: of the service's type, if the server is down or keeps failing.
            LangCBMError: if it rejects the request, or does not implement this API.
        """
        deadline, backoff_seconds = None, INITIAL_BACKOFF_SECONDS
        while True:
            try:
                return self._request_once(request)
            except _TransientError as failure:
                retry_timeout_seconds = self._retry_timeout_seconds
                if not self._has_responded:  # more likely a wrong address than a restart
                    retry_timeout_seconds = min(retry_timeout_seconds, 1)
                deadline = deadline or time.monotonic() + retry_timeout_seconds
                remaining_seconds = deadline - time.monotonic()
                jittered_seconds = min(backoff_seconds * random.uniform(0.5, 1), remaining_seconds)
                delay_seconds = max(failure.min_delay_seconds, jittered_seconds)
                if delay_seconds > remaining_seconds or cancel_event.wait(delay_seconds):
                    raise self._service.unavailable_error_type(
                        f"{self.name} is unavailable: {failure}"
                    ) from None
                backoff_seconds = min(2 * backoff_seconds, MAX_BACKOFF_SECONDS)

    def redact_and_truncate(self, text: str) -> str:
        """A server may quote the request, and its key and image must stay out of logs."""
        if self._api_key:
            json_escaped = json.dumps(self._api_key)[1:-1]
            for variant in (json_escaped.replace("/", r"\/"), json_escaped, self._api_key):
                text = text.replace(variant, "[key]")
        return " ".join(re.sub(r"base64,[^\s\"']*", "…", text).split())[:300]

    def _request_once(self, request: Mapping[str, object]) -> Generation:
        try:
            response = asyncio.run_coroutine_threadsafe(self._post(request), self._loop).result()
        except httpx.RequestError as error:
            raise self._record_outage(
                self.redact_and_truncate(f"{type(error).__name__}: {error}")
            ) from error
        except TimeoutError:
            raise self._record_outage(
                f"Timeout: no complete response in {self._timeout_seconds:g} s"
            ) from None
        self._has_responded = True
        self._check_status(response)
        try:
            completion = ChatCompletion.model_validate_json(response.content)
        except ValidationError:
            problem = f"gave no chat completion, but: {self.redact_and_truncate(response.text)}"
            raise self._classify_error(response, problem) from None
        if completion.is_aborted:
            raise self._record_outage("it aborted the request")
        self._has_completed = True
        return completion.to_generation()

    async def _post(self, request: Mapping[str, object]) -> httpx.Response:
        """httpx's timeout applies to each read, so only cancellation bounds a slow response."""
        async with (
            asyncio.timeout(self._timeout_seconds),
            self._client.stream("POST", self._endpoint, json=request) as response,
        ):
            body = bytearray()
            async for chunk in response.aiter_raw():
                body += chunk
                if len(body) > MAX_RESPONSE_BYTES:
                    raise httpx.ReadError(f"the response is over {MAX_RESPONSE_BYTES:,} bytes")
        return httpx.Response(response.status_code, headers=response.headers, content=bytes(body))

    def _check_status(self, response: httpx.Response) -> None:
        if response.is_success:
            return
        status_code, text = response.status_code, self.redact_and_truncate(response.text)
        status_text = f"answered {status_code} {response.reason_phrase}"
        if response.is_server_error:
            self.last_outage_time = time.monotonic()
        if response.is_server_error or status_code in (408, 429):
            delay_seconds = _parse_retry_after(response)
            retry_text = f", and to try again in {delay_seconds:.0f} s" if delay_seconds else ""
            raise _TransientError(f"it {status_text}{retry_text}. {text}", delay_seconds)
        if status_code in (400, 413, 415, 422):
            raise BadRequestError(f"{self.name} {status_text}: {text}".strip())
        if response.is_redirect:
            target = self.redact_and_truncate(response.headers.get("Location", "no address"))
            problem = (
                f"{status_text}, to {target}. Requests are sent only to the URL that you give."
            )
        else:
            problem = f"{status_text}: {text} {self._get_hint(status_code)}".strip()
        raise self._classify_error(response, problem)

    def _classify_error(self, response: httpx.Response, problem: str) -> Exception:
        """Distinguish a configuration error from a proxy that responds for a server that is down.

        After one successful completion the configuration is known to be correct. Before that, only
        a JSON body, a rejected key or a permanent redirect indicates a configuration error, since a
        job may restart while a maintenance page is served.
        """
        is_json = "json" in response.headers.get("Content-Type", "")
        if self._has_completed or not (is_json or response.status_code in (301, 308, 401, 403)):
            return self._record_outage(f"it {problem}")
        return LangCBMError(f"{self.name} {problem}")

    def _record_outage(self, reason: str) -> _TransientError:
        self.last_outage_time = time.monotonic()
        return _TransientError(reason)

    def _get_hint(self, status_code: int) -> str:
        if status_code == 404:
            return f"Check the URL, and the served name in {self._service.model_setting}."
        return f"Check {self._service.api_key_variable}." if status_code in (401, 403) else ""


def _run_event_loop(loop: asyncio.AbstractEventLoop, client: httpx.AsyncClient) -> None:
    loop.run_forever()
    loop.run_until_complete(client.aclose())
    loop.close()


def _read_api_key(variable: str) -> str:
    api_key = os.environ.get(variable, "").strip()
    if not all("!" <= character <= "~" for character in api_key):
        raise LangCBMError(f"{variable}: a key is made of ASCII letters, digits and punctuation.")
    return api_key


def _parse_retry_after(response: httpx.Response) -> float:
    """Return the Retry-After header, which holds seconds or a date, in seconds."""
    text = response.headers.get("Retry-After", "")
    with suppress(ValueError):
        return max(0, float(text))
    with suppress(ValueError):
        return max(0, parsedate_to_datetime(text).timestamp() - time.time())
    return 0
