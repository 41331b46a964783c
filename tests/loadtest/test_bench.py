"""That the benchmarks measure something. What they should show is not for a test to say."""

import json
import subprocess
from contextlib import AsyncExitStack

import psutil
import pytest

from loadtest.bench import in_process
from loadtest.bench.bodies import chat_bodies
from loadtest.bench.cases import Case
from loadtest.bench.measures import Trial
from loadtest.bench.subjects import Subject
from loadtest.bench.wire import Upstream
from routing.model.address import split_address
from tests.support.processes import EPP


@pytest.mark.parametrize("size", [1000, 400_000])
def test_bodies_are_json_of_about_the_size_asked_for_and_never_repeat(size):
    bodies = [body for body, _ in zip(chat_bodies(size, True, seed=1), range(40), strict=False)]
    assert len(set(bodies)) == 40
    assert all(json.loads(body)["stream"] and len(body) == pytest.approx(size, rel=0.15) for body in bodies)


def test_the_pickers_cpu_is_given_beside_envoys(tmp_path):
    report = tmp_path / "bench.json"
    subprocess.run([*EPP, "bench", "billed-1KB", "chunk", "--seconds=0.5", f"--json={report}"], check=True, timeout=120)
    cases = json.loads(report.read_text())["cases"]
    assert list(cases) == ["billed-1KB", "chunk"]
    assert all(case["epp"]["per_second"] > 0 and case["epp"]["envoy_cpu_us"] > 0 for case in cases.values())


def test_every_event_of_a_small_picker_is_timed():
    shown = subprocess.run([*EPP, "bench", "pauses", "--scale=0.01"], check=True, capture_output=True, text=True).stdout
    assert all(event in shown for event in ("Scrapes", "/metrics", "Replicas catch up"))


async def test_latency_has_figures_at_a_rate_that_would_fit_one_request_in_the_time():
    upstream = Upstream()
    async with AsyncExitStack() as servers:
        [address] = await upstream.listen(1, servers)
        _, port = split_address(address)
        trial = Trial(Case("latency"), Subject(port, psutil.Process()), upstream, seconds=0.5, seed=1)
        figures = await trial.time_to_first_byte(port, per_second=3)
    assert 0 < figures["p50_ms"] <= figures["p99_ms"]


def test_an_unknown_case_is_refused_with_the_list():
    result = subprocess.run([*EPP, "bench", "2KB"], capture_output=True, text=True)
    assert result.returncode == 1
    assert "chunk-10000" in result.stderr


@pytest.mark.parametrize("name", ["Hashing and a split, 8 endpoints", "Keys and explanations", "Payload capture, 1 KB"])
async def test_a_feature_is_timed_beside_a_picker_without_it(name):
    figures = await in_process.compare(*in_process.COMPARISONS[name], seed=1, rounds=1, warm_up_rounds=0)
    assert 0 < figures["request_us"] > figures["added_us"]
