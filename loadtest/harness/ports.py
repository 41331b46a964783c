"""Loopback ports that stay free while a server starts, or while it is down on purpose.

The kernel's own choice would not do: it gives a port that was let go to whoever asks next.
"""

import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack

from epp.common.errors import ConfigError
from epp.config.options import LOOPBACK

# Above those that browsers refuse, and below those that the kernel gives out. Holding a block's first port claims it.
_BLOCKS = range(10_100, 29_000, 100)


def free_port() -> int:
    """Never the same one twice, nor one that another live process got here."""
    with _taking:
        if port := next(_ports, None):
            return port
    raise ConfigError(f"no port from {_BLOCKS.start} to {_BLOCKS.stop} is free on {LOOPBACK}.")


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


_ports, _taking = _unused_ports(), threading.Lock()
