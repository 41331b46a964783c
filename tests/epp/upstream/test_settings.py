"""What an endpoint's URL and a pool's `upstream` mean, and how mistakes in them are told."""

import json

import pytest

from epp.cli.check import check
from epp.common.errors import ConfigError
from epp.config.model import EndpointConfig, PoolConfig
from epp.config.upstream import Upstream
from epp.discovery.resolver import Resolver
from epp.discovery.scrape.probe import Probe
from epp.upstream.credentials import CredentialFiles, Credentials
from epp.upstream.server import Server
from routing.config.schema import from_plain
from tests.support.certificates import write_pair
from tests.support.secured_servers import SecuredServer


def at_loopback(*_, **__):
    return [(2, 1, 6, "", ("127.0.0.1", 0))]


async def server_at(written, credentials=None):
    [spec] = await Resolver(at_loopback).specs([EndpointConfig(written)])
    return Server.of(spec, credentials or Credentials(), "http")


@pytest.mark.parametrize(
    ("written", "models", "metrics"),
    [
        ("gpu-1:8000", "http://gpu-1:8000/v1/models", "http://gpu-1:8000/metrics"),
        ("https://api.example/v1/", "https://api.example/v1/models", "https://api.example/metrics"),
        ("https://a:80/llm/v1", "https://a:80/llm/v1/models", "https://a:80/llm/metrics"),
        ("http://a/team/vllm", "http://a/team/vllm/v1/models", "http://a/team/vllm/metrics"),
        ("https://a/api/paas/v4", "https://a/api/paas/v4/models", "https://a/api/paas/v4/metrics"),
        ("https://[::1]/v1beta/openai", "https://[::1]/v1beta/openai/models", "https://[::1]/v1beta/openai/metrics"),
    ],
)
async def test_a_base_url_means_what_it_does_to_a_client(written, models, metrics):
    server = await server_at(written)
    assert (server.url("/v1/models"), server.url("/metrics")) == (models, metrics)


async def test_names_of_one_pool_that_share_an_address_get_one_warning(caplog):
    resolver = Resolver(at_loopback)
    for _ in range(2):
        [spec] = await resolver.specs([EndpointConfig("https://gpu-1"), EndpointConfig("https://gpu-2")])
    assert (spec.url.host, caplog.text.count("a pool each")) == ("gpu-2", 1)


async def test_a_metrics_port_of_its_own_gets_no_key():
    async with SecuredServer(["a"]).running() as sidecar:
        pool = from_plain({"name": "a", "endpoints": [], "metrics": {"port": sidecar.port}}, PoolConfig)
        probe = Probe(pool, await server_at("https://localhost:1/llm/v1", Credentials(api_key="secret")))
        await probe.read()
        await probe.close()
    assert "authorization" not in sidecar.last("/metrics").headers


def test_credentials_do_not_print_their_secrets(tmp_path):
    write_pair(tmp_path)
    (tmp_path / "both.pem").write_text((tmp_path / "tls.key").read_text() + (tmp_path / "tls.crt").read_text())
    (tmp_path / "key").write_text("sk-123")
    credentials = CredentialFiles(Upstream(str(tmp_path / "key"), cert_file=str(tmp_path / "both.pem"))).current
    assert (credentials.api_key, "PRIVATE" in credentials.tls.client.key) == ("sk-123", True)
    assert "sk-123" not in repr(credentials)
    assert "PRIVATE" not in repr(credentials)


@pytest.mark.parametrize(
    ("pool", "complaint"),
    [
        ({"upstream": {"apiKeyFile": "absent"}}, "absent: No such file"),
        ({"upstream": {"apiKeyFile": "empty"}}, "must hold one API key"),
        ({"upstream": {"apiKeyFile": "header"}}, "must hold one API key"),
        ({"upstream": {"keyFile": "header"}}, "An API key goes in `apiKeyFile`"),
        ({"upstream": {"caFile": "header"}}, "not a file of PEM certificates"),
        ({"upstream": {"certFile": "a/tls.crt", "keyFile": "b/tls.key"}}, "not a PEM certificate and its"),
        ({"upstream": {"caFile": "a/tls.crt", "insecureSkipVerify": True}}, "keep one"),
        ({"upstream": {"caFile": "a/tls.crt"}, "endpoints": ["gpu-1:8443"]}, "no endpoint is `https://`"),
        ({"endpoints": ["https://gpu-1/a/v1", "https://gpu-1/b/v1"]}, "each base path a pool of its own"),
    ],
)
def test_a_mistake_is_named_and_no_key_is_quoted(tmp_path, pool, complaint):
    write_pair(tmp_path / "a")
    write_pair(tmp_path / "b")
    (tmp_path / "empty").write_text("\n")
    (tmp_path / "header").write_text("Bearer sk-123")
    (tmp_path / "epp.yaml").write_text(json.dumps({"pools": [{"name": "a", "endpoints": ["https://gpu-1"], **pool}]}))
    with pytest.raises(ConfigError, match=complaint) as refused:
        check(tmp_path / "epp.yaml")
    assert "sk-123" not in str(refused.value)
