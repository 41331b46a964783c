"""Requests on which servers went down one after another, on their way to a fallback pool.

Such a prompt may crash engines, and must reach no more of them. But every open request looks like that when a whole
pool dies at once. So it waits for news of the servers that never got it: if they are down too, it was not the cause.
"""

from collections.abc import Callable, Mapping

from routing.model.load import STALE_AFTER_S
from routing.model.outcome import Refusal
from routing.model.request import Ticket
from routing.scheduling.eligibility import QUARANTINED
from routing.scheduling.pool import Pending, Pool

LONGEST_WAIT_S = STALE_AFTER_S  # Every endpoint is scraped within this.
RECHECK_S = 0.05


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
        if not self._is_suspect(submission.ticket):
            self._admit(submission)
        elif now_s >= deadline_s:
            self._refuse(submission, QUARANTINED)
        else:
            self._deadlines_s[submission] = deadline_s
            self._wake_at(now_s + RECHECK_S)

    def _is_suspect(self, ticket: Ticket) -> bool:
        passed = ticket.passed[-1]
        pool = self._pools.get(passed.pool)
        return bool(pool and pool.is_left_standing(ticket, passed.crashed))
