import random
from collections import OrderedDict
from itertools import pairwise

import pytest

from routing.kv_cache.holders import BLOCKS_A_STEP
from routing.kv_cache.prefix_index import PrefixIndex
from routing.model.endpoint import Attempt, Endpoint
from routing.model.outcome import Outcome
from routing.model.prompt import MAX_HASHED_BYTES, Chain, blocks_in, bytes_in
from routing.model.request import Ticket
from tests.support.routing import Fleet, chat, endpoints, prompt_of, text


def test_prompts_share_exactly_the_blocks_of_their_common_prefix():
    for shared in 0, 255, 256, 8191, 8192, 10_240, 100_000:
        one, other = (prompt_of(text(1, shared) + tail * 5000).blocks for tail in (b"a", b"b"))
        assert len(set(one) & set(other)) == blocks_in(shared)


@pytest.mark.parametrize("size", [10, 256, 9000, 5 * 2**20])
def test_a_chain_is_the_same_however_its_text_was_cut(size):
    whole, chain, rng = text(1, size), Chain.empty(), random.Random(size)
    for start, end in pairwise(sorted([0, size, *rng.choices(range(min(size, 20_000)), k=9), rng.randrange(size)])):
        chain = chain.extended([whole[start:end]])
    assert chain.prompt() == prompt_of(whole)
    assert len(chain.blocks) == blocks_in(min(size, MAX_HASHED_BYTES))
    assert chain.key != prompt_of(whole[:-1] + b"!").turn_key


def test_salts_and_models_have_caches_of_their_own():
    prompt = prompt_of(text(1))
    assert not set(prompt.blocks) & set(Chain.empty(b"salt").extended([text(1)]).blocks)
    assert not set(prompt.blocks_for("a")) & set(prompt.blocks_for("b"))


@pytest.mark.parametrize("seed", range(5))
def test_the_index_agrees_with_a_plain_tail_first_lru(seed):
    rng, index = random.Random(seed), PrefixIndex()
    plain = {Endpoint(spec, 0): OrderedDict() for spec in endpoints(3)}
    for endpoint in plain:
        index.add(endpoint)
        index.caches[endpoint].capacity_bytes = 60_000
    texts = [b""]
    for step in range(300):
        earlier = rng.choice(texts)
        texts.append(earlier[: rng.randint(0, len(earlier))] + rng.randbytes(rng.randint(256, 20_000)))
        blocks = prompt_of(texts[-1]).blocks
        held = {endpoint: sum(block in lru for block in blocks) for endpoint, lru in plain.items()}
        assert {endpoint: index.caches[endpoint].match(blocks)[0] for endpoint in plain} == held
        if step >= 20 * seed:  # A pool may grow large at any time.
            assert [held[e] for e in index.best_holders(blocks)] == sorted(filter(None, held.values()), reverse=True)
        endpoint = rng.choice(list(plain))
        index.touch(endpoint, blocks, step)
        lru = plain[endpoint]
        for position in reversed(range(len(blocks))):
            lru[blocks[position]] = bytes_in(position + 1) - bytes_in(position)
            lru.move_to_end(blocks[position])
        while sum(lru.values()) > 60_000:
            lru.popitem(last=False)


@pytest.mark.parametrize("outcome", [Outcome(500), Outcome(400, complete=True)])
def test_a_prompt_that_was_refused_has_no_holder_even_after_its_endpoint_leaves(outcome):
    fleet = Fleet(40)
    reservation = fleet.reservation(chat(text(1)))
    blocks = reservation.ticket.blocks
    assert list(fleet.pool.cache.best_holders(blocks)) == [reservation.endpoint]
    reservation.release(outcome)
    assert list(fleet.pool.cache.best_holders(blocks)) == []
    fleet.update([spec for spec in endpoints(40) if spec.address != reservation.endpoint.address])
    assert fleet.serve(chat(text(1)))


def test_the_index_stays_within_its_budget_whatever_the_engine_reports():
    index = PrefixIndex(max_blocks=400)
    members = [Endpoint(spec, 0) for spec in endpoints(4)]
    for endpoint in members:
        index.add(endpoint)
        index.caches[endpoint].capacity_bytes = 10**9
    for seed in range(500):
        index.touch(members[seed % 4], prompt_of(text(seed)).blocks, seed)
    assert 0 < len(index) <= 400


