"""The prefill that an endpoint has been sent and has not done yet, and how fast it does it."""

from routing.lease import Lease

# Work is counted in the time of one token at the start of a prompt. These follow from a transformer's shape and
# hardly depend on its size: attention doubles a token's cost some 32,000 tokens in, and a step of any size takes as
# long as a few hundred tokens.
ATTENTION_TOKENS = 64_000
STEP_WORK = 250
FIRST_GUESS_S = 25e-6  # For a unit of work: an 8B model on an H100.
MEMORY_SAMPLES = 20


def prefill_work(tokens: float, cached_tokens: float) -> float:
    return STEP_WORK + (tokens - cached_tokens) * (1 + (tokens + cached_tokens) / ATTENTION_TOKENS)


class Speed:
    """Seconds for a unit of work. Long prompts tell the most, and one odd sample cannot move it far."""

    def __init__(self, work_s: float = FIRST_GUESS_S) -> None:
        self.work_s = work_s
        self._weight = 0.0

    def observe(self, work: float, seconds: float) -> None:
        self._weight += work - self._weight / MEMORY_SAMPLES
        self.work_s *= min(2, max(0.5, seconds / work / self.work_s)) ** (work / self._weight)


class Backlog:
    """Engines prefill in order of arrival. A reply that is not streamed shows no first token, so the clock ends it."""

    def __init__(self) -> None:
        self._work_of: dict[Lease, float] = {}
        self._work = 0.0
        self._head_began_s = 0.0
        self._alone: Lease | None = None

    def seconds(self, now_s: float, work_s: float) -> float:
        while self._work_of:
            head, work = next(iter(self._work_of.items()))
            done_s, takes_s = now_s - self._head_began_s, work * work_s
            if done_s < takes_s or head.ticket.request.streamed:
                return self._work * work_s - min(done_s, takes_s)
            self.remove(head, self._head_began_s + takes_s)
        return 0.0

    def add(self, lease: Lease, work: float, now_s: float) -> None:
        if not self._work_of:
            self._head_began_s, self._work = now_s, 0.0
        self._alone = None if self._work_of else lease
        self._work_of[lease] = work
        self._work += work

    def remove(self, lease: Lease, now_s: float) -> float | None:
        """Gives its work if it had the engine's prefill to itself, so that its time tells the engine's speed."""
        if lease not in self._work_of:
            return None
        if lease is next(iter(self._work_of)):
            self._head_began_s = now_s
        work = self._work_of.pop(lease)
        self._work -= work
        alone, self._alone = self._alone, None
        return work if lease is alone else None
