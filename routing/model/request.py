"""What routing knows of a request, and of how it went."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

from routing.model.prompt import Prompt

DEFAULT_TENANT = "default-flow"  # The Go EPP's name for it.
MAX_GUESSED_TOKENS = 16_384  # A whole reply that is larger is mostly not text: log probabilities, say.


@dataclass(slots=True)
class Request:
    id: str = ""
    path: str = ""
    model: str = ""
    prompt: Prompt = field(default_factory=lambda: Prompt([], 0))
    body_bytes: int = 0
    other_text_bytes: int = 0  # Not one prompt, but documents to rank, say. Only quotas count them.
    bodyless: bool = False  # It lists, fetches or cancels. That takes no GPU, so no limit or quota keeps it out.
    streamed: bool = False
    max_output_tokens: int | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    body_fields: Mapping[str, str] = field(default_factory=dict)  # Those named in `Router.body_fields`.
    source_address: str | None = None
    session: str | None = None
    previous_response_id: str | None = None
    subset: frozenset[str] | None = None  # `host:port`, or a bare host for all its ports.
    model_override: str | None = None
    tenant: str = DEFAULT_TENANT
    objective: str | None = None
    priority: int | None = None  # Wins over the objective's.
    may_be_held: bool = True  # By the policy's choice.
    proxy_waits: bool = True  # False where the proxy's message timeout would fail a held request.


@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts as the model server reported them. None is unknown, not zero."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None


@dataclass(slots=True)
class Outcome:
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
        return self.succeeded and not self.turned_down

    @property
    def output_tokens(self) -> int:
        """Reported, or else estimated: a token for each streamed event, or for every four bytes of a whole reply."""
        if self.usage.output_tokens is not None:
            return self.usage.output_tokens
        return self.streamed_events or min(self.response_bytes // 4 if self.generated_text else 0, MAX_GUESSED_TOKENS)


class Reason(Enum):
    """Why a request was refused. The values are the `code` of the error body."""

    UNKNOWN_MODEL = "model_not_found"
    NO_MODEL = "invalid_request_body"
    NO_ENDPOINTS = "no_endpoints"
    SATURATED = "saturated"
    QUEUE_TIMEOUT = "queue_timeout"
    QUOTA_EXCEEDED = "quota_exceeded"
    SHUTTING_DOWN = "shutting_down"


@dataclass(frozen=True, slots=True)
class Refusal:
    reason: Reason
    message: str
    retry_after_s: float | None = 1
    status: int | None = None  # Only where the operator chose one.
