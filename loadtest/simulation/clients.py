"""A workload's users on the virtual clock."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from random import Random

from loadtest.report.scoring import Record
from loadtest.simulation.timeline import Timeline
from loadtest.workloads.model import Turn, Workload
from loadtest.workloads.sdk import Failure, Sdk


@dataclass(slots=True, eq=False)
class Call:
    """One attempt at a turn. Whoever serves it fills in the record, and calls `end` unless the client hangs up."""

    turn: Turn
    record: Record
    headers: dict[str, str]
    end: Callable[["Call", Failure | None], None]
    streaming: bool = False  # The client has had the response's headers and its first token.
    ended: bool = False


HangUp = Callable[[], None]


class Clients:
    def __init__(self, workload: Workload, timeline: Timeline, rng: Random, submit: Callable[[Call], HangUp]) -> None:
        self.records: list[Record] = []
        self._workload = workload
        self._timeline = timeline
        self._rng = rng
        self._submit = submit
        self._turns: dict[int, Iterator[Turn]] = {}  # Of the users who are not done yet.

    @property
    def done(self) -> bool:
        return not self._turns

    def start(self) -> None:
        for number, user in enumerate(self._workload.users):
            self._turns[number] = iter(user.turns)
            self._plan_turn(number, user.start_s, after_failure=False)

    def stop(self) -> None:
        """Ends the records of the requests that are still open."""
        for record in self.records:
            if record.ended_s == math.inf:
                record.end(self._timeline.now_s, Failure("unfinished"))

    def _plan_turn(self, user: int, free_s: float, after_failure: bool) -> None:
        turn = next(self._turns[user], None)
        if turn and (due_s := free_s + turn.pause_s(after_failure)) <= self._workload.until_s:
            self._timeline.at(due_s, partial(self._begin_turn, user, turn))
        else:
            del self._turns[user]

    def _begin_turn(self, user: int, turn: Turn) -> None:
        request_class = self._workload.users[user].request_class
        record = Record(user, self._timeline.now_s, turn.transcript.tokens, request_class=request_class)
        self.records.append(record)
        self._attempt(turn, record)

    def _attempt(self, turn: Turn, record: Record) -> None:
        sdk = self._workload.sdk
        headers = record.request_class.headers() | (sdk.headers(record.retries) if sdk else {})
        call = Call(turn, record, headers, self._ended)
        hang_up = self._submit(call)
        if sdk:
            self._timeline.after(sdk.timeout_s, partial(self._check_silence, sdk, call, hang_up))

    def _check_silence(self, sdk: Sdk, call: Call, hang_up: HangUp) -> None:
        """Once a stream has begun, its tokens are taken to flow."""
        if not (call.ended or call.streaming):
            hang_up()
            self._ended(call, Failure(sdk.timeout_error))

    def _ended(self, call: Call, failure: Failure | None) -> None:
        call.ended = True
        record = call.record
        sdk = self._workload.sdk
        if failure and sdk and (delay_s := sdk.retry_delay_s(failure, record.retries, self._rng)) is not None:
            record.begin_retry()
            self._timeline.after(delay_s, partial(self._attempt, call.turn, record))
            return
        record.end(self._timeline.now_s, failure)
        self._plan_turn(record.user, record.ended_s, after_failure=failure is not None)
