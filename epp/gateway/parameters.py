"""Kinds of flag that the gateway's commands share."""

import ipaddress
from typing import Annotated

from cyclopts import Parameter, validators

from epp.documents import ConfigError
from epp.options import LOOPBACK

PortNumber = Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535))]
Repeated = Annotated[tuple[str, ...], Parameter(show_default=False)]
Switch = Annotated[bool, Parameter(negative=(), show_default=False)]


def listen_ip(host: str) -> str:
    try:
        return LOOPBACK if host == "localhost" else str(ipaddress.ip_address(host.strip("[]")))
    except ValueError:
        raise ConfigError(f"--host: {host!r} is not an IP address. Use 0.0.0.0 or :: for every interface.") from None
