import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from routing.kv_cache.events.changes import Cleared, Medium, Removed, Stored
from routing.kv_cache.events.tracker import LATE_EVENTS_S, MAX_BLOCKS_SCALE, SILENT_REQUESTS
from routing.model.outcome import Outcome
from tests.support.cached_engines import BLOCK_TOKENS, GPU_TOKENS, CachedEngines, Conversation
from tests.support.routing import OK, chat, text

CACHE_BYTES = 4 * GPU_TOKENS
SYSTEM = text("system", 11_000)


def errors_under_bypassing_traffic(engines, **fields):
    rng = random.Random(1)
    conversations = [Conversation(name, SYSTEM, 60_000) for name in "ab"]
    errors = []
    for turn in range(40):
        for other in range(rng.randrange(4)):
            engines.bypass(text(f"other {turn} {other}", rng.randrange(2000, 40_000)))
        errors.append(rng.choice(conversations).take_turn(engines, **fields).error)
    return errors


@pytest.mark.parametrize(
    ("engine", "fields"),
    [
        pytest.param({}, {}, id="stamped"),
        pytest.param({"gives_usage": False}, {}, id="stamped, with no usage"),
        pytest.param({}, {"engine_session": "mine"}, id="the client's own session id"),
        pytest.param({"echoes_session": False}, {}, id="an engine that echoes no session id"),
        pytest.param({"echoes_session": False, "gives_usage": False}, {}, id="neither session id nor usage"),
    ],
)
def test_events_keep_the_prediction_true_under_traffic_that_bypasses_the_picker(engine, fields):
    assert max(errors_under_bypassing_traffic(CachedEngines(**engine), **fields)) < 0.03


def test_the_estimate_alone_is_misled_by_that_traffic():
    assert sum(error > 0.1 for error in errors_under_bypassing_traffic(CachedEngines(events=False))) >= 5


def test_a_prefix_that_others_keep_in_the_cache_outlives_the_estimate():
    engines = CachedEngines()
    kept = text("kept", 30_000)
    engines.ask(kept)
    for number in range(30):
        engines.ask(text(number, 30_000))
        engines.bypass(kept)
    served = engines.ask(kept)
    assert served.predicted > 0.95
    assert served.record.hit.is_known
    # The prompts behind it in line were dropped all the same.
    assert engines.fleet.pool.cache.of[engines.fleet.endpoint(0)].size < 1.2 * CACHE_BYTES


def test_short_turns_are_predicted_with_their_replies_and_to_the_engines_block():
    engines = CachedEngines()
    conversations = [Conversation(name, SYSTEM, 600) for name in "abcd"]
    served = [conversation.take_turn(engines) for _ in range(4) for conversation in conversations]
    assert max(each.error for each in served[2:]) < 0.015  # The second shows where the system prompt ends.


def test_a_known_hit_is_the_engines_own_count_of_tokens_even_of_a_prompt_that_is_half_evicted():
    engines = CachedEngines()
    conversation = Conversation("counted", first_bytes=50_000)
    conversation.take_turn(engines)
    for other_bytes in 0, 120_000, 135_300, 0:
        engines.bypass(text(f"other {other_bytes}", other_bytes + 4))
        record = conversation.take_turn(engines).record
        assert record.hit.known_tokens == record.outcome.usage.cached_tokens > 0


def test_a_reply_that_the_template_drops_is_not_expected_to_hit():
    engines = CachedEngines()
    prompt = text("thinker", 9000)
    earlier = None
    for turn in range(4):
        served = engines.ask(prompt, earlier)
        earlier = len(prompt)
        prompt += text(turn, 600)
    assert served.error < 0.01


def test_a_shared_prefix_does_not_go_with_the_conversation_that_brought_it():
    engines = CachedEngines()
    for number in range(20):
        served = engines.ask(SYSTEM + text(number, 30_000))
    assert served.reported > 0.25
    assert served.error < 0.01


@pytest.mark.parametrize("system_blocks", [100, 320], ids=["sparse", "dense"])
def test_a_shared_prefix_is_counted_whatever_its_tokens_to_a_byte(system_blocks):
    engines = CachedEngines()
    fleet = engines.fleet
    system = list(range(system_blocks))
    for number in range(1, 4):
        reservation = fleet.reservation(chat(SYSTEM + text(number, 20_000)))
        own = list(range(1000 * number, 1000 * number + 312))
        hashes, parent = (system + own, None) if number == 1 else (own, system[-1])
        stored = Stored(Medium.GPU, hashes, parent, BLOCK_TOKENS, reservation.stamp)
        engines.events.apply(fleet.endpoint(0), [stored], fleet.now)
        reservation.release(OK)
    assert reservation.record.hit.known_tokens == system_blocks * BLOCK_TOKENS


