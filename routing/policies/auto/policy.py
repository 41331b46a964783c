"""The default policy. It prices each placement in seconds, and keeps a fleet that is short of cache from thrashing.

A request goes to its cheapest endpoint. It is held while that one has no room to run it, would evict work that is
about to be used again, or is as busy as the rest of a busy pool. Requests that can wait no longer overflow onto as
few endpoints as will take them.
"""

from typing import TYPE_CHECKING, NamedTuple

from routing.model.endpoint import STALE_AFTER_S, Endpoint
from routing.model.prompt import bytes_in
from routing.model.request import Outcome
from routing.model.reservation import Choice, Reservation, Ticket
from routing.policies.auto.calibration import MIN_STRETCH, Calibration
from routing.policies.auto.estimate import STEP_WORK, Others, Outlook, PrefillShare, Speed, prefill_work
from routing.policies.auto.reuse import Returns
from routing.policies.interface import Policy, cheapest_first

if TYPE_CHECKING:
    from routing.scheduling.pool import Pool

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
SMALL_PROMPT = 0.5  # Of the usual prompt. A request that needs less is never held for what it evicts.
NEGLIGIBLE_PROMPT = 0.001  # Of a cache. What such a request evicts is not even priced.
SPARE_TIME_SHARE = 1 / 3  # A pool that prefills for less of its time can afford to evict.

OVERFLOW_BACKLOG_WORK = 1_000_000
OVERFLOW_LAPSE_WORK = 3_000_000
PLACE_IN_LINE_WEIGHT = 20  # A second of prefill puts a request this many seconds back in the queue.
BLOCKED_FOR_S = 0.2
REPRICE_S = 1.0


_NOT_BLOCKED: tuple[str | None, float, float] = (None, 0.0, float("-inf"))


class _Held(NamedTuple):
    prefill_s: float
    priced_at_s: float


