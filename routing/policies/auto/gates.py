"""What a request must wait for before an endpoint is given it.

Times named WORK are in the unit of `prefill_work`, so they follow the fleet's speed: 40,000 is a second for an 8B model
on an H100.
"""

from bisect import bisect_left
from functools import cached_property
from math import inf
from statistics import fmean

from routing.kv_cache.work import STEP_WORK
from routing.latency.model import Forecast
from routing.policies.auto.claims import Claims
from routing.policies.auto.prices import HEADROOM
from routing.policies.auto.turns import PATIENCE_WORK, Turns
from routing.policies.interface import PoolView, Query

START = "an engine that can start it soon"
LULL = "a lull, since it would slow many replies"
TURN = "its turn in the cache"
PRIORITY = "requests of a higher priority"

SOON_WORK = 20_000  # Two steps of prefill, which keep an engine busy until the next request arrives.
PROMPT_WORK = 40_000  # A first token within this and twice its prefill feels prompt.
OVERTAKING_WORK = 400_000  # Newcomers that can still be prompt add about this to the wait of those that are late.
PATIENCE_PREFILLS = 40  # After waiting this many times its prefill, a request asks half as much of a lull.
BUSY_SHARE = 0.88  # From this useful share of its time, more requests add little but slower replies.
NEARLY_BUSY_SHARE = 0.85  # From here, the room that is left is for requests that can still be prompt.
BUSY_POOL_SHARE = 0.75  # A pool below this is in a lull.
IDLE_POOL_SHARE = 0.5  # Below this the pool has time to spare, so the forecast that a turn pays was wrong.
QUICK_ENDPOINTS = 1 / 3  # Keeping so many below BUSY_SHARE costs at most 4% of what the pool finishes.
LARGE = 1.5  # Times the usual prefill.
MIN_CACHE_USE = 0.2  # Slow first tokens may only be the network's. An engine that is really busy fills its cache.


