"""The course of a soak. Pickers are replaced in its first quarter, so the last lives long enough to show a leak."""

import asyncio
import itertools
import sys
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from functools import partial
from random import Random
from typing import NamedTuple

import httpx
import psutil

from epp.config.options import LOOPBACK
from epp.proxies.messages import Json
from loadtest.model_server.faults import Fault, Metrics
from loadtest.soak.checks import Check, Findings, Footprint
from loadtest.soak.deployment import Deployment, comes_true
from loadtest.soak.traffic import ALIAS, H2C_MODEL, PLAIN_MODEL, REWRITTEN_MODELS, Answer, Call, draw_call, send
from loadtest.soak.witness import Visit, Witness

EPP = (sys.executable, "-m", "epp")
ENDPOINTS_PER_POOL = 4
ALGORITHMS = ("Auto", "Scored", "Auto", "ConsistentHash", "Auto", "LeastRequest", "RoundRobin", "Random")
LONGEST_BEAT_S = 4.0  # How long a fault lasts, and the calm after it. Shorter in a short run, so that all fit.
SAMPLES = 400
LONG_RUN_S = 600
SILENCE_S = 90  # Longer than a request may wait in the picker's queue.
SETTLE_S = 10.0
GIVE_UP_S = 2.0  # How long a client waits on a hung endpoint.
WORKING = ("healthy", "warming up", "no metrics")


class _Trouble(NamedTuple):
    name: str
    fault: Fault | None  # None kills the endpoint.
    share: float = 1
    metrics: Metrics = "live"
    beats: int = 1  # A hang lasts longer, so that a picker that does not notice it loses many requests.
    peers: int = 0  # It waits until the picker has this many others back in service after their own faults.


TROUBLES = (
    _Trouble("kill", None, peers=2),  # A request that may have crashed one server is kept from the last.
    _Trouble("500", "error"),
    _Trouble("503", "busy", peers=1),
    _Trouble("401", "unauthorized", peers=1),
    _Trouble("garbage", "garbage"),
    _Trouble("reset", "reset"),
    _Trouble("half cut", "cut", share=0.5),
    _Trouble("stall", "stall"),
    _Trouble("hang", "hang", metrics="silent", beats=3),
    _Trouble("hang after headers", "hang_after_headers", beats=3),
    _Trouble("asleep", "asleep", beats=3),
)


