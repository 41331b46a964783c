"""Runs a case on each subject in turn, over the same model servers, so that their figures can be compared."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager

from loadtest.bench.billed import check_billed
from loadtest.bench.cases import Case
from loadtest.bench.measures import Figures, Trial
from loadtest.bench.subjects import can_run, started
from loadtest.bench.wire import RequestFailed, Upstream
from routing.model.address import split_address


async def run_case(case: Case, programs: Mapping[str, str], seconds: float, seed: int) -> dict[str, Figures | str]:
    """Each subject's figures, or why it has none."""
    upstream = Upstream(streams_usage=case.billed)

    @asynccontextmanager
    async def trial_of(name: str) -> AsyncIterator[Trial]:
        stack = ExitStack()
        try:
            subject = await asyncio.to_thread(stack.enter_context, started(name, programs[name], case, endpoints))
            yield Trial(case, subject, upstream, seconds, seed)
        finally:
            await asyncio.to_thread(stack.close)

    async def each(names: list[str], per_second: float | None = None) -> dict[str, Figures | str]:
        results: dict[str, Figures | str] = {}
        for name in names:
            try:
                async with trial_of(name) as trial:
                    results[name] = await _measure(trial, per_second, split_address(endpoints[0])[1])
            except* (RequestFailed, OSError) as failures:
                results[name] = f"has no figures: {str(failures.exceptions[0]) or 'timed out'}"
            upstream.tokens = 0
        return results

    async with AsyncExitStack() as servers:
        endpoints = await upstream.listen(case.endpoints, servers)
        names = [name for name in programs if can_run(name, case)]
        if case.measure != "latency":
            return await each(names)
        # Everyone gets half of the highest rate of the Go EPP, or else of ours.
        [pace] = (await each(["go-epp" if "go-epp" in names else names[0]])).values()
        return dict.fromkeys(names, pace) if isinstance(pace, str) else await each(names, pace["per_second"] / 2)


async def _measure(trial: Trial, per_second: float | None, direct_port: int) -> Figures:
    if trial.case.measure == "idle":
        return await trial.idle()
    if trial.case.measure == "stall":
        return await trial.stall()
    if per_second is None:
        figures = await trial.cpu()
        if trial.case.billed and trial.subject.admin_port:
            await check_billed(trial.subject.admin_port, trial.subject.metrics_port or 0, trial.finished)
        return figures
    direct = await trial.time_to_first_byte(direct_port, per_second)
    routed = await trial.time_to_first_byte(trial.subject.port, per_second)
    return {f"added_{name}": routed[name] - direct[name] for name in routed} | {"per_second": per_second}
