"""Each target draws one case from a random source, and raises if a parser gets it wrong."""

import logging
from collections.abc import Callable
from random import Random

from loadtest.fuzz import bodies, documents, headers, histories, kv_events, metric_lines, wire

TARGETS: dict[str, Callable[[Random], None]] = {
    "lane": wire.lane,
    "frames": wire.broken_frames,
    "chunks": wire.chunks,
    "uploads": wire.uploads,
    "requests": bodies.requests,
    "histories": histories.conversation,
    "rewrite": bodies.rewrite,
    "responses": bodies.responses,
    "metrics": metric_lines.metrics,
    "compressed": wire.compressed,
    "usage-options": bodies.usage_options,
    "usage-events": bodies.usage_events,
    "kv-batches": kv_events.batches,
    "kv-tracking": kv_events.tracking,
    "traceparent": headers.traceparent,
    "times": headers.times,
    "model-lists": documents.model_lists,
    "drains": documents.drains,
    "databases": documents.databases,
    "urls": documents.endpoint_urls,
    "xds": documents.xds_requests,
}


class _Reraise(logging.Handler):
    """Routing logs a fault in a policy, and goes on."""

    def emit(self, record: logging.LogRecord) -> None:
        raise AssertionError(record.getMessage())


def run_case(target: str, seed: int) -> None:
    routing_log = logging.getLogger("routing")
    routing_log.addHandler(handler := _Reraise(logging.ERROR))
    try:
        TARGETS[target](Random(seed))
    except Exception as failure:
        failure.add_note(f"Replay it with: python -m loadtest.fuzz {target} --seed {seed} --seconds 0")
        raise
    finally:
        routing_log.removeHandler(handler)
