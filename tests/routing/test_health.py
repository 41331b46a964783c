"""Stalls, outliers and the budget for resending, on the test's clock."""

import random
from collections import Counter, deque

import pytest

from routing.model.health import Verdict
from routing.model.outcome import Outcome
from tests.support.routing import OK, Fleet, address, chat, endpoints, text


def on(number, prompt=b"hello", **fields):
    return chat(prompt, subset=frozenset([address(number)]), may_be_held=False, **{"streamed": True, **fields})


def answer(fleet, request, seconds=0.05):
    reservation = fleet.reservation(request)
    fleet.advance(seconds)
    if request.streamed:
        reservation.first_token()
    reservation.answered(Verdict.SERVED)
    reservation.release(OK)
    return reservation


def ejected(fleet):
    fleet.pool.health.review()
    return [number for number, endpoint in enumerate(fleet.pool.endpoints.values()) if endpoint.health.ejected]


def stalled_fleet():
    fleet = Fleet(4)
    silent = fleet.reservation(on(0))
    fleet.advance(2)
    answer(fleet, on(1))
    assert ejected(fleet) == [0]
    return fleet, silent


def test_a_stalled_endpoint_is_back_with_its_first_token():
    fleet, silent = stalled_fleet()
    silent.first_token()
    assert ejected(fleet) == []


def test_the_probe_of_a_stalled_endpoint_is_rare_and_goes_on_if_it_hangs():
    fleet, silent = stalled_fleet()
    silent.release(Outcome())
    requests = [chat(text(seed), streamed=True) for seed in range(100)]
    assert address(0) not in fleet.shares(requests[:50])
    fleet.advance(30)
    [probe] = [each for each in map(fleet.reservation, requests[50:]) if each.endpoint is fleet.endpoint(0)]
    offer = probe.offer(3, resends=True)
    assert (offer.after_reset, offer.first_byte_timeout_s) == (True, pytest.approx(1, abs=0.1))


def test_a_long_prefill_is_allowed_its_time_and_no_more():
    fleet = Fleet(2)
    fleet.reservation(on(0, text(1, 400_000)))
    for seconds, expected in (20, []), (200, [0]):
        fleet.advance(seconds)
        answer(fleet, on(1), seconds=0.01)
        assert ejected(fleet) == expected


@pytest.mark.parametrize(("tokens", "expected"), [(range(10), []), ([None] * 10, []), ([7] * 10, [0])])
def test_an_unstreamed_reply_is_judged_only_by_the_engines_count_of_tokens(tokens, expected):
    fleet = Fleet(2)
    fleet.reservation(on(0, streamed=False))
    for total in tokens:
        fleet.advance(5)
        answer(fleet, on(1), seconds=0.1)
        fleet.scrape(0, running=1, generated_tokens_total=total)
    assert ejected(fleet) == expected


def test_with_no_metrics_two_abandoned_replies_stall_an_endpoint():
    fleet = Fleet(2)
    for expected in [], [0]:
        reservation = fleet.reservation(on(0, streamed=False))
        fleet.advance(2)
        reservation.release(Outcome())
        answer(fleet, on(1, streamed=False))
        assert ejected(fleet) == expected


def test_a_fleet_that_is_all_slow_ejects_nobody():
    fleet = Fleet(4)
    for number in range(4):
        answer(fleet, on(number))
    for _ in range(5):
        waiting = [fleet.reservation(on(number)) for number in range(4)]
        fleet.advance(20)
        for reservation in waiting:
            assert ejected(fleet) == []
            fleet.advance(5)
            reservation.first_token()
            reservation.release(OK)


@pytest.mark.parametrize(("made_progress", "credited"), [(False, 0), (True, 4096)])
def test_an_abandoned_prompt_is_credited_only_if_the_engine_may_have_computed_it(made_progress, credited):
    fleet = Fleet(1)
    answer(fleet, on(0))
    reservation = fleet.reservation(on(0, text(1)))
    if made_progress:
        answer(fleet, on(0))
    reservation.release(Outcome())
    assert fleet.reservation(on(0, text(1))).record.cached_bytes == credited


def test_an_engine_that_sleeps_has_lost_its_cache():
    fleet = Fleet(1)
    answer(fleet, on(0, text(1)))
    fleet.scrape(0, asleep=True)
    assert fleet.pool.cache.blocks == 0


