"""One spelling for each endpoint address, so that addresses compare as strings."""

import ipaddress
import re
from functools import lru_cache
from typing import NamedTuple

_IPV6 = r"[0-9A-Fa-f]*:[0-9A-Fa-f:.]+(?:%[A-Za-z0-9_.-]+)?"  # Perhaps with its interface.
REMEMBERED_ADDRESSES = 16_384  # Each change to a pool goes over all of its endpoints.
_HOST_AND_PORT = re.compile(rf"(?:\[(?P<ipv6>{_IPV6})\]|(?P<host>[A-Za-z0-9_][A-Za-z0-9_.-]*)):(?P<port>[0-9]{{1,5}})")


class BaseUrl(NamedTuple):
    """An endpoint as it was listed, before its name was resolved."""

    scheme: str  # Empty if it was listed as an address.
    host: str
    port: int
    path: str  # With no `/` at the end.


def join_address(host: str, port: int) -> str:
    return f"[{ipaddress.IPv6Address(host)}]:{port}" if ":" in host else f"{host.lower()}:{port}"


@lru_cache(maxsize=REMEMBERED_ADDRESSES)
def split_address(address: str) -> tuple[str, int]:
    match = _HOST_AND_PORT.fullmatch(address)
    if not match or not 0 < int(match["port"]) < 2**16:
        raise ValueError(f"{address!r} is not an address. Write it like 10.0.0.1:8000, [fd00::1]:8000 or vllm-0:8000")
    return match["ipv6"] or match["host"], int(match["port"])


@lru_cache(maxsize=REMEMBERED_ADDRESSES)
def is_ip(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def canonical(text: str) -> str:
    """An address or a bare IP from a request, spelled as we do. What is neither will match no endpoint."""
    return _canonical(text.strip()[:300])


@lru_cache(maxsize=4096)
def _canonical(text: str) -> str:
    try:
        if _HOST_AND_PORT.fullmatch(text):
            return join_address(*split_address(text))
        return str(ipaddress.ip_address(text.strip("[]")))
    except ValueError:
        return text
