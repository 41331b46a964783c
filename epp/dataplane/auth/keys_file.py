"""The file that `apiKeysFile` names. While it cannot be read, every key is refused."""

import asyncio
import logging
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from epp.common.errors import ConfigError
from epp.common.problems import ProblemLatch
from epp.config.documents import read_document
from epp.config.watched_file import WatchedFile
from epp.dataplane.auth.keys import ApiKey, Authenticator, Keyring, implied_secret
from routing.config.schema import Settings, matching

_NO_KEYS = Keyring(())

log = logging.getLogger(__name__)


class KeysFile(Settings, frozen=True, omit_defaults=True):
    version: Literal[1]
    keys: tuple[ApiKey, ...] = ()
    salt_secret: Annotated[str, matching("[0-9a-f]{64}", "64 lower-case hex digits, chosen at random")] | None = None

    def __post_init__(self) -> None:
        for field in "name", "sha256":
            if len({getattr(key, field) for key in self.keys}) < len(self.keys):
                raise ValueError(f"two keys have the same `{field}`; keep one")


def parse_keys_file(source: str, content: bytes) -> KeysFile:
    document = read_document(content, source)
    file = document.convert(KeysFile)
    for index in range(len(file.keys)):
        document.refuse_blank(("keys", index, "models"), "List some, or remove the line to allow every model")
    return file


def parse_keys(source: str, content: bytes) -> tuple[ApiKey, ...]:
    return parse_keys_file(source, content).keys


def _keyring(file: KeysFile) -> Keyring:
    return Keyring(file.keys, file.salt_secret)


class KeyFollower:
    """Keeps an authenticator's keys as the configuration and the file say."""

    def __init__(self, authenticator: Authenticator, path: str | None, required: bool = False) -> None:
        """Raises ConfigError if the file is bad. With `required`, naming no file later on admits nobody."""
        self._authenticator = authenticator
        self._required = required
        self._path = path
        self._file = _watch(path) if path else None
        self._following: asyncio.Task[None] | None = None
        self._renamed = asyncio.Event()
        authenticator.use(_keyring(self._file.value) if self._file else None)

    def follow(self, path: str | None) -> None:
        """The earlier file's keys stop working at once, and the new file's start when it has been read."""
        if path == self._path:
            return
        self._path = path
        self._file = None
        self._authenticator.use(_NO_KEYS if path or self._required else None)
        if self._required and not path:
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
        problem = ProblemLatch()
        while not self._file:
            try:
                self._file = await asyncio.to_thread(_watch, self._path)
            except ConfigError as cause:
                if problem.update(str(cause)):
                    log.error("Refusing every key. %s", cause)
                await asyncio.sleep(1)
        self._authenticator.use(await asyncio.to_thread(_keyring, self._file.value))
        async for file in self._file.changes():
            self._authenticator.use(await asyncio.to_thread(_keyring, file))


def _watch(path: str) -> WatchedFile[KeysFile]:
    # The edit that broke the file may have been meant to revoke a key.
    return WatchedFile(Path(path), partial(parse_keys_file, path), if_bad=KeysFile(1), while_growing=_still_listed)


def _still_listed(in_force: KeysFile, so_far: KeysFile) -> KeysFile:
    """A file that may be unfinished can revoke a key. It cannot grant one, whose `models` may be yet to come."""
    listed = set(so_far.keys)
    secret = in_force.salt_secret or implied_secret(in_force.keys)
    return KeysFile(1, tuple(key for key in in_force.keys if key in listed), secret)
