"""The default policy. It prices each placement in seconds, and keeps a fleet that is short of cache from thrashing.

A request goes to its cheapest endpoint. It is held while that one has no room for it, or would have to evict work
that is about to be used again. Requests that can wait no longer overflow onto as few endpoints as will take them.
"""

from dataclasses import dataclass, field
from operator import itemgetter
from typing import TYPE_CHECKING, NamedTuple

from routing.auto_backlog import STEP_WORK, Backlog, Speed, prefill_work
from routing.auto_calibration import MIN_STRETCH, Calibration, Tally
from routing.auto_returns import Returns
from routing.endpoint import STALE_AFTER_S, Endpoint
from routing.lease import Choice, Lease, Ticket
from routing.policy import Policy
from routing.prefix_index import Cache
from routing.prompt import bytes_in
from routing.request import Outcome

if TYPE_CHECKING:
    from routing.pool import Pool

COLUMNS = ("cost_s", "wait_s", "prefill_s", "decode_s", "eviction_s", "no_room_s", "cached_tokens", "requests")

# A second of prefill also delays those who come next, and stalls each running request.
PREFILL_WEIGHT = 3
STALL_WEIGHT = 0.25
EVICTION_WEIGHT = 24
CONTEXT_READ_WORK = 1 / 600  # For each context token in a decode step, in the unit of `prefill_work`.
NO_ROOM_WORK = 400_000

LIKELY = 0.75  # Blocks at least this likely to return soon are the working set.
GROWTH_ROOM = 0.05  # Of a cache, left for the next turns of the conversations in it.
SMALL_PROMPT = 0.02  # Of a cache. One that needs less is not held for what it evicts.
SHARE = 0.33
MAX_RUNS_PRICED = 12

OVERFLOW_BACKLOG_S = 15.0
OVERFLOW_LAPSES_S = 30.0
PLACE_IN_LINE_WEIGHT = 20  # A second of prefill puts a request this many seconds back in the queue.
BLOCKED_FOR_S = 0.2
REPRICE_S = 1.0
SAME_SPEED = 1.3  # Speeds within this ratio of the pool's are taken as equal to it, or noise would break every tie.


class _Others(NamedTuple):
    """Load that a scrape showed, and that the picker did not send."""

    requests: int = 0
    queued_requests: int = 0
    size_bytes: float = 0.0


@dataclass(slots=True)
class _Outlook:
    """What is known of one endpoint beyond its leases and its cache."""

    speed: Speed
    relative_work_s: float = 1.0
    backlog: Backlog = field(default_factory=Backlog)
    tally: Tally = field(default_factory=Tally)
    others: _Others = field(default_factory=_Others)
    overflow_began_s: float = 0.0
    overflow_until_s: float = float("-inf")


class _Held(NamedTuple):
    prefill_s: float
    priced_at_s: float


Row = tuple[float, ...]
_WAIT, _PREFILL, _NO_ROOM = map(COLUMNS.index, ("wait_s", "prefill_s", "no_room_s"))


