"""The public port's certificate. Envoy is handed each renewal, once the key beside it fits."""

import asyncio
import ssl
from pathlib import Path

from epp.common.errors import ConfigError
from epp.config.watched_file import WatchedFile
from epp.gateway.xds import XdsServer
from epp.proxies.messages import Json, inline, tls_certificate, typed
from epp.upstream.credentials import read_key_pair


class Certificate:
    def __init__(self, chain: Path, key: Path) -> None:
        """Raises ConfigError unless the two make a pair."""
        self._chain = chain.absolute()
        self._key = key.absolute()
        self._files = [WatchedFile(path, self._read_secret) for path in (chain, key)]

    def publish(self, xds: XdsServer) -> None:
        xds.publish("secrets", [self._files[0].value])

    async def check_accepted(self, xds: XdsServer) -> None:
        """Envoy is stricter than `ssl`, and starts even with a certificate that it has rejected."""
        if await xds.is_rejected("secrets"):
            raise ConfigError(f"Envoy rejected {self._chain}. Its own message, above, says why.")

    async def follow(self, xds: XdsServer) -> None:
        async def renew(file: WatchedFile[Json]) -> None:
            async for secret in file.changes():
                xds.publish("secrets", [secret])

        await asyncio.gather(*map(renew, self._files))

    def _read_secret(self, _changed: bytes) -> Json:
        pair = read_key_pair(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), self._chain, self._key)
        # Given a file's name instead, Envoy would watch it with inotify.
        certificate = tls_certificate(inline(pair.chain), inline(pair.key))
        return typed("extensions.transport_sockets.tls.v3.Secret", name="public", tls_certificate=certificate)
