"""State as a `StateStore` holds it: JSON that names its format. What cannot be read is never written over."""

import asyncio
from collections.abc import Awaitable
from typing import Generic, TypeVar

import msgspec

from epp.state.store import StateStore, StoreError

STORE_TIMEOUT_S = 5.0

T = TypeVar("T")
State = TypeVar("State")


class _Envelope(msgspec.Struct):
    version: int
    state: msgspec.Raw = msgspec.Raw(b"null")


class SavedDocument(Generic[State]):
    """A subclass is one stored format."""

    kind: type[State]
    format_version: int
    if_damaged: str  # What the operator should do.

    def __init__(self, store: StateStore) -> None:
        self._store = store
        self._version: str | None = None
        self.state: State | None = None  # As last loaded or saved.

    async def load(self) -> None:
        stored = await self._ask(self._store.load())
        self.state = self._decode(stored.content) if stored else None
        self._version = stored.version if stored else None

    async def save(self, state: State) -> bool:
        """False if another replica has saved since `load`."""
        content = msgspec.json.format(msgspec.json.encode({"version": self.format_version, "state": state})).decode()
        if won := await self._ask(self._store.save(content + "\n", self._version)):
            self.state = state
        return won

    async def _ask(self, request: Awaitable[T]) -> T:
        try:
            async with asyncio.timeout(STORE_TIMEOUT_S):
                return await request
        except (StoreError, TimeoutError) as cause:
            raise self._error(str(cause) or f"no answer in {STORE_TIMEOUT_S:g}s") from cause

    def _decode(self, content: str) -> State:
        try:
            envelope = msgspec.json.decode(content, type=_Envelope)
            if envelope.version > self.format_version:
                raise self._error(f"a newer release wrote it, in format {envelope.version}. Run that release")
            return msgspec.json.decode(envelope.state, type=self.kind)
        except (msgspec.DecodeError, RecursionError) as cause:
            raise self._error(f"it is damaged ({cause}). {self.if_damaged}") from None

    def _error(self, problem: str) -> StoreError:
        return StoreError(f"{self._store.location}: {problem.rstrip('.')}.")
