"""One list of models for all pools, and the LoRA adapters that each pool's servers have loaded."""

import asyncio
import logging
import math
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import NamedTuple
from urllib.parse import unquote

import msgspec
from msgspec.structs import replace

from epp.common.problems import ProblemLatch
from epp.common.turns import steps_in_turns
from epp.dataplane.auth.keys import ApiKey
from epp.dataplane.local_replies import LocalReply, is_anthropic
from epp.discovery.fleet import Fleet, ListedPool
from epp.discovery.model_cards import Card, anthropic_page, cards_in
from epp.discovery.model_lists import ModelLists
from epp.upstream.access import AccessProblems
from routing.config.pool import PoolSettings
from routing.model.endpoint import Endpoint
from routing.model.outcome import Reason, Refusal
from routing.model.request import Request
from routing.router import Router
from routing.scheduling.pool import Pool

POLL_S = 5.0
ASKED_PER_POLL = 8  # In each pool, in turn. A large pool's servers are much alike.
START_GAP_S = 0.001  # Between requests, or those of many pools would all fall in one turn of the event loop.

log = logging.getLogger(__name__)


class _Offer(NamedTuple):
    """What one pool offers, and what that was worked out from."""

    settings: PoolSettings
    lists: dict[Endpoint, list[Card]]
    cards: list[Card]
    entries: list[msgspec.Raw]  # Each card in OpenAI's shape, so that a long list is quick to answer with.
    is_mixed: bool  # Its servers have no model in common.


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
        self._offers: dict[Pool, _Offer] = {}
        self._offered: dict[str, Card] = {}
        self._entries: dict[str, msgspec.Raw] = {}
        self._mixed_pools = ProblemLatch()
        self._starting = asyncio.Lock()
        self._reading = asyncio.Lock()  # One list at a time, so that their turns do not add up.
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
            turns = {endpoint: turn for turn, endpoint in enumerate(self._listed)}
            pools = self._router.pools.values()
            await asyncio.gather(*(self._poll(pool, self._pools[pool.name], turns) for pool in pools))
            await self._renew_offers()
            self._merge()
            self.polled.set()
            with suppress(TimeoutError):
                # Not `wait_for`, which on Python 3.11 loses a cancellation that comes together with a change.
                async with asyncio.timeout(self._poll_s):
                    await self._changed.wait()

    def answer(self, request: Request, key: ApiKey | None) -> LocalReply | Refusal | None:
        """To `/v1/models` or `/v1/models/NAME`. A model that the key may not use looks like one that does not exist."""
        if not self._offered and len(self._router.pools) == 1 and key is None:
            return None  # Servers that want a key of their own list nothing to us, but will to a client that brings it.
        cards = {name: card for name, card in self._offered.items() if key is None or key.allows(name)}
        if name := _model_in(request.path):
            if not (card := cards.get(name)):
                return Refusal(Reason.UNKNOWN_MODEL, f"The model {name[:200]!r} does not exist. See /v1/models.")
            entry = card.for_anthropic() if is_anthropic(request) else card.for_openai()
            return LocalReply(200, "model", msgspec.json.encode(entry))
        if is_anthropic(request):
            page = anthropic_page([*cards.values()], request.headers.get(":path", "").partition("?")[2])
        else:
            page = {"object": "list", "data": [self._entries[name] for name in cards]}
        return page if isinstance(page, Refusal) else LocalReply(200, "model_list", msgspec.json.encode(page))

    def answer_unless_a_server_can(self, request: Request, key: ApiKey | None) -> LocalReply | Refusal | None:
        """For `epp serve`, which stands in for a picker that passes every request on."""
        pool = self._router.pool_for(request)
        if pool and not (key and key.models):
            has_told_us = any(self._listed.get(endpoint) for endpoint in pool.endpoints.values())
            wants_its_list = len(self._router.pools) == 1 and not (is_anthropic(request) or _model_in(request.path))
            if wants_its_list or not has_told_us:
                return None
        return self.answer(request, key) if self._router.pools else None

    async def _poll(self, pool: Pool, listed: ListedPool, turns: Mapping[Endpoint, int]) -> None:
        if not (listed.config.metrics.enabled or self._asks_every_pool):
            for endpoint in pool.endpoints.values():
                self._listed.pop(endpoint, None)
            return
        servers = (endpoint for endpoint in pool.endpoints.values() if not endpoint.rank_index)
        due = sorted(servers, key=lambda endpoint: turns.get(endpoint, -1))[:ASKED_PER_POLL]
        answers = await asyncio.gather(*(self._fetch(endpoint, listed) for endpoint in due))
        for endpoint, cards in zip(due, answers, strict=True):
            earlier = self._listed.pop(endpoint, [])
            self._listed[endpoint] = earlier if cards is None else cards

    async def _fetch(self, endpoint: Endpoint, listed: ListedPool) -> list[Card] | None:
        async with self._starting:
            await asyncio.sleep(START_GAP_S)
        page = await self._lists.fetch(endpoint, listed.server(endpoint.spec))
        async with self._reading:
            return await cards_in(page)

    async def _renew_offers(self) -> None:
        """Does in turns what `_merge` would do at once."""
        async for _ in steps_in_turns(chain.from_iterable(map(self._renew_offer, [*self._router.pools.values()]))):
            if self._changed.is_set():
                return

    def _merge(self) -> None:
        pools = list(self._router.pools.values())
        members = {endpoint for pool in pools for endpoint in pool.endpoints.values()}
        self._listed = {e: cards for e, cards in self._listed.items() if e in members}
        for pool in pools:
            deque(self._renew_offer(pool), maxlen=0)
        self._offers = {pool: self._offers[pool] for pool in pools}
        self._offered = {}
        self._entries = {}
        for pool, offer in self._offers.items():
            for card, entry in zip(offer.cards, offer.entries, strict=True):
                # Of the pools that offer one model, the one that takes its requests describes it.
                if card.id not in self._offered or self._router.pool_for(Request(model=card.id)) is pool:
                    self._offered[card.id] = card
                    self._entries[card.id] = entry
        mixed = [pool.name for pool, offer in self._offers.items() if offer.is_mixed]
        for name in self._mixed_pools.update(*mixed):
            log.warning("Pool %s's servers have no model in common. Give each model a pool with `models`", name)

    def _renew_offer(self, pool: Pool) -> Iterator[None]:
        """Only if what it came from has changed. It can pause at each step, and changes nothing before its end."""
        settings = pool.settings  # A reload during a pause must leave this offer out of date.
        lists = {endpoint: cards for endpoint in pool.endpoints.values() if (cards := self._listed.get(endpoint))}
        if (last := self._offers.get(pool)) and (last.settings, last.lists) == (settings, lists):
            return
        listed: dict[str, Card] = {}
        known: dict[str, set[str]] = {}
        for endpoint, cards in lists.items():
            _add_by_name(cards, listed)
            known[endpoint.address] = {card.id for card in cards}
            yield
        offered = []
        entries = []
        for card in _offered_by(pool, listed):
            offered.append(_with_usable_context(card, pool, listed))
            entries.append(msgspec.Raw(msgspec.json.encode(offered[-1].for_openai())))
            yield
        pool.list_models(known, frozenset(card.id for card in offered if card.parent))
        is_mixed = bool(known) and not settings.models and not set.intersection(*known.values())
        self._offers[pool] = _Offer(settings, lists, offered, entries, is_mixed)


def _model_in(path: str) -> str:
    return unquote(path.removeprefix("/v1/models").removeprefix("/"))


def _add_by_name(cards: list[Card], listed: dict[str, Card]) -> None:
    """Where servers differ, the shortest context counts: a request may go to any of them."""
    for card in cards:
        earlier = listed.get(card.id)
        if not earlier or (card.context_tokens or math.inf) <= (earlier.context_tokens or math.inf):
            listed[card.id] = card


def _with_usable_context(card: Card, pool: Pool, listed: dict[str, Card]) -> Card:
    """An adapter has its base model's, and a name that is rewritten the shortest of its targets'."""
    rule = pool.rewrites.rule_for(card.id)
    targets = [listed[name] for name in (+rule.weights if rule else [card.id]) if name in listed]
    lengths = [one.context_tokens or listed.get(one.parent or "", one).context_tokens for one in targets]
    return replace(card, context_tokens=min(filter(None, lengths), default=None))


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
