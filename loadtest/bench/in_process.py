"""What single features add to a request, through the assembled picker with no transport."""

import asyncio
import statistics
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any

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
    keys: bool = False
    explains: bool = True
    capture: dict[str, Any] | None = None


_ROUND_ROBIN = {"algorithm": "RoundRobin"}
_HASH_AND_SPLIT = {
    "algorithm": "ConsistentHash",
    "consistentHash": {"type": "Header", "headers": [{"name": "x-request-id"}]},
    "split": {"label": "revision", "weights": {"0": 90, "1": 10}},
}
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
    "Keys and explanations": (Setup(keys=True), Setup(explains=False)),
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
            (await stack.enter_async_context(_running(one)), _requests(one.body_bytes, seed))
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


def _requests(body_bytes: int, seed: int) -> Iterator[list[bytes]]:
    def headers(pairs: dict[str, str]) -> HttpHeaders:
        values = [HeaderValue(key=name, raw_value=value.encode()) for name, value in pairs.items()]
        return HttpHeaders(headers=HeaderMap(headers=values))

    json = {"content-type": "application/json"}
    reply = HttpBody(body=b'{"text":"%s","usage":{"completion_tokens":60}}' % (b"token " * 60), end_of_stream=True)
    for number, body in zip(count(), chat_bodies(body_bytes, False, seed)):
        own = {
            "x-request-id": f"{seed}-{number}",
            "content-length": str(len(body)),
            "authorization": f"Bearer {API_KEY}",
        }
        messages = [
            ProcessingRequest(
                request_headers=headers({":method": "POST", ":path": "/v1/chat/completions"} | json | own)
            ),
            ProcessingRequest(request_body=HttpBody(body=body, end_of_stream=True)),
            ProcessingRequest(response_headers=headers({":status": "200"} | json)),
            ProcessingRequest(response_body=reply),
        ]
        yield [message.SerializeToString() for message in messages]


@asynccontextmanager
async def _running(setup: Setup) -> AsyncIterator[Picker]:
    """Its endpoints are only names: nothing scrapes them or connects to them."""
    endpoints = [{"address": f"127.0.0.1:{n + 1}", "labels": {"revision": str(n % 2)}} for n in range(setup.endpoints)]
    pool = {"name": "bench", "endpoints": endpoints, "traffic": setup.traffic, "metrics": {"enabled": False}}
    with tempfile.TemporaryDirectory() as folder:
        capture = setup.capture and {"directory": folder, **setup.capture}
        options = Options(grpc_port=0, health_port=None, metrics_port=None, admin_port=None, shutdown_delay_s=0)
        config = from_plain({"pools": [pool], "dataCapture": capture}, Config)
        # With no thread for large bodies, each request is over before the next is timed.
        picker = Picker(options, config, body_reader=BodyReader())
        if not setup.explains:
            picker.router.observers[:] = [one for one in picker.router.observers if not isinstance(one, Decisions)]
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(picker.run())
            await picker.reconciler.synced.wait()
            if setup.keys:
                picker.authenticator.use(Keyring([ApiKey("bench", hash_of(API_KEY), models=(DEFAULT_MODEL,))]))
            yield picker
            picker.stopping.set()
