"""One endpoint as a caller must address it. Requests, scrapes and model lists all go by this."""

import re
from dataclasses import dataclass

from epp.config.model import DEFAULT_PORTS
from epp.config.scrape import AppProtocol
from epp.upstream.credentials import Credentials
from routing.model.address import is_ip, join_address, split_address
from routing.model.endpoint import EndpointSpec

API_VERSION = "/v1"
_HAS_VERSION = re.compile(r"/v\d+((alpha|beta)\d*)?(/|$)")


@dataclass(frozen=True, slots=True)
class Server:
    address: str  # The IP address and port to connect to.
    scheme: str
    host: str  # Its name, or else its IP address. A certificate must have it.
    base_path: str  # As it was listed, with no `/` at the end.
    protocol: AppProtocol
    credentials: Credentials

    @classmethod
    def of(cls, spec: EndpointSpec, credentials: Credentials, protocol: AppProtocol) -> "Server":
        settings = credentials.settings
        url = spec.url
        ip, _ = split_address(spec.address)
        host = url.host if url and not is_ip(url.host) else settings.server_name or ip
        scheme = (url and url.scheme) or settings.scheme
        return cls(spec.address, scheme, host, url.path if url else "", protocol, credentials)

    @property
    def port(self) -> int:
        return split_address(self.address)[1]

    @property
    def has_tls(self) -> bool:
        return self.scheme == "https"

    @property
    def is_secured(self) -> bool:
        return self.has_tls or self.credentials.api_key is not None

    @property
    def is_bare(self) -> bool:
        """Its address is all that a proxy needs."""
        return is_ip(self.host) and not self.is_secured and not self.root and self.api_path == API_VERSION

    @property
    def authority(self) -> str:
        """The Host header."""
        return join_address(self.host, self.port).removesuffix(f":{DEFAULT_PORTS[self.scheme]}")

    @property
    def api_path(self) -> str:
        """What stands in place of `/v1`. Providers differ: /llm/v1, /v1beta/openai, /api/paas/v4."""
        return self.base_path if _HAS_VERSION.search(self.base_path) else self.base_path + API_VERSION

    @property
    def root(self) -> str:
        """What goes before any path that is not under `/v1`, such as /metrics."""
        return self.base_path.removesuffix(API_VERSION)

    def path(self, path: str) -> str:
        """Where this server has what a plain engine has at `path`."""
        if path.startswith(f"{API_VERSION}/"):
            return self.api_path + path.removeprefix(API_VERSION)
        return self.root + path

    def url(self, path: str) -> str:
        return f"{self.scheme}://{self.authority}{self.path(path)}"
