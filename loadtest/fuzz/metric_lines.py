"""The scraper's line finder against prometheus-client's full parser."""

from random import Random

from prometheus_client.parser import text_string_to_metric_families

from epp.scrape.series import MetricsPage
from loadtest.fuzz.inputs import damaged

_NAMES = ["vllm:waiting", "vllm:waiting_total", "x_vllm:waiting"]
_LABELS = ["state", "old_state", "model"]
_VALUE_PARTS = ["a", "b", " ", ",", "}", "{", "=", "é", "#", "\\\\", '\\"', "\\n", 'state=\\"a\\"', ",state="]
_NUMBERS = ["0", "3.0", "1e3", "2.5E-1", "+4", "NaN", "+Inf", "-1"]


def _line(rng: Random) -> str:
    name = rng.choice(_NAMES)
    if rng.random() < 0.2:
        return rng.choice([f"# HELP {name} {name} 5", ""])
    values = {
        key: "".join(rng.choices(_VALUE_PARTS, k=rng.randrange(4))) for key in rng.sample(_LABELS, rng.randrange(4))
    }
    labels = rng.choice([",", ", "]).join(f'{key}="{rng.choice([value, "a"])}"' for key, value in values.items())
    braces = "{" + labels + rng.choice(["", ","]) + "}" if labels else rng.choice(["", "{}"])
    return f"{name}{braces}{rng.choice([' ', '  '])}{rng.choice(_NUMBERS)}{rng.choice(['', ' 1700000000000'])}"


def metrics(rng: Random) -> None:
    page = "".join(f"{_line(rng)}\n" for _ in range(rng.randrange(12)))
    parsed = [sample for family in text_string_to_metric_families(page) for sample in family.samples]
    usable = [sample for sample in parsed if sample.name == _NAMES[0] and 0 <= sample.value < float("inf")]
    for selector, state in (_NAMES[0], None), (_NAMES[0] + "{state=a}", "a"):
        expected = [sample.value for sample in usable if state in (None, sample.labels.get("state"))]
        assert sorted(sample.value for sample in MetricsPage(page.encode()).samples(selector)) == sorted(expected), page
        assert all(sample.value >= 0 for sample in MetricsPage(damaged(page.encode(), rng)).samples(selector))
