"""`epp render agentgateway`: a file for a standalone agentgateway that the user runs beside `epp serve`."""

from epp.common.errors import ConfigError
from epp.config.model import Config
from epp.config.options import LOOPBACK
from epp.config.scrape import AppProtocol
from epp.dataplane.extproc import headers as names
from epp.proxies.envoy_config import INFERENCE_PATHS
from epp.proxies.messages import Json
from epp.proxies.upstream_tls import PickerTrust

_SERVICE_PORT = 8000  # Never connected to: the picker names each request's address and port.
_PROTOCOLS: dict[AppProtocol, str] = {"http": "Http11", "kubernetes.io/h2c": "Http2"}


def configuration(
    port: int, picker: str, tls: bool, trust: PickerTrust | None, protocol: AppProtocol, all_paths: bool
) -> Json:
    models = {
        "service": {"name": "default/models", "port": _SERVICE_PORT},
        "policies": {"inferenceRouting": {"endpointPicker": {"backend": "/picker"}, "destinationMode": "passthrough"}},
    }
    paths = [{"pathPrefix": "/"}] if all_paths else [{"regex": pattern} for pattern in INFERENCE_PATHS]
    route = {
        "matches": [{"path": path} for path in paths],
        "policies": {"requestHeaderModifier": {"remove": [*names.STEERING, *names.MODEL_REWRITE]}},
        "backends": [models],
    }
    service = {
        "name": "models",
        "namespace": "default",
        "hostname": "models",
        "vips": [],
        "ports": {_SERVICE_PORT: _SERVICE_PORT},
        "appProtocols": {_SERVICE_PORT: _PROTOCOLS[protocol]},
    }
    checks: Json = {"root": str(trust.ca_file), "hostname": trust.name} if trust else {"insecure": True}
    to_picker = {"policies": {"backendTLS": {**checks, "alpn": ["h2"]}}} if tls else {}
    return {
        "config": {"statsAddr": f"{LOOPBACK}:15020", "readinessAddr": f"{LOOPBACK}:15021"},
        "services": [service],
        "backends": [{"name": "picker", "host": picker, **to_picker}],
        "binds": [{"port": port, "listeners": [{"protocol": "HTTP", "routes": [route]}]}],
    }


def protocol_of(config: Config) -> AppProtocol:
    if config.fallbacks:
        raise ConfigError("agentgateway fails a request that is given several addresses. Remove `fallbacks`.")
    if any(pool.uses_tls or any(url.path not in ("", "/v1") for url in pool.listed_urls) for pool in config.pools):
        raise ConfigError("this file gives agentgateway no TLS or base path towards servers. Use `epp gateway`.")
    if len({pool.upstream.api_key_file for pool in config.pools}) > 1:
        raise ConfigError("behind agentgateway, all pools must have the same `apiKeyFile`. Use `epp gateway`.")
    if len({pool.app_protocol for pool in config.pools}) > 1:
        raise ConfigError("agentgateway has one `appProtocol` for all pools, and these differ. Use `epp gateway`.")
    return config.pools[0].app_protocol
