"""The places in line of requests that were held and then left or were refused, which their retries take over."""

from routing.bounded_dict import BoundedDict
from routing.model.request import Request

MAX_PLACES = 20_000
KEPT_FOR_S = 300  # After it left the queue. No SDK waits longer to retry.


class KeptPlaces:
    """A retry is known by its tenant and its prompt."""

    def __init__(self) -> None:
        self._places: BoundedDict[tuple[str, int], tuple[float, float]] = BoundedDict(MAX_PLACES)

    def keep(self, request: Request, since_s: float, now_s: float) -> None:
        if request.prompt.turn_key:
            self._places.remember((request.tenant, request.prompt.turn_key), (since_s, now_s))

    def take(self, tenant: str, turn_key: int, now_s: float) -> float | None:
        """When the first try arrived."""
        since_s, left_at_s = self._places.pop((tenant, turn_key), (None, now_s))
        return since_s if now_s < left_at_s + KEPT_FOR_S else None
