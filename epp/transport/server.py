"""The ext-proc listener."""

import asyncio
from collections.abc import AsyncIterator, Callable

import grpc

from epp.extproc.context import Stream
from epp.extproc.exchange import Exchange, ProtocolError
from epp.options import Options
from routing.address import join_address

SERVICE = "envoy.service.ext_proc.v3.ExternalProcessor"


class _Outbox(asyncio.Queue[bytes | None]):
    def send(self, message: bytes) -> None:
        self.put_nowait(message)

    def finish(self) -> None:
        self.put_nowait(None)


class ExtProcServer:
    def __init__(
        self, options: Options, open_exchange: Callable[[Stream], Exchange], is_ready: Callable[[], bool]
    ) -> None:
        self._options = options
        self._open_exchange = open_exchange
        self._is_ready = is_ready
        self.port = options.grpc_port

    async def start(self) -> None:
        self._server = grpc.aio.server(
            options=[("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]
        )
        handlers: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            "Process": grpc.stream_stream_rpc_method_handler(self._process)
        }
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])
        self.port = self._server.add_insecure_port(join_address(self._options.host or "::", self.port))
        await self._server.start()

    async def drain(self, timeout_s: float) -> None:
        await self._server.stop(timeout_s)

    async def _process(self, messages: AsyncIterator[bytes], _: object) -> AsyncIterator[bytes]:
        outbox = _Outbox()
        exchange = self._open_exchange(outbox)

        async def read() -> None:
            try:
                async for message in messages:
                    exchange.receive(message)
            except ProtocolError:
                pass
            finally:
                outbox.finish()

        reader = asyncio.create_task(read())
        try:
            while (reply := await outbox.get()) is not None:
                yield reply
        finally:
            reader.cancel()
            exchange.close()
