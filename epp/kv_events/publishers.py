"""Where an endpoint publishes its KV events. Whatever an engine says, only its own host is ever connected to."""

from typing import NamedTuple
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from epp.config.kv_events import KvEvents
from epp.upstream.client import ask
from epp.upstream.server import Server
from routing.model.address import join_address
from routing.model.views import EndpointView

_EVERY_INTERFACE = ("*", "::", "0.0.0.0")
_PORTS = range(1, 2**16)


class Publisher(NamedTuple):
    host: str
    port: int
    replay_port: int | None = None

    @property
    def address(self) -> str:
        return join_address(self.host, self.port)


class NoPublisher(Exception):
    """The engine has answered, and there is nothing to connect to. Any message says what the user could change."""


class _VllmSource(Struct):
    endpoint: str
    replay_endpoint: str | None = None


class _SglangSource(Struct):
    endpoint_port_base: int | None = None
    replay_endpoint_port_base: int | None = None


class _SglangInfo(Struct):
    kv_events: _SglangSource | None = None


def configured(settings: KvEvents, host: str, rank: int) -> Publisher:
    """Each data-parallel rank adds its number to the ports."""
    return _publisher(host, settings.port, settings.replay_port, rank)


async def asked(server: Server, endpoint: EndpointView, settings: KvEvents) -> Publisher:
    """Raises RequestFailed if the engine gave no answer."""
    try:
        if (answer := await ask(server, "/kv_event_sources")).status == 200:
            publisher = _of_vllm(msgspec.json.decode(answer.body, type=dict[int, _VllmSource]), endpoint)
        elif (answer := await ask(server, "/server_info")).status == 200:
            source = msgspec.json.decode(answer.body, type=_SglangInfo).kv_events or _SglangSource()
            ports = source.endpoint_port_base, source.replay_endpoint_port_base
            publisher = _publisher(endpoint.host, *ports, endpoint.rank or 0)
        else:
            raise NoPublisher
    except (msgspec.DecodeError, ValueError, RecursionError):
        raise NoPublisher from None
    if settings.replay_port:
        return _publisher(endpoint.host, publisher.port, settings.replay_port + (endpoint.rank or 0))
    return publisher


def _of_vllm(by_rank: dict[int, _VllmSource], endpoint: EndpointView) -> Publisher:
    """Its addresses have the rank added already."""
    if endpoint.rank is None and len(by_rank) > 1:
        raise NoPublisher("its data-parallel ranks have a cache each, and are routed to as one endpoint")
    source = next(iter(by_rank.values()), None) if endpoint.rank is None else by_rank.get(endpoint.rank)
    if not source:
        raise NoPublisher
    if not (port := _own_port(source.endpoint, endpoint.host)):
        raise NoPublisher(f"it sends them to {source.endpoint[:100]!r}. If that is this picker, set `kvEvents.listen`")
    return _publisher(endpoint.host, port, _own_port(source.replay_endpoint or "", endpoint.host))


def _own_port(address: str, host: str) -> int | None:
    url = urlsplit(address)
    return url.port if url.scheme == "tcp" and url.hostname in (host, *_EVERY_INTERFACE) else None


def _publisher(host: str, port: int | None, replay_port: int | None, rank: int = 0) -> Publisher:
    if not port or port + rank not in _PORTS:
        raise NoPublisher
    return Publisher(host, port + rank, replay_port + rank if replay_port and replay_port + rank in _PORTS else None)
