"""Which sites' pages may use the models from a browser while there are no API keys."""

import re

from routing.config.schema import Settings

ANY_ORIGIN = "*"
# Python and Envoy both match it. Any scheme will do, since apps' web views have their own: tauri://localhost.
LOOPBACK_ORIGINS = r"[a-z]+://(([a-z0-9-]+\.)*localhost|127(\.[0-9]+){3}|\[::1\])(:[0-9]+)?"
_ORIGIN = re.compile(r"(?P<scheme>[a-z][a-z0-9+.-]*)://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?")
_USUAL_PORTS = {"http": ":80", "https": ":443"}


def parse_origin(written: str) -> str:
    """As a browser would send it."""
    origin = written.strip().lower().removesuffix("/")
    if origin == ANY_ORIGIN:
        return origin
    if not (match := _ORIGIN.fullmatch(origin)):
        raise ValueError(
            f"{written!r} is not an origin. Write it like https://chat.example or http://10.0.0.7:3000, "
            "in ASCII and with no path or wildcard, or write '*' for all"
        )
    return origin.removesuffix(_USUAL_PORTS.get(match["scheme"], ""))


class Cors(Settings, frozen=True):
    allow_origins: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for origin in self.allow_origins:
            parse_origin(origin)

    @property
    def origins(self) -> frozenset[str]:
        return frozenset(map(parse_origin, self.allow_origins))
