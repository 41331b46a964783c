"""With API keys on, a tenant has a cache of its own, and steers no engine unless its key may."""

import json
import shutil
import subprocess

import anthropic
import openai
import pytest
import yaml

from epp.dataplane.auth.keys import hash_of
from tests.support.processes import EPP, until
from tests.support.stack import chat_body, gateway, model_servers, pool_of, stack

CHAT = "/v1/chat/completions"
STEERING_HEADERS = {
    "x-vllm-priority": "-999",
    "x-data-parallel-rank": "0",
    "x-override-priority": "999",
    "x-override-bootstrap-host": "127.0.0.1",
    "x-sgl-supernode-peer": "127.0.0.1:1",
}


def keys_file(path, **keys):
    """Each key's secret is its name. With no settings, the file is as the first release wrote it."""
    listed = [{"name": name, "sha256": hash_of(name), **settings} for name, settings in keys.items()]
    path.write_text(yaml.safe_dump({"version": 1, "keys": listed}))
    return str(path)


def epp_keys(file, *arguments):
    return subprocess.run([*EPP, "keys", *arguments, "--file", file], check=True, capture_output=True, text=True).stdout


@pytest.fixture(scope="module")
def server():
    with model_servers(models=("demo", "strict")) as [server]:
        yield server


@pytest.fixture(scope="module")
def front(server, tmp_path_factory):
    keys = {"a": {}, "a2": {"tenant": "a"}, "b": {}, "friend": {"cache": "a"}, "ops": {"steer": True}}
    file = keys_file(tmp_path_factory.mktemp("keys") / "keys.yaml", **keys)
    rewrite = {"matches": [{"model": {"value": "alias"}}], "targets": [{"modelRewrite": "demo"}]}
    pools = pool_of([server], modelRewrites=[rewrite]), pool_of([server], "strict", models=["strict"], cacheSalt=False)
    with gateway(*pools, apiKeysFile=file) as front:
        yield front


def post(front, key, body, path=CHAT, **headers):
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = {"x-api-key": key, "content-type": "application/json", **headers}
    return front.client.post(path, content=content, headers=headers)


def salts_sent(front, server, key, body=None, path=CHAT):
    """Every top-level `cache_salt` that the server got."""
    server.received.clear()
    response = post(front, key, body or chat_body(), path)
    assert server.received, response.text
    members = json.loads(server.received[-1].body, object_pairs_hook=list)
    return [value for name, value in members if name == "cache_salt"]


def test_only_its_tenant_and_those_who_share_find_a_prompt_cached(front):
    def cached(key, **fields):
        with openai.OpenAI(base_url=f"{front.url}/v1", api_key=key) as client:
            reply = client.chat.completions.create(**chat_body("private " * 500), extra_body=fields)
        return reply.usage.prompt_tokens_details.cached_tokens > 0

    assert [cached(key) for key in ("a", "b", "a2", "friend", "b")] == [False, False, True, True, True]
    assert [cached(key, cache_salt="mine") for key in ("a", "b", "a")] == [False, False, True]


@pytest.mark.parametrize(
    "path", [CHAT, "/v1/completions", "/v1/responses", "/v1/messages", "/v1/embeddings", f"{CHAT}/batch", "/score"]
)
def test_every_api_that_takes_a_prompt_gets_the_salt(front, server, path):
    body = chat_body(prompt="hello", input="hello")
    assert salts_sent(front, server, "a", body, path) == salts_sent(front, server, "a") != []


@pytest.mark.parametrize("model", ["demo", "alias"])
@pytest.mark.parametrize("size_bytes", [10, 100_000, 1_200_000])
@pytest.mark.parametrize("own", [{}, {"cache_salt": None}])
def test_the_rest_of_the_body_arrives_as_it_was(front, server, model, size_bytes, own):
    [salt] = salts_sent(front, server, "a")
    body = chat_body(model=model, metadata={"cache_salt": "inner", "pad": "x" * size_bytes}, **own)
    assert salts_sent(front, server, "a", body) == [salt]
    assert json.loads(server.received[-1].body) == body | {"model": "demo", "cache_salt": salt}


@pytest.mark.parametrize(
    "members",
    [
        '"cache_salt":"SALT"',
        '"cache\\u005Fsalt":"SALT"',
        '"cache_salt":"SALT","cache_salt":null',
        '"cache_salt":"x","cache_salt":"SALT"',
        '"cache_salt":"SALT","user":"\\ud83d"',
        '"cache_salt":"SALT","cache_salt":[]',
    ],
)
def test_another_tenants_salt_is_of_no_use(front, server, members):
    [stolen] = salts_sent(front, server, "a")
    body = f"{json.dumps(chat_body())[:-1]},{members.replace('SALT', stolen)}}} ".encode()
    salts = salts_sent(front, server, "b", body)
    assert stolen not in salts
    assert len(salts[-1]) == len(stolen)


def test_a_byte_order_mark_changes_nothing(front, server):
    body = json.dumps(chat_body()).encode("utf-8-sig")
    assert salts_sent(front, server, "a", body) == salts_sent(front, server, "a") != []


