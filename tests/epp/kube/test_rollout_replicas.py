"""One rollout between two pickers, through a ConfigMap on a real API server."""

import httpx

from loadtest.harness.ports import free_port
from tests.support.kube import LEAST_RIGHTS
from tests.support.processes import until
from tests.support.rollouts import ALL, canary, manual
from tests.support.stack import model_servers, stack

MAY_KEEP_STATE = [{"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get", "create", "update"]}]


def serving(front):
    return {front.chat().headers["x-served-by"] for _ in range(10)}


def test_a_rollback_on_one_replica_holds_on_another_and_on_one_started_later(namespace):
    pool, port = {"name": "pool", "inferencePool": "pool", "rollout": canary(manual(100), ALL)}, free_port()
    env = namespace.environment(namespace.account(LEAST_RIGHTS + MAY_KEEP_STATE))
    with model_servers(port=port) as [v1], model_servers(host="127.0.0.2", port=port) as [v2]:
        namespace.pool(port)
        namespace.pod("v1", v1.host, {"pod-template-hash": "old"})
        with stack(pool, env=env) as first, stack(pool, env=env) as second:
            namespace.pod("v2", v2.host, {"pod-template-hash": "new"})
            until(lambda: serving(first) == serving(second) == {v2.address})
            url = f"http://127.0.0.1:{first.admin_port}/api/rollouts/command"
            httpx.post(url, json={"action": "rollback"}).raise_for_status()
            until(lambda: serving(second) == {v1.address})
        with stack(pool, env=env) as later:
            assert serving(later) == {v1.address}
