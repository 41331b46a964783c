"""`epp gateway` with keys, two models, and an HTTP/1.1 and an h2c pool, as official and careless clients meet it."""

import http.client
import json
import socket
import subprocess
from itertools import groupby

import anthropic
import openai
import pytest

from tests.support.processes import EPP, until
from tests.support.stack import H2C, chat_body, gateway, model_servers, pool_of

QUESTION = [{"role": "user", "content": "What did the fox say to the owl? " * 20}]


def keys(*arguments):
    return subprocess.run([*EPP, "keys", *map(str, arguments)], check=True, capture_output=True, text=True).stdout


@pytest.fixture(scope="module")
def keys_file(tmp_path_factory):
    return tmp_path_factory.mktemp("keys") / "keys.yaml"


@pytest.fixture(scope="module")
def key(keys_file):
    return keys("create", "web", "--tenant", "shop", "--priority", 3, "--file", keys_file).strip()


@pytest.fixture(scope="module")
def small_key(keys_file):
    return keys("create", "intern", "--model", "small", "--file", keys_file).strip()


@pytest.fixture(scope="module")
def servers():
    with (
        model_servers(2, models=["small", "unlisted"]) as small,
        model_servers(models=["large"], adapters=["large-sql", "/team/é 1"]) as large,
    ):
        yield small + large


@pytest.fixture(scope="module")
def front(servers, keys_file, key, small_key):
    small = pool_of(servers[:2], "small", models=["small"])
    large = pool_of(servers[2:], "large", models=["large"], appProtocol=H2C)
    with gateway(small, large, apiKeysFile=str(keys_file)) as front:
        front.client.headers["authorization"] = f"Bearer {key}"
        yield front


@pytest.fixture
def received(servers):
    for server in servers:
        server.received.clear()
    return lambda: [request for server in servers for request in server.received]


@pytest.fixture
def client(front, key):
    with openai.OpenAI(base_url=f"{front.url}/v1", api_key=key, max_retries=0) as client:
        yield client


@pytest.mark.parametrize(("model", "version"), [("small", "1.1"), ("large", "2"), ("large-sql", "2")])
def test_the_openai_client_streams_from_each_model(client, received, key, model, version):
    chunks = client.chat.completions.create(model=model, messages=QUESTION, max_tokens=3, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == " the fox and"
    [request] = received()
    assert (request.http_version, request.headers["x-gateway-model-name"]) == (version, model)
    assert key not in str(request.headers)


@pytest.mark.parametrize(("model", "version"), [("small", "1.1"), ("large", "2")])
def test_the_anthropic_client_streams_from_each_model(front, received, key, model, version):
    with anthropic.Anthropic(base_url=front.url, api_key=key, max_retries=0) as client:
        with client.messages.stream(model=model, messages=QUESTION, max_tokens=3) as stream:
            assert stream.get_final_text() == " the fox and"
        again = client.messages.create(model=model, messages=QUESTION, max_tokens=3)
    assert again.usage.cache_read_input_tokens > 100
    assert [(request.http_version, key in str(request.headers)) for request in received()] == [(version, False)] * 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # The client frowns on plain completions.
def test_completions_and_embeddings_pass(client):
    assert client.completions.create(model="large", prompt="Once", max_tokens=2).choices[0].text == " the fox"
    assert len(client.embeddings.create(model="small", input="fox", encoding_format="float").data[0].embedding) == 4


def test_a_chain_of_responses_stays_with_the_server_that_stored_it(client):
    with client.responses.stream(model="small", input="Hello") as stream:
        response = stream.get_final_response()
    for turn in range(6):
        response = client.responses.create(model="small", input=f"Turn {turn}", previous_response_id=response.id)
    assert client.responses.retrieve(response.id).output_text == response.output_text


def test_the_model_list_joins_the_pools_and_shows_only_what_a_key_may_use(client, small_key):
    assert [model.id for model in client.models.list()] == ["small", "large", "large-sql", "/team/é 1"]
    assert [model.id for model in client.with_options(api_key=small_key).models.list()] == ["small"]


def test_each_listed_model_can_be_fetched_by_its_name_and_no_other(client, small_key, received):
    listed = client.models.list().data
    assert [client.models.retrieve(model.id) for model in listed] == listed
    for asking, name in (client, "unlisted"), (client.with_options(api_key=small_key), "large"):
        with pytest.raises(openai.NotFoundError, match=f"{name}. does not exist"):
            asking.models.retrieve(name)
    with pytest.raises(openai.NotFoundError, match="Only inference paths"):
        client.models.delete("small")
    assert received() == []


@pytest.mark.parametrize("path", ["/v1/chat/completions/batch", "/v2/embed"])
def test_vllms_other_inference_paths_are_forwarded_for_the_models_of_a_key(front, small_key, received, path):
    def post(model):
        body = {"model": model, "messages": [QUESTION], "texts": ["fox"]}
        return front.client.post(path, json=body, headers={"authorization": f"Bearer {small_key}"})

    assert post("large").status_code == 403
    post("small")
    assert [(request.path, json.loads(request.body)["model"]) for request in received()] == [(path, "small")]


@pytest.mark.parametrize("count", [90, 100, 480])
def test_a_request_with_many_headers_is_served(front, count):
    assert front.chat(model="small", headers={f"x-{n}": "a" for n in range(count)}).status_code == 200


@pytest.mark.parametrize(
    "ever_more",
    [
        [{f"x-{n}": "a" for n in range(count)} for count in range(480, 500)],
        [{"x-large": "a" * size} for size in range(60 * 1024 - 800, 60 * 1024, 40)],
    ],
    ids=["count", "size"],
)
def test_headers_that_leave_no_room_for_the_gateways_own_get_431(front, ever_more):
    responses = [front.chat(model="small", headers=headers) for headers in ever_more]
    assert [status for status, _ in groupby(response.status_code for response in responses)] == [200, 431]
    first_refusal = next(response for response in responses if response.is_error)
    assert first_refusal.json()["error"]["code"] == "headers_too_large"
    assert first_refusal.headers["content-type"] == "application/json"
    until(lambda: front.metric("epp_open_streams") == 0)
    assert "Left out" not in str(front.admin("explain", id=front.chat(model="small").headers["x-request-id"]))


def test_an_unknown_model_is_answered_as_kaito_does(client, received):
    with pytest.raises(openai.NotFoundError) as refusal:
        client.chat.completions.create(model="unlisted", messages=QUESTION)
    headers = refusal.value.response.headers
    assert (refusal.value.code, received()) == ("model_not_found", [])
    assert (headers["x-kaito-error-source"], headers["x-kaito-requested-model"]) == ("gateway", "unlisted")


def test_both_clients_understand_a_wrong_key(front, client, received):
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    with (
        anthropic.Anthropic(base_url=front.url, api_key="wrong") as other,
        pytest.raises(anthropic.AuthenticationError),
    ):
        other.messages.create(model="small", messages=QUESTION, max_tokens=3)
    assert received() == []


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ('{"model":"small","prompt":"a"}', 200),
        ('{"model":"large","prompt":"a"}', 403),
        ('{"model":"large","model":"small","prompt":"a"}', 400),
        ('{"mod\\u0065l":"large","model":"small","prompt":"a"}', 400),
        ('{"prompt":"a"}', 400),
        ('{"model":"small"', 400),
    ],
)
def test_a_limited_key_must_name_its_model_plainly(front, small_key, received, body, status):
    response = front.client.post("/v1/completions", content=body, headers={"authorization": f"Bearer {small_key}"})
    assert (response.status_code, len(received())) == (status, status == 200)


