"""Several data-parallel ranks behind one address."""

from dataclasses import replace

import msgspec

from routing.model.health import Verdict
from routing.model.load import Load
from routing.replication import Batch, Booked, Replication
from routing.rollout.state_machine import revisions
from tests.support.routing import OK, Fleet, address, chat, endpoints, ranks_of, text

FIRST, SECOND = address(0), address(1)
PIN = {"endpointOverride": {"type": "Header", "headers": [{"name": "x-endpoint"}]}}


def on(fleet, name, request=None):
    """Needs PIN."""
    return fleet.reservation(msgspec.structs.replace(request or chat(), headers={"x-endpoint": name}))


def test_conversations_spread_over_the_ranks_and_each_stays_on_its_own():
    fleet = Fleet(ranks_of(endpoints(1), 4))
    firsts = [fleet.reservation(chat(text(seed, 40_000))) for seed in range(4)]
    for first in firsts:
        first.release(OK)
    seconds = [fleet.serve(chat(text(seed, 40_000) + b"more")) for seed in range(4)]
    assert {first.endpoint.id for first in firsts} == {f"{FIRST}#{rank}" for rank in range(4)}
    assert [second.endpoint for second in seconds] == [first.endpoint for first in firsts]


def test_consistent_hashing_uses_every_rank():
    hashing = {"algorithm": "ConsistentHash", "consistentHash": {"type": "Header", "headers": [{"name": "x-user"}]}}
    fleet = Fleet(ranks_of(endpoints(1), 4), traffic=hashing)
    assert len({fleet.serve(chat(headers={"x-user": str(user)})).endpoint for user in range(100)}) == 4


def test_fallbacks_are_on_other_servers_and_a_resent_request_is_booked_on_the_rank_that_was_offered():
    fleet = Fleet(ranks_of(endpoints(6), 4))
    reservation = fleet.reservation()
    offered = reservation.offer(3, resends=True).endpoints
    assert len({endpoint.address for endpoint in offered}) == 3
    reservation.served_by(offered[2].address)
    assert reservation.endpoint is offered[2]
    assert reservation.record.failed_on == offered[:2]
    assert [endpoint for endpoint in fleet.pool.endpoints.values() if endpoint.attempts] == [offered[2]]


def test_a_proxy_that_sends_one_header_to_all_gets_only_fallbacks_that_have_that_rank():
    specs = [*ranks_of(endpoints(2), 4), *ranks_of(endpoints(1, first=2), 2), *endpoints(1, first=3)]
    fleet = Fleet(specs, traffic={"algorithm": "LeastRequest"})
    offered = next(each for each in [fleet.reservation() for _ in specs] if each.endpoint.rank == 3)
    assert {endpoint.id for endpoint in offered.offer(4).endpoints} == {f"{FIRST}#3", f"{SECOND}#3"}


def test_a_request_that_may_crash_servers_is_not_resent_to_the_last_one_however_many_ranks_it_has():
    assert not Fleet(ranks_of(endpoints(2), 8)).reservation().offer(3, resends=True).after_reset


def test_a_port_that_gives_no_answer_takes_all_its_ranks_out_and_one_answer_brings_them_back():
    fleet = Fleet(ranks_of(endpoints(2), 4), traffic=PIN)
    failing = [on(fleet, f"{FIRST}#{rank}") for rank in range(4)]
    for reservation in failing[:3]:
        reservation.answered(Verdict.FAILED)
    assert {endpoint.id[:-2] for endpoint in fleet.pool.health.troubled} == {FIRST}
    assert len(fleet.pool.health.troubled) == 4
    failing[3].answered(Verdict.SERVED)
    assert not fleet.pool.health.troubled


def stalls(sibling_running):
    """Whether a rank that shows no work for its request is ejected, while its sibling goes on generating."""
    fleet = Fleet(ranks_of(endpoints(1), 2), traffic=PIN)
    quiet, sibling = fleet.pool.endpoints.values()
    on(fleet, quiet.id, chat(text(0)))
    for second in range(1, 10):
        answered = on(fleet, sibling.id, chat(text(second)))
        fleet.advance(0.1)
        answered.answered(Verdict.SERVED)
        answered.release(OK)
        fleet.advance(0.9)
        fleet.pool.scraped(sibling, Load(0, sibling_running, generated_tokens_total=second))
        fleet.pool.scraped(quiet, Load(0, 0, generated_tokens_total=0))
    assert not sibling.health.ejected
    return quiet.health.stalled


def test_a_hung_rank_is_ejected_alone_but_not_one_whose_request_the_engine_gave_to_a_sibling():
    assert stalls(sibling_running=0)
    assert not stalls(sibling_running=1)


def test_a_rank_that_the_server_denies_gets_nothing_until_the_server_restarts():
    fleet = Fleet(ranks_of(endpoints(1), 2), traffic=PIN)
    kept, denied = fleet.pool.endpoints.values()
    fleet.pool.scraped(kept, Load(0, 0, prompt_tokens_total=100))
    refused = on(fleet, denied.id)
    refused.answered(Verdict.NO_SUCH_RANK)
    refused.release(OK)
    fleet.advance(600)
    assert {fleet.reservation().endpoint for _ in range(5)} == {kept}
    fleet.pool.scraped(kept, Load(0, 0, prompt_tokens_total=0))
    assert fleet.reservation().endpoint is denied


