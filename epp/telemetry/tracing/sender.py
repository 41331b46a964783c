"""Makes and exports spans on a thread of its own. The event loop only ever appends to a bounded queue.

The SDK's batch processor is not used: it takes finished spans, which the event loop would have to make.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from epp.common.drainer import Drainer
from epp.config.options import Tracing

SPANS_PER_GIL_HOLD = 4

log = logging.getLogger(__name__)


class _Batch(list[ReadableSpan]):
    """Gives up the GIL while the exporter encodes it. Otherwise each turn of the event loop would wait for it."""

    def __iter__(self) -> Iterator[ReadableSpan]:
        for count, span in enumerate(super().__iter__()):
            _pause_now_and_then(count)
            yield span


class Sender:
    def __init__(self, settings: Tracing, exporter: SpanExporter) -> None:
        self._settings = settings
        self._exporter = exporter
        # Only the event loop adds to `queue_full`, and only the thread to the others.
        self.results = {"exported": 0, "export_failed": 0, "queue_full": 0}
        self._queue: deque[Callable[[], ReadableSpan]] = deque()
        self._thread = Drainer("tracing", self._queue, self._send_batch, self._pause_s)

    def start(self) -> None:
        self._thread.start()

    def put(self, make_span: Callable[[], ReadableSpan]) -> None:
        if len(self._queue) >= self._settings.max_queued_spans:
            self.results["queue_full"] += 1
            return
        self._queue.append(make_span)
        if len(self._queue) == self._settings.max_batch_spans:
            self._thread.wake()

    def close(self, timeout_s: float) -> None:
        if not self._thread.stop(timeout_s):
            log.warning("Gave up on the collector, with spans unsent")
        self._exporter.shutdown()

    def _pause_s(self) -> float:
        return self._settings.batch_delay_ms / 1000 if len(self._queue) < self._settings.max_batch_spans else 0

    def _send_batch(self) -> None:
        if count := min(len(self._queue), self._settings.max_batch_spans):
            self.results["exported" if self._export(count) else "export_failed"] += count

    def _export(self, count: int) -> bool:
        try:
            batch = _Batch()
            for make_span in [self._queue.popleft() for _ in range(count)]:
                _pause_now_and_then(len(batch))
                batch.append(make_span())
            return self._exporter.export(batch) is SpanExportResult.SUCCESS
        except Exception:
            log.exception("Could not export spans")
            return False


def _pause_now_and_then(count: int) -> None:
    if count % SPANS_PER_GIL_HOLD == 0:
        time.sleep(1e-6)
