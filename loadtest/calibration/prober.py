"""Sends probes to a real server, one at a time and within a budget of tokens. A probe is a few timed requests."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from threading import Thread
from typing import NamedTuple

from msgspec import structs

from epp.common.errors import ConfigError
from loadtest.report.scoring import Record
from loadtest.workloads.model import Turn
from loadtest.workloads.sdk import Failure

Send = Callable[[Turn, Record, Callable[[], float]], Failure | None]
TIMEOUT_S = 300


class Arrival(NamedTuple):
    at_s: float  # From the start of the probe.
    turn: Turn


class Timed(NamedTuple):
    turn: Turn
    record: Record  # Its token counts are the server's.

    def later(self, seconds: float) -> "Timed":
        """For joining probes into one."""
        record = self.record
        moved = structs.replace(
            record,
            sent_s=record.sent_s + seconds,
            first_token_s=record.sent_s + record.ttft_s + seconds,
            ended_s=record.ended_s + seconds,
        )
        return Timed(self.turn, moved)


Probe = list[Timed]


class RequestFailedError(ConfigError):
    def __init__(self, record: Record) -> None:
        cause = record.error or "its reply did not end in time"
        super().__init__(f"a prompt of about {record.input_tokens:,} tokens failed: {cause}.")
        # Servers answer a prompt past their context window with one of these.
        self.too_long = str(record.error).startswith(("HTTP 400", "HTTP 413", "HTTP 422"))


@dataclass
class Prober:
    measure: Callable[[Sequence[Arrival]], Probe]
    budget_tokens: int
    spent_tokens: int = 0  # Of prompts and replies.
    requests: int = 0
    template_tokens: int = 0  # What the server adds to any prompt.
    tokens_per_word: float = 1

    def tokens_of(self, turn: Turn) -> int:
        """Its prompt and its reply, as the server is expected to count them."""
        return self.template_tokens + math.ceil(self.tokens_per_word * turn.transcript.tokens) + turn.output_tokens

    def run(self, arrivals: Sequence[Arrival]) -> Probe:
        """Returns when every reply has ended, so that the next probe finds the server idle."""
        if self.spent_tokens + sum(self.tokens_of(arrival.turn) for arrival in arrivals) > self.budget_tokens:
            raise ConfigError(f"{self.budget_tokens:,} tokens are too few to measure this server. Raise --max-tokens.")
        probe = self.measure(arrivals)
        self.requests += len(probe)
        self.spent_tokens += sum(record.input_tokens + record.output_tokens for _, record in probe)
        for _, record in probe:
            if not record.succeeded:
                raise RequestFailedError(record)
        return probe


def in_real_time(send: Send, arrivals: Sequence[Arrival], timeout_s: float = TIMEOUT_S) -> Probe:
    started_s = time.monotonic()

    def clock() -> float:
        return time.monotonic() - started_s

    def send_one(turn: Turn, record: Record) -> None:
        record.sent_s = clock()
        failure = send(turn, record, clock)
        record.end(clock(), failure)

    probe = []
    threads = []
    for number, (at_s, turn) in enumerate(arrivals):
        time.sleep(max(0, at_s - clock()))
        probe.append(Timed(turn, Record(number, at_s, turn.transcript.tokens)))
        # A daemon, so that neither Ctrl-C nor a timeout waits for the server.
        threads.append(Thread(target=send_one, args=probe[-1], daemon=True))
        threads[-1].start()
    deadline_s = clock() + timeout_s
    for thread in threads:
        thread.join(max(0, deadline_s - clock()))
    return probe
