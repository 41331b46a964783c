"""Shares the body parser between tenants, by the CPU time that their bodies take.

A scan holds the interpreter even on another thread, so taking turns is not enough: one tenant's scans, back to back,
would still stop every stream. While there are other tenants, a tenant's next body waits until its last is paid for.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from routing.bounded_dict import BoundedDict

LARGE_BODY_BYTES = 2**20  # Reading one takes over a millisecond, which other streams should not wait for.
SHARE = 0.2  # Of a core, for a tenant's small bodies, and again for its large ones.
BURST_S = 0.25  # How long an unused share is saved up.
COMPANY_S = 10.0  # A tenant has the parser to itself once no other has sent a body for this long.
REMEMBERED_LANES = 10_000

Work = Callable[[], Any]
# Is given a function that returns the work's result, or raises its exception.
WhenDone = Callable[[Work], None]
RunAside = Callable[[Work, WhenDone], None]
CallLater = Callable[[float, Callable[[], None]], object]


def _call_later(delay_s: float, callback: Callable[[], None]) -> None:
    asyncio.get_running_loop().call_later(delay_s, callback)


@dataclass(slots=True)
class _Lane:
    """One tenant's large bodies, or its small ones. They are worked on one at a time, in order."""

    is_large: bool
    waiting: deque[tuple[Work, WhenDone]] = field(default_factory=deque)
    paid_at_s: float = float("-inf")
    is_busy: bool = False  # With work, or waiting for `paid_at_s`.


class FairShare:
    def __init__(
        self,
        run_aside: RunAside,
        clock: Callable[[], float] = time.monotonic,
        cpu_clock: Callable[[], float] = time.thread_time,
        call_later: CallLater = _call_later,
    ) -> None:
        self._run_aside = run_aside
        self._clock = clock
        self._cpu_clock = cpu_clock
        self._call_later = call_later
        self._lanes: BoundedDict[tuple[str, bool], _Lane] = BoundedDict(REMEMBERED_LANES)
        self._last_tenant: str | None = None
        self._shared_until_s = float("-inf")

    def is_behind(self, tenant: str, size_bytes: int) -> bool:
        """Whether such a body would wait for the tenant's earlier ones to be paid for."""
        lane = self._lanes.get((tenant, size_bytes > LARGE_BODY_BYTES))
        return lane is not None and lane.paid_at_s > self._clock()

    def schedule(self, tenant: str, size_bytes: int, work: Work, when_done: WhenDone, first: bool = False) -> None:
        """Work on a small body is done before this returns, unless its tenant is behind.

        With `first` it goes ahead of the tenant's other bodies.
        """
        if tenant != self._last_tenant:
            if self._last_tenant is not None:
                self._shared_until_s = self._clock() + COMPANY_S
            self._last_tenant = tenant
        is_large = size_bytes > LARGE_BODY_BYTES
        if not is_large and not self._is_shared():
            when_done(work)
            return
        if not (lane := self._lanes.get((tenant, is_large))):
            self._lanes.remember((tenant, is_large), lane := _Lane(is_large))
        lane.waiting.insert(0 if first else len(lane.waiting), (work, when_done))
        if not lane.is_busy:
            self._advance(lane)

    def _is_shared(self) -> bool:
        return self._clock() < self._shared_until_s

    def _advance(self, lane: _Lane) -> None:
        lane.is_busy = True
        while lane.waiting:
            if (owed_s := lane.paid_at_s - self._clock()) > 0:
                self._call_later(owed_s, partial(self._advance, lane))
                return
            work, when_done = lane.waiting.popleft()
            charged = partial(self._charged, lane, work)
            if lane.is_large:
                self._run_aside(charged, partial(self._done_aside, lane, when_done))
                return
            when_done(charged)
        lane.is_busy = False

    def _done_aside(self, lane: _Lane, when_done: WhenDone, result: Work) -> None:
        when_done(result)
        self._advance(lane)

    def _charged(self, lane: _Lane, work: Work) -> object:
        saved_s = min(BURST_S, self._clock() - lane.paid_at_s)
        began_s = self._cpu_clock()
        try:
            return work()
        finally:
            if self._is_shared():
                # Counted from its end: where CPU is short, the work itself would outlast a wait from its start.
                rest_s = (self._cpu_clock() - began_s) * (1 / SHARE - 1)
                lane.paid_at_s = self._clock() + rest_s - saved_s
