import pytest

from loadtest.report.scoring import Record, capacity, score
from loadtest.workloads.prompts import Transcript
from loadtest.workloads.synthetic import Turn, User, Workload

TURN = Turn(Transcript().then("a", 1000), 20)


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
    found = score(Workload([], closed_loop=False, scored_from_s=10, until_s=20), records, one_second)
    assert (found.requests, found.goodput, found.good_fraction, found.finished_per_s) == (4, 0.1, 0.25, 0.1)
    assert (found.mean_ttft_s, found.p99_ttft_s, found.cache_hit_fraction) == (5, 9.5, 0.25)
    assert found.errors == {"HTTP 429": 1, "unfinished": 1}
    assert found.side_fractions == {"v1": 0.5, "v2": 0.5}


def test_a_closed_loop_is_scored_until_its_first_user_finishes_and_a_starved_user_shows():
    workload = Workload([User(0, [TURN] * 2)] * 3, closed_loop=True, scored_from_s=1)
    records = [answered(2), answered(10), answered(3, user=1), answered(12, user=1), answered(4, ttft_s=60, user=2)]
    found = score(workload, records, one_second)
    assert (found.until_s, found.requests, found.worst_tenth_turns) == (11, 4, 0)
    assert found.cache_hit_fraction is None


@pytest.mark.parametrize(
    ("good", "expected"), [({10: 1, 20: 0.95, 30: 0.45}, 21), ({10: 0.5, 20: 0}, None), ({10: 1, 20: 0.9}, 20)]
)
def test_capacity_is_where_nine_in_ten_are_good(good, expected):
    assert capacity(good) == pytest.approx(expected)
