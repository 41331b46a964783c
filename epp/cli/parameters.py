"""Kinds of flag that the gateway's commands share."""

import ipaddress
from typing import Annotated

from cyclopts import Parameter, validators

from epp.config.documents import ConfigError
from epp.config.model import parse_endpoint
from epp.config.options import LOOPBACK
from routing.config.schema import Duration
from routing.model.address import join_address

PortNumber = Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535))]
Repeated = Annotated[tuple[str, ...], Parameter(show_default=False)]
Switch = Annotated[bool, Parameter(negative=(), show_default=False)]
Time = Annotated[float, Parameter(converter=lambda _, tokens: Duration.parse(tokens[0].value))]


def picker_address(written: str) -> str:
    try:
        return join_address(*parse_endpoint(written))
    except ValueError as cause:
        raise ConfigError(f"--picker: {cause}.") from None


def listen_ip(host: str) -> str:
    try:
        return LOOPBACK if host == "localhost" else str(ipaddress.ip_address(host.strip("[]")))
    except ValueError:
        raise ConfigError(f"--host: {host!r} is not an IP address. Use 0.0.0.0 or :: for every interface.") from None
