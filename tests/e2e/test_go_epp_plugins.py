"""One script for each plugin of stages and caches, played to the Go EPP and to this picker.

Both must do as it expects. Like test_go_epp.py, it is collected only with $GO_EPP, and needs a network of its own.
"""

import random
import time
from array import array
from contextlib import ExitStack

import msgspec
import pytest
import zmq

from loadtest.harness.ports import free_port
from tests.support import go_configs
from tests.support.beside_go import (
    BINARY,
    both,
    engines_with,
    pick,
    request,
    scraped,
    text,
    usage,
)
from tests.support.extproc import with_images
from tests.support.go_configs import go_config, plugin

__test__ = bool(BINARY)
ROLE = "llm-d.ai/role"
PREFILLER = "x-prefiller-host-port"


def test_encode_prefill_and_decode_each_go_to_the_best_of_their_role(tmp_path):
    roles = [{ROLE: role} for role in ("encode", "prefill", "decode") for _ in range(2)]
    with engines_with(tmp_path, *roles) as engines, both(go_configs.ENCODE_PREFILL_DECODE, tmp_path) as pickers:
        for best in 0, 1:
            for number, engine in enumerate(engines):
                engine.report(waiting=0 if number % 2 == best else 9)
            scraped(engines)
            encoder, prefiller, decoder = (engine.address for engine in engines[best::2])
            for channel in pickers:
                for images, expected in (["cat"], encoder), ([], None):
                    reply = pick(channel, with_images(text(best), *images))
                    stages = reply.headers.get("x-encoder-hosts-ports"), reply.headers[PREFILLER], reply.destination
                    assert stages == (expected, prefiller, decoder)


def test_a_prompt_goes_where_most_of_its_images_have_been(tmp_path):
    with engines_with(tmp_path, {}, {}, {}) as engines, both(go_configs.MEDIA_AFFINITY, tmp_path) as pickers:
        scraped(engines)
        for channel in pickers:
            for engine, images in zip(engines, ["ab", "cd", "ef"], strict=True):
                pick(channel, with_images("First", *images), on=engine)
            picks = [pick(channel, with_images("Then", *images)).destination for images in ("a", "cdx", "bfe")]
            assert picks == [engine.address for engine in engines]


@pytest.mark.parametrize(
    ("members", "expected"),
    [({"topology-affinity-scorer": 10}, 1), ({"topology-affinity-filter": None}, 2), ({}, 3)],
)
def test_topology_draws_the_prefiller_towards_the_decoder(tmp_path, members, expected):
    places = [("decode", "a", "a"), ("prefill", "a", "a"), ("prefill", "b", "a"), ("prefill", "c", "b")]
    labels = [{ROLE: role, "node": node, "topology.kubernetes.io/rack": rack} for role, node, rack in places]
    plugins = plugin("topology-extractor", hostname="node"), plugin("topology-affinity-filter", minAffinity="rack")
    config = go_configs.with_prefill_profile(members | {"queue-scorer": 1}, *plugins)
    with engines_with(tmp_path, *labels) as engines, both(config, tmp_path) as pickers:
        for engine, waiting in zip(engines, [0, 9, 5, 1], strict=True):
            engine.report(waiting)
        scraped(engines)
        for channel in pickers:
            assert {pick(channel, text(seed)).headers[PREFILLER] for seed in range(5)} == {engines[expected].address}


def test_a_rank_is_named_in_a_header_and_reached_through_the_primary_port(tmp_path):
    config = go_config(plugin("data-parallel-profile-handler", primaryPort=8123), profiles={"p": {"queue-scorer": 1}})
    with engines_with(tmp_path, {}, {}) as engines, both(config, tmp_path) as pickers:
        engines[0].report(waiting=9)
        scraped(engines)
        for channel in pickers:
            reply = pick(channel, "Hello")
            assert reply.destination == f"{engines[1].host}:8123"
            assert reply.headers["x-data-parallel-host-port"] == engines[1].address


