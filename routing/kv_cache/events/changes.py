"""What KV events say, whichever engine and format they came in."""

from enum import Enum

from msgspec import Struct

from routing.kv_cache.anchors import BlockHash


class Medium(Enum):
    GPU = "GPU"
    CPU = "CPU"
    STORAGE = "storage"


class Stored(Struct, frozen=True, gc=False):
    """Consecutive blocks of a chain. Only on the GPU do the fields after `hashes` count."""

    medium: Medium
    hashes: list[BlockHash]
    parent: BlockHash | None = None  # None: they begin a prompt.
    block_tokens: int = 0
    session: str | None = None  # Of the request that computed them.
    continues: bool = False  # The engine sent these and the change before as one event.


class Removed(Struct, frozen=True, gc=False):
    medium: Medium
    hashes: list[BlockHash]


class Cleared(Struct, frozen=True, gc=False):
    """Every tier is empty."""


Change = Stored | Removed | Cleared
