"""A workload's users on the virtual clock."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from loadtest.report.scoring import Record
from loadtest.simulation.timeline import Timeline
from loadtest.workloads.synthetic import Turn, Workload


@dataclass(slots=True, eq=False)
class Call:
    """A request on its way. Whoever serves it fills in the record, and calls `end` once."""

    turn: Turn
    record: Record
    end: Callable[[str | None], None]  # Takes the error, if there is one.


class Clients:
    def __init__(self, workload: Workload, timeline: Timeline, send: Callable[[Call], None]) -> None:
        self.records: list[Record] = []
        self._workload = workload
        self._timeline = timeline
        self._submit = send
        self._until_s = workload.until_s
        self._awaited = set(range(len(workload.users)))  # Users that may yet add to the score.

    @property
    def done(self) -> bool:
        return not self._awaited

    def start(self) -> None:
        for number, user in enumerate(self._workload.users):
            self._timeline.at(user.start_s + user.turns[0].think_s, partial(self._send, number, 0))

    def _send(self, user: int, number: int) -> None:
        now_s = self._timeline.now_s
        turn = self._workload.users[user].turns[number]
        if now_s > self._until_s:
            self._awaited.discard(user)
        # After a closed loop's first user has finished, the others go on, as load for what is still to be scored.
        if now_s > self._workload.until_s:
            return
        record = Record(user, now_s, turn.transcript.tokens)
        self.records.append(record)
        self._submit(Call(turn, record, partial(self._ended, record, number)))

    def _ended(self, record: Record, number: int, error: str | None) -> None:
        record.ended_s = self._timeline.now_s
        record.error = error
        turns = self._workload.users[record.user].turns
        if number + 1 < len(turns):
            self._timeline.after(turns[number + 1].think_s, partial(self._send, record.user, number + 1))
            return
        self._awaited.discard(record.user)
        if self._workload.closed_loop:
            self._until_s = min(self._until_s, record.ended_s)
