"""One simulated model server. Any number can share a process, each on a port that speaks HTTP/1.1 and h2c."""

import asyncio
import random
import ssl
import sys
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import msgspec
from hypercorn import Config
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.asyncio.tcp_server import TCPServer
from hypercorn.asyncio.worker_context import WorkerContext
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from epp.config.options import LOOPBACK
from loadtest.engine.model import Job, Profile
from loadtest.harness.ports import free_port
from loadtest.model_server import replies
from loadtest.model_server.faults import REFUSALS, Condition, Fault, Metrics
from loadtest.model_server.kv_publisher import KvPublisher
from loadtest.model_server.paced_engine import PacedEngine, metrics_page
from loadtest.model_server.prompts import block_hashes, prompt_text, token_ids
from loadtest.workloads.prompts import BYTES_PER_TOKEN, reply_text
from routing.bounded_dict import BoundedDict
from routing.model.address import join_address
from routing.model.endpoint import rank_from

DEFAULT_MODEL = "demo"
DEFAULT_OUTPUT_TOKENS = 16
STORED_RESPONSES = 1000
_REPLIES: dict[str, type[replies.Reply]] = {
    "/v1/chat/completions": replies.Chat,
    "/v1/completions": replies.Completion,
    "/v1/embeddings": replies.Embedding,
    "/v1/messages": replies.Message,
    "/v1/responses": replies.Response,
}
# Hypercorn can schedule 1,000 streams on a connection.
_HTTP = Config.from_mapping(h2_max_concurrent_streams=900, keep_alive_max_requests=sys.maxsize)


@dataclass(frozen=True, slots=True)
class Received:
    http_version: str  # "1.1" or "2".
    method: str
    path: str  # As it was sent, with any query.
    headers: dict[str, str]
    body: bytes


class _RefusedError(Exception):
    """Its arguments are the HTTP status and the message to answer with."""


