import weakref
from collections import OrderedDict

import pytest

from routing.model.outcome import Reason
from routing.scheduling.reservation import Reservation
from tests.support.routing import OK, AlwaysHolds, Fleet, chat, endpoints, text

ROUND_ROBIN = {"algorithm": "RoundRobin"}


def one_slot(queue_size=100, **settings):
    fleet = Fleet(1, traffic=ROUND_ROBIN, limits={"maxConcurrentRequests": 1, "maxQueueSize": queue_size}, **settings)
    fleet.reservation()
    return fleet


def order_served(fleet, sent):
    order = []
    for _ in sent:
        [running] = fleet.running()
        running.release(OK)
        fleet.advance(0.2)
        order += [name for name, one in sent.items() if isinstance(one.decision, Reservation) and name not in order]
    return order


def test_higher_priorities_go_first_and_then_earlier_arrivals():
    fleet = one_slot(objectives={"urgent": 10, "batch": -1})
    sent = {
        f"{n} {objective}": fleet.send(chat(objective=objective))
        for n, objective in enumerate(["batch", "?", "urgent", "?"])
    }
    assert order_served(fleet, sent) == ["2 urgent", "1 ?", "3 ?", "0 batch"]


def test_tenants_take_turns():
    fleet = one_slot()
    sent = {name: fleet.send(chat(tenant=name[0])) for name in ["a1", "a2", "a3", "b1", "c1", "b2"]}
    assert order_served(fleet, sent) == ["a1", "b1", "c1", "a2", "b2", "a3"]


def test_a_newcomer_does_not_take_the_room_that_others_waited_for():
    fleet = one_slot()
    waiting = fleet.send()
    fleet.running()[0].release(OK)
    assert fleet.send().decision is None
    assert isinstance(waiting.decision, Reservation)


def test_a_request_that_leaves_is_freed_while_others_still_wait():
    fleet = one_slot()
    for _ in range(10):
        fleet.send()
    headers = OrderedDict(host="gateway")  # A plain dict cannot be watched.
    watched = weakref.ref(headers)
    fleet.router.cancel(fleet.router.submit(chat(headers=headers), lambda _: None))
    del headers
    assert watched() is None


def test_with_no_queue_the_limit_refuses_at_once_with_the_chosen_status():
    fleet = Fleet(2, limits={"maxConcurrentRequests": 1, "overflowStatusCode": 503})
    refusal = [fleet.send() for _ in range(3)][-1].decision
    assert (refusal.reason, refusal.status, refusal.retry_after_s) == (Reason.SATURATED, 503, 1)


@pytest.mark.parametrize(
    "bound",
    [{"queue_size": 2}, {"queue": {"maxRequests": 2}}, {"queue": {"maxBytes": 250}}],
    ids=["maxQueueSize", "maxRequests", "maxBytes"],
)
def test_a_full_queue_sheds_the_lowest_priority_then_the_greediest_tenant(bound):
    fleet = one_slot(**bound)
    arrivals = [(-1, "a"), (0, "a"), (0, "a"), (0, "b"), (0, "b")]
    sent = [fleet.send(chat(body_bytes=100, priority=priority, tenant=tenant)) for priority, tenant in arrivals]
    assert [one.decision and one.decision.reason for one in sent] == [
        Reason.SATURATED,
        None,
        Reason.SATURATED,
        None,
        Reason.SATURATED,
    ]


@pytest.mark.parametrize(
    ("queue", "priority"), [({"maxBytes": 500}, 0), ({"maxBytes": 500}, 1), ({"bands": [{"maxBytes": 500}]}, 0)]
)
def test_a_request_that_could_never_fit_in_the_queue_pushes_nobody_out(queue, priority):
    fleet = one_slot(queue=queue)
    waiting = [fleet.send(chat(body_bytes=100, tenant="a")) for _ in range(3)]
    assert fleet.send(chat(body_bytes=501, tenant="b", priority=priority)).decision.reason is Reason.SATURATED
    assert [one.decision for one in waiting] == [None] * 3


def test_a_band_has_its_own_bound():
    fleet = one_slot(queue={"bands": [{"priority": 5, "maxRequests": 1}]})
    assert [fleet.send(chat(priority=p)).decision is None for p in (5, 5, 0, 0)] == [True, False, True, True]


