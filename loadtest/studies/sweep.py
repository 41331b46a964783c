"""One policy beside the best of its rivals, on each of many random fleets."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import NamedTuple

import msgspec
from xxhash import xxh3_64_hexdigest

from loadtest.simulation.gateway import Strategy
from loadtest.simulation.scenario import Scenario
from loadtest.studies.fleets import Fleet, Rates
from loadtest.studies.saved import Saved

RIVALS = ("round-robin", "least-request", "go-epp", "llm-d", "lmetric", "smg")
CLOSE = 0.95  # Of the best rival's figure.
FIGURES = {"goodput": "goodput", "finished_per_s": "finished"}
_MIN_REQUESTS = 20  # With fewer, one request is more than the 5% that is being looked for.


class Contender(NamedTuple):
    name: str
    scenario: Scenario  # The fleet replaces its size, cache and speed.
    strategy: Strategy


class Gap(msgspec.Struct):
    figure: str
    ours: float
    best: float
    rival: str

    @property
    def ratio(self) -> float:
        return self.ours / self.best


class Result(msgspec.Struct):
    fleet: Fleet
    load: float
    scores: dict[str, list[Rates]]  # By policy, the judged one first. One score for each repeat.

    def mean(self, policy: str, figure: str) -> float:
        return fmean(getattr(scored, figure) for scored in self.scores[policy])

    def gaps(self) -> Iterator[Gap]:
        """One for each figure on which the best rival has enough requests to compare."""
        judged, *rivals = self.scores
        seconds = sum(scored.until_s - scored.from_s for scored in self.scores[judged])
        for figure in FIGURES:
            best, rival = max((self.mean(name, figure), name) for name in rivals)
            if best * seconds >= _MIN_REQUESTS:
                yield Gap(figure, self.mean(judged, figure), best, rival)

    @property
    def worst_ratio(self) -> float | None:
        return min((gap.ratio for gap in self.gaps()), default=None)


@dataclass(frozen=True)
class Sweep:
    judged: Contender
    rivals: Sequence[Contender]
    repeats: int = 1
    saved: Saved = Saved()

    def run(self, workers: Executor, fleets: Sequence[Fleet]) -> Iterator[Result]:
        return workers.map(self.compare, fleets)

    def compare(self, fleet: Fleet) -> Result:
        scenario = self.judged.scenario
        key = f"{fleet} on {xxh3_64_hexdigest(repr(scenario.profile).encode())}"
        load = self.saved.get(f"{key} load", float, partial(fleet.find_load, Scenario(profile=scenario.profile)))
        scores: dict[str, list[Rates]] = {contender.name: [] for contender in (self.judged, *self.rivals)}
        for repeat in range(self.repeats):
            scores[self.judged.name].append(fleet.score(load, scenario, self.judged.strategy, repeat))
            for rival in self.rivals:
                compute = partial(fleet.score, load, rival.scenario, rival.strategy, repeat)
                scores[rival.name].append(self.saved.get(f"{key} {rival.name} {repeat}", Rates, compute))
        return Result(fleet, load, scores)


def worst_ratios(results: Sequence[Result]) -> list[float]:
    """Of the fleets that could be judged."""
    return [ratio for result in results if (ratio := result.worst_ratio) is not None]
