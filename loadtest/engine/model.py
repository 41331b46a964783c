"""A vLLM-like engine with no I/O: first come first served, continuous batching, chunked prefill, an LRU prefix cache.

The caller owns time. It calls `begin`, lets the returned seconds pass, and calls `finish`. When replies outgrow the
cache, the request that was admitted last goes back to the head of the queue, as in vLLM.
"""

import heapq
import math
from collections import deque
from dataclasses import dataclass, field
from itertools import count
from typing import Annotated, Any, NamedTuple

from msgspec import Meta

from loadtest.engine.kv_cache import KvCache
from routing.config.schema import Settings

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
    offload_token_us: Cost = 0.0  # For each token that is loaded from it. The step waits for the load.
    step_tokens: Size = 8192
    max_running: Size = 256
    # Parsing, rendering and tokenizing, before a request is queued. These are measured on timed vLLM.
    api_request_ms: Cost = 5.0
    api_token_us: Cost = 2.5  # For each prompt token, cached or not.

    def api_server_s(self, prompt_tokens: int) -> float:
        return self.api_request_ms * 1e-3 + self.api_token_us * 1e-6 * prompt_tokens

    def dense_s(self, tokens: int) -> float:
        memory_bound_us = self.step_ms * 1e3 + self.memory_bound_token_us * tokens
        return max(memory_bound_us, self.compute_bound_token_us * tokens) * 1e-6

    def forward_pass_s(self, tokens: int, attention: int, context_tokens: int) -> float:
        """One step. `attention` sums end² - start² over its prefill chunks. `context_tokens` are the decoders'."""
        attention_ns = self.prefill_attention_ns * attention + self.decode_attention_ns * context_tokens
        return self.dense_s(tokens) + attention_ns * 1e-9

    def cold_prefill_s(self, tokens: int) -> float:
        """From the queue to the first token, on an idle engine with an empty cache."""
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
    # A hash for each whole block of the prompt and then, if it is known, of the reply. Equal hashes must mean an
    # equal prefix.
    blocks: list[int]
    prompt_tokens: int
    output_tokens: int
    owner: Any = None  # The caller's own.
    session: str | None = None  # Its KV events carry this.
    cached_tokens: int = 0  # On the GPU or offloaded, at its first admission. A reply's usage reports this.
    preemptions: int = 0
    # The rest is the engine's own.
    earlier_output_tokens: int = 0  # Generated before it last left the running batch.
    prefilled_tokens: int = 0

    @property
    def prefill_tokens(self) -> int:
        """After a preemption, the reply so far is prefilled with the prompt."""
        return self.prompt_tokens + self.earlier_output_tokens


@dataclass(slots=True)
class Progress:
    """A job with one output token is in both lists."""

    started: list[Job] = field(default_factory=list)  # These gave their first token.
    finished: list[Job] = field(default_factory=list)


class Stats(NamedTuple):
    """What `/metrics` shows. vLLM updates it as a step ends, and takes in new requests only between steps.

    So a request that arrives during a prefill is in no gauge or counter until the step after that has ended.
    """

    waiting_requests: int = 0
    running_requests: int = 0
    kv_cache_used_fraction: float = 0.0
    cache_queried_tokens_total: int = 0
    cache_hit_tokens_total: int = 0  # On the GPU.
    offload_hit_tokens_total: int = 0
    preemptions_total: int = 0


