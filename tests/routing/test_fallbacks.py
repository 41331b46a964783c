"""Which requests leave their pool, where they go, and what goes with them."""

import random

import pytest

from routing.config.pool import PoolSettings, Tenant
from routing.config.pool_links import check_links
from routing.config.schema import from_plain
from routing.model.observers import RequestObserver
from routing.model.outcome import Reason
from routing.router import Router
from routing.scheduling.pool import PoolSnapshot
from routing.scheduling.reservation import LastFailure
from routing.scheduling.suspects import LONGEST_WAIT_S
from tests.support.routing import OK, Sent, address, chat, endpoints, text

ONE_AT_A_TIME = {"limits": {"maxConcurrentRequests": 1}}
NOT_CONNECTED = LastFailure(None, never_connected=True)


def pool(name, *models, to=(), **settings):
    fallbacks = [{"pool": each} if isinstance(each, str) else each for each in to]
    plain = {"name": name, "models": models, "fallbackTo": fallbacks, "traffic": {"algorithm": "RoundRobin"}}
    return from_plain(plain | settings, PoolSettings)


def rewrite(model, target):
    return [{"matches": [{"model": {"value": model}}], "targets": [{"modelRewrite": target}]}]


class Pools(RequestObserver):
    """Pairs of a pool's settings and its number of endpoints. The first pool's start at 0, the second's at 10."""

    def __init__(self, *pools, tenants=()):
        self.now = 0.0
        self.records = []
        self.router = Router(lambda: self.now, random.Random(1), lambda _: None)
        self.router.observers.append(self)
        check_links([settings for settings, _ in pools])
        snapshots = [PoolSnapshot(each, tuple(endpoints(count, 10 * n))) for n, (each, count) in enumerate(pools)]
        self.router.update(snapshots, from_plain(tenants, tuple[Tenant, ...]))

    def ended(self, record):
        self.records.append(record)

    def send(self, prompt=b"", **fields):
        return Sent(self.router, chat(prompt, **fields))

    def where(self, prompt=b"", **fields):
        """The pool and the model, or why the request is refused."""
        decision = self.send(prompt, **fields).decision
        return getattr(decision, "reason", None) or (decision.ticket.pool, decision.ticket.model)

    def go_down(self, name):
        for endpoint in self.router.pools[name].endpoints.values():
            self.router.pools[name].reached(endpoint, False)


SPARE = pool("spare", "small"), 1


@pytest.mark.parametrize(
    ("spare", "fallback", "sent_as"),
    [
        (pool("spare", "small"), {}, "small"),
        (pool("spare", "tiny", "small"), {"model": "small"}, "small"),
        (pool("spare", "small", "llama"), {}, "llama"),
        (pool("spare"), {}, "llama"),
        (pool("spare", "small", modelRewrites=rewrite("small", "small-v2")), {}, "small-v2"),
    ],
)
def test_an_empty_pool_falls_back_under_the_next_pools_model_name(spare, fallback, sent_as):
    reservation = Pools((pool("chat", "llama", to=[{"pool": "spare", **fallback}]), 0), (spare, 1)).send().decision
    assert (reservation.endpoint.address, reservation.ticket.model) == (address(10), sent_as)
    assert dict(reservation.response_headers()) == {
        "x-epp-fallback-pool": "spare",
        "x-epp-fallback-reason": "no_endpoints",
    }


def test_pools_are_tried_depth_first_and_the_last_refusal_is_the_clients():
    pools = Pools(
        (pool("chat", "llama", to=["b", "empty", "d"], **ONE_AT_A_TIME), 1),
        (pool("b", "b", to=["c", "d"], **ONE_AT_A_TIME), 1),
        (pool("empty", "empty"), 0),
        (pool("d", "d", **ONE_AT_A_TIME), 1),
        (pool("c", "c", **ONE_AT_A_TIME), 1),
    )
    assert [pools.where() for _ in range(5)] == [
        ("chat", "llama"),
        ("b", "b"),
        ("c", "c"),
        ("d", "d"),
        Reason.SATURATED,
    ]
    [refused] = pools.records
    assert ([passed.pool for passed in refused.passed], refused.pool) == (["chat", "b", "c"], "d")


