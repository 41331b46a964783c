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
from dataclasses import dataclass, field
from typing import Any, BinaryIO, Protocol

import gevent
import msgspec
from gevent.event import AsyncResult, Event
from gevent.pool import Group
from locust import LoadTestShape, User, events, task
from locust.env import Environment
from locust.runners import MasterRunner, WorkerRunner

from epp.common.errors import ConfigError
from epp.common.logs import printable
from loadtest.load import form
from loadtest.load.chat_client import ChatClient
from loadtest.load.plan import API_KEY_VARIABLE, STOPPED, Answered, Ended, Plan, Sent, Started, flag_of
from loadtest.report.scoring import Record
from loadtest.workloads.model import Turn, Workload
from loadtest.workloads.sdk import Failure, Sdk

# By HTTP status. A run whose first answer is one of these would only repeat it.
_SET_UP_HINTS: dict[int | None, str] = {401: f"Put a key in ${API_KEY_VARIABLE}.", 404: "Check the URL and --model."}


def add_options(parser: Any) -> None:
    for option in msgspec.structs.fields(Plan):
        kind: dict[str, Any] = {}  # An option with no default stays text until the plan is read.
        if option.type is bool:
            kind = {"action": "store_true"}
        elif option.default is not None:
            kind = {"type": option.type, "default": option.default}
        on_page = option.name in form.FIELDS
        parser.add_argument(flag_of(option.name), **kind, include_in_web_ui=on_page, help="As in `epp load`")
    parser.add_argument("--events-fd", type=int, include_in_web_ui=False, help="Where `epp load` listens")


def connect(environment: Environment, runner: Any, **_: Any) -> None:
    if not isinstance(runner, WorkerRunner):
        assert isinstance(environment.shape_class, Conductor)
        environment.shape_class.attach(environment)
    if not isinstance(runner, MasterRunner):
        runner.register_message("go", lambda msg, **_: Player.go.set(msg.data))
    if environment.web_ui:
        form.guard_form(environment)


def plan_of(environment: Environment) -> Plan:
    return msgspec.convert(environment.parsed_options, Plan, strict=False, from_attributes=True)


class Client(Protocol):
    def send(self, turn: Turn, record: Record, clock: Callable[[], float]) -> Failure | None: ...
    def close(self) -> None: ...


class Player(User):
    abstract = True
    go: "AsyncResult[Any]"

    def open_client(self, salt: int) -> Client:
        raise NotImplementedError

    @task
    def play(self) -> None:
        Player.go = AsyncResult()
        self._rng = random.Random()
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

    def _play_share(self, workload: Workload) -> None:
        self._tell("ready")
        share: Any = Player.go.get()
        self._started_at = time.monotonic()
        playing = Group()
        try:
            for number in range(share["number"], len(workload.users), share["of"]):
                self._sleep_until(workload.users[number].start_s)
                playing.spawn(self._play_user, number, workload)
            playing.join(raise_error=True)
        finally:
            playing.kill()
            self.client.close()

    def _play_user(self, number: int, workload: Workload) -> None:
        user = workload.users[number]
        free_s = user.start_s
        failed = False
        for turn in user.turns:
            due_s = free_s + turn.pause_s(after_failure=failed)
            if due_s > workload.until_s:
                return
            self._sleep_until(due_s)
            record = Record(number, due_s, turn.transcript.tokens, request_class=user.request_class)
            self._play_turn(turn, record, workload.sdk)
            free_s = record.ended_s
            failed = not record.succeeded

    def _sleep_until(self, due_s: float) -> None:
        gevent.sleep(max(0, due_s - self.clock()))

    def _play_turn(self, turn: Turn, record: Record, sdk: Sdk | None) -> None:
        late_s = self.clock() - record.sent_s
        sent = Sent(record.user, record.sent_s, record.input_tokens, record.request_class)
        self._tell("sent", msgspec.json.encode(sent))
        failure: Failure | None = STOPPED  # Stands if Locust kills this greenlet.
        try:
            with gevent.Timeout(self.plan.request_timeout):
                failure = self._send_with_retries(turn, record, sdk)
        except gevent.Timeout:
            failure = Failure(f"no end within {self.plan.request_timeout:g} s")
        finally:
            record.end(self.clock(), failure)
            self._show_on_page(record)
        self._tell("answered", msgspec.json.encode(Answered(record, late_s, turn.output_tokens)))

    def _send_with_retries(self, turn: Turn, record: Record, sdk: Sdk | None) -> Failure | None:
        while failure := self.client.send(turn, record, self.clock):
            delay_s = sdk.retry_delay_s(failure, record.retries, self._rng) if sdk else None
            if delay_s is None:
                return failure
            gevent.sleep(delay_s)
            record.begin_retry()
        return None

    def _show_on_page(self, record: Record) -> None:
        whole_ms = (record.ended_s - record.sent_s) * 1000
        kind = record.request_class.name or "chat"
        self.environment.events.request.fire(
            request_type=kind, name="whole reply", response_time=whole_ms, response_length=0, exception=record.error
        )
        if record.succeeded:  # Straight into their rows, or Locust's total would count each request three times.
            rows = self.environment.stats.entries
            rows["first token", kind].log(record.ttft_s * 1000, 0)
            rows["each token", kind].log(record.decode_s * 1000 / max(1, record.output_tokens - 1), 0)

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


