"""Child processes that end with the block that started them."""

import multiprocessing
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any

import psutil

STOP_TIMEOUT_S = 15


def exit_on_sigterm() -> None:
    """Makes SIGTERM raise KeyboardInterrupt, so that children are stopped on the way out."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


@contextmanager
def child(command: Sequence[object], **options: Any) -> Iterator["subprocess.Popen[bytes]"]:
    """Starts it in a session of its own, so that Ctrl-C reaches only this process, which stops children in order."""
    arguments = [str(part) for part in command]
    with subprocess.Popen(arguments, stdin=subprocess.DEVNULL, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(STOP_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                process.kill()


def cpu_clock(processes: Iterable[psutil.Process]) -> Callable[[], float]:
    """Linux's clock of a process, as `clock_getcpuclockid` names it. /proc counts only in hundredths of a second."""
    clocks = [(~process.pid << 3) | 2 for process in processes]
    return lambda: sum(map(time.clock_gettime, clocks))


@contextmanager
def worker_pool() -> Iterator[Executor]:
    """A process for each core. Leaving drops the work that has not begun."""
    workers = ProcessPoolExecutor(initializer=_end_with_parent)
    try:
        yield workers
    finally:
        workers.shutdown(cancel_futures=True)


def _end_with_parent() -> None:
    """Left to itself, a worker prints a traceback on Ctrl-C, and waits for ever once its parent is killed."""

    def watch() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=watch, daemon=True).start()
