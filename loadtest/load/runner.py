"""Starts Locust's processes, and turns what they tell into runs of a report."""

import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
from cyclopts import Parameter, validators
from rich.console import Console

from epp.common.errors import ConfigError
from epp.common.logs import printable
from epp.config.options import LOOPBACK
from loadtest.arguments import FROM_ZERO
from loadtest.engine.model import Profile
from loadtest.harness.ports import check_free, free_port
from loadtest.harness.processes import STOP_TIMEOUT_S, child
from loadtest.load.plan import Ended, Event, Plan, Started
from loadtest.load.tally import Tally
from loadtest.report.model import Run
from routing.model.address import split_address

LOCUST = [sys.executable, "-m", "locust", "-f", str(Path(__file__).with_name("locustfile.py")), "--loglevel=WARNING"]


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
            check_free("--web", LOOPBACK, self.web)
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
        check_free("--listen", host, port)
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
    repeats = Counter[tuple[str, float]]()
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)

    def numbered(run: Run) -> Run:
        repeats[run.name, run.load] += 1
        return msgspec.structs.replace(run, repeat=repeats[run.name, run.load])

    with _locust(swarm.commands(url, plan)) as events, console.status("Starting Locust") as status:
        try:
            for event in events:
                if isinstance(event, Started):
                    tally = Tally(event, profile, warm_up_s, time.monotonic)
                    status.update("Running")
                elif isinstance(event, Ended):
                    ended = tally
                    tally = None
                    if event.problem and not repeats:  # The command line's own run.
                        raise ConfigError(event.problem)
                    if event.problem:
                        console.print(f"That run is not counted: {printable(event.problem)}")
                    elif ended:
                        yield numbered(ended.run(event))
                    if not swarm.web:
                        return
                    status.update("Ended. Start another run on the page, or press Ctrl-C for the report")
                elif tally:
                    tally.add(event)
                    status.update(tally.progress())
        except KeyboardInterrupt:
            if tally:
                yield numbered(tally.run(Ended(complete=False, short_of_cpu=False, problem=None)))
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
        # The pipe is closed before the master is stopped, which could otherwise block on writing to it.
        stack.callback(lines.close)

        def events() -> Iterator[Event]:
            yield from map(msgspec.json.Decoder(Event).decode, lines)
            log.seek(0)
            raise ConfigError(f"Locust stopped early:\n{log.read()[-2000:].decode(errors='replace')}")

        yield events()
        # The master is left to exit by itself: a signal now could keep it from dismissing remote workers.
        with suppress(subprocess.TimeoutExpired):
            master.wait(STOP_TIMEOUT_S)


def _split(address: str) -> tuple[str, int]:
    try:
        return split_address(address)
    except ValueError as cause:
        raise ConfigError(f"{cause}.") from None
