"""A request's or a response's bytes as SageMaker records them, with credentials taken out."""

import base64
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Literal

from epp.config.capture import Payloads
from epp.telemetry.capture.records import Payload

_REDACTED = b"[redacted]"
_CREDENTIAL_HEADER = re.compile(r"authorization|api[-_]?key|token|secret")
# Bodies carry credentials too, such as those for an MCP server. The value may have been cut by the size limit.
# The first letter stands apart, which makes the search more than twice as quick: most quotes fail on it.
_CREDENTIAL_NAME = re.compile(
    rb'"[AaCcXx](?i:(?<=a)(?:pi[-_]?key|uthorization(?:_token)?|ccess_token)|(?<=c)lient_secret|(?<=x)-api[-_]?key)"'
)
_VALUE = re.compile(rb'\s*:\s*"((?:[^"\\]++|\\.)*+)')
# Searched at a time. A regex search holds the GIL, and so blocks the event loop, until it returns.
_SEARCHED_BYTES = 2**16
_OVERLAP_BYTES = 32  # Longer than any credential's name, so that one across two searches is found.
# Shorter keys are not redacted: they are placeholders such as EMPTY, which may also be a word in a prompt.
_SHORTEST_SECRET = 8


def secrets_in(headers: Mapping[str, str]) -> list[bytes]:
    """The caller's credentials, to redact from payloads: a server may quote them in an error."""
    values = (value.rpartition(" ")[2] for name, value in headers.items() if _CREDENTIAL_HEADER.search(name))
    return [value.encode() for value in values if len(value) >= _SHORTEST_SECRET]


def payload(
    mode: Literal["INPUT", "OUTPUT"], content: bytes, content_type: str, secrets: Sequence[bytes], settings: Payloads
) -> Payload:
    """`content` that is longer than the size limit is truncated, and marked so."""
    limit = settings.payload_config.max_bytes
    types = settings.capture_content_type_header
    truncated = len(content) > limit
    for secret in secrets:
        content = content.replace(secret, _REDACTED)
    content = _without_credential_fields(content)
    if truncated:
        # The content may end in the first part of a secret, which redaction cannot match. Redaction may also have
        # shortened it to within the limit, so a secret's length is always dropped.
        whole_bytes = max(0, len(content) - max(map(len, secrets), default=0))
        content = content[: min(limit, whole_bytes)]
    media_type = content_type.partition(";")[0].strip().lower()
    with suppress(UnicodeDecodeError):
        if media_type in map(str.lower, types.json_content_types):
            return Payload(content_type, mode, content.decode(), "JSON", truncated)
        if media_type in map(str.lower, types.csv_content_types):
            return Payload(content_type, mode, content.decode(), "CSV", truncated)
    return Payload(content_type, mode, base64.b64encode(content).decode(), "BASE64", truncated)


def _without_credential_fields(content: bytes) -> bytes:
    pieces: list[bytes] = []
    kept_to = 0
    for start in range(0, len(content), _SEARCHED_BYTES):
        for name in _CREDENTIAL_NAME.finditer(content, start, start + _SEARCHED_BYTES + _OVERLAP_BYTES):
            if name.start() >= kept_to and (value := _VALUE.match(content, name.end())):
                pieces += content[kept_to : value.start(1)], _REDACTED
                kept_to = value.end()
    return b"".join([*pieces, content[kept_to:]])
