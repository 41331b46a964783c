"""A vLLM-like engine with no I/O: first come first served, continuous batching, chunked prefill, an LRU prefix cache.

The caller owns time. It calls `begin`, lets the returned seconds pass, and calls `finish`. A request reserves room
for its whole reply when it starts, so nothing is ever preempted.
"""

import heapq
import math
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from operator import mul
from typing import Annotated, Any

from msgspec import Meta

from routing.config.schema import Settings
from routing.kv_cache.prefix_cache import PrefixCache

Cost = Annotated[float, Meta(ge=0)]
Size = Annotated[int, Meta(gt=0)]


class Profile(Settings, frozen=True):
    """The defaults are fitted to kernel timings of a Llama-3.1-8B-shaped model, in bf16, on one H100."""

    step_ms: Annotated[float, Meta(gt=0)] = 6.0  # Reading the weights once.
    memory_bound_token_us: Cost = 8.0
    compute_bound_token_us: Cost = 24.3
    prefill_attention_ns: Cost = 0.425  # For each unit of a chunk's end² - start².
    decode_attention_ns: Cost = 43.5  # For each context token of a decoding request.
    kv_cache_tokens: Size = 466_944
    offload_tokens: Annotated[int, Meta(ge=0)] = 0  # Further cache, which running requests cannot use.
    step_tokens: Size = 8192
    max_running: Size = 256

    def dense_s(self, tokens: int) -> float:
        memory_bound_us = self.step_ms * 1e3 + self.memory_bound_token_us * tokens
        return max(memory_bound_us, self.compute_bound_token_us * tokens) * 1e-6

    def cold_prefill_s(self, tokens: int) -> float:
        """The time to the first token on an idle engine with an empty cache."""
        steps, rest = divmod(tokens, self.step_tokens)
        dense_s = steps * self.dense_s(self.step_tokens) + (self.dense_s(rest) if rest else 0)
        return dense_s + self.prefill_attention_ns * 1e-9 * tokens**2


PROFILES = {
    "8b-h100": Profile(),
    # Derived, not measured: the 8B constants scaled by weights (8.8 times), attention heads and layers (5 times) and
    # KV bytes (2.5 times) for a 70B model, over four GPUs with 62% of an H100's bandwidth and a third of its compute.
    "70b-4xa100": Profile(
        step_ms=21.5,
        memory_bound_token_us=53.0,
        compute_bound_token_us=160.0,
        prefill_attention_ns=1.6,
        decode_attention_ns=44.0,
        kv_cache_tokens=450_560,
    ),
}


@dataclass(slots=True, eq=False)
class Job:
    blocks: list[int]  # A hash for each whole block of the prompt. Equal hashes must mean an equal prefix.
    prompt_tokens: int
    output_tokens: int
    owner: Any = None  # The caller's own.
    cached_tokens: int = 0
    prefilled_tokens: int = 0
    first_step: int | None = None  # The step that gave its first token.


@dataclass(slots=True)
class Progress:
    """A job with one output token is in both lists."""

    started: list[Job] = field(default_factory=list)  # These gave their first token.
    finished: list[Job] = field(default_factory=list)


