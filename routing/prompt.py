"""A prompt as the router sees it: a chain of block hashes, so that equal hashes mean an equal prefix."""

from dataclasses import dataclass

from xxhash import xxh3_64_intdigest

# Small blocks tell short prompts apart; large ones keep long prompts cheap.
SMALL_BLOCK_BYTES = 256
SMALL_BLOCKS = 32
LARGE_BLOCK_BYTES = 2048
_SMALL_BYTES = SMALL_BLOCK_BYTES * SMALL_BLOCKS
# About a million tokens. Text beyond it still counts in the prompt's size.
MAX_HASHED_BYTES = 4 * 2**20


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


@dataclass(slots=True)
class Prompt:
    blocks: list[int]
    size_bytes: int
    # A hash of the whole prompt, and of the prompt that drew its last assistant turn (None in a first turn).
    # A conversation is followed from one turn to the next by these, with no id from the client.
    turn_key: int = 0
    previous_turn_key: int | None = None

    @classmethod
    def of(cls, text: bytes, salt: bytes = b"", previous_turn_bytes: int | None = None) -> "Prompt":
        view = memoryview(text)
        digest = xxh3_64_intdigest(salt)
        chain = [digest]
        hashed = min(len(text), MAX_HASHED_BYTES)
        for first, last, size in (
            (0, min(hashed, _SMALL_BYTES), SMALL_BLOCK_BYTES),
            (_SMALL_BYTES, hashed, LARGE_BLOCK_BYTES),
        ):
            chain += [
                digest := xxh3_64_intdigest(view[at : at + size], digest) for at in range(first, last - size + 1, size)
            ]

        def key_at(end: int) -> int:
            whole = blocks_in(min(end, hashed))
            return xxh3_64_intdigest(view[bytes_in(whole) : end], chain[whole])

        turn_key = key_at(len(text))
        # Engines cache whole blocks only, but a prompt shorter than one of ours may fill several of theirs.
        blocks = chain[1:] or ([turn_key] if text else [])
        return cls(blocks, len(text), turn_key, None if previous_turn_bytes is None else key_at(previous_turn_bytes))

    def blocks_for(self, model: str) -> list[int]:
        """Each model, and each LoRA adapter, has a cache of its own."""
        model_hash = xxh3_64_intdigest(model.encode())
        return [block ^ model_hash for block in self.blocks]
