"""When Auto holds a request, and when it must not. tests/loadtest/test_scheduler.py shows what that achieves."""

import pytest

from routing.model.outcome import Reason
from routing.policies.auto.gates import LULL, PRIORITY, START, TURN
from routing.policies.auto.horizon import UsualRequest, best_horizon_s
from routing.policies.auto.reuse import Keeping
from routing.scheduling.reservation import Reservation
from tests.support.routing import OK, Fleet, address, chat, endpoints, text

CACHE_TOKENS = 400_000


def prompt(seed, tokens=16_000, **fields):
    return chat(text(seed, 4 * tokens), streamed=True, **fields)


def scrape(fleet, queued=0, **load):
    for number in range(len(fleet.pool.endpoints)):
        running = len(fleet.endpoint(number).attempts) - queued
        fleet.scrape(number, queued, running, **{"kv_cache_tokens": CACHE_TOKENS, **load})


def waits_for(fleet, sent):
    return None if sent.decision else fleet.pool.queue.standing(sent.submission).waits_for


def flooded(count=1, **fields):
    fleet = Fleet(count)
    scrape(fleet)
    return fleet, [fleet.send(prompt(n, **fields)) for n in range(50)]


def test_an_engine_is_given_only_what_it_can_start_soon():
    fleet, flood = flooded(2)
    assert 4 <= len(fleet.running()) <= 8
    assert waits_for(fleet, flood[-1]) == START
    for _ in flood:
        for reservation in fleet.running():
            reservation.first_token()
            reservation.release(OK)
        fleet.advance(0.5)
        scrape(fleet)
    assert all(isinstance(sent.decision, Reservation) for sent in flood)


def test_requests_that_share_a_prefix_leave_the_queue_together():
    fleet, _ = flooded()
    sent = []
    for n in range(12):
        sent.append(fleet.send(chat(text(f"prefix {n % 4}", 120_000) + text(n, 4000), streamed=True)))
        fleet.advance(0.001)
    while not all(each.decision for each in sent):
        for reservation in fleet.running():
            reservation.first_token()
            reservation.release(OK)
        fleet.advance(0.5)
        scrape(fleet)
    places = [fleet.router.granted.index(each.decision) for each in sent]
    assert places[0] < places[4] < places[8] < places[3]


def test_a_request_that_left_while_a_reload_had_rewritten_its_model_follows_nobody():
    def rewrite_to(model):
        fleet.update(modelRewrites=[{"targets": [{"modelRewrite": model}]}])

    fleet, flood = flooded()
    rewrite_to("v1")
    sent = []
    for n, prefix in enumerate(["shared", "shared", "other"]):
        sent.append(fleet.send(chat(text(prefix, 120_000) + text(n, 4000), streamed=True)))
        fleet.advance(0.001)
    rewrite_to("v2")
    fleet.router.cancel(sent.pop(1).submission)
    rewrite_to("v1")
    for _ in flood:
        for reservation in fleet.running():
            reservation.first_token()
            reservation.release(OK)
        fleet.advance(0.5)
        scrape(fleet)
    assert all(isinstance(each.decision, Reservation) for each in sent)


@pytest.mark.parametrize(("cache_use", "reason"), [(0.9, START), (0.3, None)])
def test_an_engine_that_lacks_room_for_its_requests_gets_no_more_if_it_bears_that_out(cache_use, reason):
    fleet = Fleet(1)
    scrape(fleet, kv_cache_tokens=30_000)
    for n in range(8):
        reservation = fleet.reservation(prompt(n, 4000, proxy_waits=False))
        fleet.advance(0.1)
        reservation.first_token()
    fleet.advance(30)
    scrape(fleet, kv_cache_tokens=30_000, kv_cache_used_fraction=cache_use)
    assert waits_for(fleet, fleet.send(prompt("next", 24_000))) == reason


def with_long_replies(queued=0):
    """Four replies have begun on one engine, and fill 93% of its cache."""
    fleet = Fleet(1)
    scrape(fleet, kv_cache_tokens=40_000)
    for n in range(4):
        reservation = fleet.reservation(prompt(n, 500))
        fleet.advance(0.02)
        reservation.first_token()
    fleet.advance(30)
    scrape(fleet, queued, kv_cache_tokens=40_000, kv_cache_used_fraction=0.93)
    return fleet


@pytest.mark.parametrize(("preempted", "reason"), [(0, None), (2, START)])
def test_an_engine_that_has_preempted_replies_gets_no_more(preempted, reason):
    fleet = with_long_replies(queued=preempted)
    assert waits_for(fleet, fleet.send(prompt("next", 500))) == reason


@pytest.mark.parametrize(("timeout_s", "longest_s"), [(None, 120), (20, 10)])
def test_one_that_is_already_late_leaves_the_last_room_to_newcomers_for_a_while(timeout_s, longest_s):
    fleet = with_long_replies(queued=2)
    late = fleet.send(prompt("late", 500, timeout_s=timeout_s))

    def advance(seconds):
        for _ in range(seconds):
            scrape(fleet, kv_cache_tokens=40_000, kv_cache_used_fraction=0.93)
            fleet.advance(1)

    advance(2)
    assert waits_for(fleet, late) == START
    newcomer = fleet.reservation(prompt("new", 500))
    newcomer.first_token()
    advance(longest_s - 2)
    assert isinstance(late.decision, Reservation)


