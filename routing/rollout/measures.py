"""A canary judged by what the picker itself saw of its requests, with no Prometheus."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from routing.config.rollout import Analysis, Metric
from routing.model.endpoint import Endpoint
from routing.model.observers import RequestObserver
from routing.model.record import RequestRecord
from routing.model.views import EndpointView
from routing.rollout.state_machine import Result

KEPT_TIMINGS = 2000
HUNG_TO_FAIL = 3
ABORTED_TO_COUNT = 5
# What stands for the stable revision's slowest first token and whole reply until enough have been seen.
ASSUMED_SLOWEST_FIRST_TOKEN_S = 30.0
ASSUMED_SLOWEST_REPLY_S = 300.0


class _Patience(NamedTuple):
    """A request has hung once it has waited `times` as long as the stable revision's slowest, and `at_least_s`."""

    times: float
    at_least_s: float


# A canary that finishes other requests may only have a cold cache, or a long answer to write.
PATIENCE = _Patience(5, 10.0)
PATIENCE_WHEN_NONE_FINISH = _Patience(2, 2.0)

_timings = partial(deque[float], maxlen=KEPT_TIMINGS)


class Waited(NamedTuple):
    for_first_token: bool  # Otherwise for the reply's end.
    seconds: float


@dataclass(slots=True)
class Tally:
    """One revision's requests since the last conclusive sample."""

    served: int = 0
    errors: int = 0
    aborted: int = 0  # Replies that stopped midway, by the endpoint's doing or the client's.
    rejected: int = 0  # As the client's fault.
    first_token_s: deque[float] = field(default_factory=_timings)
    per_token_s: deque[float] = field(default_factory=_timings)
    whole_s: deque[float] = field(default_factory=_timings)
    abandoned: deque[Waited] = field(default_factory=lambda: deque(maxlen=KEPT_TIMINGS))


class Measures(RequestObserver):
    """Follows the stable and the canary revision of one pool."""

    def __init__(self, pool_name: str, clock: Callable[[], float]) -> None:
        self._pool_name = pool_name
        self._clock = clock
        self._label = ""
        self._stable = ""
        self._canary: str | None = None
        self._tallies: dict[str | None, Tally] = {}
        self._earlier_stable = Tally()  # For when the stable revision has too little traffic, as at the last step.
        self.opened_at_s = clock()

    def open_window(self, label: str, stable: str, canary: str | None) -> None:
        if (label, stable) != (self._label, self._stable):
            self._tallies = {}
            self._earlier_stable = Tally()
        self._earlier_stable = max(self._tallies.get(stable, Tally()), self._earlier_stable, key=_enough_to_keep)
        self._label = label
        self._stable = stable
        self._canary = canary
        self._tallies = {stable: Tally(), canary: Tally()}
        self.opened_at_s = self._clock()

    def ended(self, record: RequestRecord) -> None:
        outcome = record.outcome
        for passed in record.passed:  # Another pool hid these failures from the client.
            for failure in passed.failures if passed.pool == self._pool_name else ():
                if tally := self._tallies.get(failure.side or ""):
                    tally.errors += 1
        if record.pool != self._pool_name or record.bodyless or not record.endpoint or not outcome:
            return
        for endpoint in record.failed_on:  # The proxy's retry hid these failures from the client.
            if tally := self._tallies.get(self._revision_of(endpoint)):
                tally.errors += 1
        if not (tally := self._tallies.get(self._revision_of(record.endpoint))):
            return
        now_s = self._clock()
        status = outcome.status or 0
        if status >= 500 or status == 429:
            tally.errors += 1
        elif outcome.succeeded:
            tally.served += 1
            tally.whole_s.append(now_s - record.decided_at_s)
            writing_from_s = record.decided_at_s
            tokens = outcome.output_tokens or 1
            if record.first_token_at_s is not None:
                tally.first_token_s.append(record.first_token_at_s - record.decided_at_s)
                writing_from_s = record.first_token_at_s
                tokens -= 1
            if tokens > 0:
                tally.per_token_s.append((now_s - writing_from_s) / tokens)
        elif status < 400:
            tally.abandoned.append(_waited(record, now_s))
            tally.aborted += status > 0
        else:
            tally.rejected += 1

    def results(
        self, analysis: Analysis, answering: Iterable[Endpoint], running: Iterable[RequestRecord]
    ) -> list[Result]:
        """One for each metric with a `measure`, and a failure of its own if the canary cannot serve at all."""
        endpoints = {endpoint for endpoint in answering if self._revision_of(endpoint) == self._canary}
        canary = self._tallies[self._canary]
        stable = self._tallies[self._stable]
        if stable.served + stable.errors < analysis.min_requests:
            stable = self._earlier_stable
        still_open = [_waited(record, self._clock()) for record in running if record.endpoint in endpoints]
        hung = _hung([*canary.abandoned, *still_open], canary, stable, analysis.min_requests)
        # Hung requests that were given up on may be among the aborted ones.
        judged = replace(canary, errors=canary.errors + max(0, _aborted_by_canary(canary, stable) - len(hung)))
        results = [_measure(m, judged, stable, hung, analysis.min_requests) for m in analysis.metrics if m.measure]
        if all(endpoint.health.ejected or endpoint.health.keeps_refusing for endpoint in endpoints):
            results.append(Result("availability", False, "every endpoint keeps failing or refusing, or is gone"))
        elif len(hung) >= HUNG_TO_FAIL and not canary.served:
            results.append(Result("availability", False, f"{len(hung)} requests hung, and none finished"))
        elif canary.rejected >= analysis.min_requests and not canary.served and stable.served > stable.rejected:
            results.append(Result("availability", False, f"all {canary.rejected} requests were answered with 4xx"))
        return results

    def _revision_of(self, endpoint: EndpointView) -> str:
        return endpoint.labels.get(self._label, "")


