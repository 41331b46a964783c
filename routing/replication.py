"""Lets several routers act as one, by telling each other their events. Who carries the batches is not our concern.

Another replica's request is booked here too, so it counts in load, the prefix index and quotas through the
same code as our own. Nothing waits for a peer: a lost batch or a silent replica only means a staler view.
"""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from msgspec import Struct

from routing.model.bounded_dict import BoundedDict
from routing.model.endpoint import Endpoint
from routing.model.prompt import Prompt
from routing.model.request import Outcome, Request
from routing.model.reservation import Choice, Observer, Reservation, Ticket
from routing.router import Router
from routing.scheduling.pool import Pool

HEARTBEAT_S = 1.0
LAPSE_AFTER_S = 5.0
REMEMBERED_UNLISTED = 16  # Endpoints that a peer booked before we knew them. Once one is listed, we ask again.


class _Event(Struct, array_like=True, tag=True, gc=False):
    """Fields may only be added, at the end and with a default: replicas of two releases meet in a rolling update."""


class Booked(_Event):
    reservation: int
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


class Moved(_Event):
    reservation: int
    endpoint: str


class FirstToken(_Event):
    reservation: int


class Issued(_Event):
    pool: str
    endpoint: str
    model: str
    response_id: str


class Released(_Event):
    reservation: int
    outcome: Outcome


class Hello(_Event):
    """The sender is new, or has missed something: everyone tells their open reservations again."""


class Balances(_Event):
    tokens: dict[str, float]


Event = Booked | Moved | FirstToken | Issued | Released | Hello | Balances


class Batch(Struct, array_like=True):
    replica: str
    sequence: int
    events: list[Event]


@dataclass(slots=True)
class _Peer:
    sequence: int = 0
    heard_at_s: float = 0.0
    reservations: dict[int, Reservation] = field(default_factory=dict)


