"""Requests that may crash engines, on their way to a second pass. Each waits for the news that would clear it.

One on which servers went down one after another must reach no more of them. But every open request looks like that
when a whole pool dies at once. So it waits for news of the servers that never got it: if they are down too, it was not
the cause. One whose server reset, in a pool with no other to spare, waits for a scrape to show that server still up.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from routing.model.load import STALE_AFTER_S
from routing.model.outcome import Reason, Refusal
from routing.scheduling.eligibility import QUARANTINED
from routing.scheduling.pool import Pending, Pool

LONGEST_WAIT_S = STALE_AFTER_S  # Every endpoint is scraped within this.
RECHECK_S = 0.05
SCRAPE_IN_TRANSIT_S = 0.25  # A page that comes sooner after a reset may have been written before it.
_MAY_BE_THE_CAUSE = Refusal(
    Reason.NO_ENDPOINTS, "The server may have gone down on this request, so the pool's last one did not get it.", 1
)


class _Suspicion(NamedTuple):
    refusal: Refusal
    may_be_cleared: bool = True


class Suspects:
    def __init__(
        self,
        pools: Mapping[str, Pool],
        clock: Callable[[], float],
        wake_at: Callable[[float], None],
        admit: Callable[[Pending], None],
        refuse: Callable[[Pending, Refusal], None],
    ) -> None:
        self._pools = pools
        self._clock = clock
        self._wake_at = wake_at
        self._admit = admit
        self._refuse = refuse
        self._deadlines_s: dict[Pending, float] = {}

    def admit_once_cleared(self, submission: Pending) -> None:
        """Most requests are under no suspicion, and go at once."""
        self._decide(submission, self._clock() + LONGEST_WAIT_S)

    def tick(self) -> None:
        for submission in list(self._deadlines_s):
            deadline_s = self._deadlines_s.pop(submission)
            if submission.on_decided:  # Otherwise its client has left.
                self._decide(submission, deadline_s)

    def _decide(self, submission: Pending, deadline_s: float) -> None:
        now_s = self._clock()
        if not (suspicion := self._suspicion(submission, now_s)):
            self._admit(submission)
        elif now_s >= deadline_s or not suspicion.may_be_cleared:
            self._refuse(submission, suspicion.refusal)
        else:
            self._deadlines_s[submission] = deadline_s
            self._wake_at(now_s + RECHECK_S)

    def _suspicion(self, submission: Pending, now_s: float) -> _Suspicion | None:
        ticket = submission.ticket
        if not submission.taken_back:
            passed = ticket.passed[-1]
            pool = self._pools.get(passed.pool)
            return _Suspicion(QUARANTINED) if pool and pool.is_left_standing(ticket, passed.crashed) else None
        endpoint, reset_at_s = submission.taken_back
        pool = self._pools.get(str(ticket.pool))
        if reset_at_s is None or not pool or pool.health.reach_from(endpoint) > 1:
            return None
        if endpoint.scraped_at_s > reset_at_s + SCRAPE_IN_TRANSIT_S:
            return None
        return _Suspicion(_MAY_BE_THE_CAUSE, endpoint.health.reachable and endpoint.fresh_load(now_s) is not None)
