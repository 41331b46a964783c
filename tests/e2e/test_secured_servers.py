"""Servers with TLS, keys, names and base paths, behind `epp gateway` and behind the Envoy of `epp render envoy`."""

import os
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from tests.support.certificates import write_pair
from tests.support.processes import EPP, until
from tests.support.secured_servers import SecuredServer, started
from tests.support.stack import H2C, chat_body, gateway, model_servers, pool_of, stack

CHAT = "/chat/completions"
IN_TURN = {"metrics": {"enabled": False}, "traffic": {"algorithm": "RoundRobin"}}


def replace_text(path, text):
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)


@pytest.fixture(scope="module", params=[gateway, stack], ids=["gateway", "rendered"])
def fleet(request, tmp_path_factory):
    """A pool for each case, which has the name of its model."""
    folder = tmp_path_factory.mktemp("secured")
    private, public, picker = (write_pair(folder / name) for name in ("private", "public", "picker"))
    elsewhere = write_pair(folder / "elsewhere", hosts=["models.example"])
    shutil.copy(public / "tls.crt", folder / "renewed.crt")
    trusting = {"caFile": str(private / "tls.crt")}
    client_pair = {"certFile": str(picker / "tls.crt"), "keyFile": str(picker / "tls.key")}
    servers = {}
    pools = []

    def add(name, upstream, *listed, key=None, **settings):
        if key:
            (folder / f"{name}.key").write_text(f"\ufeff{key}\r\n")
            upstream = {**upstream, "apiKeyFile": str(folder / f"{name}.key")}
        endpoints = []
        for number, (host, options) in enumerate(listed):
            server = servers[f"{name}{number or ''}"] = SecuredServer([name], **{"key": key, **options})
            endpoints.append(server.url(host))
        pools.append({"name": name, "models": [name], "endpoints": endpoints, "upstream": upstream, **settings})

    by_name = ("localhost", {"pair": private})
    engine = ("localhost", {"pair": private, "clients": picker, "api": "/llm/v1"})
    provider = ("localhost", {"pair": public, "api": "/v1beta/openai", "has_metrics": False})
    add("engine", trusting | client_pair, engine, key="engine-secret")
    add("provider", {}, provider, key="provider-secret")
    add("open", {}, ("127.0.0.1", {}))
    add("h2", trusting, ("127.0.0.1", {"pair": private}), appProtocol=H2C)
    pods = {"caFile": str(elsewhere / "tls.crt"), "serverName": "models.example"}
    add("pods", pods, ("127.0.0.1", {"pair": elsewhere}))
    add("unverified", {"insecureSkipVerify": True}, ("localhost", {"pair": elsewhere}))
    add("untrusted", {}, by_name, key="untrusted-secret")
    for name, host in ("misnamed", "localhost"), ("misaddressed", "127.0.0.1"):
        add(name, {"caFile": str(elsewhere / "tls.crt")}, (host, {"pair": elsewhere}), key="misnamed-secret")
    add("renewed", {"caFile": str(folder / "renewed.crt")}, by_name)
    add("rotated", {}, ("127.0.0.1", {}), key="old-secret")
    add("paths", {}, ("localhost", {"api": "/a/v1"}), ("127.0.0.1", {"api": "/b/v1"}), key="paths-secret", **IN_TURN)
    add("names", trusting, by_name, ("127.0.0.1", {"pair": private}), by_name, **IN_TURN)
    for name, spare in ("to-open", "open"), ("to-provider", "provider"):
        first = ("localhost", {"pair": private, "api": "/first/v1"})
        add(name, trusting, first, key="first-secret", fallbackTo=[{"pool": spare, "model": spare}])

    create = [*EPP, "keys", "create", "web", "--file", folder / "keys.yaml"]
    key = subprocess.run(create, check=True, capture_output=True, text=True).stdout.strip()
    env = os.environ | {"SSL_CERT_FILE": str(public / "tls.crt")}
    with pytest.MonkeyPatch.context() as patch, started(servers):
        patch.setenv("SSL_CERT_FILE", env["SSL_CERT_FILE"])  # Envoy's file is rendered in this process.
        with request.param(*pools, env=env, apiKeysFile=str(folder / "keys.yaml")) as front:
            patch.undo()
            front.client.headers["authorization"] = f"Bearer {key}"
            yield SimpleNamespace(front=front, servers=servers, folder=folder, is_gateway=request.param is gateway)
            shown = [front.picker.output, front.envoy and front.envoy.output, front.admin("status"), front.metrics()]
    assert "-secret" not in str(shown)
    assert "script" not in str(shown[:2])  # Envoy logs a fault in Lua, and goes on.
    assert key not in str([server.seen for server in servers.values()])


