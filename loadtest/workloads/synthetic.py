"""Seeded traffic, the same for the simulator and for Locust.

A workload is a list of users. Each starts at a set time and sends its turns one after another. In a closed loop
there are few users with many turns; in an open loop every request is a user of its own, so none waits for another.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice
from random import Random
from typing import Literal

from epp.common.errors import ConfigError
from loadtest.workloads.prompts import Transcript

LoadUnit = Literal["users", "requests/s", "times recorded speed"]

AGENT_TURNS = 70
AGENT_RAMP_S = 120
MAX_THINK_S = 30
MAX_CONTEXT_TOKENS = 131_072
OPEN_LOOP_S = 300
MAX_REQUESTS = 2_000_000
STATED_MAX_TOKENS = 32_768  # What a request asks for where its reply's true length is to stay unknown.


@dataclass(frozen=True, slots=True)
class Turn:
    transcript: Transcript
    output_tokens: int
    think_s: float = 0  # From the end of the user's previous turn.
    session: str | None = None  # Names the conversation, for routers that need to be told.


@dataclass(frozen=True, slots=True)
class User:
    start_s: float
    turns: list[Turn]


@dataclass(frozen=True)
class Workload:
    users: list[User]  # In order of start.
    closed_loop: bool
    scored_from_s: float
    # Nothing is sent or scored after this. A closed loop's score also ends when its first user finishes.
    until_s: float = math.inf

    def limited(self, until_s: float | None = None, scored_from_s: float | None = None) -> "Workload":
        """Cut short. Unless told otherwise, warming up then takes at most a tenth (in a closed loop, half) of it."""
        until_s = min(self.until_s, until_s or math.inf)
        if scored_from_s is None:
            scored_from_s = min(self.scored_from_s, until_s / (2 if self.closed_loop else 10))
        users = [user for user in self.users if user.start_s <= until_s]
        return replace(self, users=users, until_s=until_s, scored_from_s=scored_from_s)

    def clipped(self, prompt_tokens: int | None, output_tokens: int | None) -> "Workload":
        """For servers with a small context window."""

        def clip(turn: Turn) -> Turn:
            transcript = turn.transcript.first(prompt_tokens or turn.transcript.tokens)
            if transcript.segments[-1].role != "user":  # Servers expect the user to speak last.
                transcript = transcript.first(transcript.tokens - 1).then("go on", 1)
            output = min(turn.output_tokens, output_tokens or turn.output_tokens)
            return replace(turn, transcript=transcript, output_tokens=output)

        if prompt_tokens is None and output_tokens is None:
            return self
        return replace(self, users=[User(user.start_s, [clip(turn) for turn in user.turns]) for user in self.users])


@dataclass(frozen=True)
class Source:
    """A kind of traffic, which gives a workload for any load and seed."""

    name: str
    unit: LoadUnit
    default_load: float
    endpoints: int  # The fleet that the default load is meant for.
    make: Callable[[float, Random, float | None], Workload]

    def workload(self, load: float | None = None, seed: int = 1, seconds: float | None = None) -> Workload:
        """Random arrivals last for `seconds`. Other workloads have a length of their own, and are cut to it."""
        return self.make(load or self.default_load, Random(seed), seconds).limited(seconds)


def closed_loop(
    conversation: Callable[[str, Random], Iterator[Turn]],
    turns: int,
    ramp_s: float,
    users: float,
    rng: Random,
    seconds: float | None,
) -> Workload:
    """Each user holds one conversation after another. User number n has the same ones at every load."""
    if users % 1:
        raise ConfigError(f"--load {users:g}: this workload's load is a whole number of users.")
    _check_size(users * turns)
    ramp_s = min(ramp_s, (seconds or math.inf) / 2)

    def user(number: int) -> User:
        own = Random(rng.getrandbits(64))
        start_s = (number + own.random()) * ramp_s / users
        played = (turn for _ in count() for turn in conversation(f"{own.getrandbits(64):016x}", own))
        return User(start_s, list(islice(played, turns)))

    return Workload([user(number) for number in range(int(users))], closed_loop=True, scored_from_s=ramp_s)


def open_loop(arrivals: list[tuple[float, Turn]], until_s: float) -> Workload:
    users = sorted((User(at_s, [turn]) for at_s, turn in arrivals), key=lambda user: user.start_s)
    return Workload(users, closed_loop=False, scored_from_s=until_s / 10, until_s=until_s)


def follow_up(earlier: Transcript, name: object, reply_tokens: int, total_tokens: int) -> Transcript:
    """The earlier prompt, the reply that it drew, and the user's next message."""
    replied = earlier.then(name, min(reply_tokens, total_tokens - earlier.tokens - 1), "assistant")
    return replied.then(name, total_tokens - replied.tokens)


