"""What `epp doctor` asks of pods directly. Each check gives a problem and its fix, or nothing."""

import asyncio
from typing import NamedTuple, get_args

import httpx

from epp.common.errors import ConfigError
from epp.config.model import PoolConfig
from epp.config.scrape import AppProtocol
from epp.discovery.scrape.probe import Probe
from epp.engines.metrics import ScrapeError
from epp.kube.objects import PodWithSpec
from epp.upstream.credentials import CredentialFiles
from epp.upstream.server import Server
from routing.model.address import split_address
from routing.model.endpoint import EndpointSpec

TIMEOUT_S = 3.0


class Trouble(NamedTuple):
    what: str
    fix: str


UNREACHABLE = Trouble(
    "cannot be reached from here",
    "Run `epp doctor` in the picker's pod, with kubectl exec. If it says the same there, look at NetworkPolicies.",
)


async def check_picker(pod: PodWithSpec, target_port: int | str) -> Trouble | None:
    fix = "Set the Service's `targetPort` to the picker's --grpc-port."
    if port := pod.port_number(target_port):
        return await _check_port(pod.status.ip, port, fix)
    return Trouble(f"no port is named {target_port}", fix)


async def _check_port(host: str, port: int, fix: str) -> Trouble | None:
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(host, port), TIMEOUT_S)
    except ConnectionRefusedError:
        return Trouble(f"nothing listens on port {port}", fix)
    except OSError:
        return UNREACHABLE
    writer.close()
    return None


async def check_model_server(pool: PoolConfig, address: str) -> Trouble | None:
    host, port = split_address(address)
    if trouble := await _check_port(host, port, "Put the model server's own port in the pool's `targetPorts`."):
        return trouble
    try:
        files = await asyncio.to_thread(CredentialFiles, pool.upstream)
    except ConfigError as cause:
        return Trouble(f"cannot be asked: {str(cause).rstrip('.')}", "Run this where the pool's `upstream` files are.")
    server = Server.of(EndpointSpec(address), files.current, pool.app_protocol)
    serves_tls = server.has_tls or (pool.metrics.scheme == "https" and pool.metrics.port in (None, port))
    if not serves_tls and await _speaks(address, pool.app_protocol) is False:
        for other in get_args(AppProtocol):
            if other != pool.app_protocol and await _speaks(address, other):
                return Trouble(f"speaks {other}, not {pool.app_protocol}", f"Set the pool's `appProtocol` to {other}.")
        return Trouble(f"port {port} does not speak HTTP", "Check `targetPorts`. For TLS, give --config-file.")
    if pool.metrics.enabled:
        probe = Probe(pool, server)
        try:
            await probe.read()
        except ScrapeError as cause:
            return Trouble(
                f"metrics cannot be scraped: {str(cause).rstrip('.')}",
                "Turn on the engine's metrics, or say where they are in the pool's `metrics` and give --config-file.",
            )
        finally:
            await probe.close()
    return None


async def _speaks(address: str, protocol: AppProtocol) -> bool | None:
    """True for a response with any status. None if the request timed out."""
    is_h2c = protocol != "http"
    async with httpx.AsyncClient(http1=not is_h2c, http2=is_h2c, trust_env=False, verify=False) as client:
        try:
            async with asyncio.timeout(TIMEOUT_S), client.stream("GET", f"http://{address}/v1/models"):
                return True
        except TimeoutError:
            return None
        except httpx.TransportError:
            return False
