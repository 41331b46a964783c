import random

import pytest

from loadtest.engine.model import Profile
from routing.kv_cache.events.changes import Medium, Removed, Stored
from routing.kv_cache.work import prefill_work
from routing.model.hit import Source
from tests.support.cached_engines import GPU_TOKENS, CachedEngines
from tests.support.routing import OK, Fleet, address, chat, endpoints, text

PROMPT_BYTES = 40_000  # A quarter of the GPU's cache.


def offloading(times=4, **profile):
    return Profile(kv_cache_tokens=GPU_TOKENS, offload_tokens=times * GPU_TOKENS, **profile)


def ask_at_random(engines, prompts, count):
    rng = random.Random(1)
    return [engines.ask(text(rng.randrange(prompts), PROMPT_BYTES)) for _ in range(count)]


def test_hits_outside_the_gpu_show_a_tier_and_leave_the_gpus_size_alone():
    engines = CachedEngines(events=False, profile=offloading())
    cache = engines.fleet.pool.cache.of[engines.fleet.endpoint(0)]
    assert cache.offload is None
    served = ask_at_random(engines, prompts=12, count=120)[70:]  # By then each has been sent since the tier showed.
    assert max(each.error for each in served) < 0.06
    assert sum(Source.CPU in each.record.hit.loads for each in served) > 25
    assert cache.offload.capacity_scale == 1  # Hits on what it held before then are no sign of its size.
    assert cache.capacity_scale == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("times", [1, 9])
@pytest.mark.parametrize("events", [False, True])
def test_a_tiers_size_is_learned(times, events):
    engines = CachedEngines(events=events, profile=offloading(times))
    ask_at_random(engines, prompts=8 * (times + 1), count=400)
    tier = engines.fleet.pool.cache.of[engines.fleet.endpoint(0)].offload
    assert tier.capacity_bytes * tier.capacity_scale / 4 == pytest.approx((times + 1) * GPU_TOKENS, rel=0.2)


def test_events_show_a_tier_at_once_and_what_it_evicts():
    engines = CachedEngines(profile=offloading(2))
    rng = random.Random(1)
    served = []
    for number in range(80):
        engines.bypass(text(f"other {number}", rng.randrange(100, PROMPT_BYTES)))
        served.append(engines.ask(text(rng.randrange(12), 2 * PROMPT_BYTES)))
    assert max(each.error for each in served) < 0.03
    loaded = [each.record.hit for each in served if each.record.hit.loads]
    assert len(loaded) > 10
    assert all(hit.is_known for hit in loaded)


def test_storage_is_a_tier_of_its_own_and_may_announce_only_the_ends_of_chunks():
    fleet = Fleet(1)
    endpoint = fleet.endpoint(0)
    cache = fleet.pool.cache
    cache.events.follow(endpoint)
    reservation = fleet.reservation(chat(text("long", 8192)))
    hashes = list(range(128))
    stored = [Stored(Medium.CPU, hashes), Stored(Medium.STORAGE, hashes[15::16])]
    cache.events.apply(endpoint, [Stored(Medium.GPU, hashes, None, 16, reservation.stamp), *stored], fleet.now)
    reservation.release(OK)
    cache.events.apply(endpoint, [Removed(Medium.GPU, hashes[32:]), Removed(Medium.CPU, hashes[64:])], fleet.now)
    hit = fleet.reservation(chat(text("long", 8192))).record.hit
    assert (hit.cached_bytes, hit.loads) == (2048, {Source.CPU: 2048, Source.STORAGE: 4096})


@pytest.mark.parametrize("load_us", [1.0, 12.0])
def test_the_cost_of_loading_is_learned(load_us):
    engines = CachedEngines(profile=offloading(offload_token_us=load_us))
    ask_at_random(engines, prompts=30, count=400)
    work_us = 1e6 * Profile().cold_prefill_s(10_000) / prefill_work(10_000, 0)
    assert engines.fleet.pool.cache.load_work == pytest.approx(load_us / work_us, abs=0.06)


def test_a_prompt_costs_least_on_a_gpu_then_in_a_tier_and_most_where_it_is_new():
    fleet = Fleet(3, kvOffload={"tokens": 4 * GPU_TOKENS})
    for number in range(3):
        fleet.scrape(number, kv_cache_tokens=GPU_TOKENS)
    prompt = text("wanted", PROMPT_BYTES)
    for number, later_prompts in enumerate([0, 6]):
        for each in prompt, *(text(n, PROMPT_BYTES) for n in range(later_prompts)):
            fleet.serve(chat(each, subset=frozenset([address(number)])))
    cache = fleet.pool.cache
    ticket = fleet.pool.ticket_for(chat(prompt), fleet.now)
    on_gpu, in_tier, nowhere = (cache.work_on(fleet.endpoint(number), ticket) for number in range(3))
    assert nowhere == prefill_work(PROMPT_BYTES / 4, 0)
    reachable_bytes = cache.reachable_bytes(fleet.endpoint(1), ticket.blocks)
    assert (cache.held_bytes(fleet.endpoint(1), ticket.blocks), reachable_bytes) == (0, 38_912)
    assert in_tier == pytest.approx(on_gpu + cache.load_work * reachable_bytes / 4)