class Auto(Policy):
    def __init__(self, pool: "Pool") -> None:
        super().__init__(pool)
        self._outlooks: dict[Endpoint, Outlook] = {}
        self._speed = Speed()
        self._prefill_share = PrefillShare(POOL_WINDOW_WORK)  # Of the mean endpoint.
        self._usual_work = prefill_work(1000, 0)
        self._usual_bytes = 0.0
        self._calibration = Calibration(pool)
        self._returns = Returns(pool.rng)
        self._blocked = _NOT_BLOCKED

    def choose(self, ticket: Ticket, candidates: list[Endpoint], may_hold: bool) -> Choice | None:
        now_s, held = self.pool.clock(), ticket.notes
        if not isinstance(held, _Held):
            self._returns.wanted(ticket.blocks, now_s)
        elif may_hold and now_s < held.priced_at_s + REPRICE_S and self._is_blocked(ticket.side, held.prefill_s, now_s):
            return None
        rows = self._price(ticket, candidates, now_s)
        choice = cheapest_first(self.pool, candidates, "Auto", COLUMNS, rows)
        if choice.figures[0][_CACHED] > MIN_HOT_TOKENS:
            choice = self._spread_if_hot(ticket, choice)
        best = choice.figures[0]
        if best[_NO_ROOM] or (best[_BUSY] and self._are_busy(candidates, now_s)):
            if may_hold and not self._fits_nowhere(ticket, candidates):
                self._hold(ticket, min(row[_PREFILL] for row in rows), now_s)
                return None
            if held:
                choice = self._overflow(choice, now_s)
        choice.expected_ttft_s = choice.figures[0][_WAIT] + choice.figures[0][_PREFILL]
        return choice

    def handicap_s(self, ticket: Ticket) -> float:
        return PLACE_IN_LINE_WEIGHT * ticket.notes.prefill_s if isinstance(ticket.notes, _Held) else 0.0

    def _price(self, ticket: Ticket, candidates: list[Endpoint], now_s: float) -> list[Row]:
        """A row of COLUMNS for each candidate."""
        pool, pool_work_s = self.pool, self._speed.work_s
        caches, bytes_per_token, reply_tokens = pool.index.caches, pool.bytes_per_token, self._calibration.reply_tokens
        blocks, size_bytes = ticket.blocks, ticket.request.prompt.size_bytes
        tokens, reply_bytes = size_bytes / bytes_per_token, reply_tokens * bytes_per_token
        cold_work, victims = prefill_work(tokens, 0), self._returns.victims
        rows: list[Row] = []
        unknown = None
        for endpoint in candidates:
            outlook, cache = self._outlooks.get(endpoint) or self._outlook(endpoint), caches[endpoint]
            others, work_s = outlook.others, pool_work_s * outlook.slowness
            if now_s - endpoint.scraped_at_s > STALE_AFTER_S:
                others = unknown = unknown or self._most_others(candidates, now_s)
            requests, running_bytes = (
                len(endpoint.reservations) + others.requests,
                cache.pinned_size + others.size_bytes,
            )
            held, pinned = cache.match(blocks)
            cached_bytes = held and min(size_bytes, bytes_in(held))
            new_bytes, cached_tokens = size_bytes - cached_bytes, cached_bytes / bytes_per_token
            work = prefill_work(tokens, cached_tokens) if held else cold_work
            capacity_bytes = cache.capacity_bytes * cache.stretch
            lost_share = working_share = 0.0
            if new_bytes > NEGLIGIBLE_PROMPT * capacity_bytes:
                wanted_bytes = new_bytes + GROWTH_ROOM * capacity_bytes
                lost_share, working_share = victims(cache, wanted_bytes, capacity_bytes, now_s)

            wait_s = decode_s = busy_s = no_room_s = 0.0
            if requests:
                wait_s = outlook.backlog.seconds(now_s, work_s) + others.queued_requests * self._usual_work * work_s
                # Its reply reads every running context, and theirs read its own.
                context_tokens = running_bytes / bytes_per_token + tokens * requests
                decode_s = work_s * CONTEXT_READ_WORK * reply_tokens * context_tokens
                strain = outlook.prefill_share.with_work(work * outlook.slowness, now_s, pool_work_s)
                strain += FULL_CACHE_STRAIN * running_bytes / cache.capacity_bytes
                if strain > BUSY_STRAIN and work > MIN_BUSY_WORK and reply_tokens >= MIN_REPLY_TOKENS:
                    busy_s = BUSY_WORK * pool_work_s
                excess_bytes = running_bytes + reply_bytes * requests - cache.capacity_bytes
                if excess_bytes + size_bytes - (pinned and bytes_in(pinned)) > 0 and endpoint.reports_its_cache:
                    wait_s += work_s * prefill_work(max(0, excess_bytes) / bytes_per_token, 0)
                    no_room_s = NO_ROOM_WORK * pool_work_s
                elif working_share > WORKING_SET_SHARE and self._protects(endpoint, new_bytes, cached_bytes, now_s):
                    no_room_s = NO_ROOM_WORK * pool_work_s
            prefill_s, eviction_s = work_s * work, work_s * lost_share * new_bytes / bytes_per_token
            cost_s = wait_s + (PREFILL_WEIGHT + STALL_WEIGHT * requests) * prefill_s + DECODE_WEIGHT * decode_s
            cost_s += EVICTION_WEIGHT * eviction_s + busy_s + no_room_s
            rows.append((cost_s, wait_s, prefill_s, decode_s, eviction_s, busy_s, no_room_s, cached_tokens, requests))
        return rows

    def _spread_if_hot(self, ticket: Ticket, choice: Choice) -> Choice:
        """A prefix that running requests share will be wanted again, so this one pays only its share of a copy."""
        holder, best = choice.ranked[0], choice.figures[0]
        held, pinned = self.pool.index.caches[holder].match(ticket.blocks)
        if pinned < held or all(row[_CACHED] >= best[_CACHED] for row in choice.figures):
            return choice
        last_block = ticket.blocks[held - 1 : held]
        sharers = sum(reservation.ticket.blocks[held - 1 : held] == last_block for reservation in holder.reservations)
        if sharers < 2:
            return choice
        rows = []
        for row in choice.figures:
            copy_s = max(0, row[_PREFILL] - best[_PREFILL]) if row[_CACHED] < best[_CACHED] else 0
            rows.append((row[0] - PREFILL_WEIGHT * copy_s * (1 - 1 / sharers), *row[1:]))
        return cheapest_first(self.pool, list(choice.ranked), "Auto", COLUMNS, rows)

    def _protects(self, endpoint: Endpoint, new_bytes: int, cached_bytes: int, now_s: float) -> bool:
        """Whether the endpoint's working set is kept from a request that would evict it."""
        cache = self.pool.index.caches[endpoint]
        # A cache of unknown size cannot be known to be full, and one that always misses has nothing to lose.
        is_understood = (endpoint.reports_its_cache or cache.stretch != 1) and cache.stretch > MIN_STRETCH
        is_short = self.pool.queue.held_by_choice or self._pool_prefill_share(now_s) > SPARE_TIME_SHARE
        return bool(is_understood and is_short and new_bytes > max(cached_bytes, SMALL_PROMPT * self._usual_bytes))

    def _fits_nowhere(self, ticket: Ticket, candidates: list[Endpoint]) -> bool:
        return all(self.pool.index.is_too_long(endpoint, ticket.request.prompt.size_bytes) for endpoint in candidates)

    def _pool_prefill_share(self, now_s: float) -> float:
        return self._prefill_share.with_work(0, now_s, self._speed.work_s)

    def _are_busy(self, endpoints: list[Endpoint], now_s: float) -> bool:
        # Slow first tokens may be mere distance. If prefill is really short of time, the engines' caches fill too.
        loads = filter(None, (endpoint.fresh_load(now_s) for endpoint in endpoints))
        if sum(load.kv_cache_used_fraction or 0 for load in loads) <= BUSY_POOL_CACHE_USE * len(endpoints):
            return False
        caches = [self.pool.index.caches[endpoint] for endpoint in endpoints]
        used = sum(min(1, cache.pinned_size / cache.capacity_bytes) for cache in caches) / len(caches)
        return self._pool_prefill_share(now_s) + FULL_CACHE_STRAIN * used > BUSY_POOL_STRAIN

    def _most_others(self, candidates: list[Endpoint], now_s: float) -> Others:
        """An endpoint with no fresh scrape is taken to be as busy as the busiest."""
        known = [self._outlook(endpoint).others for endpoint in candidates if endpoint.fresh_load(now_s)]
        return Others(*map(max, zip(Others(), *known, strict=True)))

    def _hold(self, ticket: Ticket, prefill_s: float, now_s: float) -> None:
        ticket.notes = _Held(prefill_s, now_s)
        if not self._is_blocked(ticket.side, prefill_s, now_s):
            self._blocked = ticket.side, prefill_s, now_s + BLOCKED_FOR_S

    def _is_blocked(self, side: str | None, prefill_s: float, now_s: float) -> bool:
        """Whether a request no larger has just been held. This keeps a pass over a long queue cheap."""
        blocked_side, blocked_prefill_s, until_s = self._blocked
        return now_s < until_s and prefill_s >= blocked_prefill_s and side == blocked_side

    def _overflow(self, choice: Choice, now_s: float) -> Choice:
        """Overflow spoils the endpoint that it lands on, so it keeps to the same ones while they can take it."""
        ranked, rows = list(choice.ranked), list(choice.figures)
        outlooks, work_s = [self._outlook(endpoint) for endpoint in ranked], self._speed.work_s
        can_take = [n for n, row in enumerate(rows) if row[_WAIT] < OVERFLOW_BACKLOG_WORK * work_s] or [0]
        spoiled = [n for n in can_take if now_s < outlooks[n].overflow_until_s]
        at = min(spoiled, key=lambda n: outlooks[n].overflow_began_s, default=can_take[0])
        if not spoiled:
            outlooks[at].overflow_began_s = now_s
        outlooks[at].overflow_until_s = now_s + OVERFLOW_LAPSE_WORK * work_s
        return Choice([ranked.pop(at), *ranked], "Auto, as overflow", COLUMNS, [rows.pop(at), *rows])

    def booked(self, reservation: Reservation) -> None:
        if reservation.ticket.request.bodyless:  # It takes no GPU, so it says nothing of speed, prompts or replies.
            return
        if reservation.shadow:
            self._returns.wanted(reservation.ticket.blocks, reservation.booked_at_s)
        pool, outlook, now_s = self.pool, self._outlook(reservation.endpoint), self.pool.clock()
        size_bytes, work = reservation.ticket.request.prompt.size_bytes, self._work_of(reservation)
        self._usual_work += (work - self._usual_work) / 100
        self._usual_bytes += (size_bytes - self._usual_bytes) / 100
        self._prefill_share.add(work * outlook.slowness / len(pool.endpoints), now_s, self._speed.work_s)
        outlook.prefill_share.add(work * outlook.slowness, now_s, self._speed.work_s)
        outlook.backlog.add(reservation, work, now_s)
        outlook.tally.booked(reservation)
        if (cache := pool.index.caches[reservation.endpoint]).pinned_size > cache.capacity_bytes:
            outlook.backlog.spoil_sample()

    def moved(self, reservation: Reservation, chosen: Endpoint) -> None:
        if reservation.endpoint is not chosen:
            self._outlook(chosen).backlog.remove(reservation, self.pool.clock())
            self._outlook(chosen).tally.lose_count()
            self.booked(reservation)

    def first_token(self, reservation: Reservation) -> None:
        outlook, now_s = self._outlook(reservation.endpoint), self.pool.clock()
        if not reservation.ticket.request.streamed:
            outlook.backlog.remove(reservation, now_s)
        elif sample := outlook.backlog.first_token(reservation, now_s):
            work, seconds = sample
            work += STEP_WORK  # It also waited for the step under way.
            self._speed.observe(work, seconds)
            if not outlook.speed.evidence_work:
                outlook.speed.work_s = self._speed.work_s
            outlook.speed.observe(work, seconds)
            outlook.compare_speed(self._speed)

    def released(self, reservation: Reservation, outcome: Outcome) -> None:
        outlook, ticket, now_s = self._outlook(reservation.endpoint), reservation.ticket, self.pool.clock()
        if ticket.request.bodyless:
            return
        self._blocked = _NOT_BLOCKED  # The room that it leaves goes to those who waited for it.
        outlook.backlog.remove(reservation, now_s)
        outlook.tally.released(reservation, fulfilled := outcome.fulfilled)
        if fulfilled:
            if not ticket.request.streamed:
                self._time_whole_reply(reservation, outcome, now_s - reservation.booked_at_s)
            self._returns.fell_idle(ticket.blocks, ticket.request.prompt.size_bytes, now_s)
            self._calibration.replied(reservation, outcome.usage, outcome.output_tokens)
        elif outcome.turned_down and reservation.first_token_at_s is None:
            work, since_s, work_s = (
                self._work_of(reservation) * outlook.slowness,
                reservation.booked_at_s,
                self._speed.work_s,
            )
            self._prefill_share.withdraw(work / max(1, len(self.pool.endpoints)), since_s, now_s, work_s)
            outlook.prefill_share.withdraw(work, since_s, now_s, work_s)

    def _time_whole_reply(self, reservation: Reservation, outcome: Outcome, seconds: float) -> None:
        """It hides its first token, but its prefill cannot have taken longer than all of it."""
        only_queued = outcome.response_bytes and not outcome.usage.input_tokens  # As a background response is.
        if not only_queued and seconds < (work := self._work_of(reservation)) * self._speed.work_s:
            self._speed.observe(work, seconds)

    def scraped(self, pool: "Pool", endpoint: Endpoint) -> None:
        outlook, cache, load = self._outlook(endpoint), pool.index.caches[endpoint], endpoint.load
        assert load is not None
        outlook.tally.scraped(endpoint, load, self._calibration)
        requests = endpoint.foreign_requests
        used_bytes = (load.kv_cache_used_fraction or 0) * cache.capacity_bytes if requests else 0
        outlook.others = Others(requests, min(requests, load.queued_requests), max(0, used_bytes - cache.pinned_size))
        if outlook.others.queued_requests:
            outlook.backlog.spoil_sample()
        # One that once seemed slow would otherwise never get the request that shows it no longer is.
        if not endpoint.reservations:
            outlook.speed.evidence_work *= 0.97
        outlook.compare_speed(self._speed)

    def _work_of(self, reservation: Reservation) -> float:
        bytes_per_token, size_bytes = self.pool.bytes_per_token, reservation.ticket.request.prompt.size_bytes
        return prefill_work(size_bytes / bytes_per_token, reservation.cached_bytes / bytes_per_token)

    def _outlook(self, endpoint: Endpoint) -> Outlook:
        if endpoint not in self._outlooks:
            if len(self._outlooks) > 2 * len(self.pool.endpoints):
                self._outlooks = {e: outlook for e, outlook in self._outlooks.items() if e in self.pool.index.caches}
            self._outlooks[endpoint] = Outlook(PrefillShare(ENDPOINT_WINDOW_WORK))
        return self._outlooks[endpoint]
