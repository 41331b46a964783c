"""The prefix cache producers as a pool's `kvEvents` and `kvOffload`.

Each producer has an index of its own. Here there is one, with two tiers, so a producer becomes a way to read it.
"""

from typing import Any, NamedTuple

from epp.config.go_epp.catalog import ESTIMATED_PRODUCER, PRECISE_PRODUCER, PRECISE_SCORER
from epp.config.go_epp.plugins import Plugin, Plugins
from epp.config.scrape import KvEvents, Port
from routing.config.kv_offload import KvOffload, PeerPull
from routing.config.schema import Count, Name, Positive, Quantity, Settings
from routing.config.scored import Fraction

# The Go EPP's defaults.
_EVENTS_PORT = 5557
_CPU_WEIGHT = 0.8
_LRU_BLOCKS = 31_250
_MIN_BLOCK_TOKENS = 64


class _Backend(Settings, frozen=True):
    name: Name
    weight: Fraction


class Reading(NamedTuple):
    """How a scorer or a filter sees the caches."""

    offloaded_weight: float = 0
    is_second_tier: bool = False


def kv_events_of(plugins: Plugins) -> KvEvents:
    if not (producer := _precise_producer(plugins)):
        return KvEvents()
    settings: dict[str, Any] = producer.given(topic=("kvEventsConfig.topicFilter", str))
    if endpoint := producer.get("kvEventsConfig.zmqEndpoint", str):
        settings["listen"] = endpoint.removeprefix("tcp://").replace("*", "0.0.0.0")
    elif producer.get("kvEventsConfig.discoverPods", bool, True):
        settings["port"] = producer.get("kvEventsConfig.podDiscoveryConfig.socketPort", Port, _EVENTS_PORT)
        if producer.get(key := "kvEventsConfig.podDiscoveryConfig.replaySocketPort", int, 0) > 0:
            settings["replay_port"] = producer.get(key, Port)
    try:
        return KvEvents(**settings)
    except ValueError:
        producer.block("give an IP address and a port to listen on, like tcp://*:5557", "kvEventsConfig.zmqEndpoint")
        return KvEvents()


def kv_offload_of(plugins: Plugins) -> KvOffload:
    tier = _second_tier(plugins)
    source = plugins.only("p2p-source-producer")
    return KvOffload(
        tokens=Quantity(_fixed_tokens(tier)) if tier else None,
        peer_pull=PeerPull(source.get("minCachedTokenDelta", Positive, 1)) if source else None,
    )


def reading_of(plugins: Plugins, consumer: Plugin) -> Reading:
    producer: Plugin | None
    if consumer.type == PRECISE_SCORER:
        producer = _precise_producer(plugins)
    elif name := consumer.get("prefixMatchInfoProducerName", str):
        producer = plugins.named(name, consumer.at, [ESTIMATED_PRODUCER, PRECISE_PRODUCER, PRECISE_SCORER])
    else:
        producer = plugins.by_name.get(ESTIMATED_PRODUCER)
    if not producer:
        return Reading()
    if producer.type != ESTIMATED_PRODUCER:
        backends = producer.get("indexerConfig.kvCacheBackendConfigs", list[_Backend], [])
        return Reading(next((backend.weight for backend in backends if backend.name == "cpu"), _CPU_WEIGHT))
    tier = _second_tier(plugins)
    if tier:
        return Reading(float(producer is tier), producer is tier)
    # An index of a fixed size is how the Go EPP is told that the engines hold more than their GPUs do.
    return Reading(float(bool(_fixed_tokens(producer))))


def _precise_producer(plugins: Plugins) -> Plugin | None:
    return plugins.only(PRECISE_PRODUCER) or plugins.only(PRECISE_SCORER)


def _second_tier(plugins: Plugins) -> Plugin | None:
    """Of several estimates, the largest of a fixed size stands for the CPU's memory."""
    producers = plugins.of_type(ESTIMATED_PRODUCER)
    return max(filter(_fixed_tokens, producers), key=_fixed_tokens, default=None) if len(producers) > 1 else None


def _fixed_tokens(producer: Plugin) -> int:
    """0 for an index that is sized from the engine's metrics."""
    if producer.get("autoTune", bool, True):
        return 0
    block_tokens = producer.get("blockSizeTokens", Count) or producer.get("blockSize", Count, 0)
    return int((producer.get("lruCapacityPerServer", Count) or _LRU_BLOCKS) * max(_MIN_BLOCK_TOKENS, block_tokens))
