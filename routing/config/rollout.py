"""How a new revision earns traffic. The fields and the reasons in brackets are OME's, so its block can be pasted."""

import math
import re
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from msgspec import Meta

from routing.config.schema import Count, Duration, HeaderName, Name, Positive, Settings, matching

PLACEHOLDER = re.compile(r"\{\{\s*\.(\w+)\s*}}")
PLACEHOLDERS = (
    "CanaryRevision",
    "StableRevision",
    "CanaryService",
    "StableService",
    "ISVCName",
    "Component",
    "Namespace",
)

Measure = Literal["ErrorRate", "TimeToFirstToken", "TimePerOutputToken"]
Operator = Literal["LT", "LTE", "GT", "GTE"]
HeaderValue = Annotated[str, matching("[!-~]([ -~]*[!-~])?", "one line of ASCII, with no space at either end")]


def _require(holds: object, problem: str, reason: str) -> None:
    if not holds:
        raise ValueError(f"{problem} ({reason})")


class Metric(Settings, frozen=True):
    """Healthy when `value operator threshold` holds. The value is a PromQL `query`, or the picker's own `measure`."""

    name: Name
    operator: Operator
    threshold: float
    query: str = ""
    measure: Measure | None = None
    relative_to_stable: bool = False
    percentile: Annotated[float, Meta(gt=0, le=100)] = 50

    def __post_init__(self) -> None:
        unfilled = PLACEHOLDER.sub(lambda found: "" if found[1] in PLACEHOLDERS else found[0], self.query)
        for holds, problem in (
            (bool(self.query.strip()) != bool(self.measure), "give exactly one of `query` and `measure`"),
            (math.isfinite(self.threshold), "`threshold` must be a finite number"),
            (self.measure or not self.relative_to_stable, "`relativeToStable` needs a `measure`; divide in the query"),
            ("{{" not in unfilled, f"a placeholder is written {{{{.Name}}}}, with one of {', '.join(PLACEHOLDERS)}"),
        ):
            _require(holds, problem, "AnalysisInvalid")


class Analysis(Settings, frozen=True):
    interval: Duration
    failure_limit: int
    metrics: tuple[Metric, ...]
    initial_delay: Duration = Duration(0)
    on_inconclusive: Literal["Hold", "Rollback", "RollbackOnStall"] = "Hold"
    min_requests: Annotated[Positive, Meta(le=1000)] = 20  # Fewer leave a `measure` inconclusive.

    def __post_init__(self) -> None:
        for holds, problem in (
            (self.interval > 0, "`interval` must be above 0"),
            (self.failure_limit >= 1, "`failureLimit` must be 1 or more"),
            (1 <= len(self.metrics) <= 10, "give 1 to 10 `metrics`"),
            (len({metric.name for metric in self.metrics}) == len(self.metrics), "give each metric its own `name`"),
        ):
            _require(holds, problem, "AnalysisInvalid")


class Pause(Settings, frozen=True):
    duration: Duration | None = None  # Absent: until promoted.


class Step(Settings, frozen=True):
    traffic: int
    capacity: int | str | None = None  # Endpoints, or a percentage of a full set. Absent: as many percent as `traffic`.
    pause: Pause | None = None
    analysis: Analysis | None = None

    def __post_init__(self) -> None:
        _require(0 <= self.traffic <= 100, "`traffic` must be from 0 to 100", "CanaryInvalid")
        readable = self.capacity is None or re.fullmatch(r"[0-9]{1,6}|(100|[0-9]{1,2})%", str(self.capacity))
        _require(readable, "`capacity` must be a count like 3, or a percentage from 0% to 100%", "CanaryInvalid")
        _require(self.endpoints_needed(1) or not self.traffic, "traffic needs a `capacity` above 0", "CanaryInvalid")

    def endpoints_needed(self, full_set: int) -> int:
        written = f"{self.traffic}%" if self.capacity is None else str(self.capacity)
        return math.ceil(int(written[:-1]) * full_set / 100) if written.endswith("%") else int(written)


