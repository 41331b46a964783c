import asyncio
import gc
import json
import os
import subprocess
import weakref

import pytest

from epp.common.errors import ConfigError
from epp.telemetry.admin.decisions import REMEMBERED_DECISIONS
from loadtest.harness.ports import free_port
from routing.model.health import Verdict
from routing.model.outcome import Outcome, Usage
from tests.support import extproc
from tests.support.observed import Observed
from tests.support.processes import EPP
from tests.support.routing import address, chat, endpoints, text


async def explain(admin, request_id):
    why = (await admin.get("/api/explain", params={"id": request_id})).raise_for_status().json()
    return why, "\n".join(f"{title}: {fact}" for title, fact in why["facts"])


async def epp(*arguments, port, token=""):
    command, env = [*EPP, *arguments, f"--admin-port={port}"], os.environ | {"EPP_ADMIN_TOKEN": token}
    return await asyncio.to_thread(subprocess.run, command, env=env, capture_output=True, text=True)


async def test_an_explanation_has_the_side_the_excluded_the_figures_and_what_came_of_it():
    specs = endpoints(3, revision="v1") + endpoints(1, first=3, revision="v2")
    traffic = {"algorithm": "LeastRequest", "split": {"label": "revision", "weights": {"v1": 1, "v2": 0}}}
    desk = Observed(specs, traffic=traffic)
    for _ in range(3):
        desk.fleet.pool.health.judge(desk.fleet.endpoint(2), Verdict.FAILED)
    desk.fleet.serve(chat(text(1), subset=frozenset([address(0)])))
    desk.fleet.reservation(chat(subset=frozenset([address(1)])))
    reservation = desk.fleet.reservation(chat(text(1, 8192), id="r"))
    desk.fleet.advance(0.25)
    reservation.first_token()
    async with desk.admin() as admin:
        assert "Result: running" in (await explain(admin, "r"))[1]
        reservation.release(Outcome(200, True, Usage(2000, 5, 900)))
        why, facts = await explain(admin, "r")
    for fact in (
        "Result: answered with 200 after 250 ms",
        "Side: v1",
        f"Left out: on another side of the split: {address(3)}",
        f"Left out: set aside for failing: {address(2)}",
        f"Chosen: {address(0)}, by LeastRequest",
        "First token: predicted -, observed 250 ms",
        "Cache hit: predicted 50% (estimated), observed 45%",
    ):
        assert fact in facts
    assert (why["columns"][1:], why["candidates"]) == (["requests"], [[address(0), "0"], [address(1), "1"]])


async def test_an_explanation_has_autos_prediction_and_the_endpoint_that_failed():
    desk = Observed()
    reservation = desk.fleet.reservation(chat(text(1, 40_000), id="r"))
    chosen, fallback = reservation.offer(2).endpoints
    reservation.served_by(fallback.address)
    async with desk.admin() as admin:
        _, facts = await explain(admin, "r")
    assert "First token: predicted 295 ms, observed -" in facts
    assert f"Failed on: {chosen.address}, with no answer" in facts


async def test_waits_refusals_and_departures_are_explained():
    desk = Observed(0, config={"limits": {"maxBodyBytes": 10}}, queue={"emptyPoolTimeout": 5})
    desk.fleet.send(chat(id="patient"))
    desk.fleet.send(chat(id="gone")).cancel()
    desk.post(headers={"x-request-id": "large"})
    desk.fleet.advance(2)
    async with desk.admin() as admin:
        assert "Waited: 2.0 s, for an endpoint to exist" in (await explain(admin, "patient"))[1]
        assert (await admin.get("/api/status")).json()["pools"][0]["longest_wait_s"] == 2
        desk.fleet.advance(4)
        assert "refused with 503, no_endpoints: Pool chat has no ready" in (await explain(admin, "patient"))[1]
        assert "left while waiting" in (await explain(admin, "gone"))[1]
        assert "refused with 413, request_too_large" in (await explain(admin, "large"))[1]


async def test_a_side_that_leaves_takes_nothing_from_the_pools_finished_requests():
    split = {"label": "revision", "weights": {"v1": 1, "v2": 1}}
    desk = Observed(endpoints(1, revision="v1"), traffic={"split": split})
    desk.fleet.serve()
    desk.update(endpoints(1, first=1, revision="v2"))
    async with desk.admin() as admin:
        assert (await admin.get("/api/status")).json()["pools"][0]["finished"] == 1


async def test_half_a_character_in_a_model_name_breaks_no_report():
    desk = Observed()
    desk.post(rb'{"model": "a\ud800", "prompt": "hello"}').exchange.close()
    async with desk.admin() as admin:
        assert len((await admin.get("/api/status")).json()["decisions"]) == 1
    assert (await desk.page())("llm_d_epp_request_total") == 1


async def test_an_explanation_says_which_tokens_are_estimated():
    desk = Observed()
    desk.fleet.reservation(chat(id="r1")).release(Outcome(200, False, Usage(1200), streamed_events=7))
    async with desk.admin() as admin:
        facts = dict((await admin.get("/api/explain?id=r1")).json()["facts"])
    assert facts["Tokens"] == "input 1,200, output 7 (estimated)"


async def test_of_many_tenants_the_status_keeps_those_with_the_least_left():
    desk = Observed()
    budget = {"tokens": 100, "per": "day"}
    desk.fleet.update(tenants=[{"name": f"t{n:03}", "nominal": 600, "budget": budget} for n in range(300)])
    desk.fleet.reservation(chat(tenant="t299")).release(Outcome(200, True, Usage(100, 50)))
    async with desk.admin() as admin:
        status = (await admin.get("/api/status")).json()
    *_, last = status["tenants"]
    assert (status["tenant_count"], len(status["tenants"]), last["name"]) == (300, 200, "t299")
    assert last["quota"] == {"limit_tokens": 600, "remaining_tokens": 450, "reset_s": 15}
    assert (last["budget"]["remaining_tokens"], last["budget"]["spent_tokens"]) == (0, 150)


