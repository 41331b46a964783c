import pytest

from loadtest.engine.model import Engine, Job, Profile

BLOCK = 16


def job(name, prompt_tokens, output_tokens=1):
    return Job([hash((name, n)) for n in range(prompt_tokens // BLOCK)], prompt_tokens, output_tokens)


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


@pytest.mark.parametrize(("offload_tokens", "cached_tokens"), [(0, 384), (1000, 592)])
def test_eviction_takes_the_tail_of_the_oldest_prompt(offload_tokens, cached_tokens):
    engine, again = Engine(Profile(kv_cache_tokens=1000, offload_tokens=offload_tokens), BLOCK), job(1, 600)
    for each in job(1, 600), job(2, 600), again:
        run(engine, each)
    assert again.cached_tokens == engine.cache_hit_tokens_total == cached_tokens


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
    assert (engine.running_requests, engine.kv_cache_used_fraction, engine.begin()) == (0, 0, None)
    run(engine, again := job(2, 20_000))
    assert again.cached_tokens == 8080
