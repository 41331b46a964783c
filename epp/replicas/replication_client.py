"""Carries replication batches through one stream in the store. No request ever waits for it."""

import asyncio
import logging
import time
import uuid
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple, Self

import msgspec
from valkey import OutOfMemoryError, ValkeyError

from epp.config.store import Store
from epp.dataplane.bodies.prompt_secret import PromptSecret
from epp.dataplane.bodies.reader import BodyReader
from epp.replicas.client import TIMEOUT_S, Client, connect
from epp.telemetry.metrics.page import Metrics
from routing.replication import HEARTBEAT_S, LAPSE_AFTER_S, Batch, Replication
from routing.router import Router

GATHER_S = 0.004  # Events this close together share one write.
KEPT_BATCHES = 100_000
KEPT_WHEN_FULL = 1000
CATCH_UP_S = 900
BATCHES_A_READ = 50
MAX_EMPTY_READS = 5  # In a row. Each waits a heartbeat, in which our own batch should have come back.

log = logging.getLogger(__name__)
_decode = msgspec.msgpack.Decoder(tuple[PromptSecret, Batch]).decode


class _EntryId(NamedTuple):
    time_ms: int
    number: int

    @classmethod
    def parse(cls, written: bytes) -> Self:
        return cls(*map(int, written.split(b"-")))

    def __str__(self) -> str:
        return f"{self.time_ms}-{self.number}"


class ReplicationClient:
    def __init__(
        self,
        router: Router,
        body_reader: BodyReader,
        store: Store,
        *,
        heartbeat_s: float = HEARTBEAT_S,
        catch_up_s: int = CATCH_UP_S,
        timeout_s: float = TIMEOUT_S,
    ) -> None:
        self._heartbeat_s = heartbeat_s
        self._catch_up_s = catch_up_s
        self._body_reader = body_reader
        self.client = connect(store, timeout_s)
        self._reader = connect(store, timeout_s)
        self.connected: bool | None = None  # None until the first success or failure.
        self.store = store
        self._stream = f"epp:{store.group}:events:1"
        self._pending = asyncio.Event()
        self._last_read: _EntryId | None = None
        self.replication = Replication(router, uuid.uuid4().hex[:12], self._pending.set)

    def publish(self, metrics: Metrics) -> None:
        metrics.gauge(
            "epp_store_connected", "1 while state is shared through the store.", lambda: int(bool(self.connected))
        )
        metrics.gauge("epp_store_peers", "Other replicas heard from lately.", lambda: len(self.replication.peers))

    @property
    def own_name(self) -> str:
        return self.replication.name

    def others_that_serve(self) -> Collection[str] | None:
        return self.replication.peers if self.connected else None

    async def run(self, synced: asyncio.Event) -> None:
        try:
            await synced.wait()  # Events for a pool that is not listed yet would be dropped.
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._write())
                while True:
                    try:
                        async with self._reader:  # Connects afresh each time: the address may lead elsewhere now.
                            await self._read()
                    except ValkeyError as cause:
                        self._lost(cause)
                        await asyncio.sleep(self._heartbeat_s)
        finally:
            if self.connected:
                with suppress(ValkeyError):
                    await self._send_batch()  # The last requests have only just ended.
            with suppress(ValkeyError):
                await self.client.aclose()

    async def _write(self) -> None:
        renew_at_s = 0.0
        while True:
            try:
                await self._send_batch()
                if time.monotonic() >= renew_at_s:  # The stream expires soon after the last picker stops.
                    await self.client.expire(self._stream, self._catch_up_s)
                    renew_at_s = time.monotonic() + self._heartbeat_s
            except ValkeyError as cause:
                self._lost(cause)
                await asyncio.sleep(self._heartbeat_s)
                continue
            with suppress(TimeoutError):
                async with asyncio.timeout(self._heartbeat_s):
                    await self._pending.wait()
            await asyncio.sleep(GATHER_S)

    async def _send_batch(self) -> None:
        self._pending.clear()
        batch = self.replication.take_batch()
        try:
            await self._append(self.client, {"batch": msgspec.msgpack.encode((self._body_reader.secret, batch))})
        except ValkeyError:
            self.replication.not_sent(batch)
            raise

    async def _append(self, client: Client, fields: dict[Any, Any]) -> _EntryId:
        try:
            return _EntryId.parse(await client.xadd(self._stream, fields, maxlen=KEPT_BATCHES))
        except OutOfMemoryError:
            # Only an entry that is added trims the stream, so a store that it has filled would stay full.
            await client.xtrim(self._stream, KEPT_WHEN_FULL, approximate=False)
            raise

    async def _read(self) -> None:
        # The id of a new entry tells the time. The store's clock may go back in a failover, but ids never do.
        now = await self._append(self._reader, {"joined": self.replication.name})
        if self._last_read is None:
            self._last_read = _EntryId(now.time_ms - self._catch_up_s * 1000, 0)
        self._last_read = min(self._last_read, now)  # We are past its end only if the stream was lost.
        empty_reads = 0
        while empty_reads < MAX_EMPTY_READS:
            after = {self._stream: str(self._last_read)}
            found = await self._reader.xread(after, count=BATCHES_A_READ, block=int(self._heartbeat_s * 1000))
            empty_reads = 0 if found else empty_reads + 1
            for _, entries in found:
                for entry_id, fields in entries:
                    self._last_read = _EntryId.parse(entry_id)
                    if b"batch" in fields:
                        is_old = self._last_read.time_ms < now.time_ms - LAPSE_AFTER_S * 1000
                        self._take(fields[b"batch"], is_old)
                        await asyncio.sleep(0)
        raise ValkeyError("what is written to it cannot be read back")

    def _take(self, encoded: bytes, is_old: bool) -> None:
        try:
            secret, batch = _decode(encoded)
        except msgspec.DecodeError as cause:
            log.warning("Skipping an entry of %s that cannot be read: %s", self._stream, cause)
            return
        self._body_reader.agree_on_secret(secret)
        if is_old:
            self.replication.remember(batch)
            return
        self.replication.receive(batch)
        # Reading our own batch proves that writes work too. A read-only store would still give us the peers'.
        if not self.connected and batch.replica == self.replication.name:
            self.connected = True
            log.info("Sharing state with other replicas through %s", self.store.url)

    def _lost(self, cause: Exception) -> None:
        self.replication.cut_off()
        if self.connected is not False:
            self.connected = False
            log.warning("The store at %s is away, so this picker routes on its own view: %s", self.store.url, cause)