def test_a_wait_for_room_times_out_and_a_client_that_leaves_is_dropped():
    fleet = one_slot()
    stays, leaves = fleet.send(), fleet.send()
    leaves.cancel()
    fleet.advance(59)
    assert (len(fleet.pool.queue), stays.decision) == (1, None)
    fleet.advance(2)
    assert (stays.decision.reason, leaves.decision) == (Reason.QUEUE_TIMEOUT, None)


def test_only_sheddable_traffic_is_refused_by_a_saturated_pool():
    fleet = Fleet(1, traffic=ROUND_ROBIN)
    fleet.serve(chat(priority=-1))
    fleet.scrape(0, kv_cache_used_fraction=0.9)
    assert fleet.send(chat(priority=-1)).decision.reason is Reason.SATURATED
    assert isinstance(fleet.send().decision, Reservation)


def test_flow_control_lets_out_only_what_one_scrape_shows_room_for():
    fleet = Fleet(1, traffic=ROUND_ROBIN, queue={"flowControl": True})
    fleet.scrape(0, queued=9)
    sent = [fleet.send() for _ in range(20)]
    fleet.scrape(0, queued=2)
    fleet.advance(0.2)
    assert [isinstance(one.decision, Reservation) for one in sent] == [True] * 3 + [False] * 17


def test_an_empty_pool_refuses_at_once_by_default():
    refusal = Fleet(0).send().decision
    assert (refusal.reason, refusal.retry_after_s) == (Reason.NO_ENDPOINTS, 10)


def test_scale_from_zero_holds_requests_until_the_proxy_knows_the_endpoint():
    fleet = Fleet(0, traffic=ROUND_ROBIN, queue={"emptyPoolTimeout": "10m"})
    too_early = fleet.send()
    fleet.advance(400)
    sent = [fleet.send() for _ in range(300)]
    fleet.advance(300)
    assert (too_early.decision.reason, len(fleet.pool.queue)) == (Reason.NO_ENDPOINTS, 300)
    fleet.update(1)
    fleet.advance(0.5)
    assert len(fleet.pool.queue) == 300
    fleet.advance(1)
    assert all(isinstance(one.decision, Reservation) for one in sent)


@pytest.mark.parametrize("event", ["maxWait", "shutdown", "a full queue"])
def test_a_request_held_by_choice_is_sent_on_and_never_refused(event):
    fleet = Fleet(2, policy=AlwaysHolds, queue={"maxRequests": 3, "timeout": "1s", "maxWait": 50})
    sent = [fleet.send() for _ in range(3)]
    fleet.advance(49)
    assert [one.decision for one in sent] == [None] * 3
    if event == "maxWait":
        fleet.advance(1)
    elif event == "shutdown":
        fleet.router.drain()
    else:
        sent.append(fleet.send())
    assert [type(one.decision) for one in sent if one.decision] == [Reservation] * (1 if event == "a full queue" else 3)


def test_shutdown_gives_a_retryable_refusal_where_there_is_no_endpoint():
    fleet = Fleet(0, queue={"emptyPoolTimeout": "10m"})
    held = fleet.send()
    fleet.router.drain()
    assert [one.decision.reason for one in (held, fleet.send())] == [Reason.SHUTTING_DOWN] * 2


@pytest.mark.parametrize("asked", [False, True])
def test_nothing_is_held_under_a_proxys_message_timeout_unless_asked(asked):
    fleet = Fleet(1, policy=AlwaysHolds, queue={"holdBuffered": asked})
    assert (fleet.send(chat(proxy_waits=False)).decision is None) == asked


def test_held_requests_do_not_shut_flow_controls_gate_on_themselves():
    fleet = Fleet(1, policy=AlwaysHolds, queue={"flowControl": True})
    fleet.scrape(0)
    sent = [fleet.send() for _ in range(5)]
    fleet.update(traffic=ROUND_ROBIN)
    fleet.advance(0.2)
    assert all(isinstance(one.decision, Reservation) for one in sent)


