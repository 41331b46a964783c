"""The prefix cache producers: what each does to picks."""

import pytest

from epp.config.scrape import KvEvents
from routing.config.schema import to_plain
from tests.support.cached_engines import CachedEngines
from tests.support.extproc import chat_body, response_body, response_headers
from tests.support.go_configs import TIERED, go_config, plugin, precise, translated
from tests.support.routing import address, chat, text

GPU_TOKENS = 2048  # Two of the prompts below.


def fill_tiers(fleet):
    """Leaves one prompt on endpoint 0's GPU, only in endpoint 1's CPU memory, and nowhere on endpoint 2."""
    for number in range(3):
        fleet.scrape(number, kv_cache_tokens=GPU_TOKENS)
    for number, seeds in enumerate([[0], [0, 1, 2, 3]]):
        for seed in seeds:
            fleet.serve(chat(text(seed), subset=frozenset([address(number)])))
    return chat(text(0))


def totals(fleet, request):
    choice = fleet.serve(request).choice
    assert [endpoint.address for endpoint in choice.ranked] == [address(0), address(1), address(2)]
    return pytest.approx([row[0] for row in choice.figures])


def test_tiered_scorers_rank_the_gpu_over_cpu_memory_over_nothing(desk_for):
    fleet = desk_for(TIERED, 3).fleet
    assert totals(fleet, fill_tiers(fleet)) == [2.5, 1.5, 0.5]


def test_the_second_tier_has_the_size_of_its_producer(desk_for):
    fleet = desk_for(TIERED, 3).fleet
    request = fill_tiers(fleet)
    for seed in range(4, 70):  # 1,000 blocks of 64 tokens hold 62 of them.
        fleet.serve(chat(text(seed), subset=frozenset([address(1)])))
    assert [row[0] for row in fleet.serve(request).choice.figures] == [2.5, 0.5, 0.5]


@pytest.mark.parametrize(
    ("config", "weight"),
    [
        (precise(), 0.8),
        (precise(indexerConfig={"kvCacheBackendConfigs": [{"name": "cpu", "weight": 0.3}]}), 0.3),
        (go_config("precise-prefix-cache-scorer"), 0.8),
    ],
)
def test_the_precise_producer_counts_cpu_memory_at_its_weight(desk_for, config, weight):
    fleet = desk_for(config, 3, kvOffload={"tokens": "1M"}).fleet
    assert totals(fleet, fill_tiers(fleet)) == [1, weight, 0]


@pytest.mark.parametrize(("auto_tune", "kept"), [(True, [0]), (False, [0, 1])])
def test_an_index_of_a_fixed_size_matches_in_any_tier(desk_for, auto_tune, kept):
    producer = plugin("approx-prefix-cache-producer", autoTune=auto_tune)
    fleet = desk_for(go_config(producer, "prefix-cache-affinity-filter"), 3, kvOffload={"tokens": "1M"}).fleet
    assert set(fleet.serve(fill_tiers(fleet)).choice.ranked) == set(map(fleet.endpoint, kept))


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ({}, KvEvents(port=5557)),
        (
            {"topicFilter": "kv@", "podDiscoveryConfig": {"socketPort": 5556, "replaySocketPort": 5559}},
            KvEvents(port=5556, replay_port=5559, topic="kv@"),
        ),
        ({"podDiscoveryConfig": {"replaySocketPort": -1}}, KvEvents(port=5557)),
        ({"zmqEndpoint": "tcp://*:5557"}, KvEvents(listen="0.0.0.0:5557")),
        ({"discoverPods": False}, KvEvents()),
    ],
)
def test_the_precise_producer_says_where_the_events_are(written, expected):
    assert translated(precise(kvEventsConfig=written)).pools[0].kv_events == expected


@pytest.mark.parametrize(("least_tokens", "peer"), [(1, address(0)), (5000, None)])
def test_the_peer_source_names_a_holder_that_has_enough_more(desk_for, least_tokens, peer):
    desk = desk_for(go_config(plugin("p2p-source-producer", minCachedTokenDelta=least_tokens)))
    for number in 0, 1:
        call = desk.post(chat_body("x" * 4096), subset=[address(number)])
        call.say(response_headers(content_type="application/json"), response_body(b"{}", end=True))
    assert call.replies[0].headers.get("x-kv-cache-source-host-port") == peer


@pytest.mark.parametrize(("events", "best"), [(True, 1), (False, 0)])
def test_under_the_precise_producer_a_pick_follows_an_eviction_that_only_events_show(events, best):
    engines = CachedEngines(2, events, traffic=to_plain(translated(precise()).pools[0].traffic))
    prompt = text(0, 20_000)
    engines.ask(prompt[:10_000], on=1)
    engines.ask(prompt, on=0)
    for seed in range(1, 10):
        engines.bypass(text(seed, 20_000), on=0)
    assert engines.ask(prompt).record.endpoint is engines.fleet.endpoint(best)
