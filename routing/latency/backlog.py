"""The prefill that an engine has been given and has not yet done."""

from itertools import islice

from routing.latency.speed import SAMPLE_WORK
from routing.model.views import AttemptView


class Backlog:
    """Engines prefill in order of arrival. A reply that is not streamed shows no first token, so the clock ends it."""

    def __init__(self) -> None:
        self._work_of: dict[AttemptView, float] = {}
        self.work = 0.0
        self._without_room: set[AttemptView] = set()
        self._head_began_s = 0.0
        self._sample_began_s = 0.0
        self._sample_work = 0.0

    def __len__(self) -> int:
        return len(self._work_of)

    def has_two_since(self, then_s: float) -> bool:
        """Whether two prompts have been in it since then. An engine that takes them in turn shows one as queued."""
        second = next(islice(self._work_of, 1, None), None)
        return second is not None and second.booked_at_s <= then_s

    @property
    def head_work(self) -> float:
        return next(iter(self._work_of.values()), 0.0)

    @property
    def behind_head_work(self) -> float:
        return self.work - self.head_work if self._work_of else 0.0

    def seconds(self, now_s: float, work_s: float) -> float:
        while self._work_of:
            head, work = next(iter(self._work_of.items()))
            done_s = now_s - self._head_began_s
            takes_s = work * work_s
            if done_s < takes_s or head.ticket.request.streamed:
                return max(0, self.work * work_s - min(done_s, takes_s))
            self.remove(head, self._head_began_s + takes_s)
        return 0.0

    def add(self, attempt: AttemptView, work: float, now_s: float) -> None:
        if not self._work_of:
            self._head_began_s = self._sample_began_s = now_s
            self.work = self._sample_work = 0.0
        self._work_of[attempt] = work
        self.work += work

    def first_token(self, attempt: AttemptView, now_s: float) -> tuple[float, float] | None:
        """Gives the work and seconds of a sample of speed, if this ends one."""
        if attempt not in self._work_of:
            return None
        if attempt in self._without_room:
            self.spoil_sample()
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

    def lacks_room(self, attempt: AttemptView) -> None:
        """It will wait in the engine for others to end, so its first token says nothing of speed."""
        self._without_room.add(attempt)

    def spoil_sample(self) -> None:
        """Drops the sample under way, since the engine is also spending time on something else."""
        self._sample_began_s = float("inf")

    def _pop(self, attempt: AttemptView, now_s: float) -> float:
        if attempt is next(iter(self._work_of)):
            self._head_began_s = now_s
        self._without_room.discard(attempt)
        work = self._work_of.pop(attempt)
        self.work -= work
        return work
