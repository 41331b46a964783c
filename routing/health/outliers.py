"""Finds endpoints that fail far more often than their peers, where any one failure may be the request's doing.

It is a CUSUM test. Each result adds the log of how much likelier it is from a broken endpoint than from one that fails
at the peers' rate, where a broken one also fails half of the requests that they serve. So when peers fail as often, a
failure adds next to nothing.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from math import log

from routing.model.views import EndpointView

EJECT_AT = 9.0  # A sound endpoint gets here less than once in e⁹, or 8,000, requests.
RESTORE_AT = EJECT_AT / 2
RATE_MEMORY = 50  # Requests.
_SUCCESS = log(0.5)


@dataclass(slots=True)
class _Record:
    requests: int = 0
    rate: float = 0.0
    score: float = 0.0
    outlier: bool = False
    is_flaky: bool = False  # It has served a request since its score was last zero.


class Outliers:
    def __init__(self, usual_rate: float) -> None:
        """Peers are taken to fail at least at `usual_rate`."""
        self._usual_rate = usual_rate
        self._records: dict[EndpointView, _Record] = {}
        self._sum_of_rates = 0.0

    def __contains__(self, endpoint: EndpointView) -> bool:
        return endpoint in self._records and self._records[endpoint].outlier

    def has_doubts(self, endpoint: EndpointView) -> bool:
        return endpoint in self._records and self._records[endpoint].score > 0

    def failed(self, endpoint: EndpointView) -> None:
        record = self._count(endpoint, 1)
        peers = len(self._records) - 1
        rate = max(self._usual_rate, (self._sum_of_rates - record.rate) / peers if peers else 0)
        record.score = min(EJECT_AT, record.score + log((1 + rate) / 2 / rate))
        record.outlier |= record.score == EJECT_AT

    def succeeded(self, endpoint: EndpointView) -> None:
        record = self._records.get(endpoint)
        if record and record.requests == RATE_MEMORY and not (record.rate or record.score):  # It has never failed.
            return
        record = self._count(endpoint, 0)
        if record.score:
            record.score = max(0, record.score + _SUCCESS)
            # One success shows that an outage is over. An endpoint that fails only some requests needs several.
            record.outlier &= record.is_flaky and record.score > RESTORE_AT
            record.is_flaky = record.score > 0

    def acquit(self, endpoints: Iterable[EndpointView]) -> None:
        """Their failures were the requests' doing, so failing is now what is expected of them."""
        for endpoint in endpoints:
            self.remove(endpoint)
            self._records[endpoint] = _Record(RATE_MEMORY, rate=1.0)
            self._sum_of_rates += 1.0

    def remove(self, endpoint: EndpointView) -> None:
        if record := self._records.pop(endpoint, None):
            self._sum_of_rates -= record.rate

    def _count(self, endpoint: EndpointView, failures: int) -> _Record:
        if not (record := self._records.get(endpoint)):
            record = self._records[endpoint] = _Record()
        if record.requests < RATE_MEMORY:
            record.requests += 1
        change = (failures - record.rate) / record.requests
        record.rate += change
        self._sum_of_rates += change
        return record
