import json
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from random import Random

import pytest

from epp.common.errors import ConfigError
from loadtest.calibration.accuracy import accuracy
from loadtest.calibration.description import describe
from loadtest.calibration.experiment import Experiment, Limits
from loadtest.calibration.fit import fit
from loadtest.calibration.prober import Arrival, Prober, Timed, in_real_time
from loadtest.calibration.replay import Fitted, predict
from loadtest.cli.calibrate import calibrate
from loadtest.engine.model import PROFILES, Profile
from loadtest.engine.profile_files import read_profile
from loadtest.report.scoring import Record
from loadtest.workloads.model import Turn
from loadtest.workloads.prompts import Transcript
from tests.support.processes import EPP
from tests.support.stack import model_servers

CAPTURES = Path(__file__).parents[1] / "captures"
KEY = "sk-4711-confidential"
ROUND_TRIP_S = 0.02
SMALL_GPU = Profile(step_ms=17, compute_bound_token_us=90, kv_cache_tokens=65_536, step_tokens=1536, max_running=24)


def noisy_server(profile, context_tokens=10**6):
    """On a virtual clock. It adds a chat template, counts 1.2 tokens a word, and its times are off by about 2%."""
    rng = Random(1)

    cached = []  # The last probe, if it was one request. It is played again, long before this one.

    def measure(arrivals):
        probe = []
        for at_s, turn in arrivals:
            tokens = 30 + round(1.2 * turn.transcript.tokens)
            probe.append(Timed(turn, Record(0, 1000 + at_s, tokens, output_tokens=turn.output_tokens)))
        for (_, record), latency in zip(
            probe, predict(Fitted(profile, ROUND_TRIP_S), cached + probe)[len(cached) :], strict=True
        ):
            record.sent_s -= 1000
            record.first_token_s = record.sent_s + latency.ttft_s * rng.gauss(1, 0.02)
            record.ended_s = record.first_token_s + latency.token_s * (record.output_tokens - 1) * rng.gauss(1, 0.02)
            if record.input_tokens + record.output_tokens > context_tokens:
                record.error = "HTTP 400 too long"
        cached[:] = probe if len(probe) == 1 else []
        return probe

    return measure


def measured_on(profile, budget_tokens=2_000_000, **server):
    prober = Prober(noisy_server(profile, **server), budget_tokens)
    experiment = Experiment(prober, Limits(profile.kv_cache_tokens, 65_536, 320, 3), Random(2))
    for stage in experiment.stages.values():
        stage()
    return experiment.measured, prober


@pytest.mark.parametrize("truth", [PROFILES["70b-4xa100"], SMALL_GPU])
def test_the_fit_recovers_an_engine_that_it_was_not_told(truth):
    measured, _ = measured_on(truth)
    fitted = fit(measured, truth.kv_cache_tokens)
    assert (fitted.profile.step_tokens, fitted.profile.max_running) == (truth.step_tokens, truth.max_running)
    assert fitted.profile.cold_prefill_s(20_000) == pytest.approx(truth.cold_prefill_s(20_000), rel=0.1)
    assert fitted.round_trip_s == pytest.approx(ROUND_TRIP_S, rel=0.25)
    assert fitted.profile.dense_s(16) == pytest.approx(truth.dense_s(16), rel=0.05)
    assert all(figure.is_good for figure in accuracy(fitted, measured.held_out))
    assert not any(figure.is_good for figure in accuracy(Fitted(Profile()), measured.held_out))
    assert not any(timed in probe for timed in measured.held_out for probe in measured.fitted)


@pytest.mark.parametrize("budget_tokens", [100_000, 400_000, 2_000_000])
def test_all_probes_fit_in_the_budget(budget_tokens):
    measured, prober = measured_on(Profile(), budget_tokens)
    assert budget_tokens / 3 < prober.spent_tokens <= budget_tokens
    assert measured.held_out


def test_a_probe_past_the_budget_is_not_sent():
    with pytest.raises(ConfigError, match="Raise --max-tokens"):
        Prober(pytest.fail, 100).run([Arrival(0, Turn(Transcript().then("a", 90), 11))])


