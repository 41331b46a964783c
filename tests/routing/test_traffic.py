"""Consistent hashing, the endpoint override, splits, rewrites and Responses chains."""

import random
from collections import Counter

import msgspec
import pytest

from routing.affinity.hashing import hash_key, weighted_choice
from routing.affinity.stored_responses import StoredResponse, StoredResponses
from routing.model.health import Verdict
from routing.model.outcome import Reason
from tests.support.routing import OK, Fleet, address, chat, endpoints, text

BY_USER = {"algorithm": "ConsistentHash", "consistentHash": {"type": "Header", "headers": [{"name": "X-User"}]}}
USERS = [f"user-{number}" for number in range(4000)]


def user(name):
    return chat(headers={"x-user": name})


def homes(fleet, users=USERS):
    return {name: fleet.serve(user(name)).endpoint.address for name in users}


def revisions(**counts):
    return [spec for n, (name, count) in enumerate(counts.items()) for spec in endpoints(count, 20 * n, revision=name)]


def split(**weights):
    return {"algorithm": "RoundRobin", "split": {"label": "revision", "weights": weights}}


def sides(fleet):
    return {name: fleet.serve(chat(session=name)).endpoint.spec.labels["revision"] for name in USERS}


def test_an_upgrade_never_reshuffles_callers():
    fleet = Fleet(8, traffic=BY_USER)
    assert [int(home.split(":")[0][-1]) for home in homes(fleet, USERS[:16]).values()] == [
        6,
        4,
        4,
        4,
        2,
        1,
        8,
        3,
        4,
        8,
        5,
        7,
        7,
        7,
        1,
        8,
    ]
    assert (
        "".join(weighted_choice({"a": 50, "b": 30, "c": 20}, hash_key(name)) for name in USERS[:16])
        == "bbaaabaabaabbaaa"
    )
    fleet = Fleet(revisions(a=1, b=1), traffic=split(a=1, b=1))
    assert "".join(fleet.serve(chat(session=name)).record.side for name in USERS[:16]) == "aaabaabbaabbbaaa"


@pytest.mark.parametrize("seed", range(3))
def test_a_key_has_one_endpoint_whatever_the_replica_or_the_order(seed):
    shuffled = random.Random(seed).sample(endpoints(9), 9)
    assert homes(Fleet(shuffled, seed=seed, traffic=BY_USER), USERS[:500]) == homes(
        Fleet(9, traffic=BY_USER), USERS[:500]
    )


@pytest.mark.parametrize("size", [2, 5, 8])
def test_keys_spread_evenly(size):
    shares = Counter(homes(Fleet(size, traffic=BY_USER)).values())
    assert all(count == pytest.approx(len(USERS) / size, rel=0.15) for count in shares.values())
    assert len(shares) == size


@pytest.mark.parametrize("loss", ["removed", "set aside"])
def test_losing_an_endpoint_moves_only_its_keys(loss):
    fleet = Fleet(8, traffic=BY_USER)
    before = homes(fleet)
    if loss == "removed":
        fleet.update(7)
    else:
        fleet.pool.reached(fleet.endpoint(7), False)
    after = homes(fleet)
    assert {name for name in USERS if after[name] != before[name]} == {n for n in USERS if before[n] == address(7)}


def test_a_hot_key_spills_to_its_next_choices_and_comes_back():
    fleet = Fleet(8, traffic=BY_USER)
    reservations = [fleet.reservation(user("hot")) for _ in range(80)]
    home, second = reservations[0].choice.ranked[:2]
    assert list(dict.fromkeys(reservation.endpoint for reservation in reservations))[:2] == [home, second]
    assert len(home.attempts) <= 1.25 * 80 / 8 + 9
    for reservation in reservations:
        reservation.release(OK)
    assert fleet.reservation(user("hot")).endpoint is home


def test_requests_with_no_key_are_routed_by_auto():
    fleet = Fleet(4, traffic=BY_USER)
    reservations = [fleet.reservation(chat(text(seed, 300))) for seed in range(8)]
    assert {reservation.choice.by for reservation in reservations} == {"Auto"}
    assert len({reservation.endpoint for reservation in reservations}) == 4


