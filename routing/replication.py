"""Lets several routers act as one, by telling each other their events. Who carries the batches is not our concern.

Another replica's attempt is booked here too, so it counts in load, the prefix index and quotas through the same code as
our own. Nothing waits for a peer: a lost batch or a silent replica only means a staler view.
"""

from array import array
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from msgspec import Struct

from routing.admission.quotas import Charge
from routing.affinity.stored_responses import REMEMBERED_RESPONSES, StoredResponse
from routing.bounded_dict import BoundedDict
from routing.model.endpoint import Attempt, with_rank
from routing.model.observers import AttemptObserver
from routing.model.outcome import Outcome
from routing.model.prompt import Prompt
from routing.model.request import Request, Ticket
from routing.model.views import AttemptView
from routing.router import Router
from routing.scheduling.pool import Pool

HEARTBEAT_S = 1.0
LAPSE_AFTER_S = 5.0
RANKS_FOUND_WITHIN_S = 60.0
# These bound how long a peer takes to apply one.
RETOLD_IDS_A_BATCH = 250
RETOLD_ATTEMPTS_A_BATCH = 50
REMEMBERED_UNLISTED = 16  # Endpoints that a peer booked before we knew them. Once one is listed, we ask again.


class _Event(Struct, array_like=True, tag=True, gc=False):
    """Fields may only be added, at the end and with a default: replicas of two releases meet in a rolling update."""


class Booked(_Event):
    attempt: int
    pool: str
    endpoint: str
    model: str
    tenant: str
    streamed: bool
    blocks: bytes
    prompt_bytes: int
    turn_key: int
    previous_turn_key: int | None
    side: str | None
    rewrite_name: str | None
    has_caller_key: bool
    is_prefill: bool
    other_text_bytes: int
    max_output_tokens: int | None = None
    writes_text: bool = True
    background: bool = False
    previous_response_id: str | None = None
    rank: int | None = None


class Moved(_Event):
    attempt: int
    endpoint: str
    rank: int | None = None


class FirstToken(_Event):
    attempt: int


class Issued(_Event):
    pool: str
    endpoint: str
    model: str
    response_id: str
    owner: str | None = None
    rank: int | None = None
    fell_back_from: str | None = None

    @classmethod
    def of(cls, response_id: str, stored: StoredResponse) -> "Issued":
        pool = stored.pool
        return cls(pool, stored.address, stored.model, response_id, stored.owner, stored.rank, stored.fell_back_from)


class Released(_Event):
    attempt: int
    outcome: Outcome


class Hello(_Event):
    """The sender is new, or has missed something: everyone tells their open attempts again."""

    asks_for_ids: str | None = None  # The replica that should also tell every response id that it knows.


class Balances(_Event):
    tokens: dict[str, float]


Event = Booked | Moved | FirstToken | Issued | Released | Hello | Balances


class Batch(Struct, array_like=True):
    replica: str
    sequence: int
    events: list[Event]


@dataclass(slots=True)
class _Remote:
    """A peer's attempt, as it is booked here."""

    pool: Pool
    attempt: Attempt
    charge: Charge | None


@dataclass(slots=True)
class _Peer:
    sequence: int = 0
    heard_at_s: float = 0.0
    attempts: dict[int, _Remote] = field(default_factory=dict)


