"""Child processes that end with the block that started them."""

import signal
import socket
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from epp.options import LOOPBACK

STOP_TIMEOUT_S = 15


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])


def exit_on_sigterm() -> None:
    """As on Ctrl-C, so that children are stopped on the way out."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


@contextmanager
def child(command: Sequence[object], **options: Any) -> Iterator["subprocess.Popen[bytes]"]:
    """In a session of its own, so that Ctrl-C reaches only us, and children stop in order."""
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
