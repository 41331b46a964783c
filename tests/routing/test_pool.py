import logging
import random
from collections import Counter, deque

import pytest

from routing.model.health import Verdict
from routing.model.outcome import Outcome, Reason
from routing.policies.interface import Policy
from routing.scheduling.reservation import Reservation
from tests.support.routing import OK, AlwaysHolds, Fleet, address, chat, endpoints, text

LOAD_AWARE = ["Auto", "Scored", "LeastRequest"]
ALGORITHMS = [*LOAD_AWARE, "RoundRobin", "Random"]


def short(seed):
    return chat(text(seed, 300), streamed=True)


def fail(fleet, number, times=3):
    for _ in range(times):
        fleet.pool.health.judge(fleet.endpoint(number), Verdict.FAILED)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("seed", range(3))
def test_reservations_return_to_zero_however_requests_end(algorithm, seed):
    rng = random.Random(seed)
    limits = {"maxConcurrentRequests": 3, "maxQueueSize": 2}
    fleet, sent = Fleet(4, traffic={"algorithm": algorithm}, limits=limits), []
    for _ in range(600):
        sent.append(fleet.send(chat(text(rng.randrange(20), rng.randrange(9000)), tenant=rng.choice("ab"))))
        one, step = rng.choice(sent[-20:]), rng.randrange(8)
        if step == 0:
            fleet.update(endpoints(rng.randrange(5), first=rng.randrange(3)))
        elif step == 1:
            fleet.advance(rng.expovariate(0.2))
        elif not isinstance(one.decision, Reservation):
            one.cancel()
        elif step == 2:
            one.decision.served_by(address(rng.randrange(8)))
        elif step == 3:
            one.decision.first_token()
        else:
            one.decision.release(rng.choice([OK, Outcome(), Outcome(500, True)]))
    for one in sent:
        one.cancel()
        if isinstance(one.decision, Reservation):
            one.decision.release(OK)
    assert not any(one.decision.endpoint.attempts for one in sent if isinstance(one.decision, Reservation))
    pool = fleet.pool
    assert pool.bookings.count == 0
    assert (len(pool.queue), pool.queue.size_bytes, pool.queue.held_by_choice) == (0, 0, 0)


def test_no_timer_expires_a_live_request():
    fleet = Fleet(2, traffic={"algorithm": "LeastRequest"})
    busy = fleet.reservation().endpoint
    fleet.advance(3600)
    assert busy.address not in fleet.shares([chat()] * 20)


@pytest.mark.parametrize("algorithm", [*LOAD_AWARE, "RoundRobin"])
def test_a_burst_between_scrapes_spreads_evenly(algorithm):
    fleet = Fleet(4, traffic={"algorithm": algorithm}, queue={"maxWait": 0})
    shares = Counter(fleet.reservation(short(seed)).endpoint for seed in range(100))
    assert max(shares.values()) - min(shares.values()) <= 2


@pytest.mark.parametrize("algorithm", LOAD_AWARE)
def test_a_silent_endpoint_does_not_outrank_those_with_modest_load(algorithm):
    fleet = Fleet(4, traffic={"algorithm": algorithm})
    fleet.scrape(0)
    fleet.advance(60)
    fleet.scrape(1, running=2)
    fleet.scrape(2, running=4)
    assert fleet.reservation(short(1)).endpoint.address == address(1)


@pytest.mark.parametrize("algorithm", LOAD_AWARE)
def test_load_that_others_caused_is_respected(algorithm):
    fleet = Fleet(2, traffic={"algorithm": algorithm})
    fleet.scrape(0, queued=30, running=30)
    fleet.scrape(1)
    assert fleet.shares(map(short, range(20))) == {address(1): 20}


def test_a_metrics_outage_does_not_stop_traffic_under_flow_control():
    fleet = Fleet(1, queue={"flowControl": True})
    fleet.scrape(0, queued=50)
    held = fleet.send()
    assert held.decision is None
    fleet.advance(11)
    assert isinstance(held.decision, Reservation)


