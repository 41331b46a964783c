"""Whether an endpoint should get requests, learned from its answers."""

from enum import Enum, auto

FAILURES_TO_SET_ASIDE = 3
FIRST_PROBE_AFTER_S = 1.0
LAST_PROBE_AFTER_S = 30.0
BUSY_FOR_S = 1.0


class Verdict(Enum):
    SERVED = auto()
    BUSY = auto()  # It works, and said "not now".
    FAILED = auto()


class Health:
    """An endpoint that keeps failing is set aside, then sent one probe at a time, ever more rarely."""

    __slots__ = ("_failures", "_next_probe_s", "_probe_gap_s", "busy_until_s", "reachable")

    def __init__(self) -> None:
        self._failures = 0
        self._probe_gap_s = FIRST_PROBE_AFTER_S
        self._next_probe_s = 0.0
        self.busy_until_s = float("-inf")
        self.reachable = True  # False while its own port refuses the scraper, whose next try is the probe.

    @property
    def set_aside(self) -> bool:
        return self._failures >= FAILURES_TO_SET_ASIDE or not self.reachable

    def accepts(self, now_s: float) -> bool:
        return self.reachable and (self._failures < FAILURES_TO_SET_ASIDE or now_s >= self._next_probe_s)

    def booked(self, now_s: float) -> None:
        if self._failures >= FAILURES_TO_SET_ASIDE and now_s >= self._next_probe_s:
            self._probe_gap_s = min(2 * self._probe_gap_s, LAST_PROBE_AFTER_S)
            self._next_probe_s = now_s + self._probe_gap_s

    def answered(self, verdict: Verdict, now_s: float) -> None:
        if verdict is Verdict.SERVED:
            self._failures = 0
            self.reachable = True
        elif verdict is Verdict.BUSY:
            self.busy_until_s = now_s + BUSY_FOR_S
        else:
            self._failures += 1
            if self._failures == FAILURES_TO_SET_ASIDE:
                self._probe_gap_s = FIRST_PROBE_AFTER_S
                self._next_probe_s = now_s + FIRST_PROBE_AFTER_S
