"""With API keys on, a stored response is its tenant's alone."""

import json

import pytest

from epp.dataplane.auth.keys import ApiKey, Keyring, hash_of
from tests.support import extproc
from tests.support.exchange import Desk

# Not even the right to steer an engine reaches another tenant's.
KEYS = Keyring(ApiKey(name, hash_of(name), tenant=name[0], steer=True) for name in ("a", "a2", "b"))
RESPONSES = "/v1/responses"


def body(**fields):
    return json.dumps({"model": "llama", "input": "Hello", **fields}).encode()


def ask(desk, key, path, content=None, **headers):
    """The picker's first reply."""
    headers = {"authorization": f"Bearer {key}", **headers}
    if content is None:
        return desk.open(extproc.request_headers(path, headers, end=True)).replies[0]
    messages = extproc.request_headers(path, headers), extproc.request_body(content)
    return desk.open(*messages).replies[0]


def store(desk, key, response_id):
    call = desk.post(body(), path=RESPONSES, headers={"authorization": f"Bearer {key}"})
    reply = json.dumps({"id": response_id}).encode()
    call.say(extproc.response_headers(200, "application/json"), extproc.response_body(reply, end=True))
    return call.replies[0].destination.split(",")[0]


@pytest.fixture
def desk():
    desk = Desk(4, traffic={"algorithm": "RoundRobin"})
    desk.authenticator.use(KEYS)
    return desk


USES = [
    (f"{RESPONSES}/resp_1", None, "GET"),
    (f"{RESPONSES}/resp_1?stream=true", None, "GET"),
    (f"{RESPONSES}/resp_1", None, "DELETE"),
    (f"{RESPONSES}/resp_1/input_items", None, "GET"),
    (f"{RESPONSES}/resp_1/cancel", None, "POST"),
    (f"{RESPONSES}/resp_1/cancel", b"", "POST"),
    (f"{RESPONSES}/resp_1/cancel", b"{}", "POST"),
    *(
        (RESPONSES + operation, body(previous_response_id="resp_1"), "POST")
        for operation in ("", "/compact", "/input_tokens", "/render")
    ),
]


@pytest.mark.parametrize(("path", "content", "method"), USES)
def test_to_another_tenant_a_response_does_not_exist(desk, path, content, method):
    never_issued = ask(desk, "b", path, content, **{":method": method})
    issuer = store(desk, "a", "resp_1")
    foreign = ask(desk, "b", path, content, **{":method": method})
    assert (foreign.status, foreign.error["code"]) == (404, "response_not_found")
    assert (foreign.body, foreign.headers) == (never_issued.body, never_issued.headers)
    for key in "a", "a2":
        assert ask(desk, key, path, content, **{":method": method}).destination == issuer


@pytest.mark.parametrize("path", [f"{RESPONSES}/resp_1", f"{RESPONSES}/resp_1/cancel"])
def test_a_key_for_some_models_reaches_its_own_responses_and_no_others(desk, path):
    desk.authenticator.use(Keyring(ApiKey(name, hash_of(name), tenant=name, models=("llama",)) for name in "ab"))
    issuer = store(desk, "a", "resp_1")
    assert ask(desk, "a", path).destination == issuer
    assert ask(desk, "b", path).status == 404


@pytest.mark.parametrize(
    "path",
    [
        "/v1/%72esponses/resp_1",
        "/v1/responses%2Fresp_1",
        "/v1/responses/resp%5F1",
        "/v1/responses//resp_1",
        "/v1/Responses/resp_1",
        "/v1/responses/resp_1/%63ancel",
        "/v1/responses/resp_1/anything",
        "/v1/responses/resp_b/../resp_1",
        "/team/v1/responses/resp_1/",
        "/v1/responses",
        "/v1/conversations/conv_1/items",
    ],
)
def test_no_spelling_of_a_path_reaches_what_is_not_ones_own(desk, path):
    store(desk, "a", "resp_1")
    store(desk, "b", "resp_b")
    assert ask(desk, "b", path).status == 404


