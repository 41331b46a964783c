"""Pages in Chromium on other origins, before `epp gateway` and before `epp serve` behind Envoy."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml

from epp.dataplane.auth.keys import hash_of
from tests.support.browser import browser_page
from tests.support.processes import until
from tests.support.stack import chat_body, gateway, model_servers, pool_of, stack

KEY = "epp-browser"
CHAT = "/v1/chat/completions"
# Reads a response piece by piece into `window.text`. What the browser forbids gives {blocked: true}.
FETCH = """async ([url, options]) => {
  window.text = "";
  let response;
  try { response = await fetch(url, options); } catch { return {blocked: true}; }
  for await (const piece of response.body?.pipeThrough(new TextDecoderStream()) ?? []) window.text += piece;
  return {status: response.status, headers: Object.fromEntries(response.headers), text: window.text};
}"""
BLOCKED = {"blocked": True}


class BlankPage(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("content-type", "text/html")
        self.end_headers()


class Browser:
    """Every name under .test leads to loopback, so each is a site of its own."""

    def __init__(self, page, port):
        self.page = page
        self._port = port

    def origin(self, host):
        return f"http://{host}:{self._port}"

    def visit(self, host):
        self.page.goto(self.origin(host))

    def fetch(self, url, **options):
        return self.page.evaluate(FETCH, [url, options])

    def chat(self, front, key="none", path=CHAT, **fields):
        return self.fetch(front.url + path, **as_an_sdk(key, **fields))


def as_an_sdk(key, **fields):
    headers = {"content-type": "application/json", "authorization": f"Bearer {key}", "x-stainless-lang": "js"}
    return {"method": "POST", "headers": headers, "body": json.dumps(chat_body(**fields))}


@pytest.fixture(scope="module")
def browser():
    flags = ["--host-resolver-rules=MAP *.test 127.0.0.1", "--no-proxy-server"]
    with ThreadingHTTPServer(("127.0.0.1", 0), BlankPage) as site, browser_page(flags) as page:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield Browser(page, site.server_port)
        site.shutdown()


@pytest.fixture(scope="module")
def server():
    with model_servers() as [server]:
        yield server


@pytest.fixture(scope="module", params=[gateway, stack], ids=["gateway", "serve"])
def start(request, server):
    @contextmanager
    def started(**settings):
        with request.param(pool_of([server], models=server.models), **settings) as front:
            yield front

    return started


@pytest.fixture(scope="module")
def keyless(start, browser):
    cors = {"allowOrigins": [browser.origin("Chat.test") + "/"]}
    with start(cors=cors, flags=["--allow-origin", browser.origin("flag.test")]) as front:
        yield front


@pytest.fixture(scope="module")
def keyed(start, tmp_path_factory):
    file = tmp_path_factory.mktemp("keys") / "keys.yaml"
    file.write_text(yaml.safe_dump({"version": 1, "keys": [{"name": "web", "sha256": hash_of(KEY)}]}))
    with start(apiKeysFile=str(file)) as front:
        yield front


def test_with_a_key_a_page_on_any_origin_streams_a_chat(keyed, browser, server):
    browser.visit("anywhere.test")
    server.fail("stall")
    browser.page.evaluate(
        f"call => {{ window.reply = ({FETCH})(call) }}", [keyed.url + CHAT, as_an_sdk(KEY, stream=True)]
    )
    browser.page.wait_for_function("window.text.includes('data:')")  # The server still holds the other tokens.
    assert "[DONE]" not in browser.page.evaluate("window.text")
    server.fail(None)
    reply = browser.page.evaluate("window.reply")
    *events, last = reply["text"].removeprefix("data: ").split("data: ")
    assert "".join(json.loads(event)["choices"][0]["delta"]["content"] for event in events).startswith(" the fox and")
    assert last == "[DONE]\n\n"
    assert keyed.admin("explain", id=reply["headers"]["x-request-id"])["status"] == 200
    assert "origin" not in server.received[-1].headers  # The server may be a gateway with no keys.


def test_a_page_can_read_our_own_replies(keyed, browser, server):
    browser.visit("anywhere.test")
    refused = browser.chat(keyed, "wrong")
    assert (refused["status"], refused["headers"]["www-authenticate"]) == (401, "Bearer")
    assert json.loads(browser.chat(keyed, KEY, model="other")["text"])["error"]["code"] == "model_not_found"
    listed = browser.fetch(f"{keyed.url}/v1/models", headers={"x-api-key": KEY, "anthropic-version": "2023-06-01"})
    assert json.loads(listed["text"])["first_id"] == server.models[0]
    assert browser.fetch(f"{keyed.url}/health")["status"] == 200
    server.fail("reset")
    assert json.loads(browser.chat(keyed, KEY)["text"])["error"]["code"] == "no_endpoints"
    server.fail(None)


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1", "chat.test", "flag.test"])
def test_with_no_keys_loopback_and_listed_origins_are_served(keyless, browser, host):
    browser.visit(host)
    assert browser.chat(keyless, stream=True)["text"].endswith("[DONE]\n\n")


def test_with_no_keys_another_sites_page_cannot_reach_a_model_server(keyless, browser, server):
    def refusals():
        return keyless.metric("epp_refusals_total", reason="origin_not_allowed") or 0

    server.received.clear()
    before = refusals()
    browser.visit("elsewhere.test")
    assert browser.chat(keyless) == BLOCKED
    assert browser.fetch(f"{keyless.url}/v1/models") == BLOCKED
    # A browser sends these with no preflight: as plain text, with no type, as a form, and with `Origin: null`.
    for body in "text", "new Blob([text])", "new FormData()":
        for policy in "", "same-origin":
            options = f"{{method: 'POST', mode: 'no-cors', referrerPolicy: '{policy}', body: {body}}}"
            script = f"([url, text]) => fetch(url, {options}).then(() => {{}}, () => {{}})"
            browser.page.evaluate(script, [keyless.url + CHAT, json.dumps(chat_body())])
    assert (refusals() - before, list(server.received)) == (8, [])


def test_nor_can_one_whose_name_leads_to_the_gateway(keyless, browser):
    browser.page.goto(f"http://elsewhere.test:{keyless.port}/health")
    assert browser.fetch(CHAT, **as_an_sdk("none"))["status"] == 403


def test_a_reload_changes_the_origins(start, browser, server):
    with start(cors={"allowOrigins": [browser.origin("old.test")]}) as front:
        front.configure(pool_of([server]), cors={"allowOrigins": [browser.origin("new.test")]})
        browser.visit("new.test")
        until(lambda: browser.chat(front).get("status") == 200)
        browser.visit("old.test")
        until(lambda: browser.chat(front).get("status") != 200)


def test_a_page_can_read_that_a_path_is_not_forwarded(browser, server):
    browser.visit("localhost")
    with gateway(pool_of([server])) as front:
        assert json.loads(browser.chat(front, path="/v1/files")["text"])["error"]["code"] == "path_not_forwarded"


def test_a_page_can_read_that_the_picker_is_down(browser, server):
    browser.visit("localhost")
    with stack(pool_of([server])) as front:
        front.picker.kill()
        front.picker.wait()
        assert json.loads(browser.chat(front)["text"])["error"]["code"] == "picker_unavailable"
