"""How a request ended: with a model server's response, or with the picker's refusal."""

from enum import Enum

from msgspec import Struct

MAX_GUESSED_TOKENS = 16_384  # A whole reply that is larger is mostly not text: log probabilities, say.


class Usage(Struct, frozen=True, gc=False):
    """Token counts as the model server reported them. None is unknown, not zero."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None


class Cost(Struct, frozen=True, gc=False):
    """The tokens that a request is billed for. A count that the model server did not report is estimated, apart."""

    input_tokens: int = 0
    cached_tokens: int = 0  # Of the input.
    output_tokens: int = 0
    estimated_input_tokens: int = 0
    estimated_output_tokens: int = 0

    @property
    def estimated_tokens(self) -> int:
        return self.estimated_input_tokens + self.estimated_output_tokens

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens + self.estimated_input_tokens + self.estimated_output_tokens


class Allowance(Struct, frozen=True, gc=False):
    """What a tenant has left of a quota or a budget."""

    limit_tokens: int
    remaining_tokens: int
    reset_s: float  # Until all of it is back.


class Outcome(Struct, frozen=True, gc=False):
    status: int | None = None  # That of the error event, if a stream had one. None: it ended before any answer.
    complete: bool = False
    usage: Usage = Usage()
    streamed_events: int = 0
    response_bytes: int = 0
    generated_text: bool = True  # Not vectors, sound or pictures, whose size says nothing of tokens.

    @property
    def succeeded(self) -> bool:
        return self.complete and self.status is not None and self.status < 400

    @property
    def turned_down(self) -> bool:
        """With an error or a redirect."""
        return self.status is not None and self.status >= 300

    @property
    def fulfilled(self) -> bool:
        """The engine did all of the work. A redirect succeeds without that."""
        return self.complete and self.status is not None and self.status < 300

    @property
    def output_tokens(self) -> int:
        """Reported, or else estimated: a token for each streamed event, or for every four bytes of a whole reply."""
        if self.usage.output_tokens is not None:
            return self.usage.output_tokens
        return self.streamed_events or min(self.response_bytes // 4 if self.generated_text else 0, MAX_GUESSED_TOKENS)


class Reason(Enum):
    """Why the picker refused a request: the `code` of the error body, and the HTTP status.

    The endpoint picker protocol asks for 503 when there is no endpoint, and for 429 when shedding.
    """

    INVALID_BODY = "invalid_request_body", 400
    INVALID_KEY = "invalid_api_key", 401
    MODEL_NOT_ALLOWED = "model_not_allowed", 403
    FIELD_NOT_ALLOWED = "field_not_allowed", 403
    ORIGIN_NOT_ALLOWED = "origin_not_allowed", 403
    UNKNOWN_MODEL = "model_not_found", 404
    UNKNOWN_RESPONSE = "response_not_found", 404
    TOO_LARGE = "request_too_large", 413
    UNSUPPORTED_ENCODING = "unsupported_content_encoding", 415
    UNSUPPORTED_UPGRADE = "unsupported_upgrade", 426
    SATURATED = "saturated", 429
    QUEUE_TIMEOUT = "queue_timeout", 429
    QUOTA_EXCEEDED = "quota_exceeded", 429
    BUDGET_EXCEEDED = "budget_exceeded", 429
    PICKER_FAULT = "picker_fault", 500
    UNSUPPORTED_BODY_MODE = "unsupported_body_mode", 500
    UPSTREAM_KEY_REFUSED = "upstream_key_refused", 502
    NO_ENDPOINTS = "no_endpoints", 503
    QUARANTINED = "request_quarantined", 503
    SHUTTING_DOWN = "shutting_down", 503
    BUFFER_FULL = "buffer_full", 503
    STORE_UNAVAILABLE = "store_unavailable", 503

    def __init__(self, code: str, status: int) -> None:
        self.code = code
        self.status = status


class Refusal(Struct, frozen=True, gc=False):
    reason: Reason
    message: str
    retry_after_s: float | None = None
    configured_status: int | None = None
    is_lasting: bool = False  # So long that an SDK should not retry by itself.
    allowance: Allowance | None = None

    @property
    def status(self) -> int:
        return self.configured_status or self.reason.status
