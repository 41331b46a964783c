"""What a request must wait for before an endpoint is given it.

Times named WORK are in the unit of `prefill_work`, so they follow the fleet's speed: 40,000 is a second for an 8B model
on an H100.
"""

from collections.abc import Iterable
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from routing.kv_cache.work import STEP_WORK, work_of
from routing.latency.model import Forecast
from routing.model.request import Ticket
from routing.model.views import AttemptView, EndpointView
from routing.policies.interface import PoolView, Query

START = "an engine that can start it soon"
LULL = "a lull, since its prefill would stall many replies"
TURN = "its turn in the cache"
PRIORITY = "requests of a higher priority"

SOON_WORK = 20_000  # Two steps of prefill, which keep an engine busy until the next request arrives.
PROMPT_WORK = 40_000  # A first token within this and twice its prefill feels prompt.
OVERTAKING_WORK = 400_000  # Newcomers that can still be prompt add at most this to the wait of those that are late.
PATIENCE_PREFILLS = 40  # After waiting this many times its prefill, a request asks half as much of a lull.
PATIENCE_WORK = 4_800_000  # The wait that a request with no objective is taken to accept. Turns reach their full share.
BUSY_SHARE = 0.88  # From this useful share of its time, more requests add little but slower replies.
BUSY_POOL_SHARE = 0.75  # A pool below this is in a lull.
IDLE_POOL_SHARE = 0.5  # Below this the pool has time to spare, so the forecast that a turn pays was wrong.
TURN_SHARE = 0.36  # Of an engine's time. Turns then come fast enough for a tail within twice a plain router's.
LARGE = 1.5  # Times the usual prefill.
RESERVE = 0.05  # Of a busy engine's cache, kept free for a request that outranks the queue.
MIN_CACHE_USE = 0.2  # Slow first tokens may only be the network's. An engine that is really busy fills its cache.
CLAIM_S = 1.0  # A claim is renewed while its request waits, so this only ends that of one that has left.


class _Turn(NamedTuple):
    at_s: float
    work: float


class _Claim(NamedTuple):
    ticket: Ticket
    until_s: float


class Gates:
    """What the checks remember from one request to the next."""

    def __init__(self, pool: PoolView) -> None:
        self._pool = pool
        self.last_turns: dict[EndpointView, _Turn] = {}
        self.claims: dict[EndpointView, _Claim] = {}
        self.overtakes = 0.0  # How many newcomers may go before those that wait.

    def claim(self, ticket: Ticket, endpoints: Iterable[EndpointView], now_s: float) -> None:
        """Keeps lower priorities off the endpoints that a request waits for."""
        for endpoint in endpoints:
            claim = self.claims.get(endpoint)
            if not claim or now_s >= claim.until_s or ticket.priority >= claim.ticket.priority:
                self.claims[endpoint] = _Claim(ticket, now_s + CLAIM_S)

    def booked(self, attempt: AttemptView, is_a_turn: bool) -> None:
        pool = self._pool
        now_s = attempt.booked_at_s
        if self.claims:
            lasting = ((e, claim) for e, claim in self.claims.items() if now_s < claim.until_s)
            self.claims = {e: claim for e, claim in lasting if claim.ticket is not attempt.ticket}
        if is_a_turn:
            if len(self.last_turns) > len(pool.endpoints):
                self.last_turns = {e: turn for e, turn in self.last_turns.items() if e in pool.cache.of}
            self.last_turns[attempt.endpoint] = _Turn(now_s, work_of(attempt, pool.cache.bytes_per_token))

    def served_after(self, waited_s: float) -> None:
        earned = OVERTAKING_WORK * self._pool.latency.speed.work_s / max(waited_s, 1e-3)
        self.overtakes = min(self.overtakes + earned, len(self._pool.endpoints))


