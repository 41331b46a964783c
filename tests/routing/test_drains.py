"""A drained endpoint gets no new request, by whatever way one could come to it."""

from dataclasses import replace

import pytest

from routing.model.address import BaseUrl
from routing.model.endpoint import EndpointSpec
from routing.model.outcome import Reason
from tests.support.routing import OK, Fleet, address, chat, endpoints, text


def drain(fleet, *names):
    fleet.router.set_drained(frozenset(names))


def offered(fleet, request):
    reservation = fleet.reservation(request)
    addresses = {endpoint.address for endpoint in reservation.offer(8).endpoints}
    reservation.release(OK)
    return addresses


@pytest.mark.parametrize(
    "traffic",
    [
        {},
        {"algorithm": "ConsistentHash", "consistentHash": {"type": "Header", "headers": [{"name": "x-user"}]}},
        {"endpointOverride": {"type": "Header", "headers": [{"name": "x-pin"}]}},
        {"split": {"label": "side", "weights": {"a": 1, "b": 1}}},
    ],
    ids=["Auto", "hashing", "override", "split"],
)
def test_it_is_neither_chosen_nor_a_fallback_until_it_is_undrained(traffic):
    fleet = Fleet(endpoints(1, side="a") + endpoints(2, first=1, side="b"), traffic=traffic)
    requests = [chat(text(n), headers={"x-user": str(n), "x-pin": address(0)}) for n in range(20)]
    fleet.shares(requests)
    drain(fleet, address(0))
    fleet.update(warmUp="10s")
    assert set().union(*(offered(fleet, request) for request in requests)) == {address(1), address(2)}
    drain(fleet)
    assert address(0) in set().union(*(offered(fleet, request) for request in requests))


def test_an_address_stands_for_all_its_ranks():
    fleet = Fleet([*(EndpointSpec(address(0), rank=n, rank_index=n) for n in range(2)), EndpointSpec(address(1))])
    drain(fleet, address(0))
    assert offered(fleet, chat()) == {address(1)}


def test_it_computes_no_prompt_for_another():
    roles = endpoints(1, **{"llm-d.ai/role": "decode"}) + endpoints(1, first=1, **{"llm-d.ai/role": "prefill"})
    fleet = Fleet(roles, traffic={"prefill": {}})
    assert fleet.serve(chat(text(1))).record.prefill_on.address == address(1)
    drain(fleet, address(1))
    assert fleet.serve(chat(text(2))).record.prefill_on is None


def test_its_stored_responses_can_be_fetched_but_not_continued():
    fleet = Fleet(2)
    first = fleet.reservation()
    first.issued("resp_1")
    drain(fleet, first.endpoint.address)
    assert fleet.send(chat(previous_response_id="resp_1")).decision.reason is Reason.NO_ENDPOINTS
    assert fleet.serve(chat(previous_response_id="resp_1", bodyless=True)).endpoint is first.endpoint


@pytest.mark.parametrize("name", ["10.0.0.1:8000", "10.0.0.1", "gpu-1:8000", "gpu-1", "vllm-0-rank-0", "vllm-0"])
def test_a_drain_holds_for_an_endpoint_that_leaves_and_returns_in_another_pool(name):
    spec = EndpointSpec("10.0.0.1:8000", {}, "vllm-0-rank-0", "first", BaseUrl("", "gpu-1", 8000, ""))
    fleet = Fleet([spec])
    drain(fleet, name)
    fleet.update([])
    fleet.update([replace(spec, incarnation="second")], name="renamed")
    assert fleet.send().decision.reason is Reason.NO_ENDPOINTS


def test_an_endpoint_or_pool_that_was_removed_is_listed_until_its_last_request_ends():
    def in_use():
        return {pool.name: [e.address for e in pool.members.departed()] for pool in fleet.router.pools_in_use()}

    fleet = Fleet(1)
    stream = fleet.reservation()
    fleet.update(endpoints(1, first=1))
    assert in_use() == {"chat": [address(0)]}
    fleet.update(name="other")
    assert in_use() == {"other": [], "chat": [address(0)]}
    stream.release(OK)
    assert in_use() == {"other": []}
