"""A thread that empties a queue now and then, and once more when it is stopped."""

import threading
from collections.abc import Callable, Sized


class Drainer:
    def __init__(self, name: str, queue: Sized, drain: Callable[[], None], pause_s: Callable[[], float]) -> None:
        """`drain` is called after each pause, which `wake` cuts short."""
        self._queue = queue
        self._drain = drain
        self._pause_s = pause_s
        self._woken = threading.Event()
        self._stopping = False
        self._finish: Callable[[], None] | None = None
        # A daemon, so that a write that never returns cannot keep the process alive.
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def stop(self, timeout_s: float, finish: Callable[[], None] | None = None) -> bool:
        """Whether the thread emptied the queue, and then ran `finish`, in time."""
        self._finish = finish
        self._stopping = True
        self._woken.set()
        self._thread.join(timeout_s)
        return not self._thread.is_alive()

    def _run(self) -> None:
        while not self._stopping or len(self._queue):
            if not self._stopping:
                self._woken.wait(self._pause_s())
                self._woken.clear()
            self._drain()
        if self._finish:
            self._finish()