def test_the_next_turn_finds_its_endpoint_behind_a_long_shared_prefix():
    fleet = Fleet(4, queue={"maxWait": 0})
    firsts = [text(0, 100_000) + text(user, 20_000) for user in range(1, 9)]
    homes = [fleet.reservation(chat(first)) for first in firsts]
    for reservation in homes:
        reservation.release(OK)
    for first, home in zip(firsts, homes, strict=True):
        assert fleet.serve(chat(first + text(99, 500), len(first))).endpoint is home.endpoint


def test_a_large_pool_still_finds_the_one_holder():
    fleet = Fleet(1000)
    for seed in range(20):
        home = fleet.serve(chat(text(seed, 50_000))).endpoint
        assert fleet.serve(chat(text(seed, 50_000) + b"more")).endpoint is home


def test_a_hot_prefix_spreads():
    fleet = Fleet(8, queue={"maxWait": 0})
    shares = Counter()
    for seed in range(400):
        reservation = fleet.reservation(chat(text(0, 16_000) + text(seed + 1, 400), streamed=True))
        fleet.advance(0.03)
        reservation.first_token()
        shares[reservation.endpoint] += 1
    assert len(shares) == 8
    assert max(shares.values()) < 100


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_failing_endpoint_is_set_aside_probed_and_restored(algorithm):
    fleet = Fleet(2, traffic={"algorithm": algorithm})
    fail(fleet, 0)
    assert fleet.shares([chat()] * 30) == {address(1): 30}
    fleet.advance(1)
    assert fleet.shares([chat()] * 30)[address(0)] == 1
    fleet.pool.health.judge(fleet.endpoint(0), Verdict.SERVED)
    assert fleet.shares([chat()] * 60)[address(0)] > 10


def test_scattered_failures_set_nothing_aside():
    fleet = Fleet(2)
    for _ in range(5):
        fail(fleet, 0, times=2)
        fleet.pool.health.judge(fleet.endpoint(0), Verdict.SERVED)
    assert not fleet.endpoint(0).health.ejected


def test_a_busy_answer_lowers_preference_briefly():
    fleet = Fleet(2, traffic={"algorithm": "RoundRobin"})
    for _ in range(10):
        fleet.pool.health.judge(fleet.endpoint(0), Verdict.BUSY)
    assert fleet.shares([chat()] * 4) == {address(1): 4}
    fleet.advance(1)
    assert fleet.shares([chat()] * 4) == {address(0): 2, address(1): 2}


def tries_of_a_black_hole(verdict, algorithm, **settings):
    """Of 600 requests in ten minutes, those sent to an idle endpoint that always answers so, beside a loaded one."""
    fleet, tries = Fleet(2, traffic={"algorithm": algorithm, **settings}), 0
    for seed in range(600):
        fleet.scrape(0)
        fleet.scrape(1, running=5)
        reservation = fleet.reservation(chat(text(seed, 300), headers={"x-user": str(seed)}))
        tries += (is_hole := reservation.endpoint is fleet.endpoint(0))
        reservation.answered(verdict if is_hole else Verdict.SERVED)
        reservation.release(Outcome(503, True) if is_hole else OK)
        fleet.advance(1)
    return tries


@pytest.mark.parametrize("verdict", [Verdict.FAILED, Verdict.BUSY, Verdict.NOT_FOUND, Verdict.ABORTED])
@pytest.mark.parametrize("algorithm", ["RoundRobin", "ConsistentHash", *LOAD_AWARE])
def test_an_endpoint_that_serves_nothing_gets_only_a_trickle(verdict, algorithm):
    hashing = {"consistentHash": {"type": "Header", "headers": [{"name": "x-user"}]}}
    assert 10 < tries_of_a_black_hole(verdict, algorithm, **(hashing if algorithm == "ConsistentHash" else {})) < 50


def test_an_endpoint_that_was_long_busy_is_back_a_second_after_it_serves():
    fleet = Fleet(2, traffic={"algorithm": "RoundRobin"})
    for _ in range(10):
        fleet.advance(30)
        fleet.pool.health.judge(fleet.endpoint(0), Verdict.BUSY)
    fleet.pool.health.judge(fleet.endpoint(0), Verdict.SERVED)
    fleet.advance(1)
    assert len(fleet.shares([chat()] * 4)) == 2


