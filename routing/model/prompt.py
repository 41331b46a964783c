"""A prompt as the router sees it: a chain of block hashes, so that equal hashes mean an equal prefix."""

from collections.abc import Sequence
from itertools import repeat
from operator import xor
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

if TYPE_CHECKING:
    from typing_extensions import Buffer

# Small blocks tell short prompts apart; large ones keep long prompts cheap.
SMALL_BLOCK_BYTES = 256
SMALL_BLOCKS = 32
LARGE_BLOCK_BYTES = 2048
_SMALL_BYTES = SMALL_BLOCK_BYTES * SMALL_BLOCKS
_SMALL_SIZES = [SMALL_BLOCK_BYTES] * SMALL_BLOCKS
# About a million tokens. Text beyond it still counts in the prompt's size.
MAX_HASHED_BYTES = 4 * 2**20
# An image costs the engine about a thousand tokens, however many bytes carry it.
MEDIA_BYTES = 4096
MAX_MEDIA = 64


def bytes_in(blocks: int) -> int:
    """How much of a prompt its first `blocks` blocks cover."""
    if blocks <= SMALL_BLOCKS:
        return blocks * SMALL_BLOCK_BYTES
    return _SMALL_BYTES + (blocks - SMALL_BLOCKS) * LARGE_BLOCK_BYTES


def blocks_in(size_bytes: int) -> int:
    """How many whole blocks fit in the first `size_bytes` of a prompt."""
    if size_bytes <= _SMALL_BYTES:
        return size_bytes // SMALL_BLOCK_BYTES
    return SMALL_BLOCKS + (size_bytes - _SMALL_BYTES) // LARGE_BLOCK_BYTES


def could_be_same_text(size_bytes: float, tokens: float) -> bool:
    """Text that JSON escapes has up to 32 bytes a token. Media, truncation and others' requests fall outside."""
    return tokens <= size_bytes <= 32 * tokens


_MAX_BLOCKS = blocks_in(MAX_HASHED_BYTES)


class Prompt(Struct, frozen=True, gc=False):
    blocks: list[int]
    size_bytes: int
    # A hash of the whole prompt, and of the prompt that drew its last assistant turn (None in a first turn).
    # A conversation is followed from one turn to the next by these, with no id from the client.
    turn_key: int = 0
    previous_turn_key: int | None = None
    # A hash of the line that Claude Code puts before its system prompt, or 0. `blocks` leave it out, as vLLM does.
    billing_key: int = 0
    media: tuple[int, ...] = ()  # A hash of each of its last `MAX_MEDIA` images, sounds, videos and files.

    def with_billing_line(self) -> "Prompt":
        """As an engine that keeps the line caches it: apart from every prompt that has another."""
        return replace(self, blocks=self._blocks_under(self.billing_key), billing_key=0)

    def blocks_for(self, model: str) -> list[int]:
        """Each model, and each LoRA adapter, has a cache of its own."""
        return self._blocks_under(xxh3_64_intdigest(model.encode()))

    def _blocks_under(self, key: int) -> list[int]:
        return list(map(xor, self.blocks, repeat(key)))


NO_PROMPT = Prompt([], 0)


class Chain(Struct, frozen=True, gc=False):
    """A prompt's text so far, as hashes. It is the same however the text was cut, and it never changes."""

    blocks: list[int]
    last_hash: int
    rest: bytes  # What follows the last whole block.
    size_bytes: int

    @classmethod
    def empty(cls, salt: bytes = b"", secret: int = 0) -> "Chain":
        """Clients' text needs a `secret`. The index relies on different prefixes never having one hash."""
        return cls([], xxh3_64_intdigest(salt, secret), b"", 0)

    @property
    def key(self) -> int:
        return xxh3_64_intdigest(self.rest, self.last_hash)

    def extended(self, pieces: "Sequence[Buffer]") -> "Chain":
        text = memoryview(b"".join([self.rest, *pieces]))
        size_bytes = self.size_bytes - len(self.rest) + len(text)
        had = blocks_in(self.size_bytes)
        has = blocks_in(size_bytes)
        sizes = _SMALL_SIZES[had:has]
        sizes += [LARGE_BLOCK_BYTES] * (has - had - len(sizes))
        blocks = self.blocks.copy()
        last_hash = self.last_hash
        end = 0
        for size in sizes:
            blocks.append(last_hash := xxh3_64_intdigest(text[end : (end := end + size)], last_hash))
        del blocks[_MAX_BLOCKS:]
        return Chain(blocks, last_hash, text[end:].tobytes(), size_bytes)

    def prompt(self, previous_turn_key: int | None = None, billing_key: int = 0, media: tuple[int, ...] = ()) -> Prompt:
        key = self.key
        # Engines cache whole blocks only, but a prompt shorter than one of ours may fill several of theirs.
        blocks = self.blocks or ([key] if self.rest else [])
        return Prompt(blocks, self.size_bytes, key, previous_turn_key, billing_key, media)
