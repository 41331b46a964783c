"""A picker with default settings is stopped or killed, and started again with the same command."""

import json
import signal
from contextlib import contextmanager

import httpx
import pytest

from epp.dataplane.auth.keys import hash_of
from epp.state.picker_file import PickerFile
from loadtest.harness.ports import free_port
from loadtest.model_server.server import DEFAULT_MODEL
from tests.support.processes import EPP, listens, running, until
from tests.support.stack import envoy, model_servers, pool_of


@pytest.fixture
def config_file(tmp_path):
    keys = [{"name": name, "sha256": hash_of(name)} for name in ("shop", "other", "poor")]
    (tmp_path / "keys.yaml").write_text(json.dumps({"version": 1, "keys": keys}))
    with model_servers(4) as servers:
        config = {
            "pools": [pool_of(servers, traffic={"algorithm": "RoundRobin"})],
            "tenants": [{"name": "poor", "nominal": 10}],
            "apiKeysFile": str(tmp_path / "keys.yaml"),
        }
        (tmp_path / "config.yaml").write_text(json.dumps(config))
        yield tmp_path / "config.yaml"


class Client:
    def __init__(self, port):
        self._url = f"http://127.0.0.1:{port}/v1/responses"

    def respond(self, key, text="Hello", **fields):
        body = {"model": DEFAULT_MODEL, "input": text, "max_output_tokens": 2, **fields}
        return httpx.post(self._url, json=body, headers={"x-api-key": key}, verify=False, timeout=60)

    def fetch(self, key, response_id):
        return httpx.get(f"{self._url}/{response_id}", headers={"x-api-key": key}, verify=False, timeout=60)


@contextmanager
def gateway_on(port, config_file):
    with running([*EPP, "gateway", "--config-file", config_file, "--port", port]) as process:
        process.until(lambda: "Listening on" in process.output)
        yield process, Client(port)


@contextmanager
def picker_on(port, config_file):
    public = free_port()
    off = ["--secure-serving=false", "--grpc-health-port=off", "--metrics-port=off", "--shutdown-delay=0"]
    command = [*EPP, "serve", "--config-file", config_file, "--host=127.0.0.1", f"--grpc-port={port}", *off]
    with running(command) as process, envoy(port, public):
        client = Client(public)
        process.until(lambda: listens(port) and client.respond("other").status_code == 200)
        yield process, client


@pytest.mark.parametrize(
    ("started", "stop"), [(gateway_on, signal.SIGTERM), (picker_on, signal.SIGTERM), (picker_on, signal.SIGKILL)]
)
def test_response_ids_their_owners_and_debts_outlast_a_restart(config_file, state_home, started, stop):
    port = free_port()
    with started(port, config_file) as (process, client):
        assert client.respond("poor", "word " * 2000).status_code == 200
        ids = [client.respond("shop").json()["id"] for _ in range(40)]
        if stop == signal.SIGKILL:
            path = until(lambda: next(state_home.rglob("picker-*.sqlite3"), None))
            until(lambda: ids[-1] in [saved.id for saved in PickerFile(path).responses(0, 100)])
        process.send_signal(stop)
        process.wait(60)
    with started(port, config_file) as (_, client):
        assert [client.respond("shop", previous_response_id=name).status_code for name in ids] == [200] * 40
        assert [client.fetch(key, ids[0]).status_code for key in ("shop", "other")] == [200, 404]
        assert client.respond("poor").status_code == 429


def test_a_gateway_whose_configuration_has_moved_says_where_its_state_is(config_file, state_home):
    port = free_port()
    with gateway_on(port, config_file) as (process, client):
        assert client.respond("shop").status_code == 200
        process.terminate()
        process.wait(60)
    [earlier] = state_home.rglob(f"usage-*_{port}.sqlite3")
    with gateway_on(port, config_file.rename(config_file.with_name("moved.yaml"))) as (process, _):
        process.until(lambda: f"--state-dir {earlier.parent}" in process.output)


def test_two_gateways_with_one_configuration_keep_their_state_apart(config_file):
    with gateway_on(free_port(), config_file) as (process, client):
        assert [client.respond("poor", "word " * 2000).status_code for _ in range(2)] == [200, 429]
        process.terminate()
        process.wait(60)
    with gateway_on(free_port(), config_file) as (_, client):
        assert client.respond("poor").status_code == 200
