"""One script for each plugin of latency, order and admission, played to the Go EPP and to this picker.

Both must do as it expects. Like test_go_epp.py, it is collected only with $GO_EPP, and needs a network of its own.
"""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from loadtest.harness.ports import free_port
from tests.support import go_configs
from tests.support.beside_go import (
    BINARY,
    OURS,
    both,
    engines_with,
    pick,
    picker,
    request,
    scraped,
    serving,
    text,
    usage,
)
from tests.support.go_configs import go_config, plugin
from tests.support.kube import api_server, crd
from tests.support.observed import Page
from tests.support.processes import until

__test__ = bool(BINARY)
BATCH = {"x-llm-d-inference-objective": "batch"}


class _Predictor(BaseHTTPRequestHandler):
    """Stands in for the Go EPP's sidecars, with the speed that this picker assumes before it has timed a prompt."""

    def do_GET(self):
        self._answer({"is_ready": True, "model_type": "lightgbm"})

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["content-length"]))).get("requests", [])
        tokens = [each["prefill_tokens_in_flight"] + each["input_token_length"] for each in asked]
        self._answer({"predictions": [{"ttft_ms": 0.025 * count, "tpot_ms": 10} for count in tokens]})

    def _answer(self, value):
        self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: application/json\r\n\r\n" + json.dumps(value).encode())


@pytest.fixture
def predictor():
    """The environment that leads the Go EPP to it."""
    with serving(ThreadingHTTPServer(("127.0.0.1", 0), _Predictor)) as server:
        yield dict.fromkeys(["PREDICTION_SERVER_URL", "TRAINING_SERVER_URL"], f"http://127.0.0.1:{server.server_port}")


def objectives(ttft_ms):
    return {"x-llm-d-slo-ttft-ms": str(ttft_ms), "x-llm-d-slo-tpot-ms": "10000"}


def hold_long_prompts(stack, channel, engine, count):
    """Each takes about a quarter of a second."""
    for number in range(count):
        stack.enter_context(request(channel, text(f"{engine.host} {number}", 40_000), on=engine, stream=True))


@pytest.mark.parametrize(
    ("members", "best_by_ttft_ms"),
    [
        ({"latency-scorer": 1}, {60_000: 0, 1500: 2, 1: 1}),
        ({"most": 1}, {60_000: 1, 1500: 1, 1: 1}),
        ({"slo-headroom-tier-filter": None, "kv-cache-utilization-scorer": 1}, {60_000: 0, 1500: 2, 1: 0}),
    ],
)
def test_predicted_latency_leads_to_the_same_endpoint(tmp_path, predictor, members, best_by_ttft_ms):
    config = go_config(
        plugin("predicted-latency-producer", streamingMode=True),
        plugin("latency-scorer", "most", headroomSelectionStrategy="most"),
        plugin("slo-headroom-tier-filter", epsilonExploreNeg=0),
        profiles={"p": members},
    )
    with engines_with(tmp_path, {}, {}, {}) as engines, both(config, tmp_path, os.environ | predictor) as pickers:
        for engine, kv_use in zip(engines, [0, 0.2, 0.1], strict=True):
            engine.report(kv_use=kv_use)
        scraped(engines)
        for channel in pickers:
            with ExitStack() as stack:
                for engine, count in zip(engines, [12, 1, 3], strict=True):
                    hold_long_prompts(stack, channel, engine, count)
                for ttft_ms, best in best_by_ttft_ms.items():
                    # It stays open. Beside a prompt answer, the silent endpoints would be taken to have hung.
                    reply = stack.enter_context(request(channel, "Hello", headers=objectives(ttft_ms)))
                    assert reply.destination == engines[best].address, (ttft_ms, pickers.index(channel))


