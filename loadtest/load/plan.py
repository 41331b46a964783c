"""What passes between `epp load` and its Locust processes."""

import math

import msgspec

from loadtest.report.scoring import Record
from loadtest.workloads.classes import RequestClass
from loadtest.workloads.model import MAX_PAUSE_S
from loadtest.workloads.sdk import Failure, SdkName
from loadtest.workloads.traffic import Traffic

API_KEY_VARIABLE = "EPP_API_KEY"
STOPPED = Failure("still open when the run was stopped")


class Plan(msgspec.Struct, kw_only=True):
    """One run. Each field is also an option of the locustfile."""

    workload: str = "agents"
    load: float = 0.0  # 0: the workload's own.
    seed: int = 1
    duration: float = 0.0  # 0: the workload's own.
    max_pause: float = float(MAX_PAUSE_S)
    max_prompt_tokens: int = 0  # 0, here and in the next: no limit.
    max_output_tokens: int = 0
    sdk: SdkName | None = None
    sdk_timeout: float | None = None
    sdk_retries: int | None = None
    retry_streams: bool = False
    model: str = ""
    session_ids: bool = False
    hide_lengths: bool = False
    request_timeout: float = 600.0

    def __post_init__(self) -> None:
        numbers = self.load, self.duration, self.sdk_timeout or 0, self.request_timeout
        if not all(0 <= number < math.inf for number in numbers):
            raise ValueError("the load and the times must be numbers from 0 up")

    def playing(self, traffic: Traffic, load: float, seed: int) -> "Plan":
        return msgspec.structs.replace(
            self,
            workload=traffic.workload,
            load=load,
            seed=seed,
            duration=traffic.duration or 0,
            max_pause=traffic.max_pause,
            max_prompt_tokens=traffic.max_prompt_tokens or 0,
            max_output_tokens=traffic.max_output_tokens or 0,
            sdk=traffic.sdk,
            sdk_timeout=traffic.sdk_timeout,
            sdk_retries=traffic.sdk_retries,
            retry_streams=traffic.retry_streams,
        )

    def traffic(self) -> Traffic:
        return Traffic(
            workload=self.workload,
            duration=self.duration or None,
            max_pause=self.max_pause,
            max_prompt_tokens=self.max_prompt_tokens or None,
            max_output_tokens=self.max_output_tokens or None,
            sdk=self.sdk,
            sdk_timeout=self.sdk_timeout,
            sdk_retries=self.sdk_retries,
            retry_streams=self.retry_streams,
        )

    def arguments(self) -> list[str]:
        return [
            flag_of(name) if value is True else f"{flag_of(name)}={value}"
            for name, value in msgspec.structs.asdict(self).items()
            if value is not False and value is not None
        ]


def flag_of(field: str) -> str:
    return "--" + field.replace("_", "-")


class Started(msgspec.Struct, tag=True):
    url: str
    plan: Plan


class Sent(msgspec.Struct, tag=True):
    """So that a request which never ends is still known of."""

    user: int
    sent_s: float
    input_tokens: int
    request_class: RequestClass


class Answered(msgspec.Struct, tag=True):
    record: Record
    late_s: float  # How long after it was due the request left.
    asked_tokens: int  # The length of reply that it asked for.


class Ended(msgspec.Struct, tag=True):
    complete: bool
    short_of_cpu: bool
    problem: str | None


Event = Started | Sent | Answered | Ended
