"""The picker's two gRPC ports: ext-proc with health, and health alone in plaintext."""

from collections.abc import Callable
from typing import Protocol

from epp.common.errors import ConfigError
from epp.config.options import Options, Tls
from epp.dataplane.stream import Stream
from epp.dataplane.transport.calls import Handler, Methods, PortLimits, PortUsage
from epp.dataplane.transport.health import EXT_PROC, health_methods
from epp.dataplane.transport.http2.listener import H2Listener

PROCESS = f"/{EXT_PROC}/Process"
DEFAULT_LIMITS = PortLimits()


class Listener(Protocol):
    async def start(self, host: str, port: int, flag: str, tls: Tls | None) -> int:
        """Gives the port that it got."""

    async def stop(self, timeout_s: float) -> None:
        """Takes no new streams, and aborts those still open when the time is up."""


class ExtProcServer:
    def __init__(
        self,
        options: Options,
        open_exchange: Callable[[Stream], Handler],
        is_ready: Callable[[], bool],
        limits: PortLimits = DEFAULT_LIMITS,
    ) -> None:
        self._options = options
        self.usage = PortUsage(limits)
        self.port = options.grpc_port
        self.health_port = options.health_port
        self._main = self._listener({PROCESS: open_exchange, **health_methods(is_ready)}, self.usage)
        self._probes = self._listener(health_methods(is_ready), PortUsage(limits))

    async def start(self) -> None:
        options = self._options
        self.port = await self._main.start(options.grpc_host or options.host, self.port, "--grpc-port", options.tls)
        if self.health_port is not None:
            try:
                self.health_port = await self._probes.start(options.host, self.health_port, "--grpc-health-port", None)
            except ConfigError:
                await self._main.stop(0)
                raise

    async def drain(self, timeout_s: float) -> None:
        """The health port answers to the end, so that a liveness probe does not cut the drain short."""
        await self._main.stop(timeout_s)
        if self.health_port is not None:
            await self._probes.stop(0)

    def _listener(self, methods: Methods, usage: PortUsage) -> Listener:
        if self._options.transport == "h2":
            return H2Listener(methods, usage)
        # Imported here, since grpcio costs start-up time, memory and threads.
        from epp.dataplane.transport.grpcio_listener import GrpcioListener

        return GrpcioListener(methods, usage)
