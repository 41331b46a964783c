"""Random fleets: a workload, a size, a cache, a speed and a load, all drawn from a seed."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from itertools import islice
from pathlib import Path
from random import Random
from typing import NamedTuple

import msgspec

from loadtest.engine.model import Profile
from loadtest.report.capacity import capacity, next_load
from loadtest.report.scoring import Record, quantile, score
from loadtest.simulation.baselines import BASELINES
from loadtest.simulation.gateway import Strategy
from loadtest.simulation.scenario import Change, Scenario
from loadtest.simulation.simulator import simulate
from loadtest.workloads.model import MAX_PAUSE_S, Source, Turn, Workload
from loadtest.workloads.synthetic import BUILT_IN
from loadtest.workloads.traffic import Traffic

WORKLOADS = (*BUILT_IN, "mixed")
ENDPOINTS = 2, 32
SLOWDOWNS = 1, 8
CACHE_TOKENS = 32_768, 1_048_576
TIMES_KNEE = 0.3, 3
LONG_PAUSE_S = 600
MAX_RUN_REQUESTS = 12_000

_WANTED_REQUESTS = 2_500
_KNEE_POLICY = "lmetric"  # It is cache-aware, has nothing to tune, and is quick to simulate.
_KNEE_PRECISION = 0.25
_KNEE_ROUNDS = 8
_REPLY_SHARE = 0.25  # Of the cache. Replies are cut to this, and prompts to the rest, so that each request can run.


class Rates(msgspec.Struct, frozen=True):
    """The part of a `Score` by which fleets are compared."""

    from_s: float
    until_s: float
    requests: int
    goodput: float
    good_fraction: float
    finished_per_s: float


class Fleet(msgspec.Struct, frozen=True):
    number: int
    seed: int  # Of its traffic.
    workload: str
    max_pause_s: float
    endpoints: int
    kv_cache_tokens: int
    slowdown: float
    times_knee: float
    seconds: float

    @classmethod
    def draw(
        cls, seed: int, number: int, workloads: Sequence[str] = WORKLOADS, max_requests: int = MAX_RUN_REQUESTS
    ) -> "Fleet":
        """Workloads take turns. The rest is log-uniform, and does not depend on how many fleets are drawn."""
        rng = Random(f"{seed} {number}")

        def between(low: float, high: float) -> float:
            return low * math.pow(high / low, rng.random())

        workload = workloads[number % len(workloads)]
        traits = _traits_of(workload)
        long_pauses = rng.random() < 0.5 and traits.pauses_long
        smallest_cache = max(CACHE_TOKENS[0], traits.long_prompt_tokens / (1 - _REPLY_SHARE))
        cache_tokens = 1024 * math.ceil(between(smallest_cache, CACHE_TOKENS[1]) / 1024)
        slowdown = round(between(*SLOWDOWNS), 1)
        times_knee = round(between(*TIMES_KNEE), 2)

        # A simulation costs by the request, so a fleet that serves many is kept small, and its run short.
        longest_s = traits.seconds * math.sqrt(slowdown)  # Slow engines take longer to settle.
        shortest_s = longest_s / 4
        overload = 1 if traits.closed_loop else max(1, times_knee)
        endpoint_rate = overload / (traits.request_s * slowdown)
        fewest, most = ENDPOINTS
        affordable = max_requests / (endpoint_rate * shortest_s)
        endpoints = round(between(fewest, min(most, max(fewest, affordable))))
        wanted_s = _WANTED_REQUESTS / (endpoint_rate * endpoints)
        return cls(
            number=number,
            seed=rng.getrandbits(24),
            workload=workload,
            max_pause_s=LONG_PAUSE_S if long_pauses else MAX_PAUSE_S,
            endpoints=endpoints,
            kv_cache_tokens=cache_tokens,
            slowdown=slowdown,
            times_knee=times_knee,
            seconds=round(min(longest_s, max(shortest_s, wanted_s))),
        )

    @property
    def source(self) -> Source:
        return Traffic(workload=self.workload).source

    @property
    def workload_label(self) -> str:
        return Path(self.workload).name + (", long pauses" if self.max_pause_s > MAX_PAUSE_S else "")

    def __str__(self) -> str:
        engines = f"{self.endpoints} x {self.kv_cache_tokens} tokens, {self.slowdown:g} times slower"
        traffic = f"{self.times_knee:g} times the knee, {self.seconds:g} s, seed {self.seed}"
        return f"{self.workload_label}, {engines}, {traffic}"

    def score(self, load: float, scenario: Scenario, strategy: Strategy, repeat: int = 0) -> Rates:
        """`scenario` gives the engine that is slowed. The objective's times are stretched as much."""
        profile = msgspec.structs.replace(scenario.profile, kv_cache_tokens=self.kv_cache_tokens)
        slowed = tuple(Change(0, "slow", number, self.slowdown) for number in range(self.endpoints))
        scenario = replace(scenario, endpoints=self.endpoints, profile=profile, changes=slowed)
        workload = _workload_of(self, load, repeat)

        def cold_prefill_s(tokens: int) -> float:
            return self.slowdown * profile.cold_prefill_s(tokens)

        # An overloaded fleet takes longer to empty than to run, and requests that are already late change no rate.
        may_be_good = partial(Record.may_be_good, cold_prefill_s=cold_prefill_s)
        records = simulate(workload, scenario, strategy, self.seed + repeat, may_be_good)
        return msgspec.convert(score(workload, records, cold_prefill_s), Rates, from_attributes=True)

    def find_load(self, scenario: Scenario) -> float:
        """The knee is a fixed baseline's capacity on this fleet, so the load does not depend on who is judged."""
        source = self.source
        room = min(1, self.kv_cache_tokens / scenario.profile.kv_cache_tokens)
        guess = source.default_load * self.endpoints / source.endpoints * math.sqrt(room) / self.slowdown
        load: float | None = self._rounded(guess)
        good: dict[float, float] = {}
        while load and len(good) < _KNEE_ROUNDS:
            scored = self.score(load, scenario, BASELINES[_KNEE_POLICY])
            good[load] = scored.good_fraction if scored.requests else 1
            load = next_load(good, _KNEE_PRECISION, whole=source.unit == "users")
        return self._rounded(self.times_knee * (capacity(good) or min(good)))

    def _rounded(self, load: float) -> float:
        return max(1, round(load)) if self.source.unit == "users" else float(f"{load:.3g}")


