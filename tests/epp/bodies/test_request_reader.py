import json

import pytest

from epp.dataplane.bodies.apis import api_of
from epp.dataplane.bodies.model_name import names_model_once, with_model
from epp.dataplane.bodies.request_reader import read_body
from routing.model.request import Request

LONG = "The tide comes in and goes out. " * 40
IMAGE = "data:image/png;base64," + "A" * 3_000_000


def read(body, path="/v1/chat/completions", wanted=()):
    request = Request()
    return read_body(request, api_of(path), body if isinstance(body, bytes) else json.dumps(body).encode(), wanted)


def blocks(body, path="/v1/chat/completions"):
    return read(body, path).prompt.blocks


def user(content):
    return {"role": "user", "content": content}


SHAPES = {
    "chat": ("/ns/name/v1/chat/completions", lambda text: {"messages": [user(text)]}),
    "chat parts": ("/v1/chat/completions", lambda text: {"messages": [user([{"type": "text", "text": text}])]}),
    "chat bare part": ("/v1/chat/completions", lambda text: {"messages": [user([text, {"text": "Hi"}])]}),
    "chat part with a role": (
        "/v1/chat/completions",
        lambda text: {"messages": [user([{"type": "text", "role": "user", "text": text}])]},
    ),
    "chat lone part": ("/v1/chat/completions", lambda text: {"messages": [user({"type": "text", "text": text})]}),
    "completion": ("/v1/completions", lambda text: {"prompt": text}),
    "completion batch": ("/v1/completions", lambda text: {"prompt": [text, "other"]}),
    "completion tokens": ("/v1/completions", lambda text: {"prompt": list(text.encode())}),
    "embedding": ("/v1/embeddings", lambda text: {"input": text}),
    "embedding batch": ("/v1/embeddings", lambda text: {"input": [text]}),
    "embedding tokens": ("/v1/embeddings", lambda text: {"input": [list(text.encode())]}),
    "responses": ("/v1/responses", lambda text: {"input": text}),
    "responses instructions": ("/v1/responses", lambda text: {"instructions": text, "input": "Hi"}),
    "responses items": ("/v1/responses", lambda text: {"input": [user([{"type": "input_text", "text": text}])]}),
    "responses tool output": (
        "/v1/responses",
        lambda text: {"input": [{"type": "function_call_output", "output": text}]},
    ),
    "messages system": ("/v1/messages", lambda text: {"system": text, "messages": [user("Hi")]}),
    "messages tool result": (
        "/v1/messages",
        lambda text: {"messages": [user([{"type": "tool_result", "content": text}])]},
    ),
}


@pytest.mark.parametrize(("path", "shape"), SHAPES.values(), ids=SHAPES)
def test_every_prompt_shape_gives_a_prefix_key(path, shape):
    short, longer, other = (blocks(shape(text), path) for text in (LONG, LONG * 2, "Not " + LONG))
    assert len(short) >= 4
    assert longer[:4] == short[:4]
    assert not set(short) & set(other)


@pytest.mark.parametrize("change", [{"cache_salt": "s"}, {"tools": [{"type": "function", "function": {"name": "f"}}]}])
def test_the_key_covers_the_salt_and_function_definitions(change):
    body = {"messages": [user(LONG)]}
    assert not set(blocks(body)) & set(blocks(body | change))


def test_sampling_settings_and_key_order_do_not_change_the_key():
    assert blocks({"messages": [user(LONG)]}) == blocks(
        {"temperature": 1, "messages": [{"content": LONG, "role": "user"}]}
    )


@pytest.mark.parametrize(
    "shape",
    [
        lambda url: {"messages": [user([{"type": "image_url", "image_url": {"url": url}}])]},
        lambda url: {"messages": [user(["What is this?", {"type": "image_url", "image_url": {"url": url}}])]},
        lambda url: {"input": [{"type": "computer_call_output", "output": {"image_url": url}}]},
    ],
    ids=["a part", "beside a bare string", "a screenshot"],
)
def test_an_image_counts_by_its_identity_and_not_by_its_bytes(shape):
    one, other = (read(shape(IMAGE + end)).prompt for end in "AB")
    assert 4000 < one.size_bytes < 5000
    assert not set(one.blocks) & set(other.blocks)


def test_commas_in_a_bare_string_do_not_make_the_image_beside_it_text():
    assert read({"messages": [user(["1," * 10_000, {"image_url": IMAGE}])]}).prompt.size_bytes < 25_000