@pytest.mark.parametrize("emptier", [0, 1])
def test_what_running_replies_have_grown_to_counts_against_an_endpoint(emptier):
    fleet = Fleet(2)
    for number in 0, 1:
        fleet.reservation(prompt(number, 1000, subset=frozenset([address(number)]))).first_token()
    fleet.advance(30)
    for number in 0, 1:
        fleet.scrape(number, 0, 1, kv_cache_tokens=40_000, kv_cache_used_fraction=0.1 if number == emptier else 0.9)
    assert {fleet.serve(prompt(f"next {n}", 100)).endpoint.address for n in range(10)} == {address(emptier)}


@pytest.mark.parametrize("trouble", ["no metrics", "other senders"])
def test_an_endpoint_that_is_never_waited_for_does_not_draw_the_whole_queue(trouble):
    fleet = Fleet(4)
    for number in range(3):
        fleet.scrape(number, kv_cache_tokens=CACHE_TOKENS)
    if trouble == "other senders":
        fleet.scrape(3, queued=30, running=20, kv_cache_tokens=CACHE_TOKENS, kv_cache_used_fraction=0.99)
    for n in range(200):
        fleet.send(prompt(n))
    assert len(fleet.endpoint(3).attempts) <= 3 + len(fleet.endpoint(0).attempts)


def test_long_replies_that_are_not_streamed_do_not_make_an_engine_seem_to_take_any_burst():
    fleet = Fleet(1)
    running = [fleet.reservation(chat(text(n))) for n in range(2)]
    for _ in range(20):
        fleet.advance(0.5)
        scrape(fleet)
    for n in range(100):
        fleet.send(prompt(n))
    assert len(fleet.running()) <= len(running) + 4


def test_a_flood_does_not_drain_into_a_prefillers_queue():
    specs = endpoints(1, **{"llm-d.ai/role": "prefill"}) + endpoints(1, 1, **{"llm-d.ai/role": "decode"})
    fleet = Fleet(specs, traffic={"prefill": {}})
    fleet.scrape(1)
    for n in range(100):
        fleet.send(prompt(n))
    for _ in range(10):
        fleet.scrape(0, queued=len(fleet.endpoint(0).attempts) - 1, running=1)
        fleet.scrape(1)
        fleet.advance(0.5)
    assert len(fleet.pool.queue) > 90


def test_requests_that_wait_for_one_endpoint_do_not_keep_others_from_theirs():
    fleet = Fleet(2)
    scrape(fleet)
    for number in range(2):
        for n in range(10):
            fleet.send(prompt(f"{number} {n}", subset=frozenset([address(number)])))
    for reservation in fleet.running():
        if reservation.endpoint is fleet.endpoint(1):
            reservation.release(OK)
    fleet.advance(0.2)
    assert fleet.endpoint(1).attempts


def test_a_hot_prefix_spreads_to_an_idle_endpoint_while_requests_wait():
    fleet = Fleet(2)
    scrape(fleet)
    shared = text("system", 80_000)
    for n in range(60):
        fleet.send(chat(shared + text(n), streamed=True, subset=frozenset([address(0)])))
    assert fleet.pool.queue
    assert fleet.reservation(chat(shared + text("free"), streamed=True)).endpoint is fleet.endpoint(1)


def test_nothing_waits_for_an_engine_that_gives_no_metrics():
    fleet = Fleet(1)
    assert all(fleet.send(prompt(n)).decision for n in range(50))


@pytest.mark.parametrize(("queued", "all_go"), [(0, True), (2, False)])
def test_an_engine_that_shows_no_queue_is_given_more_at_once(queued, all_go):
    fleet, flood = flooded()
    for _ in range(10):
        fleet.advance(0.5)
        scrape(fleet, queued)
    assert all(sent.decision for sent in flood) == all_go


@pytest.mark.parametrize("fields", [{"priority": 10}, {"tenant": "light"}])
def test_a_request_that_outranks_a_flood_does_not_wait_behind_it(fields):
    fleet, _ = flooded()
    [first, *_] = fleet.running()
    first.first_token()
    fleet.advance(0.3)
    assert isinstance(fleet.send(prompt("urgent", **fields)).decision, Reservation)


@pytest.mark.parametrize("fields", [{"priority": 10}, {"tenant": "second"}])
def test_a_second_flood_that_outranks_the_first_waits_in_the_picker_too(fields):
    fleet, _ = flooded()
    for n in range(50):
        fleet.send(prompt(f"second {n}", **fields))
    assert len(fleet.running()) <= 6