class Engine:
    def __init__(self, profile: Profile, block_tokens: int) -> None:
        self.profile = profile
        self.slowdown = 1.0
        self.waiting: deque[Job] = deque()
        self.prefilling: list[Job] = []
        self.decoding: dict[Job, int] = {}  # To the step that gives its last token. In order of admission.
        self.prompt_tokens_total = 0
        self.generation_tokens_total = 0
        self.stats = Stats()
        self._queried_tokens = 0
        self._gpu_hit_tokens = 0
        self._offload_hit_tokens = 0
        self._preemptions = 0
        self.cache = KvCache(profile.kv_cache_tokens, profile.offload_tokens, block_tokens)
        self._step = 0
        self._context_tokens = 0  # Of all decoding jobs.
        self._endings: list[tuple[int, int, Job]] = []  # A heap of last steps. Entries outlive aborts and preemptions.
        self._serials = count()
        # The run of steps under way.
        self._chunks: dict[Job, int] = {}  # The tokens to prefill for each job.
        self._loaded_tokens = 0  # From the offload cache, for the jobs that it admitted.
        self._left_waiting = 0  # Jobs that were in the queue when it began.
        self._steps = 0
        self._first_step_s = 0.0
        self._growth_s = 0.0  # Each step is this much longer than the last, as contexts grow.

    @property
    def running_requests(self) -> int:
        return len(self.prefilling) + len(self.decoding)

    def generated_tokens(self, job: Job) -> int:
        if job in self.decoding:
            return job.output_tokens - (self.decoding[job] - self._step)
        return job.earlier_output_tokens

    def check(self, job: Job) -> None:
        """Raises ValueError for a job that could never run."""
        if job.prompt_tokens < 1 or job.output_tokens < 1:
            raise ValueError("A request needs at least one prompt token and one output token.")
        if (tokens := job.prompt_tokens + job.output_tokens) > self.profile.kv_cache_tokens:
            raise ValueError(f"The request needs {tokens} tokens, and the cache holds {self.profile.kv_cache_tokens}.")

    def add(self, job: Job) -> None:
        self.check(job)
        self.waiting.append(job)

    def abort(self, job: Job) -> None:
        """Harmless for a job that has finished. Steps already begun take their time."""
        if job in self.decoding or job in self.prefilling:
            self._stop_running(job)
        elif job in self.waiting:
            self.waiting.remove(job)

    def begin(self, max_steps: int | None = None) -> float | None:
        """Starts one step, or a run of steps in which jobs only decode. Gives its seconds, or None when idle."""
        while self._spare_tokens() < 0:
            self._preempt_newest()
        decoding = len(self.decoding)
        self._loaded_tokens = 0
        self._chunks = self._schedule(self.profile.step_tokens - decoding)
        self._left_waiting = len(self.waiting)
        if not self._chunks:  # A decode step is short, so the stats need not wait for the end of a whole run of them.
            self._update_stats()
        tokens = decoding
        attention = 0
        for job, size in self._chunks.items():
            tokens += size
            attention += (job.prefilled_tokens + size) ** 2 - job.prefilled_tokens**2
        if not tokens:
            self._steps = 0
            return None
        self._first_step_s = self.slowdown * self.profile.forward_pass_s(tokens, attention, self._context_tokens)
        self._first_step_s += self.profile.offload_token_us * 1e-6 * self._loaded_tokens
        self._growth_s = self.slowdown * self.profile.decode_attention_ns * 1e-9 * decoding
        if self._chunks:
            self._steps = 1
        else:  # Until a reply ends, or the cache is full.
            next_ending, _, _ = self._endings[0]
            self._steps = min(next_ending - self._step, self.cache.free_tokens // decoding)
        if max_steps:
            self._steps = min(self._steps, max_steps)
        return self._seconds_for(self._steps)

    def interrupt(self, elapsed_s: float) -> float:
        """Ends the run that `begin` started with the step under way after `elapsed_s`. Gives the run's new length."""
        # Solves `_seconds_for(steps) == elapsed_s`. This form of the quadratic formula allows a growth of zero.
        slope = self._first_step_s - self._growth_s / 2
        steps = 2 * elapsed_s / (slope + math.sqrt(slope**2 + 2 * self._growth_s * elapsed_s))
        self._steps = min(self._steps, int(steps) + 1)
        return self._seconds_for(self._steps)

    def finish(self) -> Progress:
        """Completes what `begin` started. Each job that was decoding has gained a token a step."""
        progress = Progress()
        self._step += self._steps
        generated = self._steps * len(self.decoding)
        for job, size in self._chunks.items():
            job.prefilled_tokens += size
            if job.prefilled_tokens == job.prefill_tokens:
                self._start_decoding(job)
                generated += 1
                if not job.earlier_output_tokens:
                    self.prompt_tokens_total += job.prompt_tokens
                    progress.started.append(job)
        self._chunks = {}
        self._context_tokens += generated
        self.cache.grow(generated)
        self.generation_tokens_total += generated
        while self._endings and self._endings[0][0] <= self._step:
            last_step, _, job = heapq.heappop(self._endings)
            if self.decoding.get(job) == last_step:
                self._stop_running(job)
                progress.finished.append(job)
        self._update_stats()
        return progress

    def _update_stats(self) -> None:
        # vLLM allocates a prompt's blocks chunk by chunk, and counts blocks that are merely cached as free.
        used_tokens = self.cache.used_tokens
        for job in self.prefilling:
            used_tokens -= job.prefill_tokens - job.prefilled_tokens
        self.stats = Stats(
            waiting_requests=self._left_waiting,
            running_requests=self.running_requests,
            kv_cache_used_fraction=used_tokens / self.profile.kv_cache_tokens,
            cache_queried_tokens_total=self._queried_tokens,
            cache_hit_tokens_total=self._gpu_hit_tokens,
            offload_hit_tokens_total=self._offload_hit_tokens,
            preemptions_total=self._preemptions,
        )

    def _seconds_for(self, steps: int) -> float:
        return steps * self._first_step_s + self._growth_s * steps * (steps - 1) / 2

    def _spare_tokens(self) -> int:
        """The room that is left once each running job has its next token."""
        return self.cache.free_tokens - self.running_requests

    def _schedule(self, budget: int) -> dict[Job, int]:
        chunks: dict[Job, int] = {}
        while budget > 0 and (len(chunks) < len(self.prefilling) or self._admit()):
            job = self.prefilling[len(chunks)]
            chunks[job] = min(budget, job.prefill_tokens - job.prefilled_tokens)
            budget -= chunks[job]
        return chunks

    def _admit(self) -> bool:
        """The first waiting job starts once its whole prompt fits. No room is kept for its reply."""
        if not self.waiting or self.running_requests >= self.profile.max_running:
            return False
        job = self.waiting[0]
        if self.cache.room_needed(job.blocks, job.prefill_tokens) >= self._spare_tokens():
            return False
        hits = self.cache.admit(job.blocks, job.prefill_tokens, job.session)
        job.prefilled_tokens = hits.gpu_tokens + hits.offload_tokens
        self._loaded_tokens += hits.offload_tokens
        if not job.preemptions:  # vLLM leaves later admissions out of its counters and of the usage.
            job.cached_tokens = job.prefilled_tokens
            self._queried_tokens += job.prompt_tokens
            self._gpu_hit_tokens += hits.gpu_tokens
            self._offload_hit_tokens += hits.offload_tokens
        self.prefilling.append(self.waiting.popleft())
        return True

    def _start_decoding(self, job: Job) -> None:
        """The step that ends a prefill gives a token too."""
        self.prefilling.remove(job)
        last_step = self._step + job.output_tokens - job.earlier_output_tokens - 1
        self.decoding[job] = last_step
        heapq.heappush(self._endings, (last_step, next(self._serials), job))
        self._context_tokens += job.prefill_tokens

    def _preempt_newest(self) -> None:
        job = self.prefilling[-1] if self.prefilling else next(reversed(self.decoding))
        self._stop_running(job)
        job.preemptions += 1
        self._preemptions += 1
        self.waiting.appendleft(job)

    def _stop_running(self, job: Job) -> None:
        generated = self.generated_tokens(job)
        if job in self.decoding:
            del self.decoding[job]
            self._context_tokens -= job.prompt_tokens + generated
            computed_tokens = job.prompt_tokens + generated - 1  # The last token was sampled, and never read.
        else:
            self.prefilling.remove(job)
            self._chunks.pop(job, None)
            computed_tokens = job.prefilled_tokens
        grown_tokens = generated - job.earlier_output_tokens
        self.cache.release(job.blocks, job.prefill_tokens, grown_tokens, computed_tokens, job.session)
        job.earlier_output_tokens = generated
