"""One script for each plugin, played to the Go EPP and to this picker. Both must do as the script expects.

Like test_go_epp.py, it is collected only with $GO_EPP, and needs a network of its own.
"""

import random
import time

import pytest

from tests.support import go_configs
from tests.support.beside_go import BINARY, both, engines_with, request, scraped
from tests.support.extproc import with_images
from tests.support.go_configs import go_config, plugin
from tests.support.kube import api_server, crd

__test__ = bool(BINARY)
ROLE = "llm-d.ai/role"
PREFILLER = "x-prefiller-host-port"
BATCH = {"x-llm-d-inference-objective": "batch"}


def text(seed, size=4096):
    return random.Random(seed).randbytes(size // 2).hex()


def pick(channel, prompt, **options):
    with request(channel, prompt, **options) as reply:
        pass
    time.sleep(0.05)  # The Go EPP indexes a prompt in the background.
    return reply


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


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The Go EPP reads priorities only from InferenceObjectives."""
    with api_server(tmp_path_factory.mktemp("kube")) as server:
        server.install(crd("llm-d.ai/v1alpha2", "InferenceObjective"))
        yield server


@pytest.fixture
def pod(server, tmp_path):
    """An engine in an InferencePool whose objective `batch` may be shed, and the environment that leads to it."""
    namespace = server.namespace()
    with engines_with(tmp_path, {}) as [engine]:
        namespace.pool(engine.server_port)
        namespace.pod("model", engine.host)
        pool = {"name": "pool", "group": "inference.networking.k8s.io", "kind": "InferencePool"}
        namespace.apply("llm-d.ai/v1alpha2", "InferenceObjective", "batch", spec={"poolRef": pool, "priority": -1})
        yield engine, namespace.environment()


def share_refused(channel, count, headers):
    refused = 0
    for _ in range(count):
        with request(channel, "Hello", headers=headers) as reply:
            refused += not reply.destination
    return refused / count


def test_the_probabilistic_admitter_sheds_the_same_share(pod):
    engine, env = pod
    with both(go_config("probabilistic-admitter", "random-picker"), None, env) as pickers:
        for kv_use, share in (0, 0), (0.22, 300 * (0.22 / 0.8) ** 5), (0.4, 1):
            engine.report(kv_use=kv_use, running=1)
            scraped([engine])
            for channel in pickers:
                assert share_refused(channel, 200, BATCH) == pytest.approx(share, abs=0.15 if share % 1 else 0)
                assert share_refused(channel, 10, {}) == 0
