"""TLS for a listener: a self-signed certificate, or supplied files that are looked at again on every handshake."""

import contextlib
import logging
import os
import ssl
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from epp.common.errors import ConfigError
from epp.common.problems import ProblemLatch
from epp.config.documents import read_file
from epp.config.options import Tls

# The TLS 1.2 suites that HTTP/2 allows, by their IANA and OpenSSL names.
_SUITES = {
    f"TLS_ECDHE_{key}_WITH_{iana}": f"ECDHE-{key}-{openssl}"
    for key in ("ECDSA", "RSA")
    for iana, openssl in [
        ("AES_128_GCM_SHA256", "AES128-GCM-SHA256"),
        ("AES_256_GCM_SHA384", "AES256-GCM-SHA384"),
        ("CHACHA20_POLY1305_SHA256", "CHACHA20-POLY1305"),
    ]
}
_TLS_1_3_SUITES = {"TLS_AES_128_GCM_SHA256", "TLS_AES_256_GCM_SHA384", "TLS_CHACHA20_POLY1305_SHA256"}

log = logging.getLogger(__name__)


class Pair(NamedTuple):
    chain: bytes
    key: bytes


def server_context(tls: Tls, alpn: Sequence[str], client_ca: Path | None = None) -> ssl.SSLContext:
    """Serves the newest good certificate. With `client_ca`, clients must show a certificate that it signed."""
    certificate = Certificate(tls, alpn, client_ca)

    def use_newest(connection: ssl.SSLSocket | ssl.SSLObject, _name: str | None, _context: object) -> None:
        certificate.refresh()
        connection.context = certificate.context

    certificate.context.sni_callback = use_newest  # OpenSSL calls it even if the client names no server.
    return certificate.context


class Certificate:
    """The last good pair, and a context that serves it. Raises ConfigError if there is none to begin with."""

    def __init__(self, tls: Tls, alpn: Sequence[str], client_ca: Path | None = None) -> None:
        self._tls = tls
        self._alpn = alpn
        self._client_ca = client_ca
        self._ciphers = _ciphers(tls.cipher_suites)
        self._problem = ProblemLatch()
        self.pair = _read_pair(tls.cert_dir) if tls.cert_dir else _self_signed(rsa_only="ECDSA" not in self._ciphers)
        self.context = self._load(self.pair)

    def refresh(self) -> None:
        try:
            if self._tls.cert_dir and (pair := _read_pair(self._tls.cert_dir)) != self.pair:
                self.context = self._load(pair)
                self.pair = pair
                self._problem.clear()
                log.info("Reloaded the certificate in %s", self._tls.cert_dir)
        except ConfigError as cause:
            if self._problem.update(str(cause)):
                log.error("Keeping the last good certificate. %s", cause)

    def _load(self, pair: Pair) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        folder = self._tls.cert_dir
        only_1_3 = self._tls.min_version == "1.3" or not self._ciphers
        context.minimum_version = ssl.TLSVersion.TLSv1_3 if only_1_3 else ssl.TLSVersion.TLSv1_2
        context.options |= ssl.OP_NO_RENEGOTIATION
        context.set_alpn_protocols(self._alpn)
        if self._ciphers:
            context.set_ciphers(self._ciphers)
        try:
            if folder:  # With no password given, OpenSSL would ask the terminal for one.
                context.load_cert_chain(folder / "tls.crt", folder / "tls.key", password="")
            else:
                with _as_file(pair.chain) as chain, _as_file(pair.key) as key:
                    context.load_cert_chain(chain, key)
        except OSError as cause:
            raise ConfigError(
                f"{folder}: tls.crt and tls.key must be a PEM certificate and its own unencrypted key ({cause})."
            ) from None
        if self._client_ca:
            context.verify_mode = ssl.CERT_REQUIRED
            try:
                context.load_verify_locations(self._client_ca)
            except OSError as cause:
                raise ConfigError(f"{self._client_ca}: cannot be read as PEM certificates ({cause}).") from None
        return context


def _ciphers(names: Sequence[str]) -> str:
    """OpenSSL's list for TLS 1.2. Empty if only TLS 1.3 is wanted."""
    for name in names:
        if name not in _SUITES and name not in _TLS_1_3_SUITES:
            raise ConfigError(f"--tls-cipher-suites: {name} is not offered. Use any of: {', '.join(_SUITES)}.")
    if _TLS_1_3_SUITES.intersection(names) and (missing := _TLS_1_3_SUITES.difference(names)):
        raise ConfigError(
            f"--tls-cipher-suites: {' and '.join(sorted(missing))} cannot be turned off. "
            "List all three TLS 1.3 suites, or none."
        )
    return ":".join(_SUITES[name] for name in names or _SUITES if name in _SUITES)


def _read_pair(folder: Path) -> Pair:
    return Pair(read_file(folder / "tls.crt"), read_file(folder / "tls.key"))


@contextlib.contextmanager
def _as_file(content: bytes) -> Iterator[str]:
    """`ssl` loads only from paths. A pipe has one, needs no writable file system, and holds a few KB at once."""
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb"):
        with os.fdopen(writer, "wb") as pipe:
            pipe.write(content)
        yield f"/dev/fd/{reader}"


def _self_signed(rsa_only: bool) -> Pair:
    # Imported here, so that a picker with no use for it starts sooner.
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives.asymmetric import ec, rsa
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key = rsa.generate_private_key(65537, 2048) if rsa_only else ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=inference-picker")
    now = datetime.now(UTC)
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=(now - timedelta(days=1)).replace(tzinfo=None),
        not_valid_after=(now + timedelta(days=3650)).replace(tzinfo=None),
    ).sign(key, hashes.SHA256())
    return Pair(
        certificate.public_bytes(Encoding.PEM), key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    )
