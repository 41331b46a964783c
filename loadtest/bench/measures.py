"""Sends one case's traffic to one subject, and reads what it cost from the operating system."""

import asyncio
import statistics
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import httpx
import psutil

from epp.config.options import LOOPBACK
from loadtest.bench.bodies import chat_bodies
from loadtest.bench.cases import KB, Case
from loadtest.bench.subjects import Subject
from loadtest.bench.wire import Client, RequestFailed, Upstream
from loadtest.harness.processes import cpu_clock

SETTLE_S = 1.0
WARM_UP_S = 1.0
STALL_SAMPLES = 15
MIN_LATENCY_SAMPLES = 2  # Percentiles need that many, however low the rate.
MAX_RAMP_S = 120
MAX_IDLE_CORES = 1.0
Figures = dict[str, float]


@dataclass
class Trial:
    case: Case
    subject: Subject
    upstream: Upstream
    seconds: float
    seed: int
    finished: int = 0

    async def idle(self) -> Figures:
        await asyncio.sleep(3 * SETTLE_S)
        cores = await self._cores_over(self.seconds)
        figures = {"idle_core_percent": 100 * cores[0], "memory_mb": self._memory_mb()}
        return figures | ({"ready_s": self.subject.ready_after_s} if self.subject.ready_after_s else {})

    async def cpu(self) -> Figures:
        """CPU for each request or chunk, less what the process uses when idle, which is mostly scraping."""
        case, upstream = self.case, self.upstream
        await asyncio.sleep(SETTLE_S)
        idle = await self._cores_over(self.seconds / 2)
        upstream.tokens, upstream.step_s = case.tokens, case.step_s

        def count() -> float:
            if not case.tokens:
                return self.finished
            return upstream.tokens_sent / (1 if case.measure == "chunk" else case.tokens)

        reply_s = case.tokens * case.step_s if case.measure == "request" else 0
        async with self._closed_loop(ramp_s=reply_s):
            async with asyncio.timeout(MAX_RAMP_S):
                while case.measure == "chunk" and len(upstream.streams) < case.clients:
                    await asyncio.sleep(0.1)
            await asyncio.sleep(WARM_UP_S)
            before, began_s = count(), time.perf_counter()
            busy = await self._cores_over(max(self.seconds, reply_s))
            rate = (count() - before) / (time.perf_counter() - began_s)
            figures = {"per_second": rate, "idle_core_percent": 100 * idle[0], "memory_mb": self._memory_mb()}
        if idle[0] > MAX_IDLE_CORES:
            raise RequestFailed(f"it uses {idle[0]:.1f} cores when idle, which hides the cost of requests")
        if not rate:
            raise RequestFailed("nothing finished")
        costs = [(used - spent_idle) / rate * 1e6 for used, spent_idle in zip(busy, idle, strict=True)]
        return dict(zip(("cpu_us", "envoy_cpu_us"), costs, strict=False)) | figures

    async def time_to_first_byte(self, port: int, per_second: float) -> Figures:
        """An open loop: requests leave on schedule, whatever became of those before them."""
        bodies, spare, times = self._bodies(), list[Client](), list[float]()

        async def send() -> None:
            body, sent_at_s = next(bodies), time.perf_counter()
            client = spare.pop() if spare else await Client.connect(port)
            await client.post(body)
            times.append(client.first_byte_at_s - sent_at_s)
            spare.append(client)

        warm_up = int(per_second * WARM_UP_S)
        samples = max(MIN_LATENCY_SAMPLES, int(per_second * self.seconds))
        async with asyncio.TaskGroup() as tasks:
            began_s = time.perf_counter()
            for number in range(warm_up + samples):
                await asyncio.sleep(began_s + number / per_second - time.perf_counter())
                tasks.create_task(send())
        for client in spare:
            client.transport.close()
        percentiles = statistics.quantiles(times[warm_up:], n=100, method="inclusive")
        return {"p50_ms": percentiles[49] * 1000, "p99_ms": percentiles[98] * 1000}

    async def stall(self) -> Figures:
        """The longest pause in a stream of a token a millisecond while one large request passes. The median of many."""
        watcher, sender = await Client.connect(self.subject.port), await Client.connect(self.subject.port)
        self.upstream.tokens, self.upstream.step_s = 10**9, self.case.step_s
        stream = asyncio.create_task(watcher.post(next(chat_bodies(KB, True, self.seed))))
        await asyncio.sleep(SETTLE_S)
        self.upstream.tokens, bodies, gaps = 0, self._bodies(), []
        for _ in range(STALL_SAMPLES):
            body = next(bodies)
            await asyncio.sleep(0.1)
            watcher.longest_gap_s = 0
            await sender.post(body)
            gaps.append(watcher.longest_gap_s)
        stream.cancel()
        for client in watcher, sender:
            client.transport.abort()
        return {"stall_ms": statistics.median(gaps) * 1000}

    @asynccontextmanager
    async def _closed_loop(self, ramp_s: float) -> AsyncIterator[None]:
        bodies = self._bodies()

        async def user(client: Client) -> None:
            try:
                while True:
                    await client.post(next(bodies))
                    self.finished += 1
            finally:
                client.transport.abort()

        async with asyncio.TaskGroup() as tasks:
            running = [tasks.create_task(self._scrape())] if self.case.scraped else []
            for _ in range(self.case.clients):
                running.append(tasks.create_task(user(await Client.connect(self.subject.port))))
                await asyncio.sleep(ramp_s / self.case.clients)
            yield
            for task in running:
                task.cancel()
        self.upstream.tokens = 0

    async def _scrape(self) -> None:
        async with httpx.AsyncClient(trust_env=False) as client:
            while True:
                (await client.get(f"http://{LOOPBACK}:{self.subject.metrics_port}/metrics")).raise_for_status()
                await asyncio.sleep(0.1)

    def _bodies(self) -> Iterator[bytes]:
        return chat_bodies(self.case.body_bytes, self.case.tokens > 0 or self.case.billed, self.seed, self.case.turns)

    async def _cores_over(self, seconds: float) -> list[float]:
        clocks = [cpu_clock(_family(process)) for process in (self.subject.process, self.subject.envoy) if process]
        before, began_s = [clock() for clock in clocks], time.perf_counter()
        await asyncio.sleep(seconds)
        return [(clock() - was) / (time.perf_counter() - began_s) for clock, was in zip(clocks, before, strict=True)]

    def _memory_mb(self) -> float:
        return sum(process.memory_info().rss for process in _family(self.subject.process)) / 1e6


def _family(process: psutil.Process) -> list[psutil.Process]:
    return [process, *process.children(recursive=True)]
