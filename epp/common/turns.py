"""Long work, done in short turns so that it pauses no stream."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator
from time import perf_counter
from typing import TypeVar

TURN_S = 0.001

T = TypeVar("T")


def in_turns(items: Iterable[T]) -> AsyncIterator[T]:
    """Gives the items as they are now. Requests and reloads may come between any two of them."""
    return steps_in_turns(iter(list(items)))


async def steps_in_turns(steps: Iterator[T]) -> AsyncIterator[T]:
    """The time that `steps` takes to give each item counts too."""
    ends_at_s = perf_counter() + TURN_S
    for item in steps:
        yield item
        if perf_counter() >= ends_at_s:
            await asyncio.sleep(0)
            ends_at_s = perf_counter() + TURN_S