@pytest.mark.parametrize("verdict", [Verdict.ERROR, Verdict.ABORTED])
@pytest.mark.parametrize("seed", range(3))
def test_an_endpoint_that_fails_half_of_its_requests_gets_few_and_is_back_when_mended(verdict, seed):
    fleet, rng = Fleet(4, seed=seed), random.Random(seed)

    def share_of_the_first(failure_rate):
        chosen = Counter()
        for _ in range(1000):
            reservation = fleet.reservation(chat(rng.randbytes(300), streamed=True))
            reservation.first_token()
            fails = reservation.endpoint is fleet.endpoint(0) and rng.random() < failure_rate
            reservation.answered(verdict if fails else Verdict.SERVED)
            reservation.release(OK)
            chosen[reservation.endpoint] += 1
            fleet.advance(0.1)
        return chosen[fleet.endpoint(0)] / 1000

    assert share_of_the_first(0.5) < 0.08
    assert share_of_the_first(0) > 0.15


def test_an_outlier_keeps_a_conversation_until_one_of_that_tenants_fails_there():
    fleet = Fleet(2)
    for tenant in "ab":
        answer(fleet, on(0, text(tenant, 40_000), tenant=tenant))
    for seed in range(3):
        fleet.serve(on(0, text(seed))).answered(Verdict.ERROR)
    assert (ejected(fleet), fleet.serve(chat(text("new"))).endpoint) == ([0], fleet.endpoint(1))
    next_turn = fleet.serve(chat(text("a", 40_000) + b"more", tenant="a"))
    assert next_turn.endpoint is fleet.endpoint(0)
    next_turn.answered(Verdict.ERROR)
    turns = [fleet.serve(chat(text(tenant, 40_000) + b"other", tenant=tenant)).endpoint for tenant in "ab"]
    assert turns == [fleet.endpoint(1), fleet.endpoint(0)]


def test_a_client_that_stops_every_reply_early_ejects_nobody():
    fleet, prompt, previous = Fleet(2), text(0), None
    for turn in range(30):
        answer(fleet, on(1))
        reservation = fleet.reservation(on(0, prompt, previous_turn_bytes=previous))
        reservation.first_token()
        reservation.answered(Verdict.ABORTED)
        reservation.release(Outcome(200))
        prompt, previous = prompt + text(turn, 100), len(prompt)
    assert ejected(fleet) == []


def test_one_tenants_wasted_resends_leave_the_others_their_budget():
    fleet = Fleet(8)

    def resends(tenant):
        reservation = fleet.reservation(chat(tenant=tenant))
        offer = reservation.offer(3, resends=True)
        if offer.statuses:
            reservation.served_by(offer.endpoints[-1].address, {e.address: 502 for e in offer.endpoints})
        reservation.release(Outcome(502, True))
        for endpoint in fleet.pool.endpoints.values():
            fleet.pool.health.judge(endpoint, Verdict.SERVED)
        return bool(offer.statuses)

    assert [resends("a") for _ in range(7)] == [True] * 5 + [False] * 2
    assert resends("b")
    fleet.advance(60)
    assert resends("a")


def test_an_adapter_that_one_side_of_a_split_has_goes_to_that_side():
    specs = endpoints(1, revision="v1") + endpoints(1, 1, revision="v2")
    fleet = Fleet(specs, traffic={"split": {"label": "revision", "weights": {"v1": 9, "v2": 1}}})
    fleet.pool.list_models({address(0): ["llama"], address(1): ["llama", "sql"]}, frozenset(["sql"]))
    assert fleet.shares([chat(model="sql")] * 20) == {address(1): 20}
    assert len(fleet.shares([chat(model="on no list")] * 100)) == 2


def test_two_endpoints_that_went_down_together_are_not_offered_to_the_next_request():
    fleet = Fleet(4)
    lost = fleet.reservation(chat(text("shared", 20_000)))
    first, second = lost.offer(3, resends=True).endpoints
    lost.served_by(second.address, {second.address: None}, was_reset=True)
    lost.answered(Verdict.FAILED)
    lost.release(Outcome(503))
    for number in range(8):
        offered = fleet.reservation(chat(text(number, 2000))).offer(3, resends=True).endpoints
        assert not {first, second}.intersection(offered)


ANSWER_S = 0.02


