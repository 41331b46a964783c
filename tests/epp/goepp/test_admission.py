"""Admitters, identity, fairness and ordering: what each plugin does to who is served."""

import pytest

from routing.model.outcome import Outcome, Refusal, Usage
from tests.support import extproc
from tests.support.go_configs import go_config, one_at_a_time, plugin
from tests.support.routing import OK, chat

TTFT_MS = "x-llm-d-slo-ttft-ms"
FAIRNESS_ID = "x-llm-d-inference-fairness-id"


def share_shed(fleet, objective):
    decisions = []
    for _ in range(1000):
        decisions.append(decision := fleet.send(chat(objective=objective)).decision)
        if not isinstance(decision, Refusal):
            decision.release(OK)
    return sum(isinstance(decision, Refusal) for decision in decisions) / len(decisions)


@pytest.mark.parametrize(
    ("parameters", "load", "expected"),
    [
        ({}, {}, 0),
        ({}, {"queued": 1}, 300 * 0.2**5),
        ({}, {"kv_cache_used_fraction": 0.24}, 300 * 0.3**5),
        ({}, {"queued": 2}, 1),
        ({"queueDepthThreshold": 8, "power": 2, "k": 2}, {"queued": 4}, 0.5),
        ({"kvCacheUtilThreshold": 1, "power": 1, "k": 1}, {"kv_cache_used_fraction": 0.4}, 0.4),
    ],
)
def test_the_probabilistic_admitter_sheds_negative_priorities_more_as_the_pool_fills(
    desk_for, parameters, load, expected
):
    fleet = desk_for(go_config(plugin("probabilistic-admitter", **parameters)), 1).fleet
    fleet.scrape(0, running=1, **load)
    assert share_shed(fleet, "batch") == pytest.approx(expected, abs=0.04)
    assert share_shed(fleet, None) == 0


def test_a_request_that_waits_is_drawn_for_shedding_only_once(desk_for):
    config = go_config(plugin("probabilistic-admitter", kvCacheUtilThreshold=1, queueDepthThreshold=99, power=1, k=1))
    fleet = desk_for(config, 1, limits={"maxConcurrentRequests": 1, "maxQueueSize": 100}).fleet
    fleet.reservation()
    fleet.scrape(0, running=1, kv_cache_used_fraction=0.5)
    waiting = [sent for sent in (fleet.send(chat(objective="batch")) for _ in range(40)) if not sent.decision]
    fleet.advance(5)
    assert 10 < len(waiting) < 30
    assert not any(sent.decision for sent in waiting)


@pytest.mark.parametrize(
    ("headers", "tenant"),
    [
        ({}, "default-flow"),
        ({"x-claude-code-session-id": "a", "x-session-affinity": "b"}, "a"),
        ({"x-session-affinity": "b", "session-id": "c"}, "b"),
        ({"session_id": "d"}, "d"),
        ({"x-agent": "e", "x-claude-code-session-id": "a"}, "e"),
        ({FAIRNESS_ID: "team", "x-agent": "e"}, "team"),
    ],
)
def test_agent_identity_names_the_tenant_of_a_request_that_has_no_fairness_id(desk_for, headers, tenant):
    desk = desk_for(go_config(plugin("agent-identity", additionalSessionHeaders=["X-Agent"])))
    [reply, *_] = desk.post(headers=headers).replies
    assert desk.reservations[0].record.tenant == tenant
    assert set(reply.removed) <= {FAIRNESS_ID}


def order_served(desk, headers_of):
    """Queues a request for each name behind one that runs, and then lets them all through."""
    first = len(desk.reservations)
    desk.post()
    for name, headers in headers_of.items():
        desk.post(extproc.chat_body(), headers=headers | {"x-request-id": name})
        desk.fleet.advance(0.01)
    for _ in range(len(headers_of) + 1):
        desk.reservations[-1].release(OK)
        desk.fleet.advance(0.1)
    return [reservation.record.id for reservation in desk.reservations[first + 1 :]]


@pytest.mark.parametrize(("identity", "place"), [([], 3), (["agent-identity"], 1)])
def test_with_agent_identity_one_agents_burst_does_not_hold_up_another(desk_for, identity, place):
    fair = "round-robin-fairness-policy"
    desk = desk_for(one_at_a_time(fair, *identity, fairnessPolicyRef=fair), 1)
    sessions = {name: {"session-id": name[0]} for name in ("a1", "a2", "a3", "b1")}
    assert order_served(desk, sessions).index("b1") == place


DEADLINES = {"none": {}, "late": {TTFT_MS: "50000"}, "bad": {TTFT_MS: "soon"}, "early": {TTFT_MS: "20000"}}


@pytest.mark.parametrize(
    ("policy", "expected"),
    [("slo-deadline-ordering-policy", ["early", "late", "none", "bad"]), ("edf-ordering-policy", list(DEADLINES))],
)
def test_an_ordering_policy_orders_its_band(desk_for, policy, expected):
    assert order_served(desk_for(one_at_a_time(policy, orderingPolicyRef=policy), 1), DEADLINES) == expected


def test_a_deadline_moves_no_request_forward_in_a_band_that_goes_by_arrival(desk_for):
    policy = "slo-deadline-ordering-policy"
    config = one_at_a_time(policy, orderingPolicyRef=policy)
    config["flowControl"]["priorityBands"] = [{"priority": 0}]
    assert order_served(desk_for(config, 1), DEADLINES) == list(DEADLINES)


@pytest.mark.parametrize(
    ("parameters", "pause_s", "expected"),
    [
        ({}, 0, "cba"),
        ({}, 60, "cab"),  # A half-life leaves less of a's service than b has had since.
        ({"lasHalfLifeSeconds": 0}, 60, "cba"),
        ({"lasWeightService": 0.1, "lasWeightHeadWait": 0.9}, 0, "abc"),
    ],
)
def test_program_aware_fairness_serves_first_the_agent_that_has_lately_had_least(
    desk_for, parameters, pause_s, expected
):
    policy = plugin("program-aware-fairness", **parameters)
    desk = desk_for(one_at_a_time("agent-identity", policy, fairnessPolicyRef=policy["type"]), 1)
    agents = {agent: {"x-claude-code-session-id": agent} for agent in "abc"}
    # A token of output counts twice, so a has had the most.
    for agent, usage, then_s in ("a", Usage(10_000, 40_000), pause_s), ("b", Usage(60_000, 0), 0):
        desk.post(headers=agents[agent])
        desk.reservations[-1].release(Outcome(200, complete=True, usage=usage))
        desk.fleet.advance(then_s)
    assert "".join(order_served(desk, agents)) == expected
