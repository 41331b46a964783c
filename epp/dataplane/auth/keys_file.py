"""The file that `apiKeysFile` names. While it cannot be read, every key is refused."""

import asyncio
import logging
from functools import partial
from pathlib import Path
from typing import Literal

from epp.config.documents import ConfigError, read_document
from epp.config.watched_file import WatchedFile
from epp.dataplane.auth.keys import ApiKey, Keyring
from epp.dataplane.extproc.context import Context
from routing.config.schema import Settings

_NO_KEYS = Keyring(())

log = logging.getLogger(__name__)


class KeysFile(Settings, frozen=True):
    version: Literal[1]
    keys: tuple[ApiKey, ...] = ()

    def __post_init__(self) -> None:
        for field in "name", "sha256":
            if len({getattr(key, field) for key in self.keys}) < len(self.keys):
                raise ValueError(f"two keys have the same `{field}`; keep one")


def parse_keys(source: str, content: bytes) -> tuple[ApiKey, ...]:
    document = read_document(content, source)
    keys = document.convert(KeysFile).keys
    for index in range(len(keys)):
        document.refuse_blank(("keys", index, "models"), "List some, or remove the line to allow every model")
    return keys


class KeyFollower:
    """Keeps the context's keyring as the configuration and the file say."""

    def __init__(self, context: Context) -> None:
        """Raises ConfigError if the file is bad."""
        self.required = False  # Then a configuration that stops naming a file shuts everyone out, not in.
        self._context = context
        self._path = context.config.api_keys_file
        self._file = _watch(self._path) if self._path else None
        self._following: asyncio.Task[None] | None = None
        self._renamed = asyncio.Event()
        context.keyring = Keyring(self._file.value) if self._file else None

    def follow_config(self, fleet_is_current: bool) -> None:
        """Keys that a reload brings count at once. Those that it drops stay while what they guarded serves on."""
        path = self._context.config.api_keys_file
        if path != self._path and (path or fleet_is_current):
            self._path, self._file = path, None
            self._context.keyring = _NO_KEYS if self._path or self.required else None
            if self.required and not self._path:
                log.error("Refusing every request: beyond loopback, `apiKeysFile` or --allow-anonymous is needed")
            if self._following:
                self._following.cancel()
            self._renamed.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._renamed.clear()
                self._following = tasks.create_task(self._follow())
                await self._renamed.wait()

    async def _follow(self) -> None:
        if not self._path:
            return
        while not self._file:
            try:
                self._file = await asyncio.to_thread(_watch, self._path)
            except ConfigError as cause:
                log.error("Refusing every key. %s", cause)
                await asyncio.sleep(1)
        self._context.keyring = Keyring(self._file.value)
        async for keys in self._file.changes():
            self._context.keyring = Keyring(keys)


def _watch(path: str) -> WatchedFile[tuple[ApiKey, ...]]:
    # The edit that broke the file may have been meant to revoke a key.
    return WatchedFile(Path(path), partial(parse_keys, path), if_bad=())
