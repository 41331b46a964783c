import json
import os
import re
import signal
import socket
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil
import pytest

from epp.common.errors import ConfigError
from loadtest.arguments import require_extra
from loadtest.engine.model import Profile
from loadtest.harness.ports import free_port
from loadtest.load.chat_client import ChatClient, read_stream
from loadtest.load.plan import Answered, Ended, Plan, Started
from loadtest.load.runner import LOCUST, Swarm
from loadtest.load.tally import Tally
from loadtest.report.scoring import Record
from loadtest.workloads.synthetic import BUILT_IN
from tests.support.processes import EPP, listens, running, until
from tests.support.stack import gateway, model_servers, pool_of

CAPTURES = Path(__file__).parents[1] / "captures"
BRIEF = ["--workload=hot-prefix", "--load=12", "--duration=1.5", "--warm-up=0", "--max-output-tokens=5"]
BRIEF_REQUESTS = len(BUILT_IN["hot-prefix"].workload(12, seconds=1.5).users)
WITH_KEY = os.environ | {"EPP_API_KEY": "sk-test"}


@pytest.fixture
def server():
    with model_servers() as [server]:
        yield server


@pytest.fixture
def epp_load(tmp_path):
    @contextmanager
    def start(*flags, **options):
        def finish(status=0):
            assert process.wait(120) == status, process.output
            return json.loads((tmp_path / "r.json").read_text())["runs"]

        with running([*EPP, "load", *flags, "--json", tmp_path / "r.json"], **options) as process:
            process.finish = finish
            yield process

    return start


def chats(server):
    return [request for request in server.received if request.method == "POST"]


def test_a_master_and_two_workers_send_each_request_once(server, epp_load):
    meeting = f"127.0.0.1:{free_port()}"
    swarm = ["--workers=1", "--remote-workers=1", "--listen", meeting, "--require=goodput>1000"]
    with (
        epp_load(f"http://{server.address}/v1/", *BRIEF, *swarm, env=WITH_KEY) as master,
        running([*EPP, "load", "--join", meeting], env=WITH_KEY) as worker,
    ):
        [run] = master.finish(status=3)
        assert worker.wait(30) == 0
        assert "Measured: hot-prefix" in master.output
    assert len({request.body for request in chats(server)}) == len(chats(server)) == BRIEF_REQUESTS
    assert (run["origin"], run["score"]["requests"], run["score"]["errors"]) == ("measured", BRIEF_REQUESTS, {})
    assert run["score"]["cache_hit_fraction"] > 0.3
    assert list(run["endpoints"]) == [server.address]
    assert {request.headers["authorization"] for request in server.received} == {"Bearer sk-test"}


def test_a_closed_loop_names_its_conversations_and_hides_its_lengths_when_asked(server, epp_load, tmp_path):
    (trace := tmp_path / "agents.jsonl").write_text('{"turns": [[300, 3, 0, -1, 0], [400, 4, 0.1, 0, 300]]}')
    flags = ["--workload", trace, "--load=1", "--duration=3", "--warm-up=0", "--session-ids", "--hide-lengths"]
    with epp_load(f"http://{server.address}", *flags) as process:
        process.finish()
    opening, follow_up, another = chats(server)[:3]
    assert opening.headers["x-session-id"] == follow_up.headers["x-session-id"] != another.headers["x-session-id"]
    first, second = json.loads(opening.body), json.loads(follow_up.body)
    assert first["max_tokens"] == second["max_tokens"]
    assert [message["role"] for message in second["messages"]] == ["user", "assistant", "user"]
    assert second["messages"][0] == first["messages"][0]


def test_an_open_loop_keeps_sending_to_a_server_that_hangs_and_fails_the_run(server, epp_load):
    server.fail("hang")
    with epp_load(f"http://{server.address}", *BRIEF, "--model=demo", "--request-timeout=1") as process:
        [run] = process.finish(status=1)
    assert run["score"]["errors"] == {"no end within 1 s": BRIEF_REQUESTS}


def test_a_stalled_generator_is_reported_and_its_delay_counts(server, epp_load):
    with epp_load(f"http://{server.address}", *BRIEF, "--model=demo") as process:
        process.until(lambda: chats(server))
        [locust] = psutil.Process(process.pid).children()
        locust.suspend()
        with pytest.raises(psutil.TimeoutExpired):
            locust.wait(2)
        locust.resume()
        [run] = process.finish()
    assert "the generator was the limit" in run["warnings"][0]
    assert run["score"]["p99_ttft_s"] > 1


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_the_load_ends_with_the_command(server, epp_load, how):
    with epp_load(f"http://{server.address}", *BRIEF[:2], "--warm-up=0", "--max-output-tokens=2") as process:
        process.until(lambda: len(chats(server)) > 8)
        [locust] = psutil.Process(process.pid).children()
        process.send_signal(how)
        until(lambda: not locust.is_running() or locust.status() == psutil.STATUS_ZOMBIE)
        if how == signal.SIGINT:
            assert "stopped after" in process.finish(status=130)[0]["warnings"][-1]