class Engine:
    def __init__(self, profile: Profile, block_tokens: int) -> None:
        self.profile = profile
        self.slowdown = 1.0
        self.waiting: deque[Job] = deque()
        self.prefilling: list[Job] = []
        self.decoding: dict[Job, None] = {}
        self.prompt_tokens_total = 0
        self.generation_tokens_total = 0
        self.cache_queried_tokens_total = 0
        self.cache_hit_tokens_total = 0
        self._cache = PrefixCache(partial(mul, block_tokens))
        self._block_tokens = block_tokens
        self._step = 0
        self._context_tokens = 0  # Of all decoding jobs.
        self._unwritten_tokens = 0  # Reserved for replies, and not generated yet.
        self._endings: list[tuple[int, int, Job]] = []
        self._serials = count()
        self._chunks: list[tuple[Job, int]] = []
        self._steps = 0
        self._first_step_s = self._growth_s = 0.0

    @property
    def running_requests(self) -> int:
        return len(self.prefilling) + len(self.decoding)

    @property
    def kv_cache_used_fraction(self) -> float:
        """As in vLLM, blocks that only the prefix cache holds count as free."""
        return (self._cache.pinned_size - self._unwritten_tokens) / self.profile.kv_cache_tokens

    def generated_tokens(self, job: Job) -> int:
        return 0 if job.first_step is None else min(job.output_tokens, self._step - job.first_step + 1)

    def add(self, job: Job) -> None:
        """Raises ValueError for a job that could never run."""
        if job.prompt_tokens < 1 or job.output_tokens < 1:
            raise ValueError("A request needs at least one prompt token and one output token.")
        if (tokens := job.prompt_tokens + job.output_tokens) > self.profile.kv_cache_tokens:
            raise ValueError(f"The request needs {tokens} tokens, and the cache holds {self.profile.kv_cache_tokens}.")
        self.waiting.append(job)

    def abort(self, job: Job) -> None:
        """Harmless for a job that has finished. Steps already begun take their time."""
        if job in self.decoding:
            self._retire(job)
        elif job in self.prefilling:
            self.prefilling.remove(job)
            self._chunks = [chunk for chunk in self._chunks if chunk[0] is not job]
            self._retire(job)
        elif job in self.waiting:
            self.waiting.remove(job)

    def begin(self, max_steps: int | None = None) -> float | None:
        """Starts one step, or a run of steps in which jobs only decode. Gives its seconds, or None when idle."""
        profile, decoding = self.profile, len(self.decoding)
        self._chunks = self._schedule(profile.step_tokens - decoding) if self.prefilling or self.waiting else []
        tokens, attention = decoding, 0
        for job, size in self._chunks:
            tokens += size
            attention += size * (size + 2 * job.prefilled_tokens)
        if not tokens:
            self._steps = 0
            return None
        attention_ns = profile.prefill_attention_ns * attention + profile.decode_attention_ns * self._context_tokens
        self._first_step_s = self.slowdown * (profile.dense_s(tokens) + attention_ns * 1e-9)
        self._growth_s = self.slowdown * profile.decode_attention_ns * 1e-9 * decoding
        self._steps = 1 if self._chunks else self._endings[0][0] - self._step
        if max_steps:
            self._steps = min(self._steps, max_steps)
        return self._seconds_for(self._steps)

    def interrupt(self, elapsed_s: float) -> float:
        """Ends the run that `begin` started with the step under way after `elapsed_s`. Gives the run's new length."""
        # The root of `_seconds_for`, in the form that also holds for no growth.
        slope = self._first_step_s - self._growth_s / 2
        steps = 2 * elapsed_s / (slope + math.sqrt(slope**2 + 2 * self._growth_s * elapsed_s))
        self._steps = min(self._steps, int(steps) + 1)
        return self._seconds_for(self._steps)

    def finish(self) -> Progress:
        """Completes what `begin` started. Each job that was decoding has gained a token a step."""
        progress = Progress()
        self._step += self._steps
        generated = self._steps * len(self.decoding)
        for job, size in self._chunks:
            job.prefilled_tokens += size
            if job.prefilled_tokens == job.prompt_tokens:
                self.prefilling.remove(job)
                job.first_step = self._step
                self.decoding[job] = None
                heapq.heappush(self._endings, (self._step + job.output_tokens - 1, next(self._serials), job))
                self._context_tokens += job.prompt_tokens
                self.prompt_tokens_total += job.prompt_tokens
                generated += 1
                progress.started.append(job)
        self._context_tokens += generated
        self._unwritten_tokens -= generated
        self.generation_tokens_total += generated
        while self._endings and self._endings[0][0] <= self._step:
            job = heapq.heappop(self._endings)[2]
            if job in self.decoding:
                self._retire(job)
                progress.finished.append(job)
        return progress

    def _seconds_for(self, steps: int) -> float:
        return steps * self._first_step_s + self._growth_s * steps * (steps - 1) / 2

    def _schedule(self, budget: int) -> list[tuple[Job, int]]:
        chunks: list[tuple[Job, int]] = []
        while budget > 0 and (len(chunks) < len(self.prefilling) or self._admit()):
            job = self.prefilling[len(chunks)]
            size = min(budget, job.prompt_tokens - job.prefilled_tokens)
            chunks.append((job, size))
            budget -= size
        return chunks

    def _admit(self) -> bool:
        if not self.waiting or self.running_requests >= self.profile.max_running:
            return False
        job, cache, profile = self.waiting[0], self._cache, self.profile
        tokens = job.prompt_tokens + job.output_tokens
        if cache.pinned_size + tokens - cache.match(job.blocks)[1] * self._block_tokens > profile.kv_cache_tokens:
            return False
        cached = cache.pin(job.blocks, tokens) * self._block_tokens
        cache.evict(profile.kv_cache_tokens + profile.offload_tokens)
        # The last token is always computed, for its logits.
        job.cached_tokens = job.prefilled_tokens = min(cached, job.prompt_tokens - 1)
        self.cache_queried_tokens_total += job.prompt_tokens
        self.cache_hit_tokens_total += job.cached_tokens
        self._unwritten_tokens += job.output_tokens
        self.prefilling.append(self.waiting.popleft())
        return True

    def _retire(self, job: Job) -> None:
        generated = self.generated_tokens(job)
        if job in self.decoding:
            del self.decoding[job]
            self._context_tokens -= job.prompt_tokens + generated
        self._unwritten_tokens -= job.output_tokens - generated
        self._cache.unpin(job.blocks, job.prompt_tokens + job.output_tokens, job.prefilled_tokens + generated)
