"""What became of each request, and the figures that the simulator and Locust both draw from that."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean

import msgspec

from loadtest.workloads.classes import UNCLASSED, RequestClass
from loadtest.workloads.model import Workload
from loadtest.workloads.sdk import Failure

LONG_WAIT_S = 60  # Common load balancers give up on a request that is silent for this long.
_REFUSALS = (429, 503)


class Record(msgspec.Struct, array_like=True, gc=False):
    """One turn, with all of its retries. Times are seconds from the start of the run."""

    user: int  # Its place in `Workload.users`.
    sent_s: float  # When its first attempt was due, even if it left later.
    input_tokens: int
    first_token_s: float | None = None
    ended_s: float = math.inf
    output_tokens: int = 0
    cached_tokens: int | None = None  # None: the server did not say.
    endpoint: str | None = None
    side: str | None = None  # The revision, in a split.
    error: str | None = None  # Why it was refused or broke off.
    error_status: int | None = None  # The HTTP status that came with the error.
    retries: int = 0
    request_class: RequestClass = UNCLASSED

    @property
    def succeeded(self) -> bool:
        return self.error is None and self.first_token_s is not None and self.ended_s < math.inf

    @property
    def ttft_s(self) -> float:
        return math.inf if self.first_token_s is None else self.first_token_s - self.sent_s

    @property
    def waited_s(self) -> float:
        """Until its first token, or until it ended without one."""
        return min(self.ttft_s, self.ended_s - self.sent_s)

    @property
    def decode_s(self) -> float:
        return math.inf if self.first_token_s is None else self.ended_s - self.first_token_s

    def started_in_time(self, cold_prefill_s: Callable[[int], float]) -> bool:
        return self.ttft_s <= self.request_class.ttft_limit_s(self.input_tokens, cold_prefill_s)

    def is_good(self, cold_prefill_s: Callable[[int], float]) -> bool:
        return (
            self.succeeded
            and self.started_in_time(cold_prefill_s)
            and self.decode_s <= self.request_class.decode_limit_s(self.output_tokens)
        )

    def may_be_good(self, now_s: float, cold_prefill_s: Callable[[int], float]) -> bool:
        """Of a request that is still open."""
        first_token_s = now_s if self.first_token_s is None else self.first_token_s
        return first_token_s - self.sent_s <= self.request_class.ttft_limit_s(self.input_tokens, cold_prefill_s)

    def begin_retry(self) -> None:
        """Forgets what the failed attempt brought."""
        self.retries += 1
        self.first_token_s = None
        self.cached_tokens = None
        self.endpoint = None
        self.side = None
        self.output_tokens = 0

    def end(self, at_s: float, failure: Failure | None) -> None:
        self.ended_s = at_s
        if failure:
            self.error = failure.error
            self.error_status = failure.status


class Score(msgspec.Struct, frozen=True):
    """Figures for the requests of the scored window. None is unknown."""

    from_s: float
    until_s: float
    requests: int
    goodput: float
    good_fraction: float
    finished_per_s: float  # Those that were answered in full within the window, whenever they were sent.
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
    # Reports of 0.1.0 lack the rest.
    worst_tenth_turns_per_hour: float | None = None
    ttft_over_60s_fraction: float | None = None  # With those that waited so long and got no token.
    ttft_met_fraction: float | None = None  # Those whose first token met their objective.
    admitted_good_fraction: float | None = None  # Of those that were not refused with 429 or 503.
    retries_per_request: float | None = None  # None: the clients never retry.
    mean_input_tokens: float | None = None  # Of those that were answered, as the server counted them.
    mean_output_tokens: float | None = None


def score(workload: Workload, records: Sequence[Record], cold_prefill_s: Callable[[int], float]) -> Score:
    """`records` has every request that was sent, answered or not."""
    looping = [number for number, user in enumerate(workload.users) if user.loops]
    return _score(workload, records, looping, cold_prefill_s)


def class_scores(
    workload: Workload, records: Sequence[Record], cold_prefill_s: Callable[[int], float]
) -> dict[str, Score]:
    """A score for each class of a mix, by name."""
    looping: dict[str, list[int]] = {}
    for number, user in enumerate(workload.users):
        if name := user.request_class.name:
            looping.setdefault(name, []).extend([number] if user.loops else [])
    by_class = defaultdict(list)
    for record in records:
        by_class[record.request_class.name].append(record)
    return {name: _score(workload, by_class[name], looping[name], cold_prefill_s) for name in sorted(looping)}


def _score(
    workload: Workload, records: Sequence[Record], looping_users: list[int], cold_prefill_s: Callable[[int], float]
) -> Score:
    until_s = workload.until_s
    # A run that was stopped before it had warmed up is scored whole.
    from_s = workload.scored_from_s if workload.scored_from_s < until_s else 0
    seconds = (until_s - from_s) or math.inf

    scored = [record for record in records if from_s <= record.sent_s <= until_s]
    # A user who is stuck for the whole window sends nothing in it, and must not drop out of the figures.
    spanning = (record for record in records if record.sent_s < from_s and record.ended_s >= until_s)
    scored += [record for record in spanning if not record.is_good(cold_prefill_s)]
    served = [record for record in scored if record.succeeded]
    good = sum(record.is_good(cold_prefill_s) for record in served)
    admitted = sum(record.error_status not in _REFUSALS for record in scored)
    finished = Counter(record.user for record in records if record.succeeded and from_s <= record.ended_s <= until_s)
    turns = sorted(finished[user] for user in looping_users)
    worst_tenth_turns = _mean(turns[: math.ceil(len(turns) / 10)])
    token_times = sorted(record.decode_s / (record.output_tokens - 1) for record in served if record.output_tokens > 1)
    errors = Counter(record.error or "unfinished" for record in scored if not record.succeeded)
    sides = Counter(record.side for record in scored if record.side is not None)

    ended = [record for record in scored if record.ended_s < math.inf]
    ttfts = _Times([record.ttft_s for record in served], [record.waited_s for record in ended])
    latencies = _Times(
        [record.ended_s - record.sent_s for record in served], [record.ended_s - record.sent_s for record in ended]
    )
    return Score(
        from_s=from_s,
        until_s=until_s,
        requests=len(scored),
        goodput=good / seconds,
        good_fraction=good / max(1, len(scored)),
        finished_per_s=finished.total() / seconds,
        mean_ttft_s=ttfts.mean(),
        p50_ttft_s=ttfts.quantile(0.5),
        p99_ttft_s=ttfts.quantile(0.99),
        mean_token_s=_mean(token_times),
        p99_token_s=quantile(token_times, 0.99),
        mean_latency_s=latencies.mean(),
        cache_hit_fraction=cache_hit_fraction(served),
        worst_tenth_turns=worst_tenth_turns,
        error_fraction=errors.total() / max(1, len(scored)),
        errors=dict(errors.most_common()),
        side_fractions={side: requests / sides.total() for side, requests in sorted(sides.items())},
        worst_tenth_turns_per_hour=None if worst_tenth_turns is None else 3600 * worst_tenth_turns / seconds,
        ttft_over_60s_fraction=_mean([record.waited_s >= LONG_WAIT_S for record in scored]),
        ttft_met_fraction=_mean([record.started_in_time(cold_prefill_s) for record in scored]),
        admitted_good_fraction=good / admitted if admitted else None,
        retries_per_request=_mean([record.retries for record in scored]) if workload.sdk else None,
        mean_input_tokens=_mean([record.input_tokens for record in served]),
        mean_output_tokens=_mean([record.output_tokens for record in served]),
    )


class _Times:
    """Each figure is the larger of that for the served requests and that for all, and unknown if none was served.

    The served alone would hide long waits that ended in a timeout. All together would be lowered by quick refusals.
    """

    def __init__(self, of_served: list[float], of_all: list[float]) -> None:
        self._samples = [sorted(of_served), sorted(of_all)] if of_served else []

    def mean(self) -> float | None:
        return max(map(fmean, self._samples), default=None)

    def quantile(self, fraction: float) -> float | None:
        return max((quantile(sample, fraction) or 0 for sample in self._samples), default=None)


def cache_hit_fraction(records: Sequence[Record]) -> float | None:
    """Some servers mention cached tokens only when there are any, so one mention makes the others zeros."""
    if all(record.cached_tokens is None for record in records):
        return None
    return sum(record.cached_tokens or 0 for record in records) / max(1, sum(record.input_tokens for record in records))


def quantile(ordered: Sequence[float], fraction: float) -> float | None:
    return ordered[max(0, math.ceil(fraction * len(ordered)) - 1)] if ordered else None


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None
