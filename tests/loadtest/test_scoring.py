from dataclasses import replace

import pytest

from loadtest.report.capacity import capacity
from loadtest.report.scoring import Record, class_scores, score
from loadtest.workloads.classes import RequestClass
from loadtest.workloads.model import Turn, User, Workload
from loadtest.workloads.prompts import Transcript
from loadtest.workloads.synthetic import BUILT_IN

TURN = Turn(Transcript().then("a", 1000), 20)
WINDOW = Workload(users=[], scored_from_s=10, until_s=20)


def one_second(_tokens):
    return 1.0


def answered(sent_s, ttft_s=0.5, decode_s=0.5, user=0, **fields):
    return Record(user, sent_s, 1000, sent_s + ttft_s, sent_s + ttft_s + decode_s, 20, **fields)


@pytest.mark.parametrize(
    ("record", "good"),
    [
        (answered(0, ttft_s=3, decode_s=2), True),
        (answered(0, ttft_s=3.01), False),
        (answered(0, decode_s=2.01), False),
        (answered(0, error="cut"), False),
        (Record(0, 0, 1000), False),
    ],
)
def test_a_good_request_starts_and_ends_in_time(record, good):
    assert record.is_good(one_second) is good


def test_only_the_window_is_scored_and_refusals_count_against_it():
    records = [
        answered(5, cached_tokens=1000),
        answered(10, cached_tokens=500, side="v1"),
        answered(15, ttft_s=9.5, side="v2"),
        Record(0, 16, 1000, ended_s=16, error="HTTP 429"),
        Record(0, 17, 1000),
    ]
    found = score(WINDOW, records, one_second)
    assert (found.requests, found.goodput, found.good_fraction, found.finished_per_s) == (4, 0.1, 0.25, 0.1)
    assert (found.mean_ttft_s, found.p99_ttft_s, found.cache_hit_fraction) == (5, 9.5, 0.25)
    assert found.errors == {"HTTP 429": 1, "unfinished": 1}
    assert found.side_fractions == {"v1": 0.5, "v2": 0.5}


def test_a_closed_loop_is_scored_over_its_whole_stretch_and_a_starved_user_shows():
    workload = BUILT_IN["chat"].workload(2, seconds=100).limited(scored_from_s=10)
    records = [answered(sent_s) for sent_s in range(0, 100, 2)] + [answered(12, ttft_s=61, user=1)]
    found = score(workload, records, one_second)
    assert (found.from_s, found.until_s, found.requests) == (10, 100, 46)
    assert (found.worst_tenth_turns, found.worst_tenth_turns_per_hour) == (1, 40)
    assert found.ttft_over_60s_fraction == 1 / 46
    assert found.cache_hit_fraction is None


def test_a_request_that_is_stuck_through_the_whole_window_is_scored():
    stuck = Record(0, 5, 1000, ended_s=90, error="timed out")
    long_but_good = Record(1, 5, 1000, first_token_s=6, ended_s=30, output_tokens=1000)
    found = score(WINDOW, [stuck, long_but_good], one_second)
    assert (found.requests, found.goodput, found.error_fraction, found.ttft_over_60s_fraction) == (1, 0, 1, 1)


def test_timeouts_raise_the_latencies_and_quick_refusals_do_not_lower_them():
    timed_out = Record(0, 11, 1000, ended_s=111, error="timed out")
    found = score(WINDOW, [answered(10, ttft_s=2), timed_out], one_second)
    assert (found.p99_ttft_s, found.mean_ttft_s, found.mean_latency_s) == (100, 51, 51.25)
    refused = Record(0, 11, 1000, ended_s=11, error="saturated", error_status=429)
    found = score(WINDOW, [answered(10, ttft_s=2), refused, refused], one_second)
    assert (found.p50_ttft_s, found.mean_ttft_s) == (2, 2)
    assert (found.good_fraction, found.admitted_good_fraction) == (1 / 3, 1)


def test_each_class_is_scored_by_its_own_objective():
    strict = RequestClass("strict", ttft_s=0.25)
    smooth = RequestClass("smooth", tpot_s=0.01)
    classes = strict, smooth, RequestClass("plain")
    workload = replace(WINDOW, users=[User(10, [TURN], each) for each in classes])
    scores = class_scores(workload, [answered(10, request_class=each) for each in classes], one_second)
    found = {name: (each.requests, each.ttft_met_fraction, each.good_fraction) for name, each in scores.items()}
    assert found == {"strict": (1, 0, 0), "smooth": (1, 1, 0), "plain": (1, 1, 1)}


@pytest.mark.parametrize(
    ("good", "expected"),
    [
        ({10: 1, 20: 0.95, 30: 0.45}, 21),
        ({10: 0.5, 20: 0}, None),
        ({10: 1, 20: 0.9}, 20),
        ({10: 1, 20: 0.8, 30: 1}, 15),
    ],
)
def test_capacity_is_where_nine_in_ten_are_good(good, expected):
    assert capacity(good) == pytest.approx(expected)
