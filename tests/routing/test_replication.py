import msgspec
import pytest

from routing.model.health import Verdict
from routing.model.outcome import Outcome, Reason, Refusal, Usage
from routing.model.request import Request
from routing.replication import RETOLD_ATTEMPTS_A_BATCH, Batch, Issued, Replication
from tests.support.routing import OK, Fleet, address, chat, text


class Replica(Fleet):
    def __init__(self, name):
        super().__init__(4, [{"name": "team", "nominal": 5000}], seed=name)
        self.replication = Replication(self.router, name, lambda: None)

    def batch(self):
        return msgspec.msgpack.decode(msgspec.msgpack.encode(self.replication.take_batch()), type=Batch)


def exchange(*replicas):
    for _ in range(3):
        for sender in replicas:
            batch = sender.batch()
            for receiver in replicas:
                receiver.replication.receive(batch)


@pytest.fixture
def a():
    return Replica("a")


@pytest.fixture
def b():
    return Replica("b")


@pytest.mark.parametrize(("has_replicas", "in_the_ledger"), [(True, 320), (False, 20)])
def test_another_replicas_request_counts_against_a_budget_at_once_and_only_once(a, b, has_replicas, in_the_ledger):
    for replica in a, b:
        replica.update(tenants=[{"name": "team", "budget": {"tokens": 5000, "per": "day"}}])
    a.reservation(chat(tenant="team")).release(Outcome(200, True, Usage(300, 0)))
    b.reservation(chat(tenant="team")).release(Outcome(200, True, Usage(20, 0)))
    quotas = b.router.quotas
    budget = quotas.budgets["team"]
    quotas.recount(budget.first_day, {"team": in_the_ledger}, has_replicas)  # The ledger may hear of it first.
    exchange(a, b)
    assert budget.spent >= 320
    quotas.recount(budget.first_day, {"team": in_the_ledger}, has_replicas)
    assert budget.spent == 320


def test_replicas_share_reservations_prefixes_response_ids_and_quota(a, b):
    reservation = a.reservation(chat(text(1, 9000), tenant="team"))
    reservation.issued("resp_1")
    exchange(a, b)
    assert len(b.pool.endpoints[reservation.endpoint.address].attempts) == 1
    reservation.release(Outcome(200, True, Usage(5000, 10)))
    exchange(a, b)
    assert b.pool.bookings.count == 0
    assert b.serve(chat(text(1, 9000))).endpoint.address == reservation.endpoint.address
    assert b.serve(chat(previous_response_id="resp_1")).endpoint.address == reservation.endpoint.address
    assert b.send(chat(tenant="team")).decision.reason is Reason.QUOTA_EXCEEDED


def test_many_open_attempts_are_retold_a_few_at_a_time_and_each_is_booked_once(a, b):
    a.update(tenants=[{"name": "large", "nominal": "1M"}], traffic={"algorithm": "Random"})
    b.update(tenants=[{"name": "large", "nominal": "1M"}])
    reservations = [a.reservation(chat(text(n), tenant="large")) for n in range(4 * RETOLD_ATTEMPTS_A_BATCH)]
    exchange(a, b)
    a.batch()  # Lost.
    b.replication.receive(a.batch())
    a.replication.receive(b.batch())
    first = a.batch()
    assert len(first.events) == RETOLD_ATTEMPTS_A_BATCH
    b.replication.receive(first)
    reservations.pop().release(OK)
    last = reservations[-1]
    last.served_by(next(each for each in a.pool.endpoints if each != last.endpoint.address))
    exchange(a, b)
    exchange(a, b)
    for name, endpoint in a.pool.endpoints.items():
        assert len(b.pool.endpoints[name].attempts) == len(endpoint.attempts)
    assert b.router.quotas.balances() == pytest.approx(a.router.quotas.balances())


def test_a_silent_replicas_reservations_lapse(a, b):
    a.reservation()
    exchange(a, b)
    b.advance(4)
    b.batch()
    assert b.pool.bookings.count == 1
    b.advance(2)
    b.batch()
    assert b.pool.bookings.count == 0


def test_a_lost_batch_is_made_good(a, b):
    ended = a.reservation()
    exchange(a, b)
    ended.release(OK)
    open_reservations = [a.reservation(), a.reservation()]
    a.batch()
    exchange(a, b)
    seen = [endpoint.address for endpoint in b.pool.endpoints.values() for _ in endpoint.attempts]
    assert sorted(seen) == sorted(reservation.endpoint.address for reservation in open_reservations)


def test_a_new_replica_catches_up(a, b):
    home = a.reservation(chat(text(1, 9000), tenant="team"))
    home.release(Outcome(200, True, Usage(9000, 0)))
    b.replication.remember(a.batch())
    assert b.serve(chat(text(1, 9000))).endpoint.address == home.endpoint.address
    a.reservation()
    a.batch()
    exchange(a, b)
    assert b.pool.bookings.count == 1
    assert b.send(chat(tenant="team")).decision.reason is Reason.QUOTA_EXCEEDED


def test_another_replicas_requests_do_not_use_up_our_probe(a, b):
    for _ in range(3):
        b.pool.health.judge(b.endpoint(0), Verdict.FAILED)
    b.advance(1)
    a.serve(chat(subset=frozenset([address(0)])))
    exchange(a, b)
    assert b.endpoint(0).health.accepts(b.now)


