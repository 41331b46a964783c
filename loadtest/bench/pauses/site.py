"""A whole picker in this process, with its files in a folder and its model servers in another process."""

import asyncio
import multiprocessing
import tempfile
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import astuple, dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import msgspec
import uvloop

from epp.common import interpreter
from epp.common.files import replace_file
from epp.config.loading import load_config
from epp.config.options import Options
from epp.dataplane.auth.keys import hash_of
from epp.gateway.clusters import Clusters
from epp.gateway.xds import XdsServer
from epp.picker import Picker
from loadtest.bench.wire import Upstream
from routing.affinity.stored_responses import REMEMBERED_RESPONSES
from routing.kv_cache.prefix_index import MAX_BLOCKS
from routing.scheduling.group import SHORTLIST_SIZE

# Each of these pools serves the model of its own name.
LARGE = "large"
GROWING = "growing"  # It starts with as many endpoints as are ranked without a shortlist.
FULL = "full"  # It has one slot.


@dataclass(frozen=True)
class Sizes:
    endpoints: int = 1000  # Of the large pool. The others have a few of the same.
    pools: int = 100
    keys: int = 30_000
    tenants: int = 3000
    models: int = 2000
    waiting: int = 20_000
    in_flight: int = 10_000
    index_blocks: int = MAX_BLOCKS
    stored_responses: int = REMEMBERED_RESPONSES

    def times(self, scale: float) -> "Sizes":
        return Sizes(*(max(4, round(size * scale)) for size in astuple(self)))


class Files:
    def __init__(self, folder: Path, sizes: Sizes, addresses: Sequence[str]) -> None:
        self.config = folder / "epp.yaml"
        self._folder = folder
        self._sizes = sizes
        self._addresses = addresses
        keys = (
            f"- name: key-{n}\n  sha256: {hash_of(f'key-{n}')}\n  tenant: tenant-{n % sizes.tenants}\n"
            for n in range(sizes.keys)
        )
        (folder / "keys.yaml").write_text(f"version: 1\nsaltSecret: {hash_of('salt')}\nkeys:\n{''.join(keys)}")
        self.list_endpoints(LARGE, sizes.endpoints)
        self.list_endpoints(GROWING, SHORTLIST_SIZE)
        self.configure(nominal="1G")

    def add_key(self, secret: str) -> None:
        with (self._folder / "keys.yaml").open("a") as file:
            file.write(f"- name: {secret}\n  sha256: {hash_of(secret)}\n")

    def list_endpoints(self, pool: str, count: int) -> None:
        self._write(self._folder / f"{pool}.yaml", {"endpoints": self._addresses[:count]})

    def configure(self, nominal: str, without_pool: str | None = None) -> None:
        sizes = self._sizes
        small_pools = sizes.pools - 3
        queue = {"maxRequests": sizes.waiting, "timeout": "1h"}
        limits = {"maxConcurrentRequests": 1, "maxQueueSize": sizes.waiting}
        pools: list[dict[str, Any]] = [
            *({"name": name, "models": [name], "endpointsFile": f"{name}.yaml"} for name in (LARGE, GROWING)),
            {"name": FULL, "models": [FULL], "endpoints": self._addresses[:1], "limits": limits, "queue": queue},
        ]
        for pool in range(small_pools):
            models = [f"model-{n}" for n in range(pool, sizes.models, small_pools)]
            pools.append({"name": f"pool-{pool}", "models": models, "endpoints": self._addresses[pool : pool + 2]})
        pools = [pool for pool in pools if pool["name"] != without_pool]
        budget = {"tokens": "1T", "per": "month"}
        tenants = [{"name": f"tenant-{n}", "nominal": nominal, "budget": budget} for n in range(sizes.tenants)]
        self._write(self.config, {"apiKeysFile": "keys.yaml", "tenants": tenants, "pools": pools})

    def _write(self, path: Path, content: object) -> None:
        replace_file(path, msgspec.json.encode(content))


@dataclass(frozen=True)
class Site:
    sizes: Sizes
    files: Files
    picker: Picker


@contextmanager
def model_servers(sizes: Sizes) -> Iterator[list[str]]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(max(sizes.endpoints, sizes.pools, SHORTLIST_SIZE) + 1, theirs))
    process.start()
    theirs.close()
    try:
        with ours:
            yield ours.recv()
    finally:
        process.join()


@asynccontextmanager
async def running(sizes: Sizes, addresses: Sequence[str]) -> AsyncIterator[Site]:
    """It prepares Envoy's clusters as `epp gateway` does, though no Envoy asks for them."""
    with tempfile.TemporaryDirectory() as folder:
        files = Files(Path(folder), sizes, addresses)
        options = Options(
            grpc_port=0,
            health_port=None,
            metrics_port=0,
            admin_port=0,
            state_dir=Path(folder),
            public_address="bench",
            shutdown_delay_s=0,
        )
        picker = Picker(options, load_config(files.config))
        picker.reconciler.on_prepare(Clusters(XdsServer(), time.monotonic).update)
        interpreter.tune()
        picker.add_service(interpreter.collect_young_garbage)  # A full collection is an event of its own.
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(picker.run())
            await picker.models.polled.wait()
            yield Site(sizes, files, picker)
            picker.stopping.set()


def _serve(count: int, parent: Connection) -> None:
    """Until the parent closes its end."""

    async def serve() -> None:
        async with AsyncExitStack() as stack:
            parent.send(await Upstream().listen(count, stack))
            await asyncio.to_thread(parent.poll, None)

    uvloop.run(serve())
