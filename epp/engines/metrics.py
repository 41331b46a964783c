"""Reads a `Load` from a model server's metrics. The engine is recognised by the name of its queue's gauge.

A new engine is an entry in `ENGINES`. A new figure is a field of `MetricNames`, a line in `read_load` and a field of
`Load`.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from epp.engines.series import MetricsPage, Sample, Selector
from routing.config.schema import Name, Settings
from routing.model.load import Load


class MetricNames(Settings, frozen=True):
    """What an engine calls its figures. Each is a metric's name, perhaps with labels: `requests{state=waiting}`."""

    queued: Name
    running: Name | None = None
    kv_cache_usage: Name | None = None  # From 0 to 1.
    # The cache's size is the first found of: a count of tokens, the labels of `cache_info`, two gauges.
    kv_cache_tokens: Name | None = None
    cache_info: Name | None = None
    block_size_label: Name = "block_size"
    block_count_label: Name = "num_gpu_blocks"
    block_size: Name | None = None
    block_count: Name | None = None
    prompt_tokens: Name | None = None
    generated_tokens: Name | None = None  # It must rise with each token, not when a request ends.
    cache_queried_tokens: Name | None = None
    cache_hit_tokens: Name | None = None
    lora_info: Name | None = None
    awake: Name | None = None  # 0 while the engine sleeps.
    # A metric's series are summed. Those with the same value of this label count once, at their largest.
    rank_label: Name | None = None

    def __post_init__(self) -> None:
        for field in self.__struct_fields__:
            if written := getattr(self, field):
                Selector.parse(written)


_VLLM = MetricNames(
    queued="vllm:num_requests_waiting",
    running="vllm:num_requests_running",
    kv_cache_usage="vllm:kv_cache_usage_perc",
    cache_info="vllm:cache_config_info",
    prompt_tokens="vllm:prompt_tokens_total",
    generated_tokens="vllm:generation_tokens_total",
    cache_queried_tokens="vllm:prefix_cache_queries_total",
    cache_hit_tokens="vllm:prefix_cache_hits_total",
    lora_info="vllm:lora_requests_info",
    awake="vllm:engine_sleep_state{sleep_state=awake}",
)
_SGLANG = MetricNames(
    queued="sglang:num_queue_reqs",
    running="sglang:num_running_reqs",
    kv_cache_usage="sglang:token_usage",
    kv_cache_tokens="sglang:max_total_num_tokens",
    cache_info="sglang:cache_config_info",
    block_size_label="page_size",
    block_count_label="num_pages",
    prompt_tokens="sglang:prompt_tokens_total",
    cache_queried_tokens="sglang:prompt_tokens_total",
    cache_hit_tokens="sglang:cached_tokens_total",
    # SGLang may repeat a gauge for each tensor-parallel rank and each priority. The largest of a rank is its total.
    rank_label="dp_rank",
)
ENGINES = (
    _VLLM,
    replace(_VLLM, kv_cache_usage="vllm:gpu_cache_usage_perc"),  # Older releases.
    _SGLANG,
    MetricNames(
        queued="trtllm_num_requests_waiting",
        running="trtllm_num_requests_running",
        kv_cache_usage="trtllm_kv_cache_utilization",
        block_size="trtllm_kv_cache_tokens_per_block",
        block_count="trtllm_kv_cache_max_blocks",
        prompt_tokens="trtllm_prompt_tokens_total",
    ),
    # Triton with TensorRT-LLM, and then with any other backend.
    MetricNames(
        queued="nv_trt_llm_request_metrics{request_type=waiting}",
        running="nv_trt_llm_request_metrics{request_type=scheduled}",
        kv_cache_usage="nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type=fraction}",
        block_size="nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type=tokens_per}",
        block_count="nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type=max}",
    ),
    MetricNames(queued="nv_inference_pending_request_count"),
    MetricNames(
        queued="llamacpp:requests_deferred",
        running="llamacpp:requests_processing",
        kv_cache_usage="llamacpp:kv_cache_usage_ratio",
        prompt_tokens="llamacpp:prompt_tokens_total",
    ),
)


class ScrapeError(Exception):
    """Why an endpoint gave no load, in words for its operator."""


def read_load(text: bytes, custom: Sequence[MetricNames] = ()) -> Load:
    page = MetricsPage(text)
    names = _recognise(page, (*custom, *ENGINES))

    def per_rank(metric: str | None) -> list[float]:
        samples = page.samples(metric)
        if not names.rank_label:
            return [sample.value for sample in samples]
        largest: dict[str, float] = {}
        for sample in samples:
            rank = sample.label(names.rank_label)
            largest[rank] = max(sample.value, largest.get(rank, 0))
        return list(largest.values())

    def counter(metric: str | None) -> float | None:
        samples = page.samples(metric)
        return sum(sample.value for sample in samples) if samples else None

    running = per_rank(names.running)
    usage = per_rank(names.kv_cache_usage)
    if names.running and not running:
        raise ScrapeError(f"the page has {names.queued} but no {names.running}")
    caches = page.samples(names.cache_info)
    cache_tokens = (
        sum(per_rank(names.kv_cache_tokens))
        # With data parallelism, each of vLLM's series has its own engine's tokens, but all engines' total of blocks.
        or sum(_count(info, "kv_cache_size_tokens") for info in caches)
        or sum(_count(info, names.block_size_label) * _count(info, names.block_count_label) for info in caches[:1])
        or max(per_rank(names.block_size), default=0) * sum(per_rank(names.block_count))
    )
    # vLLM leaves a series behind for each set of adapters that it has had. The value is a timestamp.
    lora = page.largest(names.lora_info)
    return Load(
        queued_requests=int(sum(per_rank(names.queued))),
        running_requests=int(sum(running)),
        kv_cache_used_fraction=min(1.0, sum(usage) / len(usage)) if usage else None,
        kv_cache_tokens=int(cache_tokens) or None,
        prompt_tokens_total=counter(names.prompt_tokens),
        generated_tokens_total=counter(names.generated_tokens),
        cache_queried_tokens_total=counter(names.cache_queried_tokens),
        cache_hit_tokens_total=counter(names.cache_hit_tokens),
        process_started_at=counter("process_start_time_seconds"),
        running_adapters=_adapters(lora, "running_lora_adapters"),
        waiting_adapters=_adapters(lora, "waiting_lora_adapters"),
        max_adapters=_count(lora, "max_lora"),
        asleep=counter(names.awake) == 0,
        counts_at_finish=names.cache_queried_tokens == _SGLANG.cache_queried_tokens,
    )


def _recognise(page: MetricsPage, engines: Sequence[MetricNames]) -> MetricNames:
    first = next((names for names in engines if page.samples(names.queued)), None)
    if first is None:
        wanted = ", ".join(dict.fromkeys(names.queued for names in engines))
        raise ScrapeError(
            f"the page has none of {wanted}. Give the engine's own under `metrics.names`, "
            "or for TensorRT-LLM set `metrics.path` to /prometheus/metrics"
        )
    versions = [names for names in engines if names.queued == first.queued]
    return next((names for names in versions if page.samples(names.kv_cache_usage)), first)


def _count(sample: Sample, label: str) -> int:
    written = sample.label(label)
    return int(written) if written.isdecimal() and len(written) < 19 else 0


def _adapters(sample: Sample, label: str) -> frozenset[str]:
    return frozenset(filter(None, map(str.strip, sample.label(label).split(","))))
