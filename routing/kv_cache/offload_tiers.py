"""The tiers below the GPU. Engines copy blocks down as they compute them, so each tier includes those above it."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from routing.config.kv_offload import KvOffload
from routing.kv_cache.calibration import Calibration
from routing.kv_cache.load_cost import LoadCost
from routing.kv_cache.prefix_index import EndpointCache, PrefixIndex
from routing.kv_cache.work import STEP_WORK, prefill_work
from routing.model.hit import Hit, Source
from routing.model.load import Load
from routing.model.outcome import Outcome
from routing.model.prompt import LARGE_BLOCK_BYTES, bytes_in
from routing.model.request import Ticket
from routing.model.views import AttemptView, EndpointView

# A tier whose size nobody gives starts at this many times the GPU's cache. Its hits and evictions correct that.
FIRST_GUESS_SIZE = {Source.CPU: 4, Source.STORAGE: 16}


class OffloadTiers:
    def __init__(self, gpu: PrefixIndex, calibration: Calibration) -> None:
        self.cost = LoadCost()
        self.indexes: dict[Source, PrefixIndex] = {}  # The fastest first. Only those that some endpoint has.
        self._settings = KvOffload()
        self._gpu = gpu
        self._calibration = calibration
        self._alone: set[AttemptView] = set()  # No other prompt was waiting on their endpoint when they were booked.

    def of(self, endpoint: EndpointView) -> Iterator[tuple[Source, PrefixIndex]]:
        return ((source, index) for source, index in self.indexes.items() if endpoint in index.caches)

    def configure(self, settings: KvOffload) -> None:
        """Call it after endpoints join, too. A change of size starts the tiers afresh."""
        is_resized = settings.tokens != self._settings.tokens
        self._settings = settings
        for endpoint in self._gpu.caches:
            if is_resized:
                self.remove(endpoint)
            if settings.tokens or settings.peer_pull:
                self.found(endpoint, Source.CPU)

    def found(self, endpoint: EndpointView, source: Source) -> EndpointCache | None:
        """The endpoint has this tier. None if the settings deny it."""
        if self._settings.tokens == 0:
            return None
        if source not in self.indexes:
            indexes = self.indexes | {source: PrefixIndex()}
            self.indexes = {tier: indexes[tier] for tier in Source if tier in indexes}
        index = self.indexes[source]
        if endpoint not in index.caches:
            index.add(endpoint)
            index.caches[endpoint].has_fixed_scale = source is Source.CPU and bool(self._settings.tokens)
            gpu = self._gpu.caches[endpoint]
            if not (gpu.offload or gpu.has_fixed_scale):  # Until now, this tier's hits were put down to the GPU.
                gpu.capacity_scale = min(1.0, gpu.capacity_scale)
            gpu.offload = [tier.caches[endpoint] for _, tier in self.of(endpoint)][-1]
            self._resize(endpoint)
        return index.caches[endpoint]

    def remove(self, endpoint: EndpointView) -> None:
        for _, index in self.of(endpoint):
            index.remove(endpoint)
        self.indexes = {source: index for source, index in self.indexes.items() if index.caches}
        self._gpu.caches[endpoint].offload = None
        self._alone.difference_update(endpoint.attempts)

    def scraped(self, endpoint: EndpointView, load: Load, expects_transfers: bool) -> None:
        """vLLM counts what a prefiller sends among its external hits, so with `expects_transfers` they show no tier."""
        has_hits = load.offload_hit_tokens_total or (load.external_hit_tokens_total and not expects_transfers)
        if load.offload_tokens or has_hits:
            self.found(endpoint, Source.CPU)
        if self.indexes:
            self._resize(endpoint)

    def loads(self, endpoint: EndpointView, ticket: Ticket, cached_bytes: int) -> dict[Source, int]:
        """The bytes of the prompt that each tier adds to those on the GPU."""
        loads = {}
        for source, index in self.indexes.items():
            cache = index.caches.get(endpoint)
            if cache and (held_bytes := held_in(cache, ticket)) > cached_bytes:
                loads[source] = held_bytes - cached_bytes
                cached_bytes = held_bytes
        return loads

    def load_work(self, loads: dict[Source, int]) -> float:
        work = sum(size_bytes * self.cost.work(source) for source, size_bytes in loads.items())
        return work / self._calibration.bytes_per_token

    def pull_source(self, ticket: Ticket, own_bytes: int, peers: Iterable[EndpointView]) -> EndpointView | None:
        """Of the peers within a block of the longest prefix, the least busy, so that pulls do not pile up on one."""
        offers = {peer: self._offered_bytes(peer, ticket) - own_bytes for peer in peers}
        least_bytes = max(offers.values(), default=0) - LARGE_BLOCK_BYTES
        good = [peer for peer, offer in offers.items() if offer >= least_bytes and self._pull_pays(own_bytes, offer)]
        return min(good, key=lambda peer: len(peer.attempts), default=None)

    def pin(self, attempt: AttemptView, on_gpu: Hit) -> Hit:
        """Call it before the attempt is added to its endpoint."""
        endpoint = attempt.endpoint
        loads = self.loads(endpoint, attempt.ticket, on_gpu.cached_bytes)
        is_known = on_gpu.is_known and all(self.indexes[source].caches[endpoint].anchors for source in loads)
        if attempt.pull_from:
            own_bytes = on_gpu.cached_bytes + sum(loads.values())
            if (pulled_bytes := self._offered_bytes(attempt.pull_from, attempt.ticket) - own_bytes) > 0:
                loads[Source.PEER] = pulled_bytes
                is_known = False
        for _, index in self.of(endpoint):
            index.pin(attempt)
        if attempt.ticket.request.streamed and not attempt.from_replica and _has_no_prefill(endpoint):
            self._alone.add(attempt)
        return replace(on_gpu, loads=loads, load_work=self.load_work(loads), is_known=is_known)

    def first_token(self, attempt: AttemptView) -> None:
        if attempt in self._alone and _has_no_prefill(attempt.endpoint) and attempt.first_token_at_s is not None:
            bytes_per_token = self._calibration.bytes_per_token
            tokens = attempt.ticket.request.prompt.size_bytes / bytes_per_token
            work = prefill_work(tokens, attempt.hit.size_bytes / bytes_per_token)
            loaded_tokens = {source: size_bytes / bytes_per_token for source, size_bytes in attempt.hit.loads.items()}
            self.cost.observe(attempt.first_token_at_s - attempt.booked_at_s, work, tokens, loaded_tokens)

    def unpin(self, attempt: AttemptView, outcome: Outcome, reply_bytes: int, now_s: float) -> None:
        self._alone.discard(attempt)
        for index in self.indexes.values():
            index.unpin(attempt, outcome, reply_bytes, now_s)

    def _offered_bytes(self, peer: EndpointView, ticket: Ticket) -> int:
        """Peers serve from their CPU tier, and cannot serve what they are still computing."""
        index = self.indexes.get(Source.CPU)
        if not index or not (cache := index.caches.get(peer)):
            return 0
        held, pinned = cache.match(ticket.blocks)
        offered_bytes = min(ticket.request.prompt.size_bytes, bytes_in(held))
        last_block = ticket.blocks[pinned - 1 : pinned]
        for attempt in peer.attempts if pinned else ():
            if attempt.ticket.blocks[pinned - 1 : pinned] == last_block:  # The first to have booked it computes it.
                is_computing = attempt.first_token_at_s is None and attempt.hit.size_bytes < bytes_in(pinned)
                return min(offered_bytes, attempt.hit.size_bytes) if is_computing else offered_bytes
        return offered_bytes

    def _pull_pays(self, own_bytes: int, pulled_bytes: int) -> bool:
        own_tokens = own_bytes / self._calibration.bytes_per_token
        pulled_tokens = pulled_bytes / self._calibration.bytes_per_token
        if (pull := self._settings.peer_pull) and pull.min_tokens:
            return pulled_tokens >= pull.min_tokens
        saved_work = prefill_work(own_tokens + pulled_tokens, own_tokens) - STEP_WORK
        # The request also waits a step for the blocks to come.
        return pulled_tokens > 0 and saved_work > pulled_tokens * self.cost.work(Source.PEER) + STEP_WORK

    def _resize(self, endpoint: EndpointView) -> None:
        gpu_bytes = self._gpu.caches[endpoint].capacity_bytes
        cpu_tokens = self._settings.tokens or (endpoint.load.offload_tokens if endpoint.load else None) or 0
        for source, index in self.of(endpoint):
            given_bytes = int(cpu_tokens * self._calibration.bytes_per_token) if source is Source.CPU else 0
            capacity_bytes = given_bytes or FIRST_GUESS_SIZE[source] * gpu_bytes
            index.caches[endpoint].capacity_bytes = max(gpu_bytes, capacity_bytes)


def held_in(cache: EndpointCache, ticket: Ticket) -> int:
    held, _ = cache.match(ticket.blocks)
    return min(ticket.request.prompt.size_bytes, bytes_in(held))


def _has_no_prefill(endpoint: EndpointView) -> bool:
    return not endpoint.pending_bytes and not endpoint.foreign_requests
