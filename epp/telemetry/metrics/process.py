"""The picker's own health."""

import asyncio
import time
from collections import deque
from functools import cache
from importlib.metadata import version
from typing import TYPE_CHECKING

from epp.common.ticks import until_tick_s
from epp.dataplane.extproc.events import Events
from epp.dataplane.extproc.upload import BodyBudget
from epp.telemetry.metrics.page import Metrics

if TYPE_CHECKING:
    import psutil

LAG_TICK_S = 0.1
LAG_WINDOW_S = 60  # Longer than a scrape interval, so that no stall goes unseen.


class LoopLag:
    def __init__(self) -> None:
        self._lags_s = deque([0.0], maxlen=int(LAG_WINDOW_S / LAG_TICK_S))

    def worst_s(self) -> float:
        return max(self._lags_s)

    async def run(self) -> None:
        while True:
            delay_s = until_tick_s(LAG_TICK_S)
            due_s = time.monotonic() + delay_s
            await asyncio.sleep(delay_s)
            self._lags_s.append(max(0, time.monotonic() - due_s))


def publish_process(metrics: Metrics, events: Events, budget: BodyBudget, lag: LoopLag) -> None:
    metrics.load_first(_process)
    build = {("", version("inference-picker")): 1}
    metrics.gauge("llm_d_epp_info", "The picker's version.", build.items, ("commit", "build_ref"))
    metrics.gauge("epp_loop_lag_seconds", "The longest that the event loop ran late in the last minute.", lag.worst_s)
    metrics.gauge("epp_open_streams", "Open ext-proc streams.", lambda: events.open_streams)
    metrics.gauge("epp_buffered_bytes", "Request bodies held in memory.", lambda: budget.buffered_bytes)
    metrics.counter("process_cpu_seconds_total", "User and system CPU time.", time.process_time)
    metrics.gauge("process_resident_memory_bytes", "Resident memory.", lambda: _process().memory_info().rss)
    metrics.gauge(
        "process_start_time_seconds", "When the process started, in Unix time.", lambda: _process().create_time()
    )


@cache
def _process() -> "psutil.Process":
    import psutil

    return psutil.Process()
