import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadtest.engine.api_server import ApiServer
from loadtest.engine.model import Engine, Job, Profile, Stats
from loadtest.engine.profile_files import read_profile

BLOCK = 16


def job(name, prompt_tokens, output_tokens=1):
    blocks = [hash((name, n)) for n in range((prompt_tokens + output_tokens) // BLOCK)]
    return Job(blocks, prompt_tokens, output_tokens)


def run(engine, *jobs, max_steps=None):
    """When each job gave its first and its last token."""
    now, first, last = 0.0, {}, {}
    for each in jobs:
        engine.add(each)
    while (seconds := engine.begin(max_steps)) is not None:
        now += seconds
        progress = engine.finish()
        first |= dict.fromkeys(progress.started, now)
        last |= dict.fromkeys(progress.finished, now)
    return [(first.get(each), last.get(each)) for each in jobs]


def test_cold_prefill_matches_the_measured_kernels():
    [(first, _)] = run(Engine(Profile(), BLOCK), job(1, 32_768))
    assert first == pytest.approx(4 * 0.1969 + 0.4566, rel=0.02)
    assert first == pytest.approx(Profile().cold_prefill_s(32_768))


def test_skipping_decode_steps_changes_no_time():
    def times(max_steps):
        jobs = [job(n, 3000 * n, 70 * n) for n in range(1, 6)]
        return [t for pair in run(Engine(Profile(), BLOCK), *jobs, max_steps=max_steps) for t in pair]

    assert times(None) == pytest.approx(times(1))


def test_interrupted_run_ends_with_the_step_under_way():
    engine, long = Engine(Profile(), BLOCK), job(1, 100, 1000)
    engine.add(long)
    engine.begin()
    engine.finish()
    assert engine.begin() > 5
    assert 1 < engine.interrupt(1.0) < 1.007
    engine.finish()
    assert engine.generated_tokens(long) == 1 + 167


def test_request_waits_until_its_blocks_fit():
    engine = Engine(Profile(kv_cache_tokens=1000), BLOCK)
    (_, first_done), (second_started, _) = run(engine, job(1, 600, 50), job(2, 600, 50))
    assert second_started > first_done
    with pytest.raises(ValueError, match="needs 1001 tokens"):
        engine.add(job(3, 1000))


@pytest.mark.parametrize(("offload_tokens", "offload_hits"), [(0, 0), (1000, 208)])
def test_eviction_takes_the_tail_of_the_oldest_prompt_and_offload_hits_are_counted_apart(offload_tokens, offload_hits):
    engine = Engine(Profile(kv_cache_tokens=1000, offload_tokens=offload_tokens), BLOCK)
    again = job(1, 600)
    for each in job(1, 600), job(2, 600), again:
        run(engine, each)
    assert engine.stats.cache_hit_tokens_total == 384
    assert engine.stats.offload_hit_tokens_total == offload_hits
    assert again.cached_tokens == 384 + offload_hits


def test_a_reply_that_is_sent_back_is_cached_but_for_its_last_token():
    engine = Engine(Profile(), BLOCK)
    run(engine, job(1, 100, 220))
    run(engine, follow_up := job(1, 400))
    assert follow_up.cached_tokens == 320 - BLOCK


def test_a_prompt_that_is_cached_whole_has_its_last_block_computed():
    engine = Engine(Profile(), BLOCK)
    run(engine, job(1, 160))
    run(engine, again := job(1, 160))
    assert again.cached_tokens == 160 - BLOCK


@pytest.mark.parametrize("max_steps", [None, 1])
def test_replies_that_outgrow_the_cache_preempt_the_newest_request(max_steps):
    engine = Engine(Profile(kv_cache_tokens=1000), BLOCK)
    older, newer = job(1, 400, 300), job(2, 400, 300)
    (older_started, older_done), (newer_started, newer_done) = run(engine, older, newer, max_steps=max_steps)
    assert older_started == newer_started
    # Each had 100 tokens when the cache was full. The newer one's other 200 came after the older one's end.
    assert newer_done - older_done == pytest.approx(200 * 0.006, rel=0.02)
    assert (older.preemptions, newer.preemptions, engine.stats.preemptions_total) == (0, 1, 1)
    assert (engine.stats.cache_queried_tokens_total, engine.stats.cache_hit_tokens_total, newer.cached_tokens) == (
        800,
        0,
        0,
    )
    assert (engine.prompt_tokens_total, engine.generation_tokens_total) == (800, 600)


def test_cache_use_rises_chunk_by_chunk():
    engine = Engine(Profile(kv_cache_tokens=81_920), BLOCK)
    engine.add(job(1, 40_000))
    engine.begin()
    engine.finish()
    assert engine.stats.kv_cache_used_fraction == pytest.approx(0.1)


def test_a_request_that_arrives_during_a_prefill_shows_once_the_next_step_has_ended():
    engine = Engine(Profile(), BLOCK)
    engine.add(job(1, 40_000))
    engine.begin()
    engine.add(job(2, 100))
    assert engine.stats == Stats()
    engine.finish()
    assert (engine.stats.running_requests, engine.stats.cache_queried_tokens_total) == (1, 40_000)
    engine.begin()
    assert engine.stats.waiting_requests == 0
    engine.finish()
    assert engine.stats.waiting_requests == 1


@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(1, 300), st.integers(1, 200), st.none() | st.integers(0, 20))),
    st.sampled_from([0, 300]),
)
def test_any_jobs_end_within_the_cache_and_leave_it_free(requests, offload_tokens):
    engine = Engine(Profile(kv_cache_tokens=500, offload_tokens=offload_tokens, step_tokens=128), BLOCK)
    abort_at = {job(name, prompt, output): turn for name, prompt, output, turn in requests}
    for each in abort_at:
        engine.add(each)
    finished = []
    turn = 0
    while engine.begin() is not None:
        for each in abort_at:
            if abort_at[each] == turn:
                engine.abort(each)
        finished += engine.finish().finished
        assert 0 <= engine.stats.kv_cache_used_fraction <= 1
        turn += 1
    assert all(finished.count(each) == 1 for each in abort_at if abort_at[each] is None)
    assert all(engine.generated_tokens(each) == each.output_tokens for each in finished)
    assert (len(engine.waiting), engine.running_requests, engine.stats.kv_cache_used_fraction) == (0, 0, 0)


