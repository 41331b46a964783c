"""A file that is read again when it changes. A bad version is logged, and the last good one stays in force."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Generic, TypeVar

from epp.common.errors import ConfigError
from epp.config.documents import read_file

# Comparing contents sees edits, renames and a ConfigMap's symlink swap alike, on any file system.
POLL_S = 0.3

T = TypeVar("T")
log = logging.getLogger(__name__)


class WatchedFile(Generic[T]):
    def __init__(self, path: Path, parse: Callable[[bytes], T], if_bad: T | None = None) -> None:
        """Reads the file now, and raises ConfigError if it is bad. `if_bad` stands in for a later bad version."""
        self.path = path
        self._parse = parse
        self._if_bad = if_bad
        self._content: bytes | None = read_file(path)
        self.value = parse(self._content)

    async def changes(self, poll_s: float = POLL_S) -> AsyncIterator[T]:
        previous = self._content
        while True:
            await asyncio.sleep(poll_s)
            content = await asyncio.to_thread(self._read)
            # Only what has stood for a whole poll counts: half a file can be valid, and mean something else.
            settled, previous = content == previous, content
            if not settled or content == self._content:
                continue
            self._content = content
            try:
                self.value = await asyncio.to_thread(lambda: self._parse(self._content or read_file(self.path)))
            except Exception as cause:  # Not even an edit that its reader did not foresee may end the picker.
                foreseen = isinstance(cause, ConfigError)
                problem = cause if foreseen else f"{self.path} cannot be read."
                if self._if_bad is None:
                    log.error("Keeping the last good version. %s", problem, exc_info=not foreseen)
                    continue
                log.error("Nothing in this file counts until it is mended. %s", problem, exc_info=not foreseen)
                self.value = self._if_bad
            else:
                log.info("Reloaded %s", self.path)
            yield self.value

    def _read(self) -> bytes | None:
        try:
            return read_file(self.path)
        except ConfigError:
            return None
