"""Writes records as JSON Lines from a thread of its own. The event loop only ever appends to a bounded queue."""

import logging
import os
import re
import stat
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from io import FileIO
from pathlib import Path

import msgspec

from epp.common.drainer import Drainer
from epp.config.capture import Buffer, Rotation

MAX_QUEUED_BYTES = 32 * 2**20
_WRITE_BYTES = 2**20  # Encoded records are written once about this much has gathered.
_OUR_FILES = re.compile(r"\d{8}T\d{12}Z-\d+\.jsonl")

log = logging.getLogger(__name__)
_encode_into = msgspec.json.Encoder().encode_into


@dataclass(frozen=True)
class Destination:
    folder: Path
    buffer: Buffer
    rotation: Rotation


def make_private(folder: Path) -> None:
    folder.parent.mkdir(0o700, parents=True, exist_ok=True)
    folder.mkdir(0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
        raise PermissionError(0, "It is a link, or belongs to another user")
    if found.st_mode & 0o077:
        folder.chmod(0o700)


def _create_private(path: Path) -> FileIO:
    return FileIO(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600))


class Writer:
    def __init__(
        self,
        destination: Destination,
        create_file: Callable[[Path], FileIO] = _create_private,
        max_queued_bytes: int = MAX_QUEUED_BYTES,
    ) -> None:
        self._max_queued_bytes = max_queued_bytes
        self.destination = destination
        self._create_file = create_file
        self.written = 0
        self.dropped = Counter({"buffer_full": 0, "write_failed": 0})
        self._queue: deque[tuple[Callable[[], object], int]] = deque()
        # Only the event loop adds to the first and only the thread to the second, so neither needs a lock.
        self._bytes_put = 0
        self._bytes_taken = 0
        self._file: FileIO | None = None
        self._file_path = Path()
        self._thread = Drainer(
            "capture", self._queue, self._flush, lambda: self.destination.buffer.flush_interval_seconds
        )
        self._thread.start()

    def put(self, record: Callable[[], object], size_bytes: int) -> None:
        """`record` is called, and its result encoded, in the writer's thread."""
        queued_bytes = self._bytes_put - self._bytes_taken + size_bytes
        if queued_bytes > self._max_queued_bytes:
            self.count_dropped()
            return
        self._bytes_put += size_bytes
        self._queue.append((record, size_bytes))
        if len(self._queue) >= self.destination.buffer.batch_size or queued_bytes > self._max_queued_bytes / 8:
            self._thread.wake()

    def count_dropped(self) -> None:
        """For a record that a full buffer had no room for."""
        self.dropped["buffer_full"] += 1

    def redirect(self, destination: Destination) -> None:
        if destination != self.destination:
            self.destination = destination
            self._thread.wake()

    def close(self, timeout_s: float) -> None:
        if not self._thread.stop(timeout_s, self._close_file):
            log.error("Gave up on %s, with %d captured records unwritten", self.destination.folder, len(self._queue))

    def _flush(self) -> None:
        lines = bytearray()
        count = 0
        for left in reversed(range(len(self._queue))):
            record, size_bytes = self._queue.popleft()
            _encode_into(record(), lines, len(lines))
            lines += b"\n"
            count += 1
            self._bytes_taken += size_bytes
            if not left or len(lines) >= min(_WRITE_BYTES, self.destination.rotation.max_file_bytes):
                self._write(lines, count)
                lines = bytearray()
                count = 0

    def _write(self, lines: bytearray, count: int) -> None:
        try:
            file = self._file_with_room(len(lines), self.destination)
            whole_bytes = file.tell()
            try:
                while lines:
                    del lines[: file.write(lines)]
            except OSError:
                file.truncate(file.seek(whole_bytes))  # Half a line would spoil the next one too.
                raise
        except OSError as cause:
            self.dropped["write_failed"] += count
            log.error("Dropping captured records: cannot write to %s: %s", self.destination.folder, cause.strerror)
        else:
            self.written += count

    def _file_with_room(self, size_bytes: int, destination: Destination) -> FileIO:
        file = self._file
        folder = destination.folder
        rotation = destination.rotation
        # Someone may have shipped the file elsewhere, or deleted it.
        in_place = file and self._file_path.parent == folder and self._file_path.exists()
        if file and in_place and (not file.tell() or file.tell() + size_bytes <= rotation.max_file_bytes):
            return file
        self._close_file()
        make_private(folder)
        _delete_oldest(folder, keep_bytes=rotation.max_total_bytes - rotation.max_file_bytes)
        # Always a new file: an earlier process may have left half a line at the end of its own.
        self._file_path = folder / f"{datetime.now(UTC):%Y%m%dT%H%M%S%f}Z-{os.getpid()}.jsonl"
        self._file = self._create_file(self._file_path)
        return self._file

    def _close_file(self) -> None:
        file = self._file
        self._file = None
        if file:
            with suppress(OSError), file:
                os.fsync(file.fileno())


def _delete_oldest(folder: Path, keep_bytes: int) -> None:
    for path in sorted((path for path in folder.iterdir() if _OUR_FILES.fullmatch(path.name)), reverse=True):
        with suppress(FileNotFoundError):
            if (keep_bytes := keep_bytes - path.stat().st_size) < 0:
                path.unlink()
