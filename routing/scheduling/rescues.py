"""Takes a request back from a server that has hung or reset, for another server of its pool.

A proxy's own retries cannot: they would need a timeout that is fixed in advance, and cannot wait to see whether the
server survived. So this is for a proxy that starts a request again when asked.
"""

from collections.abc import Callable

from msgspec.structs import replace

from routing.health.stalls import SHORTEST_STALL_S
from routing.model.endpoint import Endpoint
from routing.model.health import Verdict
from routing.queue.submission import Submission, TakenBack
from routing.scheduling.pool import Pending
from routing.scheduling.reservation import LastFailure, Reservation

RECHECK_S = 0.1


class Rescues:
    def __init__(self, clock: Callable[[], float], wake_at: Callable[[float], None]) -> None:
        self.are_on = True
        self._clock = clock
        self._wake_at = wake_at
        self._watched: dict[Endpoint, dict[Reservation, Callable[[], None]]] = {}
        self._next_check_s = float("-inf")

    def watch(self, reservation: Reservation, on_hung: Callable[[], None]) -> None:
        """`on_hung` is called if the request's server hangs, and must `unwatch` it."""
        if not self._watched:
            self._next_check_s = self._clock() + SHORTEST_STALL_S
            self._wake_at(self._next_check_s)
        self._watched.setdefault(reservation.endpoint, {})[reservation] = on_hung

    def unwatch(self, reservation: Reservation) -> None:
        """Before the reservation hears that the proxy used another endpoint."""
        if (watched := self._watched.get(reservation.endpoint)) and watched.pop(reservation, None) and not watched:
            del self._watched[reservation.endpoint]

    def tick(self) -> None:
        if not (self._watched and self.are_on):
            return
        now_s = self._clock()
        if now_s >= self._next_check_s:
            self._next_check_s = now_s + RECHECK_S
            doubted = [watched for watched in self._watched.values() if next(iter(watched)).endpoint_may_have_hung()]
            for reservation, on_hung in [pair for watched in doubted for pair in watched.items()]:
                if reservation.is_better_off_elsewhere():
                    on_hung()
        self._wake_at(self._next_check_s)

    def take_back_hung(self, reservation: Reservation) -> Pending:
        return _taken_back(reservation, Verdict.UNANSWERED, None)

    def take_back_reset(self, reservation: Reservation, failure: LastFailure) -> Pending | None:
        """`Suspects` decides whether it goes on."""
        was_reset = failure.status is None and not failure.never_connected and not reservation.record.failed_on
        if not (self.are_on and was_reset and reservation.may_be_taken_back_if_reset):
            return None
        return _taken_back(reservation, Verdict.FAILED, self._clock())


def _taken_back(reservation: Reservation, verdict: Verdict, reset_at_s: float | None) -> Pending:
    endpoint = reservation.endpoint
    ticket = replace(reservation.ticket, taken_from=endpoint.address)
    charge = reservation.take_back(verdict)
    return Submission.between_passes(ticket, charge, reservation.record.waited_for, TakenBack(endpoint, reset_at_s))
