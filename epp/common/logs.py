"""Structured logs that never block routing: repeats are rate-limited, and lines are dropped while stderr is stalled."""

import json
import logging
import os
import queue
import sys
import threading
import traceback
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from logging.handlers import QueueHandler, QueueListener

LINES_PER_WINDOW = 10  # From one place in the code.
WINDOW_S = 30.0
MAX_WAITING_LINES = 1000
MAX_MESSAGE_CHARACTERS = 4000
FLUSH_S = 1.0

_STANDARD_FIELDS = {*logging.makeLogRecord({}).__dict__, "message", "color_message"}
_STDERR = 2


def set_up_logging(level_name: str = "info", log_format: str | None = None) -> None:
    """`log_format` is `json` or `text`. By default it is text on a terminal, and JSON elsewhere."""
    level = logging.getLevelNamesMapping()[level_name.upper()]
    as_json = log_format == "json" if log_format else not sys.stderr.isatty()
    handler = _BoundedQueueHandler()
    handler.addFilter(RepeatLimit())
    handler.setFormatter(JsonLines() if as_json else TextLines())
    logging.basicConfig(level=level, handlers=[handler], force=True)
    logging.captureWarnings(True)
    # These log every request, and at debug level its headers.
    for library in "httpx", "httpx2", "httpcore", "httpcore2", "hpack", "h2", "grpc", "uvicorn":
        logging.getLogger(library).setLevel(max(level, logging.WARNING))


def printable(text: str) -> str:
    """Text from outside, with whatever could start a line or steer a terminal escaped."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


@dataclass(slots=True)
class _Window:
    opened_at_s: float
    lines: int = 0


class RepeatLimit(logging.Filter):
    def __init__(self) -> None:
        self._windows: dict[tuple[str, int], _Window] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        place = record.pathname, record.lineno
        window = self._windows.get(place)
        if window is None or not 0 <= record.created - window.opened_at_s < WINDOW_S:
            if window and window.lines > LINES_PER_WINDOW:
                record.repeats_left_out = window.lines - LINES_PER_WINDOW
            window = _Window(record.created)
            self._windows[place] = window
        window.lines += 1
        return window.lines <= LINES_PER_WINDOW


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "logger": record.name, "message": _message(record)}
        if trace := _trace(record):
            line["trace"] = trace
        return json.dumps(line | _fields(record), default=str)


class TextLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        words = [_message(record), *(f"{name}={value}" for name, value in _fields(record).items())]
        line = f"{self.formatTime(record, '%H:%M:%S')} {record.levelname.lower():7} {printable(' '.join(words))}"
        return "\n".join(filter(None, [line, _trace(record)]))


def _message(record: logging.LogRecord) -> str:
    message = record.getMessage()[:MAX_MESSAGE_CHARACTERS]
    # The rest of asyncio's message quotes the failed call's arguments and exception, which may hold a prompt.
    return message.partition("\n")[0].partition("(")[0] if record.name == "asyncio" else message


def _fields(record: logging.LogRecord) -> dict[str, object]:
    return {name: value for name, value in record.__dict__.items() if name not in _STANDARD_FIELDS}


def _trace(record: logging.LogRecord) -> str:
    return _describe(error) if record.exc_info and (error := record.exc_info[1]) else ""


def _describe(error: BaseException) -> str:
    """Where an exception came from, and its type. Its text may quote a prompt, so only the system's is kept."""
    cause = f": {error.strerror}" if isinstance(error, OSError) and error.strerror else ""
    trace = "".join(traceback.format_tb(error.__traceback__)) + type(error).__name__ + cause
    # A task group's own trace says only that one of its tasks failed.
    return f"{trace}\n{_describe(error.exceptions[0])}" if isinstance(error, BaseExceptionGroup) else trace


class _BoundedQueueHandler(QueueHandler):
    """Formats each record in the caller's thread. The first line after a gap says how many were dropped."""

    def __init__(self) -> None:
        self._records: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
        super().__init__(self._records)
        self._lost = 0
        self._listener = _StderrListener(self._records)
        self._listener.start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._records.qsize() >= MAX_WAITING_LINES:
            self._lost += 1
            return
        if self._lost:
            record.lines_lost = self._lost
            self._lost = 0
        super().emit(record)

    def close(self) -> None:
        # Not the listener's `stop`, which waits without limit.
        self._listener.enqueue_sentinel()
        self._listener.drained.wait(FLUSH_S)
        super().close()


class _StderrListener(QueueListener):
    def __init__(self, records: queue.SimpleQueue[logging.LogRecord]) -> None:
        super().__init__(records)
        self.drained = threading.Event()

    def dequeue(self, block: bool) -> logging.LogRecord:
        record = super().dequeue(block)
        if not record:  # The sentinel.
            self.drained.set()
        return record

    def handle(self, record: logging.LogRecord) -> None:
        # Not a StreamHandler: a stalled write would hold its lock and sys.stderr's, and exiting needs both.
        unwritten = f"{record.message}\n".encode(errors="replace")
        with suppress(OSError):
            while unwritten:
                unwritten = unwritten[os.write(_STDERR, unwritten) :]
