"""Follows one engine's KV events. When a request ends, its prompt's blocks are anchored to the engine's."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from routing.kv_cache.anchors import Anchors, BlockHash
from routing.kv_cache.calibration import TOLERANCE, Calibration
from routing.kv_cache.events.alignment import Alignment
from routing.kv_cache.events.changes import Medium, Removed, Stored
from routing.kv_cache.events.discarded import Discarded
from routing.kv_cache.events.engine_blocks import GpuBlocks, OffloadedBlocks, Origin
from routing.kv_cache.events.tails import Tail, Tails
from routing.kv_cache.events.trails import Trail, Trails, stamp_of
from routing.kv_cache.prefix_index import EndpointCache
from routing.model.hit import Hit
from routing.model.outcome import Outcome
from routing.model.prompt import LARGE_BLOCK_BYTES, Prompt, bytes_in
from routing.model.views import AttemptView

LATE_EVENTS_S = 0.5  # A request's last events may come this long after its response.
SILENT_REQUESTS = 3  # In a row that had blocks to store, and brought no event. After them the events count as lost.
MAX_BLOCKS_SCALE = 4  # An engine that announces this many times its cache's size is not telling of its evictions.


@dataclass(slots=True, eq=False)
class _Watched:
    """An attempt, and what was known when it was booked."""

    attempt: AttemptView
    stamp: str
    matched: int  # Blocks of ours.
    anchored: int  # Of those, known to be held.
    tail: Tail
    outcome: Outcome | None = None
    ended_at_s: float = 0.0
    tied_leaf: BlockHash | None = None


class EventTracker:
    def __init__(
        self, cache: EndpointCache, calibration: Calibration, discarded: Discarded, on_silence: Callable[[], None]
    ) -> None:
        self.heard_at_s: float | None = None  # None until the first events, and once they have stopped.
        self.is_silent = False
        self._cache = cache
        self._calibration = calibration
        self._discarded = discarded
        self._on_silence = on_silence
        self._gpu = GpuBlocks()
        self._offloaded: dict[Medium, OffloadedBlocks] = {}
        self._lower_caches: dict[Medium, EndpointCache] = {}
        self._block_tokens = 0
        self._trails = Trails()
        self.tails = Tails(self._gpu)
        self._running: dict[AttemptView, _Watched] = {}
        self._ended: deque[_Watched] = deque()
        self._silent_requests = 0
        self._anchors = cache.anchors = Anchors(self._gpu.parents.__contains__)

    @property
    def blocks(self) -> int:
        return len(self._gpu) + sum(map(len, self._offloaded.values()))

    @property
    def gpu_blocks(self) -> int:
        return len(self._gpu)

    @property
    def block_bytes(self) -> float:
        return self._block_tokens * self._calibration.bytes_per_token

    def follow_tier(self, medium: Medium, cache: EndpointCache) -> None:
        """The model of a lower tier includes what the tiers above it hold."""
        if self._lower_caches.get(medium) is not cache:
            self._lower_caches[medium] = cache
            cache.anchors = self._anchors_below_gpu(medium)

    def _anchors_below_gpu(self, medium: Medium) -> Anchors:
        gpu = self._gpu.parents
        cpu = self._offloaded.setdefault(Medium.CPU, OffloadedBlocks()).counts
        own = self._offloaded.setdefault(medium, OffloadedBlocks()).counts
        return Anchors(lambda block: block in own or block in gpu or block in cpu)

    def stop(self) -> None:
        self._gpu.clear(self._discarded)
        for tier in self._offloaded.values():
            tier.clear(self._discarded)
        for cache in self._cache, *self._lower_caches.values():
            if cache.anchors:
                self._discarded.add(cache.anchors.of, cache.anchors.depth_of)
            cache.anchors = None

    def start_over(self) -> None:
        """Events were missed, or the cache was emptied. Until blocks are tied again, the estimate stands alone."""
        self.stop()
        self._anchors = self._cache.anchors = Anchors(self._gpu.parents.__contains__)
        for medium, cache in self._lower_caches.items():
            cache.anchors = self._anchors_below_gpu(medium)
        self._trails = Trails()
        self.tails.drop_evicted()

    def apply(self, change: Stored | Removed, now_s: float) -> None:
        if change.medium is not Medium.GPU:
            if (tier := self._offloaded.get(change.medium)) is not None:
                (tier.store if isinstance(change, Stored) else tier.remove)(change.hashes)
        elif isinstance(change, Removed):
            self._gpu.remove(change.hashes)
        else:
            self._block_tokens = change.block_tokens
            self._gpu.store(change)
            self._trails.extend(change, now_s)

    def heard(self, now_s: float) -> None:
        """Call it before each batch, which may evict what a request that has ended stored."""
        self.heard_at_s = now_s
        self.is_silent = False
        self._close_ended(now_s)

    def check_size(self, max_blocks: int) -> None:
        gpu_bytes = self._cache.capacity_bytes * max(1, self._cache.capacity_scale)
        is_gpu_overfull = len(self._gpu) * self.block_bytes > MAX_BLOCKS_SCALE * gpu_bytes
        if is_gpu_overfull or self.blocks > max_blocks:
            self.start_over()

    def booked(self, attempt: AttemptView) -> Hit:
        """Call it before the prompt is pinned."""
        self._close_ended(attempt.booked_at_s)
        ticket = attempt.ticket
        if not ticket.blocks:
            return Hit()
        prompt = ticket.request.prompt
        matched, _ = self._cache.match(ticket.blocks)
        anchored = self._anchors.known_held(ticket.blocks, matched)
        tail = self._tail_after(ticket.blocks[matched - 1], matched, prompt) if matched else Tail([], 0, 0, 0)
        stamp = stamp_of(ticket)
        if not ticket.request.previous_response_id:  # That puts tokens before the prompt that we cannot see.
            self._running[attempt] = _Watched(attempt, stamp, matched, anchored, tail)
        more_blocks = self.tails.blocks_hit(tail)
        cached_bytes = min(
            prompt.size_bytes, int(max(bytes_in(matched), tail.start_bytes + more_blocks * self.block_bytes))
        )
        if self.heard_at_s is None or anchored < matched:
            return Hit(cached_bytes, stamp=stamp)
        tokens = None if tail.start_blocks is None else (tail.start_blocks + more_blocks) * self._block_tokens
        return Hit(cached_bytes, is_known=True, known_tokens=tokens, stamp=stamp)

    def released(self, attempt: AttemptView, outcome: Outcome, now_s: float) -> None:
        """Call it once the prompt is unpinned."""
        watched = self._running.pop(attempt, None)
        was_prefilled = outcome.fulfilled or attempt.is_prefill or attempt.first_token_at_s is not None
        if watched and was_prefilled and not outcome.turned_down:
            watched.outcome = outcome
            watched.ended_at_s = now_s
            self._ended.append(watched)
            self._tie(watched, outcome)
        self._close_ended(now_s)

    def _tail_after(self, last_block: int, matched: int, prompt: Prompt) -> Tail:
        if tail := self.tails.find(last_block, prompt):
            return tail
        anchor = self._anchors.of.get(last_block)
        max_blocks = int(2 * LARGE_BLOCK_BYTES / (self.block_bytes or 1)) + 1
        left = [] if anchor is None else self.tails.left_after(anchor, max_blocks)
        return Tail(left, len(left), bytes_in(matched), self._anchors.depth_of.get(last_block))

    def _close_ended(self, now_s: float) -> None:
        ended = self._ended
        while ended and now_s - ended[0].ended_at_s > LATE_EVENTS_S:
            watched = ended.popleft()
            assert watched.outcome
            self._tie(watched, watched.outcome)
            self._trails.stamped.pop(watched.stamp, None)
            self._check_heard(watched.attempt, watched.outcome)
        if not ended:
            oldest = next(iter(self._running), None)
            self._trails.forget_before(oldest.booked_at_s if oldest else now_s)

    def _check_heard(self, attempt: AttemptView, outcome: Outcome) -> None:
        if self.heard_at_s is not None and self.heard_at_s >= attempt.booked_at_s:
            self._silent_requests = 0
        elif outcome.fulfilled and attempt.uncached_bytes > LARGE_BLOCK_BYTES + self.block_bytes:
            self._silent_requests += 1
            if self._silent_requests >= SILENT_REQUESTS:
                self._silent_requests = 0
                self.heard_at_s = None
                self.is_silent = True
                self.start_over()
                self._on_silence()

    def _tie(self, watched: _Watched, outcome: Outcome) -> None:
        """Does nothing twice, unless more of the request's blocks have been announced."""
        stamped = self._trails.stamped.get(watched.stamp)
        trail = stamped or (self._claim(watched.attempt, outcome) if watched.tied_leaf is None else None)
        if not trail or trail.leaf == watched.tied_leaf:
            return
        watched.tied_leaf = trail.leaf
        ticket = watched.attempt.ticket
        size_bytes = ticket.request.prompt.size_bytes
        base = ticket.blocks[watched.anchored - 1] if watched.anchored else None
        anchor = None if base is None else self._anchors.of.get(base)
        reply_tokens = min(outcome.output_tokens, trail.tokens)
        # No token is shorter than a byte, so a longer chain is not this prompt's.
        path = self._gpu.path_to(trail.leaf, anchor, (size_bytes + reply_tokens) // self._block_tokens + 2)
        if not path.hashes:
            return
        reply_blocks = reply_tokens / self._block_tokens
        alignment = Alignment.of(path, watched.anchored, size_bytes, reply_blocks, self.block_bytes)
        misfit_bytes = abs(alignment.block_bytes - self.block_bytes) * alignment.prompt_blocks
        if stamped or misfit_bytes <= 2 * TOLERANCE * size_bytes + self.block_bytes:
            if path.origin is Origin.PROMPT_START:
                self._anchor(watched, trail, alignment, first=0, depth=0)
            else:
                depth = self._anchors.depth_of.get(base) if base and path.origin is Origin.ANCHOR else None
                self._anchor(watched, trail, alignment, watched.anchored, depth)

    def _claim(self, attempt: AttemptView, outcome: Outcome) -> Trail | None:
        usage = outcome.usage
        request = attempt.ticket.request
        bytes_per_token = self._calibration.bytes_per_token
        prompt_tokens = usage.input_tokens or request.prompt.size_bytes / bytes_per_token
        if usage.input_tokens and usage.cached_tokens is not None and not self._offloaded:
            new_tokens = prompt_tokens - usage.cached_tokens
            tolerance_tokens: float = self._block_tokens
        else:  # Blocks that come from a lower tier count as cached, and are stored on the GPU too.
            new_tokens = prompt_tokens * attempt.uncached_bytes / max(1, request.prompt.size_bytes)
            tolerance_tokens = TOLERANCE * new_tokens + LARGE_BLOCK_BYTES / bytes_per_token
        tokens = new_tokens + outcome.output_tokens
        return self._trails.claim(request.engine_session, attempt.booked_at_s, tokens, tolerance_tokens)

    def _anchor(self, watched: _Watched, trail: Trail, alignment: Alignment, first: int, depth: int | None) -> None:
        """Anchors the prompt's blocks from `first` on, in each tier. `depth` engine blocks precede the alignment's."""
        ticket = watched.attempt.ticket
        blocks = ticket.blocks
        hashes = alignment.hashes
        places = alignment.places(first, len(blocks))
        shared = watched.matched - first

        def tail_from(start: int, end: int, before_reply: int, start_bytes: float) -> Tail:
            return Tail(hashes[start:end], max(0, before_reply), start_bytes, None if depth is None else depth + start)

        if (fork := alignment.fork(trail.last_hit, watched.matched)) is not None and watched.matched:
            # A prefix that prompts share must not depend on a block of one of them, nor the other way round.
            own = min(fork + 1, len(hashes) - 1)
            places = [min(place, fork) for place in places[:shared]] + [max(place, own) for place in places[shared:]]
            start = places[shared - 1] + 1 if shared else 0
            shared_tail = tail_from(start, fork + 1, fork + 1 - start, bytes_in(watched.matched))
            self.tails.remember(blocks[watched.matched - 1], None, shared_tail)
        start = places[-1] + 1 if places else 0
        prompt = ticket.request.prompt
        before_end = alignment.prompt_blocks - start
        turn_tail = tail_from(start, len(hashes), int(before_end), prompt.size_bytes - before_end * self.block_bytes)
        self.tails.remember(blocks[-1], prompt.turn_key, turn_tail)
        self.tails.learn(watched.tail, trail.last_hit)

        depths = [None if depth is None else depth + place + 1 for place in places]
        self._cache.anchor(blocks, first, [hashes[place] for place in places], depths)
        for medium, cache in self._lower_caches.items():
            cache.anchor(blocks, first, self._offloaded[medium].announced_at(hashes, places))
