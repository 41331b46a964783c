"""Rollouts through real Envoy, under load."""

import re
import subprocess

import httpx
import pytest

from loadtest.harness.ports import free_port
from tests.support.processes import EPP, in_a_loop, running, until
from tests.support.rollouts import ALL, ERRORS, PACE, analysed, canary, manual, prometheus
from tests.support.stack import model_servers, stack
from tests.support.tools import program

QUICK = {"interval": "500ms", "minRequests": 8}
CLIENTS = 6


@pytest.fixture
def servers():
    with model_servers(2, speed=1, flush_s=1) as servers:
        yield servers


@pytest.fixture
def flags(tmp_path):
    return ["--state-dir", tmp_path]


def pool(servers, rollout):
    """The first server is v1, the second v2."""
    listed = [{"address": server.address, "labels": {"revision": f"v{n}"}} for n, server in enumerate(servers, 1)]
    return {"name": "chat", "endpoints": listed, "rollout": rollout}


def until_it_says(front, words):
    def summary():
        rollouts = httpx.get(f"http://127.0.0.1:{front.admin_port}/api/rollouts").json()
        return next((rollout["summary"] for rollout in rollouts if words in rollout["summary"]), None)

    return front.picker.until(summary)


def command(front, *words):
    done = subprocess.run([*EPP, "rollout", *words, f"--admin-port={front.admin_port}"], capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def serving(front):
    return {front.chat(max_tokens=1).headers["x-served-by"] for _ in range(25)}


def load(front):
    """Gives, for each answer, whether it was whole and good."""

    def ask():
        try:
            return front.chat(stream=True, max_tokens=16).raise_for_status().text.endswith("[DONE]\n\n")
        except httpx.HTTPError:
            return False

    return in_a_loop(ask, CLIENTS)


def test_a_healthy_canary_walks_to_all_traffic_with_no_failed_request(servers, flags):
    steps = [analysed(traffic, ERRORS, PACE, failureLimit=3, **QUICK) for traffic in (25, 60, 100)]
    with stack(pool(servers[:1], canary(*steps)), flags=flags) as front:
        with load(front) as answers:
            front.configure(pool(servers, canary(*steps)))
            until_it_says(front, "Promoted v2")
        assert set(answers) == {True}
        assert serving(front) == {servers[1].address}
        assert all(f"v2 has {traffic}% of traffic" in front.picker.output for traffic in (25, 60, 100))
        assert 'epp_rollout_phase{phase="Stable",pool="chat"} 1' in front.metrics()


@pytest.mark.parametrize(
    ("fault", "found_by"),
    [
        ("error", "availability"),
        ("busy", "errors|availability"),
        ("cut", "errors|availability"),
        ("slow", "pace"),
        ("hang", "availability"),
    ],
)
def test_a_bad_canary_is_rolled_back_without_help(servers, flags, fault, found_by):
    if fault == "slow":
        servers[1].engine.slowdown = 3
    else:
        servers[1].fail(fault)
    plan = canary(analysed(50, ERRORS, PACE, bake="1h", **QUICK), ALL)
    with stack(pool(servers[:1], plan), flags=flags) as front, load(front):
        until(lambda: len(servers[0].received) > 20)
        front.configure(pool(servers, plan))
        try:
            assert re.search(found_by, until_it_says(front, "Rolled back v2"))
        finally:
            servers[1].fail(None)
        assert serving(front) == {servers[0].address}


def test_a_real_prometheus_passes_a_step_and_then_rolls_the_canary_back(servers, flags):
    requests = 'sum(rate(epp_side_requests_total{side="{{.CanaryRevision}}"%s}[2s]))'
    query = f"""({requests % ',outcome="server_error"'} or vector(0)) / {requests % ""}"""
    metric = {"name": "promql", "query": query, "operator": "LT", "threshold": 0.05}
    steps = analysed(30, metric, **QUICK), analysed(60, metric, bake="1h", **QUICK), ALL
    with stack(pool(servers[:1], None), flags=flags) as front, prometheus(f"127.0.0.1:{front.metrics_port}") as address:
        front.configure(pool(servers, canary(*steps, prometheus={"serverAddress": address})))
        with load(front):
            until_it_says(front, "step 2")
            servers[1].fail("busy", share=0.5)  # No client sees that, since they are resent. The query must.
            assert "promql" in until_it_says(front, "Rolled back v2")


def test_an_operator_steers_it_and_each_decision_survives_a_kill(servers, flags):
    def kill_and_start_again():
        front.picker.kill()
        front.picker.wait()
        return running(front.picker.args)

    stable, new = (server.address for server in servers)
    with stack(pool(servers, canary(manual(0), manual(100), stable="v1")), flags=flags) as front:
        until_it_says(front, "Paused, step 1")
        assert serving(front) == {stable}
        assert "v2 has 100%" in command(front, "promote")[1]
        with kill_and_start_again() as front.picker:
            until(lambda: front.chat().is_success)
            assert serving(front) == {new}
            assert command(front, "pause")[0] == 0
            assert command(front, "promote") == (
                1,
                "epp: Cannot promote pool chat: the rollout is paused. Resume it first.\n",
            )
            assert command(front, "resume")[0] == 0
            assert "Rolled back v2" in command(front, "rollback")[1]
            servers[1].received.clear()
            with load(front), kill_and_start_again() as front.picker:
                until(lambda: front.chat().is_success)
                assert serving(front) == {stable}
                assert "v2  rolled back   0% of traffic" in command(front, "status")[1]
                assert not servers[1].received
                assert "Promoted v2" in command(front, "promote", "--force=v2")[1]
                assert serving(front) == {new}


def test_replicas_that_share_a_valkey_follow_the_one_that_saw_the_canary_fail(servers):
    servers[1].fail("error")
    port, shared = free_port(), pool(servers, canary(analysed(50, **QUICK), ALL, stable="v1"))
    store = {"url": f"redis://127.0.0.1:{port}", "group": "test"}
    with stack(shared, store=store) as busy, stack(shared, store=store) as idle:
        until_it_says(busy, "cannot go on")
        assert serving(busy) == {servers[0].address}
        with running([program("valkey-server"), "--bind", "127.0.0.1", "--save", "", "--port", port]), load(busy):
            until_it_says(idle, "Rolled back v2")
        assert serving(idle) == {servers[0].address}


def test_the_demo_shows_a_failing_canary_being_rolled_back():
    with running([*EPP, "demo", "--rollout=failing", "--port=0", "--admin-port=0", "--metrics-port=0"]) as demo:
        demo.until(lambda: "Rolled back v2" in demo.output, timeout_s=120)
