"""Starts what is measured. Both pickers stand behind the same Envoy; the Rust routers are whole proxies."""

import json
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from epp.common.errors import ConfigError
from epp.config.options import LOOPBACK
from loadtest.bench.billed import billing_settings, discarding_collector
from loadtest.bench.cases import Case
from loadtest.harness import peers
from loadtest.harness.ports import free_port
from loadtest.harness.processes import child
from loadtest.model_server.server import DEFAULT_MODEL

PICKERS = ("epp", "epp-grpcio", "go-epp")
START_TIMEOUT_S = 60


@dataclass(frozen=True)
class Subject:
    port: int
    process: psutil.Process
    envoy: psutil.Process | None = None
    metrics_port: int | None = None
    ready_after_s: float | None = None
    admin_port: int | None = None  # Of our own picker.


def can_run(name: str, case: Case) -> bool:
    if name in PICKERS:
        return name != "go-epp" or not case.pool
    return not (case.pool or case.tls or case.scraped)


@contextmanager
def started(name: str, program: str, case: Case, endpoints: Sequence[str]) -> Iterator[Subject]:
    """Blocks, so call it off the event loop that serves the endpoints."""
    if name not in PICKERS:
        with peers.router(name, program, endpoints, kv_cache_tokens=0, model=DEFAULT_MODEL) as running:
            yield Subject(running.port, psutil.Process(running.processes[0].pid))
        return
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        log = stack.enter_context((folder / "log").open("wb"))
        port, grpc_port, metrics_port = free_port(), free_port(), free_port()
        admin_port = None if name == "go-epp" else free_port()
        environment = None
        if not admin_port:
            command = peers.go_epp_command(program, endpoints, folder, grpc_port, metrics_port, case.tls)
        else:
            config = {"pools": [{"name": "bench", "endpoints": endpoints, **case.pool}]}
            if case.billed:
                config |= billing_settings(folder)
                environment = stack.enter_context(discarding_collector())
            ports = {"grpc-port": grpc_port, "metrics-port": metrics_port, "admin-port": admin_port}
            command = _our_command(name, case, {"config-text": json.dumps(config), "state-dir": folder, **ports})
        began_s = time.monotonic()
        picker = stack.enter_context(child(command, stdout=log, stderr=log, env=environment))
        _wait_for(grpc_port, folder / "log")
        ready_after_s = time.monotonic() - began_s
        envoy = stack.enter_context(child(peers.envoy_command(port, grpc_port, case.tls), stdout=log, stderr=log))
        _wait_for(port, folder / "log")
        yield Subject(
            port, psutil.Process(picker.pid), psutil.Process(envoy.pid), metrics_port, ready_after_s, admin_port
        )


def _our_command(name: str, case: Case, own_flags: dict[str, object]) -> list[object]:
    flags = {
        "host": LOOPBACK,
        "transport": "grpcio" if name == "epp-grpcio" else "h2",
        "secure-serving": str(case.tls).lower(),
        "grpc-health-port": free_port(),
        "shutdown-delay": 0,
        "shutdown-timeout": "1s",
        **own_flags,
    }
    return [sys.executable, "-m", "epp", *(f"--{flag}={value}" for flag, value in flags.items())]


def _wait_for(port: int, log: Path) -> None:
    deadline_s = time.monotonic() + START_TIMEOUT_S
    while time.monotonic() < deadline_s:
        with suppress(ConnectionError), socket.create_connection((LOOPBACK, port)):
            return
        time.sleep(0.01)
    raise ConfigError(f"nothing listens after {START_TIMEOUT_S} s:\n{log.read_text(errors='replace')[-2000:]}")
