"""What the proxy is told of a data-parallel rank, and what the engine's refusal of one means."""

import json

import pytest

from epp.dataplane.auth.keys import ApiKey, Keyring, hash_of
from epp.dataplane.bodies.apis import Api
from epp.dataplane.bodies.response_watch import ResponseWatch
from routing.config.pool import PoolSettings
from routing.config.schema import from_plain
from routing.scheduling.pool import PoolSnapshot
from tests.support.exchange import Desk
from tests.support.routing import Fleet, chat, endpoints, ranks_of

RANK = "x-data-parallel-rank"


def test_the_header_is_the_ranks_place_behind_its_port_and_a_whole_port_gets_none():
    desk = Desk([*ranks_of(endpoints(1), 2, first=4), *endpoints(1, first=1)], traffic={"algorithm": "RoundRobin"})
    told = {(routed.destination, routed.headers.get(RANK)) for routed in (desk.post().replies[0] for _ in range(3))}
    assert told == {("127.0.0.1:8000", "0"), ("127.0.0.1:8000", "1"), ("127.0.0.2:8000", None)}
    assert {reservation.endpoint.rank for reservation in desk.reservations} == {4, 5, None}


@pytest.mark.parametrize(("asked", "ranks"), [("2", {2}), ("9", {0, 1, 2, 3})])
def test_a_clients_own_rank_travels_on_and_is_where_the_request_is_counted(asked, ranks):
    desk = Desk(ranks_of(endpoints(2), 4), traffic={"algorithm": "RoundRobin"})
    for _ in range(8):
        routed = desk.post(headers={RANK: asked}).replies[0]
        assert RANK not in [*routed.headers, *routed.removed]
    assert {reservation.endpoint.rank for reservation in desk.reservations} == ranks


def test_a_key_that_may_not_steer_gets_the_pickers_rank_in_place_of_its_own():
    desk = Desk(ranks_of(endpoints(1), 4), traffic={"algorithm": "RoundRobin"})
    desk.authenticator.use(Keyring([ApiKey("shop", hash_of("secret"))]))
    replies = [desk.post(headers={RANK: "2", "authorization": "Bearer secret"}).replies[0] for _ in range(4)]
    assert {routed.headers[RANK] for routed in replies} == {"0", "1", "2", "3"}
    assert not any(RANK in routed.removed for routed in replies)


@pytest.mark.parametrize(("spare", "rank"), [(endpoints(1), None), (ranks_of(endpoints(1), 2), "0")])
def test_a_clients_own_rank_does_not_fall_back_to_a_pool_that_may_lack_it(spare, rank):
    desk = Desk()
    first = from_plain({"name": "chat", "fallbackTo": [{"pool": "spare"}]}, PoolSettings)
    second = from_plain({"name": "spare", "models": ["small"], "traffic": {"algorithm": "RoundRobin"}}, PoolSettings)
    desk.fleet.router.update([PoolSnapshot(first, ()), PoolSnapshot(second, tuple(spare))])
    routed = desk.post(headers={RANK: "3"}).replies[0]
    assert (routed.headers.get(RANK), RANK in routed.removed) == (rank, rank is None)


def error(message):
    return json.dumps({"error": {"message": message, "type": "BadRequestError", "code": 400}})


VLLM = "data_parallel_rank 1 is out of range [0, 1)."


@pytest.mark.parametrize(
    ("status", "body", "is_denied"),
    [
        (400, error(VLLM), True),
        (200, f"data: {error(VLLM)}\n\ndata: [DONE]\n\n", True),
        (400, '{"object":"error","message":"routed_dp_rank=1 out of range [0, 1)"}', True),
        (400, error("routed_dp_rank=9 out of range [0, 2)"), False),
        (400, error(f"Invalid role: {VLLM}"), False),
        (400, json.dumps({"message": "Invalid role", "input": {"message": VLLM}}), False),
        (200, f'data: {{"metadata": {{"message": "{VLLM}"}}}}\n\ndata: {error("Too long")}\n\n', False),
    ],
)
def test_only_the_engines_own_word_takes_a_rank_out(status, body, is_denied):
    reservation = Fleet(ranks_of(endpoints(1), 2)).reservation(chat(rank_index=1))
    watch = ResponseWatch(reservation, Api.CHAT, status, event_stream=status == 200)
    watch.feed(body.encode())
    watch.finish(complete=True)
    assert reservation.endpoint.health.ejected == is_denied