def test_a_reservation_that_is_told_again_is_charged_once(a, b):
    a.reservation(chat(text(1, 9000), tenant="team"))
    exchange(a, b)
    a.batch()
    exchange(a, b)
    assert b.pool.bookings.count == 1
    assert b.router.quotas.balances() == pytest.approx(a.router.quotas.balances())


def test_a_request_that_takes_no_gpu_is_not_shared(a):
    a.reservation(Request(bodyless=True)).release(OK)
    assert a.batch().events == []


def test_a_booking_on_an_endpoint_that_is_listed_only_later_is_asked_for_again(a, b):
    b.update(3)
    a.reservation(chat(text(1, 9000), tenant="team", subset=frozenset([address(3)])))
    exchange(a, b)
    b.update(4)
    exchange(a, b)
    assert len(b.endpoint(3).attempts) == 1
    assert b.router.quotas.balances() == pytest.approx(a.router.quotas.balances())


def test_text_in_another_shape_is_charged_on_every_replica(a, b):
    a.serve(chat(tenant="team", other_text_bytes=8000))
    exchange(a, b)
    assert b.router.quotas.balances() == a.router.quotas.balances() == {"team": 3000}


@pytest.mark.parametrize("hear", [Replication.receive, Replication.remember])
def test_a_response_has_the_same_owner_on_every_replica(a, b, hear):
    issuer = a.reservation(chat(tenant="shop", authenticated=True))
    issuer.issued("resp_1")
    hear(b.replication, a.batch())
    own, foreign = (chat(tenant=name, authenticated=True, previous_response_id="resp_1") for name in ("shop", "other"))
    assert b.serve(own).endpoint.address == issuer.endpoint.address
    assert b.send(foreign).decision.status == 404


def test_an_id_from_a_replica_that_knows_no_owners_is_nobodys(b):
    issued = msgspec.convert(["Issued", "chat", address(2), "llama", "resp_1"], Issued)
    b.replication.receive(Batch("older", 0, [issued]))
    assert b.serve(chat(previous_response_id="resp_1")).endpoint.address == address(2)
    assert b.send(chat(authenticated=True, previous_response_id="resp_1")).decision.status == 404


def test_a_background_response_costs_the_same_on_every_replica(a, b):
    a.serve(chat(tenant="team", background=True, max_output_tokens=4000))
    exchange(a, b)
    assert b.router.quotas.balances() == a.router.quotas.balances() == {"team": 1000}


def test_a_new_replica_learns_every_response_id_however_old(a, b):
    for number in range(600):
        a.serve(chat(tenant="shop", authenticated=True)).issued(f"resp_{number}")
    while a.batch().events:
        pass
    for _ in range(2):
        exchange(a, b)
    assert b.router.responses.ids() == a.router.responses.ids()
    assert b.router.responses.find("resp_0").owner == "shop"
    assert a.batch().events == b.batch().events == []


def spend(replica):
    served = 0
    while not isinstance(reservation := replica.send(chat(tenant="team")).decision, Refusal):
        reservation.release(Outcome(200, True, Usage(60, 40)))
        served += 100
    return served


def test_replicas_that_are_cut_off_divide_what_is_left_of_a_budget_and_lose_none_of_it(a, b):
    for replica in a, b:
        replica.update(tenants=[{"name": "team", "budget": {"tokens": 5000, "per": "day"}}])
    exchange(a, b)
    a.replication.cut_off()
    assert spend(a) == 2500
    assert not a.send(chat(tenant="team")).decision.is_lasting
    exchange(a, b)
    a.router.quotas.recount(a.router.quotas.budgets["team"].first_day, {"team": 2500})
    assert spend(a) == 2500


def test_a_replica_that_restarts_while_the_store_is_away_keeps_to_its_share(a, b):
    exchange(a, b)
    restarted = Replica("a2")
    restarted.replication.cut_off()
    restarted.router.quotas.restore(a.router.quotas.levels(), age_s=1)
    assert spend(restarted) == 2500


def test_replicas_that_are_cut_off_divide_a_quota_until_they_are_back(a, b):
    exchange(a, b)
    for replica in a, b:
        replica.advance(10)
        replica.batch()
        replica.replication.cut_off()
    assert [spend(a), spend(b)] == [2500, 2500]
    for replica in a, b:
        replica.replication.not_sent(replica.batch())
    exchange(a, b)
    a.advance(60)
    assert spend(a) == 5000


def test_a_replica_that_is_cut_off_asks_for_a_retry_of_an_id_that_it_cannot_vouch_for(a, b):
    def follow_up(response_id):
        return b.send(chat(tenant="shop", authenticated=True, previous_response_id=response_id)).decision

    exchange(a, b)
    b.replication.cut_off()
    a.serve(chat(tenant="shop", authenticated=True)).issued("resp_new")
    b.serve(chat(tenant="other", authenticated=True)).issued("resp_foreign")
    assert (follow_up("resp_new").status, follow_up("resp_new").retry_after_s) == (503, 1)
    assert follow_up("resp_foreign") == follow_up("resp_new")
    exchange(a, b)
    assert follow_up("resp_new").endpoint.address == a.router.responses.find("resp_new").address
    assert follow_up("resp_foreign").status == 404
