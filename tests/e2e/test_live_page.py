"""The live page in Chromium, over one real gateway. Each test looks at a desktop's width and a phone's at once."""

import os
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

import httpx
import pytest
from playwright.sync_api import expect

from epp.telemetry.admin.decisions import LARGEST_SAMPLE
from tests.support.browser import browser_page
from tests.support.processes import EPP, in_a_loop, until
from tests.support.rollouts import ALL, analysed, canary, manual
from tests.support.stack import chat_body, gateway, model_servers, pool_of

TOKEN = "sesame"
SCREENS = {"desktop": {"width": 1280, "height": 800}, "phone": {"width": 375, "height": 667}}
HTML = '<img src=x onerror="document.title=1"><b>bold</b>'
TENANT = "x-llm-d-inference-fairness-id"
OBJECTIVE = "x-llm-d-inference-objective"
WITH_TOKEN = os.environ | {"EPP_ADMIN_TOKEN": TOKEN}

_numbers = count()


def bearer(token):
    return {"authorization": f"Bearer {token}"}


class Operator:
    def __init__(self, front, pages):
        self.front = front
        self.pages = pages
        self.url = f"http://127.0.0.1:{front.admin_port}/"

    def configure(self, *pools, **settings):
        """Waits until the pools are in force. Their names must be new, or their number of endpoints."""

        def is_in_force():
            shown = httpx.get(f"{self.url}api/status", headers=bearer(TOKEN)).json()["pools"]
            sizes = {pool["name"]: pool["endpoint_count"] for pool in shown if not pool["removed"]}
            return sizes == {pool["name"]: len(pool["endpoints"]) for pool in pools}

        self.front.configure(*pools, **settings)
        until(is_in_force)

    def look(self):
        for page in self.pages:
            page.set_extra_http_headers(bearer(TOKEN))
            page.goto(self.url)

    def sees(self, selector, text):
        for page in self.pages:
            expect(page.locator(selector).first).to_contain_text(text)

    def epp(self, *words):
        command = [*EPP, *words, f"--admin-port={self.front.admin_port}"]
        return subprocess.run(command, env=WITH_TOKEN, capture_output=True, text=True, check=True).stdout


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    flags = ["--state-dir", tmp_path_factory.mktemp("state")]
    with (
        gateway({"name": "first", "endpoints": []}, flags=flags, env=WITH_TOKEN) as front,
        browser_page(viewport=SCREENS["desktop"]) as desktop,
    ):
        expect.set_options(timeout=30_000)
        phone = desktop.context.browser.new_page(viewport=SCREENS["phone"], is_mobile=True, has_touch=True)
        yield Operator(front, [desktop, phone])


@pytest.fixture
def operator(shared):
    """In every test the page throws nothing, fetches nothing from elsewhere, and is no wider than its screen."""
    faults, fetched = [], []
    listeners = {"pageerror": lambda error: faults.append(error), "request": lambda asked: fetched.append(asked.url)}
    for page in shared.pages:
        for event, listener in listeners.items():
            page.on(event, listener)
    yield shared
    for page in shared.pages:
        assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
        page.mouse.move(0, 0)
        page.goto("about:blank")
        for event, listener in listeners.items():
            page.remove_listener(event, listener)
    assert faults == []
    assert all(address.startswith(shared.url) for address in fetched)


@pytest.fixture
def servers():
    with model_servers(2) as servers:
        yield servers


def new_pool(servers, **settings):
    return pool_of(servers, f"pool-{next(_numbers)}", **settings)


def tile(title):
    return f".tile:has-text('{title}')"


def row(within, text):
    return f"{within} tr:has-text('{text}')"


