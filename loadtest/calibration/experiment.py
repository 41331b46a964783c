"""The probes that tell an engine's costs apart. Each is sized by what the earlier ones showed of the server's speed."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from random import Random

from epp.common.errors import ConfigError
from loadtest.calibration.prober import Arrival, Probe, Prober, RequestFailedError
from loadtest.workloads.model import Turn
from loadtest.workloads.prompts import Transcript

SHORT_PROMPT_WORDS = 16
SHORT_REPLY_TOKENS = 16
# In a burst, so that the requests reach the server in the order of sending.
STAGGER_S = 0.002
# With more streams open, times tell of this client's CPU as well as of the server.
MOST_TIMED_STREAMS = 64
BURST_REQUESTS = 24
HELD_OUT_REQUESTS = 60
FEWEST_HELD_OUT_REQUESTS = 12  # Where tokens or time run short.
_HELD_OUT_TIME_IN_PROBES = 25
# The budget is this many times each of these, so that all probes together fit in it.
_BUDGET_IN_LONGEST_PROMPTS = 28
_BUDGET_IN_WIDEST_PROBES = 7
_BUDGET_IN_REPLIES = 6000
_NOTHING = Transcript()


@dataclass(frozen=True)
class Limits:
    kv_cache_tokens: int
    prompt_tokens: int
    concurrency: int
    probe_s: float  # Prompts grow until one takes about this long, and the other probes are sized to match.


@dataclass
class Measurements:
    fitted: list[Probe] = field(default_factory=list)
    held_out: Probe = field(default_factory=list)
    token_s: float = 0  # Of a short request, alone.
    longest_prompt_tokens: int = 0
    longest_prefill_s: float = 0
    max_running: int = 1
    found_max_running: bool = False  # False: nothing had to wait, so `max_running` is a lower bound.


class Experiment:
    def __init__(self, prober: Prober, limits: Limits, rng: Random) -> None:
        self.measured = Measurements()
        self._prober = prober
        self._limits = limits
        self._rng = rng
        self._reply_tokens = SHORT_REPLY_TOKENS
        self._longest_words = 0

    @property
    def stages(self) -> dict[str, Callable[[], None]]:
        """To be run in this order."""
        return {
            "Warming up": self._warm_up,
            "Single prompts": self._single_prompts,
            "Batches of replies": self._batches,
            "Bursts of prompts": self._bursts,
            "Mixed traffic, to check the fit": self._mixed_traffic,
        }

    def _warm_up(self) -> None:
        """Also learns how the server counts tokens, which the budget needs."""
        prober = self._prober
        [(_, short)] = prober.run([Arrival(0, self._turn(SHORT_PROMPT_WORDS))])
        [(_, longer)] = prober.run([Arrival(0, self._turn(5 * SHORT_PROMPT_WORDS))])
        if longer.output_tokens != SHORT_REPLY_TOKENS:
            raise ConfigError(
                f"the server sent {longer.output_tokens} tokens where {SHORT_REPLY_TOKENS} were asked for. "
                "It must honour `max_tokens` and `ignore_eos`."
            )
        prober.tokens_per_word = max(1, (longer.input_tokens - short.input_tokens) / (4 * SHORT_PROMPT_WORDS))
        prober.template_tokens = max(0, short.input_tokens - SHORT_PROMPT_WORDS)
        self.measured.token_s = min(short.decode_s, longer.decode_s) / (SHORT_REPLY_TOKENS - 1)
        self._reply_tokens = min(
            4 * SHORT_REPLY_TOKENS,
            self._tokens_lasting(self._limits.probe_s / 4),
            prober.budget_tokens // _BUDGET_IN_REPLIES,
        )

    def _single_prompts(self) -> None:
        """Prompts of doubling length, each cold and then cached: prefill, attention and the API server's own time."""
        limits, prober = self._limits, self._prober
        most_tokens = min(
            limits.prompt_tokens, limits.kv_cache_tokens // 2, prober.budget_tokens // _BUDGET_IN_LONGEST_PROMPTS
        )
        most_words = int((most_tokens - prober.template_tokens) / prober.tokens_per_word)
        if most_words < 8 * SHORT_PROMPT_WORDS:
            raise ConfigError(f"prompts of {most_tokens} tokens are too short to tell the server's costs apart.")
        for halvings in reversed(range(int(math.log2(most_words / (2 * SHORT_PROMPT_WORDS))) + 1)):
            words = most_words >> halvings
            try:
                probe = self._cold_then_cached(words)
            except RequestFailedError as failure:
                if failure.too_long and self._longest_words:
                    return
                raise
            self.measured.fitted.append(probe)
            self._longest_words = words
            cold = probe[0].record
            self.measured.longest_prompt_tokens = cold.input_tokens
            self.measured.longest_prefill_s = cold.ttft_s
            if 2 * cold.ttft_s > limits.probe_s and words >= 8 * SHORT_PROMPT_WORDS:
                return

    def _cold_then_cached(self, words: int) -> Probe:
        prefix = self._turn(words - SHORT_PROMPT_WORDS).transcript
        probe: Probe = []
        for _ in range(3):
            [timed] = self._prober.run([Arrival(0, self._turn(SHORT_PROMPT_WORDS, prefix))])
            probe.append(timed.later(probe[-1].record.ended_s + self._limits.probe_s if probe else 0))
        return probe

    def _batches(self) -> None:
        """More and more replies at once, until some have to wait: the cost of a batch, and its largest size."""
        limits, prober, measured = self._limits, self._prober, self.measured
        reply_tokens = min(self._tokens_lasting(1.5 * limits.probe_s), max(self._longest_words, self._reply_tokens))
        request_tokens = prober.tokens_of(self._turn(SHORT_PROMPT_WORDS, reply_tokens=reply_tokens))
        # A tenth of the cache is left free, or a full cache would be taken for a full batch.
        room_tokens = min(0.9 * limits.kv_cache_tokens, prober.budget_tokens / _BUDGET_IN_WIDEST_PROBES)
        widest = max(1, min(limits.concurrency, int(room_tokens / request_tokens)))
        for width in [*(width for width in (4, 16, MOST_TIMED_STREAMS) if width < widest), widest]:
            probe = self._burst([self._turn(SHORT_PROMPT_WORDS, reply_tokens=reply_tokens) for _ in range(width)])
            if width <= MOST_TIMED_STREAMS:
                measured.fitted.append(probe)
            if limit := first_wave(probe):
                measured.max_running = limit
                measured.found_max_running = True
                return
            first_end_s = min(record.ended_s for _, record in probe)
            at_once = sum(record.sent_s + record.ttft_s < first_end_s for _, record in probe)
            measured.max_running = max(measured.max_running, at_once)

    def _bursts(self) -> None:
        """First tokens come in groups, one for each step, which shows how many tokens a step takes in."""
        most = min(BURST_REQUESTS, self._limits.concurrency, 3 * self.measured.max_running)
        for requests, share in (most, 1 / 128), (most, 1 / 40), (most, 1 / 14), (min(most, 6), 1 / 4):
            words = max(SHORT_PROMPT_WORDS, int(share * self._longest_words))
            self.measured.fitted.append(self._burst([self._turn(words) for _ in range(requests)]))

    def _mixed_traffic(self) -> None:
        """Random arrivals and lengths, a third of them after an earlier prompt, at about half of the server's pace."""
        rng, measured = self._rng, self.measured
        turns: list[Turn] = []
        for _ in range(HELD_OUT_REQUESTS):
            words = max(SHORT_PROMPT_WORDS, int(self._longest_words / 2 ** rng.uniform(2, 7)))
            earlier = rng.choice(turns).transcript if turns and rng.random() < 1 / 3 else _NOTHING
            reply_tokens = round(self._reply_tokens * rng.uniform(1, 2))
            turns.append(self._turn(words, earlier.first(self._longest_words // 4), reply_tokens))
        left_tokens = self._prober.budget_tokens - self._prober.spent_tokens
        while len(turns) > FEWEST_HELD_OUT_REQUESTS and sum(map(self._prober.tokens_of, turns)) > left_tokens:
            turns.pop()
        at_once = min(measured.max_running, self._limits.concurrency, 16)
        arrivals = []
        at_s = 0.0
        for turn in turns:
            arrivals.append(Arrival(at_s, turn))
            prefill_s = measured.longest_prefill_s * turn.transcript.tokens / self._longest_words
            at_s += rng.expovariate(1) * 2 * (prefill_s + turn.output_tokens * measured.token_s / math.sqrt(at_once))
        in_time = sum(arrival.at_s <= _HELD_OUT_TIME_IN_PROBES * self._limits.probe_s for arrival in arrivals)
        measured.held_out = self._prober.run(arrivals[: max(in_time, FEWEST_HELD_OUT_REQUESTS)])

    def _burst(self, turns: list[Turn]) -> Probe:
        return self._prober.run([Arrival(number * STAGGER_S, turn) for number, turn in enumerate(turns)])

    def _turn(self, words: int, after: Transcript = _NOTHING, reply_tokens: int | None = None) -> Turn:
        return Turn(after.then(self._rng.getrandbits(64), words), reply_tokens or self._reply_tokens)

    def _tokens_lasting(self, seconds: float) -> int:
        return max(SHORT_REPLY_TOKENS, int(seconds / self.measured.token_s))


def first_wave(probe: Probe) -> int | None:
    """How many of these equal requests ran at once. None: no request had to wait for another to end.

    Those that wait begin a whole reply later. A third of that counts as a wait, since ends are seen late under load.
    """
    starts = sorted(record.sent_s + record.ttft_s for _, record in probe)
    reply_s = min(record.ended_s for _, record in probe) - starts[0]
    gaps = (later - earlier for earlier, later in pairwise(starts))
    return next((number for number, gap_s in enumerate(gaps, 1) if gap_s > reply_s / 3), None)