class Soak:
    def __init__(
        self, duration_s: float, seed: int, rate: float, epp: Sequence[str] = EPP, settle_s: float = SETTLE_S
    ) -> None:
        self._duration_s = duration_s
        self._seed = seed
        self._rate = rate
        self._epp = epp
        self._settle_s = settle_s
        self._beat_s = min(LONGEST_BEAT_S, duration_s / sum(1 + trouble.beats for trouble in TROUBLES))
        self._findings = Findings()
        self._visits: dict[str, list[Visit]] = {}
        self._plain = [Witness([PLAIN_MODEL], self._visits) for _ in range(ENDPOINTS_PER_POOL)]
        self._h2c = [Witness([H2C_MODEL, *REWRITTEN_MODELS], self._visits) for _ in range(ENDPOINTS_PER_POOL)]
        self._ending = False

    async def run(self) -> Findings:
        async with AsyncExitStack() as stack:
            for server in self._plain + self._h2c:
                await server.start()
                stack.push_async_callback(server.kill)
            self._deployment = Deployment(stack, self._epp)
            await self._deployment.start(self._config(0))
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._send_traffic())
                tasks.create_task(self._trouble(self._plain, Random(f"{self._seed} plain")))
                tasks.create_task(self._trouble(self._h2c, Random(f"{self._seed} h2c")))
                tasks.create_task(self._reconfigure())
                await self._roll_pickers(self._duration_s / 4)
                await self._watch_footprint(self._duration_s * 3 / 4)
                self._ending = True
            await self._check_at_rest()
            for line in self._deployment.logged_errors():
                self._findings.fail(Check.LOG, line)
        return self._findings

    def _config(self, version: int) -> Json:
        """Each differs from the one before in its algorithms and weights, and every third lacks an endpoint."""
        rng = Random(f"{self._seed} config {version}")
        members = _members(version)
        plain: Json = {"name": "plain", "models": [PLAIN_MODEL], "traffic": _traffic(version)}
        plain["endpoints"] = [
            {"address": server.address, "labels": {"side": "ab"[number % 2]}}
            for number, server in enumerate(self._plain[:members])
        ]
        plain["traffic"]["split"] = {"label": "side", "weights": {side: rng.randint(1, 9) for side in "ab"}}
        h2c: Json = {"name": "h2c", "models": [H2C_MODEL], "appProtocol": "kubernetes.io/h2c"}
        h2c |= {"endpoints": [server.address for server in self._h2c[:members]], "traffic": _traffic(version + 1)}
        targets = [{"modelRewrite": name, "weight": rng.randint(1, 9)} for name in REWRITTEN_MODELS]
        h2c["modelRewrites"] = [{"matches": [{"model": {"value": ALIAS}}], "targets": targets}]
        return {"pools": [plain, h2c], "fallbacks": 2, "revealEndpoint": True}

    async def _send_traffic(self) -> None:
        async def converse(call: Call) -> None:
            visits = self._visits[call.id] = []
            answer = Answer()
            sending = calls.create_task(send(client, call, answer))
            while not sending.done():
                if visits and servers[visits[-1].endpoint].held_for_s(visits[-1]) >= GIVE_UP_S:
                    answer.gave_up = sending.cancel()
                await asyncio.wait([sending], timeout=GIVE_UP_S / 10)
            known = len(self._findings.problems.get(Check.FAILURES, []))
            self._findings.judge_request(call, answer, self._visits.pop(call.id))
            if len(failures := self._findings.problems.get(Check.FAILURES, [])) > known:
                explanation = await self._deployment.explain(call.id)
                failures[known] += f". The picker says: {explanation}"

        rng = Random(self._seed)
        url = f"http://{LOOPBACK}:{self._deployment.port}"
        servers = {server.address: server for server in self._plain + self._h2c}
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=8)
        async with (
            httpx.AsyncClient(base_url=url, timeout=SILENCE_S, limits=limits, trust_env=False) as client,
            asyncio.TaskGroup() as calls,
        ):
            for number in itertools.takewhile(lambda _: not self._ending, itertools.count()):
                calls.create_task(converse(draw_call(rng, f"soak-{number}")))
                await asyncio.sleep(rng.expovariate(self._rate))

    async def _trouble(self, pool: Sequence[Witness], rng: Random) -> None:
        """One endpoint of the pool at a time. Every fault comes once before any comes again."""
        rounds = (rng.sample(TROUBLES, len(TROUBLES)) for _ in itertools.count())
        for number, trouble in enumerate(itertools.chain.from_iterable(rounds)):
            if self._ending and number >= len(TROUBLES):
                return
            server = rng.choice(pool)
            await asyncio.sleep(self._beat_s)
            if trouble.peers:
                await comes_true(partial(self._has_peers, pool, server, trouble.peers))
            if trouble.fault:
                server.fail(trouble.fault, trouble.share, metrics=trouble.metrics)
                await asyncio.sleep(trouble.beats * self._beat_s)
                server.fail(None)
            else:
                await server.kill()
                await asyncio.sleep(trouble.beats * self._beat_s)
                await server.start()
            self._findings.events[trouble.name] += 1

    async def _has_peers(self, pool: Sequence[Witness], server: Witness, count: int) -> bool:
        others = {other.address for other in pool[:-1] if other is not server}  # The last may leave at any time.
        shown = [endpoint for each in (await self._deployment.status())["pools"] for endpoint in each["endpoints"]]
        return self._ending or sum(e["health"] in WORKING for e in shown if e["address"] in others) >= count

    async def _reconfigure(self) -> None:
        for version in itertools.takewhile(lambda _: not self._ending, itertools.count(1)):
            await asyncio.sleep(2 * self._beat_s)
            for pool in self._plain, self._h2c:
                pool[-1].introductions += _members(version) > _members(version - 1)
            self._note_replacement("configuration", await self._deployment.replace_config(self._config(version)))
            self._note_replacement("certificate", await self._deployment.replace_certificate())

    async def _roll_pickers(self, period_s: float) -> None:
        def introduce_all() -> None:
            for server in self._plain + self._h2c:
                server.introductions += 1

        ends_at_s = time.monotonic() + period_s
        while time.monotonic() < ends_at_s:
            await asyncio.sleep(min(10 * self._beat_s, period_s / 4))
            self._note_replacement("picker", await self._deployment.replace_picker(introduce_all))

    def _note_replacement(self, what: str, took_over: bool) -> None:
        self._findings.events[f"new {what}"] += 1
        if not took_over:
            self._findings.fail(Check.REPLACEMENTS, f"new {what} number {self._findings.events[f'new {what}']}")

    async def _watch_footprint(self, period_s: float) -> None:
        me, picker = psutil.Process(), psutil.Process(self._deployment.picker.process.pid)
        envoy = psutil.Process(self._deployment.envoy.pid)
        of_picker: list[Footprint] = []
        of_envoy: list[Footprint] = []
        cpu_before_s, began_at_s = _cpu_s(me, picker, envoy), time.monotonic()
        for number in range(1, SAMPLES + 1):
            await asyncio.sleep(began_at_s + period_s * number / SAMPLES - time.monotonic())
            if (status := self._deployment.picker.process.poll()) is not None:
                self._findings.fail(Check.LOG, f"The picker ended with status {status}.")
                return
            for process, samples in (picker, of_picker), (envoy, of_envoy):
                samples.append(Footprint(process.memory_info().rss, process.num_fds()))
            if number % (SAMPLES // 10) == 0:
                await self._show_progress(of_picker[-1])
        self._findings.judge_growth("The picker", of_picker, allocator_lets_go=self._duration_s >= LONG_RUN_S)
        # Envoy's connections to clients and endpoints come and go with the requests of the last few seconds.
        self._findings.judge_growth("Envoy", of_envoy, allocator_lets_go=False, spare_files=2 * self._rate)
        cores = (_cpu_s(me, picker, envoy) - cpu_before_s) / (time.monotonic() - began_at_s)
        self._findings.figures.append(f"Clients, Envoy, the picker and the endpoints used {cores:.2f} of a core")

    async def _show_progress(self, footprint: Footprint) -> None:
        findings, [streams] = self._findings, await self._deployment.gauges("epp_open_streams")
        print(
            f"{findings.requests.total()} requests, {sum(map(len, findings.problems.values()))} problems; the picker "
            f"has {streams:.0f} streams, {footprint.memory_bytes / 2**20:.0f} MiB and {footprint.files} files",
            file=sys.stderr,
        )

    async def _check_at_rest(self) -> None:
        left: dict[Check, str] = {}

        async def nothing_left() -> bool:
            pools = (await self._deployment.status())["pools"]
            busy_pools = sum(map(_counts_requests, pools))
            streams, buffered = await self._deployment.gauges("epp_open_streams", "epp_buffered_bytes")
            left.clear()
            if busy_pools or streams:
                left[Check.RESERVATIONS] = (
                    f"{busy_pools} pools still count requests, and {streams:.0f} streams are open"
                )
            if buffered:
                left[Check.BUFFERS] = f"{buffered:.0f} bytes"
            return not left

        if not await comes_true(nothing_left, self._settle_s):
            for check, detail in (left or {Check.RESERVATIONS: "the picker does not answer"}).items():
                self._findings.fail(check, detail)


def _members(version: int) -> int:
    return ENDPOINTS_PER_POOL - (version % 3 == 2)


def _traffic(version: int) -> Json:
    algorithm = ALGORITHMS[version % len(ALGORITHMS)]
    key = {"consistentHash": {"type": "Body", "bodyField": "user"}} if algorithm == "ConsistentHash" else {}
    return {"algorithm": algorithm, **key}


def _counts_requests(pool: Json) -> bool:
    return any([pool["in_flight"], pool["waiting"], *(endpoint["in_flight"] for endpoint in pool["endpoints"])])


def _cpu_s(*processes: psutil.Process) -> float:
    return sum(process.cpu_times().user + process.cpu_times().system for process in processes)
