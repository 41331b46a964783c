"""What single features add to a request, through the assembled picker with no transport."""

import asyncio
import random
import statistics
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any

import msgspec

from epp.config.model import Config
from epp.config.options import Options
from epp.dataplane.auth.keys import ApiKey, Keyring, hash_of
from epp.dataplane.bodies.reader import BodyReader
from epp.dataplane.extproc.ext_proc_pb2 import HeaderMap, HeaderValue, HttpBody, HttpHeaders, ProcessingRequest
from epp.picker import Picker
from epp.telemetry.admin.decisions import Decisions
from loadtest.bench.bodies import chat_bodies
from loadtest.bench.cases import KB, MB
from loadtest.bench.wire import API_KEY
from loadtest.model_server.server import DEFAULT_MODEL
from routing.config.schema import from_plain

ROUNDS = 9
WARM_UP_ROUNDS = 6  # Enough for keys to have reached nearly every hash ring.


@dataclass(frozen=True)
class Setup:
    endpoints: int = 8
    body_bytes: int = KB
    traffic: dict[str, Any] = field(default_factory=dict)
    keys: int = 0
    tenants: int = 0  # Each has a quota. The keys are spread over them.
    pools: int = 1
    models: int = 1  # They are spread over the pools.
    waiting: int = 0  # With any, a request joins them and leaves.
    rewrites: bool = False
    tokens: int = 0  # With any, the reply is a stream.
    explains: bool = True
    capture: dict[str, Any] | None = None


_PLAIN = Setup()
_REWRITTEN_MODEL = "rewritten"
_ROUND_ROBIN = {"algorithm": "RoundRobin"}
_HASH_AND_SPLIT = {
    "algorithm": "ConsistentHash",
    "consistentHash": {"type": "Header", "headers": [{"name": "x-request-id"}]},
    "split": {"label": "revision", "weights": {"0": 90, "1": 10}},
}
_CHUNK = {"id": "chatcmpl-" + "0" * 32, "object": "chat.completion.chunk", "created": 1798872715}
_ON = {"enabled": True}
# Each is timed in turn with the setup that it is measured against, if it has one.
COMPARISONS: dict[str, tuple[Setup, Setup | None]] = {
    "Auto, 8 endpoints": (Setup(), None),
    "Auto, 100 endpoints": (Setup(100), None),
    "Auto, 1,000 endpoints": (Setup(1000), None),
    "Scored, 1,000 endpoints": (Setup(1000, traffic={"algorithm": "Scored"}), None),
    "Auto, 400 KB": (Setup(body_bytes=400 * KB), None),
    "Auto, 4 MB": (Setup(body_bytes=4 * MB), None),
    "Hashing and a split, 8 endpoints": (Setup(traffic=_HASH_AND_SPLIT), Setup(traffic=_ROUND_ROBIN)),
    "Hashing and a split, 1,000 endpoints": (Setup(1000, traffic=_HASH_AND_SPLIT), Setup(1000, traffic=_ROUND_ROBIN)),
    "Keys and explanations": (Setup(keys=1), Setup(explains=False)),
    "30,000 keys and 3,000 tenants": (Setup(keys=30_000, tenants=3000), Setup(keys=1, tenants=1)),
    "100 pools and 2,000 models": (Setup(pools=100, models=2000), Setup()),
    "20,000 waiting requests": (Setup(waiting=20_000), Setup(waiting=20)),
    "A rewrite, 400 KB": (Setup(body_bytes=400 * KB, rewrites=True), Setup(body_bytes=400 * KB)),
    "A rewrite, 100 tokens": (Setup(tokens=100, rewrites=True), Setup(tokens=100)),
    "Access log": (Setup(capture={"loadBalancer": _ON}), Setup()),
    "Payload capture, 1 KB": (Setup(capture={"modelPod": _ON}), Setup()),
    "Payload capture, 400 KB": (Setup(body_bytes=400 * KB, capture={"modelPod": _ON}), Setup(body_bytes=400 * KB)),
}


class _Nowhere:
    def send(self, message: bytes) -> None: ...

    def later(self, step: Callable[[], None]) -> None:
        step()

    def is_local(self) -> bool:
        return True

    def finish(self) -> None:
        raise RuntimeError("the picker refused a benchmark request")


