import json
from datetime import UTC, datetime
from types import SimpleNamespace

import msgspec
import pytest

from epp.common.errors import ConfigError
from epp.telemetry.capture.records import Access, CaptureData, Event, EventMetadata, Payload
from loadtest.cli.plan import PlannedTraffic, plan
from loadtest.cli.simulate import Fleet, simulate
from loadtest.engine.model import Profile
from loadtest.planning.search import Sizing
from loadtest.report.output import Output
from loadtest.workloads.traces import open_source
from loadtest.workloads.traffic import Traffic
from tests.support.extproc import chat_body
from tests.support.processes import EPP, running

BRIEF = PlannedTraffic(workload="unique", load=(30,), seed=(1,), duration=20)
PROMPT_TOKENS = 8000


@pytest.mark.parametrize("first", [1, 4, 16, 100])
@pytest.mark.parametrize("needed", [1, 2, 3, 4, 5, 17, 39, 40, 41])
def test_the_search_ends_on_the_fewest_endpoints_having_tried_one_fewer(first, needed):
    sizing = Sizing("auto")
    while size := sizing.next_size(first, most=40):
        sizing.add(SimpleNamespace(endpoints=size, met=size >= needed))
    tried = [trial.endpoints for trial in sizing.trials]
    assert sizing.endpoints == (needed if needed <= 40 else None)
    assert needed - 1 in [0, *tried]
    assert len(set(tried)) == len(tried) <= 12


def test_the_fleet_of_a_plan_meets_its_objective_in_the_simulator_and_one_fewer_does_not(tmp_path):
    flags = ["--workload=unique", "--load=30", "--duration=20", "--policy=least-request", "--require=p99_ttft_s<1"]
    with running([*EPP, "plan", *flags, "--json", tmp_path / "p.json", "--plot", tmp_path / "p.svg"]) as process:
        assert process.wait(120) == 0, process.output
        output = process.output
    [sizing] = json.loads((tmp_path / "p.json").read_text())["policies"]
    assert f"least-request: {sizing['endpoints']} endpoints." in output
    assert f"least-request: {sizing['endpoints']}" in (tmp_path / "p.svg").read_text()
    for endpoints, status in (sizing["endpoints"], 0), (sizing["endpoints"] - 1, 3):
        with running([*EPP, "simulate", *flags, "--seed", 1, 2, 3, "--endpoints", endpoints]) as process:
            assert process.wait(120) == status, process.output


def test_an_objective_that_no_fleet_meets_gives_status_3(capsys):
    with pytest.raises(SystemExit, match="3"):
        plan(require=("mean_token_s<0.001",), policy=("round-robin",), max_endpoints=6, traffic=BRIEF)
    assert "round-robin: no fleet of up to 6 endpoints meets the objective." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ({"require": ("fast",)}, "write it like"),
        ({"traffic": PlannedTraffic(workload="unique", load=(1, 2))}, "one --load"),
        ({"traffic": PlannedTraffic(workload="unique", load=(1e-6,), duration=1)}, "no request falls"),
    ],
)
def test_a_plan_that_would_mean_nothing_is_refused(flags, complaint):
    with pytest.raises(ConfigError, match=complaint):
        plan(**flags)


def capture(path, ttft_s, endpoints=("a:1",)):
    """One cold prompt every ten seconds, each answered with a single token."""
    with path.open("wb") as file:
        for number, endpoint in enumerate(endpoints * 6):
            time = datetime.fromtimestamp(1e9 + 10 * number, UTC)
            body = chat_body(f"{number} " + "word" * PROMPT_TOKENS)
            access = Access(1, time, "id", "POST", "/v1/chat/completions", "llama", "t", len(body), endpoint=endpoint)
            served = {"status": 200, "complete": True, "first_token_seconds": ttft_s, "total_seconds": ttft_s}
            access = msgspec.structs.replace(access, input_tokens=PROMPT_TOKENS, output_tokens=1, **served)
            sent = CaptureData(Payload("application/json", "INPUT", body.decode(), "JSON"))
            file.write(msgspec.json.encode(Event(sent, EventMetadata("id", time), "0", access)) + b"\n")
    return str(path)


@pytest.mark.parametrize(
    ("ttft_s", "warns"), [(19, True), (0.02, True), (Profile().cold_prefill_s(PROMPT_TOKENS), False)]
)
def test_both_commands_warn_when_a_capture_took_another_time_than_its_simulation(tmp_path, capsys, ttft_s, warns):
    path = capture(tmp_path / "c.jsonl", ttft_s)
    # The check is at the recorded speed and size, whatever is asked for.
    simulate(policy=("auto",), traffic=Traffic(workload=path, load=(500,)), fleet=Fleet(endpoints=2), output=Output())
    simulated = capsys.readouterr().out
    plan(policy=("auto",), traffic=PlannedTraffic(workload=path))
    for output in simulated, capsys.readouterr().out:
        assert ("warning: the simulator disagrees with the capture" in output) == warns
        assert (f"s simulated and {ttft_s:.2f} s captured" in output) == warns


def test_a_capture_with_no_latencies_is_said_to_be_unchecked(tmp_path, capsys):
    plan(policy=("auto",), traffic=PlannedTraffic(workload=capture(tmp_path / "c.jsonl", None)))
    assert "the simulation is not checked" in capsys.readouterr().out


def test_an_endpoint_that_replaced_another_does_not_enlarge_the_recorded_fleet(tmp_path):
    path = tmp_path / "c.jsonl"
    capture(path, 1, ("a:1", "b:1"))
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines[:6]) + "".join(lines[6:]).replace("b:1", "c:1"))
    assert open_source(str(path)).recording.endpoints == 2
