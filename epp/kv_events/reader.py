"""Follows the KV events of every endpoint that publishes them. Whatever goes wrong here, the estimate remains."""

import asyncio
import logging
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import cached_property, partial
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

from epp.common.problems import ProblemLatch
from epp.common.ticks import next_tick
from epp.config.scrape import KvEvents
from epp.discovery.fleet import Fleet
from epp.kv_events.decoding import Batch, Unreadable
from epp.kv_events.feed import Feed
from epp.kv_events.large_batches import read_parts
from epp.kv_events.port_ranks import PortRanks
from epp.kv_events.publishers import NoPublisher, Publisher, asked, configured
from epp.upstream.client import RequestFailed
from epp.upstream.server import Server
from routing.model.address import canonical, split_address
from routing.model.endpoint import Endpoint
from routing.router import Router

if TYPE_CHECKING:
    from epp.kv_events.sockets import Message, Sockets

TICK_S = 0.2
RETRY_S = 10.0
REPLAY_TIMEOUT_S = 2.0
STARTS_PER_TICK = 16
MAX_BACKLOG = 32

log = logging.getLogger(__name__)


class _Received(NamedTuple):
    sequence: int
    parts: deque[Batch]


@dataclass(slots=True, eq=False)
class _Target:
    feed: Feed
    settings: KvEvents
    server: Server
    rank: int  # What it adds to the ports in the settings.
    task: asyncio.Task[None] | None = None
    started_at_s: float = float("-inf")
    interruptions: int | None = None  # The engine's, when the task started. None: start another.
    named_address: str | None = None  # Where the engine last said that it publishes.
    problem: ProblemLatch = field(default_factory=ProblemLatch)
    no_replay_until_s: float = float("-inf")
    # Of an engine that connects to us: its batches that wait for a replay, while `task` catches up.
    backlog: deque[_Received] = field(default_factory=deque)


