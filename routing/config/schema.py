"""The base of every settings block, and the units that settings are written in."""

import re
from typing import Annotated, Any, Self

import msgspec


def matching(pattern: str, allowed: str) -> msgspec.Meta:
    """`allowed` says it in words, for errors and editors."""
    # Python's `$` lets a last newline through, and the JSON Schema's dialect has no `\Z`.
    return msgspec.Meta(pattern=rf"^{pattern}$(?!\n)", description=allowed)


HeaderName = Annotated[str, matching("[A-Za-z0-9_-]+", "a header name of letters, digits, `_` and `-`")]
Name = Annotated[str, msgspec.Meta(min_length=1)]
Count = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[int, msgspec.Meta(ge=1)]
Weight = Annotated[float, msgspec.Meta(ge=0, le=1e9)]

_NUMBER = r"(\d+\.?\d*|\.\d+)"
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_DURATION_PART = _NUMBER + f"({'|'.join(_SECONDS)})"
_BYTES = {"": 1, "k": 10**3, "M": 10**6, "G": 10**9, "T": 10**12, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}


class Settings(msgspec.Struct, rename="camel", forbid_unknown_fields=True, frozen=True):
    """Subclasses check what types cannot in `__post_init__`, by raising ValueError with the cause and the fix."""


class Duration(float):
    """Seconds, written as a plain number or in Go's syntax: 50ms, 1m30s."""

    @classmethod
    def parse(cls, written: object) -> Self:
        text = str(written).strip()
        if re.fullmatch(_NUMBER, text):
            return cls(text)
        if not re.fullmatch(f"({_DURATION_PART})+", text):
            raise ValueError(f"{written!r} is not a duration. Write it like 500ms, 30s or 1h15m")
        return cls(sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_DURATION_PART, text)))


class Quantity(int):
    """A count of bytes or requests, written as Kubernetes does: 4096, 1k, 64Mi."""

    @classmethod
    def parse(cls, written: object) -> Self:
        match = re.fullmatch(_NUMBER + r"(\w*)", str(written).strip())
        if not match or match[2] not in _BYTES:
            raise ValueError(f"{written!r} is not a quantity. Write it like 4096, 500k, 64Mi or 1Gi")
        return cls(float(match[1]) * _BYTES[match[2]])


def from_plain(data: object, kind: type[Any]) -> Any:
    """Settings from parsed YAML or JSON. Quoted numbers count as numbers."""
    return msgspec.convert(data, kind, strict=False, dec_hook=lambda unit, written: unit.parse(written))


def to_plain(settings: object) -> Any:
    return msgspec.to_builtins(
        settings,
        enc_hook=lambda value: f"{value:f}".rstrip("0").rstrip(".") + "s" if type(value) is Duration else +value,
    )
