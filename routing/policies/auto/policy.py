"""The default policy. It sends a request to the endpoint where it costs least, once that endpoint should have it."""

from collections.abc import Sequence
from statistics import fmean

from msgspec.structs import replace

from routing.kv_cache.work import STEP_WORK, work_of
from routing.latency.model import Forecast
from routing.model.outcome import Outcome, Reason, Refusal
from routing.model.placement import Choice, Hold
from routing.model.prompt import bytes_in
from routing.model.request import Ticket
from routing.model.views import AttemptView, EndpointView
from routing.policies.auto.claims import CLAIM_S, Claims
from routing.policies.auto.gates import PROMPT_WORK, START, TURN, Gates, Overtaking
from routing.policies.auto.horizon import UsualRequest, best_horizon_s
from routing.policies.auto.prices import COLUMNS, QUEUED_PREFILL_WEIGHT, Figures, Price, price
from routing.policies.auto.reuse import ReuseEstimator
from routing.policies.auto.turns import PATIENCE_WORK, Turns
from routing.policies.interface import Policy, PoolView, Query

OBJECTIVE = "an endpoint that can meet its objective"

SMALL_PROMPT = 0.25  # Of the usual one. It evicts too little to need a turn.
OBJECTIVE_MARGIN = 0.8  # A forecast is a mean, and an objective is for nearly all requests.

_OUT_OF_REACH = Refusal(Reason.SATURATED, "No endpoint can meet this sheddable request's objective.", retry_after_s=1)


class _Held(Hold, frozen=True):
    until_s: float = 0.0  # It need not be priced again sooner.


