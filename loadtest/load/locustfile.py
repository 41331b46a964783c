"""Plays a workload in Locust. `epp load` runs this file, and so can `locust -f`.

The workload sets who sends what and when, so each Locust process has one Locust user, which plays that process's
share of it. Players say "ready" once they have built the workload, and the conductor, on the master, answers "go".
"""

import logging
import os
import random
import signal
import time
from collections.abc import Callable
from typing import Any, BinaryIO, Protocol

import gevent
import msgspec
from gevent.event import AsyncResult, Event
from gevent.pool import Group
from locust import LoadTestShape, User, events, task
from locust.env import Environment
from locust.runners import MasterRunner, WorkerRunner

from epp.common.errors import ConfigError
from loadtest.load.chat_client import ChatClient
from loadtest.load.plan import API_KEY_VARIABLE, Answered, Ended, Plan, Started, flag_of
from loadtest.report.scoring import Record
from loadtest.workloads import model as workloads


def add_options(parser: Any) -> None:
    for field in msgspec.structs.fields(Plan):
        kind = {"action": "store_true"} if field.type is bool else {"type": field.type, "default": field.default}
        on_page = field.name in ("load", "seed", "duration")
        parser.add_argument(flag_of(field.name), **kind, include_in_web_ui=on_page, help="As in `epp load`")
    parser.add_argument("--events-fd", type=int, include_in_web_ui=False, help="Where `epp load` listens")


def connect(environment: Environment, runner: Any, **_: Any) -> None:
    if not isinstance(runner, WorkerRunner):
        assert isinstance(environment.shape_class, Conductor)
        environment.shape_class.attach(environment)
    if not isinstance(runner, MasterRunner):
        runner.register_message("go", lambda msg, **_: Player.go.set(msg.data))
        runner.register_message("enough", lambda **_: Player.enough.set())


def plan_of(environment: Environment) -> Plan:
    return msgspec.convert(environment.parsed_options, Plan, strict=False, from_attributes=True)


class Client(Protocol):
    def send(self, turn: workloads.Turn, record: Record, clock: Callable[[], float]) -> None: ...
    def close(self) -> None: ...


class Player(User):
    abstract = True
    go: "AsyncResult[Any]"
    enough: Event

    def open_client(self, salt: int) -> Client:
        raise NotImplementedError

    @task
    def play(self) -> None:
        Player.go, Player.enough = AsyncResult(), Event()
        problem = None
        try:
            self.plan = plan_of(self.environment)
            workload = self.plan.traffic().build(self.plan.load, self.plan.seed)
            self.client = self.open_client(self.environment.parsed_options.salt)
            self._play_share(workload)
        except (ConfigError, msgspec.ValidationError) as error:
            problem = str(error)
        except Exception as error:
            logging.exception("A player failed")
            problem = f"a Locust worker failed: {error!r}."
        self._tell("done", problem)
        Event().wait()  # Locust would start a task that returns again.

    def clock(self) -> float:
        return time.monotonic() - self._started_at

    def _play_share(self, workload: workloads.Workload) -> None:
        self._tell("ready")
        share: Any = Player.go.get()
        self._started_at, playing = time.monotonic(), Group()
        try:
            for number in range(share["number"], len(workload.users), share["of"]):
                if self._wait_until(workload.users[number].start_s, workload):
                    playing.spawn(self._play_user, number, workload)
            playing.join(raise_error=True)
        finally:
            playing.kill()
            self.client.close()

    def _play_user(self, number: int, workload: workloads.Workload) -> None:
        free_s = workload.users[number].start_s
        for turn in workload.users[number].turns:
            if not self._wait_until(free_s + turn.think_s, workload):
                return
            record = Record(number, free_s + turn.think_s, turn.transcript.tokens)
            self._send(turn, record)
            free_s = record.ended_s

    def _wait_until(self, due_s: float, workload: workloads.Workload) -> bool:
        """False if nothing more is to be sent by then."""
        return due_s <= workload.until_s and not Player.enough.wait(max(0, due_s - self.clock()))

    def _send(self, turn: workloads.Turn, record: Record) -> None:
        late_s = self.clock() - record.sent_s
        try:
            with gevent.Timeout(self.plan.request_timeout):
                self.client.send(turn, record, self.clock)
        except gevent.Timeout:
            record.error = f"no end within {self.plan.request_timeout:g} s"
        record.ended_s = self.clock()
        self._tell("answered", msgspec.json.encode(Answered(record, late_s)))
        whole_ms = (record.ended_s - record.sent_s) * 1000
        self.environment.events.request.fire(
            request_type="chat", name="whole reply", response_time=whole_ms, response_length=0, exception=record.error
        )
        if record.succeeded:  # Straight into their rows, or Locust's total would count each request three times.
            rows = self.environment.stats.entries
            rows["first token", "chat"].log(record.ttft_s * 1000, 0)
            rows["each token", "chat"].log(record.decode_s * 1000 / max(1, record.output_tokens - 1), 0)

    def _tell(self, kind: str, data: Any = None) -> None:
        self.environment.runner.send_message(kind, data)


