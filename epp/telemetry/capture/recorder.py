"""Turns requests into records as they end. What does not fit is dropped and counted; no request ever waits."""

import asyncio
import random
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from epp.common.errors import ConfigError
from epp.config.capture import Buffer, DataCapture, Payloads
from epp.dataplane.extproc.events import Events
from epp.discovery.fleet import Fleet
from epp.telemetry.capture.payloads import payload, secrets_in
from epp.telemetry.capture.prompt_hashes import conceal
from epp.telemetry.capture.records import (
    ACCESS_LOG,
    FORMAT_VERSION,
    PAYLOADS,
    Access,
    CaptureData,
    Event,
    EventMetadata,
)
from epp.telemetry.capture.writer import MAX_QUEUED_BYTES, Destination, Writer, make_private
from epp.telemetry.metrics.page import Metrics
from routing.model.observers import RequestObserver
from routing.model.prompt import Prompt
from routing.model.record import MAX_TEXT, RequestRecord
from routing.router import Router
from routing.scheduling.reservation import Reservation

MAX_HELD_BYTES = 64 * 2**20  # Of the payloads of requests that have not ended.
FLUSH_TIMEOUT_S = 5.0
_ACCESS_LOG_BUFFER = Buffer(batch_size=1000, flush_interval_seconds=1)
_RECORD_BYTES = 1024
_BLOCK_HASH_BYTES = 44  # In memory, as an int in a list.
# Kept past the size limit, so that a credential which straddles it is still recognised.
_OVERHANG_BYTES = 8192


class _HeldPayloads:
    """The bytes that all open taps hold."""

    def __init__(self, max_bytes: int) -> None:
        self.size_bytes = 0
        self._max_bytes = max_bytes

    def take(self, size_bytes: int) -> bool:
        if self.size_bytes + size_bytes > self._max_bytes:
            return False
        self.size_bytes += size_bytes
        return True

    def give_back(self, size_bytes: int) -> None:
        self.size_bytes -= size_bytes


class Recorder(RequestObserver):
    def __init__(
        self,
        router: Router,
        events: Events,
        prompt_secret: Callable[[], int],
        rng: random.Random,
        max_held_bytes: int = MAX_HELD_BYTES,
        max_queued_bytes: int = MAX_QUEUED_BYTES,
    ) -> None:
        self._rng = rng
        self._max_queued_bytes = max_queued_bytes
        self._router = router
        self._events = events
        self._prompt_secret = prompt_secret
        self._logs_access = False
        self._logs_hashes = False
        self._payloads = Payloads(enabled=False)
        self.writers: dict[str, Writer] = {}
        self.held = _HeldPayloads(max_held_bytes)

    def publish(self, metrics: Metrics) -> None:
        metrics.counter(
            "epp_capture_records_total",
            "Captured records that were written.",
            lambda: {(tier,): writer.written for tier, writer in self.writers.items()},
            labels=("tier",),
        )
        metrics.counter(
            "epp_capture_dropped_total",
            "Captured records that were lost.",
            lambda: {(tier, why): n for tier, writer in self.writers.items() for why, n in writer.dropped.items()},
            labels=("tier", "reason"),
        )

    async def run(self) -> None:
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.gather(*(asyncio.to_thread(w.close, FLUSH_TIMEOUT_S) for w in self.writers.values()))

    async def prepare(self, fleet: Fleet) -> None:
        """A folder that cannot be used stops start-up. Later on it costs records, and not the picker."""
        if not fleet.is_first:
            return
        for destination in _destinations(fleet.config.data_capture).values():
            try:
                await asyncio.to_thread(make_private, destination.folder)
            except OSError as cause:
                raise ConfigError(
                    f"dataCapture.directory: cannot use {destination.folder}: {cause.strerror}."
                ) from None

    def commit(self, fleet: Fleet) -> None:
        settings = fleet.config.data_capture
        destinations = _destinations(settings)
        for tier, destination in destinations.items():
            if tier in self.writers:
                self.writers[tier].redirect(destination)
            else:
                self.writers[tier] = Writer(destination, max_queued_bytes=self._max_queued_bytes)
        self._payloads = settings.model_pod if settings else Payloads(enabled=False)
        self._events.capture_with(self._open_tap if self._payloads.enabled else None)
        logs_access = ACCESS_LOG in destinations
        if logs_access and not self._logs_access:
            self._router.observers.append(self)
        elif self._logs_access and not logs_access:
            self._router.observers.remove(self)
        self._logs_access = logs_access
        self._logs_hashes = bool(settings and settings.load_balancer.prompt_hashes)

    def ended(self, record: RequestRecord) -> None:
        line = partial(_access, record, time.time())
        size_bytes = _RECORD_BYTES
        if self._logs_hashes and record.prompt.size_bytes:
            line = partial(_with_hashes, line, record.prompt, self._prompt_secret())
            size_bytes += _BLOCK_HASH_BYTES * len(record.prompt.blocks)
        self.writers[ACCESS_LOG].put(line, size_bytes)

    def _open_tap(self, reservation: Reservation, body: bytes) -> "_Tap | None":
        if self._rng.random() * 100 >= self._payloads.initial_sampling_percentage:
            return None
        tap = _Tap(self.held, self.writers[PAYLOADS], reservation, self._payloads)
        if self._payloads.captures("Input") and tap.hold(len(kept := body[: tap.limit])):
            tap.input = kept
        return tap


