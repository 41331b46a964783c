"""The flags of `epp serve`: the Go EPP's, with its defaults, and ours."""

import argparse
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from ipaddress import IPv6Address
from pathlib import Path
from typing import Any, Literal

from epp.cli import shared_flags
from epp.cli.shared_flags import ADMIN_TOKEN_VARIABLE, DEFAULT_OPTIONS, SharedFlag, parse_port
from epp.common.errors import ConfigError
from epp.config.go_epp.flag_syntax import GoFlags, comma_list, switch
from routing.config.schema import Duration

POOL_GROUP = "inference.networking.k8s.io"
CONFORMANCE_VARIABLE = "EPP_CONFORMANCE"
# The picker never serves less than TLS 1.2, which also satisfies a lower minimum.
TLS_VERSIONS: dict[str, Literal["1.2", "1.3"]] = {
    "VersionTLS10": "1.2",
    "VersionTLS11": "1.2",
    "VersionTLS12": "1.2",
    "VersionTLS13": "1.3",
}

# The Go EPP's flags that mean nothing here, and why.
IGNORED_SWITCHES = {
    "allow-experimental-plugins": "no plugin needs it",
    "emit-endpoint-scores": "`epp explain` shows the scores",
    "enable-cert-reload": "certificates are always reloaded",
    "enable-grpc-stream-metrics": "there is one set of metrics",
    "enable-pprof": "there is no profiler",
    "health-checking": "the ext-proc port always serves health",
    "zap-devel": "use --log-level",
}
IGNORED_VALUES = {
    "grpc-max-recv-msg-size": "limits.maxBodyBytes bounds a request",
    "grpc-max-send-msg-size": "limits.maxBodyBytes bounds a request",
    "metrics-staleness-threshold": "the picker's own reservations stand in for old metrics",
    "refresh-metrics-interval": "the picker's own reservations fill the time between scrapes",
    "refresh-prometheus-metrics-interval": "gauges are worked out when they are read",
    "zap-stacktrace-level": "use --log-level",
    "zap-time-encoding": "there is one time format",
}
# Older charts name an engine's metrics by flag. The values are keys of `metrics.names`.
METRIC_NAME_FLAGS = {
    "total-queued-requests-metric": "queued",
    "total-running-requests-metric": "running",
    "kv-cache-usage-percentage-metric": "kvCacheUsage",
    "lora-info-metric": "loraInfo",
    "cache-info-metric": "cacheInfo",
}


