"""The default policy. It prices each placement in seconds, and keeps a fleet that is short of cache from thrashing.

A request goes to its cheapest endpoint. It is held while that one has no room to run it, would evict work that is
about to be used again, or is as busy as the rest of a busy pool. Requests that can wait no longer overflow onto as
few endpoints as will take them.
"""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from routing.kv_cache.work import STEP_WORK, prefill_work, work_of
from routing.model.load import STALE_AFTER_S
from routing.model.outcome import Outcome
from routing.model.placement import Choice, Hold
from routing.model.prompt import bytes_in
from routing.model.request import Ticket
from routing.model.views import AttemptView, EndpointView
from routing.policies.auto.estimate import EndpointEstimate, Others, PrefillShare, Speed
from routing.policies.auto.reuse import ReuseEstimator
from routing.policies.interface import Policy, PoolView, Query

COLUMNS = (
    "cost_s",
    "wait_s",
    "prefill_s",
    "decode_s",
    "eviction_s",
    "busy_s",
    "no_room_s",
    "cached_tokens",
    "requests",
)
_WAIT, _PREFILL, _BUSY, _NO_ROOM = map(COLUMNS.index, ("wait_s", "prefill_s", "busy_s", "no_room_s"))
_CACHED = COLUMNS.index("cached_tokens")
Row = tuple[float, ...]

# The constants are round figures from simulation. Those named WORK are times in the unit of `prefill_work`, so they
# follow the fleet's speed: 40,000 is a second for an 8B model on an H100.
PREFILL_WEIGHT = 2  # Those who come next wait for it too.
STALL_WEIGHT = 1 / 16  # And it stalls each running request.
DECODE_WEIGHT = 1 / 8
EVICTION_WEIGHT = 6  # What is evicted is prefilled again, and evicts more.
CONTEXT_READ_WORK = 1 / 600  # For each context token in a decode step.
BUSY_WORK = 60_000
NO_ROOM_WORK = 400_000
MIN_HOT_TOKENS = 1000  # A shorter prefix is cheap enough to spread at its full price.

# Strain is the share of time booked for prefill, plus this much for a cache full of running requests. Near 1, more
# requests add no throughput and only slow the replies under way.
FULL_CACHE_STRAIN = 0.4
BUSY_STRAIN = 0.9
BUSY_POOL_STRAIN = 0.8
BUSY_POOL_CACHE_USE = 0.2
ENDPOINT_WINDOW_WORK = 200_000
POOL_WINDOW_WORK = 600_000
MIN_BUSY_WORK = 1000  # Holding anything smaller would relieve nothing.
MIN_REPLY_TOKENS = 16  # With shorter replies there is no decoding to protect.

GROWTH_ROOM = 0.1  # Of a cache, left for the next turns of the conversations in it.
WORKING_SET_SHARE = 1 / 3  # Of the room that a request needs. If more must come from the working set, it has none.
LEAST_UNDERSTOOD_SCALE = 0.25  # A cache whose hits show less of its reported size may be caching nothing.
SMALL_PROMPT = 0.5  # Of the usual prompt. A request that needs less is never held for what it evicts.
NEGLIGIBLE_PROMPT = 0.001  # Of a cache. What such a request evicts is not even priced.
SPARE_TIME_SHARE = 1 / 3  # A pool that prefills for less of its time can afford to evict.

OVERFLOW_BACKLOG_WORK = 1_000_000
OVERFLOW_LAPSE_WORK = 3_000_000
PLACE_IN_LINE_WEIGHT = 20  # A second of prefill puts a request this many seconds back in the queue.
BLOCKED_FOR_S = 0.2
REPRICE_S = 1.0


class _Held(Hold, frozen=True):
    prefill_s: float = 0.0
    priced_at_s: float = 0.0


class _Blocked(NamedTuple):
    """The request that was last held. Until `until_s`, none as large on its side is priced again."""

    side: str | None = None
    prefill_s: float = 0.0
    until_s: float = float("-inf")


_NOT_BLOCKED = _Blocked()


