"""The admin port among other users and pickers of one machine, what `epp serve` learns, and a pool's own settings."""

import os
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import httpx
import pytest

from epp.config.options import Options
from loadtest.harness.ports import free_port
from loadtest.model_server.server import DEFAULT_MODEL
from tests.support.processes import EPP, listens, running, until
from tests.support.stack import gateway, model_servers, pool_of, stack

NO_ENDPOINTS = "--config-text=pools: [{name: chat, endpoints: []}]"
SERVE = [*EPP, "serve", NO_ENDPOINTS, "--host=127.0.0.1", "--grpc-health-port=off", "--metrics-port=off"]


@pytest.mark.parametrize("command", ["gateway", "demo"])
def test_the_admin_token_guards_the_admin_port(command):
    admin_port = free_port()
    flags = ["--port=0", "--metrics-port=0", f"--admin-port={admin_port}"]
    url = f"http://127.0.0.1:{admin_port}/api"
    with model_servers() as [server]:
        endpoint = ["--endpoint", server.address] if command == "gateway" else []
        with running([*EPP, command, *flags, *endpoint], env=os.environ | {"EPP_ADMIN_TOKEN": "s3cret"}) as process:
            process.until(lambda: "Listening on" in process.output)
            assert httpx.post(f"{url}/rollouts/command", json={"action": "rollback"}).status_code == 401
            assert httpx.get(f"{url}/status", headers={"authorization": "Bearer s3cret"}).status_code == 200


@contextmanager
def taken(port):
    with ExitStack() as held:
        with suppress(OSError):  # Then something else has it.
            held.enter_context(socket.create_server(("127.0.0.1", port)))
        yield


def test_a_picker_whose_default_admin_port_is_taken_starts_and_says_where_its_page_is():
    grpc_port = free_port()
    with taken(Options().admin_port), running([*SERVE, f"--grpc-port={grpc_port}"]) as picker:
        picker.until(lambda: listens(grpc_port))
        moved = picker.until(lambda: re.search(r"--admin-port (\d+)", picker.output))
        picker.until(lambda: httpx.get(f"http://127.0.0.1:{moved[1]}/api/status").json()["ready"])


def test_an_admin_port_that_was_asked_for_and_is_taken_stops_the_picker():
    port = free_port()
    with taken(port), running([*SERVE, "--grpc-port=0", f"--admin-port={port}"]) as picker:
        assert picker.wait(60) == 1
        assert "choose another with --admin-port" in picker.output


def test_serve_routes_an_adapter_that_a_server_lists_and_leaves_the_model_list_to_the_server():
    with model_servers(adapters=["sql"]) as [server], stack(pool_of([server], models=[DEFAULT_MODEL])) as front:
        until(lambda: front.chat(model="sql").status_code == 200, timeout_s=15)
        assert front.chat(model="unlisted").status_code == 404
        assert front.client.get("/v1/models").content == httpx.get(f"http://{server.address}/v1/models").content


def test_a_request_that_waits_in_a_pool_is_served_after_the_pool_is_renamed():
    one_at_a_time = {"maxConcurrentRequests": 1, "maxQueueSize": 1}
    with (
        model_servers() as [server],
        gateway(pool_of([server], limits=one_at_a_time)) as front,
        ThreadPoolExecutor(2) as clients,
    ):
        server.fail("hang")
        try:
            sent = [clients.submit(front.chat) for _ in range(2)]
            until(lambda: front.admin("status")["pools"][0]["waiting"])
            front.configure_afresh(pool_of([server], limits=one_at_a_time))
        finally:
            server.fail(None)
        assert [each.result().status_code for each in sent] == [200, 200]


def test_an_override_that_names_an_endpoint_outside_the_selector_is_ignored():
    traffic = {
        "endpointOverride": {"type": "Header", "headers": [{"name": "x-to"}]},
        "selector": [{"key": "revision", "values": ["v1"]}],
    }
    with model_servers(2) as (selected, excluded):
        endpoints = [
            {"address": server.address, "labels": {"revision": name}}
            for server, name in ((selected, "v1"), (excluded, "v2"))
        ]
        with gateway({"name": "chat", "endpoints": endpoints, "traffic": traffic}) as front:
            assert front.chat(headers={"x-to": excluded.address}).headers["x-served-by"] == selected.address
