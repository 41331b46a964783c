import json
import subprocess
from statistics import median

import pytest
from msgspec import structs

from loadtest.report.scoring import score
from loadtest.simulation.baselines import BASELINES
from loadtest.simulation.scenario import Scenario
from loadtest.studies.fleets import WORKLOADS, Fleet
from loadtest.studies.goals import never_worse
from loadtest.studies.sweep import Result
from loadtest.workloads.model import Workload
from tests.support.processes import EPP

SMALL = Fleet(0, 1, "unique", 30, endpoints=2, kv_cache_tokens=32_768, slowdown=8, times_knee=1, seconds=300)
NOTHING = score(Workload(users=[], scored_from_s=0, until_s=100), [], float)


def result(**rates):
    """For each policy, its goodput and its requests finished a second."""
    scores = {
        name: [structs.replace(NOTHING, goodput=good, finished_per_s=done)] for name, (good, done) in rates.items()
    }
    return Result(SMALL, 1, scores)


def test_fleets_cover_the_stated_ranges_and_a_seed_draws_the_same_ones():
    fleets = [Fleet.draw(1, number) for number in range(300)]
    assert fleets[7] == Fleet.draw(1, 7) != Fleet.draw(2, 7)
    assert {fleet.workload for fleet in fleets} == set(WORKLOADS)
    assert {fleet.max_pause_s for fleet in fleets if fleet.workload == "agents"} == {30, 600}
    ranges = {"endpoints": (2, 32), "slowdown": (1, 8), "kv_cache_tokens": (32_768, 2**20), "times_knee": (0.3, 3)}
    for name, (low, high) in ranges.items():
        values = [getattr(fleet, name) for fleet in fleets]
        assert low <= min(values) < 1.1 * low < median(values) < 0.9 * high < max(values) <= high


@pytest.mark.parametrize(("times_knee", "passes"), [(0.5, True), (2, False)])
def test_the_load_is_a_multiple_of_the_fleets_own_knee_however_slow_it_is(times_knee, passes):
    fleet = structs.replace(SMALL, times_knee=times_knee)
    load = fleet.find_load(Scenario())
    scored = fleet.score(load, Scenario(), BASELINES["lmetric"])
    assert (scored.good_fraction > 0.9) == passes
    assert scored.finished_per_s > 0
    assert structs.replace(fleet, slowdown=1).score(load, Scenario(), BASELINES["lmetric"]).good_fraction > 0.9


def test_each_figure_is_set_against_its_own_best_rival_unless_that_has_too_few_requests():
    gaps = result(ours=(1, 3), a=(2, 2), b=(1, 4)).gaps()
    assert [(gap.figure, gap.rival, gap.ratio) for gap in gaps] == [
        ("goodput", "a", 0.5),
        ("finished_per_s", "b", 0.75),
    ]
    assert result(ours=(0.01, 4), a=(0.1, 4)).worst_ratio == 1


@pytest.mark.parametrize(
    ("ratios", "missed"),
    [([1] * 97 + [0.9] * 3, [False, False]), ([1] * 96 + [0.9] * 4, [True, False]), ([1] * 99 + [0.8], [False, True])],
)
def test_never_worse_needs_nearly_all_fleets_close_and_none_far_behind(ratios, missed):
    verdicts = never_worse([result(ours=(ratio, 1), rival=(1, 1)) for ratio in ratios])
    assert [verdict.missed for verdict in verdicts] == missed


def test_the_command_names_the_fleet_on_which_a_poor_policy_falls_behind(tmp_path):
    (tmp_path / "tight.yaml").write_text("pools: [{name: p, limits: {maxConcurrentRequests: 1}}]")
    flags = ["--policy=tight.yaml", "--against=least-request", "--workloads=unique", "--fleets=1", "--json=r.json"]
    flags.append("--max-requests=1")  # The smallest fleet.
    ended = subprocess.run([*EPP, "simulate", "sweep", *flags], cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert ended.stdout.startswith("Simulated: tight.yaml against the best of least-request")
    assert "in 0 of 1 fleets" in ended.stdout
    assert any(line.split()[:2] == ["unique", "0"] for line in ended.stdout.splitlines())
    [fleet] = json.loads((tmp_path / "r.json").read_text())["fleets"]
    assert list(fleet["scores"]) == ["tight.yaml", "least-request"]