def test_the_api_server_tokenizes_one_prompt_at_a_time():
    server = ApiServer(Profile(api_request_ms=10, api_token_us=2))
    queued_at_s = [server.receive(100_000, now_s) for now_s in (0, 0.1, 5)]
    assert queued_at_s == pytest.approx([0.21, 0.42, 5.21])


def test_an_engine_file_of_the_first_release_opens(tmp_path):
    (path := tmp_path / "engine.yaml").write_text(
        "{stepMs: 7.0, memoryBoundTokenUs: 8.0, computeBoundTokenUs: 24.3, prefillAttentionNs: 0.425,"
        " decodeAttentionNs: 43.5, kvCacheTokens: 466944, offloadTokens: 5, stepTokens: 8192, maxRunning: 256}"
    )
    assert read_profile(str(path)) == Profile(step_ms=7, offload_tokens=5)


def test_abort_frees_everything_and_caches_only_what_was_computed():
    engine, jobs = Engine(Profile(), BLOCK), [job(1, 100, 500), job(2, 20_000), job(3, 100)]
    for each in jobs:
        engine.add(each)
    engine.begin()
    engine.finish()
    engine.begin()
    for each in jobs:
        engine.abort(each)
    assert not engine.finish().finished
    assert (engine.running_requests, engine.stats.kv_cache_used_fraction, engine.begin()) == (0, 0, None)
    run(engine, again := job(2, 20_000))
    assert again.cached_tokens == 8080
