import json

import pytest
from msgspec import structs

from epp.common.errors import ConfigError
from loadtest import targets
from loadtest.report.model import Row, Run
from loadtest.report.scoring import score
from loadtest.studies import goals
from loadtest.studies.cases import TRACES, Case, Simulations
from loadtest.studies.saved import Saved
from loadtest.targets import Study
from loadtest.workloads.model import Workload

NOTHING_ANSWERED = score(Workload(users=[], scored_from_s=0, until_s=100), [], float)


def table(figures_of, engine="8b-h100"):
    """The cells after each case and measure, where `figures_of(case, policy, seed)` stands for the simulator."""
    study = Study(engine, lambda *run: structs.replace(NOTHING_ANSWERED, **figures_of(*run)))
    rows = [[cell.strip() for cell in str(row).split("|")[1:-1]] for row in study.rows()]
    return {(case, measure): cells for case, measure, *cells in rows}


def test_auto_is_set_against_whichever_baseline_is_best_on_each_measure():
    special = {
        "auto": {"goodput": 6, "mean_ttft_s": 2.2},
        "dynamo": {"goodput": 2, "mean_ttft_s": 9},
        "smg-large-index": {"goodput": 1, "mean_ttft_s": 2},
        "flow-control-5": {"goodput": 4},
    }
    rows = table(lambda case, policy, seed: special.get(policy, {"goodput": 1, "mean_ttft_s": 9}))
    assert rows["agent_sessions 32", "goodput"] == ["6", "4", "flow-control-5", "1.50", "≥ 2 MISSED"]
    assert rows["conversation 8", "goodput"] == ["6", "2", "dynamo", "3.00", "≥ 2 holds"]
    assert rows["unique 20", "mean TTFT"] == ["2.2", "2", "smg-large-index", "1.10", "≤ 1.05 MISSED"]


def test_a_baseline_that_is_unlucky_on_the_first_seed_can_still_be_the_best():
    def figures(case, policy, seed):
        return {"goodput": {"lmetric": 4, "smg": 3 if seed == 1 else 6, "llm-d": 0 if seed == 1 else 9}.get(policy, 1)}

    rows = table(figures)
    assert rows["unique 20", "goodput"][1:3] == ["5", "smg"]
    assert rows["agent_sessions 16", "goodput"][1:3] == ["6", "llm-d"]


@pytest.mark.parametrize("baselines", [{}, {"goodput": 1, "mean_ttft_s": 1, "p99_ttft_s": 1, "mean_latency_s": 1}])
def test_answering_nothing_meets_no_target(baselines):
    rows = table(lambda case, policy, seed: {} if policy.startswith("auto") else baselines)
    assert {verdict.split()[-1] for *_, verdict in rows.values() if verdict} == {"MISSED"}


def test_capacity_is_searched_for_upwards_and_downwards_from_the_engines_own_knee():
    def figures(case, policy, seed):
        return {"good_fraction": 1 - 0.1 * case.load / {"auto": 1.5, "llm-d": 0.8}.get(policy, 0.5)}

    assert table(figures, "70b-4xa100")["conversation", "capacity"][:3] == ["1.5", "0.8", "llm-d"]


@pytest.fixture
def traces(tmp_path):
    for name in TRACES:
        line = {"timestamp": 0, "input_length": 512, "output_length": 5, "hash_ids": [1]}
        (tmp_path / name).write_text("\n".join(json.dumps(line | {"timestamp": 1000 * n}) for n in range(20)))
    return tmp_path


def test_a_cases_trouble_reaches_the_simulator(traces):
    calm, mixed, dying = (
        Simulations(traces, "8b-h100").run(Case("unique", 3, trouble), "round-robin", 1).score
        for trouble in ("", "mixed speeds", "one dies")
    )
    assert mixed.mean_token_s > 1.3 * calm.mean_token_s
    assert (calm.errors, list(dying.errors)) == ({}, ["endpoint died"])


def test_baselines_are_saved_for_the_next_run_and_auto_never_is(traces, tmp_path):
    def requests(policy, seed=1):
        simulations = Simulations(traces, "8b-h100", Saved(tmp_path))
        return simulations.run(Case("conversation.jsonl", 1), policy, seed).score.requests

    assert requests("smg") == requests("auto") == 18
    [saved] = tmp_path.glob("*.json")
    saved.write_text(saved.read_text().replace('"requests":18', '"requests":7'))
    assert (requests("smg"), requests("smg", seed=2), requests("llm-d")) == (7, 18, 18)


def test_a_missing_trace_is_named_before_anything_runs(traces, capsys):
    (traces / "document_qa.jsonl").unlink()
    with pytest.raises(ConfigError, match=r"document_qa\.jsonl: no such file"):
        targets.main(traces)
    assert not capsys.readouterr().out


def verdicts(goal, figures_of):
    """By case and measure. Every class of a mix has the figures of the whole."""

    def row(case, policy):
        scored = structs.replace(NOTHING_ANSWERED, requests=1, **figures_of(case, policy))
        run = Run(policy, "simulated", case.load, 1, scored, [], {}, classes={"batch": scored, "interactive": scored})
        return Row(policy, case.load, [run])

    found = goal(lambda case, policies: [row(case, policy) for policy in policies])
    return {(verdict.case, verdict.measure): verdict for verdict in found}


@pytest.mark.parametrize("goal", [goals.no_collapse, goals.priority, goals.objectives, goals.released_gains])
def test_answering_nothing_meets_no_goal(goal):
    found = verdicts(goal, lambda case, policy: {})
    assert {verdict.missed for verdict in found.values() if verdict.target} == {True}


def test_overload_is_judged_by_the_baseline_that_finishes_most_and_by_autos_own_peak():
    def figures(case, policy):
        if policy == "auto":
            return {"finished_per_s": 3, "p99_ttft_s": 50, "goodput": {28: 3, 96: 1}.get(case.load, 2.5)}
        return {"finished_per_s": 2, "p99_ttft_s": 20} if policy == "smg" else {"finished_per_s": 1, "p99_ttft_s": 90}

    found = {key: (each.which, each.missed) for key, each in verdicts(goals.no_collapse, figures).items()}
    assert found["agent_sessions 48", "finished_per_s"] == ("smg", False)
    assert found["agent_sessions 48", "p99_ttft_s"] == ("smg", True)
    assert found["agent_sessions 48", "goodput"] == ("its own peak, at 28", False)
    assert found["agent_sessions 96", "goodput"] == ("its own peak, at 28", True)


def test_objectives_are_judged_at_twice_the_best_capacity():
    def figures(case, policy):
        good = 1 - 0.1 * case.load / (1.5 if policy == "lmetric" else 1)
        return {"good_fraction": good, "admitted_good_fraction": 0.96, "goodput": 25}

    admitted, goodput = verdicts(goals.objectives, figures).values()
    assert (admitted.case, admitted.missed) == ("objectives 3", False)
    assert (goodput.other, goodput.missed) == (pytest.approx(30), True)
