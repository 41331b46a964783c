"""What stands in for the model: how long a step takes, and which token each request gets from it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import msgspec

from loadtest.engine.model import Profile

# On a GPU, vLLM schedules the next step while one runs. Here it does so between steps, and the next wait is
# shortened to make up for it. This is the most that is made up. A longer delay is counted as lost time.
MAX_CATCH_UP_S = 0.1


class ExecutorConfig(msgspec.Struct, frozen=True):
    """It reaches the executor as vLLM's `--additional-config`."""

    profile: Profile
    reply_words: str  # Replies repeat the tokens of this text.
    default_output_tokens: int  # For a request that sets no limit.
    lost_time_file: str  # The executor adds a line, in seconds, whenever it falls behind.


@dataclass(frozen=True, slots=True)
class Chunk:
    """One request's part of a step."""

    prompt_tokens: int
    generated_tokens: int
    computed_tokens: int  # Before this step, counting cache hits.
    scheduled_tokens: int
    stop_at: int | None  # The reply's length, if the model is to end it. None: vLLM ends it at `max_tokens`.

    @property
    def samples(self) -> bool:
        """False within a prefill. After a preemption, the prefill covers the reply so far too."""
        return self.computed_tokens + self.scheduled_tokens >= self.prompt_tokens + self.generated_tokens

    @property
    def is_decoding(self) -> bool:
        return self.generated_tokens > 0 and self.scheduled_tokens == 1


def step_s(profile: Profile, chunks: Iterable[Chunk]) -> float:
    tokens = 0
    attention = 0
    context_tokens = 0
    for chunk in chunks:
        tokens += chunk.scheduled_tokens
        end = chunk.computed_tokens + chunk.scheduled_tokens
        if chunk.is_decoding:
            context_tokens += end
        else:
            attention += end**2 - chunk.computed_tokens**2
    return profile.forward_pass_s(tokens, attention, context_tokens)


def sampled(chunk: Chunk, word_ids: Sequence[int], end_id: int) -> list[int]:
    """The words in turn, and then the end-of-sequence token, which vLLM counts as part of the reply."""
    if not chunk.samples:
        return []
    if chunk.generated_tokens + 1 == chunk.stop_at:
        return [end_id]
    return [word_ids[chunk.generated_tokens % len(word_ids)]]


class Pace:
    """Ends steps against a deadline, so that vLLM's own work and late wake-ups do not add up."""

    def __init__(self, clock: Callable[[], float], sleep: Callable[[float], None]) -> None:
        self._clock = clock
        self._sleep = sleep
        self._deadline_s = 0.0

    def run_step(self, seconds: float, was_idle: bool) -> float:
        """Waits until the step would have ended. Gives the time that was lost before it."""
        now_s = self._clock()
        if was_idle:
            self._deadline_s = now_s
        lost_s = max(0, now_s - self._deadline_s - MAX_CATCH_UP_S)
        self._deadline_s += lost_s + seconds
        if self._deadline_s > now_s:
            self._sleep(self._deadline_s - now_s)
        return lost_s
