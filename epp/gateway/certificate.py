"""The public port's certificate. Envoy is handed each renewal, once the key beside it fits."""

import asyncio
import ssl
from pathlib import Path

from epp.common.errors import ConfigError
from epp.config.documents import read_text
from epp.config.watched_file import WatchedFile
from epp.gateway.xds import XdsServer
from epp.proxies.messages import Json, typed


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
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self._chain, self._key, password="")
        except OSError as cause:
            raise ConfigError(
                f"{self._chain} and {self._key} are not a PEM certificate and its unencrypted key: {cause.strerror}."
            ) from None
        # Given a file's name instead, Envoy would watch it with inotify.
        pair = {
            "certificate_chain": {"inline_string": read_text(self._chain)},
            "private_key": {"inline_string": read_text(self._key)},
        }
        return typed("extensions.transport_sockets.tls.v3.Secret", name="public", tls_certificate=pair)