class Auto(Policy):
    uses_latency_model = True

    def __init__(self, pool: PoolView) -> None:
        super().__init__(pool)
        self._reuse = ReuseEstimator(pool.rng)
        self._usual = UsualRequest()
        self._turns = Turns()
        self._claims = Claims()
        self._overtaking = Overtaking()

    def choose(self, query: Query) -> Choice | Hold | Refusal:
        ticket = query.ticket
        pool = self.pool
        now_s = pool.clock()
        if not isinstance(query.held, _Held):
            self._wanted(ticket, now_s)
        elif query.may_hold and now_s < query.held.until_s:
            return query.held
        prices = price(
            ticket,
            pool.latency.forecasts(ticket, query.candidates),
            pool.cache,
            self._reuse,
            now_s,
            pool.held_requests > 0,
        )
        aimed = prices
        if ticket.ttft_objective_s or ticket.tpot_objective_s:
            aimed = [each for each in prices if self._meets_objective(ticket, each.forecast, now_s)]
            if not aimed and ticket.priority < 0 and not ticket.request.bodyless:
                return self._hold_or_shed(query, prices[0].forecast, now_s)
        chosen = self._first_open(query, aimed or prices, now_s) if query.may_hold else (aimed or prices)[0]
        if isinstance(chosen, Hold):
            return chosen
        if query.held:
            self._overtaking.served_after(query.waited_s, pool.latency.speed.work_s, len(pool.endpoints))
        if chosen is not prices[0]:
            prices.remove(chosen)
            prices.insert(0, chosen)
        ranked = [each.forecast.endpoint for each in prices]
        figures = Figures(prices, pool.cache.bytes_per_token)
        return Choice(ranked, "Auto", COLUMNS, figures, chosen.forecast.ttft_s)

    def _first_open(self, query: Query, prices: Sequence[Price], now_s: float) -> Price | Hold:
        pool = self.pool
        size_bytes = query.ticket.request.prompt.size_bytes
        best = prices[0].forecast
        gates = Gates(pool, self._turns, self._claims, query, now_s)
        others_wait = pool.held_requests > 0
        # While others wait, they will use any opening, so none is worth prefill that the best endpoint would save.
        most_work = best.work + (best.work / 10 + STEP_WORK if others_wait else PROMPT_WORK)
        obstacles: dict[EndpointView, str] = {}
        for each in prices:
            forecast = each.forecast
            if forecast.work > most_work:
                continue
            evicts = each.evicted_age_s < self._turns.horizon_s and self._is_a_turn(size_bytes, forecast.cached_bytes)
            obstacle = gates.obstacle(forecast, evicts)
            # One that is never waited for, because it is silent or others use it, must not draw the whole queue.
            if obstacles and forecast.wait_s > best.wait_s + PROMPT_WORK * best.work_s:
                obstacle = obstacle or START
            elif obstacle == START and not query.held and self._overtaking.allows(forecast, others_wait):
                if others_wait:
                    self._overtaking.overtook()
                return each
            if not obstacle or pool.cache.is_too_long(forecast.endpoint, size_bytes):  # The engine will refuse it.
                return each
            obstacles[forecast.endpoint] = TURN if evicts else obstacle
        self._claims.renew(query.ticket, obstacles, now_s)
        reason = obstacles[best.endpoint]
        closed = wanted = frozenset(obstacles)
        if reason == TURN:
            self._turns.awaited(now_s)
        elif reason == START and len(wanted) < len(prices):
            closed |= {each.forecast.endpoint for each in prices if gates.has_a_backlog(each.forecast)}
        return replace(self._hold(query.ticket, best, reason, now_s), wanted=wanted, closed=closed)

    def _hold(self, ticket: Ticket, best: Forecast, reason: str, now_s: float) -> Hold:
        if ticket.ttft_objective_s:
            handicap_s = ticket.ttft_objective_s - PATIENCE_WORK * best.work_s
        else:  # Turns go in order, or the longest conversations would have the longest waits.
            work = min(best.work, SMALL_PROMPT * self._usual.cold_work) if reason == TURN else best.work
            handicap_s = QUEUED_PREFILL_WEIGHT * work * best.work_s
        first_byte_s = best.ttft_s
        if not ticket.request.streamed:
            first_byte_s += self.pool.cache.reply_tokens * self.pool.latency.tpot_s(best.endpoint)
        return _Held(
            handicap_s=handicap_s,
            reason=reason,
            first_byte_s=first_byte_s,
            follows_its_prefix=not ticket.ttft_objective_s,
            until_s=now_s + CLAIM_S / 2 if reason == TURN else now_s,
        )

    def _meets_objective(self, ticket: Ticket, forecast: Forecast, now_s: float) -> bool:
        if forecast.ttft_s > OBJECTIVE_MARGIN * _time_left_s(ticket, now_s):
            return False
        tpot_s = ticket.tpot_objective_s
        return not tpot_s or self.pool.latency.tpot_s(forecast.endpoint, forecast.work) <= OBJECTIVE_MARGIN * tpot_s

    def _hold_or_shed(self, query: Query, best: Forecast, now_s: float) -> Hold | Refusal:
        ticket = query.ticket
        if query.may_hold and ticket.ttft_objective_s and best.prefill_s < _time_left_s(ticket, now_s) / 2:
            return self._hold(ticket, best, OBJECTIVE, now_s)
        return _OUT_OF_REACH

    def _is_a_turn(self, size_bytes: int, cached_bytes: int) -> bool:
        """A prompt that is mostly cached would lose more by waiting than it evicts."""
        small_bytes = SMALL_PROMPT * self._usual.own_tokens * self.pool.cache.bytes_per_token
        return size_bytes - cached_bytes > max(cached_bytes, small_bytes)

    def _wanted(self, ticket: Ticket, now_s: float) -> None:
        self._reuse.wanted(ticket.blocks, now_s)
        if options := self._reuse.refit(now_s):
            caches = self.pool.cache
            whole = (cache.offload or cache for cache in caches.of.values())
            cache_bytes = fmean(cache.capacity_bytes * cache.capacity_scale for cache in whole)
            cache_tokens = cache_bytes / caches.bytes_per_token
            work_s = self.pool.latency.speed.work_s
            self._turns.horizon_s = best_horizon_s(options, self._usual, caches.reply_tokens, cache_tokens, work_s)
            self._turns.keep_only(caches.of)

    def booked(self, attempt: AttemptView) -> None:
        ticket = attempt.ticket
        if attempt.is_prefill or attempt.from_replica:  # `choose` has not seen it.
            self._wanted(ticket, attempt.booked_at_s)
        self._claims.end(ticket, attempt.booked_at_s)
        if self._is_a_turn(ticket.request.prompt.size_bytes, attempt.hit.size_bytes):
            self._turns.taken(attempt.endpoint, work_of(attempt, self.pool.cache.bytes_per_token), attempt.booked_at_s)

    def released(self, attempt: AttemptView, outcome: Outcome) -> None:
        ticket = attempt.ticket
        caches = self.pool.cache
        if ticket.request.bodyless or not outcome.fulfilled or not (cache := caches.of.get(attempt.endpoint)):
            return
        size_bytes = ticket.request.prompt.size_bytes
        _, pinned = cache.match(ticket.blocks)
        shared_bytes = min(size_bytes, bytes_in(pinned))
        self._usual.observe(size_bytes / caches.bytes_per_token, shared_bytes / caches.bytes_per_token)
        self._reuse.fell_idle(ticket.blocks, shared_bytes, size_bytes, self.pool.clock())


def _time_left_s(ticket: Ticket, now_s: float) -> float:
    return ticket.arrived_at_s + (ticket.ttft_objective_s or float("inf")) - now_s
