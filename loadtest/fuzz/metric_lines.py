"""The scraper's line finder against prometheus-client's full parser, and against what a page was written from."""

import json
import math
from random import Random
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from epp.engines.series import MetricsPage
from loadtest.fuzz.inputs import damaged

_NAMES = ["vllm:waiting", "vllm:waiting_total", "x_vllm:waiting"]
_LABELS = ["state", "old_state", "model"]
_VALUE_PARTS = ["a", "b", " ", ",", "}", "{", "=", "é", "#", "\\", '"', "\n", 'state="a"', ",state="]
_NUMBERS = ["0", "3.0", "1e3", "2.5E-1", "+4", "NaN", "+Inf", "-1"]


class _Series(NamedTuple):
    name: str
    labels: dict[str, str]
    number: str


def _series(rng: Random, label_names: list[str]) -> _Series:
    labels = {
        key: rng.choice(["a", "a", _NAMES[0], *["".join(rng.choices(_VALUE_PARTS, k=rng.randrange(4)))] * 2])
        for key in rng.sample(label_names, rng.randrange(4))
    }
    return _Series(rng.choice(_NAMES), labels, rng.choice(_NUMBERS))


def _quoted(text: str) -> str:
    """For the characters used here, the text format escapes as JSON does."""
    return json.dumps(text, ensure_ascii=False)


def _usual_line(series: _Series, rng: Random) -> str:
    labels = rng.choice([",", ", "]).join(f"{key}={_quoted(value)}" for key, value in series.labels.items())
    braces = "{" + labels + rng.choice(["", ","]) + "}" if labels else rng.choice(["", "{}"])
    return f"{series.name}{braces}{rng.choice([' ', '  '])}{series.number}"


def _unusual_line(series: _Series, rng: Random) -> str:
    """With blanks around any token, and quoted names. A quoted metric name stands among the labels."""
    members = [
        [key if key in _LABELS and rng.random() < 0.5 else _quoted(key), "=", _quoted(value)]
        for key, value in series.labels.items()
    ]
    if is_quoted := rng.random() < 0.5:
        members.insert(rng.randint(0, len(members)), [_quoted(series.name)])
    inside = [token for member in members for token in [*member, ","]][: rng.choice([-1, None])]
    braces = ["{", *inside, "}"] if inside or rng.random() < 0.5 else [rng.choice(" \t")]
    tokens = [*([] if is_quoted else [series.name]), *braces, series.number]
    return "".join(rng.choice(["", "", " ", "\t", " \t "]) + token for token in tokens)


def _page(lines: list[str], rng: Random) -> str:
    lines = [line + rng.choice(["", " 1700000000000"]) for line in lines]
    for name in rng.sample(_NAMES, rng.randrange(4)):
        lines.insert(rng.randint(0, len(lines)), rng.choice([f"# HELP {name} {name} 5", ""]))
    return "".join(f"{line}\n" for line in lines)


def _check(page: str, written: list[_Series], rng: Random) -> None:
    usable = [series for series in written if series.name == _NAMES[0] and 0 <= float(series.number) < math.inf]
    for selector, state in (_NAMES[0], None), (_NAMES[0] + "{state=a}", "a"):
        expected = [
            (float(s.number), s.labels.get("model", "")) for s in usable if state in (None, s.labels.get("state"))
        ]
        found = [(sample.value, sample.label("model")) for sample in MetricsPage(page.encode()).samples(selector)]
        assert found == expected, page
        assert all(sample.value >= 0 for sample in MetricsPage(damaged(page.encode(), rng)).samples(selector))


def metrics(rng: Random) -> None:
    page = _page([_usual_line(_series(rng, _LABELS), rng) for _ in range(rng.randrange(12))], rng)
    parsed = [sample for family in text_string_to_metric_families(page) for sample in family.samples]
    _check(page, [_Series(sample.name, sample.labels, str(sample.value)) for sample in parsed], rng)

    # prometheus-client does not read all that the format allows.
    written = [_series(rng, [*_LABELS, _NAMES[0]]) for _ in range(rng.randrange(12))]
    _check(_page([_unusual_line(series, rng) for series in written], rng), written, rng)
