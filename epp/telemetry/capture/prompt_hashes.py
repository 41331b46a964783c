"""A prompt's hashes, in a form that the access log can hold.

The router's own hashes must never be written: each is the seed of the next, so one of them lets a reader test guesses
at the text that follows it. Each is therefore encrypted and cut to half, which keeps only whether two are equal.
"""

import hashlib
import struct
from functools import lru_cache

from epp.telemetry.capture.records import HASH_BYTES, PromptHashes
from routing.model.prompt import Prompt


def conceal(prompt: Prompt, tenant: str, secret: int) -> PromptHashes:
    """Each tenant has its own key, so that a reader cannot test a guess by sending it as another tenant."""
    from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes  # Slow, and few pickers need it.

    master_key = _master_key(secret)
    key = hashlib.blake2b(tenant.encode(errors="replace"), key=master_key, digest_size=32).digest()
    hashes = [prompt.turn_key, prompt.previous_turn_key or 0, *prompt.blocks]
    # One AES block for each hash. ECB is meant: equal hashes must stay equal.
    padded = bytearray(2 * HASH_BYTES * len(hashes))
    memoryview(padded).cast("Q")[::2] = memoryview(struct.pack(f"<{len(hashes)}Q", *hashes)).cast("Q")
    encrypted = Cipher(algorithms.AES(key), modes.ECB()).encryptor().update(padded)
    halves = memoryview(encrypted).cast("Q")[::2].tobytes()
    return PromptHashes(
        key_id=hashlib.sha256(master_key).hexdigest()[:8],
        size_bytes=prompt.size_bytes,
        turn=halves[:HASH_BYTES],
        previous_turn=None if prompt.previous_turn_key is None else halves[HASH_BYTES : 2 * HASH_BYTES],
        blocks=halves[2 * HASH_BYTES :],
    )


def as_prompt(logged: PromptHashes) -> Prompt:
    """Two of these share as many blocks as the real prompts did, if they have one tenant and one `key_id`."""
    blocks = [block for (block,) in struct.iter_unpack("<Q", logged.blocks)]
    previous_turn_key = None if logged.previous_turn is None else int.from_bytes(logged.previous_turn)
    return Prompt(blocks, logged.size_bytes, int.from_bytes(logged.turn), previous_turn_key)


@lru_cache(maxsize=2)
def _master_key(secret: int) -> bytes:
    """The secret has only 64 bits, so each guess at it is made slow. Other threads run meanwhile."""
    return hashlib.pbkdf2_hmac("sha256", secret.to_bytes(8), b"access log", iterations=100_000)
