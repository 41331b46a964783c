"""Reads a `Load` from a model server's metrics. The engine is recognised by the name of its queue's gauge.

A new engine is an entry in `ENGINES`. A new figure is a field of `MetricNames`, a line in `_figures` and a field of
`Load`.
"""

import dataclasses
from collections.abc import Callable, Sequence

from msgspec.structs import astuple, replace

from epp.engines.series import MetricsPage, Sample, Selector, keeping_largest
from routing.config.schema import Name, Settings
from routing.model.endpoint import rank_from
from routing.model.load import Load

MAX_RANKS = 128  # Behind one port. A server with more is taken whole.

Series = Callable[[str | None], list[Sample]]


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
    data_parallel_label: Name | None = None  # It numbers the ranks that a request can name.
    also_queued: tuple[Name, ...] = ()  # Other queues, which only some deployments have.
    counts_at_finish: bool = False  # See `Load`, for this and those below.
    keeps_billing_line: bool = False
    may_omit_ranks: bool = False
    # The CPU tier's size is the first found of: a count of tokens, a label that counts tokens, one that counts blocks.
    offload_tokens: Name | None = None
    offload_info: Name | None = None
    offload_tokens_label: Name = "cpu_kv_cache_size_tokens"
    offload_blocks_info: Name | None = None
    offload_blocks_label: Name = "capacity_blocks"
    external_hit_tokens: tuple[Name, ...] = ()
    hits_include_external: bool = False  # `cache_hit_tokens` counts them too.
    offload_hit_tokens: Name | None = None
    offload_load_seconds: Name | None = None

    def __post_init__(self) -> None:
        for written in (*astuple(self), *self.also_queued, *self.external_hit_tokens):
            if isinstance(written, str):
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
    data_parallel_label="engine",
    offload_info="vllm:kv_offload_config_info",
    offload_blocks_info="vllm:simple_kv_offload_info{backend=cpu}",
    external_hit_tokens=("vllm:external_prefix_cache_hits_total",),
    offload_hit_tokens="vllm:prompt_tokens_cached_by_source_total{source=host}",
    offload_load_seconds="vllm:kv_offload_load_time_total",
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
    data_parallel_label="dp_rank",
    may_omit_ranks=True,
    # Where a disaggregated request waits for its peer, or for room for the blocks that it will be sent.
    also_queued=(
        "sglang:num_prefill_bootstrap_queue_reqs",
        "sglang:num_decode_prealloc_queue_reqs",
        "sglang:num_decode_transfer_queue_reqs",
    ),
    counts_at_finish=True,
    keeps_billing_line=True,
    offload_tokens="sglang:hicache_host_total_tokens",
    external_hit_tokens=(
        "sglang:cached_tokens_total{cache_source=host}",
        "sglang:cached_tokens_total{cache_source=storage}",
    ),
    hits_include_external=True,
    offload_hit_tokens="sglang:cached_tokens_total{cache_source=host}",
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
        cache_queried_tokens="trtllm_prompt_tokens_total",
        cache_hit_tokens="trtllm_prompt_cached_tokens_total",
        counts_at_finish=True,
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
    if names.running and not page.samples(names.running):
        raise ScrapeError(f"the page has {names.queued} but no {names.running}")
    # vLLM leaves a series behind for each set of adapters that it has had. The value is a timestamp.
    lora = page.largest(names.lora_info)
    whole = _figures(names, page.samples, page.samples, lora)
    label = names.data_parallel_label
    if not label or not (numbers := _rank_numbers(page, names, label)):
        return whole

    def of_rank(number: int) -> Load:
        def own(metric: str | None) -> list[Sample]:
            return page.grouped(metric, label).get(str(number), [])

        def own_or_shared(metric: str | None) -> list[Sample]:
            return own(metric) or page.grouped(metric, label).get("", [])

        return _figures(names, own, own_or_shared, lora, len(numbers))

    ranks = {number: of_rank(number) for number in numbers}
    return dataclasses.replace(whole, ranks=ranks, may_omit_ranks=names.may_omit_ranks)


