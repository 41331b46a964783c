"""What `/api/status` calls trouble, and the figures behind the page."""

import pytest

from epp.telemetry.admin.decisions import REMEMBERED_DECISIONS
from epp.telemetry.admin.status.endpoints import MAX_ENDPOINTS
from epp.telemetry.admin.status.failures import RECENT_S
from routing.config.pool import PoolSettings
from routing.config.schema import from_plain
from routing.model.outcome import Outcome
from routing.scheduling.pool import PoolSnapshot
from tests.support.observed import Observed
from tests.support.routing import address, chat, endpoints, text


async def get(desk, path="/api/status"):
    async with desk.admin() as admin:
        return (await admin.get(path)).raise_for_status().json()


async def troubles(desk):
    """But for missing metrics, since nothing scrapes here."""
    found = (await get(desk))["troubles"]
    return [(each["severity"], each["text"]) for each in found if not each["text"].startswith("No metrics")]


@pytest.mark.parametrize(
    ("statuses", "severity"),
    [([200, 200, 500], "warning"), ([200, 500, 500], "critical"), ([400, 400, 400], "notice")],
)
async def test_failed_requests_are_trouble_for_a_while_and_a_clients_own_are_only_a_notice(statuses, severity):
    desk = Observed(4, traffic={"algorithm": "RoundRobin"})
    for status in statuses:
        desk.fleet.reservation().release(Outcome(status, True))
    failed = sum(status >= 400 for status in statuses)
    assert await troubles(desk) == [(severity, f"{failed} of 3 recent requests failed with {statuses[-1]}.")]
    desk.fleet.advance(RECENT_S + 1)
    assert await troubles(desk) == []
    assert (await get(desk))["pools"][0]["failed"] == failed


async def test_a_tenant_over_its_budget_is_no_fault_of_the_fleets():
    desk = Observed()
    desk.fleet.update(tenants=[{"name": "shop", "budget": {"tokens": 1, "per": "day"}}])
    for _ in range(4):
        desk.fleet.send(chat(text(1), tenant="shop"))
    assert await troubles(desk) == [("notice", "3 of 3 recent requests got 429 budget_exceeded. Tenants: shop.")]
    assert (await get(desk))["pools"][0]["classes"] == []


async def test_an_empty_pool_is_an_outage_unless_requests_may_wait_for_it():
    assert await troubles(Observed(0)) == [("critical", "No endpoint can serve: the pool has none.")]
    desk = Observed(0, queue={"emptyPoolTimeout": 60})
    assert [severity for severity, _ in await troubles(desk)] == ["notice"]
    desk.fleet.send()
    desk.fleet.advance(6)
    assert await troubles(desk) == [
        ("warning", "No endpoint can serve: the pool has none. Requests wait for one."),
        ("warning", "1 waiting in the picker. The oldest has waited 6.0 s for an endpoint to exist."),
    ]


async def test_a_server_that_was_stopped_out_of_service_is_no_trouble():
    specs = endpoints(2, revision="v1") + endpoints(1, first=2, revision="v2")
    desk = Observed(specs, traffic={"split": {"label": "revision", "weights": {"v1": 1, "v2": 0}}})
    desk.fleet.router.set_drained(frozenset([address(1)]))
    for number in 1, 2:
        desk.fleet.pool.reached(desk.fleet.endpoint(number), False)
    assert await troubles(desk) == []
    desk.fleet.pool.reached(desk.fleet.endpoint(0), False)
    assert (await troubles(desk))[0] == ("critical", "No endpoint can serve: 1 unreachable, 1 drained, 1 no weight.")


async def test_trouble_counts_every_endpoint_of_a_pool_too_large_to_list():
    desk = Observed(MAX_ENDPOINTS + 100)
    for number in range(MAX_ENDPOINTS + 50):
        desk.fleet.pool.reached(desk.fleet.endpoint(number), False)
    [pool] = (await get(desk))["pools"]
    assert (pool["serving_count"], len(pool["endpoints"])) == (50, MAX_ENDPOINTS)
    assert f"and {MAX_ENDPOINTS + 42} more" in (await troubles(desk))[0][1]


