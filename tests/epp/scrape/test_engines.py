import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epp.config.scrape import Scrape
from epp.engines.metrics import MetricNames, ScrapeError, read_load
from routing.config.schema import from_plain
from routing.model.load import Load
from tests.support.exchange import CAPTURES

VLLM = (CAPTURES / "vllm/metrics-busy.txt").read_bytes()
QUEUES = "vllm:num_requests_waiting 1\nvllm:num_requests_running 2\n"


def load_of(text, *custom):
    return read_load(text.encode(), custom)


def test_vllm_gives_every_figure_and_names_that_share_a_prefix_are_not_added():
    figures = 2, 2, pytest.approx(0.0746, abs=1e-4), 4320, 1064, 1064, 480, 1798872660.89
    no_tier = {"external_hit_tokens_total": 0, "offload_hit_tokens_total": 0}
    assert read_load(VLLM) == Load(*figures, generated_tokens_total=122, **no_tier)


def test_a_vllm_that_has_served_nothing_reads_as_restarted():
    fresh = read_load((CAPTURES / "vllm/metrics-fresh.txt").read_bytes())
    idle = read_load((CAPTURES / "vllm/metrics-idle.txt").read_bytes())
    assert (fresh.queued_requests, fresh.running_requests, idle.running_requests) == (0, 0, 0)
    assert fresh.follows_restart(idle)
    assert not idle.follows_restart(fresh)


def test_the_older_name_of_vllms_cache_gauge_reads_the_same():
    assert read_load(VLLM.replace(b"vllm:kv_cache_usage_perc", b"vllm:gpu_cache_usage_perc")) == read_load(VLLM)


def test_a_vllm_that_has_both_names_is_not_counted_twice():
    load = load_of(QUEUES + "vllm:gpu_cache_usage_perc 0.9\nvllm:kv_cache_usage_perc 0.4\n")
    assert load.kv_cache_used_fraction == 0.4


def test_llama_cpp_has_no_cache_figures_and_they_stay_unknown():
    assert read_load((CAPTURES / "llama-cpp/metrics-busy.txt").read_bytes()) == Load(2, 2, prompt_tokens_total=40)


def test_counts_are_added_and_ratios_averaged_across_engines():
    page = "".join(
        f'vllm:num_requests_waiting{{engine="{n}"}} {waiting}\nvllm:num_requests_running{{engine="{n}"}} 4\n'
        f'vllm:kv_cache_usage_perc{{engine="{n}"}} {used}\n'
        f'vllm:cache_config_info{{block_size="16",engine="{n}",num_gpu_blocks="200"}} 1\n'  # Of both engines.
        for n, waiting, used in [(0, 0, 0.25), (1, 30, 0.75)]
    )
    ranks = {0: Load(0, 4, 0.25, 1600), 1: Load(30, 4, 0.75, 1600)}
    assert load_of(page) == Load(30, 8, 0.5, 3200, ranks=ranks)


@pytest.mark.parametrize(
    ("engines", "ranks"), [("0", []), ("3", []), ("4 5 6", [4, 5, 6]), ("10 9", [9, 10]), ("0 2", []), ("0 a", [])]
)
def test_ranks_are_several_engines_with_numbers_in_a_row(engines, ranks):
    page = "".join(QUEUES.replace(" ", f'{{engine="{engine}"}} ') for engine in engines.split())
    assert list(load_of(page).ranks) == ranks


def test_vllms_own_count_of_cache_tokens_comes_before_its_blocks_which_mislead_for_hybrid_models():
    info = 'vllm:cache_config_info{{block_size="16",engine="{}",kv_cache_size_tokens="{}",num_gpu_blocks="200"}} 1\n'
    assert load_of(QUEUES + info.format(0, 400) + info.format(1, 400)).kv_cache_tokens == 800
    assert load_of(QUEUES + info.format(0, None)).kv_cache_tokens == 3200


def test_only_the_newest_set_of_adapters_counts_however_many_follow_it():
    info = 'vllm:lora_requests_info{{max_lora="4",running_lora_adapters="{}",waiting_lora_adapters="{}"}} {}\n'
    older = [info.format(f"old-{n}", "", "1.7e+09") for n in range(2000)]
    load = load_of("".join([QUEUES, older[0], info.format("a, b,", "c", "1.8e+09"), *older[1:]]))
    assert (load.running_adapters, load.waiting_adapters, load.max_adapters) == ({"a", "b"}, {"c"}, 4)