@pytest.mark.parametrize(
    ("path", "content", "status"),
    [
        ("/v1/%72esponses", body(previous_response_id="resp_1"), 404),
        ("/v1/responses%0A", body(previous_response_id="resp_1"), 404),
        (f"{RESPONSES}/resp_b", body(previous_response_id="resp_1"), 404),
        (RESPONSES, body(previous_response_id="resp_b", Previous_Response_Id="resp_1"), 404),
        (RESPONSES, body(previous_response_id="resp_1").replace(b"previous", rb"\u0070revious"), 404),
        (RESPONSES, body(previous_response_id="resp_1", top_p=float("nan")), 400),
        (RESPONSES, body(previous_response_id="resp_1").decode().encode("utf-16"), 400),
        (RESPONSES, body(conversation="conv_1"), 404),
        (RESPONSES, body(conversation={"id": "conv_1"}), 404),
        (RESPONSES, body(input=[{"type": "item_reference", "id": "msg_1"}]), 404),
        (RESPONSES, body(input=[{"id": "msg_1"}]), 404),
        (RESPONSES, body(request_id="resp_1"), 400),
        (RESPONSES, body(request_id="resp_new"), 400),
    ],
)
def test_no_body_reaches_what_is_not_ones_own(desk, path, content, status):
    store(desk, "a", "resp_1")
    store(desk, "b", "resp_b")
    assert ask(desk, "b", path, content).status == status


def test_a_body_that_claims_to_be_a_form_is_checked_too(desk):
    store(desk, "a", "resp_1")
    form = {"content-type": "multipart/form-data; boundary=x"}
    assert ask(desk, "b", RESPONSES, body(previous_response_id="resp_1"), **form).status == 404


def test_a_body_that_the_proxy_does_not_show_is_refused(desk):
    call = desk.open(extproc.request_headers(RESPONSES, {"x-api-key": "b"}, mode=extproc.Mode.NONE))
    assert call.replies[0].status == 400


@pytest.mark.parametrize(
    ("path", "content"),
    [
        (RESPONSES, body(previous_response_id=None, conversation=None, request_id=None)),
        (RESPONSES, body(input=[{"id": "msg_1", "role": "assistant", "content": "Hi"}, {"type": "reasoning"}])),
        (RESPONSES, body(input="half an emoji \ud83d", metadata={"request_id": "mine"})),
        ("/v1/chat/completions", extproc.chat_body(request_id="mine")),
        ("/conversations/v1/chat/completions", extproc.chat_body()),
    ],
)
def test_a_request_that_names_nothing_stored_passes(desk, path, content):
    assert ask(desk, "b", path, content).destination


def test_a_response_from_before_keys_were_on_is_nobodys():
    desk = Desk()
    call = desk.post(body(), path=RESPONSES, headers={"x-llm-d-inference-fairness-id": "b"})
    call.say(extproc.response_headers(200, "application/json"), extproc.response_body(b'{"id":"resp_1"}', end=True))
    desk.authenticator.use(KEYS)
    assert ask(desk, "b", f"{RESPONSES}/resp_1").status == 404


def test_with_keys_off_any_id_passes(desk):
    issuer = store(desk, "a", "resp_1")
    desk.authenticator.use(None)
    assert ask(desk, "b", f"{RESPONSES}/resp_1").destination == issuer
    assert ask(desk, "b", f"{RESPONSES}/resp_unknown").destination
    assert ask(desk, "b", RESPONSES, body(request_id="mine", conversation="conv_1")).destination


def test_a_response_is_found_after_its_pool_is_renamed(desk):
    issuer = store(desk, "a", "resp_1")
    desk.fleet.update(name="renamed")
    assert ask(desk, "a", f"{RESPONSES}/resp_1").destination == issuer