def test_a_small_request_of_a_lower_priority_does_not_slip_past_one_that_waits():
    fleet = Fleet(1)
    scrape(fleet)
    fleet.reservation(prompt("long", 100_000))
    high = fleet.send(prompt("high", 40_000, priority=5))
    low = fleet.send(prompt("low", 100))
    assert (waits_for(fleet, high), waits_for(fleet, low)) == (START, PRIORITY)
    assert fleet.send(prompt("equal", 100, priority=5)).decision


def test_senders_that_bypass_the_picker_do_not_starve_it():
    fleet = Fleet(1)
    fleet.scrape(0, queued=30, running=20, kv_cache_tokens=CACHE_TOKENS, kv_cache_used_fraction=0.99)
    assert all(fleet.send(prompt(n)).decision for n in range(30))


def test_a_request_with_an_objective_goes_before_those_that_have_waited_less_than_their_patience():
    fleet, _ = flooded()
    fleet.advance(1)
    scrape(fleet, queued=2)
    stated = fleet.send(prompt("stated", ttft_objective_s=5))
    assert fleet.pool.queue.standing(stated.submission).place == 1


@pytest.mark.parametrize("objective", [{"ttft_objective_s": 0.5}, {"tpot_objective_s": 0.02}])
@pytest.mark.parametrize("priority", [-1, 0])
def test_only_a_sheddable_request_is_refused_for_its_objective(objective, priority):
    fleet = Fleet(1)
    fleet.reservation(prompt("long", 100_000))
    sent = fleet.send(prompt(1, 2000, priority=priority, **objective))
    fleet.advance(0.6)
    assert sent.decision.reason is Reason.SATURATED if priority < 0 else isinstance(sent.decision, Reservation)


def test_a_request_leaves_its_cache_for_an_endpoint_that_can_meet_its_objective():
    def chosen(**objective):
        fleet = Fleet(2)
        home = frozenset([address(0)])
        fleet.serve(prompt(1, 20_000, subset=home, proxy_waits=False, max_output_tokens=1))
        fleet.advance(60)
        fleet.reservation(prompt(2, 30_000, subset=home))
        return fleet.reservation(prompt(1, 20_000, **objective)).endpoint.address

    assert (chosen(), chosen(ttft_objective_s=1)) == (address(0), address(1))


@pytest.mark.parametrize(("cache_use", "reason"), [(0.6, LULL), (0.1, None), (None, None)])
def test_a_long_prompt_waits_for_a_lull_only_if_the_engines_bear_out_that_they_are_busy(cache_use, reason):
    fleet = Fleet(1)
    for n in range(100):
        reservation = fleet.reservation(prompt(n, 2000))
        fleet.advance(0.055)
        reservation.first_token()
    scrape(fleet, kv_cache_used_fraction=cache_use)
    assert waits_for(fleet, fleet.send(prompt("long", 60_000))) == reason
    assert fleet.send(prompt("short", 100)).decision
    for hurry in {"timeout_s": 10}, {"ttft_objective_s": 10}:
        assert waits_for(fleet, fleet.send(prompt("hasty", 60_000, **hurry))) != LULL


def crowded(returning):
    """Five conversations fill the cache. They return every 15 s, or never."""
    fleet = Fleet(1)
    for turn in range(12):
        for user in range(5):
            scrape(fleet)
            reservation = fleet.reservation(prompt(user if returning else f"{turn} {user}", 78_000, proxy_waits=False))
            fleet.advance(reservation.choice.expected_ttft_s)
            reservation.first_token()
            fleet.advance(max(0, 3 - reservation.choice.expected_ttft_s))
            reservation.release(OK)
    scrape(fleet)
    return fleet


def start_newcomers(fleet, count):
    for n in range(count):
        reservation = fleet.reservation(prompt(f"new {n}", 78_000, proxy_waits=False))
        fleet.advance(0.8 * reservation.choice.expected_ttft_s)
        reservation.first_token()


@pytest.mark.parametrize(("returning", "reason"), [(True, TURN), (False, None)])
def test_newcomers_take_turns_in_a_cache_only_if_what_they_evict_would_return(returning, reason):
    fleet = crowded(returning)
    start_newcomers(fleet, 3)
    assert waits_for(fleet, fleet.send(prompt("next", 78_000))) == reason


@pytest.mark.parametrize("newcomers", [0, 1])
def test_no_request_waits_for_a_turn_in_a_pool_with_time_to_spare(newcomers):
    fleet = crowded(returning=True)
    start_newcomers(fleet, newcomers)
    assert fleet.send(prompt("new", 78_000)).decision


@pytest.mark.parametrize(
    ("tokens", "cache_tokens", "pause_s", "horizon_s"),
    [(70_000, 460_000, 12, 12), (2000, 32_000, 8, 0), (70_000, 460_000, 190, 0)],
    ids=["agents", "chat on a small cache", "pauses too long to bridge"],
)
def test_idle_blocks_are_kept_only_where_the_engine_then_finishes_more(tokens, cache_tokens, pause_s, horizon_s):
    usual = UsualRequest()
    usual.observe(tokens, 0)
    options = [Keeping(0, 0, 0), Keeping(pause_s, 0.9, pause_s)]
    assert best_horizon_s(options, usual, 300, cache_tokens, 25e-6) == horizon_s
