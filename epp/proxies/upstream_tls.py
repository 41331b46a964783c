"""Envoy's TLS as a client: towards model servers, and towards the picker."""

from pathlib import Path
from typing import NamedTuple

from epp.config.scrape import AppProtocol
from epp.config.upstream import Upstream
from epp.proxies.messages import Json, extension, inline, tls_certificate
from epp.upstream.credentials import system_authorities
from epp.upstream.server import Server
from routing.model.address import is_ip

# As a client, Envoy otherwise stops at TLS 1.2, and at keys on the curve P-256 or in RSA.
_OFFERED = {
    "tls_maximum_protocol_version": "TLSv1_3",
    "ecdh_curves": ["X25519", "P-256", "P-384", "P-521"],
    "signature_algorithms": [
        *("ecdsa_secp256r1_sha256", "ecdsa_secp384r1_sha384", "ecdsa_secp521r1_sha512", "ed25519"),
        *(f"rsa_{padding}_sha{bits}" for padding in ("pss_rsae", "pkcs1") for bits in (256, 384, 512)),
    ],
}


class PickerTrust(NamedTuple):
    """How a proxy checks the picker's certificate."""

    ca_file: Path  # On the proxy's machine.
    name: str  # The host name or IP address that the certificate must have.


def transport_socket(
    protocol: AppProtocol, validation: Json | None = None, client: Json | None = None, **fields: object
) -> Json:
    """With no `validation`, Envoy verifies nothing."""
    common: Json = {"alpn_protocols": ["http/1.1" if protocol == "http" else "h2"], "tls_params": _OFFERED}
    if validation:
        common["validation_context"] = validation
    if client:
        common["tls_certificates"] = [client]
    return extension("tls", "transport_sockets.tls.v3.UpstreamTlsContext", common_tls_context=common, **fields)


def to_picker(trust: PickerTrust | None) -> Json:
    validation = _validation({"filename": str(trust.ca_file)}, trust.name) if trust else None
    return transport_socket("kubernetes.io/h2c", validation)


def to_server(server: Server) -> Json:
    """With the files' contents, so that a renewal is a change to the cluster."""
    tls = server.credentials.tls
    authorities = inline(tls.authorities) if tls and tls.authorities else {"filename": system_authorities()}
    validation = _validation(authorities, server.host)
    return transport_socket(
        server.protocol,
        None if server.credentials.settings.insecure_skip_verify else validation,
        tls_certificate(inline(tls.client.chain), inline(tls.client.key)) if tls and tls.client else None,
        sni="" if is_ip(server.host) else server.host,
    )


def to_any_name(settings: Upstream, protocol: AppProtocol) -> Json:
    """With the files' names, so that it holds no secret. The cluster must supply the name to verify."""
    client = None
    if settings.cert_file:
        key_file = settings.key_file or settings.cert_file
        client = tls_certificate({"filename": settings.cert_file}, {"filename": key_file})
    validation = {"trusted_ca": {"filename": settings.ca_file or system_authorities()}}
    # A resumed session is not verified again, and might have begun under another name.
    return transport_socket(protocol, None if settings.insecure_skip_verify else validation, client, max_session_keys=0)


def _validation(authorities: Json, host: str) -> Json:
    name = {"san_type": "IP_ADDRESS" if is_ip(host) else "DNS", "matcher": {"exact": host}}
    return {"trusted_ca": authorities, "match_typed_subject_alt_names": [name]}