@pytest.mark.parametrize(
    ("source", "fields"),
    [
        ({"type": "Cookie", "cookie": {"name": "s"}}, lambda key: {"headers": {"cookie": f"xs=1; s={key}; t=2"}}),
        ({"type": "SourceIP"}, lambda key: {"source_address": key}),
        ({"type": "Body", "bodyField": "team"}, lambda key: {"body_fields": {"team": key}}),
    ],
)
def test_every_source_of_a_key_hashes_alike(source, fields):
    fleet = Fleet(8, traffic={"algorithm": "ConsistentHash", "consistentHash": source})
    found = {name: fleet.serve(chat(**fields(name))).endpoint.address for name in USERS[:50]}
    assert found == homes(Fleet(8, traffic=BY_USER), USERS[:50])


def test_a_cookie_is_issued_only_when_it_has_a_ttl_and_is_missing():
    def hashing(**cookie):
        return {"algorithm": "ConsistentHash", "consistentHash": {"type": "Cookie", "cookie": {"name": "s", **cookie}}}

    assert Fleet(8, traffic=hashing()).serve().ticket.new_cookies == ()
    fleet = Fleet(8, traffic=hashing(ttlSeconds=60))
    for _ in range(10):
        first = fleet.serve()
        cookie, max_age = first.ticket.new_cookies[0].split("; ")[:2]
        second = fleet.serve(chat(headers={"cookie": cookie}))
        assert (second.endpoint, second.ticket.new_cookies, max_age) == (first.endpoint, (), "Max-Age=60")


@pytest.mark.parametrize(
    ("traffic", "reason"),
    [
        ({"algorithm": "ConsistentHash"}, "MissingConsistentHashSpec"),
        ({"consistentHash": {"type": "SourceIP"}}, "UnexpectedConsistentHashSpec"),
        ({**BY_USER, "consistentHash": {"type": "Header"}}, "MissingHashKey"),
        ({**BY_USER, "consistentHash": {"type": "SourceIP", "cookie": {"name": "s"}}}, "MultipleHashKeys"),
        ({"endpointOverride": {"type": "Header"}}, "MissingEndpointOverrideKey"),
        (split(v1=0), "no traffic could flow"),
    ],
)
def test_impossible_traffic_settings_are_refused_with_their_reason(traffic, reason):
    with pytest.raises(msgspec.ValidationError, match=reason):
        Fleet(traffic=traffic)


def test_an_override_is_off_by_default_and_names_only_a_healthy_member():
    def goes_to(fleet, wanted):
        return set(fleet.shares([chat(headers={"x-to": wanted})] * 30))

    assert len(goes_to(Fleet(3), address(1))) == 3
    fleet = Fleet(3, traffic={"endpointOverride": {"type": "Header", "headers": [{"name": "X-To"}]}})
    assert goes_to(fleet, address(1)) == {address(1)}
    assert goes_to(fleet, "192.0.2.1:80") == {address(0), address(1), address(2)}
    fleet.pool.reached(fleet.endpoint(1), False)
    assert goes_to(fleet, address(1)) == {address(0), address(2)}


def test_an_override_cannot_reach_an_endpoint_that_the_selector_excludes():
    override = {"type": "Header", "headers": [{"name": "X-To"}]}
    traffic = {"endpointOverride": override, "selector": [{"key": "revision", "values": ["v1"]}]}
    fleet = Fleet(revisions(v1=1, v2=1), traffic=traffic)
    assert fleet.serve(chat(headers={"x-to": address(20)})).endpoint is fleet.endpoint(0)


@pytest.mark.parametrize("counts", [(1, 1), (1, 9), (9, 1)])
def test_shares_follow_weights_whatever_the_endpoints_on_each_side(counts):
    fleet = Fleet(revisions(v1=counts[0], v2=counts[1]), traffic=split(v1=90, v2=10))
    keyed = Counter(sides(fleet).values())
    drawn = Counter(fleet.serve(chat(b"the same first turn")).record.side for _ in USERS)
    assert keyed["v2"] == pytest.approx(400, rel=0.15)
    assert drawn["v2"] == pytest.approx(400, rel=0.15)


