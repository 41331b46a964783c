"""Reads a large batch in parts, so that requests can pass between them.

msgspec reads only whole messages, and SGLang joins all that a step stores or evicts into one event. So a large batch is
walked with msgpack's streaming reader, and a long event becomes several.
"""

from collections.abc import Generator, Iterator
from io import BytesIO
from itertools import islice
from typing import Any

import msgpack
import msgspec

from epp.kv_events.decoding import LONG_ARRAY, MAX_EVENTS, OLD_FIELDS, Batch, Event, Unreadable, read_batch

WHOLE_BYTES = 512 * 2**10  # A batch up to this size is read in one go, which is several times cheaper.
# Each of these takes about 2 ms.
PART_BYTES = 128 * 2**10
PART_EVENTS = 256
PART_ITEMS = 8192

_MAPS = frozenset([*range(0x80, 0x90), 0xDE, 0xDF])
_UNREADABLE = (msgpack.UnpackException, msgspec.ValidationError, ValueError, TypeError, IndexError)


def read_parts(payload: bytes) -> Iterator[Batch]:
    """Raises Unreadable. Some parts may be empty, and only the last has the rank."""
    if len(payload) <= WHOLE_BYTES:
        yield read_batch(payload)
    else:
        yield from walk(payload)


def walk(payload: bytes, part_items: int = PART_ITEMS) -> Iterator[Batch]:
    try:
        yield from _Walk(payload, part_items).parts()
    except _UNREADABLE as cause:
        raise Unreadable(str(cause)[:200] or type(cause).__name__) from None


class _Walk:
    def __init__(self, payload: bytes, part_items: int) -> None:
        self._payload = payload
        self._part_items = part_items
        # The limits are for values within a field. Without them a header alone could claim gigabytes.
        self._reader = msgpack.Unpacker(BytesIO(payload), max_array_len=PART_ITEMS, max_map_len=PART_ITEMS)

    def parts(self) -> Iterator[Batch]:
        reader = self._reader
        has_rank = reader.read_array_header() > 2
        time_s = msgspec.convert(reader.unpack(), float)
        events: list[Event] = []
        start = 0
        for event in self._events():
            if event:
                events.append(event)
            if not event or len(events) == PART_EVENTS or reader.tell() - start > PART_BYTES:
                yield Batch(time_s, events)
                events = []
                start = reader.tell()
        yield Batch(time_s, events, msgspec.convert(reader.unpack(), int | None) if has_rank else None)

    def _events(self) -> Iterator[Event | None]:
        """None ends a part."""
        if (count := self._reader.read_array_header()) > MAX_EVENTS:
            raise ValueError(f"it has more than {MAX_EVENTS} events")
        for _ in range(count):
            fields: dict[str, Any] = {}
            hashes: list[list[Any]] = []
            for name in self._field_names(fields):
                if self._next_byte() in LONG_ARRAY:
                    yield from self._long_array(hashes if name == "block_hashes" else None)
                elif name in Event.__struct_fields__:
                    fields[name] = self._reader.unpack()
                else:
                    self._reader.skip()
            hashes.reverse()
            if hashes:
                fields["block_hashes"] = hashes.pop()
            yield (event := msgspec.convert(fields, Event))
            while hashes:
                yield None
                rest = {"block_hashes": hashes.pop(), "parent_block_hash": event.block_hashes[-1], "continues": True}
                yield (event := msgspec.convert(fields | rest, Event))

    def _field_names(self, fields: dict[str, Any]) -> Iterator[str | None]:
        """Each is given just before its value is read into `fields`."""
        is_map = self._next_byte() in _MAPS
        count = self._reader.read_map_header() if is_map else self._reader.read_array_header()
        if count > PART_EVENTS:
            raise ValueError(f"an event has {count} fields")
        for place in range(count):
            if is_map:
                yield self._reader.unpack()
            else:
                names = OLD_FIELDS.get(fields.get("type", ""), ("type",))
                yield names[place] if place < len(names) else None

    def _long_array(self, kept: list[list[Any]] | None) -> Generator[None]:
        left = self._reader.read_array_header()
        while left:
            if not (items := list(islice(self._reader, min(left, self._part_items)))):
                raise ValueError("it ends within a list")
            if kept is not None:
                kept.append(items)
            if left := left - len(items):
                yield None

    def _next_byte(self) -> int:
        return self._payload[int(self._reader.tell())]
