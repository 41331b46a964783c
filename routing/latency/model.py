"""What a request would see on each endpoint of a pool.

An engine's step costs a fixed time, for reading the weights, which its running requests share. The rest of its time is
*useful*: prefill, and the reading of each context. A token takes a step divided by the share of time that is left.
"""

from collections.abc import Callable, Sequence
from math import inf

from msgspec import Struct

from routing.kv_cache.views import CacheView
from routing.kv_cache.work import STEP_WORK, prefill_work, work_of
from routing.latency.estimate import EndpointEstimate, Others
from routing.latency.speed import MEMORY_SAMPLES, SHARE_WINDOW_WORK, Speed
from routing.model.load import STALE_AFTER_S
from routing.model.observers import AttemptObserver
from routing.model.outcome import Outcome
from routing.model.prompt import bytes_in
from routing.model.request import Ticket
from routing.model.views import AttemptView, EndpointView

CONTEXT_READ_WORK = 1 / 600  # For each context token in a decode step.
DECODE_TOKEN_WORK = 1 / 3  # For each running request in a decode step.
MOST_USEFUL_SHARE = 0.98  # Bookings can pass 1, but replies never stop.


class Forecast(Struct, frozen=True, gc=False):
    """One request on one endpoint, if it were sent now."""

    endpoint: EndpointView
    work_s: float  # The endpoint's time for a unit of `prefill_work`.
    requests: int  # Already there, from any sender.
    cached_bytes: int  # In any tier.
    shared_bytes: int  # Of those, what running requests keep in the cache anyway.
    work: float
    prefill_s: float
    wait_s: float  # In the engine, before its prefill starts.
    free_bytes: float  # What would be left of the cache beside the running requests.
    no_room_s: float  # If that is below 0, until enough of them have ended.
    decode_s: float  # What reading contexts adds to its reply and to the others' replies.
    unused_bytes: float  # Of the cache as it is now. Below 0, some of the requests that it has wait for room.

    @property
    def ttft_s(self) -> float:
        return self.wait_s + self.no_room_s + self.prefill_s


