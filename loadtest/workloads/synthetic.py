"""The built-in kinds of traffic, made up from a seed."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from random import Random

from loadtest.workloads.model import ClosedLoop, Source, Turn, Workload, check_size, follow_up, open_loop
from loadtest.workloads.prompts import Transcript

AGENT_RAMP_S = 120
AGENT_SECONDS = 2400
MAX_CONTEXT_TOKENS = 131_072
OPEN_LOOP_S = 300


def _skewed(rng: Random, median: float, sigma: float, most: int) -> int:
    return min(most, math.ceil(median * rng.lognormvariate(0, sigma)))


def _agent(session: str, rng: Random) -> Iterator[Turn]:
    """A long context that grows by a tool result each turn, until the task ends or the window is full.

    The parameters are round figures near those of recorded coding agents, three in ten of which resume earlier work.
    """
    resumed = rng.random() < 0.3
    opening = rng.randint(30_000, 120_000) if resumed else _skewed(rng, 19_000, 0.25, 60_000)
    transcript = Transcript().then(session, opening)
    think_s = 0.0
    for turn in range(8 + _skewed(rng, 65, 0.8, 200)):
        output_tokens = _skewed(rng, 250, 1.0, 8_000)
        yield Turn(transcript, output_tokens, think_s, session)
        total = transcript.tokens + output_tokens + _skewed(rng, 350, 1.6, 30_000)
        if total > MAX_CONTEXT_TOKENS:
            return
        if rng.random() < 0.01:  # The agent rewrites its history, and only its instructions stay.
            transcript = transcript.first(min(15_000, opening))
        transcript = follow_up(transcript, turn, output_tokens, total)
        think_s = _agent_pause_s(rng)


def _agent_pause_s(rng: Random) -> float:
    """As recorded, three pauses in four are a tool's. The rest are a person's, with a Pareto tail from 30 s."""
    draw = 4 * rng.random()
    if draw < 1:
        return 30 * math.pow(1 - draw, -1.6)
    return 7 * rng.lognormvariate(0, 0.7)


def _chat(session: str, rng: Random) -> Iterator[Turn]:
    transcript = Transcript().then(rng.randrange(8), 500, "system").then(session, _skewed(rng, 200, 1.2, 8_000))
    for turn in range(rng.randint(2, 12)):
        output_tokens = _skewed(rng, 200, 0.7, 2_000)
        yield Turn(transcript, output_tokens, rng.expovariate(1 / 8), session)
        total = transcript.tokens + output_tokens + _skewed(rng, 80, 1.2, 8_000)
        transcript = follow_up(transcript, turn, output_tokens, total)


def _reasoning(session: str, rng: Random) -> Iterator[Turn]:
    """Short questions and long replies. Chat templates drop earlier reasoning, so only the answer joins the history."""
    transcript = Transcript().then(rng.randrange(8), 500, "system").then(session, _skewed(rng, 400, 1.0, 8_000))
    for turn in range(rng.randint(1, 4)):
        answer_tokens = _skewed(rng, 400, 0.6, 2_000)
        thought_tokens = _skewed(rng, 2_500, 0.9, 28_000)
        yield Turn(transcript, thought_tokens + answer_tokens, rng.expovariate(1 / 15), session)
        # The engine cached the answer behind its reasoning, so on its own it is new text.
        transcript = transcript.then(turn, answer_tokens, "assistant").then(turn, _skewed(rng, 150, 1.0, 4_000))


def _batch_job(session: str, rng: Random) -> Iterator[Turn]:
    yield Turn(Transcript().then(session, 16_000), _skewed(rng, 200, 0.5, 1_000))


def _question(prefixes: int, rng: Random) -> Turn:
    """The sizes are those of llm-d's shared-prefix benchmark."""
    prefix = Transcript().then(rng.randrange(prefixes), 6_000, "system")
    return Turn(prefix.then(rng.getrandbits(64), 1_200), _skewed(rng, 200, 0.5, 1_000))


def _unique(rng: Random) -> Turn:
    return Turn(Transcript().then(rng.getrandbits(64), _skewed(rng, 2_000, 0.8, 32_000)), _skewed(rng, 200, 0.7, 2_000))


def _arrivals(request: Callable[[Random], Turn], rate: float, rng: Random, seconds: float) -> list[tuple[float, Turn]]:
    check_size(rate * seconds)
    arrivals = []
    at_s = 0.0
    while (at_s := at_s + rng.expovariate(rate)) < seconds:
        arrivals.append((at_s, request(rng)))
    return arrivals


def _poisson(request: Callable[[Random], Turn], rate: float, rng: Random, seconds: float | None) -> Workload:
    seconds = seconds or OPEN_LOOP_S
    return open_loop(_arrivals(request, rate, rng, seconds), seconds)


def _bursts(rate: float, rng: Random, seconds: float | None) -> Workload:
    """The same mean rate, with half of every 30 s of traffic arriving in 3 s."""
    seconds = seconds or OPEN_LOOP_S
    arrivals = []
    for at_s, turn in _arrivals(partial(_question, 150), rate, rng, seconds):
        period, offset_s = divmod(at_s, 30)
        arrivals.append((period * 30 + (offset_s / 10 if rng.random() < 0.5 else offset_s), turn))
    return open_loop(arrivals, seconds)


BUILT_IN = {
    source.name: source
    for source in (
        Source("agents", "users", 32, 4, ClosedLoop(_agent, AGENT_RAMP_S, AGENT_SECONDS)),
        Source("chat", "users", 200, 4, ClosedLoop(_chat, ramp_s=30, default_seconds=300)),
        Source("reasoning", "users", 300, 4, ClosedLoop(_reasoning, ramp_s=120, default_seconds=1200)),
        Source("batch", "users", 32, 4, ClosedLoop(_batch_job, ramp_s=10, default_seconds=300)),
        Source("shared-prefix", "requests/s", 20, 4, partial(_poisson, partial(_question, 150))),
        Source("hot-prefix", "requests/s", 20, 4, partial(_poisson, partial(_question, 1))),
        Source("unique", "requests/s", 20, 4, partial(_poisson, _unique)),
        Source("bursts", "requests/s", 10, 4, _bursts),
    )
}
