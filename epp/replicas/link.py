"""Carries replication batches through one stream in the store. No request ever waits for it."""

import asyncio
import logging
import uuid
from contextlib import suppress

import msgspec
from valkey import OutOfMemoryError, ValkeyError

from epp.metrics.page import Metrics
from epp.replicas.client import connect
from epp.replicas.settings import Store
from routing.replication import HEARTBEAT_S, LAPSE_AFTER_S, Batch, Replication
from routing.router import Router

GATHER_S = 0.004  # Events this close together share one write.
KEPT_BATCHES = 100_000
KEPT_WHEN_FULL = 1000
CATCH_UP_S = 900
BATCHES_A_READ = 50  # Bounds how long catching up keeps the event loop.
MAX_EMPTY_READS = 5  # In a row, each as long as our own heartbeat.

log = logging.getLogger(__name__)
_decode = msgspec.msgpack.Decoder(Batch).decode


class Link:
    def __init__(self, router: Router, store: Store) -> None:
        self.client = connect(store)
        self._reader = connect(store)
        self.connected: bool | None = None
        self.store = store
        self._stream = f"epp:{store.group}:events:1"
        self._pending = asyncio.Event()
        self._last_id: bytes | None = None
        self.replication = Replication(router, uuid.uuid4().hex[:12], self._pending.set)
        router.observers.append(self.replication)

    def publish(self, metrics: Metrics) -> None:
        metrics.gauge(
            "epp_store_connected", "1 while state is shared through the store.", lambda: int(bool(self.connected))
        )
        metrics.gauge("epp_store_peers", "Other replicas heard from lately.", lambda: len(self.replication.peers))

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._write())
                while True:
                    try:
                        async with self._reader:  # Connects afresh each time: the address may lead elsewhere now.
                            await self._read()
                    except ValkeyError as cause:
                        self._lost(cause)
                        await asyncio.sleep(HEARTBEAT_S)
        finally:
            with suppress(ValkeyError):
                await self.client.aclose()

    async def _write(self) -> None:
        while True:
            # A batch that cannot be sent is dropped. Peers see the gap, and ask for what is still open.
            batch = msgspec.msgpack.encode(self.replication.take_batch())
            self._pending.clear()
            try:
                await self._append(batch)
            except ValkeyError as cause:
                self._lost(cause)
                await asyncio.sleep(HEARTBEAT_S)
                continue
            with suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_S):
                    await self._pending.wait()
            await asyncio.sleep(GATHER_S)

    async def _append(self, batch: bytes) -> None:
        try:
            await self.client.xadd(self._stream, {"batch": batch}, maxlen=KEPT_BATCHES)
        except OutOfMemoryError:
            # Only an entry that is added trims the stream, so a store that it has filled would stay full.
            await self.client.xtrim(self._stream, KEPT_WHEN_FULL, approximate=False)
            raise

    async def _read(self) -> None:
        # Entry ids begin with the store's clock, in milliseconds.
        now_s, _ = await self._reader.time()
        live_from_ms = (now_s - LAPSE_AFTER_S) * 1000
        if self._last_id is None or _time_ms(self._last_id) > (now_s + 1) * 1000:
            self._last_id = b"%d-0" % ((now_s - CATCH_UP_S) * 1000)
        empty_reads = 0
        while empty_reads < MAX_EMPTY_READS:
            found = await self._reader.xread({self._stream: self._last_id}, BATCHES_A_READ, int(HEARTBEAT_S * 1000))
            empty_reads = 0 if found else empty_reads + 1
            for self._last_id, fields in found[0][1] if found else ():
                try:
                    batch = _decode(fields.get(b"batch", b""))
                except msgspec.DecodeError as cause:
                    log.warning("Skipping an entry of %s that cannot be read: %s", self._stream, cause)
                    continue
                if _time_ms(self._last_id) < live_from_ms:
                    self.replication.remember(batch)
                    continue
                self.replication.receive(batch)
                # Hearing ourselves proves both directions, which a read-only store would not.
                if not self.connected and batch.replica == self.replication.name:
                    self.connected = True
                    log.info("Sharing state with other replicas through %s", self.store.url)
        raise ValkeyError("what is written to it cannot be read back")

    def _lost(self, cause: Exception) -> None:
        if self.connected is not False:
            self.connected = False
            log.warning("The store at %s is away, so this picker routes on its own view: %s", self.store.url, cause)


def _time_ms(entry_id: bytes) -> int:
    return int(entry_id.partition(b"-")[0])