class Prometheus(Settings, frozen=True):
    server_address: str = ""
    token_file: Name | None = None
    headers: dict[HeaderName, HeaderValue] = {}
    auth_ref: dict[str, Any] | None = None
    provider_ref: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.provider_ref is not None:
            raise ValueError("`providerRef` names a setting of OME's operator: give `serverAddress` instead")
        if self.auth_ref is not None:
            raise ValueError("the picker reads no Secrets: mount the one in `authRef`, and give it as `tokenFile`")
        if self.server_address and not re.fullmatch(r"https?://[^\s/@?#]+(/[^\s?#]*)?", self.server_address):
            raise ValueError("write `serverAddress` like http://prometheus:9090, with no user, password or query")
        if urlsplit(self.server_address).port == 0:  # Reading it refuses any other that is out of range.
            raise ValueError("the port in `serverAddress` must be from 1 to 65535")


class Canary(Settings, frozen=True):
    steps: tuple[Step, ...] = ()
    prometheus: Prometheus = Prometheus()
    ready_timeout: Duration = Duration(1800)
    scale_down_delay_seconds: Count = 0  # For whoever removes the old endpoints; the picker never does.

    def __post_init__(self) -> None:
        _require(1 <= len(self.steps) <= 20, "give 1 to 20 `steps`", "CanaryInvalid")
        traffic, last_capacity = [step.traffic for step in self.steps], str(self.steps[-1].capacity)
        for holds, problem in (
            (traffic == sorted(traffic), "`traffic` must not fall from one step to the next"),
            (traffic[-1] == 100, "the last step must have `traffic: 100`"),
            (last_capacity == "100%" or "%" not in last_capacity, "the last step's `capacity` must be 100% or a count"),
            (self.ready_timeout > 0, "`readyTimeout` must be above 0"),
        ):
            _require(holds, problem, "CanaryInvalid")
        queries = any(metric.query for step in self.steps if step.analysis for metric in step.analysis.metrics)
        has_source = self.prometheus.server_address or not queries
        _require(has_source, "a `query` needs `prometheus.serverAddress`; a `measure` needs none", "AnalysisInvalid")


class BlueGreen(Settings, frozen=True):
    """Waits for a full set of the new revision, then moves all traffic at once."""


class Group(Settings, frozen=True):
    canary: Canary | None = None
    blue_green: BlueGreen | None = None
    rolling_update: dict[str, Any] | None = None
    # These order and pair OME's components. A pool is one component, so they change nothing here.
    components: tuple[Literal["router", "engine", "decoder", "encoder"], ...] = ()
    soak: Duration | None = None
    maintain_ratio: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.rolling_update is not None:
            raise ValueError("`rollingUpdate` replaces pods and needs no weights: remove `rollout`, or use `canary`")
        if self.canary and self.blue_green:
            raise ValueError("give at most one of `canary` and `blueGreen`")
        _require(not self.canary or self.maintain_ratio is None, "a canary takes no `maintainRatio`", "CanaryInvalid")


_ALL_AT_ONCE = Canary((Step(100),))


class Rollout(Settings, frozen=True):
    groups: Annotated[tuple[Group, ...], Meta(max_length=3)] = ()
    revision_label: Name | None = None
    stable_revision: str | None = None  # Read only when there is no saved state.
    last_resort: bool = True  # While no revision with weight has an endpoint, another serves, even a rolled-back one.
    pairing_protocol: str = ""  # As a group's `components`.

    def __post_init__(self) -> None:
        canaries = sum(group.canary is not None for group in self.groups)
        _require(canaries <= 1, "a pool follows one canary: keep the group of its component", "MultipleCanaryGroups")
        _require(not canaries or len(self.groups) == 1, "a canary must be the only group", "CanaryInvalid")

    @property
    def plan(self) -> Canary:
        """Blue-green, which is also the default, is a canary of one step."""
        return next((group.canary for group in self.groups if group.canary), _ALL_AT_ONCE)