class Auto(Policy):
    def __init__(self, pool: "Pool") -> None:
        super().__init__(pool)
        self._outlooks: dict[Endpoint, _Outlook] = {}
        self._speed = Speed()
        self._usual_work = prefill_work(1000, 0)
        self._calibration = Calibration(pool)
        self._returns = Returns(pool.rng)
        self._blocked: tuple[str | None, float, float] = (None, 0.0, float("-inf"))

    def choose(self, ticket: Ticket, candidates: list[Endpoint], may_hold: bool) -> Choice | None:
        now_s, held = self.pool.clock(), ticket.notes
        if held is None:
            self._returns.wanted(ticket.blocks, now_s)
        elif may_hold and now_s < held.priced_at_s + REPRICE_S and self._is_blocked(ticket.side, held.prefill_s, now_s):
            return None
        random = self.pool.rng.random
        # Idle endpoints all tie. Taking the first would send every new prefix to the same one.
        offers = [
            (row[0], random(), row, e)
            for row, e in zip(self._price(ticket, candidates, now_s), candidates, strict=True)
        ]
        offers.sort(key=itemgetter(0, 1))
        _, _, rows, ranked = map(list, zip(*offers, strict=True))
        by = "Auto"
        if rows[0][_NO_ROOM]:
            if may_hold:
                ticket.notes = held = _Held(min(row[_PREFILL] for row in rows), now_s)
                if not self._is_blocked(ticket.side, held.prefill_s, now_s):
                    self._blocked = ticket.side, held.prefill_s, now_s + BLOCKED_FOR_S
                return None
            if held:
                at = self._overflow_to(ranked, rows, now_s)
                ranked.insert(0, ranked.pop(at))
                rows.insert(0, rows.pop(at))
                by = "Auto, as overflow"
        return Choice(ranked, by, COLUMNS, rows, rows[0][_WAIT] + rows[0][_PREFILL])

    def handicap_s(self, ticket: Ticket) -> float:
        held: _Held | None = ticket.notes
        return PLACE_IN_LINE_WEIGHT * held.prefill_s if held else 0.0

    def _is_blocked(self, side: str | None, prefill_s: float, now_s: float) -> bool:
        """Whether a request no larger has just found no room. This keeps a pass over a long queue cheap."""
        blocked_side, blocked_prefill_s, until_s = self._blocked
        return now_s < until_s and prefill_s >= blocked_prefill_s and side == blocked_side

    def _price(self, ticket: Ticket, candidates: list[Endpoint], now_s: float) -> list[Row]:
        caches, bytes_per_token = self.pool.index.caches, self.pool.bytes_per_token
        blocks, size_bytes = ticket.blocks, ticket.request.prompt.size_bytes
        tokens, reply_tokens = size_bytes / bytes_per_token, self._calibration.reply_tokens
        reply_bytes, cold_work = reply_tokens * bytes_per_token, prefill_work(tokens, 0)
        rows: list[Row] = []
        unknown = None
        for endpoint in candidates:
            outlook, cache = self._outlooks.get(endpoint) or self._outlook(endpoint), caches[endpoint]
            others = outlook.others
            if now_s - endpoint.scraped_at_s > STALE_AFTER_S:
                others = unknown = unknown or self._most_others(candidates, now_s)
            requests, running_bytes = len(endpoint.leases) + others.requests, cache.pinned_size + others.size_bytes
            held, pinned = cache.match(blocks)
            cached_bytes = held and min(size_bytes, bytes_in(held))
            new_bytes = size_bytes - cached_bytes
            work_s = self._speed.work_s * outlook.relative_work_s

            wait_s = outlook.backlog.seconds(now_s, work_s) + others.queued_requests * self._usual_work * work_s
            prefill_s = work_s * (prefill_work(tokens, cached_bytes / bytes_per_token) if held else cold_work)
            # Its reply reads every running context, and theirs read its own.
            decode_s = work_s * CONTEXT_READ_WORK * reply_tokens * (running_bytes / bytes_per_token + tokens * requests)
            lost_share, working_share = self._victims(cache, new_bytes, now_s)
            eviction_s = work_s * lost_share * new_bytes / bytes_per_token

            no_room = False
            if requests:
                reported = endpoint.load and endpoint.load.kv_cache_tokens
                needed_bytes = running_bytes + size_bytes - (pinned and bytes_in(pinned)) + reply_bytes * requests
                no_room = bool(reported and needed_bytes > cache.capacity_bytes) or (
                    working_share > SHARE
                    and new_bytes > max(cached_bytes, SMALL_PROMPT * cache.capacity_bytes)
                    and bool(reported or cache.stretch != 1)
                    and cache.stretch > MIN_STRETCH
                )
            no_room_s = no_room * NO_ROOM_WORK * self._speed.work_s
            cost_s = wait_s + prefill_s * (PREFILL_WEIGHT + STALL_WEIGHT * requests) + decode_s
            cost_s += EVICTION_WEIGHT * eviction_s + no_room_s
            rows.append(
                (cost_s, wait_s, prefill_s, decode_s, eviction_s, no_room_s, cached_bytes / bytes_per_token, requests)
            )
        return rows

    def _victims(self, cache: Cache, new_bytes: int, now_s: float) -> tuple[float, float]:
        """Of the room that must be made: the share expected to be missed, and the share that is working set."""
        capacity_bytes = cache.capacity_bytes * cache.stretch
        wanted_bytes = new_bytes + GROWTH_ROOM * capacity_bytes
        short_bytes = cache.size + wanted_bytes - capacity_bytes
        if short_bytes <= 0:
            return 0.0, 0.0
        lost_bytes = working_bytes = 0.0
        chance_after, runs_left = self._returns.chance_after, MAX_RUNS_PRICED
        for run in cache.idle:
            runs_left -= 1
            taken_bytes = run.size if runs_left and run.size < short_bytes else short_bytes
            if run.blocks:
                chance = chance_after(now_s - run.used_at_s)
                lost_bytes += chance * taken_bytes
                if chance > LIKELY:
                    working_bytes += taken_bytes
            if not (short_bytes := short_bytes - taken_bytes):
                break
        return lost_bytes / wanted_bytes, working_bytes / wanted_bytes

    def _most_others(self, candidates: list[Endpoint], now_s: float) -> _Others:
        """An endpoint with no fresh scrape is taken to be as busy as the busiest."""
        known = [self._outlook(endpoint).others for endpoint in candidates if endpoint.fresh_load(now_s)]
        return _Others(*map(max, zip(_Others(), *known, strict=True)))

    def _overflow_to(self, ranked: list[Endpoint], rows: list[Row], now_s: float) -> int:
        """Overflow spoils the cache that it lands in, so it keeps to the same endpoints while they can take it."""
        outlooks = [self._outlook(endpoint) for endpoint in ranked]
        spoiled = [
            n for n, o in enumerate(outlooks) if now_s < o.overflow_until_s and rows[n][_WAIT] < OVERFLOW_BACKLOG_S
        ]
        at = min(spoiled, key=lambda n: outlooks[n].overflow_began_s, default=0)
        if now_s >= outlooks[at].overflow_until_s:
            outlooks[at].overflow_began_s = now_s
        outlooks[at].overflow_until_s = now_s + OVERFLOW_LAPSES_S
        return at

    def booked(self, lease: Lease) -> None:
        outlook, bytes_per_token = self._outlook(lease.endpoint), self.pool.bytes_per_token
        if lease.shadow:
            self._returns.wanted(lease.ticket.blocks, lease.booked_at_s)
        work = prefill_work(
            lease.ticket.request.prompt.size_bytes / bytes_per_token, lease.cached_bytes / bytes_per_token
        )
        self._usual_work += (work - self._usual_work) / 100
        outlook.backlog.add(lease, work, self.pool.clock())
        outlook.tally.booked(lease)

    def moved(self, lease: Lease, chosen: Endpoint) -> None:
        if lease.endpoint is not chosen:
            self._outlook(chosen).backlog.remove(lease, self.pool.clock())
            self.booked(lease)

    def first_token(self, lease: Lease) -> None:
        outlook, now_s = self._outlook(lease.endpoint), self.pool.clock()
        work = outlook.backlog.remove(lease, now_s)
        if work and lease.ticket.request.streamed and not outlook.others.queued_requests:
            # Besides its own steps, it waited for the one under way and shared them with running requests.
            for speed in outlook.speed, self._speed:
                speed.observe(work + STEP_WORK, now_s - lease.booked_at_s)
            ratio = outlook.speed.work_s / self._speed.work_s
            outlook.relative_work_s = 1.0 if 1 / SAME_SPEED < ratio < SAME_SPEED else ratio

    def released(self, lease: Lease, outcome: Outcome) -> None:
        now_s, ticket = self.pool.clock(), lease.ticket
        self._outlook(lease.endpoint).backlog.remove(lease, now_s)
        if outcome.succeeded:
            self._returns.fell_idle(ticket.blocks, ticket.request.prompt.size_bytes, now_s)
            self._calibration.replied(lease, outcome.usage, outcome.output_tokens)

    def scraped(self, pool: "Pool", endpoint: Endpoint) -> None:
        outlook, cache, load = self._outlook(endpoint), pool.index.caches[endpoint], endpoint.load
        if load is None:
            return
        outlook.tally.scraped(endpoint, load, self._calibration)
        requests = endpoint.foreign_requests
        used_bytes = (load.kv_cache_used_fraction or 0) * cache.capacity_bytes if requests else 0
        outlook.others = _Others(requests, min(requests, load.queued_requests), max(0, used_bytes - cache.pinned_size))

    def _outlook(self, endpoint: Endpoint) -> _Outlook:
        if endpoint not in self._outlooks:
            if len(self._outlooks) > 2 * len(self.pool.endpoints):
                self._outlooks = {e: outlook for e, outlook in self._outlooks.items() if e in self.pool.index.caches}
            self._outlooks[endpoint] = _Outlook(Speed(self._speed.work_s))
        return self._outlooks[endpoint]
