"""Types of flag for the commands that cyclopts parses."""

import ipaddress
from typing import Annotated, Any

from cyclopts import Parameter, validators

from epp.cli.shared_flags import SharedFlag
from epp.common.errors import ConfigError
from epp.config.model import parse_endpoint
from epp.config.options import LOOPBACK
from routing.model.address import join_address

PortNumber = Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535))]
Repeated = Annotated[tuple[str, ...], Parameter(show_default=False)]
Switch = Annotated[bool, Parameter(negative=(), show_default=False)]


def shared(flag: SharedFlag[Any], more_help: str = "") -> Parameter:
    help = f"{flag.help} {more_help}".strip()
    if flag.choices:  # cyclopts checks those against the field's type.
        return Parameter(flag.name, help=help)
    return Parameter(flag.name, help=help, converter=lambda _, tokens: flag.parse(tokens[0].value))


def shared_repeated(flag: SharedFlag[None]) -> Parameter:
    """For a field that is a tuple."""
    return Parameter(
        flag.name,
        help=flag.help,
        converter=lambda _, tokens: tuple(flag.parse(token.value) for token in tokens),
        negative=(),
        show_default=False,
    )


def shared_port(flag: SharedFlag[int | None]) -> Parameter:
    """For a field whose default is None."""
    return shared(flag, f"Default: {flag.default}, or any free port if that is taken.")


def picker_address(written: str) -> str:
    try:
        url = parse_endpoint(written)
    except ValueError as cause:
        raise ConfigError(f"--picker: {cause}.") from None
    if url.scheme == "https" or url.path:
        raise ConfigError("--picker: give HOST:PORT. --secure-serving says whether the picker serves TLS.")
    return join_address(url.host, url.port)


def listen_ip(host: str, flag: str = "--host") -> str:
    try:
        return LOOPBACK if host == "localhost" else str(ipaddress.ip_address(host.strip("[]")))
    except ValueError:
        raise ConfigError(f"{flag}: {host!r} is not an IP address. Use 0.0.0.0 or :: for every interface.") from None