def _rank_numbers(page: MetricsPage, names: MetricNames, label: str) -> range:
    """Empty unless there are several in a row. SGLang reports a rank's cache at once, and its queue only later."""
    written = {*page.grouped(names.queued, label), *page.grouped(names.kv_cache_tokens, label)}
    if not 1 < len(written) <= MAX_RANKS:
        return range(0)
    first = min(rank_from(each) or 0 for each in written)
    numbers = range(first, first + len(written))
    return numbers if written == set(map(str, numbers)) else range(0)


def _figures(names: MetricNames, own: Series, own_or_shared: Series, lora: Sample, ranks: int = 1) -> Load:
    """Of a whole server, or of one of its `ranks`. What shows a restart or sleep may have no rank in its labels."""

    def per_rank(metric: str | None) -> list[float]:
        samples = own(metric)
        if not names.rank_label:
            return [sample.value for sample in samples]
        largest: dict[str, float] = {}
        for sample in samples:
            rank = sample.label(names.rank_label)
            largest[rank] = max(sample.value, largest.get(rank, 0))
        return list(largest.values())

    def counter(*metrics: str | None, series: Series = own) -> float | None:
        samples = [sample for metric in metrics for sample in series(metric)]
        return sum(sample.value for sample in samples) if samples else None

    running = per_rank(names.running)
    usage = per_rank(names.kv_cache_usage)
    caches = own(names.cache_info)
    cache_tokens = (
        sum(per_rank(names.kv_cache_tokens))
        # With data parallelism, each of vLLM's series has its own engine's tokens, but all engines' total of blocks.
        or sum(_count(info, "kv_cache_size_tokens") for info in caches)
        or sum(_count(info, names.block_size_label) * _count(info, names.block_count_label) for info in caches[:1])
        // ranks
        or max(per_rank(names.block_size), default=0) * sum(per_rank(names.block_count))
    )
    offload_tokens = (
        sum(per_rank(names.offload_tokens))
        or sum(_count(info, names.offload_tokens_label) for info in own(names.offload_info))
        or sum(_count(info, names.offload_blocks_label) for info in own(names.offload_blocks_info))
        * sum(_count(info, names.block_size_label) for info in caches[:1])
    )
    hits = counter(names.cache_hit_tokens)
    external_hits = counter(*names.external_hit_tokens)
    if hits and external_hits and names.hits_include_external:
        hits -= external_hits
    return Load(
        queued_requests=int(sum(sum(per_rank(queue)) for queue in (names.queued, *names.also_queued))),
        running_requests=int(sum(running)),
        kv_cache_used_fraction=min(1.0, sum(usage) / len(usage)) if usage else None,
        kv_cache_tokens=int(cache_tokens) or None,
        prompt_tokens_total=counter(names.prompt_tokens, series=own_or_shared),
        generated_tokens_total=counter(names.generated_tokens),
        cache_queried_tokens_total=counter(names.cache_queried_tokens),
        cache_hit_tokens_total=hits,
        process_started_at=counter("process_start_time_seconds", series=own_or_shared),
        running_adapters=_adapters(lora, "running_lora_adapters"),
        waiting_adapters=_adapters(lora, "waiting_lora_adapters"),
        max_adapters=_count(lora, "max_lora"),
        asleep=counter(names.awake, series=own_or_shared) == 0,
        counts_at_finish=names.counts_at_finish,
        offload_tokens=int(offload_tokens) or None,
        external_hit_tokens_total=external_hits,
        offload_hit_tokens_total=counter(names.offload_hit_tokens),
        offload_load_seconds_total=counter(names.offload_load_seconds),
        keeps_billing_line=names.keeps_billing_line,
    )


def without_stale_series(stretch: bytes, custom: Sequence[MetricNames] = ()) -> bytes:
    """vLLM's page grows without end, by a line for each set of adapters that it has run. Only the newest counts."""
    for metric in {names.lora_info for names in (*custom, *ENGINES) if names.lora_info}:
        stretch = keeping_largest(stretch, metric)
    return stretch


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
