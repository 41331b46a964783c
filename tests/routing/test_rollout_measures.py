from itertools import product

import pytest

from routing.config.rollout import Step
from routing.config.schema import from_plain
from routing.model.health import Verdict
from routing.model.outcome import Outcome, Usage
from routing.rollout.measures import KEPT_TIMINGS, Measures
from tests.support.rollouts import ERRORS, FIRST_TOKEN, PACE, analysed
from tests.support.routing import Fleet, address, chat, endpoints

STABLE, CANARY = 0, 1


class Watched(Fleet):
    def __init__(self):
        super().__init__(endpoints(1, revision="v1") + endpoints(2, 1, revision="v2"))
        self.measures = Measures("chat", lambda: self.now)
        self.router.observers.append(self.measures)
        self.measures.open_window("revision", "v1", "v2")

    def open(self, number, streamed=True):
        return self.reservation(chat(streamed=streamed, subset=frozenset([address(number)])))

    def answer(self, number, count=20, status=200, slowdown=1, streamed=True):
        for _ in range(count):
            reservation = self.open(number, streamed)
            self.advance(0.1 * slowdown)
            if streamed:
                reservation.first_token()
            self.advance(0.2 * slowdown)
            reservation.release(Outcome(status, True, Usage(output_tokens=11)))

    def judge(self, *metrics):
        analysis = from_plain(analysed(10, *metrics), Step).analysis
        results = self.measures.results(analysis, self.pool.endpoints.values(), self.pool.running)
        return {result.name: (result.passed, result.value and round(result.value, 3)) for result in results}


@pytest.fixture
def fleet():
    fleet = Watched()
    fleet.answer(STABLE)
    return fleet


def test_too_few_requests_are_inconclusive(fleet):
    fleet.answer(CANARY, 19, status=500)
    assert fleet.judge() == {"errors": (None, None)}
    fleet.answer(CANARY, 1)
    assert fleet.judge() == {"errors": (False, 0.95)}


def test_latency_is_a_threshold_or_a_ratio_to_stable(fleet):
    fleet.answer(CANARY, slowdown=3)
    assert fleet.judge(PACE, FIRST_TOKEN) == {"pace": (False, 3), "first token": (False, 3)}
    assert fleet.judge(PACE | {"relativeToStable": False}) == {"pace": (True, 0.06)}


def test_a_percentile_sees_a_slow_tail(fleet):
    fleet.answer(CANARY, 17)
    fleet.answer(CANARY, 3, slowdown=4)
    assert fleet.judge(PACE, FIRST_TOKEN | {"percentile": 90}) == {"pace": (True, 1), "first token": (False, 4)}


def test_replies_that_are_not_streamed_have_a_pace_but_no_first_token():
    fleet = Watched()
    fleet.answer(STABLE, streamed=False)
    fleet.answer(CANARY, streamed=False, slowdown=3)
    assert fleet.judge(PACE, FIRST_TOKEN) == {"pace": (False, 3), "first token": (None, None)}


def test_a_stable_revision_with_no_traffic_left_is_compared_as_it_was(fleet):
    for _ in range(3):
        fleet.measures.open_window("revision", "v1", "v2")
    fleet.answer(CANARY)
    assert fleet.judge(PACE) == {"pace": (True, 1)}


def test_one_error_is_not_infinitely_worse_than_none(fleet):
    fleet.answer(CANARY, 99)
    fleet.answer(CANARY, 1, status=503)
    assert fleet.judge(ERRORS | {"relativeToStable": True, "threshold": 2}) == {"errors": (True, 1)}


def test_client_errors_and_clients_that_leave_are_not_the_canarys_fault(fleet):
    fleet.answer(CANARY)
    fleet.answer(CANARY, status=400)
    for number, outcome in product([STABLE, CANARY], [Outcome(), Outcome(200)] * 20):
        reservation = fleet.open(number)
        fleet.advance(0.2)
        reservation.release(outcome)
    assert fleet.judge() == {"errors": (True, 0)}


def test_replies_cut_beyond_the_stable_revisions_share_are_errors(fleet):
    for number, whole, cut in (STABLE, 70, 10), (CANARY, 50, 50):
        fleet.answer(number, whole)
        for _ in range(cut):
            fleet.open(number).release(Outcome(200))
    assert fleet.judge() == {"errors": (False, round(40 / 90, 3))}


def test_a_canary_that_rejects_all_that_the_stable_revision_serves_fails(fleet):
    fleet.answer(CANARY, status=404)
    assert fleet.judge()["availability"][0] is False


@pytest.mark.parametrize("clients_give_up", [True, False])
@pytest.mark.parametrize("hangs", ["before its first token", "in mid-stream", "on a whole reply"])
def test_a_canary_that_hangs_fails_whatever_is_measured(fleet, clients_give_up, hangs):
    reservations = [fleet.open(CANARY, streamed=hangs != "on a whole reply") for _ in range(3)]
    for reservation in reservations * (hangs == "in mid-stream"):
        reservation.first_token()
    fleet.advance(1)
    assert "availability" not in fleet.judge(PACE)
    fleet.advance(2)
    for reservation in reservations * clients_give_up:
        reservation.release(Outcome())
    assert fleet.judge(PACE)["availability"][0] is False


def test_requests_that_hang_among_others_that_finish_are_errors(fleet):
    for _ in range(5):
        fleet.open(CANARY)
    fleet.answer(CANARY, 45)
    assert fleet.judge() == {"errors": (False, 0.1)}


@pytest.mark.parametrize("verdict", [Verdict.FAILED, Verdict.BUSY])
def test_a_canary_whose_endpoints_all_serve_nothing_fails_with_few_requests(fleet, verdict):
    for number in 1, 2:
        assert "availability" not in fleet.judge()
        for _ in range(3):
            fleet.advance(5)
            fleet.pool.health.judge(fleet.endpoint(number), verdict)
    assert fleet.judge()["availability"][0] is False


def test_a_failure_that_the_proxy_retried_elsewhere_counts(fleet):
    for _ in range(20):
        fleet.pool.health.judge(fleet.endpoint(1), Verdict.SERVED)
        fleet.pool.health.judge(fleet.endpoint(2), Verdict.SERVED)
        reservation = fleet.reservation(chat(subset=frozenset([address(1), address(2)])))
        reservation.served_by(reservation.offer(2).endpoints[1].address)
        reservation.release(Outcome(200, True))
    assert fleet.judge() == {"errors": (False, 0.5)}


def test_only_the_latest_timings_are_kept(fleet):
    fleet.answer(CANARY, KEPT_TIMINGS + 1, slowdown=9)
    fleet.answer(CANARY, KEPT_TIMINGS)
    assert fleet.judge(PACE | {"percentile": 100}) == {"pace": (True, 1)}
