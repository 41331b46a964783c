"""Stops an Envoy through its admin socket, so that no request fails.

Envoy must go before its picker. Otherwise a client that has kept a connection would reach a proxy with nobody to ask.
"""

import asyncio
from contextlib import suppress

import httpx

POLL_S = 0.02
_UNSENT = r"/stats?filter=^http\.public\.downstream_(rq_active|cx_tx_bytes_buffered)$"


class EnvoyAdmin:
    def __init__(self, socket_path: str) -> None:
        self.has_quit = False
        self._socket_path = socket_path

    async def until_live(self) -> None:
        while not (await self._ask("/ready")).startswith("LIVE"):
            await asyncio.sleep(POLL_S)

    async def stop(self, delay_s: float) -> None:
        """Takes new connections for `delay_s` more, and ends Envoy once its last reply has left."""
        await self._ask("/healthcheck/fail", "POST")  # From here on, each response tells its client to reconnect.
        await asyncio.sleep(delay_s)
        await self._ask("/drain_listeners", "POST")
        await self.until_idle()
        self.has_quit = True
        await self._ask("/quitquitquit", "POST")

    async def until_idle(self) -> None:
        """The end of a reply that has left the picker may not have reached its client yet."""
        while any(not line.endswith(" 0") for line in (await self._ask(_UNSENT)).splitlines()):
            await asyncio.sleep(POLL_S)

    async def _ask(self, path: str, method: str = "GET") -> str:
        """Empty while Envoy is not there to answer."""
        transport = httpx.AsyncHTTPTransport(uds=self._socket_path, verify=False)
        with suppress(httpx.TransportError):
            async with httpx.AsyncClient(transport=transport, base_url="http://envoy", trust_env=False) as client:
                return (await client.request(method, path)).text
        return ""