class LatencyModel(AttemptObserver):
    """It learns only under a policy that sets `uses_latency_model`, or settings that predict latency."""

    def __init__(self, cache: CacheView, clock: Callable[[], float]) -> None:
        self.speed = Speed()
        self._cache = cache
        self._clock = clock
        self._estimates: dict[EndpointView, EndpointEstimate] = {}
        self._queueing_prefillers: set[EndpointView] = set()  # A request that waits there is in no decoder's queue.
        self.usual_work = prefill_work(1000, 0)

    def of(self, endpoint: EndpointView) -> EndpointEstimate:
        if endpoint not in self._estimates:
            if len(self._estimates) > 2 * len(self._cache.of):
                self._estimates = {e: estimate for e, estimate in self._estimates.items() if e in self._cache.of}
            self._estimates[endpoint] = EndpointEstimate()
        return self._estimates[endpoint]

    def forecasts(self, ticket: Ticket, endpoints: Sequence[EndpointView]) -> list[Forecast]:
        now_s = self._clock()
        pool_work_s = self.speed.work_s
        caches = self._cache.of
        bytes_per_token = self._cache.bytes_per_token
        reply_tokens = self._cache.reply_tokens
        blocks = ticket.blocks
        size_bytes = ticket.request.prompt.size_bytes
        tokens = size_bytes / bytes_per_token
        cold_work = prefill_work(tokens, 0)
        forecasts = []
        unknown = None
        for endpoint in endpoints:
            estimate = self._estimates.get(endpoint) or self.of(endpoint)
            cache = caches[endpoint]
            others = estimate.others
            if now_s - endpoint.scraped_at_s > STALE_AFTER_S:
                others = unknown = unknown or self._most_others(endpoints, now_s)
            work_s = pool_work_s * estimate.slowness
            requests = len(endpoint.attempts) + others.requests
            held, pinned = cache.match(blocks)
            cached_bytes = held and min(size_bytes, bytes_in(held))
            shared_bytes = pinned and min(size_bytes, bytes_in(pinned))
            work = prefill_work(tokens, cached_bytes / bytes_per_token) if held else cold_work
            if cache.offload:
                cached_bytes = min(size_bytes, self._cache.reachable_bytes(endpoint, blocks))
                work = self._cache.work_on(endpoint, ticket)
            wait_s = decode_s = no_room_s = 0.0
            free_bytes = unused_bytes = inf
            if requests:
                wait_s = estimate.backlog.seconds(now_s, work_s) + others.queued_requests * self.usual_work * work_s
                wait_s = max(wait_s, estimate.queued_for_s(now_s))
                running_bytes = cache.pinned_size + others.size_bytes
                running_tokens = (estimate.prompt_bytes + others.size_bytes) / bytes_per_token
                decode_s = work_s * CONTEXT_READ_WORK * reply_tokens * (running_tokens + tokens * requests)
                if endpoint.reports_its_cache:
                    if estimate.looks_full:
                        unused_bytes = cache.capacity_bytes - running_bytes
                    # The mean running request has half of its reply to come.
                    running_bytes += reply_tokens * bytes_per_token * requests / 2
                    free_bytes = cache.capacity_bytes - running_bytes - size_bytes + shared_bytes
                    if free_bytes < 0:  # All of them will have ended within a reply's time.
                        no_room_s = reply_tokens * self.tpot_s(endpoint) * -free_bytes / cache.capacity_bytes
            prefill_s = work_s * work
            forecasts.append(
                Forecast(
                    endpoint,
                    work_s,
                    requests,
                    cached_bytes,
                    shared_bytes,
                    work,
                    prefill_s,
                    wait_s,
                    free_bytes,
                    no_room_s,
                    decode_s,
                    unused_bytes,
                )
            )
        return forecasts

    def useful_share(self, endpoint: EndpointView, work: float = 0) -> float:
        """Of its recent time, if it were also given `work` to prefill."""
        estimate = self.of(endpoint)
        prefilling = (
            estimate.prefill_share.at(self._clock(), self.speed.work_s * estimate.slowness) + work / SHARE_WINDOW_WORK
        )
        running_tokens = estimate.prompt_bytes / self._cache.bytes_per_token
        step_work = decode_work(len(endpoint.attempts), running_tokens)
        return prefilling + (1 - prefilling) * step_work / (step_work + STEP_WORK)

    def tpot_s(self, endpoint: EndpointView, work: float = 0) -> float:
        step_s = STEP_WORK * self.speed.work_s * self.of(endpoint).slowness
        return step_s / (1 - min(MOST_USEFUL_SHARE, self.useful_share(endpoint, work)))

    def booked(self, attempt: AttemptView) -> None:
        if attempt.ticket.request.bodyless:  # It takes no GPU, so it says nothing of speed.
            return
        estimate = self.of(attempt.endpoint)
        now_s = self._clock()
        work = work_of(attempt, self._cache.bytes_per_token)
        self.usual_work += (work - self.usual_work) / MEMORY_SAMPLES
        estimate.backlog.add(attempt, work, now_s)
        work -= STEP_WORK  # On a busy engine, its step would have been taken anyway.
        estimate.work_of[attempt] = work
        estimate.prompt_bytes += attempt.ticket.request.prompt.size_bytes
        estimate.prefill_share.add(work, now_s, self.speed.work_s * estimate.slowness)
        cache = self._cache.of[attempt.endpoint]
        if cache.pinned_size + estimate.others.size_bytes > cache.capacity_bytes:
            estimate.backlog.lacks_room(attempt)

    def first_token(self, attempt: AttemptView) -> None:
        estimate = self.of(attempt.endpoint)
        now_s = self._clock()
        if not attempt.ticket.request.streamed:
            estimate.backlog.remove(attempt, now_s)
        elif sample := estimate.backlog.first_token(attempt, now_s):
            work, seconds = sample
            work += STEP_WORK  # It also waited for the step under way.
            self.speed.observe(work, seconds)
            if not estimate.speed.evidence_work:
                estimate.speed.work_s = self.speed.work_s
            estimate.speed.observe(work, seconds)
            estimate.compare_speed(self.speed)

    def released(self, attempt: AttemptView, outcome: Outcome) -> None:
        estimate = self.of(attempt.endpoint)
        if (work := estimate.work_of.pop(attempt, None)) is None:
            return
        estimate.prompt_bytes -= attempt.ticket.request.prompt.size_bytes
        now_s = self._clock()
        estimate.backlog.remove(attempt, now_s)
        if outcome.fulfilled and not attempt.ticket.request.streamed:
            self._time_whole_reply(work + STEP_WORK, outcome, now_s - attempt.booked_at_s)
        elif outcome.turned_down and attempt.first_token_at_s is None:
            estimate.prefill_share.withdraw(work, attempt.booked_at_s, now_s, self.speed.work_s * estimate.slowness)

    def scraped(self, endpoint: EndpointView) -> None:
        load = endpoint.load
        assert load is not None
        cache = self._cache.of[endpoint]
        estimate = self.of(endpoint)
        estimate.backlog.seconds(self._clock(), self.speed.work_s * estimate.slowness)  # Drops what must have ended.
        self._queueing_prefillers = {e for e in self._queueing_prefillers if e.attempts and e is not endpoint}
        if load.queued_requests and any(attempt.is_prefill for attempt in endpoint.attempts):
            self._queueing_prefillers.add(endpoint)
        estimate.scraped(endpoint, load, cache, bool(self._queueing_prefillers))
        estimate.compare_speed(self.speed)

    def _time_whole_reply(self, work: float, outcome: Outcome, seconds: float) -> None:
        """A reply that is not streamed shows no first token, but its whole time is an upper bound on its prefill."""
        only_queued = outcome.response_bytes and not outcome.usage.input_tokens  # As a background response is.
        if not only_queued and seconds < work * self.speed.work_s:
            self.speed.observe(work, seconds)

    def _most_others(self, endpoints: Sequence[EndpointView], now_s: float) -> Others:
        """An endpoint with no fresh scrape is taken to be as busy as the busiest."""
        known = [self.of(endpoint).others for endpoint in endpoints if endpoint.fresh_load(now_s)]
        return Others(*map(max, zip(Others(), *known, strict=True)))


def decode_work(requests: float, context_tokens: float) -> float:
    """What running requests add to a decode step."""
    return DECODE_TOKEN_WORK * requests + CONTEXT_READ_WORK * context_tokens