class ModelServer:
    def __init__(
        self,
        models: Sequence[str] = (DEFAULT_MODEL,),
        *,
        adapters: Sequence[str] = (),
        profile: Profile | None = None,
        speed: float = 1,
        flush_s: float = 0,
        host: str = LOOPBACK,
        port: int = 0,
        record: int = 0,
        tls: ssl.SSLContext | None = None,
        middleware: Sequence[Middleware] = (),
        ranks: range = range(1),
        kv_events: bool = False,
    ) -> None:
        """`speed` is simulated seconds to a real one. The last `record` requests are kept in `received`.

        With `flush_s`, tokens between the first and the last are written that often, which costs less CPU.
        `ranks` numbers the data-parallel engines behind the port.
        """
        self.models = list(models)
        self.adapters = list(adapters)
        self.host = host
        self.port = port or free_port()
        self.crashed = False
        self.received: deque[Received] = deque(maxlen=record)  # All but health checks, scrapes and model lists.
        self.open_requests = 0
        self._new_engine = partial(PacedEngine, profile or Profile(), speed, flush_s, ranks=len(ranks))
        self.engines = [self._new_engine(rank) for rank in ranks]
        self.publishers = [KvPublisher(host, rank) for rank in ranks if kv_events]
        self.live_ranks = len(ranks)  # Lower it to scale down. As in vLLM, the metrics still show them all.
        self._connections: dict[asyncio.Task[None], asyncio.StreamWriter] = {}
        self._tls = tls
        self._rng = random.Random(0)
        self._condition = Condition()
        self._listener: asyncio.Server | None = None
        self._stored: BoundedDict[str, tuple[bytes, replies.Reply]] = BoundedDict(STORED_RESPONSES)
        routes = [
            Route("/health", self._health),
            Route("/version", self._version),
            Route("/metrics", self._metrics),
            Route("/kv_event_sources", self._kv_event_sources),
            Route("/reset_prefix_cache", self._reset_prefix_cache, methods=["POST"]),
            Route("/v1/models", self._list_models),
            Route("/v1/responses/{id}", self._stored_response),
            *(Route(path, self._generate, methods=["POST"]) for path in _REPLIES),
            *(Route(f"{path}/render", self._render, methods=["POST"]) for path in _REPLIES),
            Route("/{path:path}", self._not_found, methods=["GET", "POST", "PUT", "DELETE"]),
        ]
        self._app = Starlette(routes=routes, middleware=middleware, exception_handlers={_RefusedError: _error_response})

    @property
    def address(self) -> str:
        return join_address(self.host, self.port)

    @property
    def engine(self) -> PacedEngine:
        """The first rank's. Set its `slowdown` to make it slow."""
        return self.engines[0]

    @property
    def fault(self) -> Fault | None:
        return self._condition.fault

    def fail(self, fault: Fault | None, share: float = 1, *, marker: str = "", metrics: Metrics = "live") -> None:
        """From now on, `share` of the requests whose body holds `marker` meet `fault`. Call it on the loop.

        Requests that the last fault was holding up go on.
        """
        self._condition.over.set()
        self._condition = Condition(fault, share, marker, metrics, metrics_page(self.engines, self.models[0]))

    @asynccontextmanager
    async def running(self) -> AsyncIterator["ModelServer"]:
        """Leaving cuts every connection, as a crash would. Entering again gives the same port and an empty cache."""
        worker = WorkerContext(None)
        connected = partial(self._connected, worker)
        self._listener = await asyncio.start_server(connected, self.host, self.port, backlog=4096, ssl=self._tls)
        self.crashed = False
        engines = [asyncio.create_task(engine.run()) for engine in self.engines]
        try:
            async with AsyncExitStack() as publishing:
                for engine, publisher in zip(self.engines, self.publishers, strict=False):
                    engine.cache.publish = publisher.add
                    await publishing.enter_async_context(publisher.running())
                yield self
        finally:
            self._close_sockets()
            for task in engines:
                task.cancel()
            await worker.terminated.set()
            if self._connections:
                await asyncio.wait(self._connections, timeout=1)
            for stuck in self._connections:
                stuck.cancel()
            self.engines = [self._new_engine(engine.rank) for engine in self.engines]
            self._stored.clear()

    def _close_sockets(self) -> None:
        if self._listener:
            self._listener.close()
        for connection in self._connections.values():
            connection.transport.abort()

    def _connected(self, worker: WorkerContext, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # Uses hypercorn's connection class directly: its server can only shut down gracefully, and we need crashes.
        app = ASGIWrapper(cast(Any, partial(self._asgi, writer)))
        loop = asyncio.get_running_loop()
        task = loop.create_task(TCPServer(app, loop, _HTTP, worker, {}, reader, writer).run())
        self._connections[task] = writer
        task.add_done_callback(self._connections.pop)

    async def _asgi(self, connection: asyncio.StreamWriter, scope: Scope, receive: Receive, send: Send) -> None:
        scope["connection"] = connection
        is_work = scope["method"] == "POST"
        self.open_requests += is_work
        try:
            await self._app(scope, receive, send)
        except* ClientDisconnect:
            pass
        except* ConnectionAbortedError:
            connection.close()
        finally:
            self.open_requests -= is_work

    async def _health(self, _: Request) -> Response:
        return Response()

    async def _version(self, _: Request) -> Response:
        return JSONResponse({"version": "0.32.0"})

    async def _kv_event_sources(self, _: Request) -> Response:
        return JSONResponse({publisher.rank: publisher.source for publisher in self.publishers})

    async def _reset_prefix_cache(self, _: Request) -> Response:
        for engine in self.engines:
            engine.cache.reset()
        return Response()

    async def _metrics(self, request: Request) -> Response:
        condition = self._condition
        if condition.metrics == "silent":
            await request.body()
            await _unless_client_leaves(request, asyncio.create_task(condition.over.wait()))
        if condition.metrics == "frozen":
            page = condition.frozen_page
        else:
            kv_cache_used = 0.99 if self.fault == "kv_cache_full" else None
            page = metrics_page(
                self.engines, self.models[0], asleep=self.fault == "asleep", kv_cache_used=kv_cache_used
            )
        return PlainTextResponse(page, media_type="text/plain; version=0.0.4")

    async def _list_models(self, _: Request) -> Response:
        if self.fault == "unauthorized" and not self._condition.marker:
            raise _RefusedError(*REFUSALS[self.fault])
        parents = dict.fromkeys(self.models) | dict.fromkeys(self.adapters, self.models[0])
        shared = {"object": "model", "created": int(self.engine.started_at), "owned_by": "vllm"}
        shared["max_model_len"] = self.engine.profile.kv_cache_tokens
        cards = [{"id": name, "root": name, "parent": parent, **shared} for name, parent in parents.items()]
        return JSONResponse({"object": "list", "data": cards})

    async def _not_found(self, request: Request) -> Response:
        await self._read(request)
        return JSONResponse({"detail": "Not Found"}, 404)

    async def _stored_response(self, request: Request) -> Response:
        await self._read(request)
        return _json(self._recall(request.path_params["id"])[1].whole())

    async def _render(self, request: Request) -> Response:
        rendered = {"request_id": "render", "token_ids": token_ids(prompt_text(_parse(await request.body())))}
        return _json([rendered] if request.scope["path"] == "/v1/completions/render" else rendered)

    async def _generate(self, request: Request) -> Response:
        content = await self._read(request)
        condition = self._condition
        fault = condition.fault_for(content, self._rng)
        if fault in REFUSALS:
            raise _RefusedError(*REFUSALS[fault])
        if fault == "garbage":
            return Response(b"\xff\x00 garbage {" * 8, media_type="application/json")
        if fault == "crash":
            self.crashed = True
            self._close_sockets()
        if fault in ("crash", "reset"):
            request.scope["connection"].transport.abort()  # Before Starlette can answer the exception with a 500.
            raise ConnectionAbortedError
        body = _parse(content)
        body["session_id"] = body.get("session_id") or request.headers.get("x-session-id")
        streamed = bool(body.get("stream"))
        if fault == "hang" or (fault == "asleep" and not streamed):
            await _unless_client_leaves(request, asyncio.create_task(condition.over.wait()))
        shape = _REPLIES[request.scope["path"]]
        engine = self._engine_for(request)
        headers = {"x-served-by": self.address, "x-served-by-rank": str(engine.rank)}
        media_type = "text/event-stream" if streamed else "application/json"
        if fault in ("hang_after_headers", "reset_after_headers") or (fault == "asleep" and streamed):
            return _Stream(self._body_after_fault(engine, shape, body, condition), headers, media_type)
        job, reply = self._submit(engine, shape, body)
        if streamed:
            chunks = self._stream(engine, job, reply, fault, condition.over)
            return _Stream(chunks, headers, media_type, ended=partial(engine.abort, job))
        try:
            await _unless_client_leaves(request, asyncio.create_task(self._finish(engine, job)))
        finally:
            engine.abort(job)
        reply.cached_tokens = job.cached_tokens
        if fault == "cut":
            return _Stream(_first_half(msgspec.json.encode(reply.whole())), headers, media_type)
        return _json(reply.whole(), headers=headers)

    def _engine_for(self, request: Request) -> PacedEngine:
        """As vLLM chooses: by the header's place among the port's ranks, or else by load."""
        live = self.engines[: self.live_ranks]
        if (index := rank_from(request.headers.get("x-data-parallel-rank", ""))) is None:
            return min(self._rng.sample(live, len(live)), key=lambda engine: engine.load) if live[1:] else live[0]
        if index >= len(live):
            raise _RefusedError(400, f"data_parallel_rank {index} is out of range [0, {len(live)}).")
        return live[index]

    async def _body_after_fault(
        self, engine: PacedEngine, shape: type[replies.Reply], body: dict[str, Any], condition: Condition
    ) -> AsyncIterator[bytes]:
        """The headers have gone out. The engine does not see the request, or report it, until the fault is over."""
        if condition.fault == "reset_after_headers":
            raise ConnectionAbortedError
        await condition.over.wait()
        job, reply = self._submit(engine, shape, body)
        try:
            if body.get("stream"):
                async for chunk in self._stream(engine, job, reply, None, condition.over):
                    yield chunk
            else:
                await self._finish(engine, job)
                yield msgspec.json.encode(reply.whole())
        finally:
            engine.abort(job)

    def _submit(
        self, engine: PacedEngine, shape: type[replies.Reply], body: dict[str, Any]
    ) -> tuple[Job, replies.Reply]:
        model = body.get("model") or self.models[0]
        if model not in self.models and model not in self.adapters:
            raise _RefusedError(404, f"The model `{model}` does not exist.")
        earlier = body.get("previous_response_id")
        text = (self._recall(str(earlier))[0] if earlier else b"") + prompt_text(body)
        limit = body.get("max_completion_tokens") or body.get("max_tokens") or body.get("max_output_tokens")
        try:
            # `min_tokens` sets the reply's length. No router reads it, so the length stays hidden from them.
            wanted = 1 if shape is replies.Embedding else int(body.get("min_tokens") or limit or DEFAULT_OUTPUT_TOKENS)
            output_tokens = min(wanted, int(limit or wanted))
            # The reply is cached too. One that is longer than the cache is about to be refused.
            with_reply = text + reply_text(min(output_tokens, self.engine.profile.kv_cache_tokens)).encode()
            blocks = block_hashes(with_reply, f"{model} {body.get('cache_salt')}")
            job = engine.submit(blocks, max(1, len(text) // BYTES_PER_TOKEN), output_tokens, body["session_id"])
        except (TypeError, ValueError) as cause:
            raise _RefusedError(400, str(cause)) from None
        with_usage = isinstance(options := body.get("stream_options"), dict) and bool(options.get("include_usage"))
        reply = shape(model, job.prompt_tokens, job.output_tokens, job.output_tokens == limit, with_usage)
        if shape is replies.Response and body.get("store") is not False:
            self._stored.remember(reply.id, (with_reply, reply))
        return job, reply

    async def _finish(self, engine: PacedEngine, job: Job) -> None:
        async for _ in engine.tokens(job):
            pass

    async def _stream(
        self, engine: PacedEngine, job: Job, reply: replies.Reply, fault: Fault | None, fault_over: asyncio.Event
    ) -> AsyncIterator[bytes]:
        yield reply.greeting()
        async for positions in engine.tokens(job):
            reply.cached_tokens = job.cached_tokens
            yield (b"" if positions.start else reply.opening()) + b"".join(map(reply.token, positions))
            if fault == "cut":
                raise ConnectionAbortedError
            if fault == "stall":
                await fault_over.wait()
        yield reply.closing()

    def _recall(self, response_id: str) -> tuple[bytes, replies.Reply]:
        if response_id not in self._stored:
            raise _RefusedError(404, f"Response with id '{response_id}' not found.")
        return self._stored[response_id]

    async def _read(self, request: Request) -> bytes:
        body = await request.body()
        scope = request.scope
        if self.received.maxlen:
            path = b"?".join(filter(None, (scope["raw_path"], scope["query_string"]))).decode()
            headers = {name: ",".join(request.headers.getlist(name)) for name in request.headers}
            self.received.append(Received(scope["http_version"], request.method, path, headers, body))
        return body


class _Stream(StreamingResponse):
    """A streamed reply that calls `ended` when it finishes, fails or is cancelled."""

    def __init__(
        self,
        chunks: AsyncIterator[bytes],
        headers: dict[str, str],
        media_type: str,
        ended: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(chunks, headers=headers, media_type=media_type)
        self._ended = ended

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._ended()


async def _first_half(content: bytes) -> AsyncIterator[bytes]:
    yield content[: len(content) // 2]
    raise ConnectionAbortedError


async def _unless_client_leaves(request: Request, work: asyncio.Task[Any]) -> None:
    leaving = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not work.done():
            raise ClientDisconnect
    finally:
        work.cancel()
        leaving.cancel()


def _parse(content: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(content, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError) as cause:
        raise _RefusedError(400, str(cause)) from None


def _json(payload: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(payload), status, headers, media_type="application/json")


async def _error_response(_: Request, refusal: Exception) -> Response:
    status, message = refusal.args
    if status == 401:  # From vLLM's middleware, which has a shape of its own.
        return _json({"error": message}, status)
    kind = {400: "BadRequestError", 404: "NotFoundError"}.get(status, "InternalServerError")
    return _json({"error": {"message": message, "type": kind, "param": None, "code": status}}, status)