def test_tiered_scorers_prefer_the_gpu_and_then_cpu_memory_to_a_shorter_queue(tmp_path):
    with engines_with(tmp_path, {}, {}, {}) as engines, both(go_configs.TIERED, tmp_path) as pickers:
        for engine, waiting in zip(engines, [9, 5, 0], strict=True):
            engine.report(waiting, blocks=32)  # Two prompts.
        scraped(engines)
        for channel in pickers:
            for engine, seeds in (engines[0], [0]), (engines[1], range(6)):
                for seed in seeds:
                    pick(channel, text(seed), on=engine)
            picks = [pick(channel, text(seed)).destination for seed in (0, 1, 99)]
            assert picks == [engine.address for engine in engines]


def test_an_endpoint_that_lacks_a_prefix_is_told_which_peer_holds_it(tmp_path):
    config = go_config(plugin("p2p-source-producer", minCachedTokenDelta=512), profiles={"p": {"queue-scorer": 1}})
    with engines_with(tmp_path, {}, {}) as engines, both(config, tmp_path) as pickers:
        engines[0].report(waiting=9)
        scraped(engines)
        for channel in pickers:
            for prompt, peer in (text(0, 4096), engines[0].address), (text(1, 1024), None):
                pick(channel, prompt, on=engines[0])
                assert pick(channel, prompt).headers.get("x-kv-cache-source-host-port") == peer


class Publisher:
    """One engine's KV events. Its tokens are four bytes of text each, which is what the Go EPP estimates."""

    def __init__(self, socket):
        self._socket = socket
        self._sent = 0

    def send(self, kind, hashes, **fields):
        batch = [time.time(), [{"type": kind, "block_hashes": hashes, "medium": "GPU", **fields}], None]
        self._socket.send_multipart([b"kv@pod@sql", self._sent.to_bytes(8), msgspec.msgpack.encode(batch)])
        self._sent += 1
        time.sleep(0.5)  # The Go EPP does not tell when it has read it.

    def store(self, prompt, session):
        tokens = array("I", prompt.encode()).tolist()
        hashes = [random.Random(prompt[: 4 * end]).getrandbits(63) for end in range(64, len(tokens) + 1, 64)]
        self.send("BlockStored", hashes, parent_block_hash=None, token_ids=tokens, block_size=64, session_id=session)
        return hashes


def test_the_precise_producer_follows_an_eviction_that_only_events_show(tmp_path):
    events = {"podDiscoveryConfig": {"socketPort": (port := free_port())}}
    config = go_configs.precise(tokenProcessorConfig={"blockSizeTokens": 64}, kvEventsConfig=events)
    config["plugins"].append(plugin("endpoint-notification-source"))
    config["dataLayer"] = {
        "sources": [{"pluginRef": "endpoint-notification-source", "extractors": [{"pluginRef": "events"}]}]
    }
    with engines_with(tmp_path, {}, {}) as engines, zmq.Context() as context, ExitStack() as stack:
        sockets = [stack.enter_context(context.socket(zmq.XPUB)) for _ in engines]
        for engine, socket in zip(engines, sockets, strict=True):
            engine.report(blocks=1000)
            socket.xpub_verbose = True
            socket.rcvtimeo = 60_000
            socket.bind(f"tcp://{engine.host}:{port}")
        pickers = stack.enter_context(both(config, tmp_path))
        for socket in sockets * len(pickers):
            socket.recv()  # A subscription.
        scraped(engines)
        publishers = list(map(Publisher, sockets))

        def serve(channel, number, prompt):
            with request(channel, prompt, on=engines[number], answer=usage(len(prompt) // 4)) as reply:
                return publishers[number].store(prompt, reply.headers.get("x-session-id"))

        for seed, channel in enumerate(pickers):
            prompt = text(seed, 8192)
            serve(channel, 1, prompt[:4096])
            hashes = serve(channel, 0, prompt)
            assert {pick(channel, prompt).destination for _ in range(8)} == {engines[0].address}
            publishers[0].send("BlockRemoved", hashes[4:])
            assert {pick(channel, prompt).destination for _ in range(8)} == {engines[1].address}
