"""What real clients send beside the plain request: compression, session headers and fields that are not set."""

import gzip
import json

import anthropic
import pytest

from tests.support.stack import chat_body, gateway, model_servers, pool_of


@pytest.fixture(scope="module")
def front():
    with model_servers(4) as servers, model_servers(2, models=("split",)) as sides:
        endpoints = [
            {"address": side.address, "labels": {"side": name}} for name, side in zip("ab", sides, strict=True)
        ]
        traffic = {"split": {"label": "side", "weights": {"a": 1, "b": 1}}}
        split = {"name": "split", "models": ["split"], "endpoints": endpoints, "traffic": traffic}
        with gateway(pool_of(servers, models=["demo"]), split) as front:
            yield front


@pytest.mark.parametrize(
    "header", [{"content-encoding": "gzip"}, {"content-encoding": "identity, ZSTD"}, {"x-body-compressed": "zstd"}]
)
def test_a_compressed_body_gets_415(front, header):
    body = gzip.compress(json.dumps(chat_body()).encode())
    response = front.client.post("/v1/chat/completions", content=body, headers=header)
    assert (response.status_code, response.headers["accept-encoding"]) == (415, "identity")
    assert front.chat(headers={"content-encoding": "identity"}).status_code == 200


@pytest.mark.parametrize("header", ["x-claude-code-session-id", "session-id", "session_id"])
def test_a_coding_agents_session_stays_on_its_side_of_a_split(front, header):
    answers = [front.chat(f"task {n}", {header: "one"}, model="split") for n in range(16)]
    assert len({answer.headers["x-served-by"] for answer in answers}) == 1


@pytest.mark.parametrize(
    "unset", [{"tools": []}, {"tools": None}, {"cache_salt": None}, {"functions": None, "instructions": ""}], ids=str
)
def test_a_field_that_is_not_set_keeps_a_prompt_on_its_server(front, unset):
    for number in range(6):
        text = f"{number} {unset} " * 400
        assert front.chat(text).headers["x-served-by"] == front.chat(text, **unset).headers["x-served-by"]


def test_an_unknown_model_is_refused_in_the_shape_of_each_api(front):
    assert front.chat(model="absent").json().keys() == {"error"}
    with (
        anthropic.Anthropic(base_url=front.url, api_key="none") as client,
        pytest.raises(anthropic.NotFoundError) as error,
    ):
        client.messages.create(**chat_body(model="absent"))
    assert (error.value.body["type"], error.value.body["error"]["type"]) == ("error", "not_found_error")
    assert error.value.request_id
