"""Encode stages, topology, media and ranks: what each plugin does to picks."""

import pytest

from routing.model.endpoint import EndpointSpec
from routing.model.health import Verdict
from routing.model.load import Load
from tests.support import extproc
from tests.support.extproc import chat_body, with_images
from tests.support.go_configs import ENCODE_PREFILL_DECODE, MEDIA_AFFINITY, go_config, plugin, with_prefill_profile
from tests.support.routing import address, endpoints

ENCODERS = "x-encoder-hosts-ports"
PREFILLER = "x-prefiller-host-port"
RANK = "x-data-parallel-host-port"
ROLE = "llm-d.ai/role"
LEVELS = {
    "host": "kubernetes.io/hostname",
    "rack": "topology.kubernetes.io/rack",
    "zone": "topology.kubernetes.io/zone",
    "region": "topology.kubernetes.io/region",
}


def with_roles(*roles):
    return [spec for number, role in enumerate(roles) for spec in endpoints(1, number, **{ROLE: role})]


def pick(desk, *turns, **headers_message):
    """The request ends at once."""
    call = desk.post(chat_body(*turns), **headers_message)
    call.exchange.close()
    return call.replies[0]


def test_only_a_prompt_with_media_gets_an_encoder_and_it_is_the_best_by_its_own_profile(desk_for):
    desk = desk_for(ENCODE_PREFILL_DECODE, with_roles("encode", "encode", "prefill", "decode"))
    desk.fleet.scrape(0, queued=9)
    desk.fleet.scrape(1, queued=1)
    picture = pick(desk, with_images("What is it?", "cat"))
    assert (picture.headers[ENCODERS], picture.headers[PREFILLER]) == (address(1), address(2))
    assert picture.destination == address(3)
    text = pick(desk, "Hello", headers={ENCODERS: "127.0.0.1:1"})
    assert (ENCODERS in text.headers, ENCODERS in text.removed) == (False, True)


def test_an_image_in_the_remembered_history_of_a_long_conversation_still_needs_an_encoder(desk_for):
    desk = desk_for(ENCODE_PREFILL_DECODE, with_roles("encode", "decode"))
    turns = [with_images("x" * 70_000, "cat"), "A cat.", "Whose?"]
    for more in [], ["Mine.", "Why?"]:
        assert pick(desk, *turns, *more).headers[ENCODERS] == address(0)


def test_an_encoder_is_busy_until_the_first_token_and_is_not_taken_to_hold_the_text(desk_for):
    desk = desk_for(ENCODE_PREFILL_DECODE, with_roles("encode", "encode", "decode"))
    calls = [desk.post(chat_body(with_images("x" * 1000, name), stream=True)) for name in "abcd"]
    encoders = desk.fleet.endpoint(0), desk.fleet.endpoint(1)
    assert [len(encoder.attempts) for encoder in encoders] == [2, 2]
    for call in calls:
        call.say(extproc.response_headers(), extproc.response_body(b'data: {"choices":[{"text":"a"}]}\n\n'))
    assert [len(encoder.attempts) for encoder in encoders] == [0, 0]
    assert list(desk.fleet.pool.cache.best_holders(desk.reservations[0].ticket.blocks)) == [desk.fleet.endpoint(2)]


def test_the_decoder_encodes_for_itself_if_it_is_the_best_or_no_encoder_works(desk_for):
    alone = desk_for(ENCODE_PREFILL_DECODE, with_roles("encode-prefill-decode"))
    failing = desk_for(ENCODE_PREFILL_DECODE, with_roles("encode", "decode"))
    for _ in range(3):
        failing.fleet.pool.health.judge(failing.fleet.endpoint(0), Verdict.FAILED)
    for desk in alone, failing:
        reply = pick(desk, with_images("?", "cat"))
        assert reply.destination
        assert ENCODERS not in reply.headers


@pytest.mark.parametrize(("images", "encoders"), [("a", 1), ("ab", 2), ("abcd", 2)])
def test_several_images_are_dealt_among_as_many_encoders_as_the_picker_allows(desk_for, images, encoders):
    config = go_config(
        "always-disagg-multimodal-decider",
        plugin("disagg-profile-handler", encodeDeciderPluginName="always-disagg-multimodal-decider"),
        "max-score-picker",
        plugin("max-score-picker", "two", maxNumOfEndpoints=2),
        profiles={"encode": {"encode-filter": None, "two": None}, "decode": {"decode-filter": None}},
    )
    desk = desk_for(config, with_roles("encode", "encode", "encode", "decode"))
    assert len(set(pick(desk, with_images("?", *images)).headers[ENCODERS].split(","))) == encoders


