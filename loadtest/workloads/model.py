"""What a workload is: users, each of whom starts at a set time and sends turns one after another.

In a closed loop there are few users, whose turns never run out. In an open loop every request is a user of its own,
so none waits for another.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from dataclasses import dataclass, replace
from random import Random
from typing import Literal

from epp.common.errors import ConfigError
from loadtest.workloads.classes import UNCLASSED, RequestClass
from loadtest.workloads.prompts import Transcript
from loadtest.workloads.recording import Recording
from loadtest.workloads.sdk import Sdk

LoadUnit = Literal["users", "requests/s", "times recorded speed", "times the mix"]

MAX_PAUSE_S = 30  # Unless a run asks for another cap.
MAX_REQUESTS = 2_000_000
STATED_MAX_TOKENS = 32_768  # What a request asks for where its reply's true length is to stay unknown.
_PAUSE_AFTER_FAILURE_S = 1.0  # Or a user who never pauses would spin on a refusal.
_TYPICAL_TURN_S = 30  # To estimate a closed loop's requests before it has run.


@dataclass(frozen=True, slots=True)
class Turn:
    transcript: Transcript
    output_tokens: int
    think_s: float = 0  # From the end of the user's previous turn.
    session: str | None = None  # Names the conversation, for routers that need to be told.

    def pause_s(self, after_failure: bool) -> float:
        return max(self.think_s, _PAUSE_AFTER_FAILURE_S) if after_failure else self.think_s


Conversation = Callable[[str, Random], Iterator[Turn]]  # Takes a session id.


@dataclass(frozen=True)
class EndlessTurns:
    """One conversation after another, made as they are needed. Every pass over them gives the same turns."""

    conversation: Conversation
    rng: Random
    edits: tuple[Callable[[Turn], Turn], ...] = ()

    def __iter__(self) -> Iterator[Turn]:
        rng = copy(self.rng)
        while True:
            for turn in self.conversation(f"{rng.getrandbits(64):016x}", rng):
                for edit in self.edits:
                    turn = edit(turn)
                yield turn


@dataclass(frozen=True, slots=True)
class User:
    start_s: float
    turns: Iterable[Turn]
    request_class: RequestClass = UNCLASSED

    @property
    def loops(self) -> bool:
        return isinstance(self.turns, EndlessTurns)

    def edited(self, edit: Callable[[Turn], Turn]) -> "User":
        if isinstance(self.turns, EndlessTurns):
            return replace(self, turns=replace(self.turns, edits=(*self.turns.edits, edit)))
        return replace(self, turns=[edit(turn) for turn in self.turns])


@dataclass(frozen=True, kw_only=True)
class Workload:
    users: list[User]  # In order of start.
    scored_from_s: float
    until_s: float  # No turn is begun after this, and the score ends here.
    sdk: Sdk | None = None  # None: clients wait however long it takes, and never retry.

    @property
    def closed_loop(self) -> bool:
        return any(user.loops for user in self.users)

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
        return replace(self, users=[user.edited(clip) for user in self.users])

    def with_pauses_up_to(self, max_pause_s: float) -> "Workload":
        def cap(turn: Turn) -> Turn:
            return turn if turn.think_s <= max_pause_s else replace(turn, think_s=max_pause_s)

        return replace(self, users=[user.edited(cap) if user.loops else user for user in self.users])


@dataclass(frozen=True)
class Source:
    """A kind of traffic, which gives a workload for any load and seed."""

    name: str
    unit: LoadUnit
    default_load: float
    endpoints: int  # The fleet that the default load is meant for.
    make: Callable[[float, Random, float | None], Workload]
    recording: Recording | None = None  # Of a capture.

    def workload(
        self, load: float | None = None, seed: int = 1, seconds: float | None = None, max_pause_s: float = MAX_PAUSE_S
    ) -> Workload:
        """Made-up traffic lasts for `seconds`. A replay has a length of its own, and is cut to it."""
        made = self.make(load or self.default_load, Random(seed), seconds)
        return made.limited(seconds).with_pauses_up_to(max_pause_s)


@dataclass(frozen=True)
class ClosedLoop:
    """Users who each hold one conversation after another. User number n has the same ones at every load."""

    conversation: Conversation
    ramp_s: float  # Users start over this time.
    default_seconds: float

    def __call__(self, users: float, rng: Random, seconds: float | None) -> Workload:
        if users % 1:
            raise ConfigError(f"--load {users:g}: this workload's load is a whole number of users.")
        seconds = seconds or self.default_seconds
        check_size(users * max(1, seconds / _TYPICAL_TURN_S))
        ramp_s = min(self.ramp_s, seconds / 2)

        def user(number: int) -> User:
            own = Random(rng.getrandbits(64))
            start_s = (number + own.random()) * ramp_s / users
            return User(start_s, EndlessTurns(self.conversation, own))

        # Contexts go on growing after the ramp, so a long run leaves out more than that.
        scored_from_s = max(ramp_s, seconds / 6)
        return Workload(users=[user(n) for n in range(int(users))], scored_from_s=scored_from_s, until_s=seconds)


def open_loop(arrivals: list[tuple[float, Turn]], until_s: float) -> Workload:
    users = sorted((User(at_s, [turn]) for at_s, turn in arrivals), key=lambda user: user.start_s)
    return Workload(users=users, scored_from_s=until_s / 10, until_s=until_s)


def follow_up(earlier: Transcript, name: object, reply_tokens: int, total_tokens: int) -> Transcript:
    """The earlier prompt, the reply that it drew, and the user's next message."""
    replied = earlier.with_reply(min(reply_tokens, total_tokens - earlier.tokens - 1))
    return replied.then(name, total_tokens - replied.tokens)


def check_size(requests: float) -> None:
    if requests > MAX_REQUESTS:
        raise ConfigError(
            f"That is {requests:,.0f} requests, and a run holds {MAX_REQUESTS:,}. Lower the load or time."
        )
