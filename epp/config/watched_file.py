"""A file that is read again when it changes. A bad version is logged, and the last good one stays in force.

Half a file can be valid and mean something else, so a version normally counts once it has stood for SETTLE_S. A file
that is edited more often than that never settles. Every WINDOW_S, the version that stood longest then counts, leaving
out any that the next one merely continues: that is what a writer in mid-file looks like.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Generic, TypeVar

from epp.common.errors import ConfigError
from epp.config.documents import read_file

# Comparing contents sees edits, renames and a ConfigMap's symlink swap alike, on any file system.
POLL_S = 0.3
SAMPLE_S = 0.02  # While the file is changing.
SETTLE_S = 0.3
WINDOW_S = 0.5  # An edit counts by the end of the window after its own: within a second.

T = TypeVar("T")
log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Version:
    content: bytes | str  # Text says why the file could not be read.
    inode: int = 0
    written_at_ns: int = 0
    stood_s: float = 0.0

    def looks_whole_beside(self, successor: "_Version") -> bool:
        if not isinstance(self.content, bytes) or not self.content:
            return False
        is_same_file = self.inode == successor.inode and isinstance(successor.content, bytes)
        is_continued = successor.content != self.content and successor.content[: len(self.content)] == self.content
        return not (is_same_file and is_continued)


class WatchedFile(Generic[T]):
    def __init__(
        self,
        path: Path,
        parse: Callable[[bytes], T],
        if_bad: T | None = None,
        while_growing: Callable[[T, T], T] | None = None,
    ) -> None:
        """Reads the file now, and raises ConfigError if it is bad. `if_bad` stands in for a later bad version.

        A file that only grows may be unfinished, so it does not count. `while_growing` can still act on it: given the
        value in force and that of the file so far, it returns the value to use meanwhile.
        """
        self.path = path
        self._parse = parse
        self._if_bad = if_bad
        self._while_growing = while_growing
        content = read_file(path)
        self.value = parse(content)
        self._content: bytes | str | None = content  # What `value` came from. None: an unfinished version.

    async def changes(self, poll_s: float = POLL_S) -> AsyncIterator[T]:
        while True:
            await asyncio.sleep(poll_s)
            while (latest := await asyncio.to_thread(self._read)).content != self._content:
                seen = await self._observe(latest)
                if whole := _whole_version(seen):
                    has_changed = whole.content != self._content and await self._take(whole)
                else:
                    has_changed = await self._take_unfinished(seen[-1])
                if has_changed:
                    yield self.value

    async def _observe(self, first: _Version) -> list[_Version]:
        """The versions seen in turn, until one settles or the window ends."""
        seen = [first]
        began_at_s = changed_at_s = time.monotonic()
        while seen[-1].stood_s < SETTLE_S and time.monotonic() < began_at_s + WINDOW_S:
            await asyncio.sleep(SAMPLE_S)
            now_s = time.monotonic()
            version = await asyncio.to_thread(self._read)
            # Equal samples are not enough: each may have caught a writer just after it emptied the file.
            if (version.content, version.written_at_ns) == (seen[-1].content, seen[-1].written_at_ns):
                seen[-1].stood_s = now_s - changed_at_s
            else:
                seen.append(version)
                changed_at_s = time.monotonic()
        return seen

    async def _take(self, version: _Version) -> bool:
        self._content = version.content
        try:
            self.value = await self._parsed(version)
        except Exception as cause:  # Not even an edit that its parser did not foresee may end the picker.
            return self._reject(cause)
        log.info("Reloaded %s", self.path)
        return True

    async def _take_unfinished(self, version: _Version) -> bool:
        if not self._while_growing:
            return False
        self._content = None
        try:
            self.value = await asyncio.to_thread(self._while_growing, self.value, await self._parsed(version))
        except Exception as cause:
            return self._reject(cause)
        return True

    async def _parsed(self, version: _Version) -> T:
        if isinstance(version.content, str):
            raise ConfigError(version.content)
        return await asyncio.to_thread(self._parse, version.content)

    def _reject(self, cause: Exception) -> bool:
        """Whether the value changed."""
        is_foreseen = isinstance(cause, ConfigError)
        problem = cause if is_foreseen else f"{self.path} cannot be read."
        if self._if_bad is None:
            log.error("Keeping the last good version. %s", problem, exc_info=not is_foreseen)
            return False
        log.error("Nothing in this file counts until it is mended. %s", problem, exc_info=not is_foreseen)
        self.value = self._if_bad
        return True

    def _read(self) -> _Version:
        try:
            content = read_file(self.path)
            status = self.path.stat()
            return _Version(content, status.st_ino, status.st_mtime_ns)
        except (ConfigError, OSError) as cause:
            return _Version(str(cause))


def _whole_version(seen: list[_Version]) -> _Version | None:
    if seen[-1].stood_s >= SETTLE_S:
        return seen[-1]
    whole = [version for version, successor in pairwise(seen) if version.looks_whole_beside(successor)]
    # Of versions that were each seen only once, the longest is the least likely to be a half.
    return max(whole, key=lambda version: (version.stood_s, len(version.content)), default=None)