def status_of(fleet, name):
    [pool] = [pool for pool in fleet.front.admin("status")["pools"] if pool["name"] == name]
    return pool["endpoints"][0]


def test_requests_scrapes_and_model_lists_have_the_name_the_path_the_key_and_the_certificate(fleet):
    server = fleet.servers["engine"]
    theirs = {"x-api-key": "theirs", "openai-organization": "theirs", "x-epp-server-name": "theirs"}
    response = fleet.front.client.post(f"/v1{CHAT}?a=1", json=chat_body(model="engine", stream=True), headers=theirs)
    assert response.text.endswith("[DONE]\n\n")
    until(lambda: status_of(fleet, "engine")["running"] is not None)
    for path in f"/llm/v1{CHAT}?a=1", "/llm/metrics", "/llm/v1/models":
        headers = until(lambda path=path: server.last(path)).headers
        assert (headers["host"], headers["authorization"]) == (f"localhost:{server.port}", "Bearer engine-secret")
        assert "theirs" not in headers.values()
        assert not [name for name in headers if name.startswith("x-epp")]
    assert server.server_names == {"localhost"}


def test_a_provider_with_no_metrics_is_a_healthy_pool_that_is_left_in_peace(fleet):
    server = fleet.servers["provider"]
    assert fleet.front.chat(model="provider").status_code == 200
    assert server.last(CHAT).path == f"/v1beta/openai{CHAT}"
    until(lambda: status_of(fleet, "provider")["health"] == "healthy")
    engine = fleet.servers["engine"]
    earlier, scrapes = len(server.seen), len(engine.seen)
    failures = fleet.front.metric("epp_scrape_failures_total", pool="provider")
    until(lambda: len(engine.seen) > scrapes + 3)
    assert len(server.seen) <= earlier + 2  # A minute may have ended meanwhile.
    assert status_of(fleet, "provider")["scrape_problem"] is None
    assert fleet.front.metric("epp_scrape_failures_total", pool="provider") == failures
    [line] = [line for line in fleet.front.picker.output.splitlines() if "was 404" in line]
    assert "Pool provider is taken for a provider" in line


def test_a_pool_with_no_key_gets_none(fleet):
    assert [fleet.front.chat(model=model).status_code for model in ("engine", "open")] == [200, 200]
    assert "authorization" not in fleet.servers["open"].last(CHAT).headers


@pytest.mark.parametrize(
    ("model", "server_name", "version"),
    [("h2", None, "2"), ("pods", "models.example", "1.1"), ("unverified", "localhost", "1.1")],
)
def test_other_ways_to_speak_tls(fleet, model, server_name, version):
    server = fleet.servers[model]
    assert fleet.front.chat(model=model).status_code == 200
    for path in CHAT, "/metrics":
        seen = until(lambda path=path: server.last(path))
        assert (seen.http_version, seen.headers["host"]) == (version, f"{server_name or '127.0.0.1'}:{server.port}")
    assert server.server_names == {server_name}


@pytest.mark.parametrize("model", ["untrusted", "misnamed", "misaddressed"])
def test_a_server_that_cannot_prove_its_name_gets_no_request_and_no_key(fleet, model):
    claimed = {"host": "models.example", "x-epp-server-name": "models.example"}
    assert fleet.front.chat(model=model, headers=claimed).status_code == 503
    until(lambda: status_of(fleet, model)["health"] == "TLS failed")
    assert "CERTIFICATE_VERIFY_FAILED" in status_of(fleet, model)["access_problem"]
    assert not fleet.servers[model].seen


def test_a_refused_key_is_shown_and_not_blamed_on_the_client_until_the_file_has_the_new_one(fleet):
    front = fleet.front
    assert front.chat(model="rotated").status_code == 200
    fleet.servers["rotated"].key = "new-secret"
    refused = front.chat(model="rotated")
    assert (refused.status_code, refused.json()["error"]["code"]) == (502, "upstream_key_refused")
    assert "old-secret" not in refused.text
    status = [*EPP, "status", "--admin-port", str(front.admin_port)]
    until(lambda: status_of(fleet, "rotated")["health"] == "key refused")
    shown = subprocess.run(status, check=True, capture_output=True, text=True).stdout
    assert "key refused" in shown
    assert f"it answered 401 to the key in {fleet.folder / 'rotated.key'}" in shown

    replace_text(fleet.folder / "rotated.key", "new-secret")
    until(lambda: status_of(fleet, "rotated")["health"] == "healthy")
    assert front.chat(model="rotated").status_code == 200
    replace_text(fleet.folder / "rotated.key", "half-secret\nand more")
    until(lambda: "must hold one API key" in front.picker.output)
    assert front.chat(model="rotated").status_code == 200


