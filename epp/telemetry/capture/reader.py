"""Reads captured requests back, for replay."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from epp.common.errors import ConfigError
from epp.common.files import TEXT_ENCODING
from epp.telemetry.capture.records import ACCESS_LOG, FORMAT_VERSION, PAYLOADS, Access, Event


class _Kind(msgspec.Struct, rename="camel"):
    request_id: msgspec.Raw = msgspec.Raw()  # Only a line of the access log has it at its top.


_decode_kind = msgspec.json.Decoder(_Kind).decode
_decode_event = msgspec.json.Decoder(Event).decode
_decode_access = msgspec.json.Decoder(Access).decode


@dataclass(frozen=True, slots=True)
class Captured:
    arrived_at_s: float  # Unix time.
    body: bytes | None  # None: it is from the access log, and `access.prompt` stands for it.
    access: Access | None  # The path, session, tenant and token counts. None in a file that SageMaker wrote.


def read_capture(path: Path) -> list[Captured]:
    """The requests whose prompt is known, whole or as hashes, in order of arrival. `path` is a folder or one file."""
    tiers = [path / tier for tier in (ACCESS_LOG, PAYLOADS) if (path / tier).is_dir()] or [path]
    files = sorted(file for tier in tiers for file in tier.rglob("*.jsonl")) if path.is_dir() else [path]
    requests = [request for file in files for request in _read_file(file)]
    # Payloads may be a sample, and their hashes would not match the log's, so a request in both is taken from the log.
    logged = {_identity(request) for request in requests if request.body is None}
    requests = [request for request in requests if request.body is None or _identity(request) not in logged]
    if not requests:
        raise ConfigError(
            f"{path}: no whole request is captured here. In `dataCapture`, turn on `loadBalancer.promptHashes`, "
            "or `modelPod` with its Input."
        )
    return sorted(requests, key=lambda request: request.arrived_at_s)


def _identity(request: Captured) -> tuple[str, float | None] | None:
    """Clients choose ids, so an id alone may repeat."""
    return (request.access.request_id, request.access.total_seconds) if request.access else None


def _read_file(file: Path) -> Iterator[Captured]:
    try:
        with file.open(encoding=TEXT_ENCODING, errors="surrogateescape") as lines:
            for number, line in enumerate(lines, 1):
                try:
                    if line.strip() and (request := _request_in(line)):
                        yield request
                except ValueError as cause:
                    # A last line with no newline is skipped: it was truncated by a kill, or is still being written.
                    if line.endswith("\n"):
                        raise ConfigError(f"{file}:{number}: not a record of a capture: {cause}.") from None
    except OSError as cause:
        raise ConfigError(f"{file}: {cause.strerror}.") from None


def _request_in(line: str) -> Captured | None:
    if _decode_kind(line).request_id:
        logged = _decode_access(line)
        _check_version(logged)
        return Captured(logged.time.timestamp(), None, logged) if logged.prompt else None
    event = _decode_event(line)
    sent = event.capture_data.endpoint_input
    _check_version(event.access)
    if not sent or not sent.data or sent.truncated:
        return None
    return Captured(event.event_metadata.inference_time.timestamp(), sent.content, event.access)


def _check_version(access: Access | None) -> None:
    if access and access.version > FORMAT_VERSION:
        raise ValueError(f"its format, {access.version}, needs a newer release")
