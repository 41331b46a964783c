"""The longest stretch for which the event loop did not come round, in CPU time, which other programs do not add to."""

import asyncio
import time

BEAT_S = 0.001  # A stretch may read this much too long.


class Meter:
    def __init__(self) -> None:
        self._longest_loop_s = 0.0
        self._longest_process_s = 0.0
        self._loop_s = time.thread_time()
        self._process_s = time.process_time()
        self._timer = asyncio.get_running_loop().call_later(BEAT_S, self._beat)

    def stop(self) -> dict[str, float]:
        """The second figure shows a thread that held the GIL. It also counts one that ran beside the loop."""
        self._beat()
        self._timer.cancel()
        return {"loop_ms": 1e3 * self._longest_loop_s, "with_threads_ms": 1e3 * self._longest_process_s}

    def _beat(self) -> None:
        loop_s = time.thread_time()
        process_s = time.process_time()
        self._longest_loop_s = max(self._longest_loop_s, loop_s - self._loop_s)
        self._longest_process_s = max(self._longest_process_s, process_s - self._process_s)
        self._loop_s = loop_s
        self._process_s = process_s
        self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(BEAT_S, self._beat)
