"""The engines of a pool whose KV events are followed. Whatever reads the events reports here."""

from collections import Counter
from collections.abc import Iterable
from functools import partial

from routing.kv_cache.calibration import Calibration, plausible_scale
from routing.kv_cache.events.changes import Change, Cleared, Medium, Removed
from routing.kv_cache.events.discarded import Discarded
from routing.kv_cache.events.tracker import EventTracker
from routing.kv_cache.offload_tiers import OffloadTiers
from routing.kv_cache.prefix_index import PrefixIndex
from routing.model.hit import Source
from routing.model.views import EndpointView

# A match sees an eviction at once. The room is given back in a sweep, each time this share of a cache has gone.
SWEEP_SHARE = 1 / 16
MAX_BLOCKS = 4_000_000  # Of all the engines in all their tiers, shared equally. Each takes about 115 bytes.
_TIERS = {Medium.CPU: Source.CPU, Medium.STORAGE: Source.STORAGE}


class FollowedEngines:
    def __init__(self, gpu: PrefixIndex, tiers: OffloadTiers, calibration: Calibration) -> None:
        self.max_blocks = MAX_BLOCKS
        self.trackers: dict[EndpointView, EventTracker] = {}
        # How often each engine has restarted or fallen silent. Its events may then be on another port.
        self.interruptions: Counter[EndpointView] = Counter()
        self.discarded = Discarded()  # Each batch frees some. When none come, the reader must.
        self._gpu = gpu
        self._tiers = tiers
        self._calibration = calibration
        self._unswept_blocks: Counter[EndpointView] = Counter()

    def follow(self, endpoint: EndpointView) -> None:
        """From now on its requests are stamped."""
        if endpoint in self._gpu.caches and endpoint not in self.trackers:
            on_silence = partial(self._interrupted, endpoint)
            cache = self._gpu.caches[endpoint]
            self.trackers[endpoint] = EventTracker(cache, self._calibration, self.discarded, on_silence)

    def unfollow(self, endpoint: EndpointView) -> None:
        if tracker := self.trackers.pop(endpoint, None):
            tracker.stop()

    def remove(self, endpoint: EndpointView) -> None:
        self.unfollow(endpoint)
        del self.interruptions[endpoint]
        del self._unswept_blocks[endpoint]

    def restarted(self, endpoint: EndpointView) -> None:
        """Its sequence may have passed the old one's by the time that it is heard again."""
        self.missed(endpoint)
        self._interrupted(endpoint)

    def is_silent(self, endpoint: EndpointView) -> bool:
        """It has stored blocks, and has not told of them."""
        return endpoint in self.trackers and self.trackers[endpoint].is_silent

    def is_heard(self, endpoint: EndpointView) -> bool:
        return endpoint in self.trackers and self.trackers[endpoint].heard_at_s is not None

    def missed(self, endpoint: EndpointView) -> None:
        """Some events are lost for good."""
        if tracker := self.trackers.get(endpoint):
            self._sweep(endpoint)
            tracker.start_over()

    def apply(self, endpoint: EndpointView, changes: Iterable[Change], now_s: float) -> None:
        if not (tracker := self.trackers.get(endpoint)):
            return
        self.discarded.free_some()
        tracker.heard(now_s)
        for change in changes:
            if isinstance(change, Cleared):
                tracker.start_over()
                for index in self._indexes_of(endpoint):
                    index.forget_idle(endpoint)
                continue
            if change.medium is not Medium.GPU and (cache := self._tiers.found(endpoint, _TIERS[change.medium])):
                tracker.follow_tier(change.medium, cache)
            if isinstance(change, Removed):
                self._unswept_blocks[endpoint] += len(change.hashes)
            tracker.apply(change, now_s)
        tracker.check_size(self.max_blocks // len(self.trackers))
        if self._unswept_blocks[endpoint] > SWEEP_SHARE * tracker.gpu_blocks:
            self._sweep(endpoint)

    def _interrupted(self, endpoint: EndpointView) -> None:
        self.interruptions[endpoint] += 1

    def _indexes_of(self, endpoint: EndpointView) -> list[PrefixIndex]:
        return [self._gpu, *(index for _, index in self._tiers.of(endpoint))]

    def _sweep(self, endpoint: EndpointView) -> None:
        tracker = self.trackers[endpoint]
        tracker.tails.drop_evicted()
        removed_bytes = self._unswept_blocks.pop(endpoint, 0) * tracker.block_bytes
        for index in self._indexes_of(endpoint):
            cache = index.caches[endpoint]
            if index.sweep(endpoint) and not cache.has_fixed_scale:
                # An engine that evicts is full, so what is left is the room that our prompts have beside others'.
                weight = min(1, removed_bytes / cache.capacity_bytes)
                shown_scale = (cache.size - endpoint.pending_bytes) / cache.capacity_bytes
                cache.capacity_scale = plausible_scale(weight * shown_scale + (1 - weight) * cache.capacity_scale)