class Auto(Policy):
    def __init__(self, pool: PoolView) -> None:
        super().__init__(pool)
        self._estimates: dict[EndpointView, EndpointEstimate] = {}
        self._speed = Speed()
        self._prefill_share = PrefillShare(POOL_WINDOW_WORK)  # Of the mean endpoint.
        self._usual_work = prefill_work(1000, 0)
        self._usual_bytes = 0.0
        self._reuse = ReuseEstimator(pool.rng)
        self._blocked = _NOT_BLOCKED

    def choose(self, query: Query) -> Choice | Hold:
        ticket = query.ticket
        candidates = query.candidates
        held = query.held
        now_s = self.pool.clock()
        if not isinstance(held, _Held):
            self._reuse.wanted(ticket.blocks, now_s)
        elif query.may_hold and now_s < held.priced_at_s + REPRICE_S and self._is_blocked(query.side, held, now_s):
            return held
        rows = self._price(ticket, candidates, now_s)
        choice = self.cheapest_first(candidates, rows, COLUMNS)
        if choice.figures[0][_CACHED] > MIN_HOT_TOKENS:
            choice = self._spread_if_hot(ticket, choice)
        best = choice.figures[0]
        if best[_NO_ROOM] or (best[_BUSY] and self._are_busy(candidates, now_s)):
            if query.may_hold and not self._fits_nowhere(ticket, candidates):
                return self._hold(query.side, min(row[_PREFILL] for row in rows), now_s)
            if held:
                choice = self._overflow(choice, now_s)
                best = choice.figures[0]
        return replace(choice, expected_ttft_s=best[_WAIT] + best[_PREFILL])

    def _price(self, ticket: Ticket, candidates: Sequence[EndpointView], now_s: float) -> list[Row]:
        """A row of COLUMNS for each candidate."""
        pool_work_s = self._speed.work_s
        caches = self.pool.cache.of
        bytes_per_token = self.pool.cache.bytes_per_token
        reply_tokens = self.pool.cache.reply_tokens
        reply_bytes = reply_tokens * bytes_per_token
        blocks = ticket.blocks
        size_bytes = ticket.request.prompt.size_bytes
        tokens = size_bytes / bytes_per_token
        cold_work = prefill_work(tokens, 0)
        victims = self._reuse.victims
        rows: list[Row] = []
        unknown = None
        for endpoint in candidates:
            estimate = self._estimates.get(endpoint) or self._estimate(endpoint)
            cache = caches[endpoint]
            others = estimate.others
            work_s = pool_work_s * estimate.slowness
            if now_s - endpoint.scraped_at_s > STALE_AFTER_S:
                others = unknown = unknown or self._most_others(candidates, now_s)
            requests = len(endpoint.attempts) + others.requests
            running_bytes = cache.pinned_size + others.size_bytes
            held, pinned = cache.match(blocks)
            cached_bytes = held and min(size_bytes, bytes_in(held))
            new_bytes = size_bytes - cached_bytes
            cached_tokens = cached_bytes / bytes_per_token
            work = prefill_work(tokens, cached_tokens) if held else cold_work
            capacity_bytes = cache.capacity_bytes * cache.capacity_scale
            lost_share = working_share = 0.0
            if new_bytes > NEGLIGIBLE_PROMPT * capacity_bytes:
                wanted_bytes = new_bytes + GROWTH_ROOM * capacity_bytes
                lost_share, working_share = victims(cache, wanted_bytes, capacity_bytes, now_s)

            wait_s = decode_s = busy_s = no_room_s = 0.0
            if requests:
                wait_s = estimate.backlog.seconds(now_s, work_s) + others.queued_requests * self._usual_work * work_s
                # Each decode step reads the KV of all running requests, so this request slows them and they slow it.
                context_tokens = running_bytes / bytes_per_token + tokens * requests
                decode_s = work_s * CONTEXT_READ_WORK * reply_tokens * context_tokens
                strain = estimate.prefill_share.with_work(work * estimate.slowness, now_s, pool_work_s)
                strain += FULL_CACHE_STRAIN * running_bytes / cache.capacity_bytes
                if strain > BUSY_STRAIN and work > MIN_BUSY_WORK and reply_tokens >= MIN_REPLY_TOKENS:
                    busy_s = BUSY_WORK * pool_work_s
                excess_bytes = running_bytes + reply_bytes * requests - cache.capacity_bytes
                if excess_bytes + size_bytes - (pinned and bytes_in(pinned)) > 0 and endpoint.reports_its_cache:
                    wait_s += work_s * prefill_work(max(0, excess_bytes) / bytes_per_token, 0)
                    no_room_s = NO_ROOM_WORK * pool_work_s
                elif working_share > WORKING_SET_SHARE and self._protects(endpoint, new_bytes, cached_bytes, now_s):
                    no_room_s = NO_ROOM_WORK * pool_work_s
            prefill_s = work_s * work
            eviction_s = work_s * lost_share * new_bytes / bytes_per_token
            cost_s = wait_s + (PREFILL_WEIGHT + STALL_WEIGHT * requests) * prefill_s + DECODE_WEIGHT * decode_s
            cost_s += EVICTION_WEIGHT * eviction_s + busy_s + no_room_s
            rows.append((cost_s, wait_s, prefill_s, decode_s, eviction_s, busy_s, no_room_s, cached_tokens, requests))
        return rows

    def _spread_if_hot(self, ticket: Ticket, choice: Choice) -> Choice:
        """A prefix that running requests share will be wanted again, so this one pays only its share of a copy."""
        holder = choice.ranked[0]
        best = choice.figures[0]
        held, pinned = self.pool.cache.of[holder].match(ticket.blocks)
        if pinned < held or all(row[_CACHED] >= best[_CACHED] for row in choice.figures):
            return choice
        last_block = ticket.blocks[held - 1 : held]
        sharers = sum(attempt.ticket.blocks[held - 1 : held] == last_block for attempt in holder.attempts)
        if sharers < 2:
            return choice
        rows = []
        for row in choice.figures:
            copy_s = max(0, row[_PREFILL] - best[_PREFILL]) if row[_CACHED] < best[_CACHED] else 0
            rows.append((row[0] - PREFILL_WEIGHT * copy_s * (1 - 1 / sharers), *row[1:]))
        return self.cheapest_first(choice.ranked, rows, COLUMNS)

    def _protects(self, endpoint: EndpointView, new_bytes: int, cached_bytes: int, now_s: float) -> bool:
        """Whether the endpoint's working set is kept from a request that would evict it."""
        cache = self.pool.cache.of[endpoint]
        # A cache of unknown size cannot be known to be full, and one that always misses has nothing to lose.
        is_understood = (
            endpoint.reports_its_cache or cache.capacity_scale != 1
        ) and cache.capacity_scale > LEAST_UNDERSTOOD_SCALE
        is_short = self.pool.held_requests or self._pool_prefill_share(now_s) > SPARE_TIME_SHARE
        return bool(is_understood and is_short and new_bytes > max(cached_bytes, SMALL_PROMPT * self._usual_bytes))

    def _fits_nowhere(self, ticket: Ticket, candidates: Sequence[EndpointView]) -> bool:
        return all(self.pool.cache.is_too_long(endpoint, ticket.request.prompt.size_bytes) for endpoint in candidates)

    def _pool_prefill_share(self, now_s: float) -> float:
        return self._prefill_share.with_work(0, now_s, self._speed.work_s)

    def _are_busy(self, endpoints: Sequence[EndpointView], now_s: float) -> bool:
        # Slow first tokens may only be network latency. Where prefill is really the bottleneck, the caches fill too.
        loads = filter(None, (endpoint.fresh_load(now_s) for endpoint in endpoints))
        if sum(load.kv_cache_used_fraction or 0 for load in loads) <= BUSY_POOL_CACHE_USE * len(endpoints):
            return False
        caches = [self.pool.cache.of[endpoint] for endpoint in endpoints]
        used = sum(min(1, cache.pinned_size / cache.capacity_bytes) for cache in caches) / len(caches)
        return self._pool_prefill_share(now_s) + FULL_CACHE_STRAIN * used > BUSY_POOL_STRAIN

    def _most_others(self, candidates: Sequence[EndpointView], now_s: float) -> Others:
        """An endpoint with no fresh scrape is taken to be as busy as the busiest."""
        known = [self._estimate(endpoint).others for endpoint in candidates if endpoint.fresh_load(now_s)]
        return Others(*map(max, zip(Others(), *known, strict=True)))

    def _hold(self, side: str | None, prefill_s: float, now_s: float) -> _Held:
        held = _Held(PLACE_IN_LINE_WEIGHT * prefill_s, prefill_s, now_s)
        if not self._is_blocked(side, held, now_s):
            self._blocked = _Blocked(side, prefill_s, now_s + BLOCKED_FOR_S)
        return held

    def _is_blocked(self, side: str | None, held: _Held, now_s: float) -> bool:
        """Whether a request no larger has just been held. This keeps a pass over a long queue cheap."""
        blocked = self._blocked
        return now_s < blocked.until_s and held.prefill_s >= blocked.prefill_s and side == blocked.side

    def _overflow(self, choice: Choice, now_s: float) -> Choice:
        """Overflow evicts the working set where it lands, so it keeps to the same endpoints while they can take it."""
        ranked = list(choice.ranked)
        rows = list(choice.figures)
        estimates = [self._estimate(endpoint) for endpoint in ranked]
        work_s = self._speed.work_s
        can_take = [n for n, row in enumerate(rows) if row[_WAIT] < OVERFLOW_BACKLOG_WORK * work_s] or [0]
        spoiled = [n for n in can_take if now_s < estimates[n].overflow_until_s]
        at = min(spoiled, key=lambda n: estimates[n].overflow_began_s, default=can_take[0])
        if not spoiled:
            estimates[at].overflow_began_s = now_s
        estimates[at].overflow_until_s = now_s + OVERFLOW_LAPSE_WORK * work_s
        return Choice([ranked.pop(at), *ranked], "Auto, as overflow", COLUMNS, [rows.pop(at), *rows])

    def booked(self, attempt: AttemptView) -> None:
        request = attempt.ticket.request
        if request.bodyless:  # It takes no GPU, so it says nothing of speed, prompts or replies.
            return
        if attempt.is_prefill or attempt.from_replica:  # `choose` has not seen it.
            self._reuse.wanted(attempt.ticket.blocks, attempt.booked_at_s)
        pool = self.pool
        estimate = self._estimate(attempt.endpoint)
        now_s = pool.clock()
        work = self._work_of(attempt)
        self._usual_work += (work - self._usual_work) / 100
        self._usual_bytes += (request.prompt.size_bytes - self._usual_bytes) / 100
        self._prefill_share.add(work * estimate.slowness / len(pool.endpoints), now_s, self._speed.work_s)
        estimate.prefill_share.add(work * estimate.slowness, now_s, self._speed.work_s)
        estimate.backlog.add(attempt, work, now_s)
        if (cache := pool.cache.of[attempt.endpoint]).pinned_size > cache.capacity_bytes:
            estimate.backlog.spoil_sample()

    def first_token(self, attempt: AttemptView) -> None:
        estimate = self._estimate(attempt.endpoint)
        now_s = self.pool.clock()
        if not attempt.ticket.request.streamed:
            estimate.backlog.remove(attempt, now_s)
        elif sample := estimate.backlog.first_token(attempt, now_s):
            work, seconds = sample
            work += STEP_WORK  # It also waited for the step under way.
            self._speed.observe(work, seconds)
            if not estimate.speed.evidence_work:
                estimate.speed.work_s = self._speed.work_s
            estimate.speed.observe(work, seconds)
            estimate.compare_speed(self._speed)

    def released(self, attempt: AttemptView, outcome: Outcome) -> None:
        ticket = attempt.ticket
        if ticket.request.bodyless:
            return
        estimate = self._estimate(attempt.endpoint)
        now_s = self.pool.clock()
        self._blocked = _NOT_BLOCKED  # The room that it leaves goes to those who waited for it.
        estimate.backlog.remove(attempt, now_s)
        if outcome.fulfilled:
            if not ticket.request.streamed:
                self._time_whole_reply(attempt, outcome, now_s - attempt.booked_at_s)
            self._reuse.fell_idle(ticket.blocks, ticket.request.prompt.size_bytes, now_s)
        elif outcome.turned_down and attempt.first_token_at_s is None:
            work = self._work_of(attempt) * estimate.slowness
            work_s = self._speed.work_s
            self._prefill_share.withdraw(work / max(1, len(self.pool.endpoints)), attempt.booked_at_s, now_s, work_s)
            estimate.prefill_share.withdraw(work, attempt.booked_at_s, now_s, work_s)

    def _time_whole_reply(self, attempt: AttemptView, outcome: Outcome, seconds: float) -> None:
        """A reply that is not streamed shows no first token, but its whole time is an upper bound on its prefill."""
        only_queued = outcome.response_bytes and not outcome.usage.input_tokens  # As a background response is.
        if not only_queued and seconds < (work := self._work_of(attempt)) * self._speed.work_s:
            self._speed.observe(work, seconds)

    def scraped(self, endpoint: EndpointView) -> None:
        estimate = self._estimate(endpoint)
        cache = self.pool.cache.of[endpoint]
        load = endpoint.load
        assert load is not None
        requests = endpoint.foreign_requests
        used_bytes = (load.kv_cache_used_fraction or 0) * cache.capacity_bytes if requests else 0
        estimate.others = Others(requests, min(requests, load.queued_requests), max(0, used_bytes - cache.pinned_size))
        if estimate.others.queued_requests:
            estimate.backlog.spoil_sample()
        # Evidence of slowness fades on an idle endpoint, or it would never get a request that shows it has recovered.
        if not endpoint.attempts:
            estimate.speed.evidence_work *= 0.97
        estimate.compare_speed(self._speed)

    def _work_of(self, attempt: AttemptView) -> float:
        return work_of(attempt, self.pool.cache.bytes_per_token)

    def _estimate(self, endpoint: EndpointView) -> EndpointEstimate:
        if endpoint not in self._estimates:
            if len(self._estimates) > 2 * len(self.pool.endpoints):
                self._estimates = {e: estimate for e, estimate in self._estimates.items() if e in self.pool.cache.of}
            self._estimates[endpoint] = EndpointEstimate(PrefillShare(ENDPOINT_WINDOW_WORK))
        return self._estimates[endpoint]