class ChatUser(Player):
    """For an http:// or https:// host."""

    def open_client(self, salt: int) -> Client:
        api_key = os.environ.get(API_KEY_VARIABLE, "").strip() if self.environment.parsed_options.send_key else None
        return ChatClient(self.environment.host, self.plan, salt, api_key)


class ExtProcUser(Player):
    """For a grpc:// host."""

    def open_client(self, salt: int) -> Client:
        from grpc.experimental.gevent import init_gevent

        from loadtest.load.extproc_client import ExtProcClient

        init_gevent()
        return ExtProcClient(self.environment.host, self.plan, salt)


class Conductor(LoadTestShape):
    """Starts the players together, passes their records on, and ends the run when all are done."""

    def attach(self, environment: Any) -> None:
        self._environment, self._first_host = environment, environment.host
        descriptor = environment.parsed_options.events_fd
        self._listener: BinaryIO | None = None if descriptor is None else os.fdopen(descriptor, "wb")
        self._players = self._done = 0
        self._ready: list[str] = []
        self._problem: str | None = None
        runner = environment.runner
        runner.register_message("ready", self._on_ready)
        runner.register_message("answered", lambda msg, **_: self._report(msg.data))
        runner.register_message("finished", lambda **_: runner.send_message("enough"))
        runner.register_message("done", self._on_done)
        environment.events.test_start.add_listener(self._on_start)
        environment.events.test_stop.add_listener(self._on_stop)

    def tick(self) -> tuple[int, float, list[type[User]]] | None:
        runner = self._environment.runner
        if isinstance(runner, MasterRunner) and len(runner.clients) < self._players:
            self._problem = "a Locust worker was lost, so the load was not what was asked for."
        if self._players and (self._problem or self._done == self._players):
            return None
        players = self._players or self._processes()
        return players, players, [ExtProcUser if str(self._environment.host).startswith("grpc://") else ChatUser]

    def _processes(self) -> int:
        runner = self._environment.runner
        return runner.worker_count if isinstance(runner, MasterRunner) else 1

    def _on_start(self, **_: Any) -> None:
        self._players, self._done, self._ready, self._problem = self._processes(), 0, [], None
        options = self._environment.parsed_options  # Locust hands these to the workers.
        options.salt = random.getrandbits(48)
        # The web page can change the host, and the key is meant for the first one alone.
        options.send_key = self._environment.host == self._first_host

    def _on_ready(self, msg: Any, **_: Any) -> None:
        self._ready.append(msg.node_id)
        if len(self._ready) == self._players:
            self._report(msgspec.json.encode(Started(self._environment.host, plan_of(self._environment))))
            for number, node in enumerate(self._ready):
                self._environment.runner.send_message("go", {"number": number, "of": self._players}, node)

    def _on_done(self, msg: Any, **_: Any) -> None:
        self._done += 1
        self._problem = self._problem or msg.data

    def _on_stop(self, **_: Any) -> None:
        players, self._players = self._players, 0
        if not players:
            return
        runner = self._environment.runner
        short_of_cpu = runner.cpu_warning_emitted or runner.worker_cpu_warning_emitted
        self._report(msgspec.json.encode(Ended(self._done == players, short_of_cpu, self._problem)))
        if self._problem and self._listener is None:
            logging.error(self._problem)
            self._environment.process_exit_code = 1

    def _report(self, event: bytes) -> None:
        if self._listener is None:
            return
        try:
            self._listener.write(event + b"\n")
            self._listener.flush()
        except BrokenPipeError:  # `epp load` was killed, and its load must not outlive it.
            self._listener = None
            os.kill(os.getpid(), signal.SIGTERM)


_hooks: Any = events  # Locust leaves them untyped.
_hooks.init_command_line_parser.add_listener(add_options)
_hooks.init.add_listener(connect)
