"""Several classes of traffic at once, each with its own workload, priority, tenant and objective."""

from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from random import Random
from typing import Annotated

from msgspec import Meta, structs

from epp.common.errors import ConfigError
from epp.config.documents import read_document, read_file
from loadtest.workloads.classes import RequestClass
from loadtest.workloads.model import Source, Workload
from loadtest.workloads.synthetic import BUILT_IN
from loadtest.workloads.traces import open_source
from routing.config.schema import Duration, Name, Positive, Settings, matching

_HeaderValue = Annotated[str, matching("[A-Za-z0-9_-]{1,63}", "up to 63 letters, digits, `_` and `-`")]


class ClassSettings(Settings, frozen=True):
    name: _HeaderValue
    workload: Name
    load: Annotated[float, Meta(gt=0, le=1e9)]
    priority: int = 0
    tenant: _HeaderValue | None = None
    ttft: Duration | None = None
    tpot: Duration | None = None
    send_objective: bool = True

    def request_class(self) -> RequestClass:
        return RequestClass(
            name=self.name,
            priority=self.priority,
            tenant=self.tenant,
            ttft_s=None if self.ttft is None else float(self.ttft),
            tpot_s=None if self.tpot is None else float(self.tpot),
            sends_objective=self.send_objective,
        )


class Mix(Settings, frozen=True):
    classes: Annotated[tuple[ClassSettings, ...], Meta(min_length=1)]
    duration: Duration = Duration(600)
    endpoints: Positive = 4

    def __post_init__(self) -> None:
        if len({each.name for each in self.classes}) < len(self.classes):
            raise ValueError("two classes have the same `name`")
        if not self.duration:
            raise ValueError("`duration` must be above zero")


_FLOOD = ClassSettings("batch", "batch", 300)
_LIGHT = ClassSettings("interactive", "unique", 0.5, ttft=Duration(2), send_objective=False)
MIXES = {
    "mixed": Mix(
        (
            ClassSettings("interactive", "chat", 60, priority=10, tenant="shop", ttft=Duration(2)),
            ClassSettings("agents", "agents", 12, tenant="engineering"),
            ClassSettings("batch", "batch", 6, tenant="analytics"),
        )
    ),
    "priority": Mix((_FLOOD, structs.replace(_LIGHT, priority=10)), endpoints=2),
    "tenants": Mix((structs.replace(_FLOOD, tenant="flooding"), structs.replace(_LIGHT, tenant="light")), endpoints=2),
    "objectives": Mix(
        (ClassSettings("sheddable", "unique", 20, priority=-1, ttft=Duration(2), tpot=Duration(0.05)),),
        duration=Duration(300),
        endpoints=2,
    ),
}


def open_workload(name_or_path: str) -> Source:
    """Whatever `--workload` may name: a built-in workload or mix, a mix's file, a trace or a capture."""
    if name_or_path in MIXES:
        return _source_of(name_or_path, MIXES[name_or_path], Path())
    path = Path(name_or_path)
    if name_or_path not in BUILT_IN and not path.exists():
        names = ", ".join([*BUILT_IN, *MIXES])
        raise ConfigError(f"{path}: no such file or workload. Give the path of a trace or a mix, or one of: {names}.")
    if path.suffix in (".yaml", ".yml"):
        return _source_of(path.name, read_document(read_file(path), str(path)).convert(Mix), path.parent)
    return open_source(name_or_path)


def _source_of(name: str, mix: Mix, folder: Path) -> Source:
    sources = [BUILT_IN.get(each.workload) or open_source(str(folder / each.workload)) for each in mix.classes]
    return Source(name, "times the mix", 1, mix.endpoints, partial(_blend, mix, sources))


def _blend(mix: Mix, sources: list[Source], factor: float, rng: Random, seconds: float | None) -> Workload:
    users = []
    parts = []
    for settings, source in zip(mix.classes, sources, strict=True):
        load = settings.load * factor
        if source.unit == "users":
            load = max(1, round(load))
        part = source.make(load, Random(rng.getrandbits(64)), seconds or float(mix.duration))
        parts.append(part)
        request_class = settings.request_class()
        users += [replace(user, request_class=request_class) for user in part.users]
    whole = Workload(
        users=sorted(users, key=attrgetter("start_s")),
        scored_from_s=max(part.scored_from_s for part in parts),
        until_s=min(part.until_s for part in parts),  # A replay may be over sooner, and then it is no longer the mix.
    )
    return whole.limited(seconds or float(mix.duration))