async def test_a_splits_shares_are_of_the_requests_since_its_weights_changed():
    def split(**weights):
        return {"split": {"label": "revision", "weights": weights}}

    desk = Observed(endpoints(1, revision="v1") + endpoints(1, first=1, revision="v2"), traffic=split(v1=1, v2=0))
    under_way = desk.fleet.reservation()
    desk.fleet.serve()
    desk.fleet.advance(1)
    desk.fleet.update(traffic=split(v1=0, v2=1))
    under_way.release(Outcome(200, True))
    desk.fleet.serve()
    desk.fleet.advance(1)
    desk.fleet.update(traffic=split(v1=0, v2=1))
    [pool] = (await get(desk))["pools"]
    assert [(side["share"], side["observed"], side["sampled"]) for side in pool["split"]] == [(0, 0, 1), (1, 1, 1)]


async def test_a_quiet_pools_requests_outlast_any_number_of_a_busy_ones():
    desk = Observed()
    pools = [{"name": "chat", "traffic": {"algorithm": "Random"}}, {"name": "quiet", "models": ["rare"]}]
    desk.fleet.router.update([PoolSnapshot(from_plain(pool, PoolSettings), tuple(endpoints(1))) for pool in pools])
    desk.fleet.serve(chat(model="rare", id="rare"))
    for _ in range(REMEMBERED_DECISIONS):
        desk.fleet.serve()
    assert (await get(desk))["pools"][1]["sampled"] == 1
    assert (await get(desk, "/api/explain?id=rare"))["pool"] == "quiet"


async def test_waits_are_given_by_class_for_those_that_wait_and_those_that_did():
    limits = {"maxConcurrentRequests": 1, "maxQueueSize": 5}
    desk = Observed(1, limits=limits, objectives={"chat": 10}, traffic={"algorithm": "Random"})
    first = desk.fleet.reservation()
    desk.fleet.send(chat())
    urgent = desk.fleet.send(chat(objective="chat"))
    desk.fleet.advance(2)
    first.release(Outcome(200, True))
    desk.fleet.advance(0.5)
    urgent.decision.release(Outcome(200, True))
    high, low = (await get(desk))["pools"][0]["classes"]
    assert (high["objectives"], high["waiting"], high["p95_wait_s"]) == (["chat"], 0, pytest.approx(2, abs=0.2))
    assert (low["priority"], low["waiting"], low["longest_wait_s"], low["median_wait_s"]) == (0, 1, 2.5, 0)


async def test_a_hit_is_put_down_to_the_tier_that_holds_it():
    desk = Observed(1, kvOffload={"tokens": 100_000})
    desk.fleet.scrape(0, kv_cache_tokens=3000)
    for seed in 1, 2, 3, 1:
        desk.fleet.serve(chat(text(seed, 8192)))
    gpu, cpu = (await get(desk))["pools"][0]["cache_tiers"]
    assert (gpu["tier"], gpu["size_tokens"], gpu["expected_cached"]) == ("GPU", 3000, 0)
    assert (cpu["tier"], cpu["size_tokens"], cpu["expected_cached"]) == ("CPU memory", 100_000, 0.25)


@pytest.mark.parametrize(
    ("algorithm", "why"),
    [
        ("Auto", "a new prompt there, placed by load"),
        ("LeastRequest", "it had the fewest requests"),
        ("RoundRobin", "it was next in turn"),
        ("Scored", "it came first by the configured scores"),
    ],
)
async def test_each_policy_has_its_own_sentence_and_a_meaning_for_each_column(algorithm, why):
    desk = Observed(1, traffic={"algorithm": algorithm})
    desk.fleet.serve(chat(text(1), id="r"))
    explained = await get(desk, "/api/explain?id=r")
    assert explained["sentence"] == f"Sent to {address(0)}: {why}."
    defined = [column for column, meaning in explained["key"] if meaning != f"A figure of {algorithm}'s own"]
    assert defined == explained["columns"][1:]