def test_a_request_that_waited_too_long_falls_back_and_can_be_cancelled_there():
    queued = {"limits": {"maxConcurrentRequests": 1, "maxQueueSize": 1}, "queue": {"timeout": "2s"}}
    pools = Pools((pool("chat", "llama", to=["spare"], **queued), 1), (pool("spare", "small", **queued), 1))
    pools.send()
    pools.send(model="small")
    waiting = pools.send()
    pools.now += 2
    pools.router.tick()
    assert [len(each.queue) for each in pools.router.pools.values()] == [0, 1]
    waiting.cancel()
    assert not pools.router.pools["spare"].queue
    assert [record.passed[0].reason for record in pools.records] == ["queue_timeout"]


def test_a_failing_pool_is_left_only_for_one_that_works_and_is_taken_again_when_it_is_back():
    pools = Pools((pool("chat", "llama", to=["spare"]), 2), SPARE)
    chat_pool = pools.router.pools["chat"]
    pools.go_down("chat")
    assert pools.where() == ("spare", "small")
    chat_pool.reached(chat_pool.endpoints[address(1)], True)
    assert pools.where() == ("chat", "llama")
    pools.go_down("chat")
    pools.go_down("spare")
    assert pools.where() == ("chat", "llama")


def test_a_key_that_is_limited_to_some_models_gets_no_other():
    pools = Pools((pool("chat", "llama", to=["spare", "twin"]), 0), SPARE, (pool("twin", "llama"), 1))
    assert pools.where(allowed_models=("llama",)) == ("twin", "llama")
    assert pools.where(allowed_models=("llama", "small")) == ("spare", "small")


def test_a_body_whose_model_cannot_be_read_is_not_sent_where_it_needs_another():
    assert Pools((pool("chat", to=["spare"]), 0), SPARE).where(model="") == Reason.NO_ENDPOINTS


def test_a_quota_is_charged_once_and_is_no_reason_to_fall_back():
    def balance_after(endpoint_count, fails):
        tenants = [{"name": "*", "nominal": 100}]
        pools = Pools((pool("chat", "llama", to=["spare"]), endpoint_count), SPARE, tenants=tenants)
        reservation = pools.send(text(1)).decision
        if fails:
            pools.router.resubmit(pools.router.fallbacks.take_back(reservation, NOT_CONNECTED), lambda _: None)
        assert pools.where() == Reason.QUOTA_EXCEEDED
        return pools.router.quotas.balances()["*"]

    assert balance_after(1, fails=False) == balance_after(0, fails=False) == balance_after(1, fails=True)


def test_a_pinned_request_stays_and_a_stored_response_is_followed_to_the_pool_that_it_fell_back_to():
    override = {"traffic": {"endpointOverride": {"type": "Header", "headers": [{"name": "x-pin"}]}}}
    pools = Pools((pool("chat", "llama", to=["spare"], **ONE_AT_A_TIME, **override), 1), SPARE)
    at_home = pools.send().decision
    at_home.issued("resp_home")
    pools.send().decision.issued("resp_away")
    assert pools.where(headers={"x-pin": address(0)}) == Reason.SATURATED
    assert pools.where(previous_response_id="resp_home") == Reason.SATURATED
    at_home.release(OK)
    assert pools.where(previous_response_id="resp_away") == ("spare", "small")


