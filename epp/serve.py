"""`epp serve`: the picker alone."""

import logging
import os
from argparse import Namespace

import uvloop

from epp.config import Config
from epp.documents import ConfigError, read_file
from epp.flags import ADMIN_TOKEN_VARIABLE, IGNORED_SWITCHES, IGNORED_VALUES, TLS_VERSIONS, parse_flags
from epp.loading import Given, current, load_config
from epp.options import Options, Tls
from epp.picker import Picker

log = logging.getLogger(__name__)


def serve(arguments: list[str]) -> None:
    flags = parse_flags(arguments)
    logging.basicConfig(level=flags.log_level.upper())
    _refuse_conflicts(flags)
    for name, why in (IGNORED_SWITCHES | IGNORED_VALUES).items():
        if getattr(flags, name.replace("-", "_")) is not None:
            log.info("Ignoring --%s: %s", name, why)
    config = load_config(flags.config_file, given_by(flags), flags.config_text)
    uvloop.run(Picker(options_from(flags, current(config)), config).run_as_process())


def given_by(flags: Namespace) -> Given:
    metrics = {
        "scheme": flags.model_server_metrics_scheme,
        "path": flags.model_server_metrics_path,
        "port": flags.model_server_metrics_port or None,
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
    if flags.ha_enable_leader_election and not on_kubernetes:
        log.info("Ignoring --ha-enable-leader-election: no pool is on Kubernetes")
    tls = Tls(flags.cert_path, TLS_VERSIONS[flags.tls_min_version], tuple(flags.tls_cipher_suites))
    return Options(
        host=flags.host,
        grpc_port=flags.grpc_port,
        health_port=flags.grpc_health_port,
        metrics_port=flags.metrics_port,
        admin_host=flags.admin_host,
        admin_port=flags.admin_port,
        admin_token=_admin_token(flags),
        transport=flags.transport,
        tls=tls if flags.secure_serving else None,
        metrics_auth=flags.metrics_endpoint_auth and on_kubernetes,  # Only an API server can check the token.
        metrics_tls=flags.metrics_cert_dir and Tls(flags.metrics_cert_dir, tls.min_version, tls.cipher_suites),
        metrics_client_ca=flags.metrics_client_ca_file,
        leader_election=flags.ha_enable_leader_election and on_kubernetes,
        state_dir=flags.state_dir,
        shutdown_delay_s=flags.shutdown_delay,
        drain_timeout_s=flags.drain_timeout,
    )


def _admin_token(flags: Namespace) -> str | None:
    if not flags.admin_token_file:
        return os.environ.get(ADMIN_TOKEN_VARIABLE, "").strip() or None
    token = read_file(flags.admin_token_file).decode("utf-8-sig", errors="replace").strip()
    if not (token and token.isascii() and token.isprintable()):
        raise ConfigError(f"{flags.admin_token_file}: expected the admin token, as one line of ASCII.")
    return token


def _refuse_conflicts(flags: Namespace) -> None:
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
