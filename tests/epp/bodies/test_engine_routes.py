"""Routes and cache keys that only one engine has."""

import json

import pytest

from routing.model.load import Load
from tests.support import extproc
from tests.support.exchange import Desk

TEXT = "The tide comes in and goes out. " * 200
IDS = list(range(1000, 3000))


def booked(desk, path, **body):
    desk.post(json.dumps({"model": "m", **body}).encode(), path=path)
    return desk.reservations[-1]


@pytest.mark.parametrize(
    ("path", "field", "first", "more"),
    [
        ("/generate", "text", TEXT, "And then?"),
        ("/generate", "input_ids", IDS, [7]),
        ("/inference/v1/generate", "token_ids", IDS, [7]),
        ("/v1/responses/compact", "input", [{"role": "user", "content": TEXT}], [{"role": "user", "content": "So?"}]),
    ],
)
def test_a_longer_prompt_follows_its_prefix(path, field, first, more):
    desk = Desk(8)
    earlier = booked(desk, path, **{field: first})
    earlier.first_token()
    later = booked(desk, path, **{field: first + more})
    assert later.endpoint is earlier.endpoint
    assert later.record.cached_bytes > 6000


def test_compacting_goes_to_the_endpoint_that_has_the_conversation():
    desk = Desk(8)
    earlier = booked(desk, "/v1/responses", input=TEXT, text={"format": {"type": "text"}})
    earlier.first_token()
    assert booked(desk, "/v1/responses/compact", input=TEXT).record.cached_bytes > 6000


@pytest.mark.parametrize(
    ("body", "limit"),
    [
        ({"sampling_params": {"max_new_tokens": 9}}, 9),
        ({"sampling_params": {"max_tokens": 9}}, 9),
        ({"sampling_params": [{"max_new_tokens": 9}]}, None),
        ({"max_tokens": 1}, None),
    ],
)
def test_the_output_limit_of_generate_is_among_its_sampling_parameters(body, limit):
    request = booked(Desk(1), "/generate", text=TEXT, **body).ticket.request
    assert request.max_output_tokens == limit
    assert request.prompt.size_bytes > len(TEXT)


def test_an_image_beside_a_text_counts_as_an_image_and_not_by_its_bytes():
    prompt = booked(Desk(1), "/generate", text="Hi", image_data="A" * 500_000).ticket.request.prompt
    assert 4000 < prompt.size_bytes < 5000


@pytest.mark.parametrize("field", ["extra_key", "lora_path"])
@pytest.mark.parametrize(("path", "prompt"), [("/generate", "text"), ("/v1/completions", "prompt")])
def test_sglangs_cache_keys_keep_prompts_apart(field, path, prompt):
    def blocks(**key):
        return set(booked(desk, path, **{prompt: TEXT}, **key).ticket.blocks)

    desk = Desk(1)
    assert blocks(**{field: "a"}) == blocks(**{field: "a"})
    assert blocks(**{field: "a"}).isdisjoint(blocks(**{field: "b"}) | blocks())
    assert blocks(**{field: None}) == blocks()


@pytest.mark.parametrize("keeps_it", [False, True])
@pytest.mark.parametrize("turns", [1, 20], ids=["short", "with a remembered history"])
def test_a_changed_billing_line_misses_only_on_an_engine_that_keeps_it(keeps_it, turns):
    def cached_bytes(nonce):
        system = f"x-anthropic-billing-header: cch={nonce}\n{TEXT}"
        messages = [{"role": role, "content": TEXT} for role in ("user", "assistant") * turns]
        reservation = booked(desk, "/v1/messages", system=system, messages=messages)
        reservation.first_token()
        return reservation.record.cached_bytes

    desk = Desk(1)
    (endpoint,) = desk.fleet.pool.endpoints.values()
    desk.fleet.pool.scraped(endpoint, Load(0, 0, keeps_billing_line=keeps_it))
    cached_bytes(1)
    assert cached_bytes(1) > len(TEXT)
    assert (cached_bytes(2) == 0) == keeps_it


def test_a_client_cannot_switch_the_rank_of_llm_ds_sidecar():
    headers = extproc.request_headers(headers={"x-data-parallel-host-port": "10.0.0.9:8001"})
    routed, *_ = Desk().open(headers, extproc.request_body(extproc.chat_body())).replies
    assert "x-data-parallel-host-port" in routed.removed