def order_served(name, config, folder, earlier, waiting):
    """Serves `earlier`, and then queues a request for each of `waiting` behind one that runs."""
    port = free_port()

    def queued():
        page = Page(httpx.get(f"http://127.0.0.1:{port}/metrics").text)
        return sum(sample.value for sample in page.series("llm_d_epp_flow_control_queue_size"))

    def left_behind(headers):
        with request(channel, "Hello", headers=headers, answer=usage(1)):
            time.sleep(0.2)
            return queued()

    def one_by_one():
        """None if the Go EPP let two go at once. It does when it is slow to count the first."""
        turns = {}
        with ThreadPoolExecutor(len(waiting)) as threads, request(channel, "Hello"):
            for label, headers in waiting.items():
                turns[label] = threads.submit(left_behind, headers)
                until(lambda: queued() == len(turns))
        by_place = {len(turns) - turn.result(): label for label, turn in turns.items()}
        return "".join(by_place[place] for place in sorted(by_place)) if len(by_place) == len(turns) else None

    command = [BINARY] if name == "go" else OURS
    with engines_with(folder, {}) as [engine], picker(name, command, config, folder, port) as channel:
        until(lambda: engine.reads[f"/{name}"] >= 2)
        for headers, prompt_tokens in earlier:
            pick(channel, "Hello", headers=headers, answer=usage(prompt_tokens))
        return until(one_by_one)


@pytest.mark.parametrize("name", ["go", "ours"])
@pytest.mark.parametrize(("policy", "order"), [("slo-deadline-ordering-policy", "cba"), ("edf-ordering-policy", "abc")])
def test_ordering_policies_serve_in_the_same_order(tmp_path, name, policy, order):
    config = go_configs.one_at_a_time(policy, orderingPolicyRef=policy)
    assert (
        order_served(name, config, tmp_path, [], {"a": {}, "b": objectives(50_000), "c": objectives(20_000)}) == order
    )


@pytest.mark.parametrize("name", ["go", "ours"])
def test_the_agent_that_has_been_served_least_goes_first(tmp_path, name):
    policy = "program-aware-fairness"
    config = go_configs.one_at_a_time("agent-identity", policy, fairnessPolicyRef=policy)
    agents = {agent: {"x-claude-code-session-id": agent} for agent in "abc"}
    assert order_served(name, config, tmp_path, [(agents["a"], 90_000), (agents["b"], 40_000)], agents) == "cba"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The Go EPP reads priorities only from InferenceObjectives."""
    with api_server(tmp_path_factory.mktemp("kube")) as server:
        server.install(crd("llm-d.ai/v1alpha2", "InferenceObjective"))
        yield server


@pytest.fixture
def pod(server, tmp_path):
    """An engine in an InferencePool whose objective `batch` may be shed, and the environment that leads to it."""
    namespace = server.namespace()
    with engines_with(tmp_path, {}) as [engine]:
        namespace.pool(engine.server_port)
        namespace.pod("model", engine.host)
        pool = {"name": "pool", "group": "inference.networking.k8s.io", "kind": "InferencePool"}
        namespace.apply("llm-d.ai/v1alpha2", "InferenceObjective", "batch", spec={"poolRef": pool, "priority": -1})
        yield engine, namespace.environment()


def share_refused(channel, count, headers):
    refused = 0
    for _ in range(count):
        with request(channel, "Hello", headers=headers) as reply:
            refused += not reply.destination
    return refused / count


def test_the_probabilistic_admitter_sheds_the_same_share(pod):
    engine, env = pod
    with both(go_config("probabilistic-admitter", "random-picker"), None, env) as pickers:
        for kv_use, share in (0, 0), (0.22, 300 * (0.22 / 0.8) ** 5), (0.4, 1):
            engine.report(kv_use=kv_use, running=1)
            scraped([engine])
            for channel in pickers:
                assert share_refused(channel, 200, BATCH) == pytest.approx(share, abs=0.15 if share % 1 else 0)
                assert share_refused(channel, 10, {}) == 0


def test_the_latency_admitter_sheds_the_same_requests(pod, predictor):
    engine, env = pod
    config = go_config(
        plugin("predicted-latency-producer", streamingMode=True), "latency-slo-admitter", "random-picker"
    )
    with both(config, None, env | predictor) as pickers:
        for channel in pickers:
            with ExitStack() as stack:
                hold_long_prompts(stack, channel, engine, 4)
                for kv_use, is_cold in (0.3, False), (0.01, True):
                    engine.report(kv_use=kv_use, running=4)
                    scraped([engine])
                    asked = BATCH | objectives(100), BATCH | objectives(60_000), BATCH, objectives(100)
                    assert [share_refused(channel, 1, headers) for headers in asked] == [not is_cold, 0, 0, 0]