def test_a_404_counts_only_against_its_own_model_and_path():
    fleet = Fleet(2, traffic={"algorithm": "RoundRobin"})
    for fields in {"model": "lora", "path": "/a"}, {"previous_response_id": "gone"}, {"model": ""}:
        fleet.serve(chat(subset=frozenset([address(0)]), **fields)).answered(Verdict.NOT_FOUND)
    assert fleet.shares([chat(model="lora", path="/a")] * 4) == {address(1): 4}
    for request in chat(model="lora", path="/b"), chat(path="/a"), chat(), chat(model=""):
        assert len(fleet.shares([request] * 4)) == 2


def test_a_few_404s_do_not_tell_against_an_endpoint_that_has_the_model():
    fleet, first = Fleet(2, traffic={"algorithm": "RoundRobin"}), frozenset([address(0)])
    for not_found_since_it_served, serving in (2, 2), (3, 1), (0, 2):
        for verdict in [Verdict.SERVED] + [Verdict.NOT_FOUND] * not_found_since_it_served:
            fleet.serve(chat(subset=first)).answered(verdict)
        assert len(fleet.shares([chat()] * 4)) == serving


@pytest.mark.parametrize("share_that_leaves", [0.2, 1])
def test_clients_that_leave_set_no_endpoint_aside(share_that_leaves):
    fleet, rng = Fleet(4), random.Random(1)
    for _ in range(1000):
        fleet.serve().answered(Verdict.ABORTED if rng.random() < share_that_leaves else Verdict.SERVED)
        assert not fleet.pool.health.troubled


def test_listing_models_neither_clears_failures_nor_uses_up_a_probe():
    fleet = Fleet(1)
    fail(fleet, 0)
    fleet.advance(1)
    fleet.serve(chat(bodyless=True)).answered(Verdict.SERVED)
    assert fleet.endpoint(0).health.ejected
    assert fleet.endpoint(0).health.accepts(fleet.now)


@pytest.mark.parametrize(("offered", "blamed"), [(1, []), (2, []), (3, [0, 1])])
def test_only_endpoints_that_the_proxy_was_told_to_try_first_are_blamed(offered, blamed):
    fleet = Fleet(4, policy=AlwaysHolds, queue={"maxWait": 0})
    for reservation in [fleet.reservation() for _ in range(3)]:
        reservation.offer(offered)
        reservation.served_by(address(2))
    assert [number for number in range(4) if fleet.endpoint(number).health.ejected] == blamed


class Broken(Policy):
    def fail(self, *details):
        raise RuntimeError

    choose = booked = moved = first_token = issued = released = started = ended = scraped = fail


def test_a_fault_in_an_observer_or_the_policy_strands_nothing(monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("routing"), "handlers", [])
    fleet = Fleet(2, [{"name": "*", "nominal": 5000}], Broken, limits={"maxConcurrentRequests": 1, "maxQueueSize": 1})
    fleet.router.observers.insert(0, Broken(fleet.pool))
    first, second, waits, leaves, refused = (fleet.send() for _ in range(5))
    leaves.cancel()
    first.decision.first_token()
    first.decision.release(OK)
    fleet.scrape(0)
    fleet.advance(1)
    second.decision.release(OK)
    waits.decision.release(Outcome(200, True, streamed_events=6000))
    assert (refused.decision.reason, fleet.pool.bookings.count) == (Reason.SATURATED, 0)
    assert fleet.send().decision.reason is Reason.QUOTA_EXCEEDED
    assert "Broken failed" in caplog.text


def test_setting_aside_never_empties_the_pool():
    fleet = Fleet(2)
    fail(fleet, 0)
    fleet.pool.reached(fleet.endpoint(1), False)
    assert sum(fleet.shares([chat()] * 10).values()) == 10


def test_a_new_endpoint_takes_a_rising_share():
    fleet = Fleet(4, traffic={"algorithm": "LeastRequest"})
    for _ in range(80):
        fleet.reservation()
    fleet.update(5)
    taken = []
    for _ in range(3):
        burst = [fleet.reservation() for _ in range(20)]
        taken.append(len(fleet.endpoint(4).attempts))
        for reservation in burst:
            reservation.release(OK)
        fleet.advance(15)
    assert taken[0] == 1
    assert 8 < taken[1] < 14
    assert taken[2] == 20


