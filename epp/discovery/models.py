"""One list of models for all pools, and the LoRA adapters that each pool's servers have loaded."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain
from urllib.parse import unquote

import msgspec

from epp.common.problems import ProblemLatch
from epp.dataplane.auth.keys import ApiKey
from epp.dataplane.local_replies import LocalReply
from epp.discovery.fleet import Fleet, ListedPool
from epp.discovery.model_lists import ModelLists
from epp.upstream.access import AccessProblems
from routing.model.endpoint import Endpoint
from routing.model.outcome import Reason, Refusal
from routing.router import Router
from routing.scheduling.pool import Pool

POLL_S = 5.0
ASKED_PER_POLL = 8  # In each pool, in turn. A large pool's servers are much alike.

log = logging.getLogger(__name__)


class Card(msgspec.Struct, frozen=True):
    id: str
    created: int | None = None
    owned_by: str | None = None
    root: str | None = None
    parent: str | None = None  # An adapter's base model.
    max_model_len: int | None = None

    def shown(self) -> dict[str, object]:
        """Without `root`, which is often a path on the server."""
        card = {"id": self.id, "object": "model", "created": self.created or 0, "owned_by": self.owned_by or "epp"}
        return card | {"parent": self.parent, "max_model_len": self.max_model_len}


class _Cards(msgspec.Struct):
    data: list[Card]


class Models:
    def __init__(
        self, router: Router, asks_every_pool: bool, access: AccessProblems | None = None, poll_s: float = POLL_S
    ) -> None:
        """Without `asks_every_pool`, servers that are not scraped are not asked either: we may have no way to them."""
        self._asks_every_pool = asks_every_pool
        self._router = router
        self._poll_s = poll_s
        self._lists = ModelLists(access or AccessProblems(), router.clock)
        self._pools: Mapping[str, ListedPool] = {}
        self._listed: dict[Endpoint, list[Card]] = {}  # The one asked longest ago comes first.
        self._offered: dict[str, Card] = {}
        self._mixed_pools = ProblemLatch()
        self._changed = asyncio.Event()
        self.polled = asyncio.Event()

    def commit(self, fleet: Fleet) -> None:
        self._pools = fleet.pools
        self._merge()
        self._changed.set()

    async def run(self) -> None:
        await self._changed.wait()
        while True:
            self._changed.clear()
            pools = self._router.pools.values()
            await asyncio.gather(*(self._poll(pool, self._pools[pool.name]) for pool in pools))
            self._merge()
            self.polled.set()
            with suppress(TimeoutError):
                # Not `wait_for`, which on Python 3.11 loses a cancellation that comes together with a change.
                async with asyncio.timeout(self._poll_s):
                    await self._changed.wait()

    def answer(self, path: str, key: ApiKey | None) -> LocalReply | Refusal | None:
        """To `/v1/models` or `/v1/models/NAME`. A model that the key may not use looks like one that does not exist."""
        if not self._offered and len(self._router.pools) == 1 and key is None:
            return None  # Servers that want a key of their own list nothing to us, but will to a client that brings it.
        cards = {name: card.shown() for name, card in self._offered.items() if key is None or key.allows(name)}
        if not (name := unquote(path.removeprefix("/v1/models").removeprefix("/"))):
            return LocalReply(200, "model_list", msgspec.json.encode({"object": "list", "data": [*cards.values()]}))
        if name not in cards:
            return Refusal(Reason.UNKNOWN_MODEL, f"The model {name[:200]!r} does not exist. See /v1/models.")
        return LocalReply(200, "model", msgspec.json.encode(cards[name]))

    async def _poll(self, pool: Pool, listed: ListedPool) -> None:
        if not (listed.config.metrics.enabled or self._asks_every_pool):
            for endpoint in pool.endpoints.values():
                self._listed.pop(endpoint, None)
            return
        turns = {endpoint: turn for turn, endpoint in enumerate(self._listed)}
        due = sorted(pool.endpoints.values(), key=lambda endpoint: turns.get(endpoint, -1))[:ASKED_PER_POLL]
        answers = await asyncio.gather(*(self._lists.fetch(endpoint, listed.server(endpoint.spec)) for endpoint in due))
        for endpoint, cards in zip(due, map(_cards_in, answers), strict=True):
            earlier = self._listed.pop(endpoint, [])
            self._listed[endpoint] = earlier if cards is None else cards

    def _merge(self) -> None:
        pools = list(self._router.pools.values())
        members = {endpoint for pool in pools for endpoint in pool.endpoints.values()}
        self._listed = {e: cards for e, cards in self._listed.items() if e in members}
        self._offered = {}
        mixed = []
        for pool in pools:
            lists = [self._listed[e] for e in pool.endpoints.values() if self._listed.get(e)]
            offered = _offered_by(pool, {card.id: card for card in chain(*lists)})
            known = {
                e.address: {card.id for card in self._listed[e]} for e in pool.endpoints.values() if self._listed.get(e)
            }
            pool.list_models(known, frozenset(card.id for card in offered if card.parent))
            self._offered |= {card.id: card for card in offered}
            if not pool.settings.models and _have_none_in_common(lists):
                mixed.append(pool.name)
        for name in self._mixed_pools.update(*mixed):
            log.warning("Pool %s's servers have no model in common. Give each model a pool with `models`", name)


def _have_none_in_common(lists: list[list[Card]]) -> bool:
    return bool(lists) and not set.intersection(*({card.id for card in cards} for cards in lists))


def _offered_by(pool: Pool, listed: dict[str, Card]) -> list[Card]:
    """A pool that names its models offers those and their adapters, whatever else its servers have."""
    models = pool.settings.models
    rules = pool.rewrites.rules
    named = [listed.get(name) or Card(name) for name in (*models, *filter(None, rules))]
    if not models:
        return [*listed.values(), *named]

    def weights_of(name: str) -> str:
        return (listed[name].root if name in listed else None) or name  # One model may go by several names.

    served = {weights_of(name) for name in chain(models, *(rule.weights for rule in rules.values()))}
    return named + [card for card in listed.values() if card.parent and weights_of(card.parent) in served]


def _cards_in(page: bytes) -> list[Card] | None:
    with suppress(ValueError, RecursionError, msgspec.DecodeError):
        return msgspec.json.decode(page, type=_Cards).data
    return None