def test_dead_servers_are_the_first_thing_on_the_page_and_in_epp_status(operator, servers):
    operator.configure(new_pool(servers))
    operator.look()
    operator.sees("#state", "Serving")
    for server in servers:
        server.kill()
    with in_a_loop(lambda: operator.front.chat().status_code, pause_s=0.1) as statuses:
        operator.sees("#state", "Failing")
        operator.sees("main > :first-child", "No endpoint can serve: 2 unreachable")
        operator.sees("main > :first-child", re.compile(r"\d+ of \d+ recent requests (failed with|got) 503"))
        operator.sees(f"{tile('Errors a second')}.bad b", re.compile("[1-9]"))
        for page in operator.pages:
            expect(page.locator("#troubles")).to_be_in_viewport(ratio=1)
            expect(page).to_have_title("Failing · inference-picker")
        assert operator.epp("status").startswith("Critical, pool pool-")
        for page in operator.pages:
            page.locator("#troubles").get_by_role("button", name="Explain one").first.click()
        operator.sees("dialog", "503")
    assert set(statuses) == {503}


def test_one_dead_server_of_two_is_named_and_listed_first(operator, servers):
    operator.configure(new_pool(servers))
    dead = max(servers, key=lambda server: (len(server.address), server.address))
    dead.kill()
    operator.look()
    operator.sees("#state", "Degraded")
    operator.sees("#troubles", f"Unreachable: {dead.address}")
    operator.sees(".pool tbody tr", dead.address)


def test_refusals_for_an_unknown_model_are_counted_and_a_clients_text_stays_text(operator, servers):
    operator.configure(new_pool(servers, models=["demo"]))
    operator.front.chat(headers={TENANT: HTML})
    for _ in range(3):
        assert operator.front.chat(model=HTML, headers={"x-request-id": HTML}).status_code == 404
    operator.look()
    operator.sees("#troubles", re.compile(r"3 of \d+ recent requests got 404 model_not_found.*<b>bold</b>"))
    operator.sees(f"{row('#unrouted', 'model_not_found')} .number", "3")
    operator.sees("#state", "Serving")
    operator.sees("#usage", HTML)
    for page in operator.pages:
        page.get_by_role("button", name=HTML).first.click()
        expect(page.locator("dialog .sentence")).to_contain_text(f"Refused: The model '{HTML}' does not exist.")
        expect(page.locator("img, b:text-is('bold')")).to_have_count(0)


