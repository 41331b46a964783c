"""What became of each request, and the figures that the simulator and Locust both draw from that."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean

import msgspec

from loadtest.workloads.synthetic import Workload

CAPACITY_GOOD_FRACTION = 0.9


class Record(msgspec.Struct, array_like=True, gc=False):
    """Times are seconds from the start of the run."""

    user: int  # Its place in `Workload.users`.
    sent_s: float  # When it was due, even if it left later.
    input_tokens: int
    first_token_s: float | None = None
    ended_s: float = math.inf
    output_tokens: int = 0
    cached_tokens: int | None = None  # None: the server did not say.
    endpoint: str | None = None
    side: str | None = None  # The revision, in a split.
    error: str | None = None  # Why it was refused or broke off.

    @property
    def succeeded(self) -> bool:
        return self.error is None and self.first_token_s is not None and self.ended_s < math.inf

    @property
    def ttft_s(self) -> float:
        return math.inf if self.first_token_s is None else self.first_token_s - self.sent_s

    @property
    def decode_s(self) -> float:
        return math.inf if self.first_token_s is None else self.ended_s - self.first_token_s

    def is_good(self, cold_prefill_s: Callable[[int], float]) -> bool:
        return (
            self.succeeded
            and self.ttft_s <= 1 + 2 * cold_prefill_s(self.input_tokens)
            and self.decode_s <= 1 + 0.05 * self.output_tokens
        )


class Score(msgspec.Struct, frozen=True):
    """Figures for the requests sent in the scored window. Latencies are of those that succeeded; None is unknown."""

    from_s: float
    until_s: float
    requests: int
    goodput: float
    good_fraction: float
    finished_per_s: float  # Those that ended well within the window, whenever they were sent.
    mean_ttft_s: float | None
    p50_ttft_s: float | None
    p99_ttft_s: float | None
    mean_token_s: float | None
    p99_token_s: float | None
    mean_latency_s: float | None
    cache_hit_fraction: float | None  # Of prompt tokens.
    worst_tenth_turns: float | None  # The mean turns finished by the worst-served tenth of a closed loop's users.
    error_fraction: float
    errors: dict[str, int]
    side_fractions: dict[str, float]


def _scored_window(workload: Workload, records: Sequence[Record]) -> tuple[float, float]:
    """Once a user of a closed loop has finished, the load is no longer what was asked for."""
    ends: dict[int, list[float]] = {}
    for record in records:
        ends.setdefault(record.user, []).append(record.ended_s)
    until_s = workload.until_s
    if workload.closed_loop:
        finishes = [max(times) for user, times in ends.items() if len(times) == len(workload.users[user].turns)]
        until_s = min([until_s, *finishes])
    if until_s == math.inf:
        until_s = max((record.sent_s for record in records), default=0)
    # A run that was over before it had warmed up is scored whole.
    return (workload.scored_from_s if workload.scored_from_s < until_s else 0), until_s


def score(workload: Workload, records: Sequence[Record], cold_prefill_s: Callable[[int], float]) -> Score:
    """`records` has every request that was sent, answered or not."""
    from_s, until_s = _scored_window(workload, records)
    seconds = (until_s - from_s) or math.inf
    sent = [record for record in records if from_s <= record.sent_s <= until_s]
    served = [record for record in sent if record.succeeded]
    finished = Counter(record.user for record in records if record.succeeded and from_s <= record.ended_s <= until_s)
    turns = sorted(finished[user] for user in range(len(workload.users))) if workload.closed_loop else []
    good = sum(record.is_good(cold_prefill_s) for record in served)
    ttfts = sorted(record.ttft_s for record in served)
    token_times = sorted(record.decode_s / (record.output_tokens - 1) for record in served if record.output_tokens > 1)
    errors = Counter(record.error or "unfinished" for record in sent if not record.succeeded)
    sides = Counter(record.side for record in sent if record.side is not None)
    return Score(
        from_s=from_s,
        until_s=until_s,
        requests=len(sent),
        goodput=good / seconds,
        good_fraction=good / max(1, len(sent)),
        finished_per_s=finished.total() / seconds,
        mean_ttft_s=_mean(ttfts),
        p50_ttft_s=quantile(ttfts, 0.5),
        p99_ttft_s=quantile(ttfts, 0.99),
        mean_token_s=_mean(token_times),
        p99_token_s=quantile(token_times, 0.99),
        mean_latency_s=_mean([record.ended_s - record.sent_s for record in served]),
        cache_hit_fraction=cache_hit_fraction(served),
        worst_tenth_turns=_mean(turns[: math.ceil(len(turns) / 10)]),
        error_fraction=errors.total() / max(1, len(sent)),
        errors=dict(errors.most_common()),
        side_fractions={side: requests / sides.total() for side, requests in sorted(sides.items())},
    )


def cache_hit_fraction(records: Sequence[Record]) -> float | None:
    """Some servers mention cached tokens only when there are any, so one mention makes the others zeros."""
    if all(record.cached_tokens is None for record in records):
        return None
    return sum(record.cached_tokens or 0 for record in records) / max(1, sum(record.input_tokens for record in records))


def capacity(good_fractions: Mapping[float, float]) -> float | None:
    """The highest load at which 90% are good, on a straight line to the next load tried. None: no load passed."""
    passed = max((load for load, good in good_fractions.items() if good >= CAPACITY_GOOD_FRACTION), default=None)
    if passed is None or passed == max(good_fractions):
        return passed
    failed = min(load for load in good_fractions if load > passed)
    margin = good_fractions[passed] - CAPACITY_GOOD_FRACTION
    return passed + (failed - passed) * margin / (good_fractions[passed] - good_fractions[failed])


def quantile(ordered: Sequence[float], fraction: float) -> float | None:
    return ordered[max(0, math.ceil(fraction * len(ordered)) - 1)] if ordered else None


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None