def test_sglang_ranks_and_priorities_that_repeat_a_figure_count_once():
    page = """
sglang:num_queue_reqs{dp_rank="0",priority="",tp_rank="0"} 3
sglang:num_queue_reqs{dp_rank="0",priority="10",tp_rank="0"} 2
sglang:num_queue_reqs{dp_rank="0",priority="",tp_rank="1"} 3
sglang:num_queue_reqs{dp_rank="1",priority="",tp_rank="0"} 5
sglang:num_running_reqs{dp_rank="0"} 7
sglang:token_usage{dp_rank="0"} 0.5
sglang:max_total_num_tokens{dp_rank="0",tp_rank="0"} 1000
sglang:max_total_num_tokens{dp_rank="0",tp_rank="1"} 1000
sglang:prompt_tokens_total{model_name="m"} 900
sglang:cached_tokens_total{cache_source="device"} 200
sglang:cached_tokens_total{cache_source="host"} 100
"""
    host = {"external_hit_tokens_total": 100, "offload_hit_tokens_total": 100}
    sglang = {"counts_at_finish": True, "keeps_billing_line": True}
    # Its counters have no rank. A rank takes from them only the one that shows a restart.
    ranks = {0: Load(3, 7, 0.5, 1000, 900, **sglang), 1: Load(5, 0, None, None, 900, **sglang)}
    assert load_of(page) == Load(8, 7, 0.5, 1000, 900, 900, 200, **sglang, **host, ranks=ranks, may_omit_ranks=True)


def test_sglangs_disaggregation_queues_count_as_waiting():
    queues = {"queue": 1, "prefill_bootstrap_queue": 10, "decode_prealloc_queue": 20, "decode_transfer_queue": 30}
    page = "".join(
        f'sglang:num_{queue}_reqs{{tp_rank="{rank}"}} {count}\n' for queue, count in queues.items() for rank in (0, 1)
    )
    assert load_of(page + "sglang:num_running_reqs 0").queued_requests == 61


@pytest.mark.parametrize(
    "page",
    [
        QUEUES
        + 'vllm:kv_offload_config_info{cpu_kv_cache_size_tokens="6400",cpu_num_chunks="7",tier="0"} 1\n'
        + 'vllm:kv_offload_config_info{cpu_kv_cache_size_tokens="",cpu_num_chunks="",tier="1"} 1\n',
        QUEUES
        + 'vllm:cache_config_info{block_size="64",num_gpu_blocks="10"} 1\n'
        + 'vllm:simple_kv_offload_info{backend="cpu",capacity_blocks="100"} 1\n',
        "sglang:num_queue_reqs 0\nsglang:num_running_reqs 0\nsglang:hicache_host_total_tokens 6400",
    ],
    ids=["OffloadingConnector", "SimpleCPUOffloadConnector", "HiCache"],
)
def test_the_size_of_the_cpu_tier_is_read(page):
    assert load_of(page).offload_tokens == 6400


def test_hits_beyond_the_gpu_are_counted_apart_and_add_to_the_hit_rate():
    load = load_of(f"""{QUEUES}
vllm:prefix_cache_queries_total 1000
vllm:prefix_cache_hits_total 200
vllm:external_prefix_cache_hits_total 500
vllm:prompt_tokens_cached_by_source_total{{source="host"}} 300
vllm:prompt_tokens_cached_by_source_total{{source="p2p"}} 200
vllm:kv_offload_load_time_total 0.25""")
    assert (load.cache_hit_tokens_total, load.external_hit_tokens_total, load.hit_rate) == (200, 500, 0.7)
    assert (load.offload_hit_tokens_total, load.offload_load_seconds_total) == (300, 0.25)


def test_tensorrt_llms_cached_tokens_give_its_hit_rate():
    queues = "trtllm_num_requests_waiting 3\ntrtllm_num_requests_running 5\n"
    load = load_of(queues + "trtllm_prompt_tokens_total 800\ntrtllm_prompt_cached_tokens_total 200")
    assert (load.hit_rate, load.counts_at_finish) == (0.25, True)


@pytest.mark.parametrize(
    "page",
    [
        """trtllm_num_requests_waiting 3
trtllm_num_requests_running 5
trtllm_kv_cache_utilization 0.5
trtllm_kv_cache_tokens_per_block 32
trtllm_kv_cache_max_blocks 10""",
        """nv_inference_pending_request_count{model="m"} 99
nv_trt_llm_request_metrics{model="m",request_type="waiting"} 3
nv_trt_llm_request_metrics{model="m",request_type="scheduled"} 5
nv_trt_llm_request_metrics{model="m",request_type="max"} 64
nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type="fraction"} 0.5
nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type="tokens_per"} 32
nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type="max"} 10""",
    ],
    ids=["alone", "in Triton"],
)
def test_tensorrt_llm_is_recognised(page):
    assert load_of(page) == Load(3, 5, 0.5, 320, counts_at_finish=page.startswith("trtllm"))


