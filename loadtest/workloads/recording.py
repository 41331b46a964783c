"""What a capture says of how its traffic was really served."""

from dataclasses import dataclass
from typing import NamedTuple


class Served(NamedTuple):
    """None: the request failed, or the capture does not say."""

    ttft_s: float | None
    latency_s: float | None


@dataclass(frozen=True)
class Recording:
    served: list[Served]  # For each request of the replay, in order of arrival.
    endpoints: int  # The most that were in use at one time. 0: the capture does not say.
    caveats: list[str]  # Where the replay is known to differ from the real traffic.
