"""Finds a few series in a page of Prometheus text. Parsing all of vLLM's page would cost a hundred times as much.

The format allows blanks and tabs around any token, and quoted names. A quoted metric name goes inside the braces.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

MAX_SERIES = 1024  # Of one metric.

_SELECTOR = re.compile(r"\s*(?P<name>[\w:./-]+)\s*(?:\{(?P<labels>.*)\})?\s*")
_WANTED_LABEL = re.compile(r'\s*(?P<name>[\w./-]+)\s*=\s*"?(?P<value>[^"=]*?)"?\s*')
_STRING_CONTENT = r'[^"\\\n]*+(?:\\.[^"\\\n]*+)*+'
# Skips whole labels, so that text inside a label's value is never taken for a name.
_EARLIER_LABELS = rf'(?:(?:[^",\n]++|"{_STRING_CONTENT}")*+,)*?[ \t]*+'
_ESCAPE = re.compile(r"\\(.)")


class Sample(NamedTuple):
    labels: bytes  # As on the page.
    value: float

    def label(self, name: str) -> str:
        found = _label_pattern(name).match(self.labels)
        return _unescaped(found[1].decode(errors="replace")) if found else ""


@dataclass(frozen=True, slots=True)
class Selector:
    name: str
    labels: tuple[tuple[str, str], ...]

    @staticmethod
    @lru_cache(maxsize=1024)
    def parse(written: str) -> "Selector":
        whole = _SELECTOR.fullmatch(written)
        pairs = whole["labels"].split(",") if whole and whole["labels"] else []
        labels = [_WANTED_LABEL.fullmatch(pair) for pair in pairs]
        if not whole or not all(labels):
            raise ValueError(f"{written!r} is not a metric. Write it like queue_depth or requests{{state=waiting}}")
        return Selector(whole["name"], tuple((label["name"], label["value"]) for label in labels if label))


class MetricsPage:
    def __init__(self, text: bytes) -> None:
        self._text = b"\n" + text + b"\n"
        self._samples: dict[str, list[Sample]] = {}
        self._groups: dict[tuple[str | None, str], dict[str, list[Sample]]] = {}

    def samples(self, written: str | None) -> list[Sample]:
        """Leaves out values that no count or ratio can have, such as NaN."""
        if not written:
            return []
        if written in self._samples:
            return self._samples[written]
        selector = Selector.parse(written)
        samples = self._samples[written] = []
        for line in islice(self._lines(selector.name), MAX_SERIES):
            sample = Sample(line["labels"] or b"", _value(line))
            if sample.value >= 0 and all(sample.label(name) == value for name, value in selector.labels):
                samples.append(sample)
        return samples

    def grouped(self, written: str | None, label: str) -> dict[str, list[Sample]]:
        """By the label's value."""
        if (written, label) not in self._groups:
            groups = self._groups[written, label] = {}
            for sample in self.samples(written):
                groups.setdefault(sample.label(label), []).append(sample)
        return self._groups[written, label]

    def largest(self, written: str | None) -> Sample:
        """The series with the largest value. To be cheap with no MAX_SERIES, it ignores the selector's labels."""
        line = max(self._lines(Selector.parse(written).name), key=_value, default=None) if written else None
        return Sample(line["labels"] or b"", _value(line)) if line else Sample(b"", 0)

    def _lines(self, metric: str) -> Iterator[re.Match[bytes]]:
        """A plain search is much quicker than the pattern, so it first narrows the page to where the name occurs."""
        text = self._text
        name = metric.encode()
        if (last := text.rfind(name)) < 0:
            return iter(())
        start = text.rfind(b"\n", 0, text.find(name))
        end = text.find(b"\n", last)
        return _line_pattern(metric).finditer(text, start, end)


def keeping_largest(stretch: bytes, written: str) -> bytes:
    """Any part of a page, less the metric's whole lines but the one with the largest value."""
    metric = Selector.parse(written).name
    if metric.encode() not in stretch:
        return stretch
    lines = list(_line_pattern(metric).finditer(stretch, 0, stretch.rfind(b"\n")))
    largest = max(lines, key=_value, default=None)
    kept = []
    start = 0
    for line in lines:
        if line is not largest:
            kept.append(stretch[start : line.start()])
            start = stretch.index(b"\n", line.end())
    return b"".join(kept) + stretch[start:]


def _value(line: re.Match[bytes]) -> float:
    """Negative if the value cannot be a count or a ratio."""
    try:
        value = float(line["value"])
    except ValueError:
        return -1
    return value if value < 2**63 else -1


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda escape: "\n" if escape[1] == "n" else escape[1], text)


@lru_cache(maxsize=1024)
def _line_pattern(metric: str) -> re.Pattern[bytes]:
    name = re.escape(metric)
    plain = rf"{name}(?=[ \t{{])"
    quoted = rf'(?=\{{{_EARLIER_LABELS}"{name}"[ \t]*[,}}])'
    labels_and_value = r"[ \t]*+(?:\{(?P<labels>.*)\})?+[ \t]*+(?P<value>\S+)"
    return re.compile(rf"\n[ \t]*+(?:{plain}|{quoted}){labels_and_value}".encode())


@lru_cache(maxsize=1024)
def _label_pattern(label: str) -> re.Pattern[bytes]:
    return re.compile(rf'{_EARLIER_LABELS}"?{re.escape(label)}"?[ \t]*=[ \t]*"({_STRING_CONTENT})"'.encode())