@pytest.mark.parametrize(
    ("settings", "load", "tokens"),
    [
        ({}, {"offload_tokens": 300_000}, 300_000),
        ({"kvOffload": {"tokens": "500k"}}, {"offload_tokens": 300_000}, 500_000),
        ({"kvOffload": {"tokens": 0}}, {"offload_tokens": 300_000}, None),
        ({"traffic": {"prefill": {}}}, {"external_hit_tokens_total": 9000}, None),
        ({"traffic": {"prefill": {}}}, {"offload_hit_tokens_total": 9000}, 4 * GPU_TOKENS),
    ],
)
def test_what_gives_a_tier_its_size(settings, load, tokens):
    fleet = Fleet(1, **settings)
    fleet.scrape(0, kv_cache_tokens=GPU_TOKENS, **load)
    tier = fleet.pool.cache.of[fleet.endpoint(0)].offload
    assert (tier and tier.capacity_bytes // 4) == tokens


def test_a_large_pools_shortlist_has_the_endpoint_whose_tier_holds_the_prompt():
    fleet = Fleet(200, kvOffload={"tokens": 4 * GPU_TOKENS})
    fleet.scrape(7, kv_cache_tokens=GPU_TOKENS)
    for number in range(10):
        fleet.serve(chat(text(number, PROMPT_BYTES), subset=frozenset([address(7)])))
    for number in range(4):
        choice = fleet.serve(chat(text(number, PROMPT_BYTES))).choice
        assert fleet.endpoint(7) in choice.ranked


def test_auto_follows_a_prompt_into_a_tier():
    fleet = Fleet(4, kvOffload={"tokens": 4 * GPU_TOKENS})
    for number in range(4):
        fleet.scrape(number, kv_cache_tokens=GPU_TOKENS)
    for number in range(12):
        fleet.serve(chat(text(number, PROMPT_BYTES), subset=frozenset([address(2)])))
    records = [fleet.serve(chat(text(number, PROMPT_BYTES))).record for number in range(6)]
    assert [(record.endpoint, *record.hit.loads) for record in records] == [(fleet.endpoint(2), Source.CPU)] * 6


class TestPeerPull:
    def on(self, number, size=PROMPT_BYTES):
        return chat(text("shared", PROMPT_BYTES)[:size], subset=frozenset([address(number)]))

    def test_names_the_peer_that_holds_the_prefix_and_expects_the_hit(self):
        fleet = Fleet(3, kvOffload={"peerPull": {}})
        assert fleet.serve(self.on(0)).record.pull_from is None
        record = fleet.serve(self.on(1)).record
        assert record.pull_from is fleet.endpoint(0)
        assert record.hit.loads == {Source.PEER: 38_912}
        assert fleet.serve(self.on(1)).record.pull_from is None

    def test_is_off_unless_asked_for(self):
        fleet = Fleet(2, kvOffload={"tokens": "1M"})
        fleet.serve(self.on(0))
        assert fleet.serve(self.on(1)).record.pull_from is None

    @pytest.mark.parametrize(
        ("pull", "size", "pulls"),
        [({}, 512, False), ({}, 4096, True), ({"minTokens": 1}, 512, True), ({"minTokens": 2000}, 4096, False)],
    )
    def test_only_where_it_beats_computing(self, pull, size, pulls):
        fleet = Fleet(2, kvOffload={"peerPull": pull})
        fleet.serve(self.on(0, size))
        assert bool(fleet.serve(self.on(1)).record.pull_from) is pulls

    def test_not_from_a_peer_that_is_still_computing_it(self):
        fleet = Fleet(3, kvOffload={"peerPull": {}})
        first = fleet.reservation(self.on(0))
        second = fleet.reservation(self.on(1))
        first.first_token()
        assert (second.record.pull_from, fleet.serve(self.on(2)).record.pull_from) == (None, fleet.endpoint(0))

    def test_from_the_least_busy_of_equal_holders(self):
        fleet = Fleet(3, kvOffload={"peerPull": {}})
        for number in 0, 1:
            fleet.serve(self.on(number))
        fleet.reservation(chat(subset=frozenset([address(1)])))
        assert fleet.serve(self.on(2)).record.pull_from is fleet.endpoint(0)

    def test_not_from_a_drained_peer_whose_server_may_stop(self):
        fleet = Fleet(2, kvOffload={"peerPull": {}})
        fleet.serve(self.on(0))
        fleet.router.set_drained(frozenset([address(0)]))
        assert fleet.serve(self.on(1)).record.pull_from is None

    def test_not_from_another_side_of_a_split(self):
        specs = endpoints(1, revision="old") + endpoints(1, first=1, revision="new")
        split = {"label": "revision", "weights": {"old": 1, "new": 1}}
        fleet = Fleet(specs, kvOffload={"peerPull": {}}, traffic={"split": split})
        fleet.serve(self.on(0))
        assert fleet.serve(self.on(1)).record.pull_from is None

    def test_the_prefiller_is_the_one_that_pulls(self):
        roles = [{"llm-d.ai/role": role} for role in ("decode", "prefill", "prefill")]
        specs = [endpoints(1, number, **labels)[0] for number, labels in enumerate(roles)]
        fleet = Fleet(specs, kvOffload={"peerPull": {}}, traffic={"prefill": {"minUncachedTokens": 0}})
        blocks = fleet.pool.ticket_for(self.on(0), fleet.now).blocks
        fleet.pool.cache.touch(fleet.endpoint(0), blocks, fleet.now)
        record = fleet.serve(chat(text("shared", PROMPT_BYTES))).record
        assert record.prefill_on is not None
        assert record.pull_from is fleet.endpoint(0)
