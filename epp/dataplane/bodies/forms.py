"""The model that a multipart upload names, as for audio transcription or image edits."""

from collections.abc import Mapping
from dataclasses import dataclass

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

MAX_PARTS = 200
_MAX_VALUE_BYTES = 1000


@dataclass(slots=True)
class _Part:
    headers: bytes = b""
    value: bytes = b""
    value_at: int = 0

    @property
    def names(self) -> set[bytes]:
        return {parse_options_header(line)[1].get(b"name", b"") for line in self.headers.lower().splitlines()} - {b""}


def is_form(headers: Mapping[str, str]) -> bool:
    return headers.get("content-type", "").startswith("multipart/")


def form_model(content_type: str, body: bytes) -> str:
    part = _model_part(content_type, body)
    return part.value.decode(errors="replace") if part else ""


def form_with_model(content_type: str, body: bytes, model: str) -> bytes:
    if not (part := _model_part(content_type, body)):
        return body
    view = memoryview(body)
    return b"".join([view[: part.value_at], model.encode(), view[part.value_at + len(part.value) :]])


def form_names(content_type: str, body: bytes) -> set[bytes] | None:
    parts = _parts(content_type, body)
    return None if parts is None else {name for part in parts for name in part.names}


def _model_part(content_type: str, body: bytes) -> _Part | None:
    """None unless the form has exactly one `model`."""
    models = [part for part in _parts(content_type, body) or () if b"model" in part.names]
    if len(models) != 1:
        return None
    [part] = models
    return part if len(part.value) <= _MAX_VALUE_BYTES and body.startswith(part.value, part.value_at) else None


def _parts(content_type: str, body: bytes) -> list[_Part] | None:
    """None unless the body is one whole form from its first byte. Files are never copied."""
    parts: list[_Part] = []
    whole = False

    def begin_part() -> None:
        if len(parts) == MAX_PARTS:
            raise FormParserError("too many parts")
        parts.append(_Part())

    def add_header(data: bytes, start: int, end: int) -> None:
        parts[-1].headers += data[start:end] + b"\n"

    def add_value(data: bytes, start: int, end: int) -> None:
        part = parts[-1]
        part.value_at = part.value_at or start
        part.value += data[start : min(end, start + _MAX_VALUE_BYTES + 1 - len(part.value))]

    def end_form() -> None:
        nonlocal whole
        whole = True

    if not body.startswith(b"--"):
        return None
    try:
        MultipartParser(
            parse_options_header(content_type)[1].get(b"boundary", b""),
            {"on_part_begin": begin_part, "on_header_value": add_header, "on_part_data": add_value, "on_end": end_form},
        ).write(body)
    except ValueError:
        return None
    # Another parser might read a name in a part where we cannot.
    return parts if whole and all(part.names for part in parts) else None