async def test_only_the_last_decisions_are_remembered():
    desk = Observed(traffic={"algorithm": "Random"})
    for n in range(REMEMBERED_DECISIONS + 1):
        desk.fleet.serve(chat(id=str(n)))
    async with desk.admin() as admin:
        assert [(await admin.get(f"/api/explain?id={n}")).status_code for n in (0, 1)] == [404, 200]


async def test_no_credential_cookie_or_prompt_is_shown():
    hashing = {"algorithm": "ConsistentHash", "consistentHash": {"type": "Cookie", "cookie": {"name": "c"}}}
    desk = Observed(traffic=hashing)
    call = desk.post(extproc.chat_body("SECRET"), headers={"authorization": "Bearer SECRET", "cookie": "c=SECRET"})
    async with desk.admin() as admin:
        running = await explain(admin, "r1")
        call.exchange.close()
        shown = [running, await explain(admin, "r1"), (await admin.get("/api/status")).text, (await desk.page()).text]
    assert "SECRET" not in str(shown)


@pytest.mark.parametrize("specs", [2, 0], ids=["served", "refused"])
async def test_a_remembered_request_does_not_keep_its_headers_alive(specs):
    class Headers(dict): ...

    desk, headers = Observed(specs, traffic={"algorithm": "Random"}), Headers(authorization="Bearer SECRET")
    alive = weakref.ref(headers)
    desk.fleet.send(chat(id="r", headers=headers))
    while desk.reservations:
        desk.reservations.pop().release(Outcome(200, True))
    del headers
    gc.collect()
    async with desk.admin() as admin:
        await explain(admin, "r")
    assert alive() is None


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"host": "localhost:9999", "origin": "http://localhost:9999", "sec-fetch-site": "same-origin"}, 200),
        ({"host": "[::1]:9004"}, 200),
        ({"host": "site.example:9004"}, 403),
        ({"host": "localhost.site.example"}, 403),
        ({"origin": "https://site.example"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"origin": "null"}, 403),
        ({"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"}, 403),
        ({"sec-fetch-site": "same-site"}, 403),
    ],
)
async def test_no_other_sites_page_can_call_a_route(headers, status):
    desk, calls = Observed(), []

    async def steer(request):
        calls.append(await request.json())

    desk.observability.admin.route("/api/steer", steer, "POST")
    async with desk.admin() as admin:
        assert (await admin.post("/api/steer", json="go", headers=headers)).status_code == status
    assert calls == (["go"] if status == 200 else [])


async def test_with_a_token_every_path_needs_it_as_bearer_or_password():
    async with Observed(options={"admin_token": "sésame"}).admin() as admin:
        for path in "/", "/page.js", "/api/status":
            assert (await admin.get(path)).status_code == 401
            assert (await admin.get(path, auth=("", "wrong"))).status_code == 401
            assert (await admin.get(path, headers={"authorization": "Basic %%%"})).status_code == 401
            assert (await admin.get(path, auth=("anyone", "sésame"))).status_code == 200
            bearer = {"authorization": "Bearer sésame".encode(), "host": "picker.example"}
            assert (await admin.get(path, headers=bearer)).status_code == 200
        assert (await admin.get("/api/status", auth=("", "sésame"), headers={"origin": "null"})).status_code == 403


@pytest.mark.parametrize("host", ["0.0.0.0", "", "::", "picker.example"])
def test_beyond_loopback_it_will_not_start_without_a_token(host):
    with pytest.raises(ConfigError, match="needs a token"):
        Observed(options={"admin_host": host})


async def test_a_port_that_is_taken_names_the_flag_that_moves_it():
    async with Observed().admin() as first:
        with pytest.raises(ConfigError, match=r"is in use.*--admin-port"):
            async with Observed(options={"admin_port_was_asked_for": True, "admin_port": first.base_url.port}).admin():
                pass


async def test_the_commands_show_a_clients_text_as_text():
    desk, model, request_id = Observed(options={"admin_token": "t"}), "[red]x[/bold]\x1b[2J", "a/b?c&d #e"
    desk.fleet.scrape(0, queued=7, kv_cache_used_fraction=0.42)
    desk.fleet.serve(chat(model=model, id=request_id))
    desk.observability.admin.notes["rollout"] = lambda pool: f"{pool} is at step 2"
    async with desk.admin() as admin:
        port = admin.base_url.port
        status, why, as_json, no_token = await asyncio.gather(
            epp("status", port=port, token="t"),
            epp("explain", request_id, port=port, token="t"),
            epp("explain", request_id, "--json", port=port, token="t"),
            epp("status", port=port),
        )
    for shown in status, why:
        assert r"[red]x[/bold]\x1b[2J" in shown.stdout
        assert request_id in shown.stdout
    for fact in "42%", "no metrics", "chat is at step 2":
        assert fact in status.stdout
    assert json.loads(as_json.stdout)["model"] == model
    assert (no_token.returncode, "EPP_ADMIN_TOKEN" in no_token.stderr) == (1, True)


async def test_a_command_says_when_no_picker_is_there():
    result = await epp("status", port=free_port())
    assert (result.returncode, result.stderr.startswith("epp: No picker answers at 127.0.0.1")) == (1, True)
