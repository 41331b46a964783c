"""The lines of a capture: an access record, and SageMaker's record of an input and an output around one."""

import base64
from datetime import datetime
from typing import Literal

import msgspec

from routing.model.prompt import blocks_in

FORMAT_VERSION = 1
HASH_BYTES = 8
ACCESS_LOG, PAYLOADS = "alb", "pod"  # HyperPod's folders.


class _Record(msgspec.Struct, rename="camel", omit_defaults=True, gc=False):
    pass


class PromptHashes(_Record):
    """Which prompts begin alike, and which follow one another."""

    key_id: str  # Hashes made with different keys cannot be compared.
    size_bytes: int
    blocks: bytes  # A hash of the prompt up to the end of each block.
    turn: bytes  # Of the whole prompt.
    previous_turn: bytes | None = None  # Of the prompt that drew its last assistant message.

    def __post_init__(self) -> None:
        if len(self.blocks) % HASH_BYTES or len(self.blocks) // HASH_BYTES > max(1, blocks_in(self.size_bytes)):
            raise ValueError("`blocks` does not match `sizeBytes`")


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
    trace_id: str | None = None
    client_address: str | None = None
    session: str | None = None  # A hash of the caller's key.
    priority: int = 0
    streamed: bool = False
    status: int | None = None  # None: the client left before any answer.
    complete: bool = False
    refusal: str | None = None  # The error's code, where the picker itself answered.
    pool: str | None = None
    endpoint: str | None = None
    rank: int | None = None
    side: str | None = None
    wait_seconds: float | None = None
    first_token_seconds: float | None = None
    total_seconds: float | None = None
    response_bytes: int | None = None
    input_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None  # Estimated where the server reported none, as the fields below then say.
    estimated_input_tokens: int = 0
    estimated_output_tokens: int = 0
    key_name: str = ""
    prompt: PromptHashes | None = None
    fell_back_from: str | None = None  # The pool that the client's own model chose.
    requested_model: str | None = None  # That model, if it fell back.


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