def test_prompts_stop_growing_at_the_context_window():
    measured, _ = measured_on(Profile(), context_tokens=4096)
    assert 2000 < measured.longest_prompt_tokens <= 4096


def test_a_limit_that_no_burst_reached_is_a_lower_bound():
    measured, _ = measured_on(Profile(max_running=1024))
    assert (measured.max_running, measured.found_max_running) == (320, False)


def test_a_server_that_hangs_ends_the_run():
    release = threading.Event()
    prober = Prober(lambda arrivals: in_real_time(lambda *_: release.wait() and None, arrivals, timeout_s=0.05), 1000)
    with pytest.raises(ConfigError, match="did not end in time"):
        prober.run([Arrival(0, Turn(Transcript().then("a", 9), 1))])
    release.set()


def test_the_command_writes_an_engine_file_and_keeps_the_key_to_itself(tmp_path):
    output = tmp_path / "engine.yaml"
    with model_servers(profile=Profile(step_ms=30, kv_cache_tokens=50_016, max_running=3)) as [server]:
        flags = ["--output", output, "--max-tokens=100000", "--probe-seconds=1", "--max-prompt-tokens=1024"]
        ran = subprocess.run(
            [*EPP, "calibrate", f"http://{server.address}/v1", *flags],
            env=os.environ | {"EPP_API_KEY": KEY},
            capture_output=True,
            text=True,
        )
        assert ran.returncode == 0, ran.stderr
        assert {request.headers["authorization"] for request in server.received} == {f"Bearer {KEY}"}
        assert {request.headers["connection"] for request in server.received} == {"close"}
        served_tokens = server.engine.prompt_tokens_total + server.engine.generation_tokens_total
    profile = read_profile(str(output))
    assert profile.kv_cache_tokens == 50_016
    assert f" {profile.max_running:,} requests at once" in ran.stdout  # What is timed is checked on a virtual clock.
    assert "at most 100,000 tokens" in ran.stderr
    assert f"of {served_tokens:,} tokens" in ran.stdout
    assert "not fitted to" in ran.stdout
    assert KEY not in ran.stdout + ran.stderr + output.read_text()


@pytest.fixture
def serving():
    """A server of fixed pages. Any other request is refused, with its key quoted."""
    pages = {}

    class Pages(BaseHTTPRequestHandler):
        def do_GET(self):
            refusal = json.dumps({"error": {"message": f"Wrong key: {self.headers['authorization']}"}}).encode()
            self.send_response(200 if self.path in pages else 401)
            self.end_headers()
            self.wfile.write(pages.get(self.path, refusal))

    def serve(given):
        pages.update(given)
        return f"http://127.0.0.1:{server.server_port}"

    with ThreadingHTTPServer(("127.0.0.1", 0), Pages) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield serve
        server.shutdown()


def test_the_cache_size_is_read_from_vllm_and_from_llama_cpp(serving):
    vllm = describe(serving({"/metrics": (CAPTURES / "vllm/metrics-busy.txt").read_bytes()}) + "/v1", None)
    assert (vllm.kv_cache_tokens, vllm.open_requests) == (4320, 4)
    props = b'{"default_generation_settings": {"n_ctx": 2048}, "total_slots": 2}'
    url = serving({"/metrics": (CAPTURES / "llama-cpp/metrics-idle.txt").read_bytes(), "/props": props})
    assert describe(url, None).kv_cache_tokens == 2048


def test_a_server_that_does_not_report_its_cache_needs_the_flag(serving, tmp_path):
    with pytest.raises(ConfigError, match="Give --kv-cache-tokens"):
        calibrate(serving({}), output=tmp_path / "engine.yaml", model="llama")


def test_a_key_that_the_server_quotes_is_not_shown(serving, tmp_path, monkeypatch):
    monkeypatch.setenv("EPP_API_KEY", KEY)
    with pytest.raises(ConfigError, match=r"HTTP 401 Wrong key: Bearer \[redacted\]") as refused:
        calibrate(serving({}), output=tmp_path / "engine.yaml")
    assert "confidential" not in str(refused.value)
