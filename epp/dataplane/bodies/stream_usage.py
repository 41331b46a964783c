"""A chat or completions stream reports its usage only if asked. We ask for the client, and take the answer out again.

A token costs one search and a look at its last byte.
"""

import re

import msgspec

from epp.dataplane.bodies.edits import Edit
from epp.dataplane.bodies.model_name import STRING, Member
from epp.dataplane.bodies.request_reader import UNREADABLE, Reading, small_value

MAX_USAGE_LINE_BYTES = 16 * 2**10  # With a chunk of the fast path, what is held still fits one reply to the proxy.
_REPORT_IF_ASKED = ("/completions", "/inference/v1/generate")  # How their paths end.
_FLAT_OBJECT = rb'null|\{(?:[^{}"]++|%b)*+\}' % STRING
_is_flat_object = re.compile(_FLAT_OBJECT).fullmatch
_OPTIONS = Member("stream_options", _FLAT_OBJECT)
_ADD_OPTIONS = Edit(_OPTIONS, b'{"include_usage":true}', replaces=False)
_TRUE_WORDS = ("1", "1.0", "on", "t", "true", "y", "yes")  # What pydantic takes for true, and so vLLM and SGLang do.
_FALSE = msgspec.Raw(b"false")
_MARK = b'"prompt_tokens"'  # Not `"usage"`, which some servers put in every event, as null.
_LINE_FEED = ord("\n")


class _Event(msgspec.Struct, gc=False):
    choices: list[msgspec.Raw] | None = None
    usage: dict[str, msgspec.Raw] | None = None
    error: object = None


_decode_event = msgspec.json.Decoder(_Event).decode


def ask_for_usage(reading: Reading) -> Edit | None:
    """None if the reply will report its usage anyway, or if the client's `stream_options` cannot be read."""
    fields = reading.fields
    if (
        not fields
        or not fields.stream
        or fields.stream == _FALSE
        or not reading.request.path.endswith(_REPORT_IF_ASKED)
    ):
        return None
    try:
        if not reading.request.streamed and not _is_true(small_value(fields.stream)):
            return None
        if not (written := fields.stream_options):
            return _ADD_OPTIONS
        options = {} if bytes(written) == b"null" else small_value(written)
    except UNREADABLE:
        return None
    if not isinstance(options, dict) or _is_true(options.get("include_usage")):
        return None
    value = msgspec.json.encode(options | {"include_usage": True})
    return Edit(_OPTIONS, value, replaces=bool(_is_flat_object(written)))


class UsageRemover:
    """Drops the event that has usage and no choices from a stream that arrives in pieces."""

    __slots__ = ("_after_usage", "_held")

    def __init__(self) -> None:
        self._held = bytearray()
        self._after_usage = False  # The line ends that close the dropped event may be yet to come.

    def feed(self, chunk: bytes, last: bool = False) -> bytes:
        """Holds back only an unfinished line, which a client could not use yet."""
        # `rfind` takes half the time of `in` or `find`.
        if chunk and chunk[-1] == _LINE_FEED and chunk.rfind(_MARK) < 0 and not (self._held or self._after_usage):
            return chunk
        held = self._held
        if not (chunk or held):
            return chunk
        unfinished_at = max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
        unfinished_bytes = len(chunk) - unfinished_at + (0 if unfinished_at else len(held))
        if last or unfinished_bytes > MAX_USAGE_LINE_BYTES:
            unfinished_at = len(chunk)
        elif not unfinished_at:
            held += chunk
            return b""
        ready = b"".join((held, chunk[:unfinished_at]))
        held[:] = chunk[unfinished_at:]
        return self._without_usage(ready) if self._after_usage or ready.rfind(_MARK) >= 0 else ready

    def _without_usage(self, text: bytes) -> bytes:
        kept = []
        for line in text.splitlines(keepends=True):
            content = line.rstrip(b"\r\n")
            if content:
                self._after_usage = _is_usage_alone(content)
            if not self._after_usage:
                kept.append(line)
        return b"".join(kept)


def _is_usage_alone(line: bytes) -> bool:
    if len(line) > MAX_USAGE_LINE_BYTES or not line.startswith(b"data:") or _MARK not in line:
        return False
    try:
        event = _decode_event(line.removeprefix(b"data:"))
    except UNREADABLE:
        return False
    return bool(event.usage) and not event.choices and not event.error


def _is_true(value: object) -> bool:
    return str(value).lower() in _TRUE_WORDS