class Check:
    """One request before the gates. An endpoint that gives no fresh metrics is never waited for."""

    def __init__(self, gates: Gates, pool: PoolView, query: Query, now_s: float) -> None:
        self._gates = gates
        self._pool = pool
        self._query = query
        self._now_s = now_s

    def obstacle(self, forecast: Forecast, evicts: bool) -> str | None:
        """`evicts`: the request would push out blocks that are worth keeping."""
        endpoint = forecast.endpoint
        if not (load := endpoint.fresh_load(self._now_s)):
            return None
        # Any other request would have been held sooner, which keeps this much for one that outranks them.
        if self._query.is_first and forecast.wait_s <= 2 * PROMPT_WORK * forecast.work_s:
            return None
        is_filling = (load.kv_cache_used_fraction or 0) > MIN_CACHE_USE
        if evicts and not self._has_its_turn(forecast):
            return TURN
        if self._is_claimed(endpoint):
            reason = PRIORITY
        elif is_filling and self._would_stall(forecast):
            reason = LULL
        elif not (self._starts_soon(forecast, is_filling) or self._overtakes(forecast)):
            reason = START
        else:
            return None
        return TURN if evicts else reason

    def _has_its_turn(self, forecast: Forecast) -> bool:
        """Turns take a share of an engine's time, which grows with the wait."""
        last = self._gates.last_turns.get(forecast.endpoint)
        size_is_known = (
            forecast.endpoint.reports_its_cache or self._pool.cache.of[forecast.endpoint].capacity_scale != 1
        )
        if not last or not size_is_known:
            return True
        share = TURN_SHARE * min(1, self._query.waited_s / (PATIENCE_WORK * forecast.work_s))
        return (self._now_s - last.at_s) * share >= last.work * forecast.work_s or self._pool_share < IDLE_POOL_SHARE

    def _is_claimed(self, endpoint: EndpointView) -> bool:
        claim = self._gates.claims.get(endpoint)
        return bool(claim and self._now_s < claim.until_s and claim.ticket.priority > self._query.ticket.priority)

    def _would_stall(self, forecast: Forecast) -> bool:
        latency = self._pool.latency
        # Other senders would fill any lull.
        if forecast.work < LARGE * latency.usual_work or latency.of(forecast.endpoint).others.queued_requests:
            return False
        patience_s = PATIENCE_PREFILLS * forecast.prefill_s
        ticket = self._query.ticket
        if patience_s > (ticket.ttft_objective_s or ticket.request.timeout_s or patience_s):  # It cannot wait so long.
            return False
        patience_left = patience_s / (patience_s + self._query.waited_s)
        share = latency.useful_share(forecast.endpoint, forecast.work * patience_left)
        return share > 1 - (1 - BUSY_SHARE) * patience_left and self._pool_share > BUSY_POOL_SHARE

    def _starts_soon(self, forecast: Forecast, is_filling: bool) -> bool:
        if not forecast.requests:
            return True
        endpoint = forecast.endpoint
        latency = self._pool.latency
        estimate = latency.of(endpoint)
        backlog = estimate.backlog
        if 0 < estimate.others.requests >= len(backlog):  # Holding back would only give our place to other senders.
            return True
        soon_s = forecast.work_s * (max(SOON_WORK, estimate.intake_work) + STEP_WORK * len(backlog))
        if not self._query.held and self._pool.held_requests:  # An opening goes to those who waited for it.
            soon_s /= 2
        # The prompt under way will take its time whoever waits behind it, so a short one may.
        stuck_s = estimate.queued_for_s(self._now_s) - backlog.head_work * forecast.work_s
        behind_s = max(stuck_s, backlog.behind_head_work * forecast.work_s + forecast.prefill_s)
        if min(forecast.wait_s, behind_s) > soon_s:
            return False
        is_full = is_filling and forecast.free_bytes < RESERVE * self._pool.cache.of[endpoint].capacity_bytes
        return not (is_full and latency.useful_share(endpoint) > BUSY_SHARE)

    def _overtakes(self, forecast: Forecast) -> bool:
        """In strict order everyone would be late, so a share of newcomers go first."""
        if self._query.held or forecast.wait_s > PROMPT_WORK * forecast.work_s + forecast.prefill_s:
            return False
        if self._pool.held_requests:
            if self._gates.overtakes < 1:
                return False
            self._gates.overtakes -= 1
        return True

    @cached_property
    def _pool_share(self) -> float:
        return fmean(map(self._pool.latency.useful_share, self._query.candidates))