@pytest.mark.parametrize("seed", range(4))
def test_raising_a_weight_moves_callers_one_way_only(seed):
    rng = random.Random(seed)
    weights = {name: rng.randint(1, 50) for name in "abc"}
    raised = rng.choice("abc")
    fleet = Fleet(revisions(a=1, b=2, c=3), traffic=split(**weights))
    before = sides(fleet)
    fleet.update(traffic=split(**{**weights, raised: weights[raised] + 20}))
    assert {side for name, side in sides(fleet).items() if side != before[name]} == {raised}


def test_an_empty_sides_share_goes_to_the_others_but_never_to_zero_weight():
    fleet = Fleet(revisions(a=1, b=1, zero=1, unlisted=1), traffic=split(a=30, b=10, empty=60, zero=0))
    shares = Counter(sides(fleet).values())
    assert set(shares) == {"a", "b"}
    assert shares["b"] == pytest.approx(1000, rel=0.1)
    fleet.update(revisions(zero=1))
    assert fleet.send().decision.reason is Reason.NO_ENDPOINTS


def test_a_side_that_fails_hands_over_its_share_and_is_probed_back():
    fleet = Fleet(revisions(a=1, b=1), traffic=split(a=1, b=1))
    for _ in range(3):
        fleet.pool.health.judge(fleet.endpoint(20), Verdict.FAILED)
    assert set(sides(fleet).values()) == {"a"}
    fleet.advance(1)
    assert Counter(sides(fleet).values())["b"] == 1


def converse(fleet, number, chosen):
    prompt, previous, choices = text(0) + text(number + 1, 40), None, []
    for turn in range(4):
        choices.append(chosen(fleet.serve(chat(prompt, previous))))
        prompt, previous = prompt + text(f"{number}.{turn}", 90), len(prompt)
    return choices


def test_a_conversation_with_no_key_keeps_its_side_but_a_shared_system_prompt_does_not_fix_one():
    fleet = Fleet(revisions(v1=2, v2=2), traffic=split(v1=70, v2=30))
    conversations = [converse(fleet, number, lambda reservation: reservation.record.side) for number in range(500)]
    assert all(len(set(turns)) == 1 for turns in conversations)
    assert sum(turns[0] == "v2" for turns in conversations) == pytest.approx(150, rel=0.2)


def test_a_conversation_leaves_a_side_whose_weight_fell_to_zero():
    fleet = Fleet(revisions(v1=1, v2=1), traffic=split(v1=0, v2=1))
    fleet.serve(chat(text(1)))
    fleet.update(traffic=split(v1=1, v2=0))
    assert fleet.serve(chat(text(1) + b"next", len(text(1)))).record.side == "v1"


def test_rewrites_follow_weights_and_stick_to_callers_and_conversations():
    targets = [{"modelRewrite": "old", "weight": 3}, {"modelRewrite": "new", "weight": 1}]
    fleet = Fleet(2, traffic={"algorithm": "Random"}, modelRewrites=[{"targets": targets}])
    models = [[fleet.serve(chat(session=name)).ticket.model for name in USERS] for _ in range(2)]
    assert models[0] == models[1]
    assert models[0].count("new") == pytest.approx(1000, rel=0.1)
    assert all(
        len(set(converse(fleet, number, lambda reservation: reservation.ticket.model))) == 1 for number in range(100)
    )


def test_an_exact_rewrite_comes_before_a_catch_all_and_any_rule_before_the_header():
    exact = {"matches": [{"model": {"value": "chat"}}], "targets": [{"modelRewrite": "exact"}]}
    fleet = Fleet(1, modelRewrites=[{"targets": [{"modelRewrite": "any"}]}, exact])
    assert fleet.serve(chat(model="chat", model_override="header")).ticket.model == "exact"
    assert fleet.serve(chat(model="other")).ticket.model == "any"
    fleet.update(modelRewrites=[exact])
    assert fleet.serve(chat(model="other", model_override="header")).ticket.model == "header"