@pytest.mark.parametrize("event", ["leaves", "restarts", "refuses connections"])
def test_an_endpoints_prefixes_are_forgotten_when_it(event):
    fleet = Fleet(1)
    fleet.scrape(0, prompt_tokens_total=900)
    fleet.serve(chat(text(1)))
    assert fleet.pool.cache.blocks > 0
    if event == "leaves":
        fleet.update([])
    elif event == "restarts":
        fleet.scrape(0, prompt_tokens_total=0)
    else:
        fleet.pool.reached(fleet.endpoint(0), False)
    assert fleet.pool.cache.blocks == 0


@pytest.mark.parametrize("seed", range(12))
def test_the_holders_are_those_of_the_caches_whatever_happens_to_a_pool(seed):
    rng = random.Random(seed)
    index = PrefixIndex(max_blocks=[100, 100_000][seed % 2])
    for spec in endpoints(4):
        index.add(Endpoint(spec, 0))
    texts, attempts = [b""], []
    for step in range(400):
        earlier = rng.choice(texts[-8:])
        kept = rng.choice([len(earlier), rng.randint(0, len(earlier))])
        texts.append(earlier[:kept] + rng.randbytes(rng.choice([0, 10, 300, 3000, 12_000])))
        request = chat(texts[-1])
        endpoint = rng.choice(list(index.caches))
        [event] = rng.choices(["pin", "unpin", "touch", "resize", "forget", "replace"], [9, 8, 3, 2, 1, 1])
        if event == "pin":
            attempts.append(Attempt(Ticket(request, step, "chat", "", 0, request.prompt.blocks), endpoint, None, step))
            index.pin(attempts[-1])
        elif event == "unpin" and attempts:
            outcome = rng.choice([Outcome(), Outcome(400), Outcome(200, complete=True)])
            index.unpin(attempts.pop(rng.randrange(len(attempts))), outcome, rng.choice([0, step]), step)
        elif event == "touch":
            index.touch(endpoint, request.prompt.blocks, step)
        elif event == "resize":
            index.caches[endpoint].capacity_bytes = rng.choice([1, 1000, 20_000, 10**6])
        elif event == "forget":
            index.forget(endpoint)
        elif event == "replace":
            index.remove(endpoint)
            index.add(Endpoint(endpoint.spec, step))
        if step >= 25 * seed:  # A pool may grow large at any time.
            assert_holders_match_caches(index, prompt_of(rng.choice(texts[-8:])).blocks)
    for attempt in attempts:
        index.unpin(attempt, Outcome(), 0, 400)
    for endpoint, cache in index.caches.items():
        assert (cache.pins, cache.pinned_size) == ({}, 0)
        index.forget(endpoint)
        assert (cache.size, cache.blocks, cache.run_from, len(cache.idle)) == (0, 0, {}, 0)
    # A holder that was not dropped would show only when its prompt comes again.
    assert not any(list(index.best_holders([block])) for sent in texts for block in prompt_of(sent).blocks)


def test_holders_are_right_while_full_caches_are_still_being_entered_and_struck_off():
    rng, index = random.Random(1), PrefixIndex()
    members = [Endpoint(spec, 0) for spec in endpoints(12)]
    shared = [rng.getrandbits(64) for _ in range(50)]
    for number, endpoint in enumerate(members):
        index.add(endpoint)
        index.caches[endpoint].capacity_bytes = 10**9
        index.touch(endpoint, shared[: 1 + number * 7 % 50], 0)
        for _ in range(3):
            index.touch(endpoint, [rng.getrandbits(64) for _ in range(BLOCKS_A_STEP)], 0)
    for step in range(12):
        assert_holders_match_caches(index, shared)
        if step % 2:
            index.remove(rng.choice(list(index.caches)))
            index.add(Endpoint(members[step].spec, step))
        index.touch(rng.choice(list(index.caches)), shared[: rng.randint(1, 50)], step)


def assert_holders_match_caches(index, blocks):
    held = {endpoint: cache.match(blocks)[0] for endpoint, cache in index.caches.items()}
    assert [held[e] for e in index.best_holders(blocks)] == sorted(filter(None, held.values()), reverse=True)
    for cache in index.caches.values():
        in_runs = [block for run in cache.run_from.values() for block in run.blocks]
        assert len(in_runs) == len(set(in_runs)) == cache.blocks
        assert cache.size == cache.pinned_size + sum(run.size for run in cache.idle)