def test_a_client_cannot_steer_itself_or_claim_a_tenant(front, servers, received):
    claims = {
        "x-epp-pool": "large",
        "x-gateway-destination-endpoint": servers[2].address,
        "x-prefiller-host-port": servers[2].address,
        "x-gateway-model-name-rewrite": "unlisted",
        "x-llm-d-inference-fairness-id": "someone-else",
        "x-llm-d-inference-objective": "urgent",
        "x-envoy-max-retries": "50",
    }
    response = front.chat(model="small", headers=claims | {"x-gateway-model-name": "large", "x-own": "kept"})
    [request] = received()
    assert (request.http_version, json.loads(request.body)["model"]) == ("1.1", "small")
    assert (request.headers["x-gateway-model-name"], request.headers["x-own"]) == ("small", "kept")
    assert not claims.keys() & request.headers.keys()
    assert ["Tenant", "shop, priority 3"] in front.admin("explain", id=response.headers["x-request-id"])["facts"]


@pytest.mark.parametrize(
    ("path", "forwarded_as"),
    [
        ("/v1/chat/completions?api-version=1", "/v1/chat/completions?api-version=1"),
        ("//v1/./chat//completions", "/v1/chat/completions"),
        ("/v1/classify", "/v1/classify"),
        ("/v1/load_lora_adapter", None),
        ("/metrics", None),
        ("/v1/responses/../../sleep", None),
        ("/v1/responses/%2e%2e/%2e%2e/sleep", None),
        ("/v1/responses/..%2f..%2fsleep", None),
        ("/sleep?/v1/chat/completions", None),
    ],
)
def test_only_inference_paths_are_forwarded(front, key, received, path, forwarded_as):
    connection = http.client.HTTPConnection("127.0.0.1", front.port)  # It leaves a path as it is.
    connection.request("POST", path, json.dumps(chat_body(model="small")), {"x-api-key": key})
    response = connection.getresponse()
    assert [request.path for request in received()] == ([forwarded_as] if forwarded_as else [])
    assert forwarded_as or (response.status, json.load(response)["error"]["code"]) == (404, "path_not_forwarded")
    connection.close()


def test_health_needs_no_key(front):
    assert front.client.get("/health", headers={"authorization": ""}).status_code == 200


def test_a_health_check_in_http_1_0_needs_no_host(front):
    with socket.create_connection(("127.0.0.1", front.port), timeout=60) as connection:
        connection.sendall(b"GET /health HTTP/1.0\r\n\r\n")
        assert connection.recv(4096).startswith(b"HTTP/1.0 200")


def test_keys_are_made_and_revoked_while_it_runs(front, keys_file):
    headers = {"authorization": "Bearer " + keys("create", "brief", "--file", keys_file).strip()}
    until(lambda: front.chat(model="small", headers=headers).status_code == 200)
    keys("revoke", "brief", "--file", keys_file)
    until(lambda: front.chat(model="small", headers=headers).status_code == 401)
    assert front.chat(model="small").status_code == 200
