"""What keys the hashes of prompts. Whoever knows it can write two prompts that collide, and so derail the index."""

import secrets
import time
from typing import NamedTuple, Self


class PromptSecret(NamedTuple):
    """Replicas must hash alike. All take the oldest, which is the least, so a newcomer costs nobody their index."""

    made_at_s: float
    value: int

    @classmethod
    def new(cls) -> Self:
        return cls(time.time(), secrets.randbits(64))
