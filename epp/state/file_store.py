"""A document in a file, which is whole and on the disk at every moment. Processes may share one."""

import asyncio
import fcntl
import hashlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from epp.common.files import TEXT_ENCODING, replace_file
from epp.state.store import Stored, StoreError

T = TypeVar("T")


def state_home() -> Path:
    """Where the default state folders are."""
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
    return Path(home, "inference-picker")


def default_state_dir(config_file: Path | None, grpc_port: int) -> Path:
    """A picker is known by its configuration file, or else by its port, so that two never read each other's state."""
    # The file's own link is not followed: a ConfigMap's points somewhere new after each edit.
    picker = config_file.parent.resolve() / config_file.name if config_file else f"port {grpc_port}"
    return state_home() / _digest(os.fsencode(picker))


class FileStore:
    def __init__(self, folder: Path, name: str, kind: str = "rollout") -> None:
        self._path = folder / f"{kind}-{name}.json"
        self.location = str(self._path)
        self._thread = ThreadPoolExecutor(1)  # Its own, so that a disk that hangs holds up nothing else.

    async def load(self) -> Stored | None:
        return await self._off_the_loop(self._read)

    async def save(self, content: str, replaces: str | None) -> bool:
        return await self._off_the_loop(lambda: self._swap(content, replaces))

    async def _off_the_loop(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        except OSError as cause:
            raise StoreError(f"{cause.strerror}. Give --state-dir a folder that the picker can write") from cause

    def _read(self) -> Stored | None:
        try:
            content = self._path.read_bytes()
        except FileNotFoundError:
            return None
        return Stored(content.decode(TEXT_ENCODING, errors="replace"), _digest(content))

    def _swap(self, content: str, replaces: str | None) -> bool:
        self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with self._path.with_suffix(".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            stored = self._read()
            if (stored and stored.version) != replaces:
                return False
            replace_file(self._path, content.encode())
            return True


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