def test_a_follow_up_goes_to_the_endpoint_that_issued_its_response():
    fleet = Fleet(revisions(v1=3, v2=3), traffic=split(v1=1, v2=1))
    for number in range(20):
        first = fleet.reservation()
        first.issued(f"resp_{number}")
        assert fleet.serve(chat(previous_response_id=f"resp_{number}")).endpoint is first.endpoint
    assert fleet.serve(chat(previous_response_id="resp_unknown")).choice.by == "RoundRobin"


def test_a_request_that_another_side_served_counts_for_that_side():
    fleet = Fleet(revisions(v1=1, v2=1), traffic=split(v1=1, v2=1))
    reservation = fleet.reservation(chat(text(1)))
    [_, spare] = reservation.offer(2).endpoints
    reservation.served_by(spare.address)
    assert reservation.record.side == spare.spec.labels["revision"]
    assert fleet.serve(chat(text(1) + b"next", len(text(1)))).endpoint is spare


def test_a_chain_of_responses_keeps_its_rewrite_target_but_may_change_its_model():
    rules = [
        {"matches": [{"model": {"value": name}}], "targets": [{"modelRewrite": f"{name}-{n}"} for n in (1, 2)]}
        for name in ("small", "large")
    ]
    fleet = Fleet(modelRewrites=rules)
    (first := fleet.serve(chat(model="small"))).issued("resp_1")
    for _ in range(10):
        assert fleet.serve(chat(model="small", previous_response_id="resp_1")).ticket.model == first.ticket.model
    assert fleet.serve(chat(model="large", previous_response_id="resp_1")).ticket.model.startswith("large")


def test_only_the_latest_response_ids_are_remembered():
    responses = StoredResponses(limit=3)
    for number in range(5):
        responses.remember(str(number), StoredResponse("chat", address(0), "llama"))
    assert [bool(responses.find(str(number))) for number in range(5)] == [False] * 2 + [True] * 3


def test_a_tenant_that_stores_many_responses_displaces_only_its_own():
    responses = StoredResponses(limit=10)
    for owner, count in ("quiet", 3), ("busy", 100):
        for number in range(count):
            responses.remember(f"{owner}{number}", StoredResponse("chat", address(0), "llama", owner))
    assert responses.ids() == ["quiet0", "quiet1", "quiet2", *(f"busy{number}" for number in range(93, 100))]


def test_a_hot_key_is_bounded_by_the_mean_of_the_endpoints_that_can_take_it():
    hashing = {"type": "Header", "headers": [{"name": "x-user"}]}
    fleet = Fleet(8, traffic={"algorithm": "ConsistentHash", "consistentHash": hashing})
    for number in range(2, 8):
        fleet.pool.reached(fleet.endpoint(number), False)
    shares = Counter(fleet.reservation(chat(headers={"x-user": "hot"})).endpoint for _ in range(200))
    assert max(shares.values()) == pytest.approx(1.25 * 100 + 8, abs=1)


@pytest.mark.parametrize("split_cookie", ["who", "side"])
def test_hashing_and_a_split_each_get_their_cookie_issued_once(split_cookie):
    key = {"type": "Cookie", "cookie": {"name": "who", "ttlSeconds": 60}}
    split = {"label": "revision", "weights": {"a": 1, "b": 1}}
    split["key"] = {"type": "Cookie", "cookie": {"name": split_cookie, "ttlSeconds": 60}}
    specs = endpoints(4, revision="a") + endpoints(4, 4, revision="b")
    fleet = Fleet(specs, traffic={"algorithm": "ConsistentHash", "consistentHash": key, "split": split})
    for _ in range(20):
        first = fleet.serve()
        cookies = "; ".join(cookie.split(";")[0] for cookie in first.ticket.new_cookies)
        assert fleet.serve(chat(headers={"cookie": cookies})).endpoint is first.endpoint
