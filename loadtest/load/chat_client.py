"""Sends one turn to an OpenAI-compatible server, and notes what a client would see."""

import math
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import msgspec
import urllib3

from epp.common.errors import ConfigError
from loadtest.load.plan import API_KEY_VARIABLE, Plan
from loadtest.report.scoring import Record
from loadtest.workloads.model import STATED_MAX_TOKENS, Turn
from loadtest.workloads.sdk import Failure, Sdk

_MAX_EVENT_BYTES = 2**20
_BROKEN_OFF = ("abort", "error")  # Values of `finish_reason`.


class _Delta(msgspec.Struct):
    content: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: Any = None


class _Choice(msgspec.Struct):
    delta: _Delta | None = None
    finish_reason: Any = None


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_read_chunk = msgspec.json.Decoder(_Chunk).decode


def chat_body(turn: Turn, model: str, salt: int, hide_length: bool) -> bytes:
    length: dict[str, Any] = {"max_tokens": turn.output_tokens, "ignore_eos": True}
    if hide_length:
        # max_tokens is rounded up to a multiple of a large number, so it says next to nothing of the length.
        stated = (turn.output_tokens // STATED_MAX_TOKENS + 1) * STATED_MAX_TOKENS
        length = {"max_tokens": stated, "min_tokens": turn.output_tokens}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    return msgspec.json.encode({"model": model, "messages": turn.transcript.messages(salt), **streamed, **length})


def turn_headers(turn: Turn, record: Record, plan: Plan, sdk: Sdk | None, salt: int) -> dict[str, str]:
    headers = {"content-type": "application/json", **record.request_class.headers()}
    if plan.session_ids and turn.session:
        headers["x-session-id"] = f"{turn.session}-{salt:x}"
    if sdk:
        headers |= sdk.headers(record.retries)
    return headers


def refused(status: int, headers: Mapping[str, str], body: bytes) -> Failure:
    should_retry = {"true": True, "false": False}.get(headers.get("x-should-retry", ""))
    return Failure(refusal(status, body), status, _retry_after_s(headers), should_retry)


def _retry_after_s(headers: Mapping[str, str]) -> float | None:
    """As the SDKs read it: milliseconds first, then seconds, then a date."""
    for name, per_second in ("retry-after-ms", 1000), ("retry-after", 1):
        with suppress(KeyError, ValueError):
            if math.isfinite(seconds := float(headers[name]) / per_second):
                return seconds
    with suppress(KeyError, ValueError, OverflowError):
        return parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    return None


def refusal(status: int, body: bytes) -> str:
    return f"HTTP {status} {_cause(body)}".strip()


def _cause(body: bytes) -> str:
    """Numbers are left out of a message, so that errors of one kind count together."""
    try:
        error = msgspec.json.decode(body)["error"]
        named = error.get("code")
        text = named if isinstance(named, str) else str(error["message"])
    except (msgspec.DecodeError, UnicodeDecodeError, LookupError, TypeError, AttributeError):
        text = body.decode(errors="replace")
    return re.sub(r"\b\d+\b", "N", " ".join(text.split()))[:120]


class ChatClient:
    def __init__(self, url: str, plan: Plan, salt: int, api_key: str | None, keep_alive: bool = True) -> None:
        self._url = re.sub(r"(/v1(/chat/completions)?)?/*$", "", url, count=1) + "/v1"
        self._plan = plan
        self._sdk = plan.traffic().client
        self._salt = salt
        self._headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
        if not keep_alive:
            self._headers["connection"] = "close"
        self._pool = urllib3.PoolManager(maxsize=1024, retries=False)
        self._model = plan.model or self._first_model()

    def send(self, turn: Turn, record: Record, clock: Callable[[], float]) -> Failure | None:
        """One attempt."""
        body = chat_body(turn, self._model, self._salt, self._plan.hide_lengths)
        headers = turn_headers(turn, record, self._plan, self._sdk, self._salt) | self._headers
        url = f"{self._url}/chat/completions"
        silence_s = self._sdk.timeout_s if self._sdk else None
        status = None
        try:
            with self._pool.request(
                "POST", url, body=body, headers=headers, preload_content=False, timeout=silence_s
            ) as response:
                status = response.status
                record.endpoint = response.headers.get("x-epp-endpoint") or response.headers.get("x-served-by")
                record.side = response.headers.get("x-epp-side")
                if status != 200:
                    return refused(status, response.headers, response.read(4096))
                error = read_stream(iter(lambda: response.read1(2**16), b""), record, clock)
                return None if error is None else Failure(error, status)
        except urllib3.exceptions.NewConnectionError:
            return Failure("could not connect")
        except urllib3.exceptions.HTTPError as cause:
            if self._sdk and isinstance(cause, urllib3.exceptions.TimeoutError):
                return Failure(self._sdk.timeout_error, status)
            return Failure(f"connection broke ({type(cause).__name__})", status)

    def close(self) -> None:
        self._pool.clear()

    def _first_model(self) -> str:
        url = f"{self._url}/models"
        try:
            response = self._pool.request("GET", url, headers=self._headers, timeout=30)
            if response.status in (401, 403):
                raise ConfigError(
                    f"{url}: {refusal(response.status, response.data)}. Put a key in ${API_KEY_VARIABLE}."
                )
            return str(response.json()["data"][0]["id"])
        except urllib3.exceptions.HTTPError as cause:
            raise ConfigError(f"{url}: {cause.__cause__ or cause}.") from None
        except (ValueError, LookupError, TypeError):
            raise ConfigError(f"{url}: HTTP {response.status}, and no model listed. Name one with --model.") from None


def read_stream(pieces: Iterator[bytes], record: Record, clock: Callable[[], float]) -> str | None:
    """Fills in the record. Returns the error, if there was one."""
    rest = b""
    finished = False
    usage = _Usage()
    for piece in pieces:
        *lines, rest = (rest + piece).split(b"\n")
        if len(rest) > _MAX_EVENT_BYTES:
            return "the reply is not an event stream"
        for line in lines:
            if not line.startswith(b"data:") or (data := line[5:].strip()) in (b"", b"[DONE]"):
                continue
            try:
                chunk = _read_chunk(data)
            except (msgspec.DecodeError, UnicodeDecodeError):
                return "an event is not a chat chunk"
            if chunk.error:
                return f"error in the stream: {_cause(data)}"
            usage = chunk.usage or usage
            for choice in chunk.choices or ():
                if choice.finish_reason in _BROKEN_OFF:
                    return f"the stream ended with finish_reason {choice.finish_reason}"
                # An opening event that names only the role is not a token.
                spoke = choice.delta is not None and any(msgspec.structs.astuple(choice.delta))
                finished = finished or bool(choice.finish_reason)
                record.output_tokens += spoke
                if record.first_token_s is None and (spoke or finished):
                    record.first_token_s = clock()
    record.input_tokens = usage.prompt_tokens or record.input_tokens
    record.output_tokens = usage.completion_tokens or record.output_tokens
    record.cached_tokens = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None
    if not finished:
        return "the stream ended early"
    return None if record.output_tokens else "the reply was empty"
