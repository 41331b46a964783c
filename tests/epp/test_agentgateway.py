"""What agentgateway needs, with no binary: its configuration, and its way of speaking ext-proc."""

import json
import re

import grpc
import pytest
import yaml
from envoy_data_plane.envoy.config.core.v3 import HeaderValue

from epp.cli.render import agentgateway as render
from epp.common.errors import ConfigError
from loadtest.harness.ports import free_port
from tests.support import extproc, go_configs
from tests.support.certificates import write_pair
from tests.support.picker_client import exchange
from tests.support.processes import EPP, listens, running

ENDPOINTS = ["127.0.0.1:8001", "127.0.0.1:8002"]


def as_agentgateway_sends(message):
    """Pseudo-headers come last, and in `value`."""
    headers = (message.request_headers or message.response_headers).headers
    pseudo = [HeaderValue(key=h.key, value=h.raw_value.decode()) for h in headers.headers if h.key.startswith(":")]
    headers.headers = [header for header in headers.headers if not header.key.startswith(":")] + pseudo
    return message


@pytest.fixture(scope="module", params=["h2", "grpcio"])
def channel(request, tmp_path_factory):
    """Over TLS, which agentgateway always uses on Kubernetes."""
    certificates = write_pair(tmp_path_factory.mktemp("tls"))
    config = {"pools": [{"name": "a", "endpoints": ENDPOINTS, "metrics": {"enabled": False}}]}
    off = [f"--{name}-port=off" for name in ("grpc-health", "metrics", "admin")]
    flags = ["--host=127.0.0.1", "--grpc-port", port := free_port(), "--transport", request.param]
    with running([*EPP, *off, *flags, "--cert-path", certificates, "--config-text", json.dumps(config)]) as picker:
        picker.until(lambda: listens(port))
        trust = grpc.ssl_channel_credentials((certificates / "tls.crt").read_bytes())
        with grpc.secure_channel(f"127.0.0.1:{port}", trust, [("grpc.enable_http_proxy", 0)]) as channel:
            yield channel


def converse(channel, body):
    request = extproc.request_body(body[:9], end=False), extproc.request_body(body[9:], end=False)
    headers = as_agentgateway_sends(extproc.request_headers())
    with exchange(channel, headers, *request, extproc.request_body(b"")) as (say, call):
        replies = [next(call)]
        while not replies[-1].end:
            replies.append(next(call))
        say(as_agentgateway_sends(extproc.response_headers(served=replies[0].destination)))
        say(extproc.response_body(b"data: {}\n\n"), extproc.response_body(b"", end=True))
        replies.append(next(call))
        while not replies[-1].end:
            replies.append(next(call))
    return replies


def test_it_gets_one_address_first_and_then_every_byte_in_a_mutation(channel):
    body = extproc.chat_body("x" * 100_000)
    first, *rest = converse(channel, body)
    assert (first.kind, first.destination in ENDPOINTS) == ("request_headers", True)
    # To agentgateway, a body reply with no mutation ends the body.
    assert all(reply.streamed for reply in rest if reply.kind.endswith("_body"))
    assert (extproc.body_of(rest, "request_body"), extproc.body_of(rest, "response_body")) == (body, b"data: {}\n\n")


def test_the_path_is_read_from_value_so_that_prefixes_still_count(channel):
    assert len({converse(channel, extproc.chat_body("y" * 10_000))[0].destination for _ in range(12)}) == 1


@pytest.fixture
def rendered(tmp_path, capsys):
    def rendered(config, **flags):
        (tmp_path / "epp.yaml").write_text(json.dumps(config))
        render(config_file=tmp_path / "epp.yaml", **flags)
        return yaml.safe_load(capsys.readouterr().out)

    return rendered


def test_the_configuration_follows_the_pools_protocol_and_the_pickers_tls(rendered):
    h2c = rendered({"pools": [{"name": "a", "endpoints": [], "appProtocol": "kubernetes.io/h2c"}]})
    plain = rendered(go_configs.KSERVE, secure_serving=False, picker="[::1]:9")
    assert [file["services"][0]["appProtocols"] for file in (h2c, plain)] == [{8000: "Http2"}, {8000: "Http11"}]
    assert "backendTLS" in h2c["backends"][0]["policies"]
    assert plain["backends"] == [{"name": "picker", "host": "[::1]:9"}]


def test_inference_paths_are_routed_and_control_paths_are_not(rendered):
    [route] = rendered(go_configs.KSERVE)["binds"][0]["listeners"][0]["routes"]
    paths = ["/v1/chat/completions", "/v1/messages", "/sleep"]
    assert [p for p in paths if any(re.fullmatch(match["path"]["regex"], p) for match in route["matches"])] == paths[:2]


def test_what_agentgateway_cannot_follow_is_refused(rendered):
    pool = {"name": "a", "endpoints": []}
    with pytest.raises(ConfigError, match="Remove `fallbacks`"):
        rendered({"pools": [pool], "fallbacks": 1})
    for endpoint in "https://gpu-1", "http://gpu-1/llm/v1":
        with pytest.raises(ConfigError, match="no TLS or base path"):
            rendered({"pools": [pool | {"endpoints": [endpoint]}]})
    with pytest.raises(ConfigError, match="the same `apiKeyFile`"):
        rendered({"pools": [pool, pool | {"name": "b", "models": ["b"], "upstream": {"apiKeyFile": "b.key"}}]})
    with pytest.raises(ConfigError, match="one `appProtocol`"):
        rendered({"pools": [pool, pool | {"name": "b", "models": ["b"], "appProtocol": "kubernetes.io/h2c"}]})
