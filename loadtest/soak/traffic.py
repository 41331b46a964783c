"""What the clients send, and what each saw come back."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field
from random import Random
from typing import Any

import httpx

PLAIN_MODEL, H2C_MODEL, ALIAS = "plain", "over-h2c", "alias"
REWRITTEN_MODELS = ("v1", "version-two")  # Of other lengths than the alias, so that a wrong content-length shows.
UPLOAD_PATH = "/v1/audio/transcriptions"
_JSON_PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/messages", "/v1/responses")
_DOCUMENTS = 40
_BOUNDARY = "soak-boundary"


@dataclass(frozen=True, slots=True)
class Call:
    id: str
    path: str
    model: str
    headers: dict[str, str]
    body: bytes = field(repr=False)
    upload_pause_s: float = 0  # Halfway through the body.
    patience_s: float | None = None  # The client hangs up after this long.


@dataclass(slots=True)
class Answer:
    ended_at_s: float = 0
    status: int | None = None
    endpoint: str | None = None  # As the picker reveals it.
    body: bytearray = field(default_factory=bytearray)
    complete: bool = False
    error: str | None = None  # Neither complete nor an error: the client hung up.
    gave_up: bool = False  # It hung up because a hung endpoint had kept it waiting.


def draw_call(rng: Random, request_id: str) -> Call:
    path = rng.choices([*_JSON_PATHS, UPLOAD_PATH], [8, 2, 1, 4, 4, 0.5])[0]
    model = rng.choice([PLAIN_MODEL, H2C_MODEL] if path == UPLOAD_PATH else [PLAIN_MODEL, H2C_MODEL, ALIAS])
    headers = {"x-request-id": request_id, "x-llm-d-inference-fairness-id": f"tenant-{rng.randrange(3)}"}
    if path == UPLOAD_PATH:
        headers["content-type"], body = f"multipart/form-data; boundary={_BOUNDARY}", _form(rng, model)
    else:
        fields = {"model": model, **_fields(rng, path), "metadata": {"model": model, "price": 1e-7}}
        # Spacing and escapes that would not survive being parsed and written again.
        text = json.dumps(fields, ensure_ascii=rng.random() < 0.5, separators=(rng.choice([",", " ,\r\n"]), ": "))
        headers["content-type"], body = "application/json", text.encode()
    if rng.random() < 0.8:  # The others are chunked.
        headers["content-length"] = str(len(body))
    pause_s = rng.uniform(0, 0.5) if rng.random() < 0.1 else 0
    patience_s = 2 ** rng.uniform(-8, 0) if rng.random() < 0.15 else None
    return Call(request_id, path, model, headers, body, pause_s, patience_s)


def _fields(rng: Random, path: str) -> dict[str, Any]:
    document = Random(rng.randrange(_DOCUMENTS))
    text = document.randbytes(int(2 ** document.uniform(4, 15))).hex() + f' é😀 "model": "{ALIAS}" {rng.random()}'
    if path == "/v1/embeddings":
        return {"input": [text]}
    tokens = rng.choices([4, 30, 400], [4, 4, 1])[0]
    fields: dict[str, Any] = {"stream": rng.random() < 0.6}
    if rng.random() < 0.3:
        fields["user"] = f"user-{rng.randrange(1000)}"
    if path == "/v1/responses":
        # A request that may have stored a response is never resent, so it could be lost with no fault of the picker's.
        return fields | {"input": text, "max_output_tokens": tokens, "store": False}
    if path == "/v1/completions":
        return fields | {"prompt": text, "max_tokens": tokens}
    parts: list[object] = [{"type": "text", "text": text}]
    if rng.random() < 0.03:
        image = "data:image/png;base64," + rng.randbytes(4099).hex() * rng.randrange(100, 1000)
        parts.append({"type": "image_url", "image_url": {"url": image}})
    later_turn = [{"role": "assistant", "content": "Seen."}, {"role": "user", "content": "And then?"}]
    messages = [{"role": "user", "content": parts}, *later_turn * rng.randrange(3)]
    return fields | {"messages": messages, "max_tokens": tokens}


def _form(rng: Random, model: str) -> bytes:
    opening = f'--{_BOUNDARY}\r\nContent-Disposition: form-data; name="%s"\r\n\r\n'.encode()
    file = opening % b"file" + rng.randbytes(rng.randrange(2**20))
    return file + b"\r\n" + opening % b"model" + f"{model}\r\n--{_BOUNDARY}--\r\n".encode()


async def send(client: httpx.AsyncClient, call: Call, answer: Answer) -> None:
    """Fills in `answer` as it goes, so that the caller may cancel it."""

    async def upload() -> AsyncIterator[bytes]:
        half = len(call.body) // 2
        yield call.body[:half]
        await asyncio.sleep(call.upload_pause_s)
        yield call.body[half:]

    try:
        with suppress(TimeoutError):
            async with (
                asyncio.timeout(call.patience_s),
                client.stream("POST", call.path, headers=call.headers, content=upload()) as response,
            ):
                answer.status, answer.endpoint = response.status_code, response.headers.get("x-epp-endpoint")
                async for chunk in response.aiter_raw():
                    answer.body += chunk
                answer.complete = True
    except httpx.TransportError as cause:
        answer.error = repr(cause)
    finally:
        answer.ended_at_s = time.monotonic()
