"""The end-to-end tests through real agentgateway. Collected only when $AGENTGATEWAY is the path of its binary."""

import os
from contextlib import contextmanager

import httpx
import pytest

from loadtest.harness.ports import free_port
from tests.e2e import test_through_envoy as shared
from tests.e2e.test_through_envoy import (  # noqa: F401
    servers,
    test_a_body_of_unknown_length_arrives_unchanged,
    test_a_client_cannot_choose_its_destination,
    test_a_long_reply_arrives_whole,
    test_a_rewritten_model_keeps_its_public_name,
    test_an_unknown_model_is_refused,
)
from tests.support.processes import EPP, listens, running, until
from tests.support.stack import H2C, Front, chat_body, pool_of

BINARY = os.environ.get("AGENTGATEWAY")
__test__ = bool(BINARY)


@contextmanager
def agentgateway(folder, port, *flags):
    with running([*EPP, "render", "agentgateway", "--port", port, *flags]) as render:
        assert render.wait() == 0
        (file := folder / "agentgateway.yaml").write_text(render.output)
    quiet = dict.fromkeys(["ADMIN_ADDR", "STATS_ADDR", "READINESS_ADDR"], "off") | {"IPV6_ENABLED": "false"}
    with running([BINARY, "-f", file], env=os.environ | quiet) as process:
        process.until(lambda: listens(port))
        yield


@pytest.fixture(
    scope="module",
    params=[(t, v, tls) for t in shared.TRANSPORTS for v, tls in [("1.1", "true"), ("2", "true"), ("1.1", "false")]],
    ids="-".join,
)
def front(request, servers, tmp_path_factory):  # noqa: F811
    transport, version, tls = request.param
    folder, grpc_port, port = tmp_path_factory.mktemp("agentgateway"), free_port(), free_port()
    rewrite = {"matches": [{"model": {"value": "alias"}}], "targets": [{"modelRewrite": "1.1"}]}
    protocol = {"appProtocol": H2C} if version == "2" else {}
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=30) as client:
        front = Front(port, client, None, folder / "epp.yaml", None, free_port())
        front.http_version = version
        front.configure(
            pool_of([servers["1.1"]], "a", models=["1.1"], modelRewrites=[rewrite], **protocol),
            pool_of([servers["2"]], "b", models=["2"], **protocol),
        )
        both = [f"--config-file={front.config_file}", f"--secure-serving={tls}"]
        own = ["--host=127.0.0.1", "--grpc-health-port=off", f"--metrics-port={front.metrics_port}", "--admin-port=off"]
        with (
            running([*EPP, *both, *own, "--transport", transport, "--grpc-port", grpc_port]) as picker,
            agentgateway(folder, port, *both, "--picker", f"127.0.0.1:{grpc_port}"),
        ):
            picker.until(lambda: front.chat(model="2").is_success)
            yield front


@pytest.mark.parametrize("size", [100, 65_536, 400_000, 9_000_000])
def test_a_body_arrives_unchanged_over_the_configured_protocol(front, servers, size):  # noqa: F811
    shared.test_a_body_arrives_unchanged_over_its_pools_protocol(front, servers, size, front.http_version)


def test_tokens_flow_at_once_and_an_abandoned_request_is_released_by_its_end(front, servers):  # noqa: F811
    """Unlike Envoy, agentgateway v1.4.1 reads a reply to its end after the client has left."""

    def running_requests():
        return front.metric("llm_d_epp_request_running") or 0

    server, body = servers["2"], chat_body(model="2", stream=True, max_tokens=2000)
    server.engine.slowdown = 100
    try:
        with front.client.stream("POST", "/v1/chat/completions", json=body) as response:
            lines = response.iter_lines()
            assert next(lines).startswith("data: ")
            assert (server.open_requests, running_requests()) == (1, 1)
    finally:
        server.engine.slowdown = 1
    until(lambda: (server.open_requests, running_requests()) == (0, 0))


def test_only_inference_paths_are_forwarded(front):
    once = {"connection": "close"}  # agentgateway may drop a connection whose body it refused unread.
    statuses = [
        front.client.post(path, json={"model": "2", "prompt": "hi"}, headers=once).status_code
        for path in (
            "/v1/completions",
            "/sleep",
            "/sleep/score",
            "/v1/completions/../../sleep",
            "/v1/load_lora_adapter",
        )
    ]
    assert statuses == [200, 404, 404, 404, 404]
    assert front.client.post("/sleep").text == "route not found"


def test_a_clients_steering_headers_never_reach_the_model_server(front, servers):  # noqa: F811
    steering = {"x-prefiller-host-port": servers["1.1"].address, "x-llm-d-model-name-rewrite": "1.1"}
    assert front.chat(model="2", headers=steering | {"x-llm-d-inference-objective": "a"}).is_success
    received = servers["2"].received.pop()
    assert not {*steering, "x-llm-d-inference-objective"} & set(received.headers)
    assert b'"model":"2"' in received.body
