"""A batch of vLLM's or SGLang's KV events, from msgpack to the changes that routing knows. Token ids are never read."""

import re
from itertools import chain, groupby
from operator import attrgetter
from typing import Annotated

import msgspec
from msgspec import Meta, Raw, Struct

from routing.kv_cache.anchors import BlockHash
from routing.kv_cache.events.changes import Change, Cleared, Medium, Removed, Stored

MEDIA = {
    None: Medium.GPU,
    "GPU": Medium.GPU,
    "CPU": Medium.CPU,
    "CPU_PINNED": Medium.CPU,
    "STORAGE": Medium.STORAGE,
    "DISK": Medium.STORAGE,
    "EXTERNAL": Medium.STORAGE,
}
# A hybrid model has a group of blocks for each kind of layer. Only these hold a whole prefix.
WHOLE_PREFIX_KINDS = (None, "full_attention", "mla_attention", "sink_full_attention")
MAX_BLOCK_TOKENS = 2**20
MAX_EVENTS = 100_000  # In a batch. A step of vLLM's has one for each block that it evicts.
LONG_ARRAY = b"\xdc\xdd"  # The first byte of an array of 16 items or more.

_TOKEN_IDS_KEY = b"\xa9token_ids"
_NIL = b"\xc0"
_NEXT_KEY = b"\xaablock_size"
# A number, and then the key after that. Neither a list of numbers nor UTF-8 can hold that after `_NEXT_KEY`,
# so no prompt, salt or session id can pass for it.
_AFTER_NEXT_KEY = re.compile(rb"(?:[\x00-\x7f]|\xcc.|\xcd[\x00-\x7f].)\xa7lora_id", re.DOTALL)


class Unreadable(Exception):
    """The message is not a batch of KV events."""


class Event(Struct, gc=False):
    """Of any type, so that a type that we do not know spoils nothing."""

    type: str
    block_hashes: list[BlockHash] = []
    parent_block_hash: BlockHash | None = None
    block_size: int | None = None
    medium: str | None = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None
    locality: str | None = None
    ownership: str | None = None
    session_id: str | None = None
    continues: bool = False  # Ours. See `Stored`.


class Batch(Struct, array_like=True, gc=False):
    time_s: float  # By the engine's clock.
    events: Annotated[list[Event], Meta(max_length=MAX_EVENTS)]
    rank: int | None = None


class _OldStored(Struct, array_like=True, gc=False, tag="BlockStored"):
    block_hashes: list[BlockHash]
    parent_block_hash: BlockHash | None
    token_ids: Raw
    block_size: int
    lora_id: Raw = Raw()
    medium: str | None = None
    lora_name: Raw = Raw()
    extra_keys: Raw = Raw()
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None


class _OldRemoved(Struct, array_like=True, gc=False, tag="BlockRemoved"):
    block_hashes: list[BlockHash]
    medium: str | None = None
    group_idx: int | None = None


class _OldCleared(Struct, array_like=True, gc=False, tag="AllBlocksCleared"):
    pass


class _OldBatch(Struct, array_like=True, gc=False):
    """Events were arrays before they were maps."""

    time_s: float
    events: Annotated[list[_OldStored | _OldRemoved | _OldCleared], Meta(max_length=MAX_EVENTS)]
    rank: int | None = None


OLD_FIELDS = {old.__struct_config__.tag: ("type", *old.__struct_fields__) for old in (_OldStored, _OldRemoved)}
_read_batch = msgspec.msgpack.Decoder(Batch).decode
_read_old_batch = msgspec.msgpack.Decoder(_OldBatch).decode
_kind_of = attrgetter("type", "medium", "group_idx", "locality", "ownership")
_hashes_of = attrgetter("block_hashes")
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def read_batch(payload: bytes) -> Batch:
    try:
        return _read_batch(without_token_ids(payload))
    except _UNREADABLE as as_maps:
        try:
            old = _read_old_batch(payload)
        except _UNREADABLE:
            raise Unreadable(str(as_maps)[:200]) from None
    return Batch(old.time_s, list(map(_renewed, old.events)), old.rank)


def without_token_ids(payload: bytes) -> bytes:
    """They are most of a batch. Searching past them takes a fifth of the time that msgspec takes to skip them."""
    view = memoryview(payload)
    kept: list[bytes | memoryview] = []
    kept_to = searched_to = 0
    while (end := payload.find(_NEXT_KEY, searched_to)) >= 0:
        searched_to = end + len(_NEXT_KEY)
        key = payload.rfind(_TOKEN_IDS_KEY, kept_to, end) if _AFTER_NEXT_KEY.match(payload, searched_to) else None
        if key is None:
            continue
        start = key + len(_TOKEN_IDS_KEY)
        is_cut = key >= 0 and payload[start] in LONG_ARRAY
        kept += (view[kept_to:start], _NIL) if is_cut else (view[kept_to:end],)
        kept_to = end
    return b"".join([*kept, view[kept_to:]])


def _renewed(old: _OldStored | _OldRemoved | _OldCleared) -> Event:
    if isinstance(old, _OldRemoved):
        return Event("BlockRemoved", old.block_hashes, medium=old.medium, group_idx=old.group_idx)
    if isinstance(old, _OldCleared):
        return Event("AllBlocksCleared")
    fields = old.block_hashes, old.parent_block_hash, old.block_size, old.medium, old.group_idx, old.kv_cache_spec_kind
    return Event("BlockStored", *fields)


class Sieve:
    """Keeps, of one engine's events, those of whole blocks in one group that the engine itself can reach."""

    def __init__(self) -> None:
        self._group: int | None = None
        self._block_tokens = 0

    def changes(self, batch: Batch) -> list[Change]:
        changes: list[Change] = []
        # vLLM announces each evicted block in an event of its own.
        for (kind, medium_name, group, locality, ownership), events in groupby(batch.events, _kind_of):
            medium = MEDIA.get(medium_name)
            if kind == "AllBlocksCleared":
                changes.append(Cleared())
            elif not medium or locality == "REMOTE" or (ownership and medium is not Medium.STORAGE):
                continue
            elif kind == "BlockStored" and medium is Medium.GPU:
                changes += [
                    Stored(medium, e.block_hashes, e.parent_block_hash, self._block_tokens, e.session_id, e.continues)
                    for e in events
                    if self._is_followed(e)
                ]
            elif kind in ("BlockStored", "BlockRemoved") and (group is None or group == (self._group or 0)):
                hashes = list(chain.from_iterable(map(_hashes_of, events)))
                changes.append(Stored(medium, hashes) if kind == "BlockStored" else Removed(medium, hashes))
        return changes

    def _is_followed(self, event: Event) -> bool:
        block_tokens = event.block_size or 0
        if not event.block_hashes or not 0 < block_tokens <= MAX_BLOCK_TOKENS:
            return False
        if event.kv_cache_spec_kind not in WHOLE_PREFIX_KINDS:
            return False
        if self._group is None:
            self._group = event.group_idx or 0
        if (event.group_idx or 0) != self._group or block_tokens < self._block_tokens:  # The latter is part of a block.
            return False
        self._block_tokens = block_tokens
        return True