def test_tensorrt_llms_ranks_make_one_cache_and_its_restart_shows():
    def load(prompt_tokens):
        ranks = (
            f'trtllm_kv_cache_{name}{{dp_rank="{rank}"}} {value}\n'
            for name, values in {
                "utilization": (0.25, 0.75),
                "tokens_per_block": (32, 32),
                "max_blocks": (5, 5),
            }.items()
            for rank, value in enumerate(values)
        )
        queues = "trtllm_num_requests_waiting 3\ntrtllm_num_requests_running 5\n"
        return load_of(f"{queues}{''.join(ranks)}trtllm_prompt_tokens_total {prompt_tokens}\n")

    assert load(900) == Load(3, 5, 0.5, 320, 900, 900, counts_at_finish=True)
    assert load(10).follows_restart(load(900))


def test_custom_names_come_before_the_engines_that_are_built_in():
    names = MetricNames('jobs{state="queued"}', "jobs{state=running, lane=a}")
    page = 'jobs{state="queued"} 7\njobs{lane="a",state="running"} 8\njobs{lane="b",state="running"} 9\n' + QUEUES
    assert load_of(page, names) == Load(7, 8)


def test_timestamps_carriage_returns_and_awkward_label_values_do_not_change_a_figure():
    page = 'vllm:num_requests_waiting{model="a} 9 \\"b"} 3 1700000000\r\nvllm:num_requests_running\t4e0\r\n'
    assert load_of(page) == Load(3, 4)


@pytest.mark.parametrize(
    "line",
    [
        ' \tjobs{state="a"} 7',
        'jobs \t{state="a"}7',
        'jobs{ lane = "x" ,\tstate\t=\t"a" , } \t7\t1700000000000 ',
        'jobs{"the lane"="x","state"="a",} 7 -1',
        '{"jobs",state="a"} 7',
        ' { state="a" , "jobs" } 7',
    ],
)
def test_a_series_is_found_however_the_text_format_lets_it_be_written(line):
    page = f'# HELP jobs 1\n{line}\njobs {{ state = "b" }} 100\n'
    assert load_of(page, MetricNames("jobs{state=a}")) == Load(7, 0)


@pytest.mark.parametrize(
    "line",
    [
        "  # jobs 9",
        "jobs9 9",
        "old_jobs 9",
        'other{kind="jobs"} 9',
        '{"other",kind="jobs"} 9',
        '{"other","jobs"="a"} 9',
        '{"other",kind=",\\"jobs\\","} 9',
        '{"jobs.old"} 9',
    ],
)
def test_a_metrics_name_counts_only_where_it_names_the_series(line):
    assert load_of(f"jobs 1\n{line}\njobs 2", MetricNames("jobs")) == Load(3, 0)


def test_names_that_must_be_quoted_can_be_asked_for():
    assert load_of('{"file.tâches","job.state"="a"} 7\n', MetricNames("file.tâches{job.state=a}")) == Load(7, 0)


def test_adapters_are_read_unescaped_and_never_from_a_series_with_no_time():
    info = ' {{"vllm:lora_requests_info", running_lora_adapters = "{}"}} {}\n'
    page = QUEUES + info.format("old", "NaN") + info.format(r"a\\n\"b", 5)
    assert load_of(page).running_adapters == {r'a\n"b'}


@pytest.mark.parametrize("value", ["NaN", "+Inf", "-1", "many"])
def test_an_impossible_value_is_unknown_and_not_zero(value):
    assert load_of(f"{QUEUES}vllm:kv_cache_usage_perc {value}\n").kv_cache_used_fraction is None


@pytest.mark.parametrize(
    ("page", "named"), [("<html>", "metrics.names"), ("vllm:num_requests_waiting 1", "no vllm:num_requests_running")]
)
def test_a_missing_required_metric_is_named(page, named):
    with pytest.raises(ScrapeError, match=named):
        load_of(page)


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(0, len(VLLM)), st.binary(max_size=40), st.booleans())
def test_a_damaged_page_gives_a_load_or_our_own_error(at, junk, cut_short):
    try:
        load = read_load(VLLM[:at] + junk + (b"" if cut_short else VLLM[at:]))
    except ScrapeError:
        return
    assert load.queued_requests >= 0
    assert 0 <= (load.kv_cache_used_fraction or 0) <= 1


@pytest.mark.parametrize(
    ("written", "fix"),
    [
        ({"names": [{"queued": "two words"}]}, "is not a metric"),
        ({"names": [{"queued": "jobs{state!=done}"}]}, "is not a metric"),
        ({"interval": "1m"}, "at most 5s"),
        ({"keyFile": "k.pem"}, "needs `certFile`"),
    ],
)
def test_settings_that_could_not_work_are_refused(written, fix):
    with pytest.raises(Exception, match=fix):
        from_plain(written, Scrape)


def test_a_label_is_not_looked_for_inside_anothers_value():
    assert load_of('jobs{model="x,state=",state="a"} 7\n', MetricNames("jobs{state=a}")) == Load(7, 0)
