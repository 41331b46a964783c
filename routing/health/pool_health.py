"""Judges a pool's endpoints by their answers, and against each other."""

from collections.abc import Callable, Sequence

from routing.health.missing_models import MissingModels
from routing.model.endpoint import Endpoint
from routing.model.health import Verdict
from routing.model.request import Ticket


class PoolHealth:
    def __init__(self, clock: Callable[[], float], in_service: Callable[[], Sequence[Endpoint]]) -> None:
        self.troubled: set[Endpoint] = set()  # Those whose health needs a look; usually none.
        self.missing_models = MissingModels()
        self._clock = clock
        self._in_service = in_service

    def answered(self, endpoint: Endpoint, ticket: Ticket, verdict: Verdict) -> None:
        if verdict is Verdict.NOT_FOUND:
            self.missing_models.not_found(ticket, endpoint.address, self._clock())
        elif verdict is not Verdict.SERVED:
            self.judge(endpoint, verdict)
        elif not ticket.request.bodyless:  # A server whose engine is dead may still list its models.
            self.judge(endpoint, verdict)
            self.missing_models.served(ticket, endpoint.address)

    def judge(self, endpoint: Endpoint, verdict: Verdict) -> None:
        now_s = self._clock()
        health = endpoint.health
        health.answered(verdict, now_s)
        if verdict is Verdict.ABORTED and health.cuts_alone(other.health for other in self._in_service()):
            health.answered(Verdict.BUSY, now_s)
        self._review(endpoint, now_s)

    def reached(self, endpoint: Endpoint, reachable: bool) -> None:
        endpoint.health.reachable = reachable
        self._review(endpoint, self._clock())

    def _review(self, endpoint: Endpoint, now_s: float) -> None:
        if endpoint.health.ejected or endpoint.health.is_busy(now_s):
            self.troubled.add(endpoint)
        else:
            self.troubled.discard(endpoint)
