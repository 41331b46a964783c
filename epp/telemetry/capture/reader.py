"""Reads captured requests back, for replay."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from epp.common.errors import ConfigError
from epp.common.files import TEXT_ENCODING
from epp.telemetry.capture.records import FORMAT_VERSION, Access, Event

_decode = msgspec.json.Decoder(Event).decode


@dataclass(frozen=True, slots=True)
class Captured:
    arrived_at_s: float  # Unix time.
    body: bytes
    access: Access | None  # The path, session, tenant and token counts. None in a file that SageMaker wrote.


def read_capture(path: Path) -> list[Captured]:
    """The requests whose whole input was captured, in order of arrival. `path` is a capture's folder or one file."""
    folder = path / "pod" if (path / "pod").is_dir() else path
    files = sorted(folder.rglob("*.jsonl")) if folder.is_dir() else [path]
    requests = [request for file in files for request in _read_file(file)]
    if not requests:
        raise ConfigError(f"{path}: no whole request is captured here. Turn on `dataCapture.modelPod`, with its Input.")
    return sorted(requests, key=lambda request: request.arrived_at_s)


def _read_file(file: Path) -> Iterator[Captured]:
    try:
        with file.open(encoding=TEXT_ENCODING, errors="surrogateescape") as lines:
            for number, line in enumerate(lines, 1):
                try:
                    if line.strip() and (request := _request_in(_decode(line))):
                        yield request
                except ValueError as cause:
                    # A last line with no newline is skipped: it was truncated by a kill, or is still being written.
                    if line.endswith("\n"):
                        raise ConfigError(f"{file}:{number}: not a record of captured payloads: {cause}.") from None
    except OSError as cause:
        raise ConfigError(f"{file}: {cause.strerror}.") from None


def _request_in(event: Event) -> Captured | None:
    access = event.access
    sent = event.capture_data.endpoint_input
    if access and access.version > FORMAT_VERSION:
        raise ValueError(f"its format, {access.version}, needs a newer release")
    if not sent or not sent.data or sent.truncated:
        return None
    return Captured(event.event_metadata.inference_time.timestamp(), sent.content, access)
