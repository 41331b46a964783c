"""`/v1/models` as the official clients read it, from the lists of real servers."""

import json
from contextlib import AsyncExitStack

import anthropic
import httpx2
import openai
import pytest
from starlette.responses import JSONResponse

from epp.common.http_port import serving
from epp.config.model import Config
from epp.config.options import Options
from epp.dataplane.auth.keys import ApiKey, Keyring, hash_of
from epp.picker import Picker
from routing.config.schema import from_plain
from routing.model.request import Request
from tests.support import extproc
from tests.support.exchange import CAPTURES, Call
from tests.support.observed import ANY_PORTS, started

[VLLM] = json.loads((CAPTURES / "vllm/models.json").read_text())["data"]
[LLAMA_CPP] = json.loads((CAPTURES / "llama-cpp/models.json").read_text())["data"]
PASSED_ON = 418


def listing(*entries):
    """A server that gives this list on every path."""
    return JSONResponse({"object": "list", "data": entries})


class Clients:
    """Their requests go straight to a picker's exchange. One that it routes to a server gets `PASSED_ON`."""

    def __init__(self, picker):
        self.picker = picker
        options = {"api_key": "key", "max_retries": 0}
        self.http = httpx2.Client(transport=httpx2.MockTransport(self._ask), base_url="http://gateway")
        self.openai = openai.OpenAI(base_url="http://gateway/v1", http_client=self.http, **options)
        self.anthropic = anthropic.Anthropic(
            base_url="http://gateway", http_client=self.http, _strict_response_validation=True, **options
        )

    def _ask(self, request):
        call = Call(self.picker.open_exchange)
        [reply] = call.say(extproc.request_headers(request.url.raw_path.decode(), dict(request.headers), end=True))
        call.exchange.close()
        return httpx2.Response(reply.status or PASSED_ON, headers=reply.headers, content=reply.body)


@pytest.fixture
async def clients_of():
    """Takes, for each pool, its servers and its settings."""

    async def start(*pools, gateway=True):
        written = []
        for servers, settings in pools:
            ports = [await running.enter_async_context(serving(app, "127.0.0.1", 0, "port")) for app in servers]
            written.append({"name": f"pool-{len(written)}", "endpoints": [f"127.0.0.1:{n}" for n in ports], **settings})
        picker = Picker(Options(**ANY_PORTS, gateway=gateway), from_plain({"pools": written}, Config))
        await running.enter_async_context(started(picker))
        await picker.models.polled.wait()
        return Clients(picker)

    async with AsyncExitStack() as running:
        yield start


async def test_sglangs_adapter_is_listed_and_routed_by_the_name_that_selects_it(clients_of):
    base = {"id": "llama", "root": "llama", "owned_by": "sglang"}
    adapter = {"id": "sql", "root": "/adapters/sql", "parent": "llama", "owned_by": "sglang"}
    clients = await clients_of(([listing(base, adapter)], {"models": ["llama"]}))
    assert [model.id for model in clients.openai.models.list()] == ["llama", "llama:sql"]
    assert clients.picker.router.pool_for(Request(model="llama:sql"))


@pytest.mark.parametrize("entry", [VLLM, LLAMA_CPP], ids=["vllm", "llama.cpp"])
async def test_each_client_is_told_all_that_the_server_said_but_where_its_files_are(clients_of, entry):
    clients = await clients_of(([listing(entry)], {}))
    told = {name: value for name, value in entry.items() if name != "root"}
    for client in clients.openai, clients.anthropic:
        [model] = client.models.list()
        assert model == client.models.retrieve(entry["id"])
        assert model.to_dict().items() >= told.items()
        assert "root" not in model.to_dict()
        assert model.max_model_len == 2048
    assert (model.type, model.display_name, model.max_input_tokens) == ("model", entry["id"], 2048)
    assert model.created_at.timestamp() == entry["created"]


async def test_a_context_is_the_shortest_that_a_request_may_meet(clients_of):
    def server(base_tokens):
        base = {"id": "base", "max_model_len": base_tokens}
        return listing(
            base, {"id": "sql", "parent": "base", "max_model_len": None}, {"id": "new", "context_length": 500}
        )

    def rewrite(name, **weights):
        targets = [{"modelRewrite": target, "weight": weight} for target, weight in weights.items()]
        return {"matches": [{"model": {"value": name}}], "targets": targets}

    settings = {
        "models": ["base", "absent"],
        "modelRewrites": [rewrite("a", base=9, new=1), rewrite("b", base=1, new=0)],
    }
    clients = await clients_of(([server(8000), server(4000), server(6000)], settings))
    lengths = {model.id: model.max_input_tokens for model in clients.anthropic.models.list()}
    assert lengths == {"base": 4000, "absent": None, "a": 500, "b": 4000, "sql": 4000}


async def test_anthropics_client_pages_both_ways(clients_of):
    models = (
        await clients_of(([listing(*({"id": name, "created": 10**13} for name in "abcde"))], {}))
    ).anthropic.models

    def pages(**query):
        return ["".join(model.id for model in page.data) for page in models.list(**query).iter_pages()]

    assert pages() == pages(lifecycle=["active", "retired"]) == ["abcde"]
    assert pages(limit=2) == ["ab", "cd", "e"]
    assert pages(limit=3, before_id="e") == ["bcd", "a"]
    assert pages(after_id="e") == pages(lifecycle=["retired"]) == [""]
    for query, named in ({"limit": 0}, "limit"), ({"after_id": "z"}, "after_id"):
        with pytest.raises(anthropic.BadRequestError, match=named):
            models.list(**query)


async def test_serve_answers_what_a_lone_pools_server_could_not(clients_of):
    clients = await clients_of(([listing({"id": "a"}, {"id": "b"})], {}), gateway=False)
    assert clients.http.get("/v1/models").status_code == PASSED_ON
    assert clients.openai.models.retrieve("b").id == "b"
    assert [model.display_name for model in clients.anthropic.models.list()] == ["a", "b"]
    clients.picker.authenticator.use(Keyring([ApiKey("web", hash_of("key"), models=("b",))]))
    assert [model.id for model in clients.openai.models.list()] == ["b"]


async def test_serve_joins_pools_unless_it_cannot_ask_the_one_that_takes_any_model(clients_of):
    def pools(**settings):
        return ([listing({"id": "a"})], {"models": ["a"]}), ([listing({"id": "b"})], settings)

    joined = await clients_of(*pools(), gateway=False)
    assert [model.id for model in joined.openai.models.list()] == ["a", "b"]
    unasked = await clients_of(*pools(metrics={"enabled": False}), gateway=False)
    assert unasked.http.get("/v1/models").status_code == PASSED_ON
