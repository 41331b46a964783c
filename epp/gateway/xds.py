"""Serves Envoy its clusters, routes and secret, by the REST form of xDS.

Envoy asks again right after each answer, and names the version that it has accepted. That request is held until there
is a newer one, so a change reaches Envoy at once and nothing runs in between.
"""

import asyncio
from dataclasses import dataclass, field
from typing import Literal

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from epp.proxies.messages import Json, members

# Envoy must have one subscription for each, so `endpoints` can serve one EDS cluster only.
Kind = Literal["clusters", "endpoints", "routes", "secrets"]

_CLUSTER = "_xds"  # No pool can have this name.
CONFIG_SOURCE = {
    "api_config_source": {
        "api_type": "REST",
        "transport_api_version": "V3",
        "cluster_names": [_CLUSTER],
        "refresh_delay": "0.001s",
        "request_timeout": "31536000s",  # A year, since Envoy does not accept 0 for none.
    }
}


def xds_cluster(socket_path: str) -> Json:
    return {"name": _CLUSTER, "load_assignment": members(_CLUSTER, [{"pipe": {"path": socket_path}}])}


class _DiscoveryRequest(msgspec.Struct):
    version_info: str = ""


@dataclass(slots=True)
class _Version:
    """All resources of one kind, from one change to the next."""

    number: int
    resources: list[Json]
    sent: bool = False
    accepted: bool = False
    judged: asyncio.Event = field(default_factory=asyncio.Event)
    replaced: asyncio.Event = field(default_factory=asyncio.Event)


class XdsServer:
    """An ASGI application, for one Envoy."""

    def __init__(self) -> None:
        self._latest: dict[str, _Version] = {}
        self._subscribed: set[str] = set()

    def publish(self, kind: Kind, resources: list[Json]) -> None:
        """Each kind that Envoy will ask for must be published before Envoy starts."""
        earlier = self._latest.get(kind)
        if earlier is None:
            self._latest[kind] = _Version(1, resources)
        elif earlier.resources != resources:
            self._latest[kind] = _Version(earlier.number + 1, resources)
            earlier.replaced.set()
            earlier.judged.set()

    async def is_rejected(self, kind: Kind) -> bool:
        """Waits for Envoy to take or reject the latest. An Envoy that has not asked yet will get it when it does."""
        while kind in self._subscribed:
            version = self._latest[kind]
            await version.judged.wait()
            if version is self._latest[kind]:
                return not version.accepted
        return False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self._answer(Request(scope, receive))
        await response(scope, receive, send)

    async def _answer(self, request: Request) -> Response:
        kind = request.scope["path"].removeprefix("/v3/discovery:")
        if kind not in self._latest:
            return Response("There are no such resources.", 404)
        try:
            asked = msgspec.json.decode(await request.body(), type=_DiscoveryRequest)
        except (ValueError, RecursionError) as cause:
            return Response(f"This is no DiscoveryRequest: {cause}", 400)
        self._subscribed.add(kind)
        version = self._latest[kind]
        if version.sent:
            version.accepted = asked.version_info == str(version.number)
            version.judged.set()
            await _until_set_or_disconnected(version.replaced, request.receive)
            version = self._latest[kind]
        version.sent = True
        answer = msgspec.json.encode({"version_info": str(version.number), "resources": version.resources})
        return Response(answer, media_type="application/json")


async def _until_set_or_disconnected(event: asyncio.Event, receive: Receive) -> None:
    either = [asyncio.ensure_future(event.wait()), asyncio.ensure_future(receive())]
    try:
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for waiting in either:
            waiting.cancel()
