"""What routing is told of a request."""

from collections.abc import Mapping

from msgspec import Struct

from routing.model.prompt import NO_PROMPT, Prompt

DEFAULT_TENANT = "default-flow"  # The Go EPP's name for it.
SAMPLED = 0x01  # Of W3C's trace flags.


class Trace(Struct, frozen=True, gc=False):
    """A request's place in a distributed trace."""

    trace_id: int
    span_id: int  # Of the picker's span, which is the parent of the engine's.
    flags: int
    parent_id: int | None  # None: the trace begins here.
    began_at_s: float  # When the request's headers came.

    @property
    def id(self) -> str:
        return f"{self.trace_id:032x}"

    @property
    def sampled(self) -> bool:
        return bool(self.flags & SAMPLED)

    @property
    def traceparent(self) -> str:
        return f"00-{self.id}-{self.span_id:016x}-{self.flags:02x}"


class Request(Struct, frozen=True, gc=False):
    id: str = ""
    path: str = ""
    model: str = ""
    prompt: Prompt = NO_PROMPT
    body_bytes: int = 0
    other_text_bytes: int = 0  # Text that is not one prompt, such as documents to rank. Only quotas count it.
    bodyless: bool = False  # It lists, fetches or cancels. That takes no GPU, so no limit or quota keeps it out.
    may_store: bool = False  # Serving it may leave something on the server, so it must not be served twice.
    streamed: bool = False
    writes_text: bool = True  # Not vectors, scores or sound, which have no output tokens.
    background: bool = False  # The server answers at once, and goes on generating.
    max_output_tokens: int | None = None
    headers: Mapping[str, str] = {}
    body_fields: Mapping[str, str] = {}  # Those named in `Router.body_fields`.
    source_address: str | None = None
    session: str | None = None
    engine_session: str | None = None  # The client's own session id, as the engine will read it.
    previous_response_id: str | None = None
    subset: frozenset[str] | None = None  # `host:port`, or a bare host for all its ports.
    rank_index: int | None = None  # The data-parallel rank that the client chose, if it may.
    model_override: str | None = None
    tenant: str = DEFAULT_TENANT
    authenticated: bool = False  # The tenant is an API key's, not the client's own word.
    key_name: str = ""  # Of that API key.
    allowed_models: tuple[str, ...] | None = None  # By its API key. None: all.
    objective: str | None = None
    priority: int | None = None  # Wins over the objective's.
    ttft_objective_s: float | None = None  # These two win over the objective's too.
    tpot_objective_s: float | None = None
    timeout_s: float | None = None  # The client gives up after this long a silence.
    may_be_held: bool = True  # By the policy's choice.
    proxy_waits: bool = True  # False where the proxy's message timeout would fail a held request.
    own_envoy: bool = False  # The proxy has our configuration, so it can resend a request and start it again.
    trace: Trace | None = None  # Only while tracing is on.


class FailedAttempt(Struct, frozen=True, gc=False):
    endpoint: str  # Its name.
    side: str | None
    status: int | None  # None: it gave no answer.


class Passed(Struct, frozen=True, gc=False):
    """A pool that a request has left for another."""

    pool: str
    model: str
    target_model: str
    reason: str  # The code of the pool's refusal, `servers_failed` or `previous_response_id`.
    failures: tuple[FailedAttempt, ...] = ()
    crashed: tuple[str, ...] = ()  # The addresses that went down, one after another, as they got its prompt.

    @classmethod
    def by(cls, ticket: "Ticket", reason: str, failures: tuple[FailedAttempt, ...] = ()) -> "Passed":
        return cls(str(ticket.pool), ticket.request.model, ticket.model, reason, failures)


class Ticket(Struct, frozen=True, eq=False, gc=False):
    """A request as its pool's settings read it."""

    request: Request
    arrived_at_s: float
    pool: str | None
    model: str  # After any rewrite.
    priority: int
    blocks: list[int] = []  # The prompt's chain under `model`.
    ttft_objective_s: float | None = None
    tpot_objective_s: float | None = None
    rewrite_name: str | None = None
    hash_key: str | None = None
    caller_key: str | None = None
    new_cookies: tuple[str, ...] = ()  # Values for `set-cookie`.
    passed: tuple[Passed, ...] = ()  # If it fell back. `request` then names the model as this pool knows it.
    taken_from: str | None = None  # The address of a server of this pool that had it, and hung or reset.

    @classmethod
    def unread(cls, request: Request, now_s: float, pool: str | None = None) -> "Ticket":
        """For a request that is refused before a pool has read it."""
        return cls(request, now_s, pool, request.model, request.priority or 0)