@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        (json.dumps(chat_body()).encode("utf-16"), "application/json"),
        (json.dumps(chat_body(seed=float("nan"))).encode(), "application/json"),
        (json.dumps(chat_body(cache_salt=["a"])).encode(), "application/json"),
        (json.dumps(chat_body()).encode(), "multipart/form-data; boundary=b"),
    ],
)
def test_a_body_that_only_the_engine_could_read_is_refused(front, body, content_type):
    response = post(front, "a", body, **{"content-type": content_type})
    assert (response.status_code, response.json()["error"]["code"]) == (400, "invalid_request_body")


def test_a_pool_of_strict_servers_can_go_without_the_salt(front, server):
    assert salts_sent(front, server, "a", chat_body(model="strict")) == []


@pytest.mark.parametrize(
    "name",
    [
        *("priority", "\\u0070riority", "lora_path", "kv_transfer_params", "ec_transfer_params", "vllm_xargs"),
        *("routed_dp_rank", "bootstrap_host", "extra_key", "session_params", "rid", "request_id"),
    ],
)
def test_only_a_key_with_the_right_sets_an_engines_own_field(front, server, name):
    def with_value(value):
        return f'{json.dumps(chat_body())[:-1]},"{name}":{value}}}'.encode()

    refused = post(front, "a", with_value("-9"))
    assert (refused.status_code, refused.json()["error"]["code"]) == (403, "field_not_allowed")
    assert post(front, "a", with_value("null")).status_code == 200
    assert post(front, "ops", with_value("-9")).status_code == 200
    assert json.loads(server.received[-1].body)[json.loads(f'"{name}"')] == -9


def test_steering_is_found_in_a_long_conversation_and_in_a_form(front):
    turns = [{"role": role, "content": "x" * 10_000} for role in ("user", "assistant") * 8]
    assert [post(front, "a", chat_body(messages=turns, **own)).status_code for own in ({}, {"priority": 1})] == [
        200,
        403,
    ]
    form = {"data": {"model": "demo", "vllm_xargs": "{}"}, "files": {"file": b"sound"}}
    assert front.client.post("/v1/audio/transcriptions", headers={"x-api-key": "a"}, **form).status_code == 403


@pytest.mark.parametrize(("key", "passed"), [("a", set()), ("ops", set(STEERING_HEADERS))])
def test_only_a_key_with_the_right_sets_an_engines_own_headers(front, server, key, passed):
    assert post(front, key, chat_body(), **STEERING_HEADERS).status_code == 200
    assert set(server.received[-1].headers) & {"x-api-key", *STEERING_HEADERS} == passed


def test_anthropics_client_reads_a_refusal(front):
    with (
        anthropic.Anthropic(base_url=front.url, api_key="wrong") as client,
        pytest.raises(anthropic.AuthenticationError) as refused,
    ):
        client.messages.create(**chat_body())
    body = refused.value.body
    assert (body["type"], body["error"]["type"]) == ("error", "authentication_error")
    assert refused.value.request_id == body["request_id"] == refused.value.response.headers["x-request-id"]


def test_a_released_file_gives_one_salt_on_all_replicas_and_through_edits(server, tmp_path):
    file = keys_file(tmp_path / "keys.yaml", a={}, b={})
    read_only = shutil.copy(file, tmp_path / "copy.yaml")
    read_only.chmod(0o400)
    with stack(pool_of([server]), apiKeysFile=str(read_only), body_mode="BUFFERED") as replica:
        [salt] = salts_sent(replica, server, "a")
    with gateway(pool_of([server]), apiKeysFile=file) as front:
        assert salts_sent(front, server, "a") == [salt]
        rotated = epp_keys(file, "create", "next", "--tenant", "a", "--steer").strip()
        epp_keys(file, "revoke", "a")
        until(lambda: post(front, "a", chat_body()).status_code == 401)
        assert salts_sent(front, server, rotated, chat_body(priority=1)) == [salt]


def test_a_proxy_that_shows_no_body_serves_only_keys_that_may_steer(server, tmp_path):
    file = keys_file(tmp_path / "keys.yaml", a={}, ops={"steer": True})
    with stack(pool_of([server]), apiKeysFile=file, body_mode="NONE") as front:
        assert [post(front, key, chat_body()).status_code for key in ("a", "ops")] == [500, 200]


def test_a_tenant_far_past_its_share_of_the_parser_is_refused_and_no_other_is(server, tmp_path):
    file = keys_file(tmp_path / "keys.yaml", heavy={"models": ["demo"]}, light={})
    costly = b'{"model":"other",%b"n":1}' % b"".join(b'"%x":0,' % number for number in range(900_000))
    with gateway(pool_of([server]), apiKeysFile=file, limits={"maxBufferedBytes": len(costly) + 1000}) as front:

        def heavy_statuses():
            assert post(front, "light", chat_body()).status_code == 200
            return [post(front, "heavy", costly).status_code for _ in range(2)]

        until(lambda: heavy_statuses() == [403, 429], timeout_s=90)  # On a busy machine its share may keep up with it.
        assert post(front, "light", chat_body()).status_code == 200
