"""Budgets, and the headers that tell a client what it has left."""

import json
from datetime import UTC, date, datetime

import msgspec
import pytest

from routing.config.pool import Tenant
from routing.config.schema import from_plain
from tests.support.exchange import Desk
from tests.support.extproc import chat_body, response_body, response_headers

HOUR_S = 3600


def budget(tokens=1000, per="day", name="shop", **quota):
    return {"name": name, "budget": {"tokens": tokens, "per": per}, **quota}


def desk_with(*tenants, at="2028-02-10T22:00"):
    desk = Desk(1, tenants=tenants, traffic={"algorithm": "RoundRobin"})
    desk.fleet.advance(datetime.fromisoformat(at).replace(tzinfo=UTC).timestamp() - desk.fleet.now)
    return desk


def ask(desk, tenant="shop", max_tokens=98):
    """It sets aside 2 tokens for its prompt."""
    return desk.post(chat_body("Hi", max_tokens=max_tokens), headers={"x-llm-d-inference-fairness-id": tenant})


def spend(desk, tokens, tenant="shop", status=200):
    """Gives the reply that has the response's headers."""
    call = ask(desk, tenant)
    if call.finished:
        return call.replies[0]
    usage = json.dumps({"usage": {"prompt_tokens": tokens, "completion_tokens": 0}}).encode()
    return call.say(response_headers(status, "application/json"), response_body(usage, end=True))[0]


def limits(reply):
    return [reply.headers.get(f"x-ratelimit-{part}-tokens") for part in ("limit", "remaining", "reset")]


@pytest.mark.parametrize(
    ("per", "at", "wait_s"),
    [
        ("day", "2028-02-10T22:00", 2 * HOUR_S),
        ("month", "2028-02-28T00:00", 48 * HOUR_S),
        ("month", "2027-12-31T23:00", HOUR_S),
        ("month", "2028-01-01T00:00", 31 * 24 * HOUR_S),
    ],
)
def test_a_spent_budget_refuses_until_its_period_ends(per, at, wait_s):
    desk = desk_with(budget(per=per), at=at)
    assert [spend(desk, 600).status for _ in range(2)] == [None, None]
    refusal = spend(desk, 1)
    assert (refusal.status, refusal.error["code"]) == (429, "budget_exceeded")
    assert (refusal.headers["retry-after"], refusal.headers["x-should-retry"]) == (str(wait_s), "false")
    desk.fleet.advance(wait_s - 1)
    assert limits(spend(desk, 1)) == ["1000", "0", "1s"]
    desk.fleet.advance(1)
    assert limits(spend(desk, 1))[1] == "900"


def test_a_burst_cannot_outrun_a_budget_and_may_come_back_at_once():
    desk = desk_with(budget())
    calls = [ask(desk) for _ in range(50)]
    assert sum(not call.finished for call in calls) == 10
    headers = calls[-1].replies[0].headers
    assert (headers["retry-after"], "x-should-retry" in headers) == ("1", False)
    calls[0].exchange.close()
    assert not ask(desk).finished


def test_an_error_spends_nothing():
    desk = desk_with(budget())
    spend(desk, 5000, status=400)
    assert limits(spend(desk, 1))[1] == "900"


def test_a_reload_forgives_nothing_and_a_larger_budget_counts_at_once():
    desk = desk_with(budget())
    spend(desk, 1500)
    desk.fleet.update(tenants=[budget(), budget(name="new")])
    assert spend(desk, 1).status == 429
    desk.fleet.update(tenants=[budget(2000)])
    assert limits(spend(desk, 1))[:2] == ["2000", "400"]


def test_unlisted_tenants_share_one_budget_and_a_listed_one_has_only_its_own_limits():
    desk = desk_with(budget(name="*", nominal=500), budget(10_000))
    spend(desk, 1000, "a")
    assert spend(desk, 1, "b").error["code"] == "budget_exceeded"
    assert [spend(desk, 2000).status for _ in range(3)] == [None] * 3


def test_the_ledger_raises_what_is_spent_and_takes_a_newly_listed_tenant_off_the_shared_budget():
    desk = desk_with(budget(name="*"), budget(per="month"))
    quotas = desk.fleet.router.quotas
    today = date(2028, 2, 10)

    def spent():
        return {name: budget.spent for name, budget in quotas.budgets.items()}

    quotas.recount(today, {"a": 300, "b": 20, "shop": 1})
    quotas.recount(today.replace(day=1), {"a": 9000, "shop": 40})
    quotas.recount(today, {"a": 10})
    assert spent() == {"*": 320, "shop": 40}
    desk.fleet.update(tenants=[budget(name="*"), budget(name="a")])
    quotas.recount(today, {"a": 300, "b": 20})
    assert spent() == {"*": 20, "a": 300}


@pytest.mark.parametrize(
    ("tenants", "wanted"),
    [
        ([{"name": "shop", "nominal": 600}], ["600", "300", "30s"]),
        ([budget(nominal=600)], ["600", "300", "30s"]),
        ([budget(nominal=6000)], ["1000", "700", "2h0m0s"]),
        ([{"name": "other", "nominal": 600}], [None] * 3),
    ],
)
def test_the_headers_tell_of_whichever_limit_has_less_left(tenants, wanted):
    desk = desk_with(*tenants)
    spend(desk, 200)
    assert limits(spend(desk, 1)) == wanted


def test_a_refusal_by_quota_has_the_headers_too():
    desk = desk_with({"name": "shop", "nominal": 600})
    spend(desk, 900)
    assert limits(spend(desk, 1)) == ["600", "0", "1m30s"]


def test_what_a_tenant_can_borrow_counts_as_left():
    desk = desk_with({"name": "shop", "nominal": 0, "borrowingLimit": 500}, {"name": "owner", "nominal": 6000})
    assert limits(spend(desk, 1))[:2] == ["500", "400"]


@pytest.mark.parametrize(
    ("tenant", "words"),
    [({"name": "shop"}, "`nominal`.*`budget`"), (budget(borrowingLimit=5), "borrows"), (budget(per="week"), "per")],
)
def test_a_tenant_whose_limits_make_no_sense_is_refused(tenant, words):
    with pytest.raises(msgspec.ValidationError, match=words):
        from_plain(tenant, Tenant)
