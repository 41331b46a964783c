"""The file that a pool's `endpointsFile` names."""

from functools import partial
from pathlib import Path

from epp.config.documents import read_document
from epp.config.model import EndpointConfig, listed_endpoints
from epp.config.scrape import Port
from epp.config.watched_file import WatchedFile
from routing.config.schema import Settings
from routing.model.address import join_address


class _FileEntry(Settings, frozen=True):
    """As in the configuration, or as the Go EPP's file discovery has it, with the port apart."""

    address: str
    port: Port | None = None
    labels: dict[str, str] = {}
    name: str = ""
    namespace: str = ""

    def endpoint(self) -> EndpointConfig:
        address = join_address(self.address.strip("[]"), self.port) if self.port else self.address
        return EndpointConfig(address, self.labels, self.name)


class _EndpointsFile(Settings, frozen=True):
    endpoints: tuple[str | _FileEntry, ...] = ()


def parse_endpoints_file(source: str, content: bytes) -> list[EndpointConfig]:
    document = read_document(content, source)
    entries = document.convert(_EndpointsFile).endpoints
    try:
        return listed_endpoints(tuple(entry if isinstance(entry, str) else entry.endpoint() for entry in entries))
    except ValueError as cause:
        raise document.error(str(cause), ("endpoints",)) from None


def endpoints_file(path: str) -> WatchedFile[list[EndpointConfig]]:
    return WatchedFile(Path(path), partial(parse_endpoints_file, path))
