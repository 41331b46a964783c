"""Finds a few series in a page of Prometheus text. Parsing all of vLLM's page would cost a hundred times as much."""

import math
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

MAX_SERIES = 1024  # Of one metric, and of those whose names begin like it.

_SELECTOR = re.compile(r"\s*([A-Za-z_:][\w:]*)\s*(?:\{(.*)\})?\s*", re.ASCII)
_WANTED_LABEL = re.compile(r'\s*(\w+)\s*=\s*"?([^"=]*?)"?\s*')
_AFTER_NAME = re.compile(rb"(?:\{(.*)\}[ \t]*|[ \t]+)(\S+)")


class Sample(NamedTuple):
    labels: bytes  # As on the page.
    value: float

    def label(self, name: str) -> str:
        found = _label_pattern(name).match(self.labels)
        return found[1].decode(errors="replace") if found else ""


@dataclass(frozen=True, slots=True)
class Selector:
    line_start: bytes
    labels: tuple[tuple[str, str], ...]

    @staticmethod
    @lru_cache(maxsize=1024)
    def parse(written: str) -> "Selector":
        whole = _SELECTOR.fullmatch(written)
        labels = [_WANTED_LABEL.fullmatch(pair) for pair in whole[2].split(",")] if whole and whole[2] else []
        if not whole or not all(labels):
            raise ValueError(f"{written!r} is not a metric. Write it like queue_depth or requests{{state=waiting}}")
        return Selector(f"\n{whole[1]}".encode(), tuple((pair[1], pair[2]) for pair in labels if pair))


class MetricsPage:
    def __init__(self, text: bytes) -> None:
        self._text = b"\n" + text

    def samples(self, written: str | None) -> list[Sample]:
        """Leaves out values that no count or ratio can have, such as NaN."""
        if not written:
            return []
        selector, text = Selector.parse(written), self._text
        samples, at = [], len(text)
        for _ in range(MAX_SERIES):
            if (at := text.rfind(selector.line_start, 0, at)) < 0:
                break
            if rest := _AFTER_NAME.match(text, at + len(selector.line_start)):
                sample = Sample(rest[1] or b"", _number(rest[2]))
                if 0 <= sample.value < 2**63 and all(sample.label(name) == value for name, value in selector.labels):
                    samples.append(sample)
        return samples

    def largest(self, written: str | None) -> Sample:
        """Of all of a metric's series, however many. Only values are read, so its selector's labels do not count."""
        start = Selector.parse(written).line_start if written else b""
        if not start or (at := self._text.find(start)) < 0:
            return Sample(b"", 0)
        series = re.compile(re.escape(start) + _AFTER_NAME.pattern).findall(self._text, at)
        labels, value = max(series, key=lambda found: _number(found[1]), default=(b"", b"0"))
        return Sample(labels, _number(value))


def _number(text: bytes) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


@lru_cache(maxsize=1024)
def _label_pattern(name: str) -> re.Pattern[bytes]:
    # Whole labels are skipped, so that text inside a value is never taken for a name.
    return re.compile(rb'(?:[^"]*+"(?:[^"\\]|\\.)*+", ?)*?%b="((?:[^"\\]|\\.)*+)"' % re.escape(name.encode()))
