"""Our side of timed vLLM. The last tests need vLLM itself, and run only where it has been installed."""

import json
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice

import httpx
import msgspec
import pytest

from epp.common.errors import ConfigError
from epp.engines.metrics import read_load
from loadtest.engine.model import Engine, Job, Profile
from loadtest.load.chat_client import chat_body
from loadtest.timed_vllm.forward_pass import MAX_CATCH_UP_S, Chunk, ExecutorConfig, Pace, sampled, step_s
from loadtest.timed_vllm.install import Installation
from loadtest.timed_vllm.servers import BLOCK_TOKENS, timed_vllm
from loadtest.workloads.model import Turn, follow_up
from loadtest.workloads.prompts import Transcript, reply_text
from loadtest.workloads.synthetic import BUILT_IN
from tests.support.processes import listens

# Runs in place of vLLM's Python. It serves the simulated model server, and says that it lost a minute.
STAND_IN = """
import json, os, sys
from loadtest.model_server.__main__ import main

flags = dict(argument.partition("=")[::2] for argument in sys.argv)
with open(sys.argv[0] + ".json", "w") as file:
    json.dump({"flags": flags, "environment": dict(os.environ)}, file)
with open(json.loads(flags["--additional-config"])["lost_time_file"], "a") as file:
    print(60, file=file)
main(int(flags["--port"]), model=flags["--served-model-name"])
"""