@dataclass(slots=True)
class _Tap:
    all_held: _HeldPayloads
    writer: Writer
    reservation: Reservation
    settings: Payloads
    input: bytes | None = None
    output: bytearray = field(default_factory=bytearray)
    held_bytes: int = 0
    dropped: bool = False
    limit: int = field(init=False)
    wants_output: bool = field(init=False)

    def __post_init__(self) -> None:
        self.limit = self.settings.payload_config.max_bytes + _OVERHANG_BYTES
        self.wants_output = self.settings.captures("Output")

    def hold(self, size_bytes: int) -> bool:
        """If there is no room, the whole record is dropped."""
        if self.all_held.take(size_bytes):
            self.held_bytes += size_bytes
            return True
        self.all_held.give_back(self.held_bytes)
        self.held_bytes = 0
        self.input = None
        self.output = bytearray()
        self.wants_output = False
        self.dropped = True
        return False

    def feed(self, chunk: bytes) -> None:
        if self.wants_output and self.hold(len(kept := chunk[: self.limit - len(self.output)])):
            self.output += kept

    def discard(self) -> None:
        self.all_held.give_back(self.held_bytes)

    def close(self, content_type: str) -> None:
        self.all_held.give_back(self.held_bytes)
        if self.dropped:
            self.writer.count_dropped()
            return
        headers = self.reservation.ticket.request.headers
        access = _access(self.reservation.record, time.time())
        settings = self.settings
        sent = self.input
        answer = self.output if self.wants_output else None

        def event() -> Event:
            data = CaptureData()
            secrets = secrets_in(headers)
            if sent is not None:
                sent_type = headers.get("content-type", "")[:MAX_TEXT]
                data.endpoint_input = payload("INPUT", sent, sent_type, secrets, settings)
            if answer is not None:
                data.endpoint_output = payload("OUTPUT", bytes(answer), content_type[:MAX_TEXT], secrets, settings)
            return Event(data, EventMetadata(str(uuid.uuid4()), access.time, access.request_id), "0", access)

        self.writer.put(event, self.held_bytes + sum(map(len, headers.values())) + 2 * _RECORD_BYTES)


def _destinations(settings: DataCapture | None) -> dict[str, Destination]:
    """Of each tier that is on."""
    if not settings:
        return {}
    buffers = {}
    if settings.load_balancer.enabled:
        buffers[ACCESS_LOG] = _ACCESS_LOG_BUFFER
    if settings.model_pod.enabled:
        buffers[PAYLOADS] = settings.model_pod.buffer_config
    return {
        tier: Destination(Path(settings.directory, tier), buffer, settings.rotation) for tier, buffer in buffers.items()
    }


def _with_hashes(line: Callable[[], Access], prompt: Prompt, secret: int) -> Access:
    access = line()
    access.prompt = conceal(prompt, access.tenant, secret)
    return access


def _access(record: RequestRecord, ended_at_unix_s: float) -> Access:
    duration_s = record.duration_s or 0.0
    access = Access(
        version=FORMAT_VERSION,
        time=datetime.fromtimestamp(ended_at_unix_s - duration_s, UTC),
        request_id=record.id,
        method=record.method,
        path=record.path,
        model=record.model,
        tenant=record.tenant,
        key_name=record.key_name,
        request_bytes=record.body_bytes,
        trace_id=record.trace.id if record.trace else None,
        client_address=record.source_address,
        session=record.session_hash,
        priority=record.priority,
        streamed=record.streamed,
        status=record.outcome.status if record.outcome else None,
        refusal=record.refusal.reason.code if record.refusal else None,
        pool=record.pool,
        total_seconds=round(duration_s, 6),
    )
    if record.passed:
        access.fell_back_from = record.passed[0].pool
        access.requested_model = record.passed[0].model
    if record.endpoint and (outcome := record.outcome):
        access.endpoint = record.endpoint.address
        access.rank = record.endpoint.rank
        access.side = record.side
        access.complete = outcome.complete
        access.wait_seconds = round(record.waited_s, 6)
        access.first_token_seconds = None if record.ttft_s is None else round(record.ttft_s, 6)
        access.response_bytes = outcome.response_bytes
        access.input_tokens = outcome.usage.input_tokens
        access.cached_tokens = outcome.usage.cached_tokens
        access.output_tokens = outcome.output_tokens if outcome.succeeded else None
    if cost := record.cost:
        access.estimated_input_tokens = cost.estimated_input_tokens
        access.estimated_output_tokens = cost.estimated_output_tokens
    return access
