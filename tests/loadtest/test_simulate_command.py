import json
import os
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest

from epp.common.errors import ConfigError
from loadtest.cli.simulate import Fleet, run_once, simulate
from loadtest.report.output import Output
from loadtest.simulation.gateway import Strategy
from loadtest.simulation.scenario import Scenario
from loadtest.workloads.traffic import Traffic
from tests.support.browser import browser_page
from tests.support.processes import EPP, running, until

BRIEF = Traffic(workload="shared-prefix", load=(4,), duration=20)
MARKUP = "<img src=x onerror=alert(1)>[red]$_{$.yaml"
SPLIT = "pools: [{name: p, traffic: {algorithm: RoundRobin, split: {label: revision, weights: {v1: 100, v2: 0}}}}]"


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture
def report_of(tmp_path):
    def run(**options):
        simulate(
            **{"policy": ("round-robin",), "traffic": BRIEF, "output": Output(json=tmp_path / "r.json"), **options}
        )
        return json.loads((tmp_path / "r.json").read_text())

    return run


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("swept")
    (folder / MARKUP).write_text(SPLIT)
    flags = [
        "--workload=shared-prefix",
        "--duration=20",
        "--json=r.json",
        "--html=r.html",
        "--require=good_fraction>90%",
    ]
    command = [*EPP, "simulate", "--policy", "llm-d", MARKUP, "--load", "2", "60", *flags]
    return folder, subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_a_sweep_compares_a_policy_with_a_file_and_a_missed_threshold_fails_it(swept):
    folder, ended = swept
    assert ended.returncode == 3, ended.stderr
    assert "llm-d at 60 missed good_fraction>0.9" in ended.stderr
    assert "at 2 missed" not in ended.stderr
    assert ended.stdout.startswith("Simulated: shared-prefix")
    assert f"{MARKUP} at 2: share per revision: v1 100.0%" in ended.stdout
    report = json.loads((folder / "r.json").read_text())
    assert {(run["name"], run["origin"]) for run in report["runs"]} == {("llm-d", "simulated"), (MARKUP, "simulated")}
    assert 2 < report["capacity"]["llm-d"]["load"] < 60


def test_the_page_draws_its_plots_with_no_outside_asset_and_shows_markup_as_text(swept):
    with browser_page() as page:
        fetched = []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(address := (swept[0] / "r.html").as_uri())
        assert page.inner_text("h1") == "Simulated: shared-prefix"
        assert MARKUP in page.inner_text("table")
        assert page.locator("svg[role=img]").count() == 13
        assert page.locator("img").count() == 0
        assert fetched == [address]


def test_the_search_brackets_capacity_within_a_tenth(report_of):
    report = report_of(find_capacity=True, fleet=Fleet(endpoints=1))
    good = {run["load"]: run["score"]["good_fraction"] for run in report["runs"]}
    passed = max(load for load in good if good[load] >= 0.9)
    assert (
        passed
        <= report["capacity"]["round-robin"]["load"]
        < min(load for load in good if load > passed)
        <= 1.1 * passed
    )


def test_endpoints_can_be_killed_added_and_slowed(report_of):
    [plain] = report_of(fleet=Fleet(endpoints=2))["runs"]
    [changed] = report_of(fleet=Fleet(endpoints=2, kill=("0@5",), add=("6s",), slow=("1@0x3",)))["runs"]
    killed, _, added = changed["endpoints"].values()
    assert killed["in_flight"][-1] == added["in_flight"][0] == 0 < sum(added["in_flight"])
    assert changed["score"]["mean_token_s"] > 1.5 * plain["score"]["mean_token_s"]


def test_flow_control_is_shown_at_its_best_cap(report_of):
    best, tight = report_of(policy=("flow-control", "flow-control-2"), fleet=Fleet(endpoints=2))["runs"]
    assert best["variant"] != "flow-control-2"
    assert best["score"]["goodput"] > tight["score"]["goodput"]


def test_an_engine_file_sets_the_speed(report_of, tmp_path):
    (tmp_path / "engine.yaml").write_text("stepMs: 40\n")
    [run] = report_of(fleet=Fleet(engine=str(tmp_path / "engine.yaml")))["runs"]
    assert run["score"]["mean_token_s"] > 0.04


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": ("best",)}, "no such file or policy"),
        ({"fleet": Fleet(engine="h100")}, "no such file or engine"),
        ({"fleet": Fleet(kill=("4@10",))}, "endpoints are 0 to 3"),
        ({"fleet": Fleet(slow=("1@10",))}, "like 0@60x3"),
        ({"traffic": Traffic(duration=10, warm_up=10)}, "--warm-up"),
        ({"traffic": Traffic(load=(2.5,))}, "whole number of users"),
        ({"output": Output(require=("speed>1",))}, "The figures are"),
    ],
)
def test_a_wrong_option_names_its_fix(report_of, options, message):
    with pytest.raises(ConfigError, match=message):
        report_of(**options)


def test_a_run_that_fails_keeps_the_earlier_ones_and_no_missed_threshold_hides_its_cause(capsys):
    def sweep():
        with Output(require=("goodput>1000",)).reporting(BRIEF.source, "") as runs:
            runs.append(run_once(BRIEF, "the first", Scenario(), Strategy(), 4, 1))
            raise ConfigError("the second failed")

    with pytest.raises(ConfigError, match="the second failed"):
        sweep()
    assert "the first" in capsys.readouterr().out


@pytest.mark.parametrize(("send", "how"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)])
def test_the_workers_end_quietly_with_the_command(send, how):
    def is_at_work(worker):
        return worker.cpu_times().user > 0.2

    env = os.environ | {"PYTHONWARNINGS": "ignore:resource_tracker"}  # From Python 3.14, it tells of tidying up.
    with running([*EPP, "simulate", "--policy=auto", "--load=400"], env=env, start_new_session=True) as command:
        command.until(lambda: any(map(is_at_work, psutil.Process(command.pid).children(recursive=True))))
        workers = psutil.Process(command.pid).children(recursive=True)
        send(command.pid, how)
        until(lambda: not any(map(is_alive, workers)))
        assert command.wait(30) == (130 if how == signal.SIGINT else -how)
        assert not command.output


def test_a_seed_with_nothing_to_score_is_warned_of_even_if_others_have_some(report_of, capsys):
    report = report_of(traffic=Traffic(load=(4,), duration=15, seed=(1, 2)))
    assert sorted(bool(run["score"]["requests"]) for run in report["runs"]) == [False, True]
    assert "no request was sent in the scored window" in capsys.readouterr().out