def _hung(waits: list[Waited], canary: Tally, stable: Tally, enough: int) -> list[Waited]:
    patience = PATIENCE if canary.served else PATIENCE_WHEN_NONE_FINISH

    def limit_s(seen_s: deque[float], assumed_s: float) -> float:
        return max(patience.at_least_s, patience.times * (max(seen_s) if len(seen_s) >= enough else assumed_s))

    first_token_s = limit_s(stable.first_token_s, ASSUMED_SLOWEST_FIRST_TOKEN_S)
    reply_s = limit_s(stable.whole_s, ASSUMED_SLOWEST_REPLY_S)
    return [wait for wait in waits if wait.seconds > (first_token_s if wait.for_first_token else reply_s)]


def _enough_to_keep(tally: Tally) -> int:
    return min(tally.served, KEPT_TIMINGS)


def _aborted_by_canary(canary: Tally, stable: Tally) -> int:
    """Clients leave both revisions alike, so this counts only aborts beyond the stable one's share and chance."""
    replies = canary.served + canary.aborted
    stable_replies = stable.served + stable.aborted
    if not replies or not stable_replies:
        return 0
    share = (canary.aborted + stable.aborted) / (replies + stable_replies)
    deviation = math.sqrt(replies * share * (1 - share) * (1 + replies / stable_replies))
    excess = canary.aborted - replies * stable.aborted / stable_replies
    return round(excess) if canary.aborted >= ABORTED_TO_COUNT and excess > 3 * deviation else 0


def _waited(record: RequestRecord, now_s: float) -> Waited:
    return Waited(record.streamed and record.first_token_at_s is None, now_s - record.decided_at_s)


def _measure(metric: Metric, canary: Tally, stable: Tally, hung: Sequence[Waited], enough: int) -> Result:
    value, requests = _value(metric, canary, hung)
    if requests < enough:
        return Result(metric.name, None, f"the canary has {requests} of the {enough} requests needed")
    if not metric.relative_to_stable:
        return Result.of(metric, value)
    base, base_requests = _value(metric, stable, ())
    if base_requests < enough:
        return Result(metric.name, None, f"the stable revision has {base_requests} of the {enough} requests needed")
    # Against a stable revision with no errors, a single one would otherwise be infinitely worse.
    return Result.of(metric, value / max(base, 1 / requests if metric.measure == "ErrorRate" else 1e-9))


def _value(metric: Metric, tally: Tally, hung: Sequence[Waited]) -> tuple[float, int]:
    """The figure, and how many requests it rests on."""
    if metric.measure == "ErrorRate":
        errors = tally.errors + len(hung)
        return errors / max(1, errors + tally.served), errors + tally.served
    if metric.measure == "TimeToFirstToken":
        timings = sorted([*tally.first_token_s, *(wait.seconds for wait in hung if wait.for_first_token)])
    else:
        timings = sorted(tally.per_token_s)
    return timings[math.ceil(metric.percentile / 100 * len(timings)) - 1] if timings else 0.0, len(timings)
