"""One list of models for all pools, and the LoRA adapters that each pool's servers have loaded."""

import asyncio
import logging
from contextlib import suppress
from itertools import chain
from typing import TYPE_CHECKING
from urllib.parse import unquote

import msgspec

from epp.config.model import PoolConfig
from epp.dataplane.auth.keys import ApiKey
from epp.dataplane.local_replies import LocalReply
from epp.discovery.fleet import Fleet
from routing.model.endpoint import Endpoint
from routing.model.outcome import Reason, Refusal
from routing.router import Router
from routing.scheduling.pool import Pool

if TYPE_CHECKING:  # Only a gateway polls. `epp serve` would pay for httpx in start-up time and memory.
    import httpx

POLL_S = 5.0
ASKED_PER_POLL = 8  # In each pool, in turn. A large pool's servers are much alike.
TIMEOUT_S = 2.0
MAX_LIST_BYTES = 4 * 2**20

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
    def __init__(self, router: Router, poll_s: float = POLL_S) -> None:
        self._router = router
        self._poll_s = poll_s
        self._configs: dict[str, PoolConfig] = {}
        self._listed: dict[Endpoint, list[Card]] = {}  # The one asked longest ago comes first.
        self._offered: dict[str, Card] = {}
        self._mixed_pools: set[str] = set()
        self._changed = asyncio.Event()
        self.polled = asyncio.Event()

    def commit(self, fleet: Fleet) -> None:
        self._configs = {name: pool.config for name, pool in fleet.pools.items()}
        self._merge()
        self._changed.set()

    async def run(self) -> None:
        await self._changed.wait()
        while True:
            self._changed.clear()
            pools = self._router.pools.values()
            await asyncio.gather(*(self._poll(pool, self._configs[pool.name]) for pool in pools))
            self._merge()
            self.polled.set()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), self._poll_s)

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

    async def _poll(self, pool: Pool, config: PoolConfig) -> None:
        import httpx

        turns = {endpoint: turn for turn, endpoint in enumerate(self._listed)}
        due = sorted(pool.endpoints.values(), key=lambda endpoint: turns.get(endpoint, -1))[:ASKED_PER_POLL]
        h2c = config.app_protocol != "http"
        async with httpx.AsyncClient(http1=not h2c, http2=h2c, verify=False, trust_env=False) as client:
            answers = await asyncio.gather(*(_ask(client, endpoint) for endpoint in due))
        for endpoint, cards in zip(due, answers, strict=True):
            earlier = self._listed.pop(endpoint, [])
            self._listed[endpoint] = earlier if cards is None else cards

    def _merge(self) -> None:
        pools = list(self._router.pools.values())
        members = {endpoint for pool in pools for endpoint in pool.endpoints.values()}
        self._listed = {e: cards for e, cards in self._listed.items() if e in members}
        self._offered = {}
        for pool in pools:
            lists = [self._listed[e] for e in pool.endpoints.values() if self._listed.get(e)]
            offered = _offered_by(pool, {card.id: card for card in chain(*lists)})
            pool.adapters = frozenset(card.id for card in offered if card.parent)
            self._offered |= {card.id: card for card in offered}
            self._warn_if_mixed(pool, lists)

    def _warn_if_mixed(self, pool: Pool, lists: list[list[Card]]) -> None:
        names = [{card.id for card in cards} for cards in lists]
        if pool.settings.models or not names or set.intersection(*names):
            self._mixed_pools.discard(pool.name)
        elif pool.name not in self._mixed_pools:
            self._mixed_pools.add(pool.name)
            log.warning("Pool %s's servers have no model in common. Give each model a pool with `models`", pool.name)


def _offered_by(pool: Pool, listed: dict[str, Card]) -> list[Card]:
    """A pool that names its models offers those and their adapters, whatever else its servers have."""
    models, rules = pool.settings.models, pool.rewrites.rules
    named = [listed.get(name) or Card(name) for name in (*models, *filter(None, rules))]
    if not models:
        return [*listed.values(), *named]

    def weights_of(name: str) -> str:
        return (listed[name].root if name in listed else None) or name  # One model may go by several names.

    served = {weights_of(name) for name in chain(models, *(rule.weights for rule in rules.values()))}
    return named + [card for card in listed.values() if card.parent and weights_of(card.parent) in served]


async def _ask(client: "httpx.AsyncClient", endpoint: Endpoint) -> list[Card] | None:
    import httpx

    url, page = f"http://{endpoint.address}/v1/models", bytearray()
    with suppress(httpx.HTTPError, OSError, ValueError, RecursionError, msgspec.DecodeError):
        async with (
            asyncio.timeout(TIMEOUT_S),
            client.stream("GET", url, headers={"accept-encoding": "identity"}) as answer,
        ):
            async for piece in answer.aiter_raw():
                page += piece
                if len(page) > MAX_LIST_BYTES:
                    return None
        return msgspec.json.decode(page, type=_Cards).data
    return None