class KvEventsReader:
    def __init__(
        self, router: Router, tick_s: float = TICK_S, retry_s: float = RETRY_S, replay_s: float = REPLAY_TIMEOUT_S
    ) -> None:
        self.batches: Counter[tuple[str, str]] = Counter()  # By pool, and by what became of them.
        self._router = router
        self._tick_s = tick_s
        self._retry_s = retry_s
        self._replay_s = replay_s
        self._targets: dict[Endpoint, _Target] = {}
        self._port_ranks: dict[str, PortRanks] = {}  # By pool.
        # Of the engines that connect to us, by the address that we bind and by each name that a topic may give.
        self._senders: dict[str, dict[str, list[_Target]]] = {}
        self._listeners: dict[str, asyncio.Task[None]] = {}

    def commit(self, fleet: Fleet) -> None:
        earlier = self._targets
        self._targets = {}
        self._port_ranks = {name: self._port_ranks.get(name) or PortRanks() for name in self._router.pools}
        for pool in self._router.pools.values():
            listed = fleet.pools[pool.name]
            settings = listed.config.kv_events
            ranks = self._port_ranks[pool.name].update(pool.endpoints.values() if settings.enabled else ())
            for endpoint, rank in ranks.items():
                server = listed.server(endpoint.spec)
                kept = earlier.get(endpoint)
                if kept and (kept.settings, kept.rank) == (settings, rank):
                    kept.server = server
                    self._targets[endpoint] = earlier.pop(endpoint)
                else:
                    self._targets[endpoint] = _Target(Feed(pool, endpoint, self.batches), settings, server, rank)
        for target in earlier.values():
            self._stop(target)
        self._senders = {}
        for endpoint, target in self._targets.items():
            for name in {endpoint.host, endpoint.spec.name, endpoint.address} - {""} if target.settings.listen else ():
                self._senders.setdefault(str(target.settings.listen), {}).setdefault(name, []).append(target)
        for pool_name, result in list(self.batches):
            if pool_name not in self._router.pools:
                del self.batches[pool_name, result]

    def problem_of(self, endpoint: Endpoint) -> str | None:
        target = self._targets.get(endpoint)
        return target.problem.current if target else None

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                while True:
                    self._start_what_is_due(tasks)
                    await next_tick(self._tick_s)
                    if any(pool.cache.events.discarded for pool in self._router.pools.values()):
                        await self._sockets.pace.in_turns(self._free_discarded())
        finally:
            if "_sockets" in vars(self):
                self._sockets.close()

    @cached_property
    def _sockets(self) -> "Sockets":
        from epp.kv_events.sockets import Sockets  # A picker with no events to read never loads ZeroMQ.

        return Sockets()

    def _free_discarded(self) -> Iterator[None]:
        for pool in list(self._router.pools.values()):
            while pool.cache.events.discarded:
                pool.cache.events.discarded.free_some()
                yield

    def _start_what_is_due(self, tasks: asyncio.TaskGroup) -> None:
        now_s = self._router.clock()
        for target in [target for target in self._targets.values() if self._is_due(target, now_s)][:STARTS_PER_TICK]:
            if target.task:
                target.task.cancel()
            target.backlog.clear()
            target.started_at_s = now_s
            target.interruptions = target.feed.pool.cache.events.interruptions[target.feed.endpoint]
            target.task = tasks.create_task(_logging_faults(partial(self._follow, target)))
        for listen in self._listeners.keys() - self._senders.keys():
            self._listeners.pop(listen).cancel()
        for listen in self._senders.keys() - self._listeners.keys():
            self._listeners[listen] = tasks.create_task(_logging_faults(partial(self._listen, listen, tasks)))

    def _is_due(self, target: _Target, now_s: float) -> bool:
        endpoint = target.feed.endpoint
        if target.interruptions == target.feed.pool.cache.events.interruptions[endpoint]:
            return False
        # Only a server that has shown itself to be an engine is asked: a hosted provider may count our requests.
        is_engine = target.settings.port or target.settings.listen or endpoint.fresh_load(now_s)
        is_up = endpoint.health.reachable and not endpoint.health.asleep
        return bool(is_engine) and is_up and now_s >= target.started_at_s + self._retry_s

    def _stop(self, target: _Target) -> None:
        if target.task:
            target.task.cancel()
        target.feed.pool.cache.events.unfollow(target.feed.endpoint)

    async def _follow(self, target: _Target) -> None:
        endpoint = target.feed.endpoint
        events = target.feed.pool.cache.events
        settings = target.settings
        if events.is_silent(endpoint):
            self._report(target, "none come. Check that the engine publishes them, and that their port can be reached")
        if settings.listen:
            events.follow(endpoint)
            return
        try:
            if settings.port:
                publisher = configured(settings, endpoint.host, target.rank)
            else:
                publisher = await asked(target.server, endpoint, settings)
                target.named_address = publisher.address
                if claimants := self._claimants_of(target):
                    self._set_aside(claimants, publisher)
                    return
            await _load_zeromq()
            events.follow(endpoint)
            async with aclosing(self._sockets.subscribe(publisher.host, publisher.port, settings.topic)) as messages:
                async for message in messages:
                    if received := await self._read(target, message):
                        await self._take(target, received, publisher.replay_port)
        except NoPublisher as none:
            target.named_address = None
            events.unfollow(endpoint)
            if none.args:
                self._report(target, str(none))
        except RequestFailed:  # The scraper tells of an engine that does not answer.
            target.interruptions = None
        except OSError as error:
            target.interruptions = None
            self._report(target, f"there can be no socket for them: {error.strerror}")

    def _claimants_of(self, target: _Target) -> list[_Target]:
        """Containers on one host may all name one port, each its own. The events there are of one of them at most."""
        claimants = [
            other
            for other in self._targets.values()
            if other.named_address == target.named_address and other.feed.endpoint.health.reachable
        ]
        engines = {(each.feed.endpoint.address, each.feed.endpoint.rank) for each in claimants}
        return claimants if len(engines) > 1 else []

    def _set_aside(self, claimants: list[_Target], publisher: Publisher) -> None:
        for target in claimants:
            self._stop(target)
            target.interruptions = None  # It is asked again, since the others may leave.
            self._report(target, f"several endpoints name {publisher.address}. Give each engine a port of its own")

    async def _listen(self, listen: str, tasks: asyncio.TaskGroup) -> None:
        await _load_zeromq()
        problem = ProblemLatch()
        while True:
            try:
                async with aclosing(self._sockets.subscribe(*split_address(listen), "", binds=True)) as messages:
                    async for message in messages:
                        await _logging_faults(partial(self._take_from_sender, listen, message, tasks))
            except OSError as error:
                if problem.update(str(error)):
                    log.warning("Cannot listen for KV events on %s: %s", listen, error.strerror)
                await asyncio.sleep(self._retry_s)

    async def _take_from_sender(self, listen: str, message: "Message", tasks: asyncio.TaskGroup) -> None:
        """llm-d's engines name themselves in the topic: kv@ADDRESS@MODEL."""
        topic = message.topic.decode(errors="replace")
        name = canonical(topic.partition("@")[2].partition("@")[0])
        named = self._senders.get(listen, {}).get(name)
        if not named or not topic.startswith(named[0].settings.topic):
            return
        if not (received := await self._read(named[0], message)):
            return
        target = named[0] if len(named) == 1 else next((t for t in named if t.rank == received.parts[-1].rank), None)
        if not target or self._targets.get(target.feed.endpoint) is not target:  # A reload may come during the reading.
            return
        replay_port = target.settings.replay_port and target.settings.replay_port + target.rank
        if target.backlog:
            if len(target.backlog) < MAX_BACKLOG:  # What is dropped shows as another gap.
                target.backlog.append(received)
        elif replay_port and target.feed.first_missing(received.sequence) is not None:
            # All engines share this socket, so none may wait for one engine's replay.
            target.backlog.append(received)
            target.task = tasks.create_task(_logging_faults(partial(self._catch_up, target, replay_port)))
        else:
            await self._take(target, received, None)

    async def _catch_up(self, target: _Target, replay_port: int) -> None:
        while target.backlog:
            await _logging_faults(partial(self._take, target, target.backlog[0], replay_port))
            target.backlog.popleft()
            if target.backlog:
                await self._sockets.pace.turn()

    async def _read(self, target: _Target, message: "Message") -> _Received | None:
        try:
            return _Received(message.sequence, await self._sockets.pace.in_turns(read_parts(message.payload)))
        except Unreadable as error:
            self.batches[target.feed.pool.name, "unreadable"] += 1
            if not target.problem.current:
                self._report(target, f"a message is in no format that is known: {error}")
            return None

    async def _take(self, target: _Target, received: _Received, replay_port: int | None) -> None:
        if replay_port and (first_missing := target.feed.first_missing(received.sequence)) is not None:
            await self._replay(target, replay_port, range(first_missing, received.sequence))
        await self._sockets.pace.in_turns(target.feed.take(received.sequence, received.parts))
        target.problem.clear()

    async def _replay(self, target: _Target, port: int, missing: range) -> None:
        if self._router.clock() < target.no_replay_until_s:
            return
        replay = self._sockets.replay(target.feed.endpoint.host, port, missing.start, self._replay_s)
        async with aclosing(replay) as messages:
            async for message in messages:
                if message.sequence not in missing:
                    return
                missing = range(message.sequence + 1, missing.stop)
                if missed := await self._read(target, message):
                    await self._take(target, missed, None)
                if not missing:
                    return
        # The engine fell silent. Batches may have been dropped meanwhile, and waiting for those would drop more.
        target.no_replay_until_s = self._router.clock() + self._retry_s

    def _report(self, target: _Target, problem: str) -> None:
        if target.problem.update(problem):
            log.warning("Cannot follow the KV events of %s: %s", target.feed.endpoint.name, problem)


async def _load_zeromq() -> None:
    await asyncio.to_thread(import_module, "epp.kv_events.sockets")


async def _logging_faults(work: Callable[[], Awaitable[None]]) -> None:
    try:
        await work()
    except Exception:
        log.exception("Reading KV events failed")  # Whatever an engine sends, routing goes on.
