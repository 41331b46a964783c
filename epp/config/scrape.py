"""Where a pool's endpoints publish their load and their KV events."""

from typing import Annotated, Literal

from msgspec import Meta

from epp.engines.metrics import MetricNames
from routing.config.schema import Duration, Name, Settings, matching
from routing.model.address import is_ip, split_address
from routing.model.load import STALE_AFTER_S

Port = Annotated[int, Meta(ge=1, le=65535)]
AppProtocol = Literal["http", "kubernetes.io/h2c"]


class Scrape(Settings, frozen=True):
    enabled: bool = True
    scheme: Literal["http", "https"] = "http"
    port: Port | None = None  # Absent: the endpoint's own.
    path: Annotated[str, matching("/[!-~]*", "a path that starts with `/`, in ASCII with no spaces")] = "/metrics"
    app_protocol: AppProtocol | None = None  # Absent: the pool's on the endpoint's own port, else http.
    interval: Duration = Duration(0.5)
    names: tuple[MetricNames, ...] = ()  # Tried before the engines that are built in.
    ca_file: Name | None = None  # Absent: the system's authorities.
    cert_file: Name | None = None
    key_file: Name | None = None
    insecure_skip_verify: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.interval <= STALE_AFTER_S / 2:
            raise ValueError(f"`interval` must be above 0 and at most {STALE_AFTER_S / 2:g}s, or samples go stale")
        if self.key_file and not self.cert_file:
            raise ValueError("`keyFile` needs `certFile`")


class KvEvents(Settings, frozen=True):
    enabled: bool = True
    # On each endpoint's own host, and a data-parallel rank adds its number. Absent: the engine is asked.
    port: Port | None = None
    replay_port: Port | None = None
    listen: Name | None = None  # An address that the picker binds, for engines that connect to it.
    topic: str = ""  # Only topics that start with this are read.

    def __post_init__(self) -> None:
        if self.listen and not is_ip(split_address(self.listen)[0]):
            raise ValueError(f"`listen` needs an IP address and a port, like 0.0.0.0:5557, not {self.listen!r}")
        if self.listen and self.port:
            raise ValueError("give `port` for engines that bind, or `listen` for engines that connect, but not both")
