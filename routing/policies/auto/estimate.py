"""What Auto expects of an endpoint: how fast it prefills, how much it has still to do, and who else is using it."""

from dataclasses import dataclass, field
from math import exp
from typing import NamedTuple

from routing.model.views import AttemptView

FIRST_GUESS_S = 25e-6  # For a unit of work: an 8B model on an H100.
CLOCK_TICK_S = 0.001
SAMPLE_WORK = 30_000
MEMORY_WORK = 500_000
MEMORY_SAMPLES = 200
SAME_SPEED = 1.3  # Speeds within this ratio of the pool's count as equal to it, or noise would break every tie.


class Speed:
    """Seconds for a unit of work. Long prompts tell the most, and one odd sample cannot move it far."""

    def __init__(self) -> None:
        self.work_s = FIRST_GUESS_S
        self.evidence_work = 0.0

    def observe(self, work: float, seconds: float) -> None:
        self.evidence_work = work + self.evidence_work / (1 + max(work / MEMORY_WORK, 1 / MEMORY_SAMPLES))
        self.work_s *= min(4, max(0.25, (seconds + CLOCK_TICK_S) / work / self.work_s)) ** (work / self.evidence_work)


class PrefillShare:
    """The share of recent time that prefill has been booked for. Recent is as long as `window_work` takes."""

    def __init__(self, window_work: float) -> None:
        self._window_work = window_work
        self._share = 0.0
        self._at_s = float("-inf")

    def with_work(self, work: float, now_s: float, work_s: float) -> float:
        return self._share * exp((self._at_s - now_s) / (self._window_work * work_s)) + work / self._window_work

    def add(self, work: float, now_s: float, work_s: float) -> None:
        self._share = self.with_work(work, now_s, work_s)
        self._at_s = now_s

    def withdraw(self, work: float, added_at_s: float, now_s: float, work_s: float) -> None:
        """For prefill that was booked and never done."""
        self.add(-work * exp((added_at_s - now_s) / (self._window_work * work_s)), now_s, work_s)
        self._share = max(0, self._share)


class Backlog:
    """Engines prefill in order of arrival. A reply that is not streamed shows no first token, so the clock ends it."""

    def __init__(self) -> None:
        self._work_of: dict[AttemptView, float] = {}
        self._work = 0.0
        self._head_began_s = 0.0
        self._sample_began_s = 0.0
        self._sample_work = 0.0

    def seconds(self, now_s: float, work_s: float) -> float:
        while self._work_of:
            head, work = next(iter(self._work_of.items()))
            done_s = now_s - self._head_began_s
            takes_s = work * work_s
            if done_s < takes_s or head.ticket.request.streamed:
                return max(0, self._work * work_s - min(done_s, takes_s))
            self.remove(head, self._head_began_s + takes_s)
        return 0.0

    def add(self, attempt: AttemptView, work: float, now_s: float) -> None:
        if not self._work_of:
            self._head_began_s = self._sample_began_s = now_s
            self._work = self._sample_work = 0.0
        self._work_of[attempt] = work
        self._work += work

    def first_token(self, attempt: AttemptView, now_s: float) -> tuple[float, float] | None:
        """Prompts share steps, so speed is sampled over a stretch of prefill. Gives its work and seconds as it ends."""
        if attempt not in self._work_of:
            return None
        self._sample_work += self._pop(attempt, now_s)
        if self._work_of and self._sample_work < SAMPLE_WORK:
            return None
        work = self._sample_work
        seconds = now_s - self._sample_began_s
        self._sample_work = 0.0
        self._sample_began_s = now_s
        return (work, seconds) if seconds >= 0 else None

    def remove(self, attempt: AttemptView, now_s: float) -> None:
        if attempt in self._work_of:
            self._pop(attempt, now_s)
            self.spoil_sample()

    def spoil_sample(self) -> None:
        """Drops the sample under way, since the engine is also spending time on something else."""
        self._sample_began_s = float("inf")

    def _pop(self, attempt: AttemptView, now_s: float) -> float:
        if attempt is next(iter(self._work_of)):
            self._head_began_s = now_s
        work = self._work_of.pop(attempt)
        self._work -= work
        return work


class Others(NamedTuple):
    """Load that a scrape showed, and that the picker did not send."""

    requests: int = 0
    queued_requests: int = 0
    size_bytes: float = 0.0


@dataclass(slots=True)
class EndpointEstimate:
    prefill_share: PrefillShare
    speed: Speed = field(default_factory=Speed)
    slowness: float = 1.0  # Against the pool.
    backlog: Backlog = field(default_factory=Backlog)
    others: Others = field(default_factory=Others)
    overflow_began_s: float = 0.0
    overflow_until_s: float = float("-inf")

    def compare_speed(self, pool_speed: Speed) -> None:
        trust = self.speed.evidence_work / (self.speed.evidence_work + SAMPLE_WORK)
        ratio = (self.speed.work_s / pool_speed.work_s) ** trust
        self.slowness = 1.0 if 1 / SAME_SPEED < ratio < SAME_SPEED else ratio