async def compare(
    setup: Setup, baseline: Setup | None, seed: int, rounds: int = ROUNDS, warm_up_rounds: int = WARM_UP_ROUNDS
) -> dict[str, float]:
    """Medians, in microseconds of the whole process's CPU for each request."""
    batch = max(10, min(1000, 20 * MB // setup.body_bytes))
    async with AsyncExitStack() as stack:
        runs = [
            (await stack.enter_async_context(_running(one)), _requests(one.body_bytes, seed, one))
            for one in (setup, baseline)
            if one
        ]
        for _ in range(warm_up_rounds):
            for picker, requests in runs:
                await _cpu_us(picker, requests, batch)
        timed = [[await _cpu_us(picker, requests, batch) for picker, requests in runs] for _ in range(rounds)]
    figures = {"request_us": statistics.median(costs[0] for costs in timed)}
    return figures | ({"added_us": statistics.median(costs[0] - costs[1] for costs in timed)} if baseline else {})


async def _cpu_us(picker: Picker, requests: Iterator[list[bytes]], batch: int) -> float:
    prepared = [next(requests) for _ in range(batch)]
    began_s = time.process_time()
    for messages in prepared:
        exchange = picker.open_exchange(_Nowhere())
        for message in messages:
            exchange.receive(message)
        exchange.close()
    await asyncio.sleep(0.1)  # Capture's writer thread catches up.
    return (time.process_time() - began_s) / batch * 1e6


def _requests(body_bytes: int, seed: int, setup: Setup = _PLAIN) -> Iterator[list[bytes]]:
    def headers(pairs: dict[str, str]) -> HttpHeaders:
        values = [HeaderValue(key=name, raw_value=value.encode()) for name, value in pairs.items()]
        return HttpHeaders(headers=HeaderMap(headers=values))

    json = {"content-type": "application/json"}
    reply = HttpBody(body=b'{"text":"%s","usage":{"completion_tokens":60}}' % (b"token " * 60), end_of_stream=True)
    served = _REWRITTEN_MODEL if setup.rewrites else DEFAULT_MODEL
    event = {
        **_CHUNK,
        "model": served,
        "choices": [{"index": 0, "delta": {"content": " token"}, "finish_reason": None}],
    }
    token = ProcessingRequest(response_body=HttpBody(body=b"data: %b\n\n" % msgspec.json.encode(event)))
    reply_type = {"content-type": "text/event-stream"} if setup.tokens else json
    rng = random.Random(seed)
    for number, body in zip(count(), chat_bodies(body_bytes, bool(setup.tokens), seed)):
        if setup.models > 1:
            body = body.replace(DEFAULT_MODEL.encode(), _model(rng.randrange(setup.models)).encode(), 1)
        own = {
            "x-request-id": f"{seed}-{number}",
            "content-length": str(len(body)),
            "authorization": f"Bearer {API_KEY}-{rng.randrange(setup.keys or 1)}",
        }
        messages = [
            ProcessingRequest(
                request_headers=headers({":method": "POST", ":path": "/v1/chat/completions"} | json | own)
            ),
            ProcessingRequest(request_body=HttpBody(body=body, end_of_stream=True)),
            ProcessingRequest(response_headers=headers({":status": "200"} | reply_type)),
            *[token] * setup.tokens,
            ProcessingRequest(response_body=reply),
        ]
        yield [message.SerializeToString() for message in (messages[:2] if setup.waiting else messages)]


def _model(number: int) -> str:
    return f"model-{number}" if number else DEFAULT_MODEL


def _pool(setup: Setup, number: int) -> dict[str, Any]:
    """Its endpoints are only names: nothing scrapes them or connects to them."""
    endpoints = [{"address": f"127.0.0.1:{n + 1}", "labels": {"revision": str(n % 2)}} for n in range(setup.endpoints)]
    pool = {"name": f"bench-{number}", "endpoints": endpoints, "traffic": setup.traffic, "metrics": {"enabled": False}}
    if setup.models > 1:
        pool["models"] = list(map(_model, range(number, setup.models, setup.pools)))
    if setup.rewrites:
        pool["modelRewrites"] = [{"targets": [{"modelRewrite": _REWRITTEN_MODEL}]}]
    if setup.waiting:
        pool["limits"] = {"maxConcurrentRequests": 1, "maxQueueSize": 2 * setup.waiting}
        pool["queue"] = {"maxRequests": 2 * setup.waiting, "timeout": "1h"}
    return pool


def _key(setup: Setup, number: int) -> ApiKey:
    tenant = f"tenant-{number % (setup.tenants or 1)}"
    return ApiKey(f"key-{number}", hash_of(f"{API_KEY}-{number}"), tenant, models=(DEFAULT_MODEL,))


@asynccontextmanager
async def _running(setup: Setup) -> AsyncIterator[Picker]:
    pools = [_pool(setup, number) for number in range(setup.pools)]
    tenants = [{"name": f"tenant-{number}", "nominal": "1G"} for number in range(setup.tenants)]
    with tempfile.TemporaryDirectory() as folder:
        capture = setup.capture and {"directory": folder, **setup.capture}
        options = Options(grpc_port=0, health_port=None, metrics_port=None, admin_port=None, shutdown_delay_s=0)
        config = from_plain({"pools": pools, "tenants": tenants, "dataCapture": capture}, Config)
        # With no thread for large bodies, each request is over before the next is timed.
        picker = Picker(options, config, body_reader=BodyReader())
        if not setup.explains:
            picker.router.observers[:] = [one for one in picker.router.observers if not isinstance(one, Decisions)]
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(picker.run())
            await picker.reconciler.synced.wait()
            if setup.keys:
                picker.authenticator.use(Keyring(_key(setup, number) for number in range(setup.keys)))
            ahead = setup.waiting and setup.waiting + setup.endpoints
            with ExitStack() as exchanges:
                for messages in islice(_requests(setup.body_bytes, 0, setup), ahead):
                    exchange = exchanges.enter_context(closing(picker.open_exchange(_Nowhere())))
                    for message in messages:
                        exchange.receive(message)
                yield picker
            picker.stopping.set()
