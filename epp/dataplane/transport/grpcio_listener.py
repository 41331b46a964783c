"""The reference transport: gRPC by grpcio, at several times the CPU."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from functools import partial
from urllib.parse import unquote

import grpc

from epp.common.errors import ConfigError
from epp.common.sockets import listen
from epp.config.options import Tls
from epp.dataplane.stream import LOCAL_PEERS, Stream
from epp.dataplane.transport import calls
from epp.dataplane.transport.calls import Handler, Methods, PortLimits, PortUsage, Status, close_handler, report
from epp.dataplane.transport.tls import Certificate
from routing.model.address import join_address

_OPTIONS: dict[str, int] = {
    "grpc.so_reuseport": 0,  # Or a second picker would silently share the port.
    "grpc.max_receive_message_length": calls.MAX_MESSAGE_BYTES,
    "grpc.max_metadata_size": calls.MAX_HEADER_BYTES,
    "grpc.absolute_max_metadata_size": calls.MAX_HEADER_BYTES,
    # Left alone, windows grow to suit the link, and a slow reader's backlog with them.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": calls.STREAM_WINDOW_BYTES,
    "grpc.http2.max_ping_strikes": 0,  # Take any number of pings.
}
_STATUS_CODES = {code.value[0]: code for code in grpc.StatusCode}


class GrpcioListener:
    def __init__(self, methods: Methods, usage: PortUsage) -> None:
        self._methods = methods
        self._usage = usage

    async def start(self, host: str, port: int, flag: str, tls: Tls | None) -> int:
        credentials = _credentials(tls) if tls else None
        listen(host, port, flag).close()  # grpcio would not say why it cannot.
        server = grpc.aio.server(options=list(_options(self._usage.limits).items()))
        self._server = server
        for path, open_handler in self._methods.items():
            _, service, method = path.split("/")
            handler: grpc.RpcMethodHandler[bytes, bytes]
            handler = grpc.stream_stream_rpc_method_handler(partial(self._serve, open_handler))
            server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, {method: handler})])
        address = join_address(host or "::", port)
        port = server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
        await server.start()
        return port

    async def stop(self, timeout_s: float) -> None:
        await self._server.stop(timeout_s)

    async def _serve(
        self,
        open_handler: Callable[[Stream], Handler],
        messages: AsyncIterator[bytes],
        context: grpc.aio.ServicerContext[bytes, bytes],
    ) -> None:
        stream = _GrpcioStream(self._usage, context.peer)
        reading = asyncio.create_task(stream.read(open_handler, messages))
        try:
            status, detail = await stream.write(context)
            context.set_code(_STATUS_CODES[status])
            context.set_details(detail)
        finally:
            reading.cancel()
            stream.drop()


class _GrpcioStream:
    def __init__(self, usage: PortUsage, peer: Callable[[], str]) -> None:
        self._usage = usage
        self._peer = peer
        self._queue: deque[bytes] = deque()
        self._outcome: tuple[Status, str] | None = None
        self._writable = asyncio.Event()
        self._drained = asyncio.Event()

    def send(self, message: bytes) -> None:
        if not self._outcome:
            self._queue.append(message)
            self._usage.unsent_bytes += len(message)
            self._drained.clear()
            self._writable.set()

    def finish(self, outcome: tuple[Status, str] = (Status.OK, "")) -> None:
        self._outcome = self._outcome or outcome
        self._writable.set()

    def later(self, step: Callable[[], None]) -> None:
        step()

    def is_local(self) -> bool:
        address = unquote(self._peer()).partition(":")[2]  # It is written like ipv6:%5B::1%5D:41000.
        return address.rpartition(":")[0].strip("[]") in LOCAL_PEERS

    def drop(self) -> None:
        self.finish()
        self._usage.unsent_bytes -= sum(map(len, self._queue))
        self._queue.clear()

    async def read(self, open_handler: Callable[[Stream], Handler], messages: AsyncIterator[bytes]) -> None:
        try:
            self._usage.check_room_for_stream()
            handler = open_handler(self)
            self._usage.streams += 1
            try:
                async for message in messages:
                    handler.receive(message)
                    del message  # It may be a whole body, and the next may be minutes away.
                    if self._queue:
                        await self._drained.wait()
                    if self._outcome:
                        break
            finally:
                self._usage.streams -= 1
                close_handler(handler)
        except Exception as cause:
            self.finish(report(cause))
        self.finish()

    async def write(self, context: grpc.aio.ServicerContext[bytes, bytes]) -> tuple[Status, str]:
        while True:
            while self._queue:
                await context.write(self._queue[0])
                self._usage.unsent_bytes -= len(self._queue.popleft())
            if self._outcome:
                return self._outcome
            self._drained.set()
            self._writable.clear()
            await self._writable.wait()


def _options(limits: PortLimits) -> dict[str, int]:
    keepalive_ms = int(limits.keepalive_s * 1000)
    return _OPTIONS | {
        # Take bursts of streams that the event loop has not got to yet.
        "grpc.server.max_pending_requests": limits.max_streams,
        "grpc.server.max_pending_requests_hard_limit": limits.max_streams,
        "grpc.keepalive_time_ms": keepalive_ms,
        "grpc.keepalive_timeout_ms": keepalive_ms,
    }


def _credentials(tls: Tls) -> grpc.ServerCredentials:
    if tls.min_version != "1.2" or tls.cipher_suites:
        flag = "--tls-cipher-suites" if tls.cipher_suites else "--tls-min-version"
        raise ConfigError(f"grpcio cannot honour {flag}. Use --transport h2, or leave it out.")
    certificate = Certificate(tls, alpn=["h2"])

    def configuration() -> grpc.ServerCertificateConfiguration:
        certificate.refresh()
        return grpc.ssl_server_certificate_configuration([(certificate.pair.key, certificate.pair.chain)])

    return grpc.dynamic_ssl_server_credentials(configuration(), configuration)
