"""`epp render`: configurations for proxies that users run themselves."""

from codecs import BOM_UTF8
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec.yaml
import yaml
from cyclopts import App, Parameter

from epp.cli.parameters import PortNumber, Repeated, Switch, listen_ip, picker_address
from epp.common.errors import ConfigError
from epp.config.loading import Given, current, load_config, read_config
from epp.config.model import Config
from epp.config.options import LOOPBACK
from epp.config.scrape import AppProtocol
from epp.proxies import standalone
from epp.proxies.agentgateway import configuration, protocol_of
from epp.proxies.envoy_config import BodyMode, Listener, picker_cluster
from epp.proxies.upstream_tls import PickerTrust
from epp.telemetry.admin.guard import is_loopback
from routing.model.address import split_address

app = App(name="render")

PickerCa = Annotated[
    Path | None, Parameter(help="The authority that signed the picker's certificate, which must name --picker's host.")
]
SkipVerify = Annotated[Switch, Parameter(help="Take any certificate from a picker beyond loopback.")]


@app.command
def envoy(
    *,
    config_file: Path | None = None,
    endpoint: Repeated = (),
    host: str = LOOPBACK,
    port: PortNumber = 8080,
    picker: str = f"{LOOPBACK}:9002",
    secure_serving: bool = True,
    picker_ca: PickerCa = None,
    insecure_skip_verify: SkipVerify = False,
    app_protocol: AppProtocol | None = None,
    body_mode: BodyMode = "FULL_DUPLEX_STREAMED",
    all_paths: Switch = False,
) -> None:
    """Print an Envoy configuration for `epp serve`.

    Parameters
    ----------
    config_file
        The picker's configuration.
    endpoint
        A model server, as HOST:PORT. Repeat it for each.
    host
        The IP address that Envoy listens on.
    port
        The port that Envoy listens on.
    picker
        The picker's ext-proc address.
    secure_serving
        Whether the picker serves TLS, as its flag of the same name says.
    app_protocol
        How to speak to endpoints that the configuration does not list by IP address. Default: as their pool says.
    body_mode
        How Envoy sends request bodies to the picker.
    all_paths
        Forward every path, the engines' control routes included.
    """
    config: Config | None
    if endpoint:
        config = current(load_config(config_file, Given(endpoints=endpoint)))
    else:
        config = read_config(config_file) if config_file else None
    address = picker_address(picker)
    to_picker = picker_cluster(
        address, secure_serving, _trust(address, secure_serving, picker_ca, insecure_skip_verify)
    )
    for upstream in (pool.upstream for pool in config.pools) if config else ():
        _refuse_byte_order_mark(upstream.ca_file, upstream.cert_file, upstream.key_file)
    _refuse_byte_order_mark(picker_ca)
    listener = Listener(listen_ip(host), port, body_mode, all_paths=all_paths)
    written = standalone.bootstrap(listener, to_picker, config, app_protocol)
    print(msgspec.yaml.encode(written).decode(), end="")


@app.command
def agentgateway(
    *,
    config_file: Path | None = None,
    port: PortNumber = 8080,
    picker: str = f"{LOOPBACK}:9002",
    secure_serving: bool = True,
    picker_ca: PickerCa = None,
    insecure_skip_verify: SkipVerify = False,
    app_protocol: AppProtocol | None = None,
    all_paths: Switch = False,
) -> None:
    """Print an agentgateway configuration for `epp serve`.

    Parameters
    ----------
    config_file
        The picker's configuration, to take the protocol from and to check that agentgateway can follow it.
    port
        The port that agentgateway listens on. It takes every interface, and has no setting for that.
    picker
        The picker's ext-proc address.
    secure_serving
        Whether the picker serves TLS, as its flag of the same name says.
    app_protocol
        How to speak to the model servers. Default: as the configuration says, or else http.
    all_paths
        Forward every path, the engines' control routes included.
    """
    configured = protocol_of(read_config(config_file)) if config_file else "http"
    address = picker_address(picker)
    trust = _trust(address, secure_serving, picker_ca, insecure_skip_verify)
    written = configuration(port, address, secure_serving, trust, app_protocol or configured, all_paths)
    print("# agentgateway listens on every interface, and this file asks clients for no key.")
    print(yaml.safe_dump(written, sort_keys=False), end="")


def _trust(picker: str, tls: bool, ca_file: Path | None, skips_verifying: bool) -> PickerTrust | None:
    """The picker's default certificate is self-signed, which is enough only where no network lies between."""
    host, _ = split_address(picker)
    if ca_file and (skips_verifying or not tls):
        raise ConfigError("--picker-ca cannot go with --insecure-skip-verify or --no-secure-serving.")
    if tls and not (ca_file or skips_verifying or is_loopback(host)):
        raise ConfigError(
            f"The picker at {picker} is beyond loopback, so its certificate must be checked. Start it with --cert-path "
            "and give --picker-ca, or give --insecure-skip-verify."
        )
    return PickerTrust(ca_file.absolute(), host) if ca_file else None


def _refuse_byte_order_mark(*files: str | Path | None) -> None:
    """This Envoy reads the files itself, and would pass over the first certificate or key."""
    for file in filter(None, files):
        with suppress(OSError):  # It may exist only where Envoy runs.
            if Path(file).read_bytes().startswith(BOM_UTF8):
                raise ConfigError(
                    f"{file} starts with a byte-order mark, which Envoy cannot read. Save it without one."
                )
