"""Listening sockets, with errors that say what to change."""

import errno
import socket

from epp.common.errors import ConfigError
from routing.model.address import join_address

BACKLOG = 4096


def listen(host: str, port: int, flag: str) -> socket.socket:
    """An empty host means every interface, IPv4 and IPv6. `flag` is how the user would choose another port."""
    both = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=BACKLOG, dualstack_ipv6=both)
    except (OSError, OverflowError) as cause:
        problem = {
            errno.EADDRINUSE: f"the port is in use. Stop what is using it, or choose another with {flag}",
            errno.EACCES: f"this user may not open that port. Choose one above 1023 with {flag}",
            errno.EADDRNOTAVAIL: "this machine does not have that address",
        }.get(getattr(cause, "errno", 0), cause)
        raise ConfigError(f"Cannot listen on {join_address(host or '::', port)}: {problem}.") from None
