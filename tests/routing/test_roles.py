import pytest

from routing.config.pool import BUILT_IN_ALGORITHMS
from routing.model.health import Verdict
from routing.model.outcome import Reason
from tests.support.routing import OK, Fleet, address, chat, endpoints, text

ROLE = "llm-d.ai/role"


def roles(prefill, decode):
    return endpoints(prefill, **{ROLE: "prefill"}) + endpoints(decode, first=prefill, **{ROLE: "decode"})


@pytest.mark.parametrize("algorithm", BUILT_IN_ALGORITHMS)
@pytest.mark.parametrize(("prefill", "decode"), [(2, 2), (1, 200), (200, 1)])
def test_each_half_goes_to_its_role_under_every_algorithm_and_in_large_pools(algorithm, prefill, decode):
    traffic = {"algorithm": algorithm, "prefill": {}}
    if algorithm == "ConsistentHash":
        traffic["consistentHash"] = {"type": "Header", "headers": [{"name": "x-user"}]}
    fleet = Fleet(roles(prefill, decode), traffic=traffic)
    for seed in range(20):
        reservation = fleet.serve(chat(text(seed), headers={"x-user": str(seed)}))
        assert {endpoint.spec.labels[ROLE] for endpoint in reservation.choice.ranked} == {"decode"}
        assert reservation.record.prefill_on.spec.labels[ROLE] == "prefill"
    assert fleet.pool.bookings.count == 0


def test_the_prefiller_is_busy_until_the_first_token_and_is_chosen_by_its_cache():
    fleet = Fleet(roles(4, 1), traffic={"prefill": {}})
    reservation = fleet.reservation(chat(text(1)))
    assert len(reservation.record.prefill_on.attempts) == 1
    reservation.first_token()
    assert not reservation.record.prefill_on.attempts
    assert {fleet.serve(chat(text(1))).record.prefill_on for _ in range(10)} == {reservation.record.prefill_on}


def test_short_cached_and_bodyless_requests_are_not_split():
    fleet = Fleet(roles(1, 1), traffic={"prefill": {"minPromptTokens": 500, "minUncachedTokens": 100}})
    split = [bool(fleet.serve(chat(prompt)).record.prefill_on) for prompt in (text(1, 1000), text(2), text(2))]
    assert split == [False, True, False]
    assert Fleet(roles(1, 1), traffic={"prefill": {}}).serve(chat()).record.prefill_on is None


def test_a_prefiller_is_kept_to_max_concurrent_requests_too():
    fleet = Fleet(roles(1, 3), traffic={"prefill": {}}, limits={"maxConcurrentRequests": 2})
    assert [bool(fleet.reservation(chat(text(seed))).record.prefill_on) for seed in range(3)] == [True, True, False]


def test_with_no_working_prefiller_the_decoder_does_it_all():
    fleet = Fleet(roles(1, 1), traffic={"prefill": {}})
    for _ in range(3):
        fleet.pool.health.judge(fleet.endpoint(0), Verdict.FAILED)
    assert fleet.serve(chat(text(1))).record.prefill_on is None


def test_the_proxys_subset_narrows_the_prefillers_too():
    fleet = Fleet(roles(8, 1), traffic={"prefill": {}})
    assert fleet.serve(chat(text(1), subset=frozenset(map(address, [3, 8])))).record.prefill_on is fleet.endpoint(3)
    assert fleet.serve(chat(text(1), subset=frozenset([address(8)]))).record.prefill_on is None


def test_with_no_decoder_the_pool_counts_as_empty_and_can_hold_until_one_comes():
    assert Fleet(roles(2, 0), traffic={"prefill": {}}).send().decision.reason is Reason.NO_ENDPOINTS
    fleet = Fleet(roles(2, 0), traffic={"prefill": {}}, queue={"emptyPoolTimeout": "60s"})
    sent = fleet.send(chat(text(1)))
    fleet.advance(30)
    fleet.update(roles(2, 1))
    fleet.advance(2)
    assert sent.decision.endpoint.address == address(2)
    sent.decision.release(OK)


def test_both_halves_stay_on_one_side_of_a_split():
    specs = [
        *(spec for n, side in enumerate("ab") for spec in endpoints(1, n, revision=side, **{ROLE: "prefill"})),
        *(spec for n, side in enumerate("ab") for spec in endpoints(1, 2 + n, revision=side)),
    ]
    fleet = Fleet(specs, traffic={"prefill": {}, "split": {"label": "revision", "weights": {"a": 1, "b": 1}}})
    reservations = [fleet.serve(chat(text(seed))) for seed in range(30)]
    assert {(reservation.record.prefill_on.address, reservation.endpoint.address) for reservation in reservations} == {
        (address(0), address(2)),
        (address(1), address(3)),
    }


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ({"values": ["a"]}, [0]),
        ({"values": ["a"], "orUnlabelled": True}, [0, 2]),
        ({"operator": "NotIn", "values": ["a"]}, [1, 2]),
        ({"operator": "Exists"}, [0, 1]),
        ({"operator": "DoesNotExist"}, [2]),
    ],
)
def test_a_selector_reads_labels_as_kubernetes_does(rule, expected):
    specs = endpoints(1, tier="a") + endpoints(1, 1, tier="b") + endpoints(1, 2)
    fleet = Fleet(specs, traffic={"algorithm": "RoundRobin", "selector": [{"key": "tier", **rule}]})
    assert set(fleet.shares([chat()] * 6)) == set(map(address, expected))


def test_a_fallback_stays_on_its_prefillers_side():
    specs = endpoints(1, revision="a", **{ROLE: "prefill"})
    specs += endpoints(2, 1, revision="a") + endpoints(1, 3, revision="b")
    fleet = Fleet(specs, traffic={"prefill": {}, "split": {"label": "revision", "weights": {"a": 10**6, "b": 1}}})
    assert [len(fleet.reservation(chat(prompt)).offer(5).endpoints) for prompt in (text(1), b"")] == [2, 3]


def test_an_endpoint_with_both_roles_is_not_booked_twice_for_one_request():
    fleet = Fleet(endpoints(1, **{ROLE: "both"}), traffic={"prefill": {}})
    assert (fleet.reservation(chat(text(1))).record.prefill_on, fleet.pool.bookings.count) == (None, 1)
