import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epp.kv_events.decoding import MAX_EVENTS, Sieve, Unreadable, read_batch, without_token_ids
from epp.kv_events.large_batches import PART_ITEMS, read_parts, walk
from routing.kv_cache.events.changes import Cleared, Medium, Removed, Stored
from tests.support.exchange import CAPTURES

GPU, CPU, STORAGE = Medium


def changes(*events):
    payload = msgspec.msgpack.encode([1.5, events, 0])
    whole = read_batch(payload)
    assert [event for part in walk(payload) for event in part.events] == whole.events
    return Sieve().changes(whole)


def stored(hashes, parent=None, tokens=None, block_size=16, **fields):
    tokens = list(range(block_size * len(hashes))) if tokens is None else tokens
    first = {"type": "BlockStored", "block_hashes": hashes, "parent_block_hash": parent, "token_ids": tokens}
    return first | {"block_size": block_size, "lora_id": None, "medium": "GPU"} | fields


def removed(*hashes, **fields):
    return {"type": "BlockRemoved", "block_hashes": hashes, "medium": "GPU"} | fields


def test_real_vllms_batches():
    captured = json.loads((CAPTURES / "vllm" / "kv-events.json").read_text())
    payloads = [bytes.fromhex(payload) for batches in captured.values() for payload in batches]
    events = [event for payload in payloads for event in msgspec.msgpack.decode(payload)[1]]
    sieve = Sieve()
    read = [change for payload in payloads for change in sieve.changes(read_batch(payload))]
    assert [change for change in read if isinstance(change, Stored)] == [
        Stored(GPU, event["block_hashes"], event["parent_block_hash"], 32) for event in events if "token_ids" in event
    ]
    evicted = [event["block_hashes"][0] for event in events if event["type"] == "BlockRemoved"]
    assert [change for change in read if isinstance(change, Removed)] == [Removed(GPU, evicted)]
    assert b"token_ids\xc0\xaablock_size" in without_token_ids(payloads[0])


def test_the_older_arrays_with_any_number_of_trailing_fields():
    assert changes(
        ["BlockStored", [1, 2], None, list(range(32)), 16, None],
        ["BlockStored", [3], 2, list(range(16)), 16, None, "GPU", None, [None], 0, "full_attention", None, "later"],
        ["BlockRemoved", [3]],
        ["BlockRemoved", [2], "CPU", 0],
        ["AllBlocksCleared"],
    ) == [Stored(GPU, [1, 2], None, 16), Stored(GPU, [3], 2, 16), Removed(GPU, [3]), Removed(CPU, [2]), Cleared()]


def test_sglangs_signed_hashes_media_and_token_pairs():
    assert changes(
        stored([-5], tokens=[[n, n + 1] for n in range(16)], cache_salt="s", session_id="talk"),
        stored([-5], medium="CPU_PINNED"),
        stored([-5], medium="DISK"),
        removed(-5, ownership="someone"),
    ) == [Stored(GPU, [-5], None, 16, "talk"), Stored(CPU, [-5]), Stored(STORAGE, [-5])]


def test_hashes_that_are_bytes_and_offload_events_with_nothing_but_hashes():
    assert changes(stored([b"b" * 32], b"a" * 32), stored([b"b" * 32], block_size=0, medium="CPU")) == [
        Stored(GPU, [b"b" * 32], b"a" * 32, 16),
        Stored(CPU, [b"b" * 32]),
    ]


def test_a_hybrid_model_is_followed_by_one_group_of_full_attention():
    assert changes(
        stored([1], group_idx=0, kv_cache_spec_kind="sliding_window"),
        stored([1], group_idx=1, kv_cache_spec_kind="full_attention"),
        stored([1], group_idx=2, kv_cache_spec_kind="full_attention"),
        stored([9], 1, block_size=4, group_idx=1, kv_cache_spec_kind="full_attention"),
        removed(1, group_idx=0),
        removed(1, group_idx=1),
    ) == [Stored(GPU, [1], None, 16), Removed(GPU, [1])]


def test_what_is_unknown_empty_or_remote_is_passed_over():
    others = {"type": "BlockMoved", "to": [1]}, stored([2], medium="TAPE"), stored([]), stored([3], locality="REMOTE")
    assert changes(*others, stored([1], novel={"a": 1})) == [Stored(GPU, [1], None, 16)]


@pytest.mark.parametrize(
    "payload", [b"", b"\xc1", b"\x93\x01\x91\x05\x00", b"\x91" * 100_000, b"\xaablock_size\x01\xa1"]
)
def test_garbage_is_unreadable(payload):
    with pytest.raises(Unreadable):
        read_batch(payload)
    with pytest.raises(Unreadable):
        list(walk(payload))


@pytest.mark.parametrize("as_array", [False, True])
def test_a_long_event_is_read_as_a_chain_of_short_ones(as_array):
    hashes = list(range(2**62, 2**62 + 60_000))
    event = stored(hashes, block_size=1)
    parts = list(read_parts(msgspec.msgpack.encode([1.5, [[*event.values()] if as_array else event], 3])))
    read = [change for part in parts for change in Sieve().changes(part)]
    assert max(sum(len(event.block_hashes) for event in part.events) for part in parts) == PART_ITEMS
    assert [block for change in read for block in change.hashes] == hashes
    assert [change.parent for change in read] == [None, *(change.hashes[-1] for change in read[:-1])]
    assert [change.continues for change in read] == [False] + [True] * (len(read) - 1)
    assert parts[-1].rank == 3


@pytest.mark.parametrize("event", [{"type": "AllBlocksCleared"}, ["AllBlocksCleared"]], ids=["map", "array"])
def test_a_batch_with_too_many_events_is_not_read(event):
    assert changes(*[event] * MAX_EVENTS) == [Cleared()]
    with pytest.raises(Unreadable, match="length <= 100000"):
        changes(*[event] * (MAX_EVENTS + 1))


# Token ids and text whose bytes spell the keys by which token ids are found.
_spelled = [[0xAA, *b"block_size", *after] for after in ([16, 0xA7], [0x80A7], [0xA7])] + [[*b"lora_id"]]
_spelled += [[0xA9, *b"token_ids", 0xDC], [0xA9DC], list(range(20))]
_tokens = st.lists(st.sampled_from(_spelled), max_size=5).map(lambda parts: [n for part in parts for n in part])
_texts = st.lists(st.sampled_from(["étoken_ids\u0700", "êblock_size", "\u0340", "\u0300", "§lora_id", "@"])).map(
    "".join
)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.lists(st.tuples(_tokens, _texts), max_size=4), st.sampled_from([1, 64, 128, 4096]))
def test_no_prompt_or_session_id_changes_how_a_batch_is_read(requests, block_size):
    events = [stored([n], None, ids, block_size, session_id=text) for n, (ids, text) in enumerate(requests)]
    assert changes(*events) == [Stored(GPU, [n], None, block_size, text) for n, (_, text) in enumerate(requests)]
