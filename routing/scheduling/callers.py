"""Who is calling, and which weighted choice (side of a split, rewrite target) stays theirs."""

from collections.abc import Mapping
from random import Random

from routing.config.pool import Cookie, KeySource
from routing.model.bounded_dict import BoundedDict
from routing.model.reservation import Ticket
from routing.scheduling.hashing import hash_key, weighted_choice

REMEMBERED_TURNS = 200_000


def read_key(source: KeySource, ticket: Ticket, rng: Random) -> str | None:
    request = ticket.request
    if source.cookie:
        return _read_cookie(source.cookie, ticket, rng)
    if source.body_field:
        return request.body_fields.get(source.body_field) or None
    if source.headers:
        values = [request.headers.get(header.name.lower(), "") for header in source.headers]
        return "\n".join(values) if any(values) else None
    return request.source_address


def _read_cookie(cookie: Cookie, ticket: Ticket, rng: Random) -> str | None:
    for pair in ticket.request.headers.get("cookie", "").split(";"):
        name, _, value = pair.strip().partition("=")
        if name == cookie.name and (value := value.strip('"')):
            return value
    if not cookie.ttl_seconds and cookie.name not in ticket.new_cookies:
        return None
    fresh = f"{cookie.name}={rng.getrandbits(128):032x}; Max-Age={cookie.ttl_seconds}; Path=/; HttpOnly"
    issued = ticket.new_cookies.setdefault(cookie.name, fresh)  # Hashing and the split may share one.
    return issued.partition(";")[0].partition("=")[2]


class StickyDraw:
    """A caller's key fixes its draw. With no key the draw is random, and a conversation's later turns inherit it."""

    def __init__(self, purpose: str, rng: Random) -> None:
        self._purpose = purpose  # So that a caller's side and its rewrite target are independent.
        self._rng = rng
        self.turns: BoundedDict[int, str] = BoundedDict(REMEMBERED_TURNS)

    def choose(self, ticket: Ticket, weights: Mapping[str, float]) -> str | None:
        if ticket.caller_key is not None:
            return weighted_choice(weights, hash_key(self._purpose + ticket.caller_key))
        previous_turn = ticket.request.prompt.previous_turn_key
        earlier = None if previous_turn is None else self.turns.get(previous_turn)
        if earlier is not None and weights.get(earlier):
            return earlier
        return weighted_choice(weights, self._rng.getrandbits(64))

    def remember(self, ticket: Ticket, chosen: str) -> None:
        if ticket.caller_key is None and ticket.request.prompt.blocks:
            self.turns.remember(ticket.request.prompt.turn_key, chosen)