def test_a_cleared_cache_holds_nothing_but_what_is_in_flight():
    engines = CachedEngines()
    engines.ask(text("before", 30_000))
    running = engines.fleet.reservation(chat(text("during", 30_000)))
    engines.engines[0].cache.reset()
    engines.deliver()
    running.release(OK)
    assert engines.ask(text("before", 30_000)).predicted == 0
    assert engines.ask(text("during", 30_000)).predicted > 0.9


def test_blocks_from_before_a_restart_are_not_taken_for_copies():
    engines = CachedEngines()
    conversation = Conversation("restarted")
    for _ in range(2):
        conversation.take_turn(engines)
    engines.engines[0].cache.reset()
    engines.unread[0].clear()
    engines.fleet.scrape(0, asleep=True)
    engines.fleet.scrape(0)
    engines.ask(conversation.prompt[:8192])
    conversation.take_turn(engines)
    engines.bypass(text("flush", CACHE_BYTES - 800))
    assert conversation.take_turn(engines).predicted < 0.02


def test_after_a_late_start_conversations_are_tied_by_their_next_turn():
    engines = CachedEngines(events=False)
    conversation = Conversation("early")
    conversation.take_turn(engines)
    engines.events.follow(engines.fleet.endpoint(0))
    assert not conversation.take_turn(engines).record.hit.is_known
    assert conversation.take_turn(engines).record.hit.is_known
    engines.bypass(text("flush", CACHE_BYTES - 800))
    assert conversation.take_turn(engines).predicted == 0


def test_missed_events_leave_the_estimate_which_evicts_by_size():
    engines = CachedEngines()
    first = text("first", 30_000)
    engines.ask(first)
    engines.events.missed(engines.fleet.endpoint(0))
    assert engines.fleet.serve(chat(first)).record.cached_bytes > 0.9 * len(first)
    for number in range(8):
        engines.ask(text(number, 30_000))
    assert engines.ask(first).predicted == 0


def test_events_that_come_after_the_response_still_tie_it():
    engines = CachedEngines()
    prompt = text("late", 30_000)
    engines.delivers = False
    engines.ask(prompt)
    engines.deliver()
    engines.delivers = True
    engines.fleet.advance(2 * LATE_EVENTS_S)
    engines.bypass(text("flush", CACHE_BYTES - 800))
    assert engines.ask(prompt).predicted < 0.02


def test_an_engine_that_falls_silent_is_estimated_again():
    engines = CachedEngines()
    endpoint = engines.fleet.endpoint(0)
    first = text("first", 30_000)
    engines.ask(first)
    assert engines.events.is_heard(endpoint)
    engines.delivers = False
    for number in range(SILENT_REQUESTS + 5):
        engines.ask(text(number, 30_000))
    assert not engines.events.is_heard(endpoint)
    assert engines.events.interruptions[endpoint]
    served = engines.ask(first)
    assert (served.predicted, served.record.hit.is_known) == (0, False)


def test_two_unstamped_requests_of_one_size_are_left_to_the_estimate():
    engines = CachedEngines()
    fleet = engines.fleet
    prompts = [text(name, 16_000) for name in "ab"]
    running = [fleet.reservation(chat(prompt)) for prompt in prompts]
    chains = [Stored(Medium.GPU, list(range(first, first + 250)), None, BLOCK_TOKENS) for first in (1000, 2000)]
    engines.events.apply(fleet.endpoint(0), chains, fleet.now)
    for reservation in running:
        reservation.release(OK)
    engines.events.apply(fleet.endpoint(0), [Removed(Medium.GPU, chains[0].hashes)], fleet.now)
    hits = [fleet.serve(chat(prompt)).record.hit for prompt in prompts]
    assert [(hit.cached_bytes > 14_000, hit.is_known) for hit in hits] == [(True, False)] * 2


