"""The launchers, with stand-ins for the peers' programs."""

import json
import sys
from itertools import pairwise
from types import SimpleNamespace
from uuid import uuid4

import httpx
import psutil
import pytest

from epp.common.errors import ConfigError
from loadtest.harness import peers
from tests.support.processes import until
from tests.support.stack import chat_body, model_servers

# Listens where it is told, and answers with the arguments that it was given.
WHOLE_ROUTER = """
import json, sys
from http.server import BaseHTTPRequestHandler, HTTPServer

class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(sys.argv[1:]).encode())

after = dict(zip(sys.argv, sys.argv[1:]))
assert after["--host"] == after["--prometheus-host"] == "127.0.0.1"
HTTPServer((after["--host"], int(after["--port"])), Handler).serve_forever()
"""
# Our picker takes the Go EPP's flags and configuration.
GO_EPP = """
import sys
from epp.cli.main import main

sys.argv += ["--host=127.0.0.1", "--admin-port=off", "--shutdown-delay=0"]
main()
"""


@pytest.fixture
def program(tmp_path):
    def write(source):
        (path := tmp_path / "peer").write_text(f"#!{sys.executable}\n{source}")
        path.chmod(0o700)
        return str(path)

    return write


@pytest.fixture
def interfaces(monkeypatch):
    def pretend(**are_up):
        stats = {name: SimpleNamespace(isup=is_up) for name, is_up in are_up.items()}
        monkeypatch.setattr(psutil, "net_if_stats", lambda: stats)

    return pretend


@pytest.mark.parametrize(("name", "capacity"), [("smg", None), ("vllm-router", None), ("vllm-router-programs", 1234)])
def test_a_whole_router_runs_its_cache_aware_policy_on_loopback_until_the_block_ends(program, name, capacity):
    with peers.router(name, program(WHOLE_ROUTER), ["a:1", "b:2"], kv_cache_tokens=1234, model="demo") as router:
        arguments = httpx.post(router.url, json={}).json()
    after = dict(pairwise(arguments))
    assert (after["--policy"], after["--worker-urls"], after["http://a:1"]) == (
        "cache_aware",
        "http://a:1",
        "http://b:2",
    )
    assert json.loads(after.get("--program-scheduling-config-json", "{}")).get("token_capacity_per_dp_rank") == capacity
    assert router.processes[0].poll() is not None


def test_the_go_epps_flags_and_files_lead_envoy_to_every_endpoint(program, interfaces):
    interfaces(lo=True, eth0=False)
    with (
        model_servers(2) as servers,
        peers.router("go-epp", program(GO_EPP), [server.address for server in servers], 0, "demo") as router,
        httpx.Client(base_url=router.url) as client,
    ):
        until(
            lambda: (
                client.post("/v1/chat/completions", json=chat_body(uuid4().hex)) and all(s.received for s in servers)
            )
        )
    assert [process.poll() is not None for process in router.processes] == [True, True]


def test_the_go_epp_is_not_started_where_others_could_reach_it(program, interfaces):
    interfaces(lo=True, eth0=True)
    with (
        pytest.raises(ConfigError, match="unshare"),
        peers.router("go-epp", program("exit('It ran.')"), ["a:1"], 0, "demo"),
    ):
        pass


def test_a_router_that_dies_is_reported_in_its_own_words(program):
    with (
        pytest.raises(ConfigError, match="smg did not start:\nNo such flag"),
        peers.router("smg", program("exit('No such flag')"), ["a:1"], 0, "demo"),
    ):
        pass
