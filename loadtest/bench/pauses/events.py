"""The events, in order. Each leaves the picker as full as it has made it.

Requests are handed to the router, with no transport and no body to read.
"""

import asyncio
import gc
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from itertools import count
from random import Random
from urllib.parse import urlsplit

import msgspec

from epp.config.options import LOOPBACK
from epp.discovery.models import POLL_S
from epp.kv_events.feed import Feed
from epp.kv_events.large_batches import read_parts
from epp.kv_events.sockets import Pace
from epp.state.keeper import SAVE_EVERY_S
from loadtest.bench.pauses.meter import Meter
from loadtest.bench.pauses.site import FULL, GROWING, LARGE, Site
from routing.affinity.stored_responses import StoredResponse
from routing.model.outcome import Outcome, Refusal, Usage
from routing.model.prompt import Prompt, bytes_in
from routing.model.request import Request
from routing.replication import Batch, Replication
from routing.router import Router
from routing.scheduling.group import SHORTLIST_SIZE
from routing.scheduling.pool import Pending, PoolSnapshot
from routing.scheduling.reservation import Reservation

LONG_PROMPT_BLOCKS = 220  # 400 KB.
LONG_PROMPT_TOKENS = 100_000
ENGINE_BLOCK_TOKENS = 16
ENGINE_PROMPTS = 10  # The model servers report a cache of 16 million tokens, but few GPUs hold more than one million.
_SERVED = Outcome(200, True, Usage(256, 60, 0))


