"""The values that pass from a source of endpoints, through the reconciler, to the rest of the picker."""

from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from epp.config.model import Config, PoolConfig
from epp.upstream.credentials import Credentials
from epp.upstream.server import Server
from routing.model.endpoint import EndpointSpec


class Overrides(Protocol):
    """Settings that only a source knows, such as an InferencePool's `appProtocol`. Compared with `==`."""

    def apply(self, pool: PoolConfig) -> PoolConfig:
        """Must not raise, whatever the pool's configuration says."""

    @property
    def has_unread_settings(self) -> bool:
        """Whether the last `apply` left out settings that it could not read, with no earlier ones in their place."""


@dataclass(frozen=True, slots=True)
class Listing:
    """What a source says of one pool."""

    endpoints: tuple[EndpointSpec, ...]
    overrides: Overrides | None = None
    credentials: Credentials = field(default_factory=Credentials)


# Yields a listing at first and after each change, and ends if none can come. It reads only the keys in
# `PoolConfig.source`, since a reload of any other key leaves it running. If it raises ConfigError during start-up, the
# picker stops; later on, the source is started again.
Source = Callable[[PoolConfig], AsyncIterator[Listing]]


@dataclass(frozen=True, slots=True)
class ListedPool:
    config: PoolConfig  # With its source's overrides.
    endpoints: tuple[EndpointSpec, ...]
    credentials: Credentials = field(default_factory=Credentials)
    has_unread_settings: bool = False  # See `Overrides`.
    _servers: dict[str, Server] = field(default_factory=dict, init=False, repr=False, compare=False)  # By address.

    def server(self, spec: EndpointSpec) -> Server:
        if not (server := self._servers.get(spec.address)):
            server = self._servers[spec.address] = Server.of(spec, self.credentials, self.config.app_protocol)
        return server


@dataclass(frozen=True, slots=True)
class Fleet:
    """A configuration together with the endpoints of its pools: all that the picker routes by."""

    config: Config
    pools: Mapping[str, ListedPool] = field(default_factory=dict)
    is_first: bool = False  # The picker is starting, so a ConfigError may still stop it.
    is_complete: bool = False  # Every source has answered, so no endpoint of an earlier configuration serves.
