"""Where a pool's endpoints publish their load."""

from typing import Annotated, Literal

from msgspec import Meta

from epp.discovery.scrape.series import Selector
from routing.config.schema import Duration, Name, Settings, matching
from routing.model.endpoint import STALE_AFTER_S

Port = Annotated[int, Meta(ge=1, le=65535)]
AppProtocol = Literal["http", "kubernetes.io/h2c"]


class MetricNames(Settings, frozen=True):
    """What an engine calls its figures. Each is a metric's name, perhaps with labels: `requests{state=waiting}`."""

    queued: Name
    running: Name | None = None
    kv_cache_usage: Name | None = None  # From 0 to 1.
    # The cache's size is the first found of: a count of tokens, the labels of `cache_info`, two gauges.
    kv_cache_tokens: Name | None = None
    cache_info: Name | None = None
    block_size_label: Name = "block_size"
    block_count_label: Name = "num_gpu_blocks"
    block_size: Name | None = None
    block_count: Name | None = None
    prompt_tokens: Name | None = None
    cache_queried_tokens: Name | None = None
    cache_hit_tokens: Name | None = None
    lora_info: Name | None = None
    # Series are added up, unless this is given: then those that agree in this label repeat one figure.
    rank_label: Name | None = None

    def __post_init__(self) -> None:
        for field in self.__struct_fields__:
            if written := getattr(self, field):
                Selector.parse(written)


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
