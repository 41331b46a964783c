"""The one record of a request, which metrics, explanations, capture, tracing and rollouts all read.

It holds no header, key or text of a prompt, so keeping it keeps no credential alive.
"""

import hashlib
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from routing.model.hit import NO_HIT, Hit
from routing.model.outcome import Cost, Outcome, Refusal
from routing.model.placement import Choice, Narrowing, Placement, Standing
from routing.model.prompt import Prompt
from routing.model.request import Passed, Ticket, Trace
from routing.model.views import EndpointView

MAX_TEXT = 256  # Characters of anything that a client wrote.
_MAX_HASHED_TEXT = 4096


class RequestRecord(Struct, eq=False, gc=False):
    """Made when the request is decided. Only its reservation fills in the rest."""

    id: str
    method: str
    path: str
    source_address: str | None
    session_hash: str | None  # Of the caller's key.
    model: str
    target_model: str
    rewrite_name: str | None
    tenant: str
    key_name: str
    priority: int
    streamed: bool
    bodyless: bool
    body_bytes: int
    prompt: Prompt  # Emptied once observers have heard of the request's end, since records are kept and it is large.
    prompt_bytes: int
    has_prefix: bool
    has_hash_key: bool
    pool: str | None
    side: str | None
    side_was_empty: bool
    narrowed: Sequence[Narrowing]
    arrived_at_s: float
    waited_for: str | None
    decided_at_s: float
    trace: Trace | None = None
    passed: Sequence[Passed] = ()  # The pools that it fell back from, the client's own first.
    was_taken_back: bool = False  # From a server of this pool, which is then the first of `failed_on`.
    was_reset: bool = False  # That server reset, and did not merely hang.
    standing: Standing | None = None  # Only in the record that explains a request while it waits.
    refusal: Refusal | None = None
    choice: Choice | None = None
    endpoint: EndpointView | None = None  # The one that serves, which the proxy may have taken in place of the choice.
    offered: Sequence[EndpointView] = ()  # What the proxy may try, in order.
    failed_on: Sequence[EndpointView] = ()  # Those that the proxy tried before it.
    failed_with: Sequence[int | None] = ()  # The status that each gave. None: no answer.
    left_the_offer: bool = False  # The proxy used an endpoint that it was not offered.
    prefill_on: EndpointView | None = None
    encode_on: Sequence[EndpointView] = ()
    hit: Hit = NO_HIT
    pull_from: EndpointView | None = None
    first_token_at_s: float | None = None
    ended_at_s: float | None = None
    outcome: Outcome | None = None  # None while it waits or runs.
    cost: Cost | None = None  # None unless it has ended, and took an engine's work.

    @classmethod
    def of(cls, ticket: Ticket, placement: Placement, waited_for: str | None, now_s: float) -> "RequestRecord":
        request = ticket.request
        session = request.session or ticket.caller_key
        return cls(
            id=request.id[:MAX_TEXT],
            method=request.headers.get(":method", "")[:MAX_TEXT],
            path=request.headers.get(":path", "").partition("?")[0][:MAX_TEXT],  # A query may hold a credential.
            source_address=request.source_address and request.source_address[:MAX_TEXT],
            session_hash=_short_hash(session) if session else None,
            model=request.model[:MAX_TEXT],
            target_model=ticket.model[:MAX_TEXT],
            rewrite_name=ticket.rewrite_name,
            tenant=request.tenant[:MAX_TEXT],
            key_name=request.key_name,
            priority=ticket.priority,
            streamed=request.streamed,
            bodyless=request.bodyless,
            body_bytes=request.body_bytes,
            prompt=request.prompt,
            prompt_bytes=request.prompt.size_bytes,
            has_prefix=bool(request.prompt.blocks),
            has_hash_key=ticket.hash_key is not None,
            pool=ticket.pool,
            side=placement.side,
            side_was_empty=placement.side_was_empty,
            narrowed=placement.narrowed or (),  # Each list that is kept is more work for the garbage collector.
            arrived_at_s=ticket.arrived_at_s,
            waited_for=waited_for,
            decided_at_s=now_s,
            trace=request.trace,
            passed=ticket.passed and [_shortened(passed) for passed in ticket.passed],
        )

    def end_unserved(self, refusal: Refusal | None) -> "RequestRecord":
        """With no refusal, the client left while the request waited."""
        self.refusal = refusal
        self.outcome = Outcome(refusal.status if refusal else None)
        self.ended_at_s = self.decided_at_s
        return self

    @property
    def started_before(self) -> bool:
        """Observers have been told that it started on servers that then failed it."""
        return self.was_taken_back or self.may_have_crashed_one

    @property
    def may_have_crashed_one(self) -> bool:
        """Of the servers that it had before its second pass."""
        return self.was_reset or (bool(self.passed) and any(passed.failures for passed in self.passed))

    @property
    def cached_bytes(self) -> int:
        """Expected, in any tier, as engines count it in a response's usage."""
        return self.hit.size_bytes

    @property
    def waited_s(self) -> float:
        return self.decided_at_s - self.arrived_at_s

    @property
    def ttft_s(self) -> float | None:
        """As the client saw it, with any wait."""
        return None if self.first_token_at_s is None else self.first_token_at_s - self.arrived_at_s

    @property
    def duration_s(self) -> float | None:
        return None if self.ended_at_s is None else self.ended_at_s - self.arrived_at_s


def _shortened(passed: Passed) -> Passed:
    return replace(passed, model=passed.model[:MAX_TEXT], target_model=passed.target_model[:MAX_TEXT])


def _short_hash(text: str) -> str:
    return hashlib.sha256(text[:_MAX_HASHED_TEXT].encode(errors="replace")).hexdigest()[:16]
