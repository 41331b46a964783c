"""Turns requests into records as they end. What does not fit is dropped and counted; no request ever waits."""

import asyncio
import hashlib
import random
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from epp.config.capture import Buffer, DataCapture, Payloads
from epp.config.documents import ConfigError
from epp.dataplane.extproc.context import Context
from epp.dataplane.extproc.local_replies import LocalReply, status_of
from epp.discovery.fleet import Fleet
from epp.telemetry.capture.payloads import payload, secrets_in
from epp.telemetry.capture.records import FORMAT_VERSION, Access, CaptureData, Event, EventMetadata
from epp.telemetry.capture.writer import Destination, Writer, make_private
from epp.telemetry.metrics.page import Metrics
from routing.model.request import Outcome, Refusal, Request
from routing.model.reservation import Observer, Reservation, Ticket
from routing.scheduling.pool import PoolSnapshot

ACCESS_LOG, PAYLOADS = "alb", "pod"  # HyperPod's folders.
MAX_HELD_BYTES = 64 * 2**20  # Of the payloads of requests that have not ended.
FLUSH_TIMEOUT_S = 5.0
MAX_TEXT = 256
_ACCESS_LOG_BUFFER = Buffer(batch_size=1000, flush_interval_seconds=1)
_RECORD_BYTES = 1024
# Kept past the size limit, so that a credential which straddles it is still recognised.
_OVERHANG_BYTES = 8192


class Recorder(Observer):
    def __init__(self, context: Context, fleet: Fleet) -> None:
        self._context = context
        self._fleet = fleet
        self._logs_access = False
        self._payloads = Payloads(enabled=False)
        self.writers: dict[str, Writer] = {}
        self.held_bytes = 0
        context.turned_away.append(self._turned_away)
        fleet.before_change.append(self._configure)  # The fleet hears of every reload.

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

    async def _configure(self, snapshots: Mapping[str, PoolSnapshot]) -> None:
        context, settings = self._context, self._context.config.data_capture
        if settings and settings.load_balancer.enabled:
            await self._direct(ACCESS_LOG, settings, _ACCESS_LOG_BUFFER)
        if settings and settings.model_pod.enabled:
            await self._direct(PAYLOADS, settings, settings.model_pod.buffer_config)
        self._payloads = settings.model_pod if settings else Payloads(enabled=False)
        context.open_tap = self._open_tap if self._payloads.enabled else None
        logged, self._logs_access = self._logs_access, bool(settings and settings.load_balancer.enabled)
        if self._logs_access and not logged:
            context.router.observers.append(self)
        elif logged and not self._logs_access:
            context.router.observers.remove(self)

    async def _direct(self, tier: str, settings: DataCapture, buffer: Buffer) -> None:
        destination = Destination(Path(settings.directory, tier), buffer, settings.rotation)
        if tier in self.writers:
            self.writers[tier].redirect(destination)
            return
        if not self._fleet.synced.is_set():  # Later, a bad folder costs records and not the picker.
            try:
                await asyncio.to_thread(make_private, destination.folder)
            except OSError as cause:
                raise ConfigError(
                    f"dataCapture.directory: cannot use {destination.folder}: {cause.strerror}."
                ) from None
        self.writers[tier] = Writer(destination)

    def released(self, reservation: Reservation, outcome: Outcome) -> None:
        if not reservation.shadow:
            self._log(_served(reservation, outcome))

    def refused(self, ticket: Ticket, refusal: Refusal) -> None:
        record = _submitted(ticket)
        record.status, record.refusal = status_of(refusal), refusal.reason.value
        self._log(record)

    def cancelled(self, ticket: Ticket) -> None:
        self._log(_submitted(ticket))

    def _turned_away(self, request: Request, reply: LocalReply) -> None:
        if self._logs_access:
            record = _submitted(Ticket.turned_away(request, time.monotonic()))
            record.status, record.refusal = reply.status, reply.code
            self._log(record)

    def _log(self, record: Access) -> None:
        self.writers[ACCESS_LOG].put(lambda: record, _RECORD_BYTES)

    def _open_tap(self, reservation: Reservation, body: bytes) -> "_Tap | None":
        if random.random() * 100 >= self._payloads.initial_sampling_percentage:
            return None
        tap = _Tap(self, reservation, self._payloads)
        if self._payloads.captures("Input") and tap.hold(len(kept := body[: tap.limit])):
            tap.input = kept
        return tap