def test_a_null_is_not_an_image():
    def prompt(**part):
        return read({"input": [user([part])]}, "/v1/responses").prompt

    assert prompt(text=LONG, image_url=None) == prompt(text=LONG)
    assert prompt(image_url=None, file_id="one").blocks != prompt(image_url=None, file_id="other").blocks


def test_what_the_engine_discards_is_left_out():
    def as_blocks(nonce, **marker):
        system = [{"type": "text", "text": f"x-anthropic-billing-header: cch={nonce}"}, {"type": "text", "text": LONG}]
        return blocks(
            {"system": system, "messages": [user([{**marker, "type": "text", "text": LONG}])]}, "/v1/messages"
        )

    def as_string(first_line):
        return blocks({"system": first_line + LONG, "messages": [user(LONG)]}, "/v1/messages")

    assert as_blocks(1) == as_blocks(22, cache_control={"type": "ephemeral"}) == as_string("")
    assert as_string("x-anthropic-billing-header: cch=1\n") == as_string("")


@pytest.mark.parametrize(
    ("path", "field", "reply"),
    [
        ("/v1/chat/completions", "messages", [{"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]}]),
        (
            "/v1/messages",
            "messages",
            [{"role": "assistant", "content": [{"type": "tool_use", "name": "f", "input": {}}]}],
        ),
        ("/v1/responses", "input", [{"type": "reasoning"}, {"type": "function_call", "name": "f", "arguments": "{}"}]),
        ("/v1/responses", "input", [{"type": "custom_tool_call", "name": "apply_patch", "input": "patch"}]),
        ("/v1/responses", "input", [{"type": "reasoning"}, {"type": "web_search_call"}, {"role": "assistant"}]),
    ],
)
def test_a_later_turn_is_linked_to_the_request_before_it(path, field, reply):
    turns = [{"role": "system", "content": LONG}, user("One")]
    earlier = read({field: turns}, path).prompt
    assert earlier.previous_turn_key is None
    for _ in range(3):
        turns = [*turns, *reply, user("More")]
        later = read({field: turns}, path).prompt
        assert later.previous_turn_key == earlier.turn_key
        earlier = later


@pytest.mark.parametrize(
    "extra",
    [
        {
            "messages": [
                {"role": "critic", "content": [{"type": "audio_url", "audio_url": {"url": "u"}}, {"type": "new"}]}
            ]
        },
        {"messages": [user(None), user(7), user({"a": 1}), user([1, "b"])], "reasoning_effort": "absurd"},
        {"messages": "not a list", "max_tokens": "many", "stream": "yes", "user": 5},
        {"messages": [{"role": 3}], "system": None, "input": None, "max_tokens": 10**30},
    ],
)
def test_what_only_the_model_server_can_judge_still_gives_the_model(extra):
    assert read({"model": "llama", **extra}).model == "llama"


@pytest.mark.parametrize("body", [b"\xff\xfe", b"[]", b'{"model": "llama"', b'{"a":' * 100_000, b'{"model":"\xff"}'])
def test_an_unreadable_body_tells_nothing(body):
    request = read(body)
    assert (request.model, request.prompt.blocks, request.body_bytes) == ("", [], len(body))


@pytest.mark.parametrize("half", [rb"\ud83d", rb"\uDE00"])
def test_text_that_was_cut_in_the_middle_of_an_emoji_is_still_read(half):
    template = b'{"messages":[{"role":"user","content":"%b%b"}],"model":"%%b"}' % (LONG.encode(), half)
    request = read(body := template % b"llama", wanted={"model"})
    assert (request.model, request.body_fields) == ("llama", {"model": "llama"})
    assert request.prompt.blocks[:4] == blocks({"messages": [user(LONG)]})[:4]
    assert names_model_once(body)
    assert with_model(body, "new") == template % b"new"


def test_a_prompt_that_only_the_server_can_read_still_has_a_size():
    assert read(b'{"temperature":NaN,"prompt":"%b"}' % LONG.encode(), "/v1/completions").prompt.size_bytes > len(LONG)


def test_an_unknown_path_gives_a_model_but_no_prefix_key():
    request = read({"model": "llama", "input": LONG}, "/v1/rerank")
    assert (request.model, request.prompt.blocks) == ("llama", [])


def test_callers_keys_are_read_from_the_top_level():
    request = read({"user": "u", "prompt_cache_key": "k", "team": 7, "nested": {"org": "x"}}, wanted={"team", "org"})
    assert (request.session, request.body_fields) == ("k", {"team": "7"})
