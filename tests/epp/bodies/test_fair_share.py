"""One tenant's costly bodies leave the parser to the others."""

import heapq
from collections import Counter
from itertools import count

import pytest

from epp.dataplane.bodies.fair_share import COMPANY_S, LARGE_BODY_BYTES, SHARE, FairShare


class Core:
    """One interpreter: work on any thread moves the one clock."""

    def __init__(self, slowdown=1):
        self._slowdown = slowdown  # Other processes have the core for the rest of the time.
        self.now_s = 0.0
        self.spent_s = Counter()
        self._due = []
        self._order = count()
        self.shares = FairShare(self._run_aside, lambda: self.now_s, self.spent_s.total, self._call_later)

    def _call_later(self, delay_s, callback):
        heapq.heappush(self._due, (self.now_s + delay_s, next(self._order), callback))

    def _run_aside(self, work, when_done):
        self._call_later(0, lambda: when_done(work))

    def keep_sending(self, tenant, size_bytes, cost_s, pause_s=0, until_s=1e9):
        def work():
            self.now_s += self._slowdown * cost_s
            self.spent_s[tenant] += cost_s

        def done(result):
            result()
            if self.now_s < until_s:
                self._call_later(pause_s, send)

        def send():
            self.shares.schedule(tenant, size_bytes, work, done)

        self._call_later(0, send)

    def run(self, seconds):
        self.spent_s.clear()
        end_s = self.now_s + seconds
        while self.now_s < end_s:
            at_s, _, callback = heapq.heappop(self._due)
            self.now_s = max(self.now_s, at_s)
            callback()
        return {tenant: spent_s / seconds for tenant, spent_s in self.spent_s.items()}


@pytest.mark.parametrize("size_bytes", [LARGE_BODY_BYTES, 9 * LARGE_BODY_BYTES])
def test_a_tenant_with_costly_bodies_gets_its_share_and_all_once_it_is_alone(size_bytes):
    core = Core()
    core.keep_sending("light", 1000, cost_s=0.0001, pause_s=0.0099, until_s=30)
    for _ in range(8):
        core.keep_sending("heavy", size_bytes, cost_s=0.1)
    shares = core.run(30)
    assert shares["heavy"] == pytest.approx(SHARE, rel=0.1)
    assert shares["light"] > 0.7 * 0.01
    assert not core.shares.is_behind("light", 1000)
    core.run(COMPANY_S + 2)
    assert core.run(10)["heavy"] > 0.95


def test_a_picker_that_gets_only_a_tenants_share_of_a_core_still_keeps_time_for_the_others():
    core = Core(slowdown=1 / SHARE)
    core.keep_sending("light", 1000, cost_s=0.0001, pause_s=0.01)
    core.keep_sending("heavy", 9 * LARGE_BODY_BYTES, cost_s=0.1)
    assert core.run(30)["heavy"] < 0.6 * SHARE
