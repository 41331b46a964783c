"""What passes between `epp load` and its Locust processes."""

import math

import msgspec

from loadtest.report.scoring import Record
from loadtest.workloads.traffic import Traffic

API_KEY_VARIABLE = "EPP_API_KEY"


class Plan(msgspec.Struct, kw_only=True):
    """One run. Each field is also an option of the locustfile."""

    workload: str = "agents"
    load: float = 0  # 0: the workload's own.
    seed: int = 1
    duration: float = 0  # 0, as in the next two: no limit.
    max_prompt_tokens: int = 0
    max_output_tokens: int = 0
    model: str = ""
    session_ids: bool = False
    hide_lengths: bool = False
    request_timeout: float = 600

    def __post_init__(self) -> None:
        if not all(0 <= number < math.inf for number in (self.load, self.duration, self.request_timeout)):
            raise ValueError("the load and the times must be numbers from 0 up")

    def playing(self, traffic: Traffic, load: float, seed: int) -> "Plan":
        return msgspec.structs.replace(
            self,
            workload=traffic.workload,
            load=load,
            seed=seed,
            duration=traffic.duration or 0,
            max_prompt_tokens=traffic.max_prompt_tokens or 0,
            max_output_tokens=traffic.max_output_tokens or 0,
        )

    def traffic(self) -> Traffic:
        return Traffic(
            workload=self.workload,
            duration=self.duration or None,
            max_prompt_tokens=self.max_prompt_tokens or None,
            max_output_tokens=self.max_output_tokens or None,
        )

    def arguments(self) -> list[str]:
        return [
            flag_of(name) if value is True else f"{flag_of(name)}={value}"
            for name, value in msgspec.structs.asdict(self).items()
            if value is not False
        ]


def flag_of(field: str) -> str:
    return "--" + field.replace("_", "-")


class Started(msgspec.Struct, tag=True):
    url: str
    plan: Plan


class Answered(msgspec.Struct, tag=True):
    record: Record
    late_s: float  # How long after it was due the request left.


class Ended(msgspec.Struct, tag=True):
    complete: bool
    short_of_cpu: bool
    problem: str | None


Event = Started | Answered | Ended
