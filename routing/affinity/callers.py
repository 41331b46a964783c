"""Who is calling, and which weighted choice (side of a split, rewrite target) stays theirs."""

from collections.abc import Mapping
from random import Random

from routing.affinity.hashing import hash_key, weighted_choice
from routing.bounded_dict import BoundedDict
from routing.config.pool import Cookie, KeySource
from routing.model.prompt import Prompt
from routing.model.request import Request

REMEMBERED_TURNS = 200_000


class KeyReader:
    """Reads one request's keys. Hashing and a split may share a cookie, which is then issued once."""

    def __init__(self, request: Request, rng: Random) -> None:
        self.new_cookies: dict[str, str] = {}  # By name, the value for `set-cookie`.
        self._request = request
        self._rng = rng

    def read(self, source: KeySource | None) -> str | None:
        request = self._request
        if not source:
            return None
        if source.cookie:
            return self._cookie(source.cookie)
        if source.body_field:
            return request.body_fields.get(source.body_field) or None
        if source.headers:
            values = [request.headers.get(header.name.lower(), "") for header in source.headers]
            return "\n".join(values) if any(values) else None
        return request.source_address

    def _cookie(self, cookie: Cookie) -> str | None:
        for pair in self._request.headers.get("cookie", "").split(";"):
            name, _, value = pair.strip().partition("=")
            if name == cookie.name and (value := value.strip('"')):
                return value
        if not cookie.ttl_seconds and cookie.name not in self.new_cookies:
            return None
        fresh = f"{cookie.name}={self._rng.getrandbits(128):032x}; Max-Age={cookie.ttl_seconds}; Path=/; HttpOnly"
        issued = self.new_cookies.setdefault(cookie.name, fresh)
        return issued.partition(";")[0].partition("=")[2]


class StickyDraw:
    """A caller's key fixes its draw. With no key the draw is random, and a conversation's later turns inherit it."""

    def __init__(self, purpose: str, rng: Random) -> None:
        self._purpose = purpose  # So that a caller's side and its rewrite target are independent.
        self._rng = rng
        self._by_turn: BoundedDict[int, str] = BoundedDict(REMEMBERED_TURNS)

    def choose(self, caller_key: str | None, prompt: Prompt, weights: Mapping[str, float]) -> str | None:
        if caller_key is not None:
            return weighted_choice(weights, hash_key(self._purpose + caller_key))
        earlier = None if prompt.previous_turn_key is None else self._by_turn.get(prompt.previous_turn_key)
        if earlier is not None and weights.get(earlier):
            return earlier
        return weighted_choice(weights, self._rng.getrandbits(64))

    def remember(self, caller_key: str | None, prompt: Prompt, chosen: str) -> None:
        if caller_key is None and prompt.blocks:
            self._by_turn.remember(prompt.turn_key, chosen)