@dataclass
class _RunState:
    players: int = 0  # 0: no run is under way.
    ready: list[str] = field(default_factory=list)  # The ids of players' processes.
    done: int = 0
    answered: bool = False
    problem: str | None = None


class Conductor(LoadTestShape):
    """Starts the players together, passes their records on, and ends the run when all are done."""

    def attach(self, environment: Any) -> None:
        self._environment = environment
        self._first_host = environment.host
        descriptor = environment.parsed_options.events_fd
        self._listener: BinaryIO | None = None if descriptor is None else os.fdopen(descriptor, "wb")
        self._run = _RunState()
        runner = environment.runner
        runner.register_message("ready", self._on_ready)
        runner.register_message("sent", lambda msg, **_: self._report(msg.data))
        runner.register_message("answered", self._on_answered)
        runner.register_message("done", self._on_done)
        environment.events.test_start.add_listener(self._on_start)
        environment.events.test_stop.add_listener(self._on_stop)

    def tick(self) -> tuple[int, float, list[type[User]]] | None:
        runner = self._environment.runner
        if isinstance(runner, MasterRunner) and len(runner.clients) < self._run.players:
            self._run.problem = "a Locust worker was lost, so the load was not what was asked for."
        if self._run.players and (self._run.problem or self._run.done == self._run.players):
            return None
        players = self._run.players or self._processes()
        return players, players, [ExtProcUser if str(self._environment.host).startswith("grpc://") else ChatUser]

    def _processes(self) -> int:
        runner = self._environment.runner
        return runner.worker_count if isinstance(runner, MasterRunner) else 1

    def _on_start(self, **_: Any) -> None:
        self._run = _RunState(players=self._processes())
        options = self._environment.parsed_options  # Locust hands these to the workers.
        options.salt = random.getrandbits(48)
        # The web page can change the host, and the key is meant for the first one alone.
        options.send_key = self._environment.host == self._first_host

    def _on_ready(self, msg: Any, **_: Any) -> None:
        self._run.ready.append(msg.node_id)
        if len(self._run.ready) == self._run.players:
            self._report(msgspec.json.encode(Started(self._environment.host, plan_of(self._environment))))
            for number, node in enumerate(self._run.ready):
                self._environment.runner.send_message("go", {"number": number, "of": self._run.players}, node)

    def _on_answered(self, msg: Any, **_: Any) -> None:
        self._report(msg.data)
        if not self._run.answered:
            self._run.answered = True
            record = msgspec.json.decode(msg.data, type=Answered).record
            if hint := _SET_UP_HINTS.get(record.error_status):
                self._run.problem = f"the first request failed: {printable(record.error or '')}. {hint}"

    def _on_done(self, msg: Any, **_: Any) -> None:
        self._run.done += 1
        self._run.problem = self._run.problem or msg.data

    def _on_stop(self, **_: Any) -> None:
        run = self._run
        if not run.players:
            return
        self._run = _RunState()
        runner = self._environment.runner
        short_of_cpu = runner.cpu_warning_emitted or runner.worker_cpu_warning_emitted
        self._report(msgspec.json.encode(Ended(run.done == run.players, short_of_cpu, run.problem)))
        if run.problem:
            # The page shows these under Logs and Failures.
            logging.error(run.problem)
            self._environment.stats.log_error("set-up", "run not counted", run.problem)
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