def lost_to_a_hang(algorithm, rate, prompt_of, streamed):
    """Two seconds of traffic, which is answered in ANSWER_S. After half a second the busiest endpoint hangs."""
    key = (
        {"consistentHash": {"type": "Header", "headers": [{"name": "x-user"}]}} if algorithm == "ConsistentHash" else {}
    )
    fleet = Fleet(4, traffic={"algorithm": algorithm, **key})
    running, served, hung, lost = deque(), Counter(), None, 0
    for number in range(2 * rate):
        fleet.advance(1 / rate)
        while running and fleet.now - running[0].record.decided_at_s >= ANSWER_S:
            reservation = running.popleft()
            if streamed:
                reservation.first_token()
            reservation.answered(Verdict.SERVED)
            reservation.release(OK)
            served[reservation.endpoint] += 1
        if number % (rate // 2) == 0:
            for each in range(4):
                fleet.scrape(each, generated_tokens_total=served[fleet.endpoint(each)])
        if number == rate // 2:
            [(hung, _)] = served.most_common(1)
        headers = {"x-user": f"{number % 50}"}
        reservation = fleet.reservation(chat(prompt_of(number), streamed=streamed, may_be_held=False, headers=headers))
        if reservation.endpoint is hung:
            lost += 1
        else:
            running.append(reservation)
    return lost


def one_system_prompt(number):
    return text("system", 24_000) + text(number, 100)


def fifty_documents(number):
    return text(number % 50, 8000)


@pytest.mark.parametrize("algorithm", ["Auto", "Scored", "ConsistentHash", "LeastRequest", "RoundRobin", "Random"])
@pytest.mark.parametrize(("prompt_of", "streamed"), [(one_system_prompt, True), (fifty_documents, False)])
@pytest.mark.parametrize("rate", [20, 400])
def test_a_hung_endpoint_gets_three_requests_or_as_many_as_come_in_two_answers_time(
    algorithm, prompt_of, streamed, rate
):
    assert 1 <= lost_to_a_hang(algorithm, rate, prompt_of, streamed) <= max(3, rate * 2 * ANSWER_S)


def with_a_backlog(prompt_bytes=100, streamed=True, **settings):
    """Endpoint 0 holds a conversation, and has just been given three requests."""
    fleet = Fleet(2, **settings)
    answer(fleet, on(0, text("conversation", 200_000)), seconds=1)
    for _ in range(4):
        answer(fleet, on(1))
    return fleet, [fleet.reservation(on(0, text(number, prompt_bytes), streamed=streamed)) for number in range(3)]


def keeps_its_conversation(fleet):
    return fleet.serve(chat(text("conversation", 200_000), may_be_held=False)).endpoint is fleet.endpoint(0)


def test_an_endpoint_is_passed_over_only_from_when_an_answer_is_overdue_until_its_next_progress():
    fleet, waiting = with_a_backlog()
    assert keeps_its_conversation(fleet)
    fleet.advance(0.5)
    new = fleet.serve(chat(text("new")))
    assert [step.why for step in new.record.narrowed] == ["its answers are overdue"]
    waiting[0].first_token()
    fleet.advance(0.5)
    assert keeps_its_conversation(fleet)


@pytest.mark.parametrize(
    ("prompt_bytes", "streamed", "kept"), [(200_000, True, True), (100, False, True), (100, True, False)]
)
def test_neither_long_prefills_nor_long_unstreamed_replies_move_a_conversation(prompt_bytes, streamed, kept):
    fleet, _ = with_a_backlog(prompt_bytes, streamed, traffic={"algorithm": "Scored"})
    fleet.advance(0.9)
    assert keeps_its_conversation(fleet) == kept


@pytest.mark.parametrize(("counted", "kept"), [(3, True), (0, False)])
def test_requests_that_a_working_engine_counts_are_no_backlog(counted, kept):
    fleet, _ = with_a_backlog()
    for tokens in 1, 2:
        fleet.scrape(0, queued=counted, generated_tokens_total=tokens)
    fleet.advance(0.5)
    assert keeps_its_conversation(fleet) == kept


def test_when_every_endpoint_is_overdue_conversations_stay():
    fleet, _ = with_a_backlog()
    for _ in range(3):
        fleet.reservation(on(1))
    fleet.advance(0.9)
    assert keeps_its_conversation(fleet)


def test_a_side_whose_only_endpoint_is_overdue_gives_its_share_to_another():
    specs = endpoints(1, revision="v1") + endpoints(1, 1, revision="v2")
    fleet = Fleet(specs, traffic={"split": {"label": "revision", "weights": {"v1": 9, "v2": 1}}})
    answer(fleet, on(1))
    for _ in range(3):
        fleet.reservation(on(0))
    fleet.advance(0.5)
    assert fleet.shares(chat(text(number)) for number in range(20)) == {address(1): 20}
