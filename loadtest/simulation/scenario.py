"""The fleet of a simulation, and what happens to it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from loadtest.engine.model import Profile


@dataclass(frozen=True)
class Change:
    """`add` ignores `endpoint`. A killed endpoint stays listed, and refuses connections."""

    at_s: float
    action: Literal["slow", "kill", "add"]
    endpoint: int = 0  # Counted from 0.
    slowdown: float = 2.0


@dataclass(frozen=True)
class Scenario:
    """The fleet, and what routing gets to see of it."""

    endpoints: int = 4
    profile: Profile = field(default_factory=Profile)
    changes: tuple[Change, ...] = ()
    labels: tuple[Mapping[str, str], ...] = ()  # Endpoints take these in turn.
    streamed: bool = True
    usage_in_streams: bool = False
    session_ids: bool = False
    reports_cache: bool = True  # Its size, use and hits, in scrapes.
    kv_events: bool = False  # Engines publish them, and they arrive at once.
    replicas: int = 1
    replica_delay_s: float = 0.005
