"""Whether an endpoint should get requests. `routing.health` decides it; this is the result."""

from enum import Enum, auto

FAILURES_TO_EJECT = 3
FIRST_PAUSE_S = 1.0
LONGEST_PAUSE_S = 30.0
# One that has served nothing between this many busy spells is passed over even by hashing and splits.
BUSY_SPELLS_TO_PASS_OVER = 3


class Verdict(Enum):
    SERVED = auto()
    BUSY = auto()  # It works, and said "not now".
    FAILED = auto()  # It gave no answer, or an error for a request that another endpoint then served.
    ERROR = auto()  # It gave an error, which may be the request's fault.
    ABORTED = auto()  # The reply did not end. A proxy shows that alike whether the endpoint broke or the client left.
    UNANSWERED = auto()  # The client or the proxy dropped the request before any response.
    NOT_FOUND = auto()
    NO_SUCH_RANK = auto()  # The server says that the rank we named is out of range.


def verdict_of_status(status: int) -> Verdict | None:
    """For a server's own answer of 400 or more. None: the client is at fault."""
    if status in (429, 503):
        return Verdict.BUSY
    if status in (404, 501):
        return Verdict.NOT_FOUND
    return Verdict.ERROR if status >= 500 or status in (401, 403) else None


class Health:
    """An ejected endpoint gets one request at a time as a probe, ever more rarely."""

    __slots__ = (
        "_busy_spells",
        "_failures",
        "_next_probe_s",
        "_probes",
        "_refused_at_s",
        "asleep",
        "busy_until_s",
        "kv_cache_stuck",
        "no_such_rank",
        "outlier",
        "reachable",
        "stalled",
    )

    def __init__(self) -> None:
        self.reachable = True  # False while its own port refuses the scraper, whose next try is the probe.
        self.asleep = False  # As its metrics say.
        self.no_such_rank = False  # A server that has shrunk still reports the ranks that it had.
        self.kv_cache_stuck = False  # Its metrics showed a full KV cache with no request to hold it.
        self.stalled = False  # It takes requests and makes no progress on them.
        self.outlier = False  # It fails or aborts far more requests than its peers do.
        self.busy_until_s = float("-inf")
        self._failures = 0
        self._busy_spells = 0
        self._probes = 0
        self._refused_at_s = float("-inf")
        self._next_probe_s = float("-inf")

    @property
    def ejected(self) -> bool:
        return self.outlier or self.is_down

    @property
    def is_down(self) -> bool:
        """Ejected for something that no request can have caused."""
        return self._failures >= FAILURES_TO_EJECT or self.stalled or self._cannot_serve

    @property
    def _cannot_serve(self) -> bool:
        """Only a scrape can show that this is over, so it gets no probe."""
        return self.asleep or self.no_such_rank or not self.reachable

    @property
    def has_just_failed(self) -> bool:
        """It has served nothing since."""
        return self._failures > 0

    @property
    def keeps_refusing(self) -> bool:
        return self._busy_spells >= BUSY_SPELLS_TO_PASS_OVER

    def is_refusing(self, now_s: float) -> bool:
        return self.keeps_refusing and self.is_busy(now_s)

    def may_have_refused(self, sent_at_s: float) -> bool:
        """Of a request that has had no response. A proxy tells of a refusal only with the response of a later try."""
        return bool(self._failures or self._busy_spells or self._refused_at_s >= sent_at_s or not self.reachable)

    def is_busy(self, now_s: float) -> bool:
        return now_s < self.busy_until_s

    def accepts(self, now_s: float) -> bool:
        if self._cannot_serve or self.is_refusing(now_s):
            return False
        return not self.ejected or now_s >= self._next_probe_s

    def booked(self, now_s: float) -> None:
        if now_s >= self._next_probe_s and self.ejected:
            self._probes += 1
            self._next_probe_s = now_s + (LONGEST_PAUSE_S if self.stalled else _pause_s(self._probes))

    def served(self, now_s: float) -> None:
        self._failures = 0
        self._busy_spells = 0
        self.busy_until_s = min(self.busy_until_s, now_s + FIRST_PAUSE_S)
        self._next_probe_s = now_s  # If it is still ejected, the next probe need not wait.

    def port_answered(self) -> bool:
        """Another rank at its address has served. Says whether that changes anything."""
        had_failed = self._failures > 0
        self._failures = 0
        return had_failed

    def busy(self, now_s: float) -> None:
        self._refused_at_s = now_s
        if not self.is_busy(now_s):
            self.busy_until_s = now_s + _pause_s(self._busy_spells)
            self._busy_spells += 1

    def pause(self, now_s: float) -> None:
        self.busy_until_s = max(self.busy_until_s, now_s + FIRST_PAUSE_S)

    def failed(self, now_s: float) -> None:
        if self._failures == FAILURES_TO_EJECT - 1:
            self._before_ejection(now_s)
        self._failures += 1
        self._refused_at_s = now_s

    def set_outlier(self, outlier: bool, now_s: float) -> None:
        if outlier:
            self._before_ejection(now_s)
        self.outlier = outlier

    def stall(self, now_s: float) -> None:
        self.stalled = True
        self._next_probe_s = now_s + LONGEST_PAUSE_S  # A probe that hangs costs its client far more than an error.

    def _before_ejection(self, now_s: float) -> None:
        if not self.ejected:
            self._probes = 0
            self._next_probe_s = now_s + FIRST_PAUSE_S


def _pause_s(doublings: int) -> float:
    return min(FIRST_PAUSE_S * (1 << min(doublings, 16)), LONGEST_PAUSE_S)
