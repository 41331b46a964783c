"""Gathers what Locust tells of one run."""

from collections.abc import Callable
from urllib.parse import urlsplit

from loadtest.engine.model import Profile
from loadtest.load.plan import STOPPED, Answered, Ended, Sent, Started
from loadtest.report.model import Run
from loadtest.report.scoring import Record, quantile

MAX_LATE_S = 0.1
_MIN_REPLY_FRACTION = 0.9  # Of the tokens asked for. Without usage, tokens are counted by event, which is inexact.


class Tally:
    def __init__(self, started: Started, profile: Profile, warm_up_s: float | None, clock: Callable[[], float]) -> None:
        self._name = urlsplit(started.url).netloc
        self._plan = started.plan
        self._profile = profile
        self._warm_up_s = warm_up_s
        self._clock = clock
        self._started_at_s = clock()
        self._open: dict[int, Record] = {}  # By user, who has one request open at most.
        self._answers: list[Answered] = []
        self._good = 0
        self._failed = 0

    def add(self, event: Sent | Answered) -> None:
        if isinstance(event, Sent):
            self._open[event.user] = Record(
                event.user, event.sent_s, event.input_tokens, request_class=event.request_class
            )
            return
        record = event.record
        self._open.pop(record.user, None)
        self._answers.append(event)
        self._good += record.is_good(self._profile.cold_prefill_s)
        self._failed += not record.succeeded

    def progress(self) -> str:
        of_duration = f" of {self._plan.duration:g}" if self._plan.duration else ""
        counts = (
            f"{len(self._open)} requests open, {len(self._answers)} ended, {self._good} good, {self._failed} failed"
        )
        return f"{self._elapsed_s():.0f}{of_duration} s: {counts}"

    def run(self, ended: Ended) -> Run:
        plan = self._plan
        traffic = plan.traffic()
        elapsed_s = self._elapsed_s()
        load = plan.load or traffic.source.default_load
        workload = traffic.build(load, plan.seed).limited(None if ended.complete else elapsed_s, self._warm_up_s)
        for record in self._open.values():
            record.end(max(elapsed_s, record.sent_s), STOPPED)
        records = [*(answer.record for answer in self._answers), *self._open.values()]
        run = Run.of(self._name, "measured", load, plan.seed, workload, records, self._profile)
        run.stopped = not ended.complete
        run.warnings += filter(None, [self._generator_warning(ended), self._short_reply_warning()])
        if run.stopped:
            run.warnings.append(
                f"stopped after {elapsed_s:.0f} s with {len(self._open)} requests open, which count as failed. "
                "A stopped run gives no capacity."
            )
        return run

    def _elapsed_s(self) -> float:
        return self._clock() - self._started_at_s

    def _generator_warning(self, ended: Ended) -> str | None:
        late_s = quantile(sorted(answer.late_s for answer in self._answers), 0.99) or 0
        advice = "The figures include its delay: add --workers, or use another machine."
        if late_s > MAX_LATE_S:
            return f"the generator was the limit: 1% of requests left {late_s:.2f} s late. {advice}"
        if ended.short_of_cpu:
            return f"the generator was the limit: a Locust process used over 90% of a core. {advice}"
        return None

    def _short_reply_warning(self) -> str | None:
        served = [answer for answer in self._answers if answer.record.succeeded]
        asked = sum(answer.asked_tokens for answer in served)
        received = sum(answer.record.output_tokens for answer in served)
        if received >= _MIN_REPLY_FRACTION * asked:
            return None
        return (
            f"replies had {received / asked:.0%} of the tokens asked for, so the load was lighter than the workload's. "
            "The server may not honour ignore_eos."
        )