@contextmanager
def frozen(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def test_figures_that_are_not_fresh_have_their_age_and_the_cause(operator, servers):
    def is_stale(state, cause, age=r"\d+"):
        operator.sees("#state", state)
        operator.sees("#stale", re.compile(rf"{cause}.* These figures are {age} s old\."))
        for page in operator.pages:
            expect(page.locator("#stale")).to_be_in_viewport(ratio=1)

    def press(button):
        for page in operator.pages:
            page.get_by_role("button", name=button).click()

    def is_fresh():
        operator.sees("#state", "Serving")
        for page in operator.pages:
            expect(page.locator("#stale")).to_be_hidden()

    operator.configure(new_pool(servers))
    operator.look()
    is_fresh()
    press("Pause")
    is_stale("Paused", "You have paused", age=r"([2-9]|\d\d+)")
    press("Resume")
    is_fresh()
    with frozen(operator.front.picker):
        is_stale("No answer", "may be frozen")
    is_fresh()
    for page in operator.pages:
        page.set_extra_http_headers(bearer("an earlier token"))
    is_stale("Token refused", "refused the admin token")
    for page in operator.pages:
        page.set_extra_http_headers(bearer(TOKEN))
    is_fresh()
    for page in operator.pages:
        page.route("**/api/status", lambda route: route.abort("connectionrefused"))
    is_stale("No connection", "cannot be reached")
    for page in operator.pages:
        page.unroute("**/api/status")


def test_a_browser_that_was_given_the_token_as_a_password_gets_figures(shared, servers):
    shared.configure(new_pool(servers))
    with shared.pages[0].context.browser.new_context(http_credentials={"username": "", "password": TOKEN}) as context:
        page = context.new_page()
        page.goto(shared.url)
        expect(page.get_by_role("status")).to_have_text("Serving")


def test_a_refresh_keeps_sideways_scroll_focus_selection_and_what_was_typed(operator, servers):
    def refreshes_with_new_figures(page):
        answered = page.locator(tile("Answered a second"))
        for _ in range(2):
            expect(answered).not_to_have_text(answered.text_content())

    names = [{"address": server.address, "name": f"server-{n}"} for n, server in enumerate(servers)]
    operator.configure(new_pool(servers, metrics={"enabled": False}) | {"endpoints": names})
    operator.look()
    with in_a_loop(operator.front.chat, pause_s=0.1):
        for page in operator.pages:
            endpoints = page.get_by_role("group", name="Endpoints of")
            page.get_by_label("Request id").fill("half an id")
            endpoints.get_by_text("server-0").select_text()
            endpoints.focus()
            scrolled = endpoints.evaluate("scroller => { scroller.scrollLeft = 9999; return scroller.scrollLeft }")
            assert (scrolled > 0) == (page.viewport_size == SCREENS["phone"])
            refreshes_with_new_figures(page)
            assert endpoints.evaluate("scroller => scroller.scrollLeft") == scrolled
            assert page.evaluate("getSelection().toString()") == "server-0"
            expect(endpoints).to_be_focused()
            expect(page.get_by_label("Request id")).to_have_value("half an id")
            endpoints.scroll_into_view_if_needed()
            expect(endpoints.get_by_text("Cache contents")).to_be_in_viewport()
            expect(endpoints.get_by_text("server-0")).to_be_in_viewport(ratio=1)

            # New requests would push a selected one off the list.
            page.evaluate("getSelection().selectAllChildren(document.querySelector('#decisions code'))")
            selected = page.evaluate("getSelection().toString()")
            refreshes_with_new_figures(page)
            expect(page.locator("#decisions h2")).to_contain_text("held still")
            newest = page.locator("#decisions code").first
            assert newest.text_content() == selected == page.evaluate("getSelection().toString()")
            page.evaluate("getSelection().empty(); document.activeElement.blur()")
            expect(newest).not_to_have_text(selected)


def test_it_says_why_a_canary_was_promoted_and_its_split_agrees_with_the_rollout(operator, servers):
    steps = analysed(50, interval="500ms", minRequests=3), manual(100)
    listed = [{"address": server.address, "labels": {"revision": f"v{n}"}} for n, server in enumerate(servers, 1)]
    operator.configure(new_pool(servers, rollout=canary(*steps, stable="v1")) | {"endpoints": listed})
    operator.look()
    numbers = count()
    with in_a_loop(lambda: operator.front.chat(f"question {next(numbers)}"), pause_s=0.05):
        operator.sees(".summary", "step 2 of 2, v2 has 100% of traffic")
        # v1 served much of the pool's sample, all of it under the first step's weights.
        operator.sees(row(".split", "stable"), "v1stable0%0%1")
        operator.sees(row(".split", "canary"), "v2canary100%100%1")
    operator.epp("rollout", "promote")
    why = "Promoted v2. Its checks passed at 50% of traffic; an operator approved it at 100% of traffic."
    operator.sees(".summary", why)
    operator.sees(".history", "Step 1, at 50% of traffic: its checks passedpassed errors: 0 is at most 0.05")
    said = operator.epp("rollout", "status")
    assert why in said
    assert "  Step 1, at 50% of traffic: its checks passed\n    errors passed: 0 is at most 0.05\n" in said


def test_a_server_that_was_rolled_back_is_not_warming_up(operator, servers):
    listed = [{"address": server.address, "labels": {"revision": f"v{n}"}} for n, server in enumerate(servers, 1)]
    pool = new_pool(servers, rollout=canary(manual(50), ALL), warmUp="1h")
    operator.configure(pool | {"endpoints": listed[:1]})
    operator.configure(pool | {"endpoints": listed})
    operator.look()
    newcomer = row(".pool", servers[1].address)
    operator.sees(newcomer, "warming up")
    operator.epp("rollout", "rollback")
    operator.sees(newcomer, "rolled back healthy")
    operator.sees("#troubles", "Rolled back v2: an operator asked.")


def test_a_busy_pool_leaves_a_quiet_ones_figures(operator, servers):
    with model_servers(1, models=["rare"]) as others:
        operator.configure(new_pool(others, models=["rare"]), new_pool(servers, traffic={"algorithm": "Random"}))
        operator.front.chat(model="rare", stream=True).raise_for_status()
        with ThreadPoolExecutor(4) as threads:
            assert all(threads.map(lambda _: operator.front.chat(max_tokens=1).is_success, range(LARGEST_SAMPLE)))
        operator.look()
        operator.sees(".pool:has-text('models: any')", f"last {LARGEST_SAMPLE} requests")
        operator.sees(
            f".pool:has-text('models: rare') {tile('Median first token')}", re.compile(r"\d m?slast 1 request")
        )


def test_of_many_pools_the_one_in_trouble_comes_first_and_the_rest_can_be_opened(operator, servers):
    well = [new_pool(servers[:1], models=[f"model-{n}"]) for n in range(14)]
    empty = new_pool([], models=["nowhere"])
    operator.configure(*well, empty)
    operator.look()
    operator.sees(".pool h2", f"{empty['name']} Failing")
    for page in operator.pages:
        page.get_by_role("button", name="Show all 15").click()
        page.get_by_role("button", name=well[-1]["name"], exact=True, expanded=False).click()
        expect(page.get_by_role("group", name=f"Endpoints of {well[-1]['name']}")).to_be_visible()


def test_an_id_is_shown_whole_and_its_explanation_has_a_sentence_and_a_key(operator, servers):
    operator.configure(new_pool(servers))
    for _ in range(2):
        request_id = operator.front.chat("a long story " * 500, stream=True).headers["x-request-id"]
    operator.look()
    operator.sees("#decisions code", request_id)
    for page in operator.pages:
        shown = page.locator("#decisions code").first
        assert shown.evaluate("code => code.scrollWidth <= code.clientWidth")
        page.get_by_label("Request id").fill(shown.inner_text())
        page.get_by_role("button", name="Explain", exact=True).click()
        dialog = page.get_by_role("dialog")
        sentence = r"Sent to [\d.:]+: it holds \d{2,}% of the prompt; first token in [\d.]+ m?s\."
        expect(dialog.locator(".sentence")).to_contain_text(re.compile(sentence))
        assert dialog.locator("th").all_inner_texts()[1:] == dialog.locator(".key dt").all_inner_texts()
        expect(dialog.locator(".key")).to_contain_text("prefill_sSeconds to compute the part of the prompt")
        assert dialog.evaluate("dialog => dialog.scrollWidth <= dialog.clientWidth")


def test_it_shows_waits_by_class_drains_usage_by_tenant_and_cache_tiers(operator, servers):
    front = operator.front
    busy, spare = servers
    pool = new_pool(
        servers,
        objectives={"interactive": 10, "standard": 1},
        limits={"maxConcurrentRequests": 1, "maxQueueSize": 5},
        queue={"timeout": "3m"},
        kvOffload={"tokens": 5_000_000},
    )
    operator.configure(pool, tenants=[{"name": "shop", "budget": {"tokens": 1, "per": "month"}}])
    usage = front.chat(headers={TENANT: "shop"}).json()["usage"]
    operator.look()
    operator.sees(row("#usage", "shop"), re.compile(rf"%1{usage['prompt_tokens']}\d+%{usage['completion_tokens']}"))
    operator.sees(row("#tenants", "shop"), "used up")
    operator.sees(row(".tiers", "CPU memory"), "10M")
    operator.epp("drain", spare.address)
    busy.fail("stall", marker="long")
    with ThreadPoolExecutor() as threads:
        try:
            with front.client.stream("POST", "/v1/chat/completions", json=chat_body("long", stream=True)):
                for name in "interactive", "standard", "standard":
                    threads.submit(front.chat, headers={OBJECTIVE: name})
                operator.sees(f"{row('.waits', '10 interactive')} .number", "1")
                operator.sees(f"{row('.waits', '1 standard')} .number", "2")
                operator.sees(".waits", "an endpoint below maxConcurrentRequests")
                operator.sees(row("#drains", spare.address), "safe to stop")
                said = " ".join(operator.epp("status").split())
                operator.epp("drain", busy.address, "--no-wait")
                operator.sees(row("#drains", busy.address), "not yet safe1")
        finally:
            busy.fail(None)
            for server in servers:
                operator.epp("undrain", server.address)
    for fact in "10 interactive 1 ", "1 standard 2 ", f"{spare.address} safe to stop", "CPU memory 0% of prompts":
        assert fact in said
