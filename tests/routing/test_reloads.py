"""Every feature at once, under reloads: whatever they do to each other, each request is decided and released."""

import random

import pytest

from routing.model.endpoint import EndpointSpec
from routing.model.health import Verdict
from routing.model.outcome import Outcome
from routing.scheduling.reservation import Reservation
from tests.support.routing import OK, Fleet, address, chat, text

HASHING = {"algorithm": "ConsistentHash", "consistentHash": {"type": "Header", "headers": [{"name": "x-user"}]}}
ALGORITHMS = [{}, {}, {}, {"algorithm": "Scored"}, {"algorithm": "RoundRobin"}, HASHING]
SPLITS = [{}, *({"split": {"label": "revision", "weights": {"a": 1, "b": weight}}} for weight in (0, 1))]
ROLES = [{}, {}, {"prefill": {}}, {"selector": [{"key": "revision", "values": ["b"]}]}]
LIMITS = [{}, {}, {"maxConcurrentRequests": 2}, {"maxConcurrentRequests": 3, "maxQueueSize": 4}]
QUEUES = [{}, {"flowControl": True}, {"emptyPoolTimeout": 20}, {"maxRequests": 3}, {"bands": [{"maxBytes": 40_000}]}]


def reload(fleet, rng):
    specs = [
        EndpointSpec(address(n), {"revision": "ab"[n % 2], "llm-d.ai/role": "prefill" if n > 4 else "decode"})
        for n in rng.sample(range(7), rng.randrange(7))
    ]
    traffic = rng.choice(ALGORITHMS) | rng.choice(SPLITS) | rng.choice(ROLES)
    fleet.update(rng.choice([specs, None]), traffic=traffic, limits=rng.choice(LIMITS), queue=rng.choice(QUEUES))


def request(rng):
    return chat(
        text(rng.randrange(30), rng.randrange(30_000)),
        streamed=rng.random() < 0.8,
        tenant=rng.choice("xy"),
        priority=rng.choice([-1, 0, 0, 1]),
        headers={"x-user": rng.choice(["", "u", "v"])},
        subset=rng.choice([None] * 9 + [frozenset(map(address, rng.sample(range(7), 3)))]),
        previous_response_id=rng.choice([None] * 9 + ["stored"]),
    )


@pytest.mark.parametrize("seed", range(8))
def test_every_request_is_decided_in_time_and_leaves_nothing_behind(seed):
    rng = random.Random(seed)
    fleet, sent = Fleet(0, [{"name": "x", "nominal": 200_000}], seed=seed), []
    for _ in range(500):
        sent.append(fleet.send(request(rng)))
        fleet.advance(rng.expovariate(20))
        if rng.random() < 0.05:
            reload(fleet, rng)
        for number in range(7):
            if address(number) in fleet.pool.endpoints and rng.random() < 0.2:
                fleet.scrape(number, rng.choice([0, 0, 9]), kv_cache_used_fraction=0.5, kv_cache_tokens=12_000)
        one = rng.choice(sent[-30:])
        if not isinstance(reservation := one.decision, Reservation):
            one.cancel()
        elif reservation.record.outcome is None:
            reservation.served_by(rng.choice([*reservation.offer(3).endpoints, reservation.endpoint]).address)
            reservation.first_token()
            reservation.issued("stored")
            reservation.answered(rng.choice([*Verdict, *[Verdict.SERVED] * 9]))
            reservation.release(rng.choice([OK, OK, Outcome(), Outcome(500, True)]))
    fleet.advance(111)
    assert not any(one.submission.on_decided for one in sent)
    reservations = [one.decision for one in sent if isinstance(one.decision, Reservation)]
    for reservation in reservations:
        reservation.release(OK)
    pool = fleet.pool
    assert (pool.bookings.count, pool.queue.size_bytes, pool.queue.held_by_choice) == (0, 0, 0)
    assert not any(e.attempts or e.pending_bytes for e in {reservation.endpoint for reservation in reservations})
    assert not any(cache.pins or cache.pinned_size for cache in pool.cache.of.values())
