"""Whether an endpoint should get requests, learned from its answers."""

from collections.abc import Iterable
from enum import Enum, auto

FAILURES_TO_EJECT = 3
FIRST_PAUSE_S = 1.0
LONGEST_PAUSE_S = 30.0
# One that has served nothing between this many busy spells is passed over even by hashing and splits.
BUSY_SPELLS_TO_PASS_OVER = 3
# Cut replies in a row that tell against an endpoint, beside one with as many whole ones; and beside one that is
# merely not being cut, since the endpoint that cuts may be drawing all the traffic.
TELLING_STREAK, LONG_STREAK = 5, 20


class Verdict(Enum):
    SERVED = auto()
    BUSY = auto()  # It works, and said "not now".
    FAILED = auto()
    ABORTED = (
        auto()
    )  # The reply stopped midway. A proxy shows that alike whether the endpoint broke or the client left.
    NOT_FOUND = auto()


class Health:
    """An endpoint that keeps failing is set aside, then sent one probe at a time, ever more rarely."""

    __slots__ = ("_busy_spells", "_failures", "_next_probe_s", "_probes", "_streak", "busy_until_s", "reachable")

    def __init__(self) -> None:
        self._failures = self._probes = self._busy_spells = 0
        self._next_probe_s = self.busy_until_s = float("-inf")
        self.reachable = True  # False while its own port refuses the scraper, whose next try is the probe.
        self._streak = 0  # Of whole replies or, below zero, of cut ones.

    @property
    def ejected(self) -> bool:
        return self._failures >= FAILURES_TO_EJECT or not self.reachable

    @property
    def keeps_refusing(self) -> bool:
        return self._busy_spells >= BUSY_SPELLS_TO_PASS_OVER

    def is_refusing(self, now_s: float) -> bool:
        return self.keeps_refusing and self.is_busy(now_s)

    def is_busy(self, now_s: float) -> bool:
        return now_s < self.busy_until_s

    def accepts(self, now_s: float) -> bool:
        if self.is_refusing(now_s):
            return False
        return self.reachable and (self._failures < FAILURES_TO_EJECT or now_s >= self._next_probe_s)

    def cuts_alone(self, everyone: Iterable["Health"]) -> bool:
        """Clients leave every endpoint alike, so one that alone finishes nothing is cutting its replies itself."""
        if self._streak > -TELLING_STREAK:
            return False
        needed = 0 if self._streak <= -LONG_STREAK else TELLING_STREAK
        return any(other._streak >= needed for other in everyone)

    def booked(self, now_s: float) -> None:
        if self._failures >= FAILURES_TO_EJECT and now_s >= self._next_probe_s:
            self._probes += 1
            self._next_probe_s = now_s + _pause_s(self._probes)

    def answered(self, verdict: Verdict, now_s: float) -> None:
        if verdict is Verdict.SERVED:
            self._failures = self._busy_spells = 0
            self.busy_until_s = min(self.busy_until_s, now_s + FIRST_PAUSE_S)
            self._streak = max(0, self._streak) + 1
        elif verdict is Verdict.ABORTED:
            self._streak = min(0, self._streak) - 1
        elif verdict is Verdict.BUSY and not self.is_busy(now_s):
            self.busy_until_s = now_s + _pause_s(self._busy_spells)
            self._busy_spells += 1
        elif verdict is Verdict.FAILED:
            self._failures += 1
            if self._failures == FAILURES_TO_EJECT:
                self._probes, self._next_probe_s = 0, now_s + FIRST_PAUSE_S


def _pause_s(doublings: int) -> float:
    return min(FIRST_PAUSE_S * (1 << min(doublings, 16)), LONGEST_PAUSE_S)
