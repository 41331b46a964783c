"""Starts Locust's processes, and turns what they tell into runs of a report."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import msgspec
from cyclopts import Parameter, validators
from rich.console import Console

from epp.common.errors import ConfigError
from epp.common.logs import printable
from epp.config.options import LOOPBACK
from loadtest.arguments import FROM_ZERO
from loadtest.engine.model import Profile
from loadtest.harness.ports import free_port
from loadtest.harness.processes import STOP_TIMEOUT_S, child
from loadtest.load.plan import API_KEY_VARIABLE, Answered, Ended, Event, Plan, Started
from loadtest.report.model import Run
from loadtest.report.scoring import quantile
from routing.model.address import split_address

LOCUST = [sys.executable, "-m", "locust", "-f", str(Path(__file__).with_name("locustfile.py")), "--loglevel=WARNING"]
MAX_LATE_S = 0.1
# By how an error starts. A run that opens with one of these would only repeat it.
_SET_UP_ERRORS = {"HTTP 401": f"Put a key in ${API_KEY_VARIABLE}.", "HTTP 404": "Check the URL and --model."}


@Parameter(name="*", group="Locust")
@dataclass(frozen=True, kw_only=True)
class Swarm:
    workers: Annotated[int, FROM_ZERO] = 0
    """Worker processes to start on this machine. With none, one process does it all."""
    remote_workers: Annotated[int, FROM_ZERO] = 0
    """Wait for this many more, each started with --join."""
    listen: str | None = None
    """HOST:PORT at which remote workers join. Locust asks them for no password: use a private network."""
    web: Annotated[int | None, Parameter(validator=validators.Number(gt=0, lt=2**16))] = None
    """Serve Locust's page on this loopback port, until Ctrl-C. Each run started there joins the report."""

    def commands(self, url: str, plan: Plan) -> list[list[str]]:
        """The master's first."""
        if self.web:
            _check_free("--web", LOOPBACK, self.web)
        master = [*LOCUST, f"--host={url}", "--only-summary", *plan.arguments()]
        master += ["--autostart", f"--web-host={LOOPBACK}", f"--web-port={self.web}"] if self.web else ["--headless"]
        if self.remote_workers and not self.listen:
            raise ConfigError("--remote-workers needs --listen HOST:PORT, the address at which they join.")
        if self.listen and not self.remote_workers:
            raise ConfigError("--listen needs --remote-workers, the number of workers to wait for there.")
        if not (expected := self.workers + self.remote_workers):
            return [master]
        address = self.listen or f"{LOOPBACK}:{free_port()}"
        host, port = _split(address)
        _check_free("--listen", host, port)
        master += [
            "--master",
            f"--master-bind-host={host}",
            f"--master-bind-port={port}",
            f"--expect-workers={expected}",
        ]
        return [master, *[worker_command(address)] * self.workers]


def worker_command(master_address: str) -> list[str]:
    host, port = _split(master_address)
    return [*LOCUST, "--worker", f"--master-host={host}", f"--master-port={port}"]


def measure(url: str, plan: Plan, profile: Profile, warm_up_s: float | None, swarm: Swarm = Swarm()) -> Iterator[Run]:
    """One run, or with the web page as many as are started there. Ctrl-C yields what there is, and is raised again."""
    tally = None
    with _locust(swarm.commands(url, plan)) as events, Console(stderr=True).status("Starting Locust") as status:
        try:
            for event in events:
                if isinstance(event, Started):
                    tally = _Tally(event, profile, warm_up_s)
                    status.update("Running")
                elif isinstance(event, Ended):
                    if event.problem:
                        raise ConfigError(event.problem)
                    ended, tally = tally, None
                    if ended:
                        yield ended.run(event)
                    if not swarm.web:
                        return
                    status.update("Ended. Start another run on the page, or press Ctrl-C for the report")
                elif tally:
                    tally.add(event)
                    status.update(tally.progress())
        except KeyboardInterrupt:
            if tally:
                yield tally.run(Ended(complete=False, short_of_cpu=False, problem=None))
            raise


@contextmanager
def _locust(commands: list[list[str]]) -> Iterator[Iterator[Event]]:
    with ExitStack() as stack:
        log = stack.enter_context(tempfile.TemporaryFile())
        reading, writing = os.pipe()
        lines = stack.enter_context(os.fdopen(reading, "rb"))
        for worker in commands[1:]:
            stack.enter_context(child(worker, stdout=log, stderr=log))
        master = stack.enter_context(
            child([*commands[0], f"--events-fd={writing}"], stdout=log, stderr=log, pass_fds=[writing])
        )
        os.close(writing)
        stack.callback(lines.close)  # First, or a master that is stopping could block on a full pipe.

        def events() -> Iterator[Event]:
            yield from map(msgspec.json.Decoder(Event).decode, lines)
            log.seek(0)
            raise ConfigError(f"Locust stopped early:\n{log.read()[-2000:].decode(errors='replace')}")

        yield events()
        with suppress(subprocess.TimeoutExpired):  # A signal now could keep it from dismissing remote workers.
            master.wait(STOP_TIMEOUT_S)


class _Tally:
    def __init__(self, started: Started, profile: Profile, warm_up_s: float | None) -> None:
        self._name = urlsplit(started.url).netloc
        self._plan = started.plan
        self._profile = profile
        self._warm_up_s = warm_up_s
        self._started_at = time.monotonic()
        self._answers: list[Answered] = []
        self._good = self._failed = 0

    def add(self, answer: Answered) -> None:
        if not self._answers and (hint := _SET_UP_ERRORS.get((answer.record.error or "")[:8])):
            raise ConfigError(f"the first request failed: {printable(answer.record.error or '')}. {hint}")
        self._answers.append(answer)
        self._good += answer.record.is_good(self._profile.cold_prefill_s)
        self._failed += not answer.record.succeeded

    def progress(self) -> str:
        elapsed_s = time.monotonic() - self._started_at
        of_duration = f" of {self._plan.duration:g}" if self._plan.duration else ""
        counts = f"{len(self._answers)} requests ended, {self._good} good, {self._failed} failed"
        return f"{elapsed_s:.0f}{of_duration} s: {counts}"

    def run(self, ended: Ended) -> Run:
        plan, traffic = self._plan, self._plan.traffic()
        stopped_s = None if ended.complete else time.monotonic() - self._started_at
        load = plan.load or traffic.source.default_load
        workload = traffic.build(load, plan.seed).limited(stopped_s, self._warm_up_s)
        records = [answer.record for answer in self._answers]
        run = Run.of(self._name, "measured", load, plan.seed, workload, records, self._profile)
        late_s = quantile(sorted(answer.late_s for answer in self._answers), 0.99) or 0
        advice = "The figures include its delay: add --workers, or use another machine."
        if late_s > MAX_LATE_S:
            run.warnings.append(f"the generator was the limit: 1% of requests left {late_s:.2f} s late. {advice}")
        elif ended.short_of_cpu:
            run.warnings.append(f"the generator was the limit: a Locust process used over 90% of a core. {advice}")
        if not ended.complete:
            run.warnings.append(f"stopped after {stopped_s:.0f} s. Requests that were still open are left out.")
        return run


def _check_free(flag: str, host: str, port: int) -> None:
    """Locust would start the run all the same."""
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as cause:
        raise ConfigError(f"{flag}: {cause.strerror}.") from None


def _split(address: str) -> tuple[str, int]:
    try:
        return split_address(address)
    except ValueError as cause:
        raise ConfigError(f"{cause}.") from None