@pytest.mark.parametrize("algorithm", ["Auto", "Scored"])
def test_a_new_endpoint_is_neither_flooded_nor_starved_by_a_prefix_that_the_others_hold(algorithm):
    fleet, running = Fleet(4, traffic={"algorithm": algorithm}, queue={"maxWait": 0}), deque()

    def share_of_the_fifth(seconds):
        chosen = Counter()
        for _ in range(seconds * 10):
            running.append(
                reservation := fleet.reservation(chat(text(0, 16_000) + text(fleet.now, 400), streamed=True))
            )
            chosen[reservation.endpoint.address] += 1
            fleet.advance(0.1)
            reservation.first_token()
            if len(running) > 100:
                running.popleft().release(Outcome(200, True, streamed_events=300))
            for number, endpoint in enumerate(fleet.pool.endpoints.values()):
                fleet.scrape(number, running=len(endpoint.attempts), kv_cache_used_fraction=len(endpoint.attempts) / 50)
        return chosen[address(4)] / chosen.total()

    share_of_the_fifth(20)
    fleet.update(5)
    assert share_of_the_fifth(5) < 0.15
    share_of_the_fifth(30)
    assert 0.15 < share_of_the_fifth(10) < 0.25


def test_a_pool_of_new_endpoints_is_not_throttled():
    fleet = Fleet(2, traffic={"algorithm": "LeastRequest"})
    fleet.update(endpoints(2, first=5))
    assert sorted(Counter(fleet.reservation().endpoint for _ in range(40)).values()) == [20, 20]


def test_load_and_cache_are_credited_to_the_endpoint_that_served():
    fleet = Fleet(2)
    reservation = fleet.reservation(chat(text(1)))
    chosen, fallback = reservation.choice.ranked
    reservation.served_by(fallback.address)
    assert (len(chosen.attempts), len(fallback.attempts)) == (0, 1)
    assert fleet.pool.cache.held_bytes(fallback, reservation.ticket.blocks) == len(text(1))


def test_a_fallback_counts_its_prefill_once():
    def prices_after_a_burst(first_choice):
        fleet = Fleet(2, queue={"maxWait": 0})
        for seed in range(3):
            fleet.reservation(chat(text(seed, 300_000), subset=frozenset([address(first_choice)]))).served_by(
                address(1)
            )
        fleet.reservation(chat(b"running", subset=frozenset([address(0)])))
        return list(fleet.reservation(chat(text("next", 40_000))).choice.figures)

    assert prices_after_a_burst(first_choice=0) == prices_after_a_burst(first_choice=1)


def test_the_subset_is_kept_to_and_an_empty_one_is_refused():
    fleet = Fleet(4)
    assert set(fleet.shares([chat(subset=frozenset([address(1), "127.0.0.4", "10.9.9.9"]))] * 40)) == {
        address(1),
        address(3),
    }
    for subset in frozenset(), frozenset(["10.9.9.9:1"]):
        assert fleet.send(chat(subset=subset)).decision.reason is Reason.NO_ENDPOINTS


@pytest.mark.parametrize(
    ("counts", "restarted"), [([900, None, 10], True), ([900, 10], True), ([None, None, 10, 10], False)]
)
def test_a_restart_is_seen_though_the_counter_is_absent_until_a_request_has_finished(counts, restarted):
    fleet = Fleet(1)
    fleet.serve(chat(text(1)))
    for count in counts:
        fleet.scrape(0, prompt_tokens_total=count)
    assert (fleet.pool.cache.blocks == 0) == restarted


@pytest.mark.parametrize("verdict", [Verdict.NOT_FOUND, Verdict.BUSY])
def test_endpoints_that_were_passed_over_are_still_fallbacks(verdict):
    fleet = Fleet(3, traffic={"algorithm": "RoundRobin"})
    for _ in range(2):
        fleet.reservation().answered(verdict)
    reservation = fleet.reservation()
    assert len(reservation.choice.ranked) == 1
    assert sorted(endpoint.address for endpoint in reservation.offer(5).endpoints) == [address(n) for n in range(3)]