@pytest.mark.parametrize("settings", [{"flowControl": True}, {}])
def test_a_held_request_is_sent_on_though_the_pool_has_since_filled(settings):
    fleet = Fleet(1, policy=AlwaysHolds, queue=settings | {"maxWait": 50})
    sheddable = fleet.send(chat(priority=-1))
    fleet.advance(45)
    fleet.scrape(0, queued=50)
    fleet.advance(6)
    assert isinstance(sheddable.decision, Reservation)


def test_max_queue_size_turns_away_newcomers_and_not_those_that_were_held():
    fleet = Fleet(1, policy=AlwaysHolds, limits={"maxConcurrentRequests": 1}, queue={"maxWait": 50})
    held = [fleet.send(chat(tenant="a")) for _ in range(3)]
    fleet.advance(51)
    assert fleet.send(chat(tenant="b")).decision.reason is Reason.SATURATED
    assert [type(one.decision) for one in held] == [Reservation, type(None), type(None)]


IDLE_BESIDE = [
    {"selector": [{"key": "role", "values": ["serves"]}]},
    {"split": {"label": "role", "weights": {"serves": 1, "idle": 0}}},
]


@pytest.mark.parametrize("traffic", IDLE_BESIDE)
def test_endpoints_that_take_no_requests_do_not_end_the_wait_for_one(traffic):
    limits = {"maxConcurrentRequests": 9}
    fleet = Fleet(0, traffic=traffic | ROUND_ROBIN, queue={"emptyPoolTimeout": "10m"}, limits=limits)
    sent = [fleet.send()]
    fleet.update(endpoints(1, role="idle"))
    fleet.advance(300)
    sent.append(fleet.send())
    fleet.update(endpoints(1, role="idle") + endpoints(1, 1, role="serves"))
    assert [one.decision for one in sent] == [None, None]
    fleet.advance(2)
    assert [one.decision.endpoint for one in sent] == [fleet.endpoint(1)] * 2


@pytest.mark.parametrize("traffic", IDLE_BESIDE)
def test_endpoints_that_take_no_requests_hide_no_saturation(traffic):
    fleet = Fleet(endpoints(1, role="idle") + endpoints(1, 1, role="serves"), traffic=traffic)
    fleet.scrape(0)
    fleet.scrape(1, queued=6)
    assert fleet.send(chat(priority=-1)).decision.reason is Reason.SATURATED


@pytest.mark.parametrize("limit", [{"concurrentRequests": 2}, {"concurrentTokens": 2000}])
def test_requests_on_an_endpoint_that_has_left_do_not_saturate_the_rest(limit):
    fleet = Fleet(1, traffic=ROUND_ROBIN, queue={"flowControl": True, "saturation": limit})
    for seed in range(2):
        fleet.reservation(chat(text(seed)))
    fleet.update(endpoints(1, first=1))
    assert [fleet.send(chat(text(seed))).decision is None for seed in range(3)] == [False, False, True]


def test_a_pool_that_is_added_during_shutdown_holds_nothing():
    fleet = Fleet(1, policy=AlwaysHolds)
    fleet.router.update([])
    fleet.router.drain()
    fleet.update()
    assert isinstance(fleet.send().decision, Reservation)


def test_the_requests_that_wait_in_a_renamed_pool_keep_waiting_and_are_served():
    fleet = Fleet(1, policy=AlwaysHolds, queue={"maxWait": 50})
    held, leaves = fleet.send(), fleet.send()
    fleet.advance(20)
    fleet.update(name="renamed")
    leaves.cancel()
    assert (held.decision, len(fleet.pool.queue)) == (None, 1)
    fleet.advance(30)
    assert held.decision.record.pool == "renamed"


def test_a_pool_that_is_removed_sends_no_waiting_request_to_its_endpoints():
    fleet = Fleet(1, policy=AlwaysHolds)
    held = fleet.send()
    fleet.router.update([])
    assert held.decision.reason is Reason.NO_ENDPOINTS


@pytest.mark.parametrize("flow_control", [False, True])
def test_a_request_to_list_or_cancel_passes_every_limit(flow_control):
    limits, queue = {"maxConcurrentRequests": 1}, {"flowControl": flow_control}
    fleet = Fleet(1, [{"name": "*", "nominal": 9}], AlwaysHolds, limits=limits, queue=queue)
    fleet.reservation(chat(text(1), proxy_waits=False)).issued("resp_1")
    fleet.scrape(0, queued=50)
    for stored in None, "resp_1":
        fleet.reservation(chat(bodyless=True, may_be_held=False, priority=-1, previous_response_id=stored))


