"""What the simulator's server would have made of a probe."""

from functools import partial
from typing import NamedTuple

from loadtest.calibration.prober import Probe, Timed
from loadtest.engine.model import Job, Profile
from loadtest.report.scoring import Record
from loadtest.simulation.server import Callbacks, Server
from loadtest.simulation.timeline import Timeline
from loadtest.workloads.prompts import Transcript


class Latency(NamedTuple):
    ttft_s: float
    token_s: float  # For each token after the first.

    @classmethod
    def of(cls, record: Record) -> "Latency":
        return cls(record.ttft_s, record.decode_s / max(1, record.output_tokens - 1))


class Fitted(NamedTuple):
    profile: Profile
    round_trip_s: float = 0  # In the network and in this client. Unlike the API server's time, it forms no queue.


def predict(fitted: Fitted, probe: Probe) -> list[Latency]:
    """For each request, sent at the same time and with the same lengths to an idle server with an empty cache."""
    timeline = Timeline()
    records = [Record(real.user, real.sent_s, real.input_tokens, output_tokens=real.output_tokens) for _, real in probe]
    unfinished = len(records)

    def first_token(job: Job) -> None:
        job.owner.first_token_s = timeline.now_s + fitted.round_trip_s

    def finished(job: Job) -> None:
        nonlocal unfinished
        job.owner.ended_s = timeline.now_s + fitted.round_trip_s
        unfinished -= 1

    server = Server(fitted.profile, True, timeline, Callbacks(first_token, finished, lost=finished))
    for timed, record in zip(probe, records, strict=True):
        timeline.at(record.sent_s, partial(server.accept, _as_counted(timed), max(1, record.output_tokens), record))
    while unfinished:
        timeline.step()
    return [Latency.of(record) for record in records]


def _as_counted(timed: Timed) -> Transcript:
    """The prompt, stretched to the length that the server reported."""
    transcript = timed.turn.transcript
    scale = timed.record.input_tokens / transcript.tokens
    return Transcript(tuple(segment._replace(end=round(segment.end * scale)) for segment in transcript.segments))
