"""Where a pool's engines publish their KV events."""

from epp.config.scrape import Port
from routing.config.schema import Name, Settings
from routing.model.address import is_ip, split_address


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