@pytest.fixture
def installed(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def install(source):
        installation = Installation.in_user_cache()
        installation.python.parent.mkdir(parents=True)
        installation.python.write_text(f"#!{sys.executable}\n{source}")
        installation.python.chmod(0o700)
        installation.marker.touch()
        return installation

    return install


def chunk(prompt=100, generated=0, computed=0, scheduled=1, stop_at=None):
    return Chunk(prompt, generated, computed, scheduled, stop_at)


def test_a_step_takes_as_long_as_in_the_engine_model():
    engine = Engine(Profile(), BLOCK_TOKENS)
    engine.add(Job([], 5000, 10))
    engine.add(Job([], 20_000, 10))
    assert engine.begin() == step_s(Profile(), [chunk(5000, scheduled=5000), chunk(20_000, scheduled=3192)])
    engine.finish()
    decoding = chunk(5000, generated=1, computed=5000)
    assert engine.begin() == step_s(Profile(), [decoding, chunk(20_000, computed=3192, scheduled=8191)])


@pytest.mark.parametrize(
    ("part", "tokens"),
    [
        pytest.param(chunk(scheduled=99), [], id="within a prefill"),
        pytest.param(chunk(computed=64, scheduled=36), [7], id="at its end"),
        pytest.param(chunk(generated=3, computed=102), [8], id="decoding"),
        pytest.param(chunk(generated=3, computed=102, stop_at=4), [0], id="the last token"),
        pytest.param(chunk(generated=3, computed=0, scheduled=102), [], id="recomputing after a preemption"),
        pytest.param(chunk(generated=3, computed=64, scheduled=39), [8], id="resumed"),
    ],
)
def test_a_token_is_sampled_once_all_that_is_known_has_been_computed(part, tokens):
    assert sampled(part, word_ids=[7, 8], end_id=0) == tokens


class Clock:
    now_s = 100.0

    def sleep(self, seconds):
        self.now_s += seconds


def test_the_time_between_steps_is_made_up_within_a_bound():
    clock = Clock()
    pace = Pace(lambda: clock.now_s, clock.sleep)
    assert pace.run_step(0.01, was_idle=True) == 0
    clock.sleep(0.025)
    assert [pace.run_step(0.01, was_idle=False) for _ in range(4)] == [0] * 4
    assert clock.now_s == pytest.approx(100.05)
    clock.sleep(1)
    assert pace.run_step(0.01, was_idle=False) == pytest.approx(1 - MAX_CATCH_UP_S)


def test_a_step_after_an_idle_time_takes_its_full_length():
    clock = Clock()
    pace = Pace(lambda: clock.now_s, clock.sleep)
    pace.run_step(0.01, was_idle=True)
    clock.sleep(5)
    assert pace.run_step(0.01, was_idle=True) == 0
    assert clock.now_s == pytest.approx(105.02)


def test_servers_get_the_profile_and_none_of_the_users_vllm_settings(installed, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "4")
    installation = installed(STAND_IN)
    profile = Profile(step_ms=9, kv_cache_tokens=6400, step_tokens=512, max_running=7)
    with timed_vllm(installation, [0], profile, "m") as fleet:
        [address] = fleet.addresses
        assert httpx.get(f"http://{address}/v1/models").json()["data"][0]["id"] == "m"
    given = json.loads(installation.python.with_suffix(".json").read_text())
    flags = given["flags"]
    assert msgspec.json.decode(flags["--additional-config"], type=ExecutorConfig).profile == profile
    assert [flags[f"--max-{name}"] for name in ("model-len", "num-batched-tokens", "num-seqs")] == ["6336", "512", "7"]
    assert flags["--host"] == "127.0.0.1"
    assert given["environment"]["VLLM_NO_USAGE_STATS"] == "1"
    assert "VLLM_CPU_KVCACHE_SPACE" not in given["environment"]
    assert not listens(int(flags["--port"]))


def test_compare_runs_on_them_and_warns_when_they_fall_behind(installed, tmp_path):
    installed(STAND_IN)
    brief = ["--endpoints=1", "--workload=unique", "--load=5", "--duration=2", "--max-output-tokens=4"]
    command = [sys.executable, "-m", "loadtest.compare", "--servers=vllm", *brief, "--json=r.json"]
    subprocess.run(command, cwd=tmp_path, check=True)
    simulated, measured = json.loads((tmp_path / "r.json").read_text())["runs"]
    assert simulated["score"]["requests"] == measured["score"]["requests"] > 0
    assert any("fell 60.0 s behind" in warning for warning in measured["warnings"])


def test_a_missing_installation_names_the_command(tmp_path):
    with (
        pytest.raises(ConfigError, match=r"python -m loadtest\.timed_vllm\.install"),
        timed_vllm(Installation(tmp_path), [0], Profile(), "m"),
    ):
        pass


@pytest.mark.parametrize(
    ("profile", "error"), [(Profile(), "did not start:\nNo such flag"), (Profile(offload_tokens=1), "offloadTokens")]
)
def test_servers_that_cannot_start_say_why(installed, profile, error):
    with pytest.raises(ConfigError, match=error), timed_vllm(installed("exit('No such flag')"), [0], profile, "m"):
        pass


def test_a_port_in_use_is_refused(installed):
    with (
        closing(socket.create_server(("127.0.0.1", 0))) as taken,
        pytest.raises(ConfigError, match="already in use"),
        timed_vllm(installed(STAND_IN), [taken.getsockname()[1]], Profile(), "m"),
    ):
        pass


SMALL_CACHE = Profile(kv_cache_tokens=40_960)


@pytest.fixture(scope="module")
def vllm():
    installation = Installation.in_user_cache()
    if not installation.marker.exists():
        pytest.skip("needs: python -m loadtest.timed_vllm.install")
    with (
        timed_vllm(installation, [0], SMALL_CACHE, "m") as fleet,
        httpx.Client(base_url=f"http://{fleet.addresses[0]}", timeout=120) as client,
    ):
        yield client


def send(client, turn, hide_length=False):
    """Gives the reply's text and its usage."""
    body = json.loads(chat_body(turn, "m", 0, hide_length)) | {"stream": False, "stream_options": None}
    reply = client.post("/v1/chat/completions", json=body).raise_for_status().json()
    return reply["choices"][0]["message"]["content"], reply["usage"]


def modelled(engine, *turns):
    """The jobs of turns that the engine model has run together."""
    jobs = []
    for turn in turns:
        blocks = turn.transcript.with_reply(turn.output_tokens).block_hashes(BLOCK_TOKENS)
        jobs.append(Job(blocks, turn.transcript.tokens, turn.output_tokens))
        engine.add(jobs[-1])
    while engine.begin() is not None:
        engine.finish()
    return jobs


@pytest.mark.parametrize(("hide_length", "seed"), [(True, 1), (False, 2)])
def test_vllm_counts_the_tokens_and_the_hits_that_the_model_does(vllm, hide_length, seed):
    turns = islice(BUILT_IN["chat"].workload(1, seed).users[0].turns, 2)
    engine = Engine(SMALL_CACHE, BLOCK_TOKENS)
    for number, turn in enumerate(turns):
        text, usage = send(vllm, turn, hide_length)
        [job] = modelled(engine, turn)
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (turn.transcript.tokens, turn.output_tokens)
        assert text.startswith(reply_text(turn.output_tokens - 1))
        if number:  # The first turn's system prompt may be left from another test.
            assert usage["prompt_tokens_details"]["cached_tokens"] == job.cached_tokens > 0


def test_vllm_preempts_and_evicts_as_the_model_does(vllm):
    older = Turn(Transcript().then("older", 20_000), 900)
    newer = Turn(Transcript().then("newer", 20_000), 900)
    with ThreadPoolExecutor() as threads:
        first = threads.submit(send, vllm, older)
        while not read_load(vllm.get("/metrics").content, ()).running_requests and not first.done():
            time.sleep(0.01)
        assert send(vllm, newer)[0] == first.result()[0] == reply_text(900)
    engine = Engine(SMALL_CACHE, BLOCK_TOKENS)
    modelled(engine, older, newer)
    assert engine.stats.preemptions_total == 1
    assert 'vllm:num_preemptions_total{engine="0",model_name="m"} 1.0' in vllm.get("/metrics").text
    again = Turn(follow_up(older.transcript, "again", 900, 21_000), 1)
    [job] = modelled(engine, again)
    # vLLM keeps one block as a placeholder, and gives each request whole blocks.
    cached_tokens = send(vllm, again)[1]["prompt_tokens_details"]["cached_tokens"]
    assert cached_tokens == pytest.approx(job.cached_tokens, abs=2 * BLOCK_TOKENS)
    assert job.cached_tokens < 20_864