def test_the_web_page_is_on_loopback_and_cannot_send_the_key_elsewhere(server, epp_load):
    page = f"http://127.0.0.1:{(port := free_port())}"

    def stopped():
        return httpx.get(f"{page}/stats/requests").json()["state"] == "stopped"

    with (
        model_servers() as [other],
        epp_load(f"http://{server.address}", *BRIEF, "--web", port, env=WITH_KEY) as process,
    ):
        process.until(lambda: chats(server) and stopped())
        assert not listens(port, "127.0.0.2")
        httpx.post(f"{page}/swarm", data={"host": f"http://{other.address}", "load": "20"}).raise_for_status()
        process.until(lambda: chats(other) and stopped())
        process.send_signal(signal.SIGINT)
        runs = process.finish()
    assert [(run["name"], run["load"]) for run in runs] == [(server.address, 12), (other.address, 20)]
    assert not any("authorization" in request.headers for request in other.received)


def test_the_ext_proc_user_speaks_straight_to_a_picker(server, epp_load, tmp_path):
    pool = {
        "name": "main",
        "endpoints": [{"address": server.address, "labels": {"revision": "v1"}}],
        "traffic": {"split": {"label": "revision", "weights": {"v1": 1}}},
    }
    (config := tmp_path / "config.yaml").write_text(json.dumps({"pools": [pool], "revealEndpoint": True}))
    quiet = [
        "--host=127.0.0.1",
        "--secure-serving=false",
        "--grpc-health-port=off",
        "--metrics-port=off",
        "--admin-port=off",
    ]
    with running([*EPP, "serve", *quiet, "--config-file", config, "--grpc-port", port := free_port()]) as picker:
        picker.until(lambda: listens(port))
        with epp_load(f"grpc://127.0.0.1:{port}", *BRIEF) as process:
            [run] = process.finish()
    assert (run["score"]["requests"], run["score"]["errors"]) == (BRIEF_REQUESTS, {})
    assert (list(run["endpoints"]), run["score"]["side_fractions"]) == ([server.address], {"v1": 1})


def test_the_locustfile_works_with_plain_locust(server):
    flags = [flag for flag in BRIEF if flag != "--warm-up=0"]
    with running([*LOCUST, "--headless", "-H", f"http://{server.address}", *flags]) as locust:
        assert locust.wait(120) == 0
        assert "first token" in locust.output
        assert re.search(rf"Aggregated +{BRIEF_REQUESTS} ", locust.output)
    assert len(chats(server)) == BRIEF_REQUESTS


@pytest.mark.parametrize("router", ["epp", "epp=own.yaml"])
def test_the_comparison_sets_a_real_run_through_the_gateway_beside_the_simulator(tmp_path, router):
    (tmp_path / "own.yaml").write_text("pools: [{name: main, models: [llama]}]")
    with running([sys.executable, "-m", "loadtest.compare", router, *BRIEF, "--json=r.json"], cwd=tmp_path) as process:
        assert process.wait(150) == 0
    runs = json.loads((tmp_path / "r.json").read_text())["runs"]
    found = [(run["origin"], run["score"]["requests"], run["score"]["errors"]) for run in runs]
    assert found == [("simulated", BRIEF_REQUESTS, {}), ("measured", BRIEF_REQUESTS, {})]


def test_a_server_that_is_not_there_is_named(epp_load):
    with epp_load(url := f"http://127.0.0.1:{free_port()}", *BRIEF) as process:
        assert process.wait(120) == 1
        assert process.output.startswith(f"epp: {url}/v1/models: ")


def test_an_unknown_model_ends_the_run_at_once(server, epp_load):
    with epp_load(f"http://{server.address}", "--workload=hot-prefix", "--model=absent") as process:
        assert process.wait(120) == 1
        assert "Check the URL and --model" in process.output


def test_a_grpc_url_that_leads_to_no_picker_ends_the_run_at_once(server, epp_load):
    with gateway(pool_of([server])) as front, socket.create_server(("127.0.0.1", 0)) as silent:
        for address in f"127.0.0.1:{front.port}", server.address, f"127.0.0.1:{silent.getsockname()[1]}":
            with epp_load(f"grpc://{address}", *BRIEF) as process:
                assert process.wait(30) == 1
                assert process.output.startswith(f"epp: no picker answers at grpc://{address}")