class Replication(Observer):
    """Add it to the router's observers. Call `take_batch` soon after `on_pending`, and at least every HEARTBEAT_S."""

    def __init__(self, router: Router, name: str, on_pending: Callable[[], None]) -> None:
        self._router = router
        self.name = name
        self._on_pending = on_pending
        self._pending: list[Event] = []
        self._sequence = count()
        self._reservation_ids = count()
        self._own: dict[Reservation, int] = {}
        self._unlisted: BoundedDict[tuple[str, str], None] = BoundedDict(REMEMBERED_UNLISTED)  # Pools and addresses.
        self._receiving = False
        self.peers: dict[str, _Peer] = {}

    def take_batch(self) -> Batch:
        for name, peer in list(self.peers.items()):
            if self._router.clock() - peer.heard_at_s > LAPSE_AFTER_S:
                self._drop(name)
        if any(self._find(*where) for where in self._unlisted):
            self._unlisted.clear()
            self._tell(Hello())
        events, self._pending = self._pending, []
        return Batch(self.name, next(self._sequence), events)

    def receive(self, batch: Batch) -> None:
        if batch.replica == self.name:
            return
        peer = self.peers.get(batch.replica)
        if peer is None or batch.sequence != peer.sequence + 1:
            self._drop(batch.replica)
            peer = self.peers[batch.replica] = _Peer()
            if batch.sequence:
                self._tell(Hello())
        peer.sequence, peer.heard_at_s = batch.sequence, self._router.clock()
        self._receiving = True
        try:
            for event in batch.events:
                self._apply(peer, event)
        finally:
            self._receiving = False

    def remember(self, batch: Batch) -> None:
        """Takes from an old batch what outlasts a reservation: where prefixes, conversations and responses are."""
        for event in batch.events:
            if isinstance(event, Issued):
                self._remember_response(event)
            elif isinstance(event, Booked) and (found := self._ticket(event)):
                pool, endpoint, ticket = found
                pool.remember_draws(ticket)
                pool.index.touch(endpoint, ticket.blocks, self._router.clock())

    def booked(self, reservation: Reservation) -> None:
        # A bodyless request takes no GPU, and a peer would learn false speeds from it.
        if not self._receiving and not reservation.ticket.request.bodyless:
            self._own[reservation] = next(self._reservation_ids)
            self._announce(reservation)

    def moved(self, reservation: Reservation, chosen: Endpoint) -> None:
        if reservation in self._own:
            self._tell(Moved(self._own[reservation], reservation.endpoint.address))

    def first_token(self, reservation: Reservation) -> None:
        if reservation in self._own:
            self._tell(FirstToken(self._own[reservation]))

    def issued(self, reservation: Reservation) -> None:
        self._tell(
            Issued(
                reservation.pool.name,
                reservation.endpoint.address,
                reservation.ticket.model,
                reservation.response_id or "",
            )
        )

    def released(self, reservation: Reservation, outcome: Outcome) -> None:
        if reservation in self._own:
            self._tell(Released(self._own.pop(reservation), outcome))

    def _tell(self, event: Event) -> None:
        self._pending.append(event)
        if len(self._pending) == 1:
            self._on_pending()

    def _announce(self, reservation: Reservation) -> None:
        ticket, request, prompt = reservation.ticket, reservation.ticket.request, reservation.ticket.request.prompt
        self._tell(
            Booked(
                self._own[reservation],
                reservation.pool.name,
                reservation.endpoint.address,
                ticket.model,
                request.tenant,
                request.streamed,
                array("Q", ticket.blocks).tobytes(),
                prompt.size_bytes,
                prompt.turn_key,
                prompt.previous_turn_key,
                ticket.side,
                ticket.rewrite_name,
                ticket.caller_key is not None,
                reservation.is_prefill,
                request.other_text_bytes,
            )
        )

    def _apply(self, peer: _Peer, event: Event) -> None:
        match event:
            case Booked() if event.reservation not in peer.reservations and (found := self._ticket(event)):
                pool, endpoint, ticket = found
                choice = Choice([endpoint], "another replica")
                peer.reservations[event.reservation] = pool.book(
                    ticket, choice, shadow=True, is_prefill=event.is_prefill
                )
            case FirstToken() if reservation := peer.reservations.get(event.reservation):
                reservation.first_token()
            case Moved() if reservation := peer.reservations.get(event.reservation):
                reservation.served_by(event.endpoint)
            case Released() if reservation := peer.reservations.pop(event.reservation, None):
                reservation.release(event.outcome)
            case Issued():
                self._remember_response(event)
            case Balances():
                self._router.quotas.lower_to(event.tokens)
            case Hello():
                for reservation in self._own:
                    self._announce(reservation)
                    if reservation.first_token_at_s is not None:
                        self.first_token(reservation)
                self._tell(Balances(self._router.quotas.balances()))

    def _remember_response(self, event: Issued) -> None:
        if pool := self._router.pools.get(event.pool):
            pool.responses.remember(event.response_id, (event.endpoint, event.model))

    def _ticket(self, event: Booked) -> tuple[Pool, Endpoint, Ticket] | None:
        if not (pool := self._find(event.pool, event.endpoint)):
            self._unlisted.remember((event.pool, event.endpoint), None)
            return None
        blocks = array("Q", event.blocks).tolist()
        prompt = Prompt(blocks, event.prompt_bytes, event.turn_key, event.previous_turn_key)
        request = Request(model=event.model, prompt=prompt, streamed=event.streamed, tenant=event.tenant)
        request.other_text_bytes = event.other_text_bytes
        ticket = Ticket(request, self._router.clock(), None, pool, event.model, event.rewrite_name, blocks)
        ticket.side, ticket.caller_key = event.side, "" if event.has_caller_key else None
        return pool, pool.endpoints[event.endpoint], ticket

    def _find(self, name: str, address: str) -> Pool | None:
        pool = self._router.pools.get(name)
        return pool if pool and address in pool.endpoints else None

    def _drop(self, name: str) -> None:
        if peer := self.peers.pop(name, None):
            for reservation in peer.reservations.values():
                # Refunded, since a peer that is still there will tell of it again, and of its balances.
                self._router.quotas.cancelled(reservation.ticket)
                reservation.release(Outcome())