@pytest.mark.parametrize(
    ("failure", "fields", "falls_back"),
    [
        (NOT_CONNECTED, {"may_store": True}, True),
        (LastFailure(429), {"may_store": True}, True),
        (LastFailure(None), {}, True),
        (LastFailure(None), {"may_store": True}, False),
        (LastFailure(503), {}, True),
        (LastFailure(503), {"may_store": True}, False),
        (LastFailure(401, refuses_our_key=True), {}, True),
        (LastFailure(401), {}, False),
        (LastFailure(500), {}, False),
        (LastFailure(400), {}, False),
    ],
)
def test_a_request_that_the_servers_failed_ends_once_wherever_it_goes(failure, fields, falls_back):
    pools = Pools((pool("chat", "llama", to=["spare"]), 1), SPARE)
    reservations = [pools.send(**fields).decision]
    if submission := pools.router.fallbacks.take_back(reservations[0], failure):
        pools.router.resubmit(submission, reservations.append)
    for reservation in reservations:
        reservation.release(OK)
    assert [record.pool for record in pools.records] == ["spare" if falls_back else "chat"]
    assert not any(each.running or each.bookings.count for each in pools.router.pools.values())


@pytest.mark.parametrize("rest_are_down", [False, True])
def test_a_prompt_on_which_two_servers_went_down_falls_back_only_if_the_rest_prove_to_be_down_too(rest_are_down):
    pools = Pools((pool("chat", "llama", to=["spare"]), 4), SPARE)
    reservation = pools.send(text(1)).decision
    second = reservation.offer(3, resends=True).endpoints[1].address
    reservation.served_by(second, {second: None}, was_reset=True)
    decisions = []
    pools.router.resubmit(pools.router.fallbacks.take_back(reservation, LastFailure(None)), decisions.append)
    assert not decisions
    if rest_are_down:
        pools.go_down("chat")
    pools.now += 0.1 if rest_are_down else LONGEST_WAIT_S
    pools.router.tick()
    [decision] = decisions
    assert decision.ticket.pool == "spare" if rest_are_down else decision.reason is Reason.QUARANTINED
    assert pools.where(text(1))[0] == ("spare" if rest_are_down else "chat")  # The client's retry.


@pytest.mark.parametrize(
    ("pools", "error"),
    [
        ([pool("a", "m", to=["typo"])], "a falls back to typo, and there is no such pool"),
        ([pool("a", "m", to=["a"])], "loop, a -> a"),
        ([pool("a", "m", to=["b"]), pool("b", "n", to=["c"]), pool("c", to=["a"])], "loop, a -> b -> c -> a"),
        ([pool("a", "m", to=[{"pool": "b", "model": "typo"}]), pool("b", "n")], "'typo', which b does not list"),
        ([pool("a", "m", to=["b"]), pool("b", "n", "o")], "several models. Give `model`: one of n, o"),
        ([pool("a", "m", modelRewrites=rewrite("old", "n")), pool("b", "n")], "'n', which only pool b lists"),
        ([pool("a", "m"), pool("b", "m")], "'m' is listed by the pools a and b"),
    ],
)
def test_pools_that_do_not_fit_together_are_a_configuration_error(pools, error):
    with pytest.raises(ValueError, match=error):
        check_links(pools)


def test_a_pool_that_lists_only_an_alias_may_rewrite_it_to_another_pools_model():
    tiers = pool("chat", "llama"), pool("fast", "premium", modelRewrites=rewrite("premium", "llama"))
    check_links(tiers)
    assert Pools(*((tier, 1) for tier in tiers)).where(model="premium") == ("fast", "llama")


def test_a_pool_may_rewrite_to_another_pools_model_if_it_lists_it_too():
    pools = Pools((pool("chat", "llama"), 1), (pool("fast", "llama", modelRewrites=rewrite("premium", "llama")), 1))
    assert [pools.where(), pools.where(model="premium")] == [("chat", "llama"), ("fast", "llama")]


def test_a_hang_counts_against_its_own_pool_when_the_request_then_falls_back():
    pools = Pools((pool("main", "llama", to=["spare"], **ONE_AT_A_TIME), 2), SPARE)
    hung, _ = (pools.send(model="llama").decision for _ in range(2))
    submission = pools.router.rescues.take_back_hung(hung)
    pools.router.pools["main"].reached(hung.endpoint, False)
    decisions = []
    pools.router.resubmit(submission, decisions.append)
    record = decisions[0].record
    assert (record.pool, record.failed_on) == ("spare", ())
    assert [(each.endpoint, each.status) for each in record.passed[0].failures] == [(hung.endpoint.name, None)]
