"""Where a pool's endpoints publish their load."""

from typing import Annotated, Literal

from msgspec import Meta

from routing.schema import Duration, Settings

Port = Annotated[int, Meta(ge=1, le=65535)]
AppProtocol = Literal["http", "kubernetes.io/h2c"]


class Scrape(Settings, frozen=True):
    enabled: bool = True
    scheme: Literal["http", "https"] = "http"
    port: Port | None = None  # Absent: the endpoint's own.
    path: Annotated[str, Meta(pattern="^/")] = "/metrics"
    app_protocol: AppProtocol | None = None  # Absent: the pool's on the endpoint's own port, else http.
    interval: Duration = Duration(0.5)
