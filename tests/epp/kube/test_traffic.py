"""Requests through real Envoy, while the cluster changes."""

from contextlib import ExitStack, contextmanager

import httpx

from loadtest.harness.ports import free_port
from tests.support.kube import MAY_READ_METRICS, crd
from tests.support.processes import in_a_loop, until
from tests.support.stack import H2C, gateway, model_servers, stack

POOL = {"name": "pool", "inferencePool": "pool", "warmUp": 0}


@contextmanager
def pods_on_one_port(count, **options):
    port = free_port()
    with ExitStack() as started:
        hosts = [f"127.0.0.{number}" for number in range(1, count + 1)]
        yield [started.enter_context(model_servers(host=host, port=port, **options))[0] for host in hosts]


def served_by(front, **options):
    response = front.chat(stream=True, **options)
    assert response.status_code == 200, response.text
    assert response.text.endswith("data: [DONE]\n\n")
    return response.headers["x-served-by"]


def test_a_rolling_update_and_an_api_server_restart_fail_no_request(server, namespace):
    with pods_on_one_port(5, speed=5) as models:
        old, new, late = models[:2], models[2:4], models[4]
        namespace.pool(late.port)
        for model in old:
            namespace.pod(model.host, model.host)
        with (
            stack(
                POOL | {"traffic": {"algorithm": "RoundRobin"}}, env=namespace.environment(namespace.account())
            ) as front,
            in_a_loop(lambda: served_by(front, max_tokens=40), threads=4) as served,
        ):

            def serves_only(*models):
                start = len(served)
                until(lambda: len(served) > start + 20 and set(served[-20:]) == {model.address for model in models})

            serves_only(*old)
            for step, (leaving, joining) in enumerate(zip(old, new, strict=True), 1):
                namespace.pod(joining.host, joining.host)
                namespace.delete("v1", "Pod", leaving.host, grace_s=300)
                serves_only(*old[step:], *new[:step])
                until(lambda leaving=leaving: not leaving.open_requests)
                leaving.kill()
                namespace.delete("v1", "Pod", leaving.host)

            server.kill()
            try:
                serves_only(*new)
            finally:
                server.start()
            namespace.delete("v1", "Pod", new[0].host)
            namespace.pod(late.host, late.host)
            serves_only(new[1], late)


def test_the_gateway_follows_a_pool_from_http_to_h2c_under_load(namespace):
    with pods_on_one_port(1) as [model]:
        namespace.pool(model.port)
        namespace.pod("model", model.host)
        with gateway(POOL, env=namespace.environment()) as front, in_a_loop(lambda: served_by(front), threads=2):
            until(lambda: model.received)
            assert model.received[-1].http_version == "1.1"
            namespace.pool(model.port, appProtocol=H2C)
            until(lambda: model.received[-1].http_version == "2")


def test_a_rewrite_and_an_objective_steer_requests_under_either_header(server, namespace):
    definitions = [crd("llm-d.ai/v1alpha2", kind) for kind in ("InferenceModelRewrite", "InferenceObjective")]
    for definition in definitions:
        server.install(definition)
    of_pool = {"poolRef": {"name": "pool"}}
    rules = [{"matches": [{"model": {"value": "alias"}}], "targets": [{"modelRewrite": "demo"}]}]
    namespace.apply("llm-d.ai/v1alpha2", "InferenceModelRewrite", "alias", spec=of_pool | {"rules": rules})
    namespace.apply("llm-d.ai/v1alpha2", "InferenceObjective", "batch", spec=of_pool | {"priority": -1})
    with pods_on_one_port(1, speed=1) as [model]:
        namespace.pool(model.port, settings="queue: {saturation: {concurrentRequests: 1}}")
        namespace.pod("model", model.host)
        with stack(POOL, env=namespace.environment()) as front:
            assert front.chat(model="alias").json()["model"] == "alias"
            assert b'"demo"' in model.received[-1].body
            long = {"model": "demo", "prompt": "Count.", "max_tokens": 20_000, "stream": True}
            with front.client.stream("POST", "/v1/completions", json=long):
                for header in "x-llm-d-inference-objective", "x-gateway-inference-objective":
                    assert front.chat(headers={header: "batch"}).status_code == 429
                assert front.chat().status_code == 200
    for definition in definitions:
        server.uninstall(definition)


def test_with_the_least_rights_a_split_works_while_a_rollout_and_the_metrics_are_refused_by_name(namespace):
    scraper = {"authorization": f"Bearer {namespace.account([], 'scraper', MAY_READ_METRICS)}"}
    with pods_on_one_port(2) as [v1, v2]:
        namespace.pool(v1.port, settings="rollout: {stableRevision: v1}")
        for name, model in ("v1", v1), ("v2", v2):
            namespace.pod(name, model.host, {"revision": name})
        with stack(POOL, flags=["--metrics-endpoint-auth"], env=namespace.environment(namespace.account())) as front:
            front.picker.until(
                lambda: "`rollout`" in front.picker.output and "pool-rollout-state" in front.picker.output
            )
            assert served_by(front)
            assert httpx.get(f"http://127.0.0.1:{front.metrics_port}/metrics", headers=scraper).status_code == 503
            front.picker.until(lambda: "system:auth-delegator" in front.picker.output)
            namespace.pool(v1.port, settings="traffic: {split: {label: revision, weights: {v2: 1}}}")
            until(lambda: {served_by(front, text=f"Question {number}") for number in range(20)} == {v2.address})
