"""A canary judged by what the picker itself saw of its requests, with no Prometheus."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from routing.config.rollout import Analysis, Metric
from routing.model.endpoint import Endpoint
from routing.model.request import Outcome
from routing.model.reservation import Observer, Reservation
from routing.rollout.state_machine import Result
from routing.scheduling.pool import Pool

KEPT_TIMINGS = 2000
# A request has hung once it has waited this many times as long as the stable revision's slowest, and this many
# seconds. A canary that finishes other requests may only have a cold cache, or a long answer to write.
PATIENCE, PATIENCE_WHEN_NONE_FINISH = (5, 10.0), (2, 2.0)
HUNG_TO_FAIL = 3
CUT_TO_COUNT = 5
# What stands for the stable revision's slowest first token and whole reply until enough have been seen.
ASSUMED_SLOWEST_S = {True: 30.0, False: 300.0}

_timings = partial(deque[float], maxlen=KEPT_TIMINGS)
Waited = tuple[bool, float]  # Whether for a first token or for the reply's end, and how long.


@dataclass(slots=True)
class Tally:
    """One revision's requests since the last conclusive sample."""

    served: int = 0
    errors: int = 0
    cut: int = 0  # Replies that stopped midway, by the endpoint's doing or the client's.
    rejected: int = 0  # As the client's fault.
    first_token_s: deque[float] = field(default_factory=_timings)
    per_token_s: deque[float] = field(default_factory=_timings)
    whole_s: deque[float] = field(default_factory=_timings)
    abandoned: deque[Waited] = field(default_factory=lambda: deque(maxlen=KEPT_TIMINGS))


class Measures(Observer):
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
            self._tallies, self._earlier_stable = {}, Tally()
        self._earlier_stable = max(self._tallies.get(stable, Tally()), self._earlier_stable, key=_enough_to_keep)
        self._label, self._stable, self._canary = label, stable, canary
        self._tallies = {stable: Tally(), canary: Tally()}
        self.opened_at_s = self._clock()

    def moved(self, reservation: Reservation, chosen: Endpoint) -> None:
        # The proxy's retry hid this failure from the client.
        retried = reservation.endpoint is not chosen and reservation.endpoint in reservation.offered
        if retried and (tally := self._tally_of(reservation, chosen)):
            tally.errors += 1

    def released(self, reservation: Reservation, outcome: Outcome) -> None:
        if not (tally := self._tally_of(reservation, reservation.endpoint)):
            return
        now_s, status = self._clock(), outcome.status or 0
        if status >= 500 or status == 429:
            tally.errors += 1
        elif outcome.succeeded:
            tally.served += 1
            tally.whole_s.append(now_s - reservation.booked_at_s)
            writing_from_s, tokens = reservation.booked_at_s, outcome.output_tokens or 1
            if reservation.first_token_at_s is not None:
                tally.first_token_s.append(reservation.first_token_at_s - reservation.booked_at_s)
                writing_from_s, tokens = reservation.first_token_at_s, tokens - 1
            if tokens > 0:
                tally.per_token_s.append((now_s - writing_from_s) / tokens)
        elif status < 400:
            tally.abandoned.append(_waited(reservation, now_s))
            tally.cut += status > 0
        else:
            tally.rejected += 1

    def results(self, pool: Pool, analysis: Analysis) -> list[Result]:
        """One for each metric with a `measure`, and a failure of its own if the canary cannot serve at all."""
        endpoints = [e for e in pool.placement.answering.endpoints if self._revision_of(e) == self._canary]
        canary, stable = self._tallies[self._canary], self._tallies[self._stable]
        if stable.served + stable.errors < analysis.min_requests:
            stable = self._earlier_stable
        hung = list(self._hung(endpoints, canary, stable, analysis.min_requests))
        # Hung requests that were given up on may be among the cut ones.
        judged = replace(canary, errors=canary.errors + max(0, _cut_by_canary(canary, stable) - len(hung)))
        results = [_measure(m, judged, stable, hung, analysis.min_requests) for m in analysis.metrics if m.measure]
        if all(endpoint.health.ejected or endpoint.health.keeps_refusing for endpoint in endpoints):
            results.append(Result("availability", False, "every endpoint keeps failing or refusing, or is gone"))
        elif len(hung) >= HUNG_TO_FAIL and not canary.served:
            results.append(Result("availability", False, f"{len(hung)} requests hung, and none finished"))
        elif canary.rejected >= analysis.min_requests and not canary.served and stable.served > stable.rejected:
            results.append(Result("availability", False, f"all {canary.rejected} requests were answered with 4xx"))
        return results

    def _hung(self, endpoints: list[Endpoint], canary: Tally, stable: Tally, enough: int) -> Iterator[Waited]:
        now_s = self._clock()
        times, at_least_s = PATIENCE if canary.served else PATIENCE_WHEN_NONE_FINISH
        slowest_s = {
            for_token: max(seen) if len(seen) >= enough else ASSUMED_SLOWEST_S[for_token]
            for for_token, seen in ((True, stable.first_token_s), (False, stable.whole_s))
        }
        still_open = [
            _waited(reservation, now_s) for e in endpoints for reservation in e.reservations if not reservation.shadow
        ]
        for for_token, waited_s in (*canary.abandoned, *still_open):
            if waited_s > max(at_least_s, times * slowest_s[for_token]):
                yield for_token, waited_s

    def _revision_of(self, endpoint: Endpoint) -> str:
        return endpoint.spec.labels.get(self._label, "")

    def _tally_of(self, reservation: Reservation, endpoint: Endpoint) -> Tally | None:
        ours = (
            reservation.pool.name == self._pool_name
            and not reservation.shadow
            and not reservation.ticket.request.bodyless
        )
        return self._tallies.get(self._revision_of(endpoint)) if ours else None


def _enough_to_keep(tally: Tally) -> int:
    return min(tally.served, KEPT_TIMINGS)


def _cut_by_canary(canary: Tally, stable: Tally) -> int:
    """Clients leave both revisions alike, so these are the cuts beyond the stable one's share and beyond chance."""
    replies, stable_replies = canary.served + canary.cut, stable.served + stable.cut
    if not replies or not stable_replies:
        return 0
    share = (canary.cut + stable.cut) / (replies + stable_replies)
    deviation = math.sqrt(replies * share * (1 - share) * (1 + replies / stable_replies))
    excess = canary.cut - replies * stable.cut / stable_replies
    return round(excess) if canary.cut >= CUT_TO_COUNT and excess > 3 * deviation else 0


def _waited(reservation: Reservation, now_s: float) -> Waited:
    return reservation.ticket.request.streamed and reservation.first_token_at_s is None, now_s - reservation.booked_at_s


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
        timings = sorted([*tally.first_token_s, *(waited_s for for_token, waited_s in hung if for_token)])
    else:
        timings = sorted(tally.per_token_s)
    return timings[math.ceil(metric.percentile / 100 * len(timings)) - 1] if timings else 0.0, len(timings)
