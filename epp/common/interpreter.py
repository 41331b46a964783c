"""Sets up CPython for a process in which every pause stalls every stream."""

import asyncio
import gc
import sys
from collections.abc import Callable

from epp.common.ticks import next_tick

COLLECT_EVERY_S = 0.2
WEIGH_EVERY_S = 60
# Of the heap since the last full collection. That reads every table, and finds little: requests leave no cycles behind.
GROWTH_WHEN_IDLE = 1.25
GROWTH_WHEN_BUSY = 4
_NEVER = 2**31 - 1


def tune() -> None:
    gc.freeze()
    gc.set_threshold(2000, 1, _NEVER)
    # glibc keeps twice its largest freed block (32 MiB at most) for reuse. Freeing one now spares large bodies
    # the page faults of fresh memory, a third of their cost.
    bytes(31 * 2**20)
    # How long the event loop waits for a thread to let go of the interpreter. Python's default is 5 ms.
    sys.setswitchinterval(0.0005)


async def collect_young_garbage() -> None:
    """Python collects only when objects grow in number. As a full table turns over, all of it would become young."""
    while True:
        await next_tick(COLLECT_EVERY_S)
        gc.collect(1)


async def collect_old_garbage(is_idle: Callable[[], bool], every_s: float = WEIGH_EVERY_S) -> None:
    blocks = sys.getallocatedblocks()
    while True:
        await asyncio.sleep(every_s)
        if sys.getallocatedblocks() > blocks * (GROWTH_WHEN_IDLE if is_idle() else GROWTH_WHEN_BUSY):
            gc.collect()
            blocks = sys.getallocatedblocks()
