"""The latency predictor's scorer, filters and admitter: what each does to picks."""

import pytest

from routing.config.schema import to_plain
from routing.model.outcome import Reason
from routing.scheduling.reservation import Reservation
from tests.support.go_configs import go_config, plugin
from tests.support.routing import OK, address, chat, text

# Until it has timed one, the picker takes a prompt of this size to need about a quarter of a second.
LONG = 40_000
STREAMING = plugin("predicted-latency-producer", streamingMode=True)


def load(fleet, *counts):
    """Gives each endpoint so many long prompts to compute."""
    return [
        [
            fleet.reservation(chat(text(f"{number} {n}", LONG), streamed=True, subset=frozenset([address(number)])))
            for n in range(count)
        ]
        for number, count in enumerate(counts)
    ]


def probe(fleet, prompt=b"Hello", **fields):
    return fleet.serve(chat(prompt, streamed=True, **fields)).choice


def numbers(fleet, endpoints):
    return [list(fleet.pool.endpoints.values()).index(endpoint) for endpoint in endpoints]


@pytest.mark.parametrize(
    ("parameters", "ttft_s", "best"),
    [
        ({}, None, 1),
        ({}, 60, 0),  # All meet it, so the fullest is filled first.
        ({}, 1.5, 2),
        ({}, 0.01, 1),  # None meets it.
        ({"headroomSelectionStrategy": "most"}, 60, 1),
        ({"headroomSelectionStrategy": "most"}, 0.01, 1),
    ],
)
def test_the_scorer_takes_the_soonest_or_the_fullest_that_meets_the_objective(desk_for, parameters, ttft_s, best):
    fleet = desk_for(go_config(STREAMING, plugin("latency-scorer", **parameters)), 3).fleet
    load(fleet, 9, 1, 3)
    assert probe(fleet, ttft_objective_s=ttft_s).ranked[0] is fleet.endpoint(best)


def test_an_idle_endpoint_is_the_only_one_that_scores_when_none_meets_the_objective(desk_for):
    fleet = desk_for(go_config(STREAMING, "latency-scorer", "weighted-random-picker"), 3).fleet
    load(fleet, 1, 0, 2)
    assert {probe(fleet).ranked[0] for _ in range(20)} == {fleet.endpoint(1)}


def test_the_predictions_follow_each_endpoints_measured_speed(desk_for):
    fleet = desk_for(go_config(STREAMING, "latency-scorer"), 2).fleet
    for seed in range(12):
        slow = seed % 2 == 0
        reservation = fleet.reservation(
            chat(text(seed, LONG), streamed=True, subset=frozenset([address(int(not slow))]))
        )
        fleet.advance(2.5 if slow else 0.25)
        reservation.first_token()
        reservation.release(OK)
    load(fleet, 1, 2)
    assert probe(fleet).ranked[0] is fleet.endpoint(1)


@pytest.mark.parametrize(("weights", "best"), [({}, 1), ({"ttftWeight": 1, "tpotWeight": 4}, 0)])
def test_the_weights_trade_a_wait_for_prefill_against_a_crowded_batch(desk_for, weights, best):
    fleet = desk_for(go_config(STREAMING, plugin("latency-scorer", **weights)), 2).fleet
    _, decoding = load(fleet, 1, 8)
    fleet.advance(2)
    for reservation in decoding:
        reservation.first_token()
    load(fleet, 1, 0)
    assert probe(fleet).ranked[0] is fleet.endpoint(best)


@pytest.mark.parametrize(
    ("exploration", "ttft_s", "kept"), [(0, 1.5, {1, 2}), (1, 1.5, {0}), (0, 0.01, {0, 1, 2}), (0, None, {0, 1, 2})]
)
def test_the_tier_filter_keeps_those_that_meet_the_objective(desk_for, exploration, ttft_s, kept):
    fleet = desk_for(go_config(STREAMING, plugin("slo-headroom-tier-filter", epsilonExploreNeg=exploration)), 3).fleet
    load(fleet, 9, 1, 3)
    assert set(numbers(fleet, probe(fleet, ttft_objective_s=ttft_s).ranked)) == kept


@pytest.mark.parametrize(("streaming", "kept"), [(True, {1}), (False, {0, 1})])
def test_an_endpoint_must_also_keep_the_pace_that_its_running_requests_asked_for(desk_for, streaming, kept):
    producer = plugin("predicted-latency-producer", streamingMode=streaming)
    fleet = desk_for(go_config(producer, plugin("slo-headroom-tier-filter", epsilonExploreNeg=0)), 2).fleet
    fleet.reservation(chat(b"Quick", tpot_objective_s=0.0001, subset=frozenset([address(0)])))
    assert set(numbers(fleet, probe(fleet, tpot_objective_s=1).ranked)) == kept


@pytest.mark.parametrize(("backlog", "kept"), [(2, {0}), (12, {0, 1})])
def test_the_affinity_filter_lets_go_when_the_holder_is_predicted_to_be_too_late(desk_for, backlog, kept):
    # By this throughput no backlog would be too long.
    affinity = plugin(
        "prefix-cache-affinity-filter", ttftSource="latencyPredictor", maxTTFTPenaltyMs=1500, peakPrefillThroughput=1e9
    )
    fleet = desk_for(go_config(STREAMING, affinity), 2).fleet
    fleet.serve(chat(text(0), streamed=True, subset=frozenset([address(0)])))
    load(fleet, backlog, 0)
    assert set(numbers(fleet, probe(fleet, text(0)).ranked)) == kept


@pytest.mark.parametrize("algorithm", ["Scored", "LeastRequest"])
@pytest.mark.parametrize(
    ("request_fields", "scrape", "is_shed"),
    [
        ({}, {}, True),
        ({"ttft_objective_s": 60}, {}, False),
        ({"ttft_objective_s": None}, {}, False),
        ({"objective": None}, {}, False),
        ({}, {"running": 0}, False),
        ({}, {"kv_cache_used_fraction": 0.01}, False),
    ],
)
def test_the_admitter_sheds_only_a_low_priority_that_busy_endpoints_would_all_fail(
    desk_for, algorithm, request_fields, scrape, is_shed
):
    desk = desk_for(go_config(STREAMING, "latency-slo-admitter"), 2)
    fleet = desk.fleet
    fleet.update(traffic=to_plain(desk.config.pools[0].traffic) | {"algorithm": algorithm, "scored": None})
    load(fleet, 4, 4)
    fleet.scrape(0, running=4, kv_cache_used_fraction=0.3)
    fleet.scrape(1, **{"running": 4, "kv_cache_used_fraction": 0.3} | scrape)
    decision = fleet.send(chat(b"Hello", **{"objective": "batch", "ttft_objective_s": 0.3} | request_fields)).decision
    assert decision.reason is Reason.SATURATED if is_shed else isinstance(decision, Reservation)


@pytest.mark.parametrize(("streaming", "is_shed"), [(True, False), (False, True)])
def test_without_streaming_mode_the_objective_is_for_the_whole_reply(desk_for, streaming, is_shed):
    fleet = desk_for(
        go_config(plugin("predicted-latency-producer", streamingMode=streaming), "latency-slo-admitter"), 1
    ).fleet
    fleet.scrape(0, running=1, kv_cache_used_fraction=0.3)
    sent = fleet.send(chat(b"Hello", objective="batch", ttft_objective_s=0.1))
    assert isinstance(sent.decision, Reservation) != is_shed
