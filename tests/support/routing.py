"""A router on a clock that the test moves."""

import logging
import random
from collections import Counter
from dataclasses import replace

from routing.config.pool import PoolSettings, Tenant
from routing.config.schema import from_plain
from routing.model.endpoint import EndpointSpec
from routing.model.load import Load
from routing.model.outcome import Outcome
from routing.model.placement import Choice, Hold
from routing.model.prompt import Chain
from routing.model.request import Request
from routing.policies.interface import Policy
from routing.policies.registry import BUILT_IN_POLICIES
from routing.router import Router
from routing.scheduling.pool import PoolSnapshot
from routing.scheduling.reservation import Reservation

OK = Outcome(200, complete=True)


class _Reraise(logging.Handler):
    """Routing logs a fault in a policy or an observer, and goes on. A test must not."""

    def emit(self, record):
        raise record.exc_info[1]


logging.getLogger("routing").addHandler(_Reraise(logging.ERROR))


def address(number):
    return f"127.0.{number // 250}.{number % 250 + 1}:8000"


def endpoints(count, first=0, **labels):
    return [EndpointSpec(address(number), labels) for number in range(first, first + count)]


def ranks_of(specs, count, first=0):
    return [replace(spec, rank=first + index, rank_index=index) for spec in specs for index in range(count)]


def text(seed, size=4096):
    return random.Random(seed).randbytes(size)


def prompt_of(text, previous_turn_bytes=None):
    earlier = None if previous_turn_bytes is None else Chain.empty().extended([text[:previous_turn_bytes]]).key
    return Chain.empty().extended([text]).prompt(earlier)


def chat(prompt=b"", previous_turn_bytes=None, **fields):
    fields = {"model": "llama", "body_bytes": len(prompt), **fields}
    return Request(prompt=prompt_of(prompt, previous_turn_bytes), **fields)


class AlwaysHolds(Policy):
    def choose(self, query):
        return Hold() if query.may_hold else Choice(query.candidates, "held")


class NotingRouter(Router):
    """Keeps every reservation that it grants."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.granted = []

    def submit(self, request, on_decided):
        def note(decision):
            if isinstance(decision, Reservation):
                self.granted.append(decision)
            on_decided(decision)

        return super().submit(request, note)


class Sent:
    """A submitted request. `decision` is None while it waits."""

    def __init__(self, router, request):
        self.decision = None
        self.submission = router.submit(request, lambda decision: setattr(self, "decision", decision))
        self.cancel = lambda: router.cancel(self.submission)


class Fleet:
    """One pool. Settings are given as they are written in a configuration file. `policy` stands in for Auto."""

    def __init__(self, specs=4, tenants=(), policy=None, seed=1, **settings):
        self.now = 1000.0
        self._wake = None
        self._policy = policy
        self.router = NotingRouter(lambda: self.now, random.Random(seed), self.wake_at, self._find_policy)
        self.on_tick = [self.router.tick]
        self._settings, self._tenants = {"name": "chat"}, tenants
        self.update(specs, **settings)

    def update(self, specs=None, tenants=None, **settings):
        if tenants is not None:
            self._tenants = tenants
        if specs is not None:
            self._specs = endpoints(specs) if isinstance(specs, int) else specs
        self._settings |= settings
        snapshot = PoolSnapshot(from_plain(self._settings, PoolSettings), tuple(self._specs))
        self.router.update([snapshot], from_plain(self._tenants, tuple[Tenant, ...]))
        self.pool = self.router.pools[self._settings["name"]]

    def running(self):
        return [reservation for reservation in self.router.granted if not reservation.record.outcome]

    def endpoint(self, number):
        return self.pool.endpoints[address(number)]

    def send(self, request=None):
        return Sent(self.router, request or chat())

    def reservation(self, request=None):
        decision = self.send(request).decision
        assert isinstance(decision, Reservation), decision
        return decision

    def serve(self, request=None):
        reservation = self.reservation(request)
        reservation.release(OK)
        return reservation

    def shares(self, requests):
        return Counter(self.serve(request).endpoint.address for request in requests)

    def scrape(self, number, queued=0, running=0, **load):
        self.pool.scraped(self.endpoint(number), Load(queued, running, **load))

    def advance(self, seconds):
        end = self.now + seconds
        while self._wake is not None and self._wake <= end:
            self.now, self._wake = max(self.now, self._wake), None
            for tick in self.on_tick:
                tick()
        self.now = end

    def _find_policy(self, algorithm):
        return self._policy if self._policy and algorithm == "Auto" else BUILT_IN_POLICIES[algorithm]

    def wake_at(self, at):
        self._wake = at if self._wake is None else min(self._wake, at)