@pytest.mark.parametrize(("parent", "stays"), [(1, True), (None, False)], ids=["a second copy", "a report of a hit"])
def test_a_block_that_is_announced_twice(parent, stays):
    engines = CachedEngines()
    fleet = engines.fleet
    endpoint = fleet.endpoint(0)
    request = chat(text("twice", 256))
    reservation = fleet.reservation(request)
    again = Stored(Medium.GPU, [2, 3, 4] if parent else [1, 2, 3, 4], parent, BLOCK_TOKENS)
    engines.events.apply(endpoint, [Stored(Medium.GPU, [1, 2, 3, 4], None, BLOCK_TOKENS, reservation.stamp)], fleet.now)
    reservation.release(OK)
    engines.events.apply(endpoint, [again, Removed(Medium.GPU, [4, 3, 2])], fleet.now)
    assert bool(fleet.serve(request).record.cached_bytes) is stays


def test_a_long_report_of_a_hit_that_is_read_in_parts_makes_no_copies():
    engines = CachedEngines()
    endpoint = engines.fleet.endpoint(0)
    parts = [Stored(Medium.GPU, [1, 2], None, 64), Stored(Medium.GPU, [3, 4], 2, 64, continues=True)]
    engines.events.apply(endpoint, [*parts, *parts, Removed(Medium.GPU, [4, 3, 2, 1])], engines.fleet.now)
    assert engines.events.trackers[endpoint].blocks == 0


def test_an_engine_that_never_tells_of_evictions_cannot_fill_the_pickers_memory():
    engines = CachedEngines()
    endpoint = engines.fleet.endpoint(0)
    most = 0
    for first in range(0, 100_000, 100):
        stored = Stored(Medium.GPU, list(range(first, first + 100)), None, BLOCK_TOKENS, f"epp-{first}")
        engines.events.apply(endpoint, [stored], engines.fleet.now)
        most = max(most, engines.events.trackers[endpoint].blocks)
    assert GPU_TOKENS / BLOCK_TOKENS < most <= MAX_BLOCKS_SCALE * GPU_TOKENS / BLOCK_TOKENS


def test_a_pools_engines_share_one_bound_on_their_blocks_in_all_tiers():
    engines = CachedEngines(count=4)
    engines.events.max_blocks = 4000
    endpoint = engines.fleet.endpoint(0)
    most = 0
    for first in range(0, 5000, 100):
        hashes = list(range(first, first + 100))
        engines.events.apply(endpoint, [Stored(medium, hashes, None, 1) for medium in Medium], engines.fleet.now)
        most = max(most, engines.events.trackers[endpoint].blocks)
    assert most == 900


def test_a_stamp_is_the_same_on_every_replica_and_differs_between_tenants():
    def stamp(**fields):
        return CachedEngines(**fields.pop("engines", {})).fleet.reservation(chat(text("same"), **fields)).stamp

    assert stamp(tenant="shop") == stamp(tenant="shop") != stamp(tenant="bank")
    assert stamp(engine_session="mine") is None
    assert stamp(engines={"events": False}) is None


_hashes = st.lists(st.integers(0, 30), min_size=1, max_size=12)
_media = st.sampled_from(Medium)
_steps = st.one_of(
    st.tuples(st.just("send"), st.lists(st.sampled_from("ab"), min_size=1, max_size=6)),
    st.tuples(st.just("end"), st.sampled_from([OK, OK, Outcome(500), Outcome()])),
    st.tuples(st.just("stamped"), st.tuples(_hashes, st.none() | st.integers(0, 30))),
    st.tuples(st.just("event"), st.builds(Removed, _media, _hashes) | st.just(Cleared())),
    st.tuples(st.just("event"), st.builds(Stored, _media, _hashes, st.none() | st.integers(0, 30), st.just(64))),
)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(_steps, min_size=20, max_size=60))
def test_no_events_however_senseless_break_the_accounts(steps):
    engines = CachedEngines()
    fleet = engines.fleet
    endpoint = fleet.endpoint(0)
    for kind, detail in steps:
        fleet.advance(0.2)
        running = fleet.running()
        if kind == "send":
            fleet.reservation(chat(b"".join(text(piece, 256) for piece in detail)))
        elif kind == "end" and running:
            running[0].release(detail)
        elif kind == "stamped" and running:
            engines.events.apply(endpoint, [Stored(Medium.GPU, *detail, 64, running[0].stamp)], fleet.now)
        elif kind == "event":
            engines.events.apply(endpoint, [detail], fleet.now)
        cache = fleet.pool.cache.of[endpoint]
        held = [block for run in cache.run_from.values() for block in run.blocks]
        assert len(held) == len(set(held)) == cache.blocks
        assert {run.parent for run in cache.run_from.values()} <= {None, *held}
        assert cache.anchors.of.keys() <= set(held)
        assert cache.size == cache.pinned_size + sum(run.size for run in cache.idle)