def test_a_stored_response_is_continued_on_its_rank_or_else_on_another_of_that_server():
    fleet = Fleet(ranks_of(endpoints(3), 4), traffic=PIN)
    issuer = on(fleet, f"{SECOND}#2")
    issuer.issued("resp_1")
    follow_up = chat(previous_response_id="resp_1")
    assert fleet.serve(follow_up).endpoint is issuer.endpoint
    for specs in ranks_of(endpoints(3), 2), endpoints(3):
        fleet.update(specs)
        reservation = fleet.reservation(follow_up)
        assert [endpoint.address for endpoint in reservation.offer(3, resends=True).endpoints] == [SECOND]


def test_a_pin_or_a_subset_that_names_a_server_leaves_the_rank_to_the_policy():
    fleet = Fleet(ranks_of(endpoints(2), 4), traffic=PIN)
    request = chat(text(1, 40_000))
    on(fleet, f"{SECOND}#2", request).release(OK)
    pinned = on(fleet, SECOND, request)
    assert (pinned.endpoint.id, pinned.choice.by) == (f"{SECOND}#2", "endpointOverride")
    within = {fleet.reservation(chat(text(seed), subset=frozenset([FIRST]))).endpoint.id for seed in range(8)}
    assert within == {f"{FIRST}#{rank}" for rank in range(4)}


def test_limits_and_a_rollouts_capacity_count_a_server_once():
    specs = ranks_of(endpoints(1, revision="v1"), 4)
    fleet = Fleet(specs, limits={"maxConcurrentRequests": 2}, queue={"saturation": {"concurrentRequests": 4}})
    for _ in range(3):
        fleet.send()
    assert (len(fleet.running()), fleet.pool.saturation()) == (2, 0.5)
    assert revisions("revision", specs) == {"v1": 1}


def test_finding_a_servers_ranks_does_not_start_its_warm_up_again():
    fleet = Fleet(2, warmUp="60s")
    fleet.update([*endpoints(1), *ranks_of(endpoints(1, first=1), 2)])
    assert len({fleet.reservation(chat(text(seed))).endpoint for seed in range(3)}) == 3
    assert all(endpoint.joined_at_s < fleet.now - 60 for endpoint in fleet.pool.endpoints.values())
    fleet.update([*endpoints(1), *(replace(spec, incarnation="new") for spec in ranks_of(endpoints(1, first=1), 2))])
    assert fleet.pool.endpoints[f"{SECOND}#1"].joined_at_s == fleet.now


def replica(name, specs):
    fleet = Fleet(specs, traffic=PIN)
    return fleet, Replication(fleet.router, name, lambda: None)


def carried(batch):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(batch), type=Batch)


def test_a_peers_request_counts_on_its_rank_or_on_the_server_if_its_ranks_are_not_known_here():
    (sender, told), *peers = (
        replica("a", ranks_of(endpoints(2), 4)),
        replica("b", ranks_of(endpoints(2), 4)),
        replica("c", 2),
    )
    on(sender, f"{SECOND}#2", chat(text(1))).issued("resp_1")
    batch = carried(told.take_batch())
    for (fleet, replication), expected in zip(peers, (f"{SECOND}#2", SECOND), strict=True):
        replication.receive(batch)
        assert [endpoint.id for endpoint in fleet.pool.endpoints.values() if endpoint.attempts] == [expected]
        assert fleet.serve(chat(previous_response_id="resp_1")).endpoint.id == expected


def test_a_request_from_a_release_that_knows_no_ranks_counts_on_the_server():
    (sender, told), (fleet, replication) = replica("a", 2), replica("b", ranks_of(endpoints(2), 4))
    on(sender, SECOND, chat(text(1)))
    name, sequence, [booked] = msgspec.msgpack.decode(msgspec.msgpack.encode(told.take_batch()))
    without_rank = booked[: 1 + Booked.__struct_fields__.index("rank")]
    replication.receive(carried([name, sequence, [without_rank]]))
    assert [endpoint.address for endpoint in fleet.pool.endpoints.values() if endpoint.attempts] == [SECOND]


def test_a_new_replica_keeps_the_prefixes_of_old_batches_until_it_has_found_the_ranks():
    (sender, told), (fleet, replication) = replica("a", ranks_of(endpoints(2), 4)), replica("b", 2)
    requests = [chat(text(seed, 40_000)) for seed in range(2)]
    for request in requests:
        on(sender, f"{SECOND}#2", request).release(OK)
    replication.remember(carried(told.take_batch()))
    replication.take_batch()
    fleet.update(ranks_of(endpoints(2), 4))
    replication.take_batch()
    for served in map(fleet.serve, requests):
        assert (served.endpoint.id, served.record.cached_bytes > 30_000) == (f"{SECOND}#2", True)