def parse_flags(arguments: list[str]) -> argparse.Namespace:
    parser = GoFlags(
        "epp serve",
        usage="%(prog)s (--endpoint HOST:PORT... | --pool-name NAME | --config-file FILE) [FLAGS]",
        description="Run the endpoint picker alone, behind your own proxy.\n"
        "Flags follow Go's syntax: turn a switch off like --secure-serving=false.",
        epilog="These flags of the Go EPP are accepted, logged once and ignored:"
        + "".join(f"\n  --{name}: {why}" for name, why in sorted((IGNORED_SWITCHES | IGNORED_VALUES).items())),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    for add_flags in _routing, _listeners, _protection, _process:
        add_flags(parser)
    for name in IGNORED_SWITCHES | IGNORED_VALUES | METRIC_NAME_FLAGS:
        parser.add_argument(f"--{name}", type=switch if name in IGNORED_SWITCHES else str, help=argparse.SUPPRESS)
    flags = parser.parse(arguments)
    _refuse_conflicts(flags)
    if flags.shutdown_delay is None:
        flags.shutdown_delay = flags.go_shutdown_delay
    flags.log_level = flags.zap_log_level or flags.log_level  # In Go it wins over --v, wherever it stands.
    return flags


def _refuse_conflicts(flags: argparse.Namespace) -> None:
    if flags.config_file and flags.config_text:
        raise ConfigError("give --config-file or --config-text, not both.")
    if flags.endpoint_selector and (flags.pool_name or flags.endpoint):
        raise ConfigError("--endpoint-selector goes with neither --pool-name nor --endpoint. Keep one.")
    if flags.endpoint_selector and not flags.endpoint_target_ports:
        raise ConfigError("--endpoint-selector needs --endpoint-target-ports, such as 8000.")
    if flags.metrics_client_ca_file and not flags.metrics_cert_dir:
        raise ConfigError("--metrics-client-ca-file needs --metrics-cert-dir.")
    if not (flags.config_file or flags.config_text or flags.endpoint or flags.pool_name or flags.endpoint_selector):
        raise ConfigError("nothing to route to. Give --endpoint, --pool-name, --endpoint-selector or --config-file.")


def _routing(parser: GoFlags) -> None:
    add = parser.add_argument_group("What to route to").add_argument
    add("--endpoint", action="append", default=[], metavar="HOST:PORT", help="a model server; repeat it")
    add("--pool-name", metavar="NAME", help="the InferencePool to serve")
    add(
        "--pool-namespace",
        metavar="NAME",
        default=os.environ.get("NAMESPACE") or None,
        help="its namespace (default: $NAMESPACE)",
    )
    add("--pool-group", type=_pool_group, help=argparse.SUPPRESS)
    add("--endpoint-selector", metavar="SELECTOR", help="pods by label, with no InferencePool")
    add(
        "--endpoint-target-ports",
        type=comma_list(parse_port),
        action="extend",
        metavar="PORTS",
        help="those pods' ports",
    )
    add("--config-file", type=Path, metavar="FILE", help="our configuration or an EndpointPickerConfig; reloaded")
    add("--config-text", metavar="YAML", help="the same, as text")
    add("--disable-endpoint-subset-filter", type=switch, metavar="", help="ignore the proxy's subset hint")
    add(
        "--conformance",
        type=switch,
        metavar="",
        default=os.environ.get(CONFORMANCE_VARIABLE) or False,
        help=f"obey the conformance suite's headers, which let a client steer itself (or ${CONFORMANCE_VARIABLE})",
    )
    add = parser.add_argument_group("Where model servers publish their load").add_argument
    add("--model-server-metrics-scheme", choices=["http", "https"], help="(default: http)")
    add("--model-server-metrics-path", metavar="PATH", help="(default: /metrics)")
    add("--model-server-metrics-port", type=parse_port, metavar="PORT", help="(default: the endpoint's own)")
    add("--model-server-metrics-https-insecure-skip-verify", type=switch, metavar="", help="(default: true)")


def _listeners(parser: GoFlags) -> None:
    add = parser.add_argument_group("Where to listen", "All ports but the first also take `off`.").add_argument
    add("--host", type=_host, default="", help="of ext-proc, health and metrics (default: every interface)")
    add("--grpc-host", type=_host, metavar="HOST", help="of ext-proc alone: 127.0.0.1 for a proxy in the same pod")
    add(
        "--grpc-port",
        type=parse_port,
        default=DEFAULT_OPTIONS.grpc_port,
        metavar="PORT",
        help="ext-proc (default: %(default)s)",
    )
    add(
        "--grpc-health-port",
        type=_port_or_off,
        default=DEFAULT_OPTIONS.health_port,
        metavar="PORT",
        help="gRPC health (default: %(default)s)",
    )
    _add_shared(add, replace(shared_flags.METRICS_PORT, parse=_port_or_off))
    admin = shared_flags.ADMIN_PORT
    add(
        admin.name,
        type=_port_or_off,
        default=argparse.SUPPRESS,  # So that a port that was asked for can be told from the default.
        metavar=admin.metavar,
        help=f"{admin.help} (default: {admin.default}, or a free port if that is taken)",
    )
    add(
        "--admin-host",
        type=_host,
        default=DEFAULT_OPTIONS.admin_host,
        metavar="HOST",
        help="beyond loopback it needs a token",
    )
    _add_shared(add, shared_flags.TRANSPORT)


def _protection(parser: GoFlags) -> None:
    add = parser.add_argument_group("Protection").add_argument
    add("--secure-serving", type=switch, default=True, metavar="", help="TLS on ext-proc (default: true)")
    add("--cert-path", type=Path, metavar="DIR", help="holds tls.crt and tls.key (default: self-signed)")
    add("--tls-min-version", choices=TLS_VERSIONS, default="VersionTLS12", metavar="VERSION", help="or VersionTLS13")
    add("--tls-cipher-suites", type=comma_list(str), action="extend", default=[], metavar="NAMES", help="for TLS 1.2")
    add(
        "--metrics-endpoint-auth",
        type=switch,
        default=True,
        metavar="",
        help="on Kubernetes, metrics ask for a token (default: true)",
    )
    add("--metrics-cert-dir", type=Path, metavar="DIR", help="serve metrics over TLS, with this tls.crt and tls.key")
    add("--metrics-client-ca-file", type=Path, metavar="FILE", help="and ask for a client certificate from this CA")
    _add_shared(partial(add, action="append"), shared_flags.ALLOW_ORIGIN)
    add("--admin-token-file", type=Path, metavar="FILE", help=f"the admin port's token (or ${ADMIN_TOKEN_VARIABLE})")


def _process(parser: GoFlags) -> None:
    add = parser.add_argument_group("The process").add_argument
    add("--ha-enable-leader-election", type=switch, default=False, metavar="", help="only the Lease holder is ready")
    add("--leader-service", metavar="NAME", help="elect a leader, which points this Service at itself")
    _add_shared(add, shared_flags.STATE_DIR)
    add("--envoy-admin-socket", metavar="PATH", help="of an Envoy from `epp render envoy`, which is then stopped first")
    add(
        "--shutdown-delay",
        type=Duration.parse,
        metavar="TIME",
        help=f"after SIGTERM, take new requests for this long (default: {DEFAULT_OPTIONS.shutdown_delay_s:g}s)",
    )
    add(
        "--drain-timeout",
        dest="go_shutdown_delay",
        type=Duration.parse,
        default=DEFAULT_OPTIONS.shutdown_delay_s,
        metavar="TIME",
        help="the Go EPP's name for --shutdown-delay",
    )
    _add_shared(add, shared_flags.SHUTDOWN_TIMEOUT)
    add("--tracing", type=switch, default=True, metavar="", help=f"{shared_flags.TRACING.help} (default: true)")
    _add_shared(add, shared_flags.LOG_LEVEL)
    add("--log-format", choices=["json", "text"], help="(default: text on a terminal, else json)")
    add("--v", dest="log_level", type=_verbosity, metavar="N", help="Go's log level: 4 and above is debug")
    add("--zap-log-level", type=_verbosity, help=argparse.SUPPRESS)
    add("--zap-encoder", dest="log_format", type=_encoder, metavar="NAME", help="Go's log format: json or console")


def _add_shared(add: Callable[..., object], flag: SharedFlag[Any]) -> None:
    help = flag.help if flag.default is None else f"{flag.help} (default: %(default)s)"
    add(flag.name, type=flag.parse, default=flag.default, choices=flag.choices, metavar=flag.metavar, help=help)


def _host(written: str) -> str:
    try:
        return str(IPv6Address(written.strip("[]"))) if ":" in written else written
    except ValueError:
        raise ValueError(f"{written!r} is not a host. Give an IP address or a name, with no port") from None


def _pool_group(written: str) -> str:
    if written != POOL_GROUP:
        raise ValueError(f"only {POOL_GROUP} is supported. `epp doctor` says how to move a pool there")
    return written


def _port_or_off(written: str) -> int | None:
    return None if written == "off" else parse_port(written)


def _verbosity(written: str) -> str:
    if written.removeprefix("-").isdecimal():
        return "debug" if int(written) >= 4 else "info"
    if written not in ("debug", "info", "error", "panic"):
        raise ValueError(f"{written!r} is not a level. Give a number, debug, info or error")
    return "error" if written == "panic" else written


def _encoder(written: str) -> str:
    if written not in ("json", "console"):
        raise ValueError(f"{written!r} is neither json nor console")
    return "text" if written == "console" else written
