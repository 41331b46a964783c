"""A figure of `Auto`'s beside what it is compared with, as a row of a Markdown table."""

import math
from dataclasses import dataclass

HEADING = "| Case | Measure | Auto | Best other | Which | Ratio | Target |\n" + "| --- " * 7 + "|"


@dataclass(frozen=True)
class Verdict:
    case: str
    measure: str
    ours: float
    other: float
    which: str
    target: float | None = None  # For the ratio. None: the figure is only shown.
    at_least: bool = True

    @property
    def ratio(self) -> float:
        return self.ours / self.other if self.other else self.ours * math.inf  # 0 against 0 is NaN, which misses.

    @property
    def missed(self) -> bool:
        if self.target is None:
            return False
        return not (self.ratio >= self.target if self.at_least else self.ratio <= self.target)

    def __str__(self) -> str:
        target = ""
        if self.target is not None:
            target = f"{'≥' if self.at_least else '≤'} {self.target:.3g} {'MISSED' if self.missed else 'holds'}"
        figures = f"{self.ours:.3g} | {self.other:.3g} | {self.which} | {self.ratio:.2f}"
        return f"| {self.case} | {self.measure} | {figures} | {target} |"
