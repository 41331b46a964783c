"""The engine model, run against the real clock."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence

from loadtest.engine.api_server import ApiServer
from loadtest.engine.model import Engine, Job, Profile

BLOCK_TOKENS = 16  # vLLM's default.


class PacedEngine(Engine):
    def __init__(self, profile: Profile, speed: float, flush_s: float, rank: int = 0, ranks: int = 1) -> None:
        super().__init__(profile, BLOCK_TOKENS)
        self.started_at = time.time()
        self.rank = rank
        self._ranks = ranks
        self._speed = speed
        self._flush_s = flush_s
        self._has_work = asyncio.Event()
        self._api_server = ApiServer(profile)
        self._tokenizing: dict[Job, asyncio.TimerHandle] = {}

    @property
    def load(self) -> int:
        return len(self._tokenizing) + self.stats.waiting_requests + self.stats.running_requests

    def submit(self, blocks: list[int], prompt_tokens: int, output_tokens: int, session: str | None = None) -> Job:
        job = Job(blocks, prompt_tokens, output_tokens, asyncio.Event(), session)
        self.check(job)
        now_s = time.monotonic() * self._speed
        delay_s = (self._api_server.receive(prompt_tokens, now_s) - now_s) / self._speed
        self._tokenizing[job] = asyncio.get_running_loop().call_later(delay_s, self._enqueue, job)
        return job

    def abort(self, job: Job) -> None:
        if timer := self._tokenizing.pop(job, None):
            timer.cancel()
        super().abort(job)

    def _enqueue(self, job: Job) -> None:
        del self._tokenizing[job]
        self.add(job)
        self._has_work.set()

    async def tokens(self, job: Job) -> AsyncGenerator[range]:
        """The positions of new tokens: one at a time, unless the reader has fallen behind."""
        seen = 0
        while seen < job.output_tokens:
            await job.owner.wait()
            job.owner.clear()
            new = range(seen, self.generated_tokens(job))
            seen = new.stop
            yield new

    async def run(self) -> None:
        while await self._has_work.wait():
            # Against a deadline, so that late wake-ups do not add up.
            deadline_s = time.monotonic()
            flushed_at_s = deadline_s
            while (step_s := self.begin(max_steps=1)) is not None:
                deadline_s += step_s / self._speed
                await asyncio.sleep(deadline_s - time.monotonic())
                progress = self.finish()
                due = progress.started + progress.finished
                if deadline_s >= flushed_at_s + self._flush_s:
                    due += self.decoding
                    flushed_at_s = deadline_s
                for job in due:
                    job.owner.set()
            self._has_work.clear()

    def samples(self, model: str, asleep: bool, kv_cache_used: float | None) -> list[tuple[str, str, float]]:
        stats = self.stats
        # The offload cache is asked only for what the GPU lacks.
        gpu_misses = stats.cache_queried_tokens_total - stats.cache_hit_tokens_total
        series = {
            "num_requests_running": stats.running_requests,
            "num_requests_waiting": stats.waiting_requests,
            "kv_cache_usage_perc": stats.kv_cache_used_fraction if kv_cache_used is None else kv_cache_used,
            "prefix_cache_queries_total": stats.cache_queried_tokens_total,
            "prefix_cache_hits_total": stats.cache_hit_tokens_total,
            "prompt_tokens_total": self.prompt_tokens_total,
            "generation_tokens_total": self.generation_tokens_total,
            "num_preemptions_total": stats.preemptions_total,
            "external_prefix_cache_queries_total": gpu_misses if self.profile.offload_tokens else 0,
            "external_prefix_cache_hits_total": stats.offload_hit_tokens_total,
        }
        escaped = model.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
        blocks = self.profile.kv_cache_tokens // BLOCK_TOKENS * self._ranks  # vLLM gives each rank the total.
        cache = (
            f'block_size="{BLOCK_TOKENS}",enable_prefix_caching="True",engine="{self.rank}",num_gpu_blocks="{blocks}"'
        )
        return [
            *(
                (f"vllm:{name}", f'{{engine="{self.rank}",model_name="{escaped}"}}', value)
                for name, value in series.items()
            ),
            (
                "vllm:engine_sleep_state",
                f'{{engine="{self.rank}",model_name="{escaped}",sleep_state="awake"}}',
                not asleep,
            ),
            ("vllm:cache_config_info", f"{{{cache}}}", 1),
        ]


def metrics_page(
    engines: Sequence[PacedEngine], model: str, asleep: bool = False, kv_cache_used: float | None = None
) -> str:
    """`kv_cache_used` is reported in place of the true fraction."""
    lines = {"process_start_time_seconds": f"process_start_time_seconds {engines[0].started_at}\n"}
    for engine in engines:
        for name, labels, value in engine.samples(model, asleep, kv_cache_used):
            lines[name] = lines.get(name, "") + f"{name}{labels} {float(value)}\n"
    return "".join(
        f"# TYPE {name} {'counter' if name.endswith('_total') else 'gauge'}\n{series}" for name, series in lines.items()
    )