@lru_cache(1)
def _workload_of(fleet: Fleet, load: float, repeat: int) -> Workload:
    workload = fleet.source.workload(load, fleet.seed + repeat, fleet.seconds, fleet.max_pause_s)
    reply_tokens = int(_REPLY_SHARE * fleet.kv_cache_tokens)
    workload = workload.clipped(fleet.kv_cache_tokens - reply_tokens, reply_tokens)
    users = [
        replace(user, request_class=msgspec.structs.replace(user.request_class, time_scale=fleet.slowdown))
        for user in workload.users
    ]
    return replace(workload, users=users)


class _Traits(NamedTuple):
    closed_loop: bool
    seconds: float
    request_s: float  # About how much of an unslowed engine's time a request takes.
    long_prompt_tokens: float  # The 95th percentile. With a smaller cache, cutting prompts would change the workload.
    pauses_long: bool  # It has pauses that only the longer cap cuts.


@cache
def _traits_of(name: str) -> _Traits:
    workload = Traffic(workload=name).source.workload(max_pause_s=LONG_PAUSE_S)
    turns = [turn for user in workload.users[:500] for turn in islice(user.turns, 30)]
    return _Traits(
        closed_loop=workload.closed_loop,
        seconds=workload.until_s,
        request_s=_mean_request_s(turns),
        long_prompt_tokens=quantile(sorted(turn.transcript.tokens for turn in turns), 0.95) or 0,
        pauses_long=any(turn.think_s == LONG_PAUSE_S for turn in turns),
    )


def _mean_request_s(turns: list[Turn]) -> float:
    """With full batches and an endless cache: each new token is computed, and each decode step reads the prompt."""
    profile = Profile()
    seen: set[int] = set()
    seconds = 0.0
    for turn in turns:
        segments = turn.transcript.segments
        cached = max((segment.end for segment in segments if segment.key in seen), default=0)
        seen.update(segment.key for segment in segments)
        seconds += profile.compute_bound_token_us * 1e-6 * (turn.transcript.tokens - cached + turn.output_tokens)
        seconds += profile.decode_attention_ns * 1e-9 * turn.transcript.tokens * turn.output_tokens
    return seconds / len(turns)
