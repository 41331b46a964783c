"""`epp serve`: the picker alone."""

import logging
import os
from argparse import Namespace

import uvloop
from msgspec.structs import replace

from epp.cli.flags import (
    IGNORED_SWITCHES,
    IGNORED_VALUES,
    METRIC_NAME_FLAGS,
    TLS_VERSIONS,
    parse_flags,
)
from epp.cli.otel_variables import tracing_from
from epp.cli.shared_flags import ADMIN_PORT, admin_token_from_environment
from epp.common.errors import ConfigError
from epp.common.logs import set_up_logging
from epp.config.documents import read_text
from epp.config.loading import Given, current, load_config
from epp.config.model import Config
from epp.config.options import LOOPBACK, Options, Tls
from epp.engines.metrics import ENGINES
from epp.picker import Picker
from routing.config.schema import to_plain

log = logging.getLogger(__name__)


def serve(arguments: list[str]) -> None:
    flags = parse_flags(arguments)
    set_up_logging(flags.log_level, flags.log_format)
    reasons = IGNORED_SWITCHES | IGNORED_VALUES
    if ignored := [f"--{name} ({why})" for name, why in reasons.items() if _value(flags, name) is not None]:
        log.info("Ignoring %s", ", ".join(ignored))
    config = load_config(flags.config_file, given_by(flags), flags.config_text)
    picker = Picker(options_from(flags, current(config)), config)
    if flags.envoy_admin_socket:
        from epp.gateway.envoy_admin import EnvoyAdmin  # It loads httpx.

        picker.stop_proxy = EnvoyAdmin(flags.envoy_admin_socket).stop
    uvloop.run(picker.run_as_process())


def given_by(flags: Namespace) -> Given:
    skip_verify = flags.model_server_metrics_https_insecure_skip_verify
    if skip_verify is None and flags.model_server_metrics_scheme == "https":
        skip_verify = True  # As the Go EPP does: certificates rarely name a pod's IP.
    names = {key: name for flag, key in METRIC_NAME_FLAGS.items() if (name := _value(flags, flag))}
    metrics = {
        "scheme": flags.model_server_metrics_scheme,
        "path": flags.model_server_metrics_path,
        "port": flags.model_server_metrics_port or None,
        "insecureSkipVerify": skip_verify,
        "names": [_default_metric_names(names) | names] if names else None,
    }
    switches = {"ignoreSubsetHint": flags.disable_endpoint_subset_filter, "conformance": flags.conformance}
    ports = list(dict.fromkeys(flags.endpoint_target_ports or ()))
    return Given(
        endpoints=flags.endpoint,
        pool_name=flags.pool_name,
        pods={"selector": flags.endpoint_selector, "ports": ports} if flags.endpoint_selector else None,
        namespace=flags.pool_namespace,
        metrics={key: value for key, value in metrics.items() if value is not None},
        switches=[key for key, on in switches.items() if on],
    )


def options_from(flags: Namespace, config: Config) -> Options:
    on_kubernetes = any(pool.on_kubernetes for pool in config.pools)
    elects = flags.ha_enable_leader_election or bool(flags.leader_service)
    if elects and not on_kubernetes:
        log.info("Electing no leader: no pool is on Kubernetes")
    tls = Tls(flags.cert_path, TLS_VERSIONS[flags.tls_min_version], tuple(flags.tls_cipher_suites))
    return Options(
        host=flags.host,
        grpc_host=flags.grpc_host,
        grpc_port=flags.grpc_port,
        health_port=flags.grpc_health_port,
        metrics_port=flags.metrics_port,
        admin_host=flags.admin_host,
        admin_port=getattr(flags, "admin_port", ADMIN_PORT.default),
        admin_port_was_asked_for="admin_port" in flags or flags.admin_host != LOOPBACK,
        admin_token=_admin_token(flags),
        transport=flags.transport,
        tls=tls if flags.secure_serving else None,
        metrics_auth=flags.metrics_endpoint_auth and on_kubernetes,  # Only an API server can check the token.
        metrics_tls=flags.metrics_cert_dir and Tls(flags.metrics_cert_dir, tls.min_version, tls.cipher_suites),
        metrics_client_ca=flags.metrics_client_ca_file,
        leader_election=elects and on_kubernetes,
        leader_service=flags.leader_service if on_kubernetes else None,
        state_dir=flags.state_dir,
        allow_origins=tuple(flags.allow_origin or ()),
        tracing=tracing_from(os.environ) if flags.tracing else None,
        shutdown_delay_s=flags.shutdown_delay,
        shutdown_timeout_s=flags.shutdown_timeout,
    )


def _default_metric_names(given: dict[str, object]) -> dict[str, object]:
    """The names that flags leave out come from the engine whose queue metric they name.

    For an unknown engine they are vLLM's, as in the Go EPP, less `running`, which a page would be required to have.
    """
    vllm = ENGINES[0]
    queue = str(given.get("queued", vllm.queued)).partition("{")[0]
    engine = next((each for each in ENGINES if each.queued.partition("{")[0] == queue), None)
    usual: dict[str, object] = to_plain(engine or replace(vllm, running=None))
    return usual


def _value(flags: Namespace, name: str) -> object:
    return getattr(flags, name.replace("-", "_"))


def _admin_token(flags: Namespace) -> str | None:
    if not flags.admin_token_file:
        return admin_token_from_environment()
    token = read_text(flags.admin_token_file).strip()
    if not (token and token.isascii() and token.isprintable()):
        raise ConfigError(f"{flags.admin_token_file}: expected the admin token, as one line of ASCII.")
    return token
