"""Recorded traffic as workloads. The files are JSON Lines, and the first line tells which format."""

import math
from collections.abc import Iterator
from functools import partial
from io import StringIO
from itertools import pairwise
from pathlib import Path
from random import Random
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec

from epp.common.errors import ConfigError
from epp.config.documents import read_text
from loadtest.workloads.captures import read_replay
from loadtest.workloads.model import ClosedLoop, Source, Turn, Workload, follow_up, open_loop
from loadtest.workloads.prompts import Transcript
from loadtest.workloads.synthetic import AGENT_RAMP_S, AGENT_SECONDS, BUILT_IN

T = TypeVar("T")
MAX_TOKENS = 10_000_000
MOONCAKE_BLOCK_TOKENS = 512
# Recordings of agents count shared tokens in whole blocks of this size.
_AGENT_BLOCK_TOKENS = 64

_Tokens = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
_PromptTokens = Annotated[int, msgspec.Meta(ge=1, le=MAX_TOKENS)]
_Time = Annotated[float, msgspec.Meta(ge=0, le=1e15)]


def open_source(name_or_path: str) -> Source:
    """A built-in workload by its name, or a trace or a capture by its path."""
    if name_or_path in BUILT_IN:
        return BUILT_IN[name_or_path]
    path = Path(name_or_path)
    if not path.exists():
        raise ConfigError(f"{path}: no such file or workload. Give a trace's path, or one of: {', '.join(BUILT_IN)}.")
    first = None if path.is_dir() else next(_read_lines(path), None)
    if path.is_dir() or (first and first.fields.keys() & {"captureData", "requestId"}):
        captured, recording = read_replay(path)
        return Source(path.resolve().name, "times recorded speed", 1, 4, partial(_replay, captured), recording)
    if first is None:
        raise ConfigError(f"{path}: the trace is empty.")
    lines = _read_lines(path)
    if "turns" in first.fields:
        sessions = [line.convert(_Session) for line in lines]
        return Source(path.name, "users", 32, 4, ClosedLoop(partial(_play, sessions), AGENT_RAMP_S, AGENT_SECONDS))
    requests = [line.convert(_MooncakeRequest) for line in lines]
    arrivals = [(request.timestamp / 1000, request.turn(number)) for number, request in enumerate(requests)]
    return Source(path.name, "times recorded speed", 1, 16, partial(_replay, arrivals))


class _Line(NamedTuple):
    place: str
    fields: dict[str, Any]

    def convert(self, kind: type[T]) -> T:
        try:
            return msgspec.convert(self.fields, kind, strict=False)
        except msgspec.ValidationError as cause:
            raise ConfigError(f"{self.place}: {cause}.") from None


def _read_lines(path: Path) -> Iterator[_Line]:
    # Not `splitlines`, which also splits at characters that JSON may hold unescaped, such as U+2028.
    for number, line in enumerate(StringIO(read_text(path, errors="surrogateescape"), newline=None), 1):
        if line.strip():
            try:
                yield _Line(f"{path}:{number}", msgspec.json.decode(line, type=dict[str, Any]))
            except (msgspec.DecodeError, UnicodeError, RecursionError) as cause:
                raise ConfigError(f"{path}:{number}: {cause}. A trace has one JSON object a line, in UTF-8.") from None


class _MooncakeRequest(msgspec.Struct):
    timestamp: _Time  # Milliseconds.
    input_length: _PromptTokens
    output_length: _Tokens
    hash_ids: list[int]

    def __post_init__(self) -> None:
        blocks = self.input_length / MOONCAKE_BLOCK_TOKENS
        if not math.floor(blocks) <= len(self.hash_ids) <= math.ceil(blocks):
            raise ValueError(
                f"`hash_ids` has {len(self.hash_ids)} ids, but {self.input_length} tokens need {math.ceil(blocks)}: "
                f"one for each {MOONCAKE_BLOCK_TOKENS}"
            )

    def turn(self, number: int) -> Turn:
        transcript = Transcript()
        for block in [*self.hash_ids, f"tail {number}"]:
            transcript = transcript.then(block, min(MOONCAKE_BLOCK_TOKENS, self.input_length - transcript.tokens))
        return Turn(transcript, max(1, self.output_length))


def _replay(arrivals: list[tuple[float, Turn]], speed: float, rng: Random, _seconds: float | None) -> Workload:
    """A coarse clock stamps many requests alike, so each is spread over the clock's tick."""
    times = sorted({at_s for at_s, _ in arrivals})
    gaps = sorted(later - earlier for earlier, later in pairwise(times))
    tick_s = gaps[len(gaps) // 2] if gaps and len(arrivals) >= 2 * len(times) else 0
    spread = [((at_s - times[0] + rng.random() * tick_s) / speed, turn) for at_s, turn in arrivals]
    return open_loop(spread, until_s=((times[-1] - times[0] + tick_s) or 1) / speed)


class _RecordedTurn(NamedTuple):
    input_tokens: _PromptTokens
    output_tokens: _Tokens
    think_s: _Time
    parent: int
    shared_tokens: _Tokens


class _Session(msgspec.Struct):
    turns: Annotated[list[_RecordedTurn], msgspec.Meta(min_length=1)]

    def __post_init__(self) -> None:
        for number, turn in enumerate(self.turns):
            if not -1 <= turn.parent < number:
                raise ValueError(f"turn {number} names {turn.parent} as its parent, which is no earlier turn, nor -1")
            most = min(turn.input_tokens, self.turns[turn.parent].input_tokens) if turn.parent >= 0 else 0
            if turn.shared_tokens > most:
                raise ValueError(
                    f"turn {number} shares {turn.shared_tokens} tokens with its parent; {most} is the most"
                )


def _play(sessions: list[_Session], session: str, rng: Random) -> Iterator[Turn]:
    """A random recording. Its text is new each time, so two users who draw the same one share nothing."""
    played: list[Turn] = []
    for number, turn in enumerate(rng.choice(sessions).turns):
        name = f"{session} {number}"
        shared = turn.shared_tokens
        if shared == 0:
            transcript = Transcript().then(name, turn.input_tokens)
        else:
            parent = played[turn.parent]
            earlier = parent.transcript
            # A count that is the parent's length rounded down to a block means that all of the parent is shared.
            if shared % _AGENT_BLOCK_TOKENS == 0 and earlier.tokens - shared <= _AGENT_BLOCK_TOKENS:
                shared = min(earlier.tokens, turn.input_tokens)
            transcript = follow_up(earlier.first(shared), name, parent.output_tokens, turn.input_tokens)
        played.append(Turn(transcript, max(1, turn.output_tokens), turn.think_s, session))
        yield played[-1]
