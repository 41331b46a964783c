"""The flags that `epp serve`, `epp gateway` and `epp demo` all have.

`epp serve` reads Go's syntax with argparse, and the others use cyclopts, so a declaration depends on neither.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Literal, TypeVar, get_args

from epp.config.cors import parse_origin
from epp.config.options import Options, Transport
from routing.config.schema import Duration

T = TypeVar("T")
LogLevel = Literal["debug", "info", "warning", "error"]

ADMIN_TOKEN_VARIABLE = "EPP_ADMIN_TOKEN"
DEFAULT_OPTIONS = Options()


@dataclass(frozen=True)
class SharedFlag(Generic[T]):
    name: str
    default: T
    help: str
    parse: Callable[[str], object] = str  # Raises ValueError, with a message for the user.
    metavar: str | None = None
    choices: tuple[str, ...] | None = None


def admin_token_from_environment() -> str | None:
    return os.environ.get(ADMIN_TOKEN_VARIABLE, "").strip() or None


def parse_port(written: str) -> int:
    if not written.isdecimal() or int(written) > 65535:
        raise ValueError(f"{written!r} is not a port. Give a number up to 65535")
    return int(written)


ADMIN_PORT = SharedFlag(
    "--admin-port",
    DEFAULT_OPTIONS.admin_port,
    "The port of the live page, and for epp status, explain and rollout.",
    parse_port,
    "PORT",
)
METRICS_PORT = SharedFlag(
    "--metrics-port", DEFAULT_OPTIONS.metrics_port, "The port of Prometheus metrics.", parse_port, "PORT"
)
TRANSPORT: SharedFlag[Transport] = SharedFlag(
    "--transport", DEFAULT_OPTIONS.transport, "What serves ext-proc.", choices=get_args(Transport)
)
STATE_DIR: SharedFlag[Path | None] = SharedFlag(
    "--state-dir", None, "Where usage, response ids, quota debts and rollouts outlast a restart.", Path, "DIR"
)
SHUTDOWN_DELAY = SharedFlag(
    "--shutdown-delay",
    0.0,
    "How long new connections are still taken after SIGTERM, while a load balancer notices.",
    Duration.parse,
    "TIME",
)
SHUTDOWN_TIMEOUT = SharedFlag(
    "--shutdown-timeout",
    DEFAULT_OPTIONS.shutdown_timeout_s,
    "How long open requests may run after SIGTERM or Ctrl-C: seconds, or like 5m.",
    Duration.parse,
    "TIME",
)
ALLOW_ORIGIN: SharedFlag[None] = SharedFlag(
    "--allow-origin",
    None,
    "With no API keys, a site whose pages may use the models, like https://chat.example. Repeat it for each.",
    parse_origin,
    "ORIGIN",
)
TRACING = SharedFlag("--tracing", True, "Send spans to the collector in $OTEL_EXPORTER_OTLP_ENDPOINT, if that is set.")
LOG_LEVEL: SharedFlag[LogLevel] = SharedFlag(
    "--log-level", "info", "The lowest level that is logged.", choices=get_args(LogLevel)
)