class Gates:
    """As they stand for one request now. An endpoint that gives no fresh metrics is never waited for."""

    def __init__(self, pool: PoolView, turns: Turns, claims: Claims, query: Query, now_s: float) -> None:
        self._pool = pool
        self._turns = turns
        self._claims = claims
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
        if self._claims.outranks(self._query.ticket, endpoint, self._now_s):
            return PRIORITY
        if is_filling and (self._would_stall(forecast) or self._is_kept_quick(forecast)):
            return LULL
        return None if self._starts_soon(forecast, is_filling) else START

    def has_a_backlog(self, forecast: Forecast) -> bool:
        """So that it would keep busy without any request that waits."""
        is_heard = forecast.endpoint.fresh_load(self._now_s) is not None
        return is_heard and not self._starts_soon(forecast, is_filling=False)

    def _has_its_turn(self, forecast: Forecast) -> bool:
        endpoint = forecast.endpoint
        size_is_known = endpoint.reports_its_cache or self._pool.cache.of[endpoint].capacity_scale != 1
        if not size_is_known or self._turns.is_due(forecast, self._query.waited_s, self._now_s):
            return True
        # Turns lower the pool's share, so it takes a higher one to begin them than to go on.
        return fmean(self._shares) < (IDLE_POOL_SHARE if self._turns.are_under_way(self._now_s) else NEARLY_BUSY_SHARE)

    def _would_stall(self, forecast: Forecast) -> bool:
        latency = self._pool.latency
        if forecast.work < LARGE * latency.usual_work or self._others_would_fill(forecast):
            return False
        patience_s = PATIENCE_PREFILLS * forecast.prefill_s
        if patience_s > self._longest_wait_s:
            return False
        patience_left = self._left_of(patience_s)
        share = latency.useful_share(forecast.endpoint, forecast.work * patience_left)
        return share > 1 - (1 - BUSY_SHARE) * patience_left and fmean(self._shares) > BUSY_POOL_SHARE

    def _is_kept_quick(self, forecast: Forecast) -> bool:
        """An even overload would make every reply slow, so the busiest take it: more of them as the wait grows."""
        share = self._pool.latency.useful_share(forecast.endpoint)
        if share < (NEARLY_BUSY_SHARE if self._query.held else BUSY_SHARE) or self._others_would_fill(forecast):
            return False
        shares = self._shares
        quick = QUICK_ENDPOINTS + (1 - QUICK_ENDPOINTS) * self._left_of(OVERTAKING_WORK * forecast.work_s)
        is_among_quickest = bisect_left(shares, share) < min(len(shares) - 1, int(quick * len(shares)))
        return is_among_quickest and share < shares[-1] and fmean(shares) > NEARLY_BUSY_SHARE

    def _starts_soon(self, forecast: Forecast, is_filling: bool) -> bool:
        if not forecast.requests:
            return True
        endpoint = forecast.endpoint
        latency = self._pool.latency
        estimate = latency.of(endpoint)
        backlog = estimate.backlog
        if 0 < estimate.others.requests >= len(backlog):  # Holding back would only give our place to other senders.
            return True
        if forecast.unused_bytes < self._bytes_wanted(forecast):
            return False
        soon_s = forecast.work_s * (max(SOON_WORK, estimate.intake_work) + STEP_WORK * len(backlog))
        if not self._query.held and self._pool.held_requests:  # An opening goes to those who waited for it.
            soon_s /= 2
        if forecast.wait_s > soon_s:
            # The prompt under way will take its time whoever waits behind it, so a short one may.
            stuck_s = estimate.queued_for_s(self._now_s) - backlog.head_work * forecast.work_s
            if max(stuck_s, backlog.behind_head_work * forecast.work_s + forecast.prefill_s) > soon_s:
                return False
        is_full = is_filling and forecast.free_bytes < HEADROOM * self._pool.cache.of[endpoint].capacity_bytes
        return not (is_full and latency.useful_share(endpoint) > BUSY_SHARE)

    def _bytes_wanted(self, forecast: Forecast) -> float:
        """If those that wait took all room as it came free, everyone would be late. They take it as patience ends."""
        if not self._pool.held_requests:
            return 0
        wanted = self._query.ticket.request.prompt.size_bytes - forecast.shared_bytes
        headroom = HEADROOM * self._pool.cache.of[forecast.endpoint].capacity_bytes if self._query.held else 0
        patience_s = min(PATIENCE_WORK * forecast.work_s, self._longest_wait_s / 2)
        return (wanted + headroom) * max(0, 1 - self._query.waited_s / patience_s)

    @property
    def _longest_wait_s(self) -> float:
        ticket = self._query.ticket
        return ticket.ttft_objective_s or ticket.request.timeout_s or inf

    def _others_would_fill(self, forecast: Forecast) -> bool:
        return self._pool.latency.of(forecast.endpoint).others.queued_requests > 0

    def _left_of(self, patience_s: float) -> float:
        return patience_s / (patience_s + self._query.waited_s)

    @cached_property
    def _shares(self) -> list[float]:
        """Each candidate's useful share, lowest first."""
        return sorted(map(self._pool.latency.useful_share, self._query.candidates))


class Overtaking:
    """In strict order everyone would be late, so a share of newcomers go before those that wait to start."""

    def __init__(self) -> None:
        self._credit = 0.0

    def allows(self, forecast: Forecast, others_wait: bool) -> bool:
        is_prompt = forecast.wait_s + forecast.no_room_s <= PROMPT_WORK * forecast.work_s + forecast.prefill_s
        return is_prompt and (self._credit >= 1 or not others_wait)

    def overtook(self) -> None:
        self._credit -= 1

    def served_after(self, waited_s: float, work_s: float, endpoints: int) -> None:
        self._credit = min(self._credit + OVERTAKING_WORK * work_s / max(waited_s, 1e-3), endpoints)