def test_an_address_for_workers_needs_workers():
    with pytest.raises(ConfigError, match="--listen needs --remote-workers"):
        Swarm(listen="127.0.0.1:5557").commands("http://127.0.0.1:1", Plan())


def test_a_taken_web_port_is_refused_before_anything_is_sent(server):
    with pytest.raises(ConfigError, match="--web: Address already in use"):
        Swarm(web=int(server.address.rpartition(":")[2])).commands(f"http://{server.address}", Plan())


def test_a_missing_extra_says_how_to_install_it():
    with pytest.raises(ConfigError, match=r"needs no_such_module.*pip install '\.\[loadtest\]'"):
        require_extra("no_such_module", "`epp load`")


def test_a_mix_sends_each_classs_headers_and_retries_count_from_the_first_attempt(server, epp_load, tmp_path):
    classes = [
        {"name": "urgent", "workload": "hot-prefix", "load": 5, "tenant": "shop", "ttft": "10ms"},
        {"name": "bulk", "workload": "unique", "load": 5},
    ]
    (mix := tmp_path / "mix.yaml").write_text(json.dumps({"classes": classes}))
    server.fail("busy")
    flags = ["--workload", mix, *BRIEF[2:], "--model=demo", "--sdk-retries=1", "--require=urgent.requests>99"]
    with epp_load(f"http://{server.address}", *flags) as process:
        process.until(lambda: len(chats(server)) >= 2)
        server.fail(None)
        [run] = process.finish(status=3)
        assert "missed urgent.requests>99: it is " + str(run["classes"]["urgent"]["requests"]) in process.output
    told = {
        tuple(
            request.headers.get(f"x-llm-d-{name}")
            for name in ("inference-objective", "inference-fairness-id", "slo-ttft-ms")
        )
        for request in chats(server)
    }
    assert told == {("urgent", "shop", "10"), ("bulk", None, None)}
    retries = sum(request.headers["x-stainless-retry-count"] == "1" for request in chats(server))
    score = run["score"]
    assert retries == round(score["retries_per_request"] * score["requests"]) >= 2
    assert (
        score["requests"] == len(chats(server)) - retries == sum(each["requests"] for each in run["classes"].values())
    )
    assert score["p99_ttft_s"] > 0.375  # The shortest back-off.


def test_replies_that_are_shorter_than_asked_for_are_warned_of():
    def warnings(output_tokens):
        tally = Tally(Started("http://host", Plan(workload="unique", duration=10)), Profile(), None, lambda: 0)
        tally.add(Answered(Record(0, 5, 100, 5.1, 5.2, output_tokens), late_s=0, asked_tokens=200))
        return tally.run(Ended(complete=True, short_of_cpu=False, problem=None)).warnings

    assert warnings(200) == []
    assert warnings(20)[0].startswith("replies had 10% of the tokens asked for")


@pytest.mark.parametrize("fault", ["error", "busy", "garbage", "cut"])
def test_a_bad_reply_is_an_error(server, fault):
    server.fail(fault)
    record = Record(0, 0, 1)
    turn = BUILT_IN["unique"].workload(1).users[0].turns[0]
    assert ChatClient(f"http://{server.address}", Plan(model="demo"), 0, None).send(turn, record, lambda: 1).error


@pytest.mark.parametrize(
    ("choice", "error"),
    [
        ({"delta": {"content": "a"}, "finish_reason": "abort"}, "the stream ended with finish_reason abort"),
        ({"delta": {}, "finish_reason": "stop"}, "the reply was empty"),
    ],
)
def test_a_stream_that_ends_in_good_order_can_still_have_failed(choice, error):
    event = f"data: {json.dumps({'choices': [choice]})}\n\n".encode()
    assert read_stream(iter([event]), Record(0, 0, 1), lambda: 0) == error


@pytest.mark.parametrize("engine", ["vllm", "llama-cpp"])
def test_real_engines_streams_are_read_wherever_they_are_cut(engine):
    stream = (CAPTURES / engine / "chat-stream-usage.sse").read_bytes()
    usage = json.loads(stream.split(b"data: ")[-2])["usage"]
    unread, record = iter(stream), Record(0, 0, 1)
    assert (
        read_stream((bytes([byte]) for byte in unread), record, lambda: len(stream) - unread.__length_hint__()) is None
    )
    assert (record.input_tokens, record.output_tokens) == (usage["prompt_tokens"], usage["completion_tokens"])
    assert stream[: record.first_token_s].count(b"data:") == 2  # The first event names only the role.
    assert read_stream(iter([stream[: record.first_token_s]]), Record(0, 0, 1), lambda: 0) == "the stream ended early"
