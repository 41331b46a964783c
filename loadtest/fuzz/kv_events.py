"""KV event batches against a plain msgpack reader, and any run of events against a router that must go on routing."""

from contextlib import suppress
from random import Random
from typing import Any

import msgspec

from epp.kv_events.decoding import Sieve, Unreadable, read_batch
from epp.kv_events.large_batches import walk
from loadtest.fuzz.inputs import damaged, text
from loadtest.fuzz.routers import SmallRouter
from routing.kv_cache.events.changes import Change, Cleared, Medium, Removed, Stored
from routing.model.load import Load
from routing.model.outcome import Outcome, Usage
from routing.model.prompt import Chain
from routing.model.request import Request
from routing.scheduling.reservation import Reservation

# Token ids whose bytes spell the keys that the reader searches for.
_SPELLED = [0xAA, *b"block_size", 16, 0xA7, *b"lora_id"], [0xA9, *b"token_ids", 0xDC], [0xA9DC], list(range(20))
_MEDIA = {"GPU": Medium.GPU, "CPU_PINNED": Medium.CPU, "STORAGE": Medium.STORAGE}


def batches(rng: Random) -> None:
    block_tokens = rng.choice([1, 16, 128, 1056, 2**15, 2**16])
    events = [_event(rng, block_tokens) for _ in range(rng.randrange(6))]
    payload = msgspec.msgpack.encode([1.5, events, 0])
    assert _each_block(Sieve().changes(read_batch(payload))) == _each_block(list(map(_meaning, events))), events
    with suppress(Unreadable):
        Sieve().changes(read_batch(damaged(payload, rng)))
    in_parts = [event for part in walk(payload) for event in part.events]
    assert in_parts == read_batch(payload).events, events
    with suppress(Unreadable):
        list(map(Sieve().changes, walk(damaged(payload, rng), part_items=5)))


def _event(rng: Random, block_tokens: int) -> dict[str, Any]:
    hashes = [rng.choice([rng.randbytes(32), rng.randrange(-(2**63), 2**64)]) for _ in range(rng.randint(2, 20))]
    medium = rng.choice(list(_MEDIA))
    stored = {
        "type": "BlockStored",
        "block_hashes": hashes[1:],
        "parent_block_hash": rng.choice([None, hashes[0]]),
        "token_ids": [token for part in rng.choices(_SPELLED, k=rng.randrange(6)) for token in part],
        "block_size": block_tokens,
        "lora_id": None,
        "medium": medium,
        "session_id": text(rng) + rng.choice(["", "êblock_size\u0340§lora_id", "étoken_ids\u0700"]),
    }
    removed = {"type": "BlockRemoved", "block_hashes": hashes, "medium": medium}
    return rng.choice([stored, stored, removed, {"type": "AllBlocksCleared"}])


def _meaning(event: dict[str, Any]) -> Change:
    if event["type"] == "AllBlocksCleared":
        return Cleared()
    medium = _MEDIA[event["medium"]]
    if event["type"] == "BlockRemoved":
        return Removed(medium, event["block_hashes"])
    if medium is not Medium.GPU:
        return Stored(medium, event["block_hashes"])
    return Stored(medium, event["block_hashes"], event["parent_block_hash"], event["block_size"], event["session_id"])


def _each_block(changes: list[Change]) -> list[Change]:
    """The reader may join neighbouring events."""
    single: list[Change] = []
    for change in changes:
        if not isinstance(change, Cleared):
            single += [msgspec.structs.replace(change, hashes=[block]) for block in change.hashes]
        elif single[-1:] != [change]:
            single.append(change)
    return single


def tracking(rng: Random) -> None:
    """Events that no engine would send, such as chains that loop, leave every predicted hit within its prompt."""
    small = SmallRouter(rng, endpoints=1)
    [endpoint] = small.pool.endpoints.values()
    events = small.pool.cache.events
    small.pool.scraped(endpoint, Load(0, 0, kv_cache_tokens=rng.choice([1, 5000, 10**6])))
    events.follow(endpoint)
    source = rng.randbytes(30_000)
    running: list[Reservation] = []
    for _ in range(60):
        small.advance(rng.choice([0, 0.01, 0.6]))
        step = rng.random()
        if step < 0.25:
            written = source[: rng.choice([0, 100, 2048, 9000, 30_000])] + rng.randbytes(rng.choice([0, 10, 5000]))
            prompt = Chain.empty().extended([written]).prompt(None)
            request = Request(model="m", prompt=prompt, engine_session=rng.choice([None, "own"]), may_be_held=False)
            if reservation := small.reserve(request):
                assert 0 <= reservation.record.cached_bytes <= prompt.size_bytes
                running.append(reservation)
        elif step < 0.5 and running:
            counts = [rng.choice([None, 0, 1, 500, 2**31 - 1]) for _ in range(3)]
            running.pop(rng.randrange(len(running))).release(Outcome(200, True, Usage(*counts)))
        else:
            sessions = [None, "own", *(reservation.stamp for reservation in running)]
            events.apply(endpoint, [_change(rng, rng.choice(sessions))], small.now_s)


def _change(rng: Random, session: str | None) -> Change:
    first = rng.randrange(300)
    hashes: list[int | bytes] = list(range(first, first + rng.choice([1, 2, 30, 300])))
    if rng.random() < 0.2:
        hashes = rng.choices(hashes, k=len(hashes))
    medium = rng.choice([Medium.GPU, Medium.GPU, *Medium])
    stored = Stored(medium, hashes, rng.choice([None, first - 1, hashes[-1]]), rng.choice([1, 16, 2**20]), session)
    changes: list[Change] = [stored, Removed(medium, hashes), Cleared()]
    return rng.choices(changes, [30, 10, 1])[0]
