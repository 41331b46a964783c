"""Which pages the picker serves. A proxy that is the user's own may have a CORS policy."""

import pytest

from epp.common.errors import ConfigError
from epp.config.loading import parse_config
from epp.dataplane.auth.keys import Keyring
from tests.support import extproc
from tests.support.exchange import CAPTURES, Desk

ALLOW_ORIGIN = "access-control-allow-origin"
ELSEWHERE = {"origin": "https://elsewhere.example"}
PREFLIGHT = {
    ":method": "OPTIONS",
    "access-control-request-method": "POST",
    "access-control-request-headers": "authorization,content-type",
}


def listing(*origins):
    return Desk(config={"cors": {"allowOrigins": origins}})


def preflight(desk, origin):
    [reply] = desk.open(extproc.request_headers(headers=PREFLIGHT | {"origin": origin}, end=True)).replies
    return reply


@pytest.mark.parametrize(
    ("origin", "status"),
    [
        ("http://localhost:3000", 200),
        ("https://app.localhost", 200),
        ("http://127.8.0.1", 200),
        ("http://[::1]:5173", 200),
        ("tauri://localhost", 200),
        ("https://chat.example", 200),
        ("chrome-extension://abcdef", 200),
        ("http://chat.example", 403),
        ("https://chat.example:8443", 403),
        ("https://chat.example.elsewhere.example", 403),
        ("http://localhost.elsewhere.example", 403),
        ("http://127.0.0.1.elsewhere.example", 403),
        ("http://notlocalhost", 403),
        ("null", 403),
    ],
)
def test_a_preflight_is_answered_for_loopback_and_listed_origins(origin, status):
    reply = preflight(listing(" HTTPS://Chat.example:443/", "chrome-extension://abcdef"), origin)
    assert (reply.status, reply.headers.get(ALLOW_ORIGIN)) == (status, origin if status == 200 else None)


def test_a_star_or_api_keys_let_any_origin_ask():
    keyed = Desk()
    keyed.authenticator.use(Keyring([]))
    for desk in listing("*"), keyed:
        assert preflight(desk, "null").headers["access-control-allow-headers"] == "authorization,content-type"
    [refusal] = keyed.post(headers=ELSEWHERE).replies
    assert (refusal.status, refusal.headers[ALLOW_ORIGIN]) == (401, ELSEWHERE["origin"])


@pytest.mark.parametrize("was_routed", [True, False])
def test_a_response_gets_the_headers_and_keeps_its_own_vary(was_routed):
    body = [extproc.request_body(extproc.chat_body())] if was_routed else []
    call = listing("*").open(extproc.request_headers(headers=ELSEWHERE), *body)
    [reply] = call.say(extproc.response_headers())
    assert (reply.headers[ALLOW_ORIGIN], reply.appended) == (ELSEWHERE["origin"], ["vary"])


@pytest.mark.parametrize(
    ("headers", "behind_theirs", "behind_ours"),
    [
        ({"content-type": "text/plain"}, None, None),  # No browser's.
        (ELSEWHERE | {"content-type": "text/plain; application/json"}, 403, 403),
        (ELSEWHERE | {"content-type": "multipart/form-data; boundary=x"}, 403, 403),
        (ELSEWHERE | {"content-type": ""}, 403, 403),
        (ELSEWHERE | {"content-type": "Application/JSON; charset=utf-8"}, None, 403),
        (ELSEWHERE | {"content-type": "", ":method": "GET"}, None, 403),
        (ELSEWHERE | {"sec-websocket-version": "13", ":method": "GET"}, 403, 403),
        (ELSEWHERE | {"content-type": "text/plain", ":authority": "elsewhere.example"}, None, 403),
        (ELSEWHERE | {"content-type": "text/plain", "sec-fetch-site": "same-origin"}, None, None),
    ],
)
def test_behind_the_users_proxy_only_what_needs_no_preflight_is_refused(headers, behind_theirs, behind_ours):
    replies = [Desk().post(headers=headers, own_envoy=own).replies[0] for own in (False, True)]
    assert [reply.status for reply in replies] == [behind_theirs, behind_ours]
    assert all(reply.destination or "cors.allowOrigins" in reply.error["message"] for reply in replies)


@pytest.mark.parametrize("origin", ["chat.example", "https://chat.example/app", "https://*.example", "null"])
def test_what_is_no_origin_is_a_configuration_error(origin):
    text = f"pools: [{{name: a, endpoints: []}}]\ncors: {{allowOrigins: ['{origin}']}}"
    with pytest.raises(ConfigError, match=r"(?s)epp\.yaml.*is not an origin"):
        parse_config(text.encode(), "epp.yaml", CAPTURES)
