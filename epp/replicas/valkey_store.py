"""A document in the store, so that replicas have one rollout, and one set of drains, between them."""

from typing import Any

from valkey import ValkeyError

from epp.config.store import Store
from epp.replicas.client import Client
from epp.state.store import Stored, StoreError

_COMPARE_AND_SWAP = """
if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[2])
return 1
"""


class ValkeyStore:
    def __init__(self, client: Client, store: Store, name: str, kind: str = "rollout") -> None:
        self._client = client
        self._key = f"epp:{store.group}:{kind}:{name}"
        self.location = f"key {self._key} at {store.url}"

    async def load(self) -> Stored | None:
        content = await self._call("GET", self._key)
        if content is None:
            return None
        text = content.decode(errors="replace")
        return Stored(text, version=text)  # It is small, so it serves as its own version.

    async def save(self, content: str, replaces: str | None) -> bool:
        return bool(await self._call("EVAL", _COMPARE_AND_SWAP, 1, self._key, replaces or "", content))

    async def _call(self, *command: str | int) -> Any:
        try:
            return await self._client.execute_command(*command)
        except ValkeyError as cause:
            raise StoreError(str(cause)) from None
