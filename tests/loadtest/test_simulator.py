from collections import Counter

import pytest

from loadtest.engine.model import PROFILES, Profile
from loadtest.report.scoring import score
from loadtest.simulation.baselines import BASELINES, flow_control
from loadtest.simulation.gateway import Strategy
from loadtest.simulation.scenario import Change, Scenario
from loadtest.simulation.simulator import simulate
from loadtest.workloads.synthetic import BUILT_IN
from routing.policies.auto.policy import Auto
from routing.policy import Choice

AUTO = Strategy()


@pytest.fixture(autouse=True)
def routing_logs_no_error(caplog):
    yield
    assert not caplog.get_records("call")


def records(name, load, strategy=AUTO, until_s=40, **scenario):
    return simulate(BUILT_IN[name].workload(load).limited(until_s), Scenario(**scenario), strategy)


def agents(users, strategy=AUTO, **scenario):
    workload = BUILT_IN["agents"].workload(users, seconds=600)
    return score(workload, simulate(workload, Scenario(**scenario), strategy), Profile().cold_prefill_s)


def shares(sent, after_s):
    counts = Counter(record.endpoint for record in sent if record.sent_s > after_s)
    return [counts[f"endpoint-{number}:8000"] / counts.total() for number in range(5)]


@pytest.fixture(scope="module")
def thrashing():
    return agents(64, BASELINES["smg"])


def test_a_run_replays_from_its_seed():
    assert records("chat", 20) == records("chat", 20)


@pytest.mark.parametrize("strategy", [*BASELINES.values(), flow_control(3)], ids=[*BASELINES, "flow-control"])
def test_every_baseline_serves_a_light_load(strategy):
    sent = records("shared-prefix", 4, strategy, until_s=20)
    assert sent
    assert all(record.is_good(Profile().cold_prefill_s) for record in sent)


@pytest.mark.parametrize("name", ["go-epp", "llm-d", "lmetric", "smg", "vllm-router"])
def test_cache_aware_baselines_keep_agents_warm_while_there_is_room(name):
    assert agents(8, BASELINES[name]).cache_hit_fraction > 0.85


@pytest.mark.parametrize("scenario", [{}, {"streamed": False}, {"replicas": 4}], ids=str)
def test_auto_does_not_thrash_where_a_baseline_does(thrashing, scenario):
    result = agents(64, **scenario)
    assert thrashing.cache_hit_fraction < 0.2
    assert result.goodput > 2 * thrashing.goodput
    assert result.error_fraction == 0


def test_auto_finishes_as_much_as_a_baseline_when_engines_tell_nothing_of_their_cache(thrashing):
    assert agents(64, reports_cache=False).finished_per_s > 0.95 * thrashing.finished_per_s


def test_auto_keeps_agents_warm_on_engines_that_offload():
    assert agents(48, profile=Profile(offload_tokens=1_000_000)).cache_hit_fraction > 0.85


@pytest.mark.parametrize(("name", "load"), [("agents", 16), ("chat", 100), ("hot-prefix", 15), ("unique", 15)])
def test_a_fleet_with_room_holds_nothing(name, load):
    class NeverHolds(Auto):
        def choose(self, query):
            choice = super().choose(query)
            assert isinstance(choice, Choice)
            return choice

    assert records(name, load, Strategy(policy=NeverHolds), until_s=400 if name == "agents" else 40)


def test_equal_endpoints_share_alike_however_wrong_the_first_guess_of_speed():
    profile = PROFILES["70b-4xa100"]
    assert min(shares(records("unique", 3, until_s=200, profile=profile), 20)[:4]) > 0.15


def test_a_slowed_endpoint_gets_less():
    assert shares(records("unique", 10, until_s=60, changes=(Change(10, "slow", 0, 4),)), 30)[0] < 0.1


def test_a_killed_endpoint_fails_only_its_own_requests():
    sent = records("unique", 10, changes=(Change(20, "kill", 0),))
    assert {(record.endpoint, record.ended_s) for record in sent if record.error} == {("endpoint-0:8000", 20)}
    assert shares(sent, 20)[0] == 0


def test_an_added_endpoint_is_neither_flooded_nor_starved():
    sent = records("hot-prefix", 25, until_s=80, changes=(Change(20, "add"),))
    assert shares([record for record in sent if record.sent_s < 25], 20)[4] < 0.15
    assert 0.15 < shares(sent, 50)[4] < 0.25


def test_a_prompt_too_long_for_the_engine_is_an_error():
    errors = Counter(record.error for record in records("unique", 2, profile=Profile(kv_cache_tokens=3000)))
    assert set(errors) == {None, "too long for the engine"}
