import random
from collections import Counter

import pytest

from routing.model.outcome import Outcome, Usage
from tests.support.routing import OK, Fleet, address, chat, text

CACHE_TOKENS = 400_000
CONTEXT_BYTES = 300_000  # Five of these fill a cache.


def scrape_all(fleet, **load):
    for number in range(len(fleet.pool.endpoints)):
        fleet.scrape(number, running=len(fleet.endpoint(number).attempts), **load)


def conversation(number, **fields):
    return chat(text(number, CONTEXT_BYTES), **fields)


def crowded(returning, endpoints=2):
    """Caches full of conversations, which return every 10 s or never, and a small request running on each."""
    fleet = Fleet(endpoints)
    scrape_all(fleet, kv_cache_tokens=CACHE_TOKENS)
    for number in range(endpoints):
        fleet.reservation(chat(b"running", subset=frozenset([address(number)])))
    for turn in range(8):
        for user in range(5 * endpoints):
            home = frozenset([address(user % endpoints)])
            fleet.serve(conversation(user if returning else f"{turn} {user}", subset=home, proxy_waits=False))
            fleet.advance((2 if returning else 20) / endpoints)
    return fleet


def test_a_burst_between_scrapes_spreads_evenly():
    for size in 0, 20, 40_000:
        fleet = Fleet(4, queue={"maxWait": 0})
        scrape_all(fleet)
        counts = Counter(fleet.reservation(chat(text(n, size), streamed=True)).endpoint for n in range(100))
        assert sorted(counts.values()) == [25] * 4


def test_cold_prompts_spread_over_an_idle_pool():
    assert min(Fleet(4).shares(chat(text(n)) for n in range(400)).values()) > 70


def test_a_short_conversation_returns_to_its_endpoint():
    fleet = Fleet(8)
    assert len(fleet.shares(chat(text(1, 600) + b"more" * turn) for turn in range(20))) == 1


def test_a_hot_prefix_spreads():
    fleet = Fleet(8)
    requests = (chat(text(0, 16_000) + text(n, 400), streamed=True) for n in range(160))
    counts = Counter(fleet.reservation(request).endpoint for request in requests)
    assert len(counts) == 8
    assert max(counts.values()) < 30


@pytest.mark.parametrize(("others_share_it", "copied"), [(True, True), (False, False)])
def test_a_long_prefix_is_copied_early_only_if_running_requests_share_it(others_share_it, copied):
    fleet, first = Fleet(2), frozenset([address(0)])
    for n in range(8):
        prefix = text(0 if others_share_it else n, 24_000)
        reservation = fleet.reservation(chat(prefix + text(f"question {n}"), streamed=True, subset=first))
        fleet.advance(reservation.choice.expected_ttft_s)
        reservation.first_token()
    assert (fleet.reservation(chat(text(0, 24_000) + text("next"))).endpoint is fleet.endpoint(1)) == copied


@pytest.mark.parametrize("last_heard", ["never", "a minute ago"])
def test_a_silent_endpoint_does_not_look_idle(last_heard):
    fleet = Fleet(3)
    if last_heard != "never":
        fleet.scrape(0)
    fleet.advance(60)
    fleet.scrape(1, running=3, kv_cache_used_fraction=0.3)
    fleet.scrape(2, running=5, kv_cache_used_fraction=0.5)
    assert set(fleet.shares(chat(text(n)) for n in range(20))) == {address(1)}


def test_load_that_others_sent_counts():
    fleet = Fleet(2)
    fleet.scrape(0, running=2, kv_cache_used_fraction=0.9)
    fleet.scrape(1, running=2, kv_cache_used_fraction=0.1)
    assert set(fleet.shares(chat(text(n)) for n in range(20))) == {address(1)}


def test_it_learns_speeds_and_predicts_the_first_token():
    fleet, seconds = Fleet(2), {address(0): 2.0, address(1): 6.0}
    for n in range(40):
        reservation = fleet.reservation(chat(text(n, 40_000), streamed=True, subset=frozenset([address(n % 2)])))
        fleet.advance(seconds[reservation.endpoint.address])
        reservation.first_token()
        reservation.release(OK)
    choice = fleet.reservation(chat(text("new", 40_000))).choice
    assert choice.ranked[0].address == address(0)
    assert choice.expected_ttft_s == pytest.approx(2, rel=0.2)
    assert [len(row) for row in choice.figures] == [len(choice.columns)] * 2


def test_the_backlog_of_an_unstreamed_reply_drains_with_the_clock():
    for streamed, waits in (True, True), (False, False):
        fleet = Fleet(1)
        for n in range(3):
            fleet.reservation(chat(text(n, 100_000), streamed=streamed))
        fleet.advance(30)
        assert (fleet.reservation(chat(b"hello")).choice.expected_ttft_s > 1) == waits


