"""Writes protobuf's length-delimited fields by hand. That is quicker than building replies as messages."""

from functools import lru_cache

# From the outermost message in. Each step is a tag, after any other fields that the same message has.
Path = tuple[bytes, ...]


def tag(field_number: int) -> bytes:
    return varint(field_number << 3 | 2)


def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def number_in(varint: bytes) -> int:
    number = 0
    for byte in reversed(varint):
        number = number << 7 | byte & 127
    return number


def nested(path: Path, value: bytes) -> bytes:
    return before(path, len(value)) + value


@lru_cache(maxsize=4096)
def before(path: Path, size: int) -> bytes:
    """What precedes a value of that size, at the end of nested fields."""
    prefix = b""
    for step in reversed(path):
        prefix = step + varint(len(prefix) + size) + prefix
    return prefix
