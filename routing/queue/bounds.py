"""Who must leave a queue that has passed its bounds."""

from collections.abc import Iterable, Iterator

from routing.config.pool import Queue
from routing.queue.lines import Lines, Waiter


def over_bounds(lines: Lines, queue: Queue, newcomer: Waiter) -> Iterator[Waiter]:
    """For the newcomer's band, and then the whole queue. Each must have left before the next is asked for."""
    bands = lines.bands
    priority = newcomer.ticket.priority
    bound = queue.band_for(priority)
    max_bytes = (bound and bound.max_bytes) or queue.max_bytes
    if newcomer.ticket.request.body_bytes > min(max_bytes, queue.max_bytes):
        yield newcomer  # It would push out everyone else, and still not fit.
    if bound:
        max_requests = bound.max_requests or queue.max_requests
        while (band := bands.get(priority)) and (band.requests > max_requests or band.size_bytes > max_bytes):
            yield _last_in(band.lines.values())
    while lines.requests > queue.max_requests or lines.size_bytes > queue.max_bytes:
        yield _last_in(bands[min(bands)].lines.values())


def last_never_held(lines: Lines) -> Waiter | None:
    """Of the lowest priority. One that the policy held had room once, so it is not turned away for lack of it."""
    for _, band in sorted(lines.bands.items()):
        never_held = [[waiter for waiter in line if not waiter.was_held] for line in band.lines.values()]
        if any(never_held):
            return _last_in(filter(None, never_held))
    return None


def _last_in(lines: Iterable[list[Waiter]]) -> Waiter:
    """The tenant with most in line makes room for the others."""
    return max(lines, key=lambda line: (len(line), line[-1].serial))[-1]
