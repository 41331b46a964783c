"""The contents of the files that a pool's `upstream` names. No error or repr shows a secret."""

import asyncio
import re
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import certifi

from epp.common.errors import ConfigError
from epp.common.files import TEXT_ENCODING
from epp.config.documents import read_text
from epp.config.upstream import Upstream
from epp.config.watched_file import WatchedFile

MAX_KEY_BYTES = 16 * 2**10  # Room for a JWT, within Envoy's 60 KiB of headers.


@dataclass(frozen=True, slots=True, repr=False)
class KeyPair:
    """In PEM. One file may hold both."""

    chain: str
    key: str


@dataclass(frozen=True, slots=True)
class Tls:
    """As PEM for Envoy, and as a context for the picker's own requests."""

    authorities: str | None  # None: the system's.
    client: KeyPair | None
    context: ssl.SSLContext = field(compare=False)


@dataclass(frozen=True, slots=True)
class Credentials:
    settings: Upstream = field(default_factory=Upstream)
    api_key: str | None = field(default=None, repr=False)
    tls: Tls | None = None  # None: the system's authorities, and no client certificate.

    def tls_context(self) -> ssl.SSLContext:
        """May read the system's authorities, so call it on a thread."""
        return self.tls.context if self.tls else _system_context()


class CredentialFiles:
    """Reads the files now, and raises ConfigError if one is bad. After a bad edit, the last good version stays."""

    def __init__(self, settings: Upstream) -> None:
        self._settings = settings
        self._key_file = None
        if path := settings.api_key_file:
            self._key_file = WatchedFile(Path(path), partial(parse_api_key, path))
        paths = filter(None, (settings.ca_file, settings.cert_file, settings.key_file))
        self._tls_files = [WatchedFile(Path(path), lambda _: _read_tls(settings)) for path in paths]
        self._tls = _read_tls(settings) if settings.sets_tls else None

    @property
    def current(self) -> Credentials:
        return Credentials(self._settings, self._key_file.value if self._key_file else None, self._tls)

    async def follow(self, on_change: Callable[[], None]) -> None:
        async def follow_one(file: WatchedFile[Any]) -> None:
            async for value in file.changes():
                if isinstance(value, Tls):
                    self._tls = value
                on_change()

        await asyncio.gather(*map(follow_one, filter(None, [self._key_file, *self._tls_files])))


def parse_api_key(source: str, content: bytes) -> str:
    key = content.decode(TEXT_ENCODING, "replace").strip()
    if not re.fullmatch(f"[!-~]{{1,{MAX_KEY_BYTES}}}", key):
        raise ConfigError(
            f"{source} must hold one API key and nothing else: ASCII (not UTF-16), no spaces, 16 KiB at most."
        )
    return key


def read_key_pair(context: ssl.SSLContext, chain: Path, key: Path) -> KeyPair:
    """Also loads it into `context`."""
    try:
        context.load_cert_chain(chain, key, password="")  # Never prompt for one.
    except OSError as cause:
        raise ConfigError(
            f"{chain} and {key} are not a PEM certificate and its unencrypted key: {cause.strerror}."
        ) from None
    return KeyPair(read_text(chain), read_text(key))


def system_authorities() -> str:
    """The file that both Envoy and the picker trust by default. SSL_CERT_FILE names another."""
    return ssl.get_default_verify_paths().cafile or certifi.where()


@cache
def _system_context() -> ssl.SSLContext:
    return _context_trusting(system_authorities())


def _read_tls(settings: Upstream) -> Tls:
    context = _context_trusting(settings.ca_file or system_authorities())
    if settings.insecure_skip_verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    client = None
    if settings.cert_file:
        client = read_key_pair(context, Path(settings.cert_file), Path(settings.key_file or settings.cert_file))
    return Tls(read_text(Path(settings.ca_file)) if settings.ca_file else None, client, context)


def _context_trusting(authorities: str) -> ssl.SSLContext:
    """It accepts what Envoy does: a chain that ends at any certificate in the file, and only alternative names."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.hostname_checks_common_name = False
    try:
        context.load_verify_locations(authorities)
    except OSError as cause:
        raise ConfigError(f"{authorities} is not a file of PEM certificates: {cause.strerror}.") from None
    return context
