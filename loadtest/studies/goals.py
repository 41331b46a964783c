"""What the scheduler must achieve with default settings on the 8B profile. Each goal gives its verdicts."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from loadtest.report.capacity import capacity, next_load
from loadtest.report.model import Row
from loadtest.studies.cases import AGENTS, CONVERSATION, DOCUMENTS, Case
from loadtest.studies.fleets import LONG_PAUSE_S
from loadtest.studies.sweep import CLOSE, Result, worst_ratios
from loadtest.studies.verdicts import Verdict
from loadtest.workloads.mixes import MIXES
from loadtest.workloads.model import MAX_PAUSE_S

RowsOf = Callable[[Case, Sequence[str]], list[Row]]  # Simulates a case under each policy.

_CAPACITY_PRECISION = 0.05
_CAPACITY_ROUNDS = 10
# Those of version 0.1.0's policy on today's engine model, as the mean of seeds 2 to 4.
_RELEASED_GOODPUT = {Case(CONVERSATION, 8): 24.05, Case(DOCUMENTS, 10): 32.17}
_RELEASED_CAPACITY = {Case(CONVERSATION, 8): 8.3, Case(DOCUMENTS, 10): 9.2}
_RELEASED_SHARE_WITH_REPLICAS = {Case(AGENTS, 32): 0.909, Case(CONVERSATION, 8): 0.983}


def never_worse(results: Sequence[Result]) -> Iterator[Verdict]:
    ratios = worst_ratios(results)
    case = f"{len(results)} random fleets"
    yield Verdict(case, "fleets within 5%", sum(ratio >= CLOSE for ratio in ratios), len(ratios), "all judged", 0.97)
    yield Verdict(case, "worst ratio", min(ratios, default=0), 1, "the best rival", 0.85)


def no_collapse(rows_of: RowsOf) -> Iterator[Verdict]:
    yield from _overload(rows_of, MAX_PAUSE_S, judged=(32, 48, 96), lighter=(24, 28, 40), share_of_peak=2 / 3)
    yield from _overload(rows_of, LONG_PAUSE_S, judged=(80, 128), lighter=(40, 48, 64), share_of_peak=1 / 2)


def no_collapse_with_retries(rows_of: RowsOf) -> Iterator[Verdict]:
    """The same figures with clients that give up at 60 s and retry. They have no targets."""

    def with_retries(case: Case, policies: Sequence[str]) -> list[Row]:
        return rows_of(replace(case, trouble="clients give up at 60 s"), policies)

    return (replace(verdict, target=None) for verdict in no_collapse(with_retries))


def _overload(
    rows_of: RowsOf, max_pause_s: float, judged: Sequence[int], lighter: Sequence[int], share_of_peak: float
) -> Iterator[Verdict]:
    """The best baseline is the one that finishes most. The `lighter` loads are run only to find Auto's peak."""
    cases = {users: Case(AGENTS, users, overloaded=True, max_pause_s=max_pause_s) for users in (*judged, *lighter)}
    auto = {users: rows_of(case, ["auto"])[0] for users, case in cases.items()}
    peak = max(auto.values(), key=lambda row: _figure(row, "goodput"))
    for users in judged:
        case = cases[users]
        best = max(rows_of(case, case.baselines()), key=lambda row: _figure(row, "finished_per_s"))
        yield _against(case, "finished_per_s", auto[users], best, 1.4)
        yield _against(case, "p99_ttft_s", auto[users], best, 2, at_least=False)
        yield _against(case, "worst_tenth_turns_per_hour", auto[users], best, 1)
        yield _against(case, "error_fraction", auto[users], best, None, at_least=False)
        against_peak = _against(case, "goodput", auto[users], peak, share_of_peak)
        yield replace(against_peak, which=f"its own peak, at {peak.load:g}")


def priority(rows_of: RowsOf) -> Iterator[Verdict]:
    """A light class beside a flood of batch work: with a higher priority, and then as another tenant."""
    for name in "priority", "tenants":
        mix = MIXES[name]
        flood, light = mix.classes
        alone = Case(flood.workload, flood.load, endpoints=mix.endpoints, seconds=float(mix.duration))
        best = max(rows_of(alone, ["auto", "least-request"]), key=lambda row: _figure(row, "finished_per_s"))
        [auto] = rows_of(Case(name, 1), ["auto"])
        in_time = _figure(auto, f"{light.name}.ttft_met_fraction")
        yield Verdict(name, f"{light.name} with a token within {light.ttft:g} s", in_time, 1, "all", 0.99)
        finished = _figure(auto, f"{flood.name}.finished_per_s")
        which = f"{flood.name} alone, under {best.name}"
        yield Verdict(name, f"{flood.name} finished/s", finished, _figure(best, "finished_per_s"), which, 0.9)


def objectives(rows_of: RowsOf) -> Iterator[Verdict]:
    """Capacity is the best of several policies', so that a low one of its own does not make the goal easier."""
    start = Case("objectives", 1)
    most, which = max((_capacity(rows_of, start, name), name) for name in ("auto", "least-request", "lmetric"))
    case = start.scaled(2 * most)
    [auto] = rows_of(case, ["auto"])
    [sheddable] = MIXES["objectives"].classes
    yield Verdict(str(case), "admitted requests that are good", _figure(auto, "admitted_good_fraction"), 1, "all", 0.95)
    yield Verdict(str(case), "goodput", _figure(auto, "goodput"), most * sheddable.load, f"capacity of {which}", 0.85)


def released_gains(rows_of: RowsOf) -> Iterator[Verdict]:
    for case, released in _RELEASED_GOODPUT.items():
        yield Verdict(str(case), "goodput", _figure(rows_of(case, ["auto"])[0], "goodput"), released, "0.1.0", 0.95)
    for case, released in _RELEASED_CAPACITY.items():
        name = case.workload.removesuffix(".jsonl")
        yield Verdict(name, "capacity", _capacity(rows_of, case, "auto", step=1.1), released, "0.1.0", 0.95)
    for case, released in _RELEASED_SHARE_WITH_REPLICAS.items():
        replicated = replace(case, trouble="4 replicas")
        share = _against(case, "goodput", rows_of(replicated, ["auto"])[0], rows_of(case, ["auto"])[0], None).ratio
        yield Verdict(str(replicated), "share of one replica's goodput", share, released, "0.1.0", 0.95)


def _capacity(rows_of: RowsOf, start: Case, policy: str, step: float = 2) -> float:
    good: dict[float, float] = {}
    load: float | None = start.load
    while load and len(good) < _CAPACITY_ROUNDS:
        good[load] = _figure(rows_of(replace(start, load=load), [policy])[0], "good_fraction")
        load = next_load(good, _CAPACITY_PRECISION, whole=False, step=step)
    return capacity(good) or 0


def _against(case: Case, figure: str, auto: Row, other: Row, target: float | None, at_least: bool = True) -> Verdict:
    ours = _figure(auto, figure, at_least)
    return Verdict(str(case), figure, ours, _figure(other, figure, at_least), other.name, target, at_least)


def _figure(row: Row, figure: str, higher_is_better: bool = True) -> float:
    """A figure that is unknown, because nothing was answered, is the worst there is."""
    if (value := row.mean(figure)) is None:
        return 0 if higher_is_better else math.inf
    return value
