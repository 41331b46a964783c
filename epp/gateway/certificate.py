"""The public port's certificate. Envoy is handed each renewal, once the key beside it fits."""

import asyncio
import ssl
from pathlib import Path

from epp.common.errors import ConfigError
from epp.config.documents import read_text
from epp.config.watched_file import WatchedFile
from epp.gateway.envoy_process import EnvoyProcess
from epp.proxies.messages import typed

SECRET_FILE = "certificate.json"


class Certificate:
    def __init__(self, chain: Path, key: Path) -> None:
        """Raises ConfigError unless the two make a pair."""
        self._chain, self._key = chain.absolute(), key.absolute()
        self._files = [WatchedFile(path, self._checked_chain) for path in (chain, key)]

    async def hand_to(self, envoy: EnvoyProcess) -> None:
        await self._write(envoy, self._files[0].value)

    async def check_taken_by(self, envoy: EnvoyProcess) -> None:
        """Envoy is stricter than `ssl`, and starts even with a certificate that it has rejected."""
        if "update_rejected" in await envoy.ask(r"/stats?usedonly&filter=^sds\..*update_rejected$"):
            raise ConfigError(f"Envoy rejected {self._chain}. Its own message, above, says why.")

    async def follow(self, envoy: EnvoyProcess) -> None:
        async def renew(file: WatchedFile[str]) -> None:
            async for chain in file.changes():
                await self._write(envoy, chain)

        await asyncio.gather(*map(renew, self._files))

    async def _write(self, envoy: EnvoyProcess, chain: str) -> None:
        # Envoy reads the key again only if this file has changed, so the chain is given in full.
        pair = {"certificate_chain": {"inline_string": chain}, "private_key": {"filename": str(self._key)}}
        secret = typed("extensions.transport_sockets.tls.v3.Secret", name="public", tls_certificate=pair)
        await envoy.write(SECRET_FILE, {"resources": [secret]})

    def _checked_chain(self, _changed: bytes) -> str:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self._chain, self._key, password="")
        except OSError as cause:
            raise ConfigError(
                f"{self._chain} and {self._key} are not a PEM certificate and its unencrypted key: {cause.strerror}."
            ) from None
        return read_text(self._chain)
