"""How the process listens and stops. Unlike the configuration, these are fixed at start-up."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

Transport = Literal["h2", "grpcio"]
LOOPBACK = "127.0.0.1"


@dataclass(frozen=True, slots=True)
class Tls:
    cert_dir: Path | None = None  # Holds tls.crt and tls.key, and is reloaded. None: self-signed.
    min_version: Literal["1.2", "1.3"] = "1.2"
    cipher_suites: tuple[str, ...] = ()  # IANA names.


@dataclass(frozen=True, slots=True)
class Tracing:
    protocol: str = "grpc"  # As in the Go EPP and vLLM.
    max_queued_spans: int = 2048
    max_batch_spans: int = 512
    batch_delay_ms: int = 5000


@dataclass(frozen=True, slots=True)
class Options:
    """A port of 0 lets the system choose, and None turns that listener off."""

    host: str = LOOPBACK  # Of ext-proc, health and metrics. Empty: every interface, IPv4 and IPv6.
    grpc_host: str | None = None  # For ext-proc, in place of `host`.
    grpc_port: int = 9002
    health_port: int | None = 9003
    metrics_port: int | None = 9090
    admin_host: str = LOOPBACK
    admin_port: int | None = 9004
    admin_port_was_asked_for: bool = False  # Otherwise the picker takes a free port if it cannot have this one.
    admin_token: str | None = None
    transport: Transport = "h2"
    tls: Tls | None = None
    metrics_auth: bool = False
    metrics_tls: Tls | None = None
    metrics_client_ca: Path | None = None
    leader_election: bool = False
    leader_service: str | None = None  # A Service with no selector, which the leader points at itself.
    state_dir: Path | None = None
    public_address: str | None = None  # The gateway's, unless the system chose its port.
    gateway: bool = False  # The proxy is the Envoy of `epp gateway`.
    envoy_token: str | None = field(default=None, repr=False)  # Only a proxy that shows it gets servers' keys.
    keys_required: bool = False  # A reload that drops `apiKeysFile` then admits nobody.
    allow_origins: tuple[str, ...] = ()  # Besides `cors.allowOrigins`.
    tracing: Tracing | None = None
    # After SIGTERM: how long new streams are still taken while the proxy notices, and how long open ones may run.
    shutdown_delay_s: float = 5.0
    shutdown_timeout_s: float = 120.0
