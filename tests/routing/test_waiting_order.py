"""Who goes next, what a retry keeps, and when a client is told to come back."""

import pytest

from epp.dataplane.extproc.headers import request_from
from routing.model.outcome import Reason
from routing.scheduling.reservation import Reservation
from tests.support.routing import OK, AlwaysHolds, Fleet, chat, text


class OneAtATime(AlwaysHolds):
    def choose(self, query):
        is_idle = not query.candidates[0].attempts and (query.held or not self.pool.held_requests)
        return super().choose(type(query)(query.ticket, query.candidates) if is_idle else query)


def one_slot(**settings):
    fleet = Fleet(1, limits={"maxConcurrentRequests": 1, "maxQueueSize": 1000}, **settings)
    fleet.reservation()
    return fleet


def serve_next(fleet, seconds=0.2):
    [running] = fleet.running()
    running.release(OK)
    fleet.advance(seconds)
    return fleet.running()[0].record


@pytest.mark.parametrize(
    ("settings", "small_for_each_large"),
    [({}, 10), ({"queue": {"fairBy": "Requests"}}, 1), ({"traffic": {"algorithm": "Scored"}}, 1)],
)
def test_tenants_share_by_tokens_under_auto_and_by_requests_otherwise(settings, small_for_each_large):
    fleet = one_slot(**settings)
    for n in range(100):
        fleet.send(chat(text(n, 400_000), tenant="large"))
        fleet.send(chat(text(n, 39_000), tenant="small"))
    served = [serve_next(fleet).tenant for _ in range(88)]
    assert served.count("small") / served.count("large") == pytest.approx(small_for_each_large, rel=0.15)


def test_a_stream_of_new_tenants_does_not_starve_one_with_a_line():
    fleet = one_slot()
    for n in range(20):
        fleet.send(chat(text(n), tenant="steady"))
    served = []
    for n in range(40):
        fleet.send(chat(text(n), tenant=f"new {n}"))
        served.append(serve_next(fleet).tenant)
    assert served.count("steady") >= 5


def test_deadline_order_puts_the_earliest_objective_first_and_those_with_none_last():
    fleet = one_slot(queue={"order": "Deadline"}, objectives={"quick": {"ttft": "2s"}})
    fleet.send(chat(id="none"))
    fleet.send(chat(id="slow", ttft_objective_s=30))
    fleet.send(chat(id="class", objective="quick"))
    fleet.send(chat(id="header", objective="quick", ttft_objective_s=1))
    assert [serve_next(fleet).id for _ in range(4)] == ["header", "class", "slow", "none"]


@pytest.mark.parametrize(("tenant", "first"), [("a", "retry"), ("b", "later")])
def test_a_retry_keeps_its_place_and_another_tenants_same_prompt_does_not(tenant, first):
    fleet = Fleet(1, policy=OneAtATime, queue={"fair": False})
    fleet.reservation()
    gave_up = fleet.send(chat(text(1), tenant="a"))
    fleet.advance(5)
    fleet.send(chat(text(2), id="later"))
    fleet.advance(5)
    gave_up.cancel()
    fleet.send(chat(text(1), id="retry", tenant=tenant))
    assert serve_next(fleet).id == first


def test_a_prompt_that_was_sent_on_has_no_place_to_hand_to_its_twins():
    fleet = Fleet(1, policy=OneAtATime)
    fleet.reservation()
    fleet.send(chat(text(1)))
    fleet.advance(5)
    fleet.send(chat(text(2), id="other"))
    serve_next(fleet)
    fleet.send(chat(text(1), id="twin"))
    assert serve_next(fleet).id == "other"


def test_with_no_max_wait_a_request_is_held_for_ten_minutes_and_then_refused():
    fleet = Fleet(1, policy=AlwaysHolds)
    held = fleet.send()
    fleet.advance(599)
    assert held.decision is None
    fleet.advance(2)
    assert (held.decision.reason, held.decision.status) == (Reason.QUEUE_TIMEOUT, 429)


def test_a_request_that_waits_while_max_wait_is_removed_goes_on_waiting():
    fleet = Fleet(1, policy=AlwaysHolds, queue={"maxWait": 10})
    held = fleet.send()
    fleet.update(queue={})
    fleet.advance(100)
    assert held.decision is None


def test_max_wait_sends_no_request_past_a_higher_priority():
    fleet = Fleet(1, policy=AlwaysHolds, queue={"maxWait": 10})
    fleet.send(chat(id="low"))
    fleet.advance(9)
    fleet.send(chat(id="high", priority=1))
    fleet.advance(1.5)
    assert [each.record.id for each in fleet.running()] == ["high", "low"]


@pytest.mark.parametrize(
    ("max_wait", "outcome"), [(None, Reason.QUEUE_TIMEOUT), (55, Reason.QUEUE_TIMEOUT), (30, None)]
)
def test_a_client_is_answered_before_it_would_give_up(max_wait, outcome):
    fleet = Fleet(1, policy=AlwaysHolds, queue={"maxWait": max_wait})
    held = fleet.send(chat(timeout_s=60))
    fleet.advance(54.5)
    assert held.decision.reason is outcome if outcome else isinstance(held.decision, Reservation)


def test_a_client_that_would_give_up_before_its_turn_is_told_at_once_when_to_come_back():
    fleet = Fleet(1, policy=OneAtATime)
    for n in range(51):
        fleet.send(chat(text(n)))
    for _ in range(20):
        serve_next(fleet, seconds=2)
    assert fleet.send(chat(text("patient"), timeout_s=600)).decision is None
    refusal = fleet.send(chat(text("hasty"), timeout_s=20)).decision
    assert refusal.retry_after_s == pytest.approx(64, rel=0.1)


def test_a_waiting_request_knows_its_place_and_when_it_should_start():
    fleet = one_slot()
    sent = [fleet.send(chat(text(n))) for n in range(30)]
    assert fleet.pool.queue.standing(sent[-1].submission).expected_wait_s is None
    for _ in range(20):
        serve_next(fleet, seconds=1)
    standing = fleet.pool.queue.standing(sent[-1].submission)
    assert standing == (10, 10, "an endpoint below maxConcurrentRequests", pytest.approx(10, rel=0.1))


@pytest.mark.parametrize(
    ("headers", "times"),
    [
        ({"x-llm-d-slo-ttft-ms": "1500", "x-slo-tpot-ms": "40", "x-stainless-read-timeout": "60.0"}, (1.5, 0.04, 60)),
        ({"x-stainless-timeout": "600"}, (None, None, 600)),
        ({"x-llm-d-slo-ttft-ms": "-1", "x-llm-d-slo-tpot-ms": "nan", "x-stainless-timeout": "None"}, (None,) * 3),
    ],
)
def test_objectives_and_timeouts_are_read_from_headers(headers, times):
    request = request_from(headers)
    assert (request.ttft_objective_s, request.tpot_objective_s, request.timeout_s) == times
