"""Loopback ports that stay free while a server starts, or while it is down on purpose.

Binding to port 0 would not do: once such a port is closed, the kernel may give it to any other process.
"""

import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack

from epp.common.errors import ConfigError
from epp.config.options import LOOPBACK

# Above the ports that browsers block, and below the kernel's ephemeral range. A process claims a block of 100 by
# keeping its first port bound.
_BLOCKS = range(10_100, 29_000, 100)


def free_port() -> int:
    """Never the same port twice, nor one that this function gave to another running process."""
    with _taking:
        if port := next(_ports, None):
            return port
    raise ConfigError(f"no port from {_BLOCKS.start} to {_BLOCKS.stop} is free on {LOOPBACK}.")


def check_free(flag: str, host: str, port: int) -> None:
    """Refuses a port that is taken. Locust would start its run all the same, and vLLM is slow to fail."""
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as cause:
        raise ConfigError(f"{flag}: {cause.strerror}.") from None


def _unused_ports() -> Iterator[int]:
    with ExitStack() as claims:
        for first in _BLOCKS:
            if _binds(claims.enter_context(socket.socket()), first):
                yield from filter(_is_free, range(first + 1, first + _BLOCKS.step))


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        return _binds(probe, port)


def _binds(unbound: socket.socket, port: int) -> bool:
    try:
        unbound.bind((LOOPBACK, port))
    except OSError:
        return False
    return True


_ports = _unused_ports()
_taking = threading.Lock()