@pytest.mark.parametrize(("size_bytes", "learned"), [(30_000, 2.5), (240_000, 20)], ids=["code", "escaped Cyrillic"])
@pytest.mark.parametrize("algorithm", ["Auto", "Scored", "RoundRobin"])
def test_bytes_per_token_are_learned_from_usage_under_every_algorithm(size_bytes, learned, algorithm):
    fleet = Fleet(1, traffic={"algorithm": algorithm})
    for n in range(50):
        fleet.reservation(chat(text(n, size_bytes))).release(Outcome(200, True, Usage(input_tokens=12_000)))
    assert fleet.pool.cache.bytes_per_token == pytest.approx(learned, rel=0.05)


@pytest.mark.parametrize(("foreign", "learned"), [(0, 2.5), (3, 4)])
def test_it_learns_bytes_per_token_from_counters_unless_others_add_to_them(foreign, learned):
    fleet = Fleet(1)
    for n in range(50):
        fleet.scrape(0, running=foreign, cache_queried_tokens_total=12_000 * n)
        fleet.serve(chat(text(n, 30_000)))
    assert fleet.pool.cache.bytes_per_token == pytest.approx(learned, rel=0.05)


def test_a_prompt_that_is_in_neither_gauge_is_not_taken_for_counted():
    fleet, counted_tokens = Fleet(1, queue={"maxWait": 0}), 0
    fleet.scrape(0, cache_queried_tokens_total=counted_tokens)
    for n in range(20):
        started = fleet.reservation(chat(text(n, 30_000)))
        being_tokenized = fleet.reservation(chat(text(f"long {n}", 90_000)))
        fleet.scrape(0, running=1, cache_queried_tokens_total=(counted_tokens := counted_tokens + 7500))
        assert fleet.pool.cache.bytes_per_token == pytest.approx(4)
        fleet.scrape(0, running=2, cache_queried_tokens_total=(counted_tokens := counted_tokens + 22_500))
        started.release(OK)
        being_tokenized.release(OK)