class Events:
    def __init__(self, site: Site, seed: int) -> None:
        self._site = site
        self._sizes = site.sizes
        self._picker = site.picker
        self._router = site.picker.router
        self._rng = Random(seed)
        self._numbers = count()
        self._waiting: list[Pending] = []
        self._committed = asyncio.Event()
        site.picker.reconciler.on_commit(lambda _: self._committed.set())

    async def measured(self) -> AsyncIterator[tuple[str, dict[str, float]]]:
        for name, event in self._by_name().items():
            meter = Meter()
            await event()
            await asyncio.sleep(SAVE_EVERY_S)  # For what it sets off.
            yield name, meter.stop()

    def _by_name(self) -> dict[str, Callable[[], Awaitable[object]]]:
        return {
            "Scrapes and model lists": lambda: asyncio.sleep(POLL_S),
            "Requests of every tenant and model": self._serve_everyone,
            "Responses are stored and saved": self._store_responses,
            "An index fills, at 32 endpoints": lambda: self._fill_index(GROWING, 1),
            "Its pool gets a 33rd": self._grow,
            "A large pool's index fills and evicts": lambda: self._fill_index(LARGE, 1.25),
            "KV events": self._take_kv_events,
            "/metrics": self._read_metrics,
            "epp status": lambda: self._ask_admin("status"),
            "epp usage": lambda: self._ask_admin("usage"),
            "The keys are reloaded": self._add_key,
            "A reload changes every tenant": self._reconfigure,
            "An endpoint joins": lambda: self._resize(LARGE, self._sizes.endpoints + 1),
            "Half of the endpoints leave": lambda: self._resize(LARGE, self._sizes.endpoints // 2),
            "Requests queue": self._queue,
            "/metrics, with the queue full": self._read_metrics,
            "A full garbage collection": self._collect,
            "The queue's clients leave": self._leave_queue,
            "Replicas catch up with each other": self._meet_replica,
            "The large pool is removed": lambda: self._reconfigure(without_pool=LARGE),
        }

    def _request(self, model: str, blocks: int = 4) -> Request:
        number = next(self._numbers)
        hashes = memoryview(self._rng.randbytes(8 * blocks)).cast("Q").tolist()
        return Request(
            id=str(number),
            model=model,
            tenant=f"tenant-{number % self._sizes.tenants}",
            authenticated=True,
            key_name=f"key-{number % self._sizes.keys}",
            body_bytes=bytes_in(blocks),
            prompt=Prompt(hashes, bytes_in(blocks), turn_key=number),
            streamed=True,
        )

    async def _serve(self, request: Request, outcome: Outcome = _SERVED) -> None:
        reservation = await _reserve(self._router, request)
        reservation.first_token()
        reservation.release(outcome)

    async def _serve_everyone(self) -> None:
        for _ in range(2 * self._sizes.tenants):
            await self._serve(self._request(f"model-{self._rng.randrange(self._sizes.models)}"))

    async def _store_responses(self) -> None:
        address = next(iter(self._router.pools[LARGE].endpoints))
        for number in range(self._sizes.stored_responses * 5 // 4):
            stored = StoredResponse(LARGE, address, LARGE, f"tenant-{number % self._sizes.tenants}")
            self._router.responses.remember(f"resp_{self._rng.getrandbits(128):032x}", stored)
            if number % 100 == 0:
                await asyncio.sleep(0)

    async def _fill_index(self, pool: str, times: float) -> None:
        outcome = Outcome(200, True, Usage(LONG_PROMPT_TOKENS, 60))
        for _ in range(int(times * self._sizes.index_blocks / LONG_PROMPT_BLOCKS) + 1):
            await self._serve(self._request(pool, LONG_PROMPT_BLOCKS), outcome)

    async def _grow(self) -> None:
        await self._resize(GROWING, SHORTLIST_SIZE + 1)
        await self._fill_index(GROWING, 0.1)

    async def _take_kv_events(self) -> None:
        """Each batch stores a long prompt and evicts another, as vLLM writes them. Then one is lost."""
        pool = self._router.pools[GROWING]
        endpoint = next(iter(pool.endpoints.values()))
        pool.cache.events.follow(endpoint)
        feed = Feed(pool, endpoint, Counter())
        pace = Pace()
        blocks = LONG_PROMPT_TOKENS // ENGINE_BLOCK_TOKENS
        tokens = msgspec.Raw(msgspec.msgpack.encode([70_000] * LONG_PROMPT_TOKENS))
        for sequence in (*range(3 * ENGINE_PROMPTS), 4 * ENGINE_PROMPTS):
            stored = {
                "type": "BlockStored",
                "block_hashes": list(range(sequence * blocks, (sequence + 1) * blocks)),
                "parent_block_hash": None,
                "token_ids": tokens,
                "block_size": ENGINE_BLOCK_TOKENS,
                "lora_id": None,
                "medium": "GPU",
            }
            oldest = (sequence - ENGINE_PROMPTS) * blocks
            evicted = range(oldest, oldest + blocks) if oldest >= 0 else ()
            removed = [{"type": "BlockRemoved", "block_hashes": [block], "medium": "GPU"} for block in evicted]
            await asyncio.sleep(0.002)
            payload = msgspec.msgpack.encode([time.time(), [*removed, stored], 0])
            del removed
            await asyncio.sleep(0.002)
            await pace.in_turns(feed.take(sequence, await pace.in_turns(read_parts(payload))))
            await asyncio.sleep(0.002)

    async def _queue(self) -> None:
        await _reserve(self._router, self._request(FULL))
        for _ in range(self._sizes.waiting):
            self._waiting.append(self._router.submit(self._request(FULL), lambda _: None))
            await asyncio.sleep(0)
        if len(self._router.pools[FULL].queue) != self._sizes.waiting:
            raise RuntimeError("the benchmark's requests did not all wait")

    async def _leave_queue(self) -> None:
        while self._waiting:
            self._router.cancel(self._waiting.pop())
            await asyncio.sleep(0)

    async def _read_metrics(self) -> None:
        await _get(self._picker.observability.metrics_port, "/metrics")

    async def _ask_admin(self, what: str) -> None:
        await _get(urlsplit(self._picker.admin.url).port, f"/api/{what}")

    async def _add_key(self) -> None:
        self._site.files.add_key("new")
        while not self._picker.authenticator.identify(Request(headers={"x-api-key": "new"}))[0].authenticated:
            await asyncio.sleep(0.05)

    async def _reconfigure(self, without_pool: str | None = None) -> None:
        self._committed.clear()
        await asyncio.to_thread(self._site.files.configure, "2G", without_pool)
        await self._committed.wait()

    async def _resize(self, pool: str, endpoints: int) -> None:
        self._committed.clear()
        self._site.files.list_endpoints(pool, endpoints)
        await self._committed.wait()
        await self._fill_index(pool, 0)

    async def _collect(self) -> None:
        gc.collect()

    async def _meet_replica(self) -> None:
        """Another replica, with requests in flight, hears of ours for the first time. Then a batch of its is lost."""
        other = Router(time.monotonic, self._rng, lambda _: None)
        pool = self._router.pools[GROWING]
        settings = msgspec.structs.replace(
            pool.settings, queue=msgspec.structs.replace(pool.settings.queue, max_wait=0)
        )
        other.update([PoolSnapshot(settings, tuple(endpoint.spec for endpoint in pool.endpoints.values()))])
        pending = asyncio.Event()
        ours = Replication(self._router, "ours", pending.set)
        theirs = Replication(other, "theirs", pending.set)

        async def exchange() -> None:
            pending.set()
            while pending.is_set():
                pending.clear()
                for sender, receiver in (theirs, ours), (ours, theirs):
                    encoded = msgspec.msgpack.encode(sender.take_batch())
                    await asyncio.sleep(0.001)
                    receiver.receive(msgspec.msgpack.decode(encoded, type=Batch))
                    await asyncio.sleep(0.001)

        ours.take_batch()
        for _ in range(self._sizes.in_flight):
            (await _reserve(other, self._request(GROWING))).first_token()
            theirs.take_batch()
        await exchange()
        theirs.take_batch()
        await exchange()
        if pool.bookings.count != self._sizes.in_flight:
            raise RuntimeError("the replicas did not catch up")


async def _reserve(router: Router, request: Request) -> Reservation:
    decided: asyncio.Future[Reservation | Refusal] = asyncio.get_running_loop().create_future()
    router.submit(request, decided.set_result)
    await asyncio.sleep(0)
    if isinstance(decision := await decided, Refusal):
        raise RuntimeError(f"the picker refused a benchmark request: {decision.message}")
    return decision


async def _get(port: int | None, path: str) -> None:
    reader, writer = await asyncio.open_connection(LOOPBACK, port)
    writer.write(f"GET {path} HTTP/1.1\r\nhost: {LOOPBACK}\r\nconnection: close\r\n\r\n".encode())
    status = await reader.readline()
    while await reader.read(2**16):
        pass
    writer.close()
    if b" 200 " not in status:
        raise RuntimeError(f"{path} answered {status!r}")