def _skewed(rng: Random, median: float, sigma: float, most: int) -> int:
    return min(most, math.ceil(median * rng.lognormvariate(0, sigma)))


def _agent(session: str, rng: Random) -> Iterator[Turn]:
    """A long context that grows by a tool result each turn, until the task ends or the window is full.

    The parameters are round figures near those of recorded coding agents: three in ten resume earlier work, and a
    quarter of the pauses are a person's.
    """
    resumed = rng.random() < 0.3
    opening = rng.randint(30_000, 120_000) if resumed else _skewed(rng, 19_000, 0.25, 60_000)
    transcript, think_s = Transcript().then(session, opening), 0.0
    for turn in range(8 + _skewed(rng, 65, 0.8, 200)):
        output_tokens = _skewed(rng, 250, 1.0, 8_000)
        yield Turn(transcript, output_tokens, think_s, session)
        total = transcript.tokens + output_tokens + _skewed(rng, 350, 1.6, 30_000)
        if total > MAX_CONTEXT_TOKENS:
            return
        if rng.random() < 0.01:  # The agent rewrites its history, and only its instructions stay.
            transcript = transcript.first(min(15_000, opening))
        transcript = follow_up(transcript, turn, output_tokens, total)
        think_s = MAX_THINK_S if rng.random() < 0.25 else min(MAX_THINK_S, 7 * rng.lognormvariate(0, 0.7))


def _chat(session: str, rng: Random) -> Iterator[Turn]:
    transcript = Transcript().then(rng.randrange(8), 500, "system").then(session, _skewed(rng, 200, 1.2, 8_000))
    for turn in range(rng.randint(2, 12)):
        output_tokens = _skewed(rng, 200, 0.7, 2_000)
        yield Turn(transcript, output_tokens, min(MAX_THINK_S, rng.expovariate(1 / 8)), session)
        total = transcript.tokens + output_tokens + _skewed(rng, 80, 1.2, 8_000)
        transcript = follow_up(transcript, turn, output_tokens, total)


def _question(prefixes: int, rng: Random) -> Turn:
    """The sizes are those of llm-d's shared-prefix benchmark."""
    prefix = Transcript().then(rng.randrange(prefixes), 6_000, "system")
    return Turn(prefix.then(rng.getrandbits(64), 1_200), _skewed(rng, 200, 0.5, 1_000))


def _unique(rng: Random) -> Turn:
    return Turn(Transcript().then(rng.getrandbits(64), _skewed(rng, 2_000, 0.8, 32_000)), _skewed(rng, 200, 0.7, 2_000))


def _check_size(requests: float) -> None:
    if requests > MAX_REQUESTS:
        raise ConfigError(
            f"That is {requests:,.0f} requests, and a run holds {MAX_REQUESTS:,}. Lower the load or time."
        )


def _poisson(request: Callable[[Random], Turn], rate: float, rng: Random, seconds: float | None) -> Workload:
    arrivals, at_s, seconds = [], 0.0, seconds or OPEN_LOOP_S
    _check_size(rate * seconds)
    while (at_s := at_s + rng.expovariate(rate)) < seconds:
        arrivals.append((at_s, request(rng)))
    return open_loop(arrivals, seconds)


def _bursts(rate: float, rng: Random, seconds: float | None) -> Workload:
    """The same mean rate, with half of every 30 s of traffic arriving in 3 s."""
    steady, arrivals = _poisson(partial(_question, 150), rate, rng, seconds), []
    for user in steady.users:
        period, offset_s = divmod(user.start_s, 30)
        arrivals.append((period * 30 + (offset_s / 10 if rng.random() < 0.5 else offset_s), user.turns[0]))
    return open_loop(arrivals, steady.until_s)


BUILT_IN = {
    source.name: source
    for source in (
        Source("agents", "users", 32, 4, partial(closed_loop, _agent, AGENT_TURNS, AGENT_RAMP_S)),
        Source("chat", "users", 200, 4, partial(closed_loop, _chat, 30, 30)),
        Source("shared-prefix", "requests/s", 20, 4, partial(_poisson, partial(_question, 150))),
        Source("hot-prefix", "requests/s", 20, 4, partial(_poisson, partial(_question, 1))),
        Source("unique", "requests/s", 20, 4, partial(_poisson, _unique)),
        Source("bursts", "requests/s", 10, 4, _bursts),
    )
}
