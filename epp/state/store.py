"""Where a rollout's state or the drains are kept. Replicas agree by compare-and-swap: whoever saves first decides."""

from dataclasses import dataclass
from typing import Protocol


class StoreError(Exception):
    """The store cannot be used just now. The message names the cause and the fix; the caller adds the place."""


@dataclass(frozen=True, slots=True)
class Stored:
    content: str  # JSON, which the store need not understand.
    version: str  # Opaque. It differs whenever the content does.


class StateStore(Protocol):
    """Both methods raise StoreError and nothing else. The caller bounds how long they may take."""

    @property
    def location(self) -> str:
        """For messages: a path, or `ConfigMap namespace/name`."""

    async def load(self) -> Stored | None:
        """None only if nothing was ever saved. Called about once a second."""

    async def save(self, content: str, replaces: str | None) -> bool:
        """Saves if the stored version is still `replaces` (None: nothing is stored). False if another came first."""
