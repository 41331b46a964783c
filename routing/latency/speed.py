"""How fast an engine prefills, and how much of its time goes to that."""

from math import exp

FIRST_GUESS_S = 25e-6  # For a unit of work: an 8B model on an H100.
CLOCK_TICK_S = 0.001  # A sample may read as 0 s.
SAMPLE_WORK = 30_000  # Prompts share steps, so speed is sampled over a stretch of prefill.
MEMORY_WORK = 500_000  # Evidence fades over this much work, so that a change of speed shows within seconds.
MEMORY_SAMPLES = 100  # Or over this many samples, whose mean is then good to about a tenth.
SHARE_WINDOW_WORK = 200_000  # About as long as a reply takes.


class Speed:
    """Seconds for a unit of work. Long prompts tell the most, and one odd sample cannot move it far."""

    def __init__(self) -> None:
        self.work_s = FIRST_GUESS_S
        self.evidence_work = 0.0

    def observe(self, work: float, seconds: float) -> None:
        self.evidence_work = work + self.evidence_work / (1 + max(work / MEMORY_WORK, 1 / MEMORY_SAMPLES))
        self.work_s *= min(4, max(0.25, (seconds + CLOCK_TICK_S) / work / self.work_s)) ** (work / self.evidence_work)


class PrefillShare:
    """The share of recent time that prefill has been booked for."""

    def __init__(self) -> None:
        self._share = 0.0
        self._at_s = float("-inf")

    def at(self, now_s: float, work_s: float) -> float:
        return self._share * exp((self._at_s - now_s) / (SHARE_WINDOW_WORK * work_s))

    def add(self, work: float, now_s: float, work_s: float) -> None:
        self._share = max(0, self.at(now_s, work_s) + work / SHARE_WINDOW_WORK)
        self._at_s = now_s

    def withdraw(self, work: float, added_at_s: float, now_s: float, work_s: float) -> None:
        """For prefill that was booked and never done."""
        self.add(-work * exp((added_at_s - now_s) / (SHARE_WINDOW_WORK * work_s)), now_s, work_s)
