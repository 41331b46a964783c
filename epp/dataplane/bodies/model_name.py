"""Changes one value of a request or a reply, such as its `model`, and no other byte."""

import re
from collections.abc import Collection
from itertools import islice

import msgspec

from epp.dataplane.bodies.request_reader import UNREADABLE, read_members

MAX_HELD_BYTES = 16 * 2**20  # A reply, or one line of a stream, beyond this passes unchanged.
_MAX_PARSED_BYTES = 8 * MAX_HELD_BYTES  # Over all attempts to find where one reply ends.
MAX_MODEL_KEYS = 10_000  # At any depth. A body with more counts as unreadable.

STRING = rb'"(?:[^"\\]++|\\.)*+"'
_MARK = "\0key at "


class Member:
    """A member of a body's top-level object, however its name is escaped and however often it comes."""

    def __init__(self, name: str, replaced_values: bytes) -> None:
        """`replaced_values` is a regular expression."""
        self.name = name
        letters = b"".join(rb"(?:%c|\\u(?i:%04x))" % (letter, letter) for letter in name.encode())
        # Inside a JSON string a quote is escaped, so this matches only object keys, though at any depth.
        self._key = re.compile(rb'"%b"(?=\s*:)' % letters)
        self._value = re.compile(rb"\s*:\s*(%b)" % replaced_values)

    def key_ends(self, body: bytes, members: Collection[str] = ()) -> list[int]:
        """Raises one of UNREADABLE if the body is not a JSON object. Its `members`, if known, spare parsing it."""
        ends = {str(key.end()) for key in islice(self._key.finditer(body), MAX_MODEL_KEYS + 1)}
        if len(ends) > MAX_MODEL_KEYS:
            raise msgspec.DecodeError(f"too many `{self.name}` keys")
        if len(ends) <= 1:
            return [int(end) for end in ends] if self.name in (members or read_members(body)) else []
        # Give every such key a name that holds its own position, and let the parser say which are at the top.
        marked = self._key.sub(lambda key: b'"\\u0000key at %d"' % key.end(), body)
        positions = (name.removeprefix(_MARK) for name in read_members(marked) if name.startswith(_MARK))
        return sorted(int(position) for position in positions if position in ends)

    def replaced(self, body: bytes, new_value: str | msgspec.Raw) -> bytes:
        """Gives `body` itself if it finds nothing to replace."""
        try:
            values = [value for end in self.key_ends(body) if (value := self._value.match(body, end))]
        except UNREADABLE:
            return body
        pieces, at, view = [], 0, memoryview(body)
        for value in values:
            pieces += [view[at : value.start(1)], memoryview(msgspec.json.encode(new_value))]
            at = value.end(1)
        return b"".join([*pieces, view[at:]]) if pieces else body


_MODEL = Member("model", STRING)


def names_model_once(body: bytes) -> bool:
    """Whether every JSON parser would find the same model, even one that ignores the case of keys, as Go's does."""
    try:
        members = read_members(body)
        return sum(name.lower() == "model" for name in members) == 1 and len(_MODEL.key_ends(body, members)) == 1
    except UNREADABLE:
        return False


def with_model(body: bytes, model: str) -> bytes:
    return _MODEL.replaced(body, model)


class NameRestorer:
    """Puts the client's own model name back into a reply that arrives in pieces."""

    def __init__(self, served_name: str, client_name: str, event_stream: bool, end_is_sure: bool = True) -> None:
        self._client_name = client_name
        self._event_stream = event_stream
        self._seeks_end = not event_stream and not end_is_sure
        served = msgspec.json.encode(served_name)
        client = msgspec.json.encode(client_name)
        self._compact_served = b'"model":' + served
        self._compact_client = b'"model":' + client
        self._spaced_served = b'"model": ' + served
        self._spaced_client = b'"model": ' + client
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
        return lines.replace(self._compact_served, self._compact_client).replace(
            self._spaced_served, self._spaced_client
        )
