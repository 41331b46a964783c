"""Changes the `model` value of a request or a reply, and no other byte."""

import re
from itertools import islice

import msgspec

from epp.dataplane.bodies.request_reader import UNREADABLE, read_members

MAX_HELD_BYTES = 16 * 2**20  # A reply, or one line of a stream, beyond this passes unchanged.
_MAX_PARSED_BYTES = 8 * MAX_HELD_BYTES  # Over all attempts to find where one reply ends.
MAX_MODEL_KEYS = 10_000  # At any depth. A body with more counts as unreadable.

# Inside a JSON string a quote is escaped, so this matches only object keys, though at any depth.
_KEY = re.compile(rb'"(?:m|\\u006[dD])(?:o|\\u006[fF])(?:d|\\u0064)(?:e|\\u0065)(?:l|\\u006[cC])"(?=\s*:)')
_STRING_VALUE = re.compile(rb'\s*:\s*("(?:[^"\\]++|\\.)*+")')
_MARK = "\0model at "


def model_keys(body: bytes) -> list[int]:
    """Where each top-level `model` key ends. Raises one of UNREADABLE if the body is not a JSON object."""
    ends = {str(key.end()) for key in islice(_KEY.finditer(body), MAX_MODEL_KEYS + 1)}
    if len(ends) > MAX_MODEL_KEYS:
        raise msgspec.DecodeError("too many `model` keys")
    if len(ends) <= 1:
        return [int(end) for end in ends] if "model" in read_members(body) else []
    # Give every such key a name that holds its own position, and let the parser say which are at the top.
    marked = _KEY.sub(lambda key: b'"\\u0000model at %d"' % key.end(), body)
    positions = (name.removeprefix(_MARK) for name in read_members(marked) if name.startswith(_MARK))
    return sorted(int(position) for position in positions if position in ends)


def names_model_once(body: bytes) -> bool:
    """Whether every JSON parser would find the same model, even one that ignores the case of keys, as Go's does."""
    try:
        return len(model_keys(body)) == 1 and sum(name.lower() == "model" for name in read_members(body)) == 1
    except UNREADABLE:
        return False


def with_model(body: bytes, model: str) -> bytes:
    try:
        values = [value for end in model_keys(body) if (value := _STRING_VALUE.match(body, end))]
    except UNREADABLE:
        return body
    pieces, at, view = [], 0, memoryview(body)
    for value in values:
        pieces += [view[at : value.start(1)], memoryview(msgspec.json.encode(model))]
        at = value.end(1)
    return b"".join([*pieces, view[at:]])


class NameRestorer:
    """Puts the client's own model name back into a reply that arrives in pieces."""

    def __init__(self, served_name: str, client_name: str, event_stream: bool, end_is_sure: bool = True) -> None:
        self._client_name = client_name
        self._event_stream = event_stream
        self._seeks_end = not event_stream and not end_is_sure
        self._served, self._client = msgspec.json.encode(served_name), msgspec.json.encode(client_name)
        self._held = bytearray()
        self._parsed_bytes = 0
        self._done = False

    def feed(self, chunk: bytes, last: bool) -> bytes:
        """Holds back only what a client could not use yet: an unfinished line, or an unfinished JSON document."""
        if self._done:
            return chunk
        if self._event_stream and not self._held and chunk.endswith(b"\n"):
            return self._in_events(chunk)
        self._held += chunk
        if last:
            ready = len(self._held)
        elif len(self._held) > MAX_HELD_BYTES or (self._seeks_end and self._may_go(chunk)):
            ready, self._done = len(self._held), True
        elif self._event_stream and b"\n" in chunk:
            ready = self._held.rfind(b"\n") + 1
        else:
            return b""
        text = bytes(self._held[:ready])
        del self._held[:ready]
        return self._in_events(text) if self._event_stream else with_model(text, self._client_name)

    def _may_go(self, chunk: bytes) -> bool:
        """Whether the document is whole, or has cost too much to keep asking."""
        if not chunk.rstrip().endswith(b"}"):
            return False
        self._parsed_bytes += len(self._held)
        try:
            read_members(bytes(self._held))
        except UNREADABLE:
            return self._parsed_bytes > _MAX_PARSED_BYTES
        return True

    def _in_events(self, lines: bytes) -> bytes:
        # Not only at the top: Responses and Anthropic events name the model one level down.
        lines = lines.replace(b'"model":' + self._served, b'"model":' + self._client)
        return lines.replace(b'"model": ' + self._served, b'"model": ' + self._client)
