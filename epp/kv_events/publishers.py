"""Where an endpoint publishes its KV events. Whatever an engine says, only its own host is ever connected to."""

from typing import NamedTuple
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from epp.config.scrape import KvEvents
from epp.upstream.client import RequestFailed, ask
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
    endpoint_port_base: int
    endpoint_host: str = "*"
    dp_size: int = 1
    replay_endpoint_port_base: int | None = None


class _SglangInfo(Struct):
    kv_events: _SglangSource


def configured(settings: KvEvents, host: str, rank: int) -> Publisher:
    """Each data-parallel rank adds its number to the ports."""
    return _publisher(host, settings.port, settings.replay_port, rank)


async def asked(server: Server, endpoint: EndpointView, settings: KvEvents) -> Publisher:
    """Raises RequestFailed if the engine gave no answer."""
    try:
        if page := await _page(server, "/kv_event_sources"):
            publisher = _of_vllm(msgspec.json.decode(page, type=dict[int, _VllmSource]), endpoint)
        else:
            page = await _page(server, "/server_info")
            publisher = _of_sglang(msgspec.json.decode(page, type=_SglangInfo).kv_events, endpoint)
    except (msgspec.DecodeError, ValueError, RecursionError):
        raise NoPublisher from None
    if settings.replay_port:
        return _publisher(endpoint.host, publisher.port, settings.replay_port + (endpoint.rank or 0))
    return publisher


async def _page(server: Server, path: str) -> bytes:
    """Empty if the engine has no such page."""
    answer = await ask(server, path)
    if answer.status >= 500:
        raise RequestFailed(f"the answer was {answer.status}")
    return answer.body if answer.status == 200 else b""


def _of_vllm(by_rank: dict[int, _VllmSource], endpoint: EndpointView) -> Publisher:
    """Its addresses have the rank added already."""
    _require_one_cache(endpoint, len(by_rank))
    source = next(iter(by_rank.values()), None) if endpoint.rank is None else by_rank.get(endpoint.rank)
    if not source:
        raise NoPublisher
    port = _bound_port(source.endpoint, endpoint.host)
    return _publisher(endpoint.host, port, _own_port(source.replay_endpoint or "", endpoint.host))


def _of_sglang(source: _SglangSource, endpoint: EndpointView) -> Publisher:
    _require_one_cache(endpoint, source.dp_size)
    port = _bound_port(f"tcp://{source.endpoint_host}:{source.endpoint_port_base}", endpoint.host)
    return _publisher(endpoint.host, port, source.replay_endpoint_port_base, endpoint.rank or 0)


def _require_one_cache(endpoint: EndpointView, ranks: int) -> None:
    if endpoint.rank is None and ranks > 1:
        raise NoPublisher("its data-parallel ranks have a cache each, and are routed to as one endpoint")


def _bound_port(address: str, host: str) -> int:
    """An engine connects out to an address that is not its own."""
    if not (port := _own_port(address, host)):
        raise NoPublisher(f"it sends them to {address[:100]!r}. If that is this picker, set `kvEvents.listen`")
    return port


def _own_port(address: str, host: str) -> int | None:
    url = urlsplit(address)
    return url.port if url.scheme == "tcp" and url.hostname in (host, *_EVERY_INTERFACE) else None


def _publisher(host: str, port: int | None, replay_port: int | None, rank: int = 0) -> Publisher:
    if not port or port + rank not in _PORTS:
        raise NoPublisher
    return Publisher(host, port + rank, replay_port + rank if replay_port and replay_port + rank in _PORTS else None)