class Replication(AttemptObserver):
    """Call `take_batch` soon after `on_pending`, and at least every HEARTBEAT_S."""

    def __init__(self, router: Router, name: str, on_pending: Callable[[], None]) -> None:
        self.name = name
        self.peers: dict[str, _Peer] = {}
        self._router = router
        self._on_pending = on_pending
        self._pending: list[Event] = []
        self._sequence = count()
        self._attempt_ids = count()
        self._own: dict[AttemptView, int] = {}
        self._unlisted: BoundedDict[tuple[str, str], None] = BoundedDict(REMEMBERED_UNLISTED)  # Pools and addresses.
        self._ids_to_retell: deque[str] = deque(maxlen=REMEMBERED_RESPONSES)
        self._attempts_to_retell: OrderedDict[AttemptView, None] = OrderedDict()
        self._owes_balances = False
        self._dropped: deque[_Remote] = deque()  # Of peers that lapsed or were not heard in full. Still booked.
        self._has_asked_for_ids = False
        # A new replica reads old batches before its first scrapes have shown it the servers' ranks.
        self._on_unknown_ranks: dict[tuple[str, str], list[Booked]] = {}  # By pool and endpoint id.
        self._ranks_due_s = router.clock() + RANKS_FOUND_WITHIN_S
        router.observe_attempts(self)

    def take_batch(self) -> Batch:
        for name, peer in list(self.peers.items()):
            if self._router.clock() - peer.heard_at_s > LAPSE_AFTER_S:
                self._drop(name)
        if any(self._pool_with(*where) for where in self._unlisted):
            self._unlisted.clear()
            self._tell(Hello())
        self._touch_found_ranks()
        self._release_dropped()
        self._retell_attempts()
        events = self._pending
        self._pending = []
        if self._attempts_to_retell or self._dropped:
            self._on_pending()
        return Batch(self.name, next(self._sequence), events + self._retold())

    def not_sent(self, batch: Batch) -> None:
        """Peers see the gap, and ask for what is still open. They cannot ask for ids that they never heard of."""
        self._ids_to_retell.extend(event.response_id for event in batch.events if isinstance(event, Issued))

    def cut_off(self) -> None:
        """Batches do not get through. That lasts until one of our own comes back."""
        self._router.quotas.is_cut_off = True
        self._router.responses.is_complete = False

    def receive(self, batch: Batch) -> None:
        if batch.replica == self.name:
            self._router.quotas.other_replicas = len(self.peers)
            self._router.quotas.is_cut_off = False
            self._router.responses.is_complete = True
            return
        peer = self.peers.get(batch.replica)
        if peer is None or batch.sequence != peer.sequence + 1:
            self._drop(batch.replica)
            peer = self.peers[batch.replica] = _Peer()
            if batch.sequence:
                self._tell(Hello(None if self._has_asked_for_ids else batch.replica))
                self._has_asked_for_ids = True
        peer.sequence = batch.sequence
        peer.heard_at_s = self._router.clock()
        self._release_dropped()
        for event in batch.events:
            self._apply(peer, event)

    def remember(self, batch: Batch) -> None:
        """Takes from an old batch what outlasts an attempt: where prefixes, conversations and responses are."""
        for event in batch.events:
            if isinstance(event, Issued):
                self._remember_response(event)
            elif isinstance(event, Booked) and (pool := self._pool_of(event)):
                ticket = self._ticket(event)
                pool.affinities.remember_draws(ticket, event.side)
                if not self._touch(event):
                    where = event.pool, with_rank(event.endpoint, event.rank)
                    self._on_unknown_ranks.setdefault(where, []).append(event)

    def booked(self, attempt: AttemptView) -> None:
        # A bodyless request takes no GPU, and a peer would learn false speeds from it.
        if not attempt.from_replica and not attempt.ticket.request.bodyless:
            self._own[attempt] = next(self._attempt_ids)
            self._announce(attempt)

    def moved(self, earlier: AttemptView, attempt: AttemptView) -> None:
        if earlier in self._own:
            self._own[attempt] = self._own.pop(earlier)
            if earlier in self._attempts_to_retell:
                self._attempts_to_retell[attempt] = None
            self._tell(Moved(self._own[attempt], attempt.endpoint.address, attempt.endpoint.rank))

    def first_token(self, attempt: AttemptView) -> None:
        if attempt in self._own:
            self._tell(FirstToken(self._own[attempt]))

    def issued(self, attempt: AttemptView, response_id: str) -> None:
        self._tell(Issued.of(response_id, StoredResponse.issued_by(attempt)))

    def released(self, attempt: AttemptView, outcome: Outcome) -> None:
        if attempt in self._own:
            self._tell(Released(self._own.pop(attempt), outcome))

    def _tell(self, event: Event) -> None:
        self._pending.append(event)
        if len(self._pending) == 1:
            self._on_pending()

    def _touch(self, event: Booked) -> bool:
        """Says whether the event's own endpoint is known, and so has been credited with its prompt."""
        pool = self._router.pools.get(event.pool)
        if pool and (endpoint := pool.endpoints.get(with_rank(event.endpoint, event.rank))):
            pool.cache.touch(endpoint, array("Q", event.blocks).tolist(), self._router.clock())
            return True
        return False

    def _touch_found_ranks(self) -> None:
        for where, events in list(self._on_unknown_ranks.items()):
            if self._touch(events[0]) or self._router.clock() > self._ranks_due_s:
                for event in self._on_unknown_ranks.pop(where)[1:]:
                    self._touch(event)

    def _retell_attempts(self) -> None:
        """The balances come last, since they include what these attempts were charged."""
        waiting = self._attempts_to_retell
        for _ in range(min(RETOLD_ATTEMPTS_A_BATCH, len(waiting))):
            attempt, _ = waiting.popitem(last=False)
            if attempt in self._own:
                self._announce(attempt)
                if attempt.first_token_at_s is not None:
                    self.first_token(attempt)
        if self._owes_balances and not waiting:
            self._owes_balances = False
            self._tell(Balances(self._router.quotas.balances()))

    def _retold(self) -> list[Issued]:
        waiting = self._ids_to_retell
        ids = [waiting.popleft() for _ in range(min(RETOLD_IDS_A_BATCH, len(waiting)))]
        if waiting:
            self._on_pending()
        return [Issued.of(name, stored) for name in ids if (stored := self._router.responses.find(name))]

    def _announce(self, attempt: AttemptView) -> None:
        ticket = attempt.ticket
        request = ticket.request
        self._tell(
            Booked(
                attempt=self._own[attempt],
                pool=str(ticket.pool),
                endpoint=attempt.endpoint.address,
                model=ticket.model,
                tenant=request.tenant,
                streamed=request.streamed,
                blocks=array("Q", ticket.blocks).tobytes(),
                prompt_bytes=request.prompt.size_bytes,
                turn_key=request.prompt.turn_key,
                previous_turn_key=request.prompt.previous_turn_key,
                side=attempt.side,
                rewrite_name=ticket.rewrite_name,
                has_caller_key=ticket.caller_key is not None,
                is_prefill=attempt.is_prefill,
                other_text_bytes=request.other_text_bytes,
                max_output_tokens=request.max_output_tokens,
                writes_text=request.writes_text,
                background=request.background,
                previous_response_id=request.previous_response_id,
                rank=attempt.endpoint.rank,
            )
        )

    def _apply(self, peer: _Peer, event: Event) -> None:
        match event:
            case Booked() if event.attempt not in peer.attempts and (pool := self._pool_of(event)):
                peer.attempts[event.attempt] = self._book(pool, event)
            case FirstToken() if (remote := peer.attempts.get(event.attempt)) and not _has_begun(remote):
                remote.pool.bookings.first_token(remote.attempt)
            case Moved() if (remote := peer.attempts.get(event.attempt)) and not _has_begun(remote):
                pool = remote.pool
                if served := pool.members.nearest(event.endpoint, event.rank):
                    remote.attempt = pool.bookings.move(remote.attempt, served, pool.members.side_of(served))
            case Released() if remote := peer.attempts.pop(event.attempt, None):
                remote.pool.bookings.release(remote.attempt, event.outcome)
                if remote.charge:
                    remote.charge.settle(event.outcome, _has_begun(remote))
            case Issued():
                self._remember_response(event)
            case Balances():
                self._release_dropped(len(self._dropped))  # A refund after this would be a gift.
                self._router.quotas.lower_to(event.tokens)
            case Hello():
                if event.asks_for_ids == self.name:
                    self._ids_to_retell.extend(self._router.responses.ids())
                self._attempts_to_retell.update(dict.fromkeys(self._own))
                self._owes_balances = True
                self._on_pending()

    def _book(self, pool: Pool, event: Booked) -> _Remote:
        ticket = self._ticket(event)
        endpoint = pool.members.nearest(event.endpoint, event.rank)
        assert endpoint
        attempt = Attempt(ticket, endpoint, event.side, ticket.arrived_at_s, event.is_prefill, from_replica=True)
        pool.bookings.book(attempt)
        charge = None if event.is_prefill else self._router.quotas.charge(ticket.request)
        return _Remote(pool, attempt, charge)

    def _remember_response(self, event: Issued) -> None:
        stored = StoredResponse(event.pool, event.endpoint, event.model, event.owner, event.fell_back_from, event.rank)
        if stored != self._router.responses.find(event.response_id):
            self._router.responses.remember(event.response_id, stored)

    def _ticket(self, event: Booked) -> Ticket:
        blocks = array("Q", event.blocks).tolist()
        request = Request(
            model=event.model,
            prompt=Prompt(blocks, event.prompt_bytes, event.turn_key, event.previous_turn_key),
            other_text_bytes=event.other_text_bytes,
            streamed=event.streamed,
            writes_text=event.writes_text,
            background=event.background,
            max_output_tokens=event.max_output_tokens,
            previous_response_id=event.previous_response_id,
            tenant=event.tenant,
        )
        return Ticket(
            request=request,
            arrived_at_s=self._router.clock(),
            pool=event.pool,
            model=event.model,
            priority=0,
            blocks=blocks,
            rewrite_name=event.rewrite_name,
            caller_key="" if event.has_caller_key else None,  # Only whether it has one matters here.
        )

    def _pool_of(self, event: Booked) -> Pool | None:
        if not (pool := self._pool_with(event.pool, event.endpoint)):
            self._unlisted.remember((event.pool, event.endpoint), None)
        return pool

    def _pool_with(self, name: str, address: str) -> Pool | None:
        pool = self._router.pools.get(name)
        return pool if pool and pool.members.at(address) else None

    def _drop(self, name: str) -> None:
        if peer := self.peers.pop(name, None):
            self._dropped += peer.attempts.values()

    def _release_dropped(self, most: int = RETOLD_ATTEMPTS_A_BATCH) -> None:
        for _ in range(min(most, len(self._dropped))):
            remote = self._dropped.popleft()
            remote.pool.bookings.release(remote.attempt, Outcome())
            if remote.charge:  # A peer that is still there will tell of it again, and of its balances.
                remote.charge.refund()


def _has_begun(remote: _Remote) -> bool:
    return remote.attempt.first_token_at_s is not None
