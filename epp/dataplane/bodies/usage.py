"""The token counts that a model server reports.

They are known by their place in the JSON, never by a search for the word: a reply may repeat a request's `metadata` and
tools, where a client can put a `usage` of its own.
"""

from typing import Any

import msgspec

from epp.dataplane.bodies.request_reader import UNREADABLE
from routing.model.outcome import Usage

Counts = dict[str, Any]


class _Holder(msgspec.Struct):
    usage: Counts | None = None
    meta_info: Counts | None = None  # From SGLang's /generate.

    @property
    def counts(self) -> Counts:
        return self.usage or self.meta_info or {}


class _Event(_Holder):
    response: _Holder | None = None  # In a Responses stream.
    message: _Holder | None = None  # In a Messages stream.


_decode_reply = msgspec.json.Decoder(_Holder).decode
_decode_event = msgspec.json.Decoder(_Event).decode


def counts_in_reply(reply: bytes) -> Counts:
    try:
        return _decode_reply(reply).counts
    except UNREADABLE:
        return {}


def counts_in_ending(ending: bytes) -> Counts:
    """Of a reply whose start is gone. Only from a key at the top level does the rest make one whole object."""
    return counts_in_reply(b"{" + b"".join(ending.rpartition(b'"usage"')[1:]))


def counts_in_events(events: bytes, opening: bool = False) -> Counts:
    """The last, since some servers put running totals in every event.

    Those that open a Messages stream count only with `opening`: their output is a placeholder.
    """
    for line in reversed(events.split(b"\n")):
        if (b'"usage"' in line or b'"meta_info"' in line) and line.startswith(b"data:"):
            try:
                event = _decode_event(line.removeprefix(b"data:"))
            except UNREADABLE:
                continue
            if counts := (event.response or (opening and event.message) or event).counts:
                return counts
    return {}


def openai_usage(counts: Counts) -> Usage:
    details = counts.get("prompt_tokens_details") or counts.get("input_tokens_details")
    cached = details if isinstance(details, dict) else counts
    return Usage(
        _count(counts, "prompt_tokens", "input_tokens", "total_tokens"),  # A reranker may give only the last.
        _count(counts, "completion_tokens", "output_tokens"),
        _count(cached, "cached_tokens") if "cached_tokens" in cached else None,
    )


def anthropic_usage(opening: Counts, closing: Counts) -> Usage:
    """The input may be counted only in the opening event, and its count leaves out the cached part."""
    inputs = opening if closing.get("input_tokens") is None else closing
    fresh, cached = _count(inputs, "input_tokens"), _count(inputs, "cache_read_input_tokens")
    total = None if fresh is None else fresh + (cached or 0) + (_count(inputs, "cache_creation_input_tokens") or 0)
    return Usage(total, _count(closing, "output_tokens"), cached)


def _count(counts: Counts, *names: str) -> int | None:
    for name in names:
        if name in counts and type(count := counts[name]) is int and 0 <= count < 2**31:
            return count
    return None
