"""Child processes that never outlive their test, and waiting without fixed sleeps."""

import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

EPP = [sys.executable, "-m", "epp"]


def until(condition, timeout_s=30):
    """Polls until `condition()` is true, and returns that. A connection that fails means "not yet"."""
    deadline_s = time.monotonic() + timeout_s
    while time.monotonic() < deadline_s:
        with suppress(ConnectionError, httpx.TransportError):
            if result := condition():
                return result
        time.sleep(0.05)
    result = condition()
    assert result, f"still {result!r} after {timeout_s} s"
    return result


@contextmanager
def in_a_loop(action, threads=1, pause_s=0.02):
    """Yields the results so far. On leaving, waits for the calls under way, and raises what any call raised."""
    results, stop = [], threading.Event()

    def repeat():
        while not stop.wait(pause_s):
            results.append(action())

    with ThreadPoolExecutor(threads) as pool:
        loops = [pool.submit(repeat) for _ in range(threads)]
        try:
            yield results
        finally:
            stop.set()
        for loop in loops:
            loop.result()


def listens(port, host="127.0.0.1"):
    with suppress(ConnectionError), socket.create_connection((host, port), timeout=5):
        return True
    return False


class Process(subprocess.Popen):
    def __init__(self, command, log, **options):
        self._log = Path(log.name)
        super().__init__([str(part) for part in command], stdout=log, stderr=log, stdin=subprocess.DEVNULL, **options)

    @property
    def output(self):
        """Standard output and error so far."""
        return self._log.read_text(errors="replace")

    def until(self, condition, timeout_s=60):
        """Like `until`, but gives up as soon as the process has ended."""

        def checked():
            assert self.poll() is None, f"exited with {self.returncode}:\n{self.output}"
            return condition()

        return until(checked, timeout_s)


@contextmanager
def running(command, quiet=False, env=None, **options):
    """Kills the process and its children on leaving, and prints its output, which pytest shows for a failure."""
    with (
        tempfile.NamedTemporaryFile(suffix=".log") as log,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,  # What is killed cannot tidy up.
    ):
        process = Process(command, log, env={**(os.environ if env is None else env), "TMPDIR": scratch}, **options)
        try:
            yield process
        finally:
            if process.poll() is None:
                children = psutil.Process(process.pid).children(recursive=True)
                process.kill()
                for child in children:
                    with suppress(psutil.NoSuchProcess):
                        child.kill()
            process.wait()
            if not quiet:
                print(f"--- {' '.join(process.args)[:200]}\n{process.output[-8000:]}")