def test_a_renewed_authority_counts_without_a_restart(fleet):
    assert fleet.front.chat(model="renewed").status_code == 503
    replace_text(fleet.folder / "renewed.crt", "\ufeff" + (fleet.folder / "private/tls.crt").read_text())
    until(lambda: status_of(fleet, "renewed")["running"] is not None)
    # The rendered Envoy reads the file only as it starts.
    until(lambda: fleet.front.chat(model="renewed").status_code == (200 if fleet.is_gateway else 503))


def test_a_resent_request_has_the_name_and_the_path_of_its_new_server(fleet):
    first, second = fleet.servers["paths"], fleet.servers["paths1"]
    for failing, working, host in (first, second, "127.0.0.1"), (second, first, "localhost"):
        failing.fail("busy")
        working.fail(None)
        failing.received.clear()

        def was_resent(failing=failing):
            response = fleet.front.chat(model="paths")
            return response.is_success and failing.received

        until(was_resent)
        seen = working.last(CHAT)
        assert (seen.path, seen.headers["host"]) == (working.api + CHAT, f"{host}:{working.port}")
        assert {seen.path for seen in failing.seen if seen.path.endswith(CHAT)} == {failing.api + CHAT}


def test_a_resend_over_tls_verifies_its_own_servers_name(fleet):
    dead, by_address, same_name = (fleet.servers[name] for name in ("names", "names1", "names2"))
    dead.kill()
    assert [fleet.front.chat(model="names").status_code for _ in range(6)] == [200] * 6
    assert (by_address.server_names, same_name.server_names) == ({None}, {"localhost"})


@pytest.mark.parametrize(
    ("spare", "key", "failure"), [("open", None, "reset"), ("provider", "Bearer provider-secret", "unauthorized")]
)
def test_a_request_that_falls_back_carries_nothing_of_its_first_server(fleet, spare, key, failure):
    first, second = fleet.servers[f"to-{spare}"], fleet.servers[spare]
    first.fail(failure, marker="hello")
    response = fleet.front.chat(model=f"to-{spare}")
    assert (response.status_code, response.headers["x-epp-fallback-pool"]) == (200, spare)
    assert first.last(CHAT).headers["authorization"] == "Bearer first-secret"
    seen = second.last(CHAT)
    assert (seen.path, seen.headers.get("authorization")) == (second.api + CHAT, key)
    assert seen.headers["host"] == (f"localhost:{second.port}" if key else f"127.0.0.1:{fleet.front.port}")
    assert not [name for name in seen.headers if name.startswith("x-epp")]


def test_a_pool_that_gains_tls_after_envoy_was_rendered_is_not_reached_in_the_clear():
    with started({"plain": SecuredServer(["demo"])}) as servers:
        plain = servers["plain"]
        with stack({"name": "a", "endpoints": [plain.url()]}) as front:
            front.configure({"name": "a", "endpoints": [f"https://{plain.address}"]})
            until(lambda: front.chat().status_code == 503)
            plain.seen.clear()
            assert front.chat().status_code == 503
            assert not plain.last(CHAT)


def test_another_gateway_with_tls_and_a_key_is_a_pool(tmp_path):
    pair = write_pair(tmp_path / "inner")
    create = [*EPP, "keys", "create", "outer", "--file", tmp_path / "keys.yaml"]
    (tmp_path / "inner.key").write_bytes(subprocess.run(create, check=True, capture_output=True).stdout)
    tls = ["--tls-cert", pair / "tls.crt", "--tls-key", pair / "tls.key"]
    upstream = {"apiKeyFile": str(tmp_path / "inner.key"), "caFile": str(pair / "tls.crt")}
    with (
        model_servers() as servers,
        gateway(pool_of(servers), flags=tls, apiKeysFile=str(tmp_path / "keys.yaml")) as inner,
        gateway({"name": "east", "endpoints": [f"https://localhost:{inner.port}"], "upstream": upstream}) as outer,
    ):
        assert outer.chat(stream=True).text.endswith("[DONE]\n\n")
        until(lambda: outer.client.get("/v1/models").json()["data"][0]["id"] == "demo")
        until(lambda: outer.admin("status")["pools"][0]["endpoints"][0]["health"] == "healthy")
        assert "authorization" not in servers[0].received[0].headers
