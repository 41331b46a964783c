from collections import Counter
from typing import get_args

import msgspec
import pytest

from routing.config.scored import Picker, Scorer
from routing.model.outcome import Reason
from routing.policies.scored.policy import PICKERS
from routing.policies.scored.scorers import SCORERS
from tests.support.routing import OK, Fleet, address, chat, text


def scored(specs=3, **settings):
    return Fleet(specs, traffic={"algorithm": "Scored", "scored": settings})


def scores(fleet, request=None, column="score"):
    """By endpoint number."""
    choice = fleet.serve(request).choice
    rows = dict(zip(choice.ranked, choice.figures, strict=True))
    return pytest.approx([rows[endpoint][choice.columns.index(column)] for endpoint in fleet.pool.endpoints.values()])


def on(fleet, number, prompt=b""):
    return fleet.reservation(chat(prompt, subset=frozenset([address(number)])))


def test_every_scorer_and_picker_that_can_be_named_exists():
    assert (set(SCORERS), set(PICKERS)) == (set(get_args(Scorer)), set(get_args(Picker)))


def test_the_default_is_queue_2_kv_cache_2_prefix_3():
    fleet = Fleet(3, traffic={"algorithm": "Scored"})
    on(fleet, 2, text(1, 2048)).release(OK)
    for number, (queued, use) in enumerate([(0, 0.9), (2, 0.5), (8, 0.1)]):
        fleet.scrape(number, queued, 1, kv_cache_used_fraction=use)
    assert scores(fleet, chat(text(1, 2048) + text(2, 2048))) == [2 + 0.2, 1.5 + 1, 0 + 1.8 + 1.5]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"weights": {"queue": 1}}, [1, 0.75, 0]),
        ({"weights": {"runningRequests": 1}}, [0, 0.5, 1]),
        ({"weights": {"loadAware": 1}, "fullQueue": 8}, [0.5, 0.25, 0]),
    ],
)
def test_scores_of_scraped_counts(settings, expected):
    fleet = scored(**settings)
    for number, (queued, running) in enumerate([(0, 30), (4, 20), (16, 10)]):
        fleet.scrape(number, queued, running)
    assert scores(fleet) == expected


def test_active_requests_score_full_when_idle_and_fall_towards_the_busiest():
    fleet = scored(weights={"activeRequests": 1}, idleRequests=1, maxBusyScore=0.5)
    for number in 0, 1, 1, 2, 2, 2, 2:
        on(fleet, number)
    assert scores(fleet) == [1, 0.25, 0]


def test_token_load_counts_uncached_prompts_until_their_first_token():
    fleet = scored(weights={"tokenLoad": 1}, fullTokens=4096)
    on(fleet, 0, text(1))
    on(fleet, 1, text(2)).first_token()
    assert scores(fleet, chat(text(2))) == [0.5, 1, 0.75]


def test_pending_bytes_return_to_zero_however_a_request_ends():
    fleet = scored()
    reservations = [on(fleet, 0, text(seed)) for seed in range(4)]
    reservations[0].first_token()
    reservations[1].served_by(address(1))
    reservations[2].first_token()
    reservations[2].served_by(address(2))
    assert [endpoint.pending_bytes for endpoint in fleet.pool.endpoints.values()] == [4096, 4096, 0]
    for reservation in reservations:
        reservation.release(OK)
    assert [endpoint.pending_bytes for endpoint in fleet.pool.endpoints.values()] == [0, 0, 0]


def test_match_length_weight_favours_long_matches():
    fleet = scored(weights={"prefix": 1}, matchLengthWeight=0.5, matchLengthScaleTokens=2048)
    on(fleet, 0, text(1)).release(OK)
    assert scores(fleet, chat(text(1))) == [0.5 + 0.5 * 0.5**2, 0, 0]


def test_lora_prefers_a_loaded_adapter_then_room_then_a_waiting_one():
    fleet = scored(5, weights={"lora": 1})
    fleet.scrape(0, running_adapters={"sql"}, max_adapters=1)
    fleet.scrape(1, running_adapters={"other"}, max_adapters=2)
    fleet.scrape(2, running_adapters={"other"}, waiting_adapters={"sql"}, max_adapters=2)
    fleet.scrape(3, running_adapters={"other"}, max_adapters=1)
    assert scores(fleet, chat(model="sql")) == [1, 0.8, 0.6, 0, 0]


def test_a_large_pool_still_finds_the_one_endpoint_with_the_adapter():
    fleet = scored(200, weights={"lora": 1})
    fleet.scrape(77, running_adapters={"sql"})
    assert fleet.shares([chat(model="sql")] * 10) == {address(77): 10}


def test_cold_prompts_take_turns_and_warm_ones_use_no_turn():
    fleet = scored(weights={"coldSpread": 1})
    first = [fleet.serve(chat(text(seed))).endpoint for seed in range(3)]
    assert scores(fleet, chat(text(0))) == [0.5] * 3
    assert len(set(first)) == 3
    assert [fleet.serve(chat(text(seed))).endpoint for seed in range(3, 6)] == first