def test_a_request_to_list_or_cancel_passes_a_filter_that_refuses():
    below = {"type": "Below", "activeRequests": 1, "ifNone": "Refuse"}
    fleet = Fleet(1, traffic={"algorithm": "Scored", "scored": {"filters": [below]}})
    fleet.reservation()
    assert fleet.send().decision.reason is Reason.SATURATED
    assert isinstance(fleet.send(chat(bodyless=True)).decision, Reservation)


def test_after_scale_from_zero_a_request_to_list_does_not_stand_behind_those_that_wait_for_a_slot():
    fleet = Fleet(0, limits={"maxConcurrentRequests": 1}, queue={"emptyPoolTimeout": "10m"})
    sent = [fleet.send(), fleet.send(), fleet.send(chat(bodyless=True, may_be_held=False))]
    fleet.update(1)
    fleet.advance(0.5)
    assert not any(one.decision for one in sent)
    fleet.advance(1)
    assert [type(one.decision) for one in sent] == [Reservation, type(None), Reservation]


def test_a_follow_up_takes_its_endpoints_free_slot_though_that_side_has_no_weight():
    def only(revision):
        return {"split": {"label": "revision", "weights": {revision: 1}}}

    specs = endpoints(1, revision="v1") + endpoints(1, 1, revision="v2")
    fleet = Fleet(specs, limits={"maxConcurrentRequests": 1, "maxQueueSize": 5}, traffic=only("v1"))
    (issuer := fleet.reservation()).issued("resp_1")
    fleet.update(traffic=only("v2"))
    _running, ahead, follow_up = fleet.reservation(), fleet.send(), fleet.send(chat(previous_response_id="resp_1"))
    issuer.release(OK)
    fleet.advance(1)
    assert (ahead.decision, follow_up.decision.endpoint) == (None, issuer.endpoint)


@pytest.mark.parametrize(("rules", "model"), [([{"targets": [{"modelRewrite": "new"}]}], "new"), ([], "old")])
def test_a_waiting_request_follows_a_rewrite_that_changes_and_keeps_one_that_goes(rules, model):
    fleet = Fleet(0, queue={"emptyPoolTimeout": 600}, modelRewrites=[{"targets": [{"modelRewrite": "old"}]}])
    waiting = fleet.send()
    fleet.update(1, modelRewrites=rules)
    fleet.advance(2)
    assert waiting.decision.ticket.model == model


def test_an_idle_endpoint_with_no_weight_does_not_slow_a_full_queue():
    specs = endpoints(1, revision="v1") + endpoints(1, 1, revision="v2")
    traffic = {"split": {"label": "revision", "weights": {"v1": 1}}}
    fleet = Fleet(specs, limits={"maxConcurrentRequests": 1, "maxQueueSize": 200}, traffic=traffic)
    for sent in [fleet.send() for _ in range(200)]:
        assert sent.decision, "its turn should have come"
        sent.decision.release(OK)
        fleet.advance(0.005)


def test_tokens_saturate_only_until_their_first_token():
    fleet = Fleet(1, traffic=ROUND_ROBIN, queue={"flowControl": True, "saturation": {"concurrentTokens": 1000}})
    first, second = fleet.reservation(chat(text(1))), fleet.send(chat(text(2)))
    assert second.decision is None
    first.first_token()
    fleet.advance(0.1)
    assert isinstance(second.decision, Reservation)


@pytest.mark.parametrize(("revision", "waits"), [("v1", True), ("drained", False)])
def test_flow_control_waits_for_full_prefillers_that_are_in_service(revision, waits):
    specs = endpoints(1, revision=revision, **{"llm-d.ai/role": "prefill"}) + endpoints(1, 1, revision="v1")
    traffic = {"prefill": {}, "split": {"label": "revision", "weights": {"v1": 1}}}
    fleet = Fleet(specs, traffic=traffic, queue={"flowControl": True})
    fleet.scrape(0, queued=100)
    fleet.scrape(1)
    assert (fleet.send(chat(text(1))).decision is None) == waits