def test_an_image_goes_back_to_its_endpoint_under_other_text_even_in_a_large_pool(desk_for):
    desk = desk_for(MEDIA_AFFINITY, 100)
    homes = {name: pick(desk, with_images("First", name)).destination for name in "abc"}
    assert len(set(homes.values())) == 3
    assert {name: pick(desk, with_images("Other", name)).destination for name in "abc"} == homes
    assert pick(desk, with_images("More", "a", "d")).destination == homes["a"]
    assert pick(desk, with_images("Most", "b", "a", "d")).destination == homes["a"]


def test_an_endpoint_forgets_the_images_that_its_cache_has_no_room_for(desk_for):
    producer = plugin("mm-embeddings-cache-producer", cacheSizeInMBPerServer=4)
    desk = desk_for(go_config(producer, "mm-embeddings-cache-scorer"), 1)
    for name in "abcca":
        pick(desk, with_images("?", name))
    assert [reservation.choice.figures[0][0] for reservation in desk.reservations] == [0, 0, 0, 1, 0]


def at_distances(*shared):
    """A decoder, and then a prefiller that shares each of these levels with it, or none."""
    specs = endpoints(1, **{ROLE: "decode"}, **dict.fromkeys(LEVELS.values(), "here"))
    for number, level in enumerate(shared, 1):
        labels = {key: "here" if name == level else "there" for name, key in LEVELS.items()}
        specs += endpoints(1, number, **{ROLE: "prefill"}, **labels)
    return specs


@pytest.mark.parametrize("nearest", range(4))
def test_the_topology_scorer_takes_the_prefiller_nearest_to_the_decoder(desk_for, nearest):
    config = with_prefill_profile({"topology-affinity-scorer": 1}, "topology-extractor")
    desk = desk_for(config, at_distances(*list(LEVELS)[nearest:], *[None] * 100))
    assert {pick(desk, "Hello").headers[PREFILLER] for _ in range(5)} == {address(1)}


@pytest.mark.parametrize(("within", "expected"), [("host", [1, 2, 3]), ("rack", [1]), ("zone", [1, 2])])
def test_the_topology_filter_keeps_near_prefillers_or_else_all(desk_for, within, expected):
    near = plugin("topology-affinity-filter", minAffinity=within)
    config = with_prefill_profile({"topology-affinity-filter": None}, "topology-extractor", near)
    desk = desk_for(config, at_distances("rack", "zone", None))
    assert {pick(desk, "Hello").headers[PREFILLER] for _ in range(30)} == set(map(address, expected))


def test_the_topology_extractor_names_the_labels(desk_for):
    config = with_prefill_profile({"topology-affinity-filter": None}, plugin("topology-extractor", hostname="node"))
    specs = endpoints(1, node="a") + endpoints(1, 1, node="a", **{ROLE: "prefill"})
    desk = desk_for(config, specs + endpoints(9, 2, node="b", **{ROLE: "prefill"}))
    assert {pick(desk, "Hello").headers[PREFILLER] for _ in range(5)} == {address(1)}


@pytest.mark.parametrize(
    ("handler", "port"),
    [
        (plugin("data-parallel-profile-handler"), 8000),
        (plugin("data-parallel-profile-handler", primaryPort=9000), 9000),
        (plugin("pd-profile-handler", primaryPort=8000, threshold=10**6), 8000),
    ],
)
def test_a_rank_is_reached_through_its_hosts_primary_port_and_keeps_its_own_load_and_cache(desk_for, handler, port):
    blend = {"queue-scorer": 1, "prefix-cache-scorer": 3}
    profiles = {"decode": blend} | ({"prefill": {}} if handler["type"] == "pd-profile-handler" else {})
    ranks = [EndpointSpec(f"127.0.0.{host}:{8000 + rank}") for host in (1, 2) for rank in (0, 1)]
    desk = desk_for(go_config(handler, profiles=profiles), ranks)
    for endpoint in desk.fleet.pool.endpoints.values():
        desk.fleet.pool.scraped(endpoint, Load(0 if endpoint.address == "127.0.0.2:8001" else 9, 0))
    call = desk.post(chat_body("x" * 1000), headers={RANK: "127.0.0.2:8000"}, own_envoy=True)
    reply = call.replies[0]
    assert (reply.destination, reply.headers[RANK], RANK in reply.removed) == (
        f"127.0.0.2:{port}",
        "127.0.0.2:8001",
        False,
    )
    call.say(extproc.response_headers(served=reply.destination))
    record = desk.reservations[0].record
    assert (record.endpoint.address, record.left_the_offer) == ("127.0.0.2:8001", False)