def test_a_session_token_brings_the_client_back_and_names_no_address():
    fleet = scored(50, weights={"session": 1})
    first = fleet.serve()
    [(header, token)] = first.response_headers()
    assert (header, first.endpoint.host in token) == ("x-session-token", False)
    assert fleet.shares([chat(headers={header: token})] * 10) == {first.endpoint.address: 10}


def test_a_session_id_stays_on_the_endpoint_that_served_it():
    fleet = scored(8, weights={"session": 1}, session={"header": "X-User", "carries": "Id"})
    reservation = fleet.reservation(chat(headers={"x-user": "a"}))
    served = reservation.choice.ranked[1].address
    reservation.served_by(served)
    assert fleet.shares([chat(headers={"x-user": "a"})] * 10) == {served: 10}
    assert len(fleet.shares([chat()] * 30)) > 4


def test_a_burst_between_scrapes_spreads_evenly():
    fleet = scored(4)
    for number in range(4):
        fleet.scrape(number, kv_cache_used_fraction=0.1 * number)
    assert set(Counter(fleet.reservation(chat(text(seed))).endpoint for seed in range(100)).values()) <= {24, 25, 26}


def test_prompts_booked_since_the_scrape_count_as_kv_cache_use():
    fleet = scored(2, weights={"kvCache": 1})
    for number in range(2):
        fleet.scrape(number, kv_cache_used_fraction=0.25, kv_cache_tokens=4096)
    on(fleet, 0, text(1))
    assert scores(fleet) == [0.5, 0.75]


def test_a_silent_endpoint_never_outranks_one_that_reports():
    fleet = scored(4)
    fleet.scrape(0, kv_cache_used_fraction=0)
    fleet.advance(60)
    fleet.scrape(2, queued=3, kv_cache_used_fraction=0.5)
    fleet.scrape(3, queued=5, kv_cache_used_fraction=0.75)
    assert scores(fleet) == [0.5, 0.5, 3, 0.5]


def test_with_no_metrics_at_all_the_pickers_own_reservations_spread_the_load():
    fleet, reservations = scored(4), []
    for _ in range(40):
        reservations.append(fleet.reservation())
        reservations[-1].first_token()
    assert set(Counter(reservation.endpoint for reservation in reservations).values()) == {10}


def test_a_hot_prefix_keeps_its_endpoint_when_quiet_and_spreads_when_busy():
    fleet = scored(8)
    prompts = [chat(text(0, 16_000) + text(seed, 200)) for seed in range(1, 121)]
    assert len(fleet.shares(prompts[:20])) == 1
    shares = Counter(fleet.reservation(prompt).endpoint for prompt in prompts[20:])
    assert len(shares) >= 4
    assert max(shares.values()) <= 25


def test_prefix_affinity_keeps_holders_until_their_backlog_costs_too_much():
    affinity = {"type": "PrefixAffinity", "maxPenalty": "1s", "prefillTokensPerSecond": 1500}
    fleet = scored(weights={"activeRequests": 1}, filters=[affinity])
    on(fleet, 0, text(1))
    kept = fleet.serve(chat(text(1)))
    assert kept.choice.ranked == [fleet.endpoint(0)]
    assert [(step.why, step.after) for step in kept.choice.narrowed] == [
        ("left out by the PrefixAffinity filter", [fleet.endpoint(0)])
    ]
    on(fleet, 0, text(2))
    assert fleet.serve(chat(text(1))).endpoint is not fleet.endpoint(0)


def test_limits_leave_out_full_endpoints_and_refuse_only_when_told_to():
    limit = {"type": "Below", "queuedRequests": 5}
    lenient, strict = scored(2, filters=[limit]), scored(2, filters=[limit | {"ifNone": "Refuse"}])
    for fleet in lenient, strict:
        fleet.scrape(0, queued=5)
        fleet.scrape(1, queued=4)
        assert fleet.reservation().choice.ranked == [fleet.endpoint(1)]
    assert len(lenient.reservation().choice.ranked) == 2
    assert strict.send().decision.reason is Reason.SATURATED


@pytest.mark.parametrize(
    ("picker", "expected"),
    [("MaxScore", [1, 0, 0]), ("WeightedRandom", [0.75, 0.25, 0]), ("Random", [1 / 3] * 3)],
)
def test_pickers_share_requests_by_score(picker, expected):
    fleet = scored(weights={"kvCache": 1}, picker=picker)
    for number, use in enumerate([0.25, 0.75, 1]):
        fleet.scrape(number, running=1, kv_cache_used_fraction=use)
    shares = fleet.shares([chat()] * 2000)
    assert [shares[address(number)] / 2000 for number in range(3)] == pytest.approx(expected, abs=0.04)


def test_weights_without_the_algorithm_are_refused():
    with pytest.raises(msgspec.ValidationError, match="needs `algorithm: Scored`"):
        Fleet(traffic={"scored": {"weights": {"queue": 1}}})


def test_a_large_pool_refuses_nothing_while_one_endpoint_is_below_the_limits():
    fleet = scored(100, filters=[{"type": "Below", "activeRequests": 1, "ifNone": "Refuse"}])
    assert len({fleet.reservation(chat(b"")).endpoint for _ in range(100)}) == 100
