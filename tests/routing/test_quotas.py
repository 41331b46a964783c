import pytest

from routing.model.outcome import Outcome, Reason, Usage
from routing.scheduling.reservation import Reservation
from tests.support.routing import Fleet, chat, text


def spend(fleet, seconds, *tenants):
    """Each tenant asks for 100 tokens ten times a second. Gives the tokens a minute that each got."""
    got = dict.fromkeys(tenants, 0)
    for _ in range(seconds * 10):
        fleet.advance(0.1)
        for tenant in tenants:
            if isinstance(reservation := fleet.send(chat(tenant=tenant)).decision, Reservation):
                reservation.release(Outcome(200, True, Usage(60, 40)))
                got[tenant] += 100
    return [tokens * 60 / seconds for tokens in got.values()]


def steady(fleet, *tenants):
    spend(fleet, 120, *tenants)
    return pytest.approx(spend(fleet, 120, *tenants), rel=0.05)


def test_idle_quota_is_lent_within_both_limits_and_comes_back():
    tenants = [
        {"name": "owner", "nominal": 6000, "lendingLimit": 4000},
        {"name": "eager", "nominal": 1000, "borrowingLimit": 9000, "lendingLimit": 0},
        {"name": "modest", "nominal": 1000, "borrowingLimit": 500, "lendingLimit": 0},
        {"name": "alone", "nominal": 1000, "borrowingLimit": 9000, "cohort": "other"},
    ]
    fleet = Fleet(1, tenants, traffic={"algorithm": "RoundRobin"})
    assert steady(fleet, "eager", "alone") == [5000, 1000]
    assert steady(fleet, "modest") == [1500]
    assert steady(fleet, "eager", "owner") == [1000, 6000]
    assert steady(fleet, "unlisted") == [60_000]


def test_a_quota_is_settled_by_estimate_where_no_usage_is_reported():
    fleet = Fleet(1, [{"name": "*", "nominal": 1500}], traffic={"algorithm": "RoundRobin"})
    fleet.reservation(chat(text(1, 4000))).release(Outcome(500, True))
    assert fleet.router.quotas.balances() == {"*": 1500}
    fleet.reservation(chat(text(1, 4000))).release(Outcome(200, True, streamed_events=750))
    refusal = fleet.send().decision
    assert (refusal.reason, refusal.retry_after_s) == (Reason.QUOTA_EXCEEDED, 10)


@pytest.mark.parametrize(("outcome", "left"), [(Outcome(200, True, Usage(1000, 3000)), 1000), (Outcome(500), 5000)])
def test_a_request_that_spans_a_reload_is_still_settled(outcome, left):
    shop = {"name": "shop", "nominal": 5000}
    fleet = Fleet(1, [shop])
    reservation = fleet.reservation(chat(text(1, 4000), tenant="shop"))
    fleet.update(tenants=[shop, {"name": "new", "nominal": 1}])
    reservation.release(outcome)
    assert fleet.router.quotas.balances()["shop"] == left


@pytest.mark.parametrize(("lent", "borrowable"), [(1000, 60_000), (60_000, 1000)])
def test_a_reload_forgives_nothing_that_was_borrowed(lent, borrowable):
    tenants = [{"name": "owner", "nominal": lent}, {"name": "guest", "nominal": 0, "borrowingLimit": borrowable}]
    fleet = Fleet(1, tenants)
    fleet.advance(60)
    fleet.reservation(chat(tenant="guest")).release(Outcome(200, True, Usage(5000, 0)))
    fleet.update(tenants=[*tenants, {"name": "new", "nominal": 1}])
    fleet.advance(1)
    assert fleet.send(chat(tenant="guest")).decision.reason is Reason.QUOTA_EXCEEDED


def test_a_stream_that_fails_midway_pays_for_what_it_got():
    fleet = Fleet(1, [{"name": "*", "nominal": 5000}])
    reservation = fleet.reservation(chat(text(1, 4000), streamed=True))
    reservation.first_token()
    reservation.release(Outcome(500, True, streamed_events=900))
    assert fleet.router.quotas.balances() == {"*": 3100}