@dataclass(slots=True)
class _Tap:
    recorder: Recorder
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
        self.held_bytes += size_bytes
        self.recorder.held_bytes += size_bytes
        if self.recorder.held_bytes > MAX_HELD_BYTES:
            self.recorder.held_bytes -= self.held_bytes
            self.input, self.output, self.held_bytes = None, bytearray(), 0
            self.dropped, self.wants_output = True, False
        return not self.dropped

    def feed(self, chunk: bytes) -> None:
        if self.wants_output and self.hold(len(kept := chunk[: self.limit - len(self.output)])):
            self.output += kept

    def close(self, content_type: str) -> None:
        self.recorder.held_bytes -= self.held_bytes
        writer, headers = self.recorder.writers[PAYLOADS], self.reservation.ticket.request.headers
        if self.dropped:
            writer.dropped["buffer_full"] += 1
            return
        access, settings = _served(self.reservation, self.reservation.outcome or Outcome()), self.settings
        sent, answer = self.input, self.output if self.wants_output else None

        def event() -> Event:
            data, secrets = CaptureData(), secrets_in(headers)
            if sent is not None:
                sent_type = headers.get("content-type", "")[:MAX_TEXT]
                data.endpoint_input = payload("INPUT", sent, sent_type, secrets, settings)
            if answer is not None:
                data.endpoint_output = payload("OUTPUT", bytes(answer), content_type[:MAX_TEXT], secrets, settings)
            return Event(data, EventMetadata(str(uuid.uuid4()), access.time, access.request_id), "0", access)

        writer.put(event, self.held_bytes + sum(map(len, headers.values())) + 2 * _RECORD_BYTES)


def _submitted(ticket: Ticket) -> Access:
    """No header is copied whole, and no query string: either may hold a credential."""
    request, seconds_ago = ticket.request, time.monotonic() - ticket.arrived_at_s
    record = Access(
        version=FORMAT_VERSION,
        time=datetime.fromtimestamp(time.time() - seconds_ago, UTC),
        request_id=request.id[:MAX_TEXT],
        method=request.headers.get(":method", "")[:MAX_TEXT],
        path=request.headers.get(":path", "").partition("?")[0][:MAX_TEXT],
        model=request.model[:MAX_TEXT],
        tenant=request.tenant[:MAX_TEXT],
        request_bytes=request.body_bytes,
        client_address=request.source_address and request.source_address[:MAX_TEXT],
        streamed=request.streamed,
        total_seconds=round(seconds_ago, 6),
        pool=ticket.pool.name if ticket.pool else None,
        priority=ticket.priority,
    )
    if session := request.session or ticket.caller_key:
        record.session = hashlib.sha256(session[:4096].encode(errors="replace")).hexdigest()[:16]
    return record


def _served(reservation: Reservation, outcome: Outcome) -> Access:
    record, arrived_at_s = _submitted(reservation.ticket), reservation.ticket.arrived_at_s
    record.endpoint, record.side = reservation.endpoint.address, reservation.ticket.side
    record.status, record.complete, record.response_bytes = outcome.status, outcome.complete, outcome.response_bytes
    record.wait_seconds = round(reservation.booked_at_s - arrived_at_s, 6)
    if reservation.first_token_at_s is not None:
        record.first_token_seconds = round(reservation.first_token_at_s - arrived_at_s, 6)
    record.input_tokens, record.cached_tokens = outcome.usage.input_tokens, outcome.usage.cached_tokens
    record.output_tokens = outcome.output_tokens if outcome.succeeded else None
    return record
