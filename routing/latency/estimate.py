"""All that is known of one engine's time."""

from itertools import islice
from typing import NamedTuple

from routing.kv_cache.views import EndpointCacheView
from routing.latency.backlog import Backlog
from routing.latency.speed import SAMPLE_WORK, PrefillShare, Speed
from routing.model.load import Load
from routing.model.views import AttemptView, EndpointView

SAME_SPEED = 1.3  # Speeds within this ratio of the pool's count as equal to it, or noise would break every tie.
IDLE_FADING = 0.97  # For each scrape, so evidence halves in about ten seconds.


class Others(NamedTuple):
    """Load that a scrape showed, and that the picker did not send."""

    requests: int = 0
    queued_requests: int = 0
    size_bytes: float = 0.0  # Of its cache. This counts our own replies too, since their tokens are not followed.


class EndpointEstimate:
    def __init__(self) -> None:
        self.speed = Speed()
        self.slowness = 1.0  # Against the pool.
        self.backlog = Backlog()
        self.prefill_share = PrefillShare()
        self.work_of: dict[AttemptView, float] = {}  # The prefill of each attempt in flight, done or not.
        self.prompt_bytes = 0  # Of them all. A shared prefix is stored once, but each request reads it at every step.
        self.others = Others()
        self.looks_full = False  # By its own word. Our count of its cache can be far too high, as for images.
        # Twice the prefill that the engine was seen to take in at once with no queue, so that a low guess soon rises.
        self.intake_work = 0.0
        self._queued: list[AttemptView] = []  # Ours in the engine's queue at the last scrape, oldest last.
        self._scraped_at_s = float("-inf")

    def compare_speed(self, pool_speed: Speed) -> None:
        trust = self.speed.evidence_work / (self.speed.evidence_work + SAMPLE_WORK)
        ratio = (self.speed.work_s / pool_speed.work_s) ** trust
        self.slowness = 1.0 if 1 / SAME_SPEED < ratio < SAME_SPEED else ratio

    def queued_for_s(self, now_s: float) -> float:
        """How long our oldest request has stood in the engine's queue, whether for memory, a slot or a step."""
        queued = self._queued
        while queued and (queued[-1].first_token_at_s is not None or queued[-1] not in self.work_of):
            queued.pop()
        return now_s - queued[-1].booked_at_s if queued else 0.0

    def scraped(self, endpoint: EndpointView, load: Load, cache: EndpointCacheView, prefillers_queue: bool) -> None:
        foreign = endpoint.foreign_requests
        foreign_queued = min(foreign, load.queued_requests)
        if foreign_queued:
            self.backlog.spoil_sample()
        newest_first = (attempt for attempt in reversed(self.work_of) if attempt.first_token_at_s is None)
        self._queued = list(islice(newest_first, load.queued_requests - foreign_queued))
        used = load.kv_cache_used_fraction or 0
        is_half_full = used > 1 / 2
        self.looks_full = load.queued_requests > 0 or is_half_full
        # A reply that has begun is queued only if it was preempted. The gauge leaves it out, but it did not fit.
        if is_half_full and (preempted := load.queued_requests - foreign_queued - len(self._queued)):
            used = 1 + preempted / max(1, load.running_requests)
        self.others = Others(foreign, foreign_queued, max(0, used * cache.capacity_bytes - cache.pinned_size))
        if load.queued_requests:
            self.intake_work = 0.0
        elif not self.backlog:
            self.intake_work /= 2
        elif self.backlog.has_two_since(self._scraped_at_s) and not prefillers_queue:
            self.intake_work = max(self.intake_work, 2 * self.backlog.work)
        self._scraped_at_s = endpoint.scraped_at_s
        # Evidence of slowness fades on an idle endpoint, or it would never get a request that shows it has recovered.
        if not endpoint.attempts:
            self.speed.evidence_work *= IDLE_FADING