def test_an_engine_that_counts_prompts_as_they_finish_does_not_mislead():
    fleet, totals = Fleet(1, queue={"maxWait": 0}), {"cache_queried_tokens_total": 0, "cache_hit_tokens_total": 0}
    scrape_all(fleet, counts_at_finish=True, **totals)
    running = []
    for n in range(60):
        running.append(fleet.reservation(chat(text(n // 2, 100_000))))  # Every second prompt is a hit.
        if len(running) > 7:
            (oldest := running.pop(0)).release(OK)
            totals["cache_queried_tokens_total"] += 25_000
            totals["cache_hit_tokens_total"] += oldest.record.cached_bytes / 4
        scrape_all(fleet, counts_at_finish=True, **totals)
        assert fleet.pool.cache.bytes_per_token == pytest.approx(4, rel=0.01)
        assert fleet.pool.cache.of[fleet.endpoint(0)].capacity_scale == 1


def test_bytes_per_token_are_learned_from_prompts_that_are_counted_as_they_finish():
    fleet = Fleet(1)
    for n in range(50):
        fleet.scrape(0, cache_queried_tokens_total=12_000 * n, counts_at_finish=True)
        fleet.serve(chat(text(n, 30_000)))
    assert fleet.pool.cache.bytes_per_token == pytest.approx(2.5, rel=0.05)


def test_requests_that_only_list_or_poll_teach_nothing_of_speed_or_replies():
    def prices_after(polls):
        fleet = Fleet(1)
        for _ in range(polls):
            fleet.serve(chat(bodyless=True))
        fleet.reservation(chat(text(1, 40_000)))
        return list(fleet.reservation(chat(text(2, 40_000))).choice.figures)

    assert prices_after(500) == prices_after(0)


@pytest.mark.parametrize("outcome", [Outcome(307, True), Outcome(200, True, response_bytes=300)])
def test_a_redirect_or_a_background_response_does_not_make_the_pool_seem_fast(outcome):
    fleet = Fleet(1)
    for n in range(5):
        fleet.reservation(chat(text(n, 40_000))).release(outcome)
    next_one = chat(text("next", 40_000))
    assert fleet.reservation(next_one).choice.expected_ttft_s == Fleet(1).reservation(next_one).choice.expected_ttft_s


def test_tokens_that_cannot_be_those_of_our_text_teach_nothing():
    fleet = Fleet(1)
    for n in range(50):
        fleet.scrape(0, cache_queried_tokens_total=2000 * n)  # Others' requests, over between two scrapes.
    for size_bytes, tokens in (3_000_000, 1000), (3000, 100_000):
        fleet.reservation(chat(text(1, size_bytes))).release(Outcome(200, True, Usage(tokens)))
    assert fleet.pool.cache.bytes_per_token == 4


def test_a_prompt_that_only_seemed_too_long_is_found_again():
    fleet = Fleet(4)
    scrape_all(fleet, kv_cache_tokens=50_000)
    assert len(fleet.shares(chat(text(1, CONTEXT_BYTES) + b"more" * turn) for turn in range(10))) == 1


@pytest.mark.parametrize(
    "outcome",
    [Outcome(400, True), Outcome(307, True), Outcome(200, True, Usage(8000))],
    ids=["refused", "redirected", "truncated"],
)
def test_a_prompt_larger_than_any_cache_is_not_held_and_evicts_nothing(outcome):
    fleet = crowded(returning=True)
    runs = [set(cache.run_from) for cache in fleet.pool.cache.of.values()]
    fleet.reservation(chat(text("huge", 6 * CONTEXT_BYTES))).release(outcome)
    assert [set(cache.run_from) for cache in fleet.pool.cache.of.values()] == runs


@pytest.mark.parametrize(("status", "is_busy"), [(400, False), (307, False), (200, True)])
def test_prefill_that_was_refused_does_not_make_an_endpoint_busy(status, is_busy):
    fleet = Fleet(1)
    for n in range(4):
        fleet.reservation(conversation(n)).release(Outcome(status, True, response_bytes=1200))
    assert (fleet.pool.latency.useful_share(fleet.endpoint(0)) > 0.5) == is_busy


def test_a_shared_prefix_slows_a_step_for_each_request_that_reads_it():
    def token_s(prefixes):
        fleet = Fleet(1)
        running = [fleet.reservation(conversation(n % prefixes)) for n in range(8)]
        fleet.advance(300)
        busy_s = fleet.pool.latency.tpot_s(fleet.endpoint(0))
        for reservation in running:
            reservation.release(OK)
        assert fleet.pool.latency.useful_share(fleet.endpoint(0)) == pytest.approx(0, abs=1e-6)
        return busy_s

    assert token_s(prefixes=1) == pytest.approx(token_s(prefixes=8))


def test_a_huge_reply_with_no_usage_does_not_empty_the_index():
    fleet = Fleet(1)
    fleet.serve(conversation(1))
    fleet.reservation(chat(text(2))).release(Outcome(200, True, response_bytes=10**7))
    assert fleet.reservation(conversation(1)).record.cached_bytes > 0.99 * CONTEXT_BYTES


def test_the_index_shrinks_when_expected_hits_miss():
    fleet = Fleet(1)
    for _ in range(6):
        fleet.reservation(conversation(1)).release(Outcome(200, True, Usage(CONTEXT_BYTES // 4, cached_tokens=0)))
    assert fleet.pool.cache.of[fleet.endpoint(0)].capacity_scale < 0.7


def test_the_index_finds_the_size_of_a_cache_that_is_reported_eight_times_too_large():
    fleet, rng, really_held = Fleet(1, queue={"maxWait": 0}), random.Random(0), []
    fleet.scrape(0, kv_cache_tokens=8 * 5 * CONTEXT_BYTES // 4)
    for _ in range(300):
        user = rng.randrange(40)
        was_held = user in really_held
        really_held = [*(other for other in really_held if other != user), user][-5:]
        usage = Usage(CONTEXT_BYTES // 4, 0, cached_tokens=CONTEXT_BYTES // 4 if was_held else 0)
        fleet.reservation(conversation(user)).release(Outcome(200, True, usage))
    assert fleet.pool.cache.of[fleet.endpoint(0)].capacity_scale == pytest.approx(1 / 8, rel=0.5)


def test_a_refused_prompt_is_not_taken_to_be_cached():
    fleet = Fleet(1)
    fleet.serve(chat(text(1)))
    fleet.reservation(chat(text(1) + text(2))).release(Outcome(503, complete=True))
    assert fleet.reservation(chat(text(1) + text(2))).record.cached_bytes == len(text(1))


def test_nothing_is_held_for_a_cache_of_unknown_size():
    fleet = Fleet(2)
    scrape_all(fleet)
    for n in range(20):
        assert fleet.send(conversation(n)).decision
        fleet.advance(10)


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("seconds", [0.025, 0.000_25, 0])
def test_a_fleet_far_faster_than_the_first_guess_is_learned_and_holds_nothing(streamed, seconds):
    fleet = Fleet(4)
    for batch in range(20):
        scrape_all(fleet, kv_cache_tokens=CACHE_TOKENS, kv_cache_used_fraction=0.3 if batch > 5 else 0)
        reservations = [fleet.reservation(chat(text(f"{batch} {n}", 40_000), streamed=streamed)) for n in range(16)]
        fleet.advance(seconds)
        for reservation in reservations:
            reservation.first_token()
            reservation.release(OK)
        fleet.advance(0.2)
    assert fleet.reservation(chat(text("next", 40_000))).choice.expected_ttft_s < 0.03
