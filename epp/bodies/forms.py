"""The model that a multipart upload names, as for audio transcription or image edits."""

from dataclasses import dataclass

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

MAX_PARTS = 200
_MAX_VALUE_BYTES = 1000


@dataclass(slots=True)
class _Part:
    headers: bytes = b""
    value: bytes = b""

    @property
    def names(self) -> set[bytes]:
        return {parse_options_header(line)[1].get(b"name", b"") for line in self.headers.lower().splitlines()} - {b""}


def form_model(content_type: str, body: bytes) -> str:
    """Empty unless the body is a form from its first byte, with exactly one `model`. Files are never copied."""
    parts: list[_Part] = []

    def begin_part() -> None:
        if len(parts) == MAX_PARTS:
            raise FormParserError("too many parts")
        parts.append(_Part())

    def add_header(data: bytes, start: int, end: int) -> None:
        parts[-1].headers += data[start:end] + b"\n"

    def add_value(data: bytes, start: int, end: int) -> None:
        parts[-1].value += data[start : min(end, start + _MAX_VALUE_BYTES - len(parts[-1].value))]

    if not body.startswith(b"--"):
        return ""
    try:
        MultipartParser(
            parse_options_header(content_type)[1].get(b"boundary", b""),
            {"on_part_begin": begin_part, "on_header_value": add_header, "on_part_data": add_value},
        ).write(body)
    except ValueError:
        return ""
    # Another parser might read `model` in a part whose name we cannot.
    models = [part for part in parts if b"model" in part.names or not part.names]
    return models[0].value.decode(errors="replace") if len(models) == 1 and models[0].names else ""
