"""What Auto's waits achieve, in short simulations. `python -m loadtest.targets` has the full goals."""

from pathlib import Path

import pytest

from loadtest.engine.model import Profile
from loadtest.report.scoring import score
from loadtest.simulation.baselines import BASELINES
from loadtest.simulation.gateway import Strategy
from loadtest.simulation.scenario import Scenario
from loadtest.simulation.simulator import simulate
from loadtest.studies.cases import Case, Simulations
from loadtest.studies.fleets import Fleet
from loadtest.workloads.traffic import Traffic

SIMULATIONS = Simulations(Path(), "8b-h100")


@pytest.mark.parametrize("mix", ["priority", "tenants"])
def test_a_flood_delays_no_request_that_outranks_it(mix):
    case = Case(mix, 1, seconds=120)
    auto = SIMULATIONS.run(case, "auto", 11).classes
    plain = SIMULATIONS.run(case, "least-request", 11).classes
    assert (auto["interactive"].ttft_met_fraction, plain["interactive"].ttft_met_fraction) == (1, 0)
    assert auto["batch"].finished_per_s > 0.9 * plain["batch"].finished_per_s


def test_past_capacity_the_sheddable_requests_that_are_admitted_meet_their_objective():
    result = SIMULATIONS.run(Case("objectives", 2, seconds=60), "auto", 11).score
    assert result.admitted_good_fraction > 0.95
    assert result.goodput > 15


def test_at_three_times_capacity_conversations_take_turns_and_nobody_starves():
    case = Case("agents", 40, endpoints=2, seconds=1200)
    auto = SIMULATIONS.run(case, "auto", 11).score
    plain = SIMULATIONS.run(case, "least-request", 11).score
    assert auto.finished_per_s > 1.2 * plain.finished_per_s
    assert auto.good_fraction > 0.4 > 4 * plain.good_fraction
    assert auto.p99_ttft_s < 3 * plain.p99_ttft_s
    assert auto.worst_tenth_turns > 0.8 * plain.worst_tenth_turns
    assert auto.error_fraction == 0


def test_chat_on_a_small_cache_finishes_as_much_as_under_least_request():
    workload = Traffic(workload="chat", duration=100).build(150, 11).clipped(24_576, 8192)
    scenario = Scenario(profile=Profile(kv_cache_tokens=32_768))
    auto, plain = (
        score(workload, simulate(workload, scenario, strategy), scenario.profile.cold_prefill_s)
        for strategy in (Strategy(), BASELINES["least-request"])
    )
    assert auto.goodput > 0.95 * plain.goodput
    assert auto.finished_per_s > 0.95 * plain.finished_per_s


@pytest.mark.parametrize(
    ("workload", "endpoints", "cache_tokens", "load", "seconds", "rival"),
    [
        ("shared-prefix", 8, 51_200, 20, 40, "go-epp"),
        ("batch", 6, 447_488, 135, 100, "llm-d"),
    ],
    ids=["prompts fill the cache", "every reply would be slow"],
)
def test_just_past_the_knee_it_does_as_well_as_the_best_rival(workload, endpoints, cache_tokens, load, seconds, rival):
    fleet = Fleet(0, 11, workload, 30, endpoints, cache_tokens, slowdown=1, times_knee=1, seconds=seconds)
    auto, plain = (fleet.score(load, Scenario(), strategy) for strategy in (Strategy(), BASELINES[rival]))
    assert auto.goodput > 0.95 * plain.goodput > 0
    assert auto.finished_per_s > 0.95 * plain.finished_per_s
