"""The lines of a capture: an access record, and SageMaker's record of an input and an output around one."""

import base64
from datetime import datetime
from typing import Literal

import msgspec

FORMAT_VERSION = 1


class _Record(msgspec.Struct, rename="camel", omit_defaults=True, gc=False):
    pass


class Access(_Record):
    """What became of one request, with none of its content."""

    version: int
    time: datetime  # When it arrived.
    request_id: str
    method: str
    path: str
    model: str
    tenant: str
    request_bytes: int
    client_address: str | None = None
    session: str | None = None  # A hash of the caller's key.
    priority: int = 0
    streamed: bool = False
    status: int | None = None  # None: the client left before any answer.
    complete: bool = False
    refusal: str | None = None  # The error's code, where the picker itself answered.
    pool: str | None = None
    endpoint: str | None = None
    side: str | None = None
    wait_seconds: float | None = None
    first_token_seconds: float | None = None
    total_seconds: float | None = None
    response_bytes: int | None = None
    input_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None  # Estimated where the server reported none.


class Payload(_Record):
    observed_content_type: str
    mode: Literal["INPUT", "OUTPUT"]
    data: str
    encoding: Literal["JSON", "CSV", "BASE64"]
    truncated: bool = False

    @property
    def content(self) -> bytes:
        return base64.b64decode(self.data) if self.encoding == "BASE64" else self.data.encode()


class CaptureData(_Record):
    endpoint_input: Payload | None = None
    endpoint_output: Payload | None = None


class EventMetadata(_Record):
    event_id: str
    inference_time: datetime
    inference_id: str | None = None


class Event(_Record):
    capture_data: CaptureData
    event_metadata: EventMetadata
    event_version: Literal["0"]
    access: Access | None = None  # Our addition; SageMaker's own files have none.
