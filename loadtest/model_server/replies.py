"""One reply in each API's own shape, streamed or whole, as vLLM writes it."""

import time
import uuid
from abc import ABC, abstractmethod
from typing import Any

from msgspec.json import encode

from loadtest.workloads.prompts import REPLY_WORDS, reply_text

Json = dict[str, Any]


def _data(payload: Json) -> bytes:
    return b"data: " + encode(payload) + b"\n\n"


def _event(kind: str, **fields: object) -> bytes:
    return f"event: {kind}\n".encode() + _data({"type": kind, **fields})


class Reply(ABC):
    id_prefix = "chatcmpl-"

    def __init__(self, model: str, prompt_tokens: int, output_tokens: int, cut_short: bool, with_usage: bool) -> None:
        self.id = self.id_prefix + uuid.uuid4().hex[:16]
        self.created = int(time.time())
        self.model = model
        self.prompt_tokens = prompt_tokens
        self.output_tokens = output_tokens
        self.cached_tokens = 0
        self.cut_short = cut_short
        self.with_usage = with_usage

    @property
    def text(self) -> str:
        return reply_text(self.output_tokens)

    def greeting(self) -> bytes:
        """Sent with the headers, while the request may still be queued."""
        return b""

    def opening(self) -> bytes:
        """Sent with the first token."""
        return b""

    @abstractmethod
    def token(self, position: int) -> bytes: ...

    @abstractmethod
    def closing(self) -> bytes: ...

    @abstractmethod
    def whole(self) -> Json: ...


class Completion(Reply):
    id_prefix = "cmpl-"
    streamed_object = "text_completion"
    whole_object = "text_completion"

    def token(self, position: int) -> bytes:
        word = REPLY_WORDS[position % len(REPLY_WORDS)]
        choice = self._choice(self._piece(word), last=position == self.output_tokens - 1)
        return _data(self._envelope(self.streamed_object, [choice]))

    def closing(self) -> bytes:
        usage = _data(self._envelope(self.streamed_object, []) | {"usage": self.usage()}) if self.with_usage else b""
        return usage + b"data: [DONE]\n\n"

    def whole(self) -> Json:
        return self._envelope(self.whole_object, [self._choice(self._all(), last=True)]) | {"usage": self.usage()}

    def usage(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "total_tokens": self.prompt_tokens + self.output_tokens,
            "completion_tokens": self.output_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }

    def _piece(self, word: str) -> Json:
        return {"text": word}

    def _all(self) -> Json:
        return {"text": self.text}

    def _choice(self, content: Json, last: bool) -> Json:
        reason = ("length" if self.cut_short else "stop") if last else None
        return {"index": 0, **content, "logprobs": None, "finish_reason": reason, "token_ids": None}

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model, "choices": choices}


class Chat(Completion):
    id_prefix = "chatcmpl-"
    streamed_object = "chat.completion.chunk"
    whole_object = "chat.completion"

    def opening(self) -> bytes:
        choice = self._choice({"delta": {"role": "assistant", "content": ""}}, last=False)
        return _data(self._envelope(self.streamed_object, [choice]))

    def _piece(self, word: str) -> Json:
        return {"delta": {"content": word}}

    def _all(self) -> Json:
        return {"message": {"role": "assistant", "content": self.text, "refusal": None}}


class Embedding(Completion):
    id_prefix = "embd-"

    def whole(self) -> Json:
        usage = {"prompt_tokens": self.prompt_tokens, "total_tokens": self.prompt_tokens, "completion_tokens": 0}
        data = [{"index": 0, "object": "embedding", "embedding": [0.5, -0.5, 0.5, -0.5]}]
        envelope = {"id": self.id, "object": "list", "created": self.created, "model": self.model}
        return envelope | {"data": data, "usage": usage}


class Message(Reply):
    def opening(self) -> bytes:
        usage = {"input_tokens": self.prompt_tokens, "output_tokens": 0}
        message: Json = self.whole() | {"content": [], "stop_reason": None, "usage": usage}
        block = {"type": "text", "text": ""}
        return _event("message_start", message=message) + _event("content_block_start", content_block=block, index=0)

    def token(self, position: int) -> bytes:
        delta = {"type": "text_delta", "text": REPLY_WORDS[position % len(REPLY_WORDS)]}
        return _event("content_block_delta", delta=delta, index=0)

    def closing(self) -> bytes:
        whole = self.whole()
        delta = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
        return (
            _event("content_block_stop", index=0)
            + _event("message_delta", delta=delta, usage=whole["usage"])
            + _event("message_stop")
        )

    def whole(self) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "content": [{"type": "text", "text": self.text}],
            "model": self.model,
            "stop_reason": "max_tokens" if self.cut_short else "end_turn",
            "stop_sequence": None,
            "usage": {
                "input_tokens": self.prompt_tokens - self.cached_tokens,
                "output_tokens": self.output_tokens,
                "cache_creation_input_tokens": 0,
                "cache_read_input_tokens": self.cached_tokens,
            },
        }


class Response(Reply):
    id_prefix = "resp_"
    _OPENING_EVENTS = 4

    def greeting(self) -> bytes:
        begun: Json = self.whole() | {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
        kinds = enumerate(("response.created", "response.in_progress"))
        return b"".join(_event(kind, response=begun, sequence_number=number) for number, kind in kinds)

    def opening(self) -> bytes:
        item = self._item("in_progress", [])
        added = _event("response.output_item.added", item=item, output_index=0, sequence_number=2)
        return added + self._about_text("response.content_part.added", 3, part=self._part(""))

    def token(self, position: int) -> bytes:
        word = REPLY_WORDS[position % len(REPLY_WORDS)]
        return self._about_text("response.output_text.delta", self._OPENING_EVENTS + position, delta=word, logprobs=[])

    def closing(self) -> bytes:
        number = self._OPENING_EVENTS + self.output_tokens
        whole = self.whole()
        return (
            self._about_text("response.output_text.done", number, text=self.text, logprobs=[])
            + self._about_text("response.content_part.done", number + 1, part=self._part(self.text))
            + _event("response.output_item.done", item=whole["output"][0], output_index=0, sequence_number=number + 2)
            + _event("response.completed", response=whole, sequence_number=number + 3)
        )

    def whole(self) -> Json:
        return {
            "id": self.id,
            "created_at": self.created,
            "incomplete_details": {"reason": "max_output_tokens"} if self.cut_short else None,
            "model": self.model,
            "object": "response",
            "output": [self._item("completed", [self._part(self.text)])],
            "parallel_tool_calls": True,
            "tool_choice": "none",
            "tools": [],
            "status": "incomplete" if self.cut_short else "completed",
            "usage": {
                "input_tokens": self.prompt_tokens,
                "input_tokens_details": {"cached_tokens": self.cached_tokens},
                "output_tokens": self.output_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": self.prompt_tokens + self.output_tokens,
            },
        }

    def _about_text(self, kind: str, number: int, **fields: object) -> bytes:
        return _event(kind, content_index=0, item_id=f"msg_{self.id}", output_index=0, sequence_number=number, **fields)

    def _item(self, status: str, content: list[Json]) -> Json:
        return {"id": f"msg_{self.id}", "content": content, "role": "assistant", "status": status, "type": "message"}

    def _part(self, text: str) -> Json:
        return {"annotations": [], "text": text, "type": "output_text", "logprobs": []}
