"""Lets periodic tasks share a wake-up. In an idle picker, waking costs more than what they then do."""

import asyncio
import time

_EARLY_S = 0.002  # uvloop rounds to milliseconds, so a task may wake just before its tick.


def until_tick_s(period_s: float) -> float:
    return period_s - (time.monotonic() + _EARLY_S) % period_s + _EARLY_S


async def next_tick(period_s: float) -> None:
    await asyncio.sleep(until_tick_s(period_s))
