"""Finds the blocks that an engine stored for a request.

vLLM copies a request's session id onto its events, so a request with none of its own is given a stamp. Any other is
found by when it ran and by how much it stored.
"""

from collections import deque
from dataclasses import dataclass
from hashlib import blake2b
from itertools import takewhile

from routing.bounded_dict import BoundedDict
from routing.kv_cache.anchors import BlockHash
from routing.kv_cache.events.changes import Stored
from routing.model.request import Ticket

STAMP_PREFIX = "epp-"
MAX_TRAILS = 2048  # Of each kind. Far more than an engine runs at once.
MAX_SESSION_CHARACTERS = 256


def stamp_of(ticket: Ticket) -> str:
    """Every replica gives a request the same one. It tells nothing of the prompt, and no two tenants share one."""
    request = ticket.request
    facts = repr((request.prompt.turn_key, ticket.model, request.tenant))
    return STAMP_PREFIX + blake2b(facts.encode(), digest_size=8).hexdigest()


@dataclass(slots=True, eq=False)
class Trail:
    """The blocks that one request stored."""

    session: str | None
    began_at_s: float
    last_hit: BlockHash | None  # The block before its first.
    leaf: BlockHash
    tokens: int = 0
    is_claimed: bool = False


class Trails:
    def __init__(self) -> None:
        self.stamped: BoundedDict[str, Trail] = BoundedDict(MAX_TRAILS)
        self._unstamped: deque[Trail] = deque()  # The newest first.
        self._by_leaf: dict[BlockHash | None, Trail] = {}  # Of those, the ones that may still grow.

    def extend(self, stored: Stored, now_s: float) -> None:
        session = stored.session and stored.session[:MAX_SESSION_CHARACTERS]
        leaf = stored.hashes[-1]
        if session and session.startswith(STAMP_PREFIX):
            if not (trail := self.stamped.get(session)):
                trail = Trail(session, now_s, stored.parent, leaf)
                self.stamped.remember(session, trail)
        else:
            trail = self._by_leaf.pop(stored.parent, None)
            if not trail or trail.session != session:
                trail = Trail(session, now_s, stored.parent, leaf)
                self._unstamped.appendleft(trail)
                if len(self._unstamped) > MAX_TRAILS:
                    self._forget_oldest()
            self._by_leaf[leaf] = trail
        trail.leaf = leaf
        trail.tokens += len(stored.hashes) * stored.block_tokens

    def claim(self, session: str | None, since_s: float, tokens: float, tolerance_tokens: float) -> Trail | None:
        """The one unstamped trail that fits. With two, neither is taken: a wrong tie is worse than the estimate."""
        recent = [t for t in takewhile(lambda t: t.began_at_s >= since_s, self._unstamped) if not t.is_claimed]
        own = [trail for trail in recent if trail.session == session[:MAX_SESSION_CHARACTERS]] if session else []
        fitting = own if len(own) == 1 else [t for t in own or recent if abs(t.tokens - tokens) <= tolerance_tokens]
        if len(fitting) != 1:
            return None
        trail = fitting[0]
        trail.is_claimed = True
        self._by_leaf.pop(trail.leaf, None)
        return trail

    def forget_before(self, time_s: float) -> None:
        """No request that is still to end began before then."""
        while self._unstamped and self._unstamped[-1].began_at_s < time_s:
            self._forget_oldest()

    def _forget_oldest(self) -> None:
        self._by_leaf.pop(self._unstamped.pop().leaf, None)
