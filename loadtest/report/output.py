"""Where a report goes, and the thresholds that decide the exit status."""

import operator
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec
from cyclopts import Parameter

from epp.common.errors import ConfigError
from epp.common.logs import printable
from loadtest.arguments import require_extra
from loadtest.report.model import Report, Row, Run
from loadtest.report.scoring import Score
from loadtest.report.table import print_report
from loadtest.workloads.model import Source

MISSED_THRESHOLD = 3
_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_FIGURES = [field.name for field in msgspec.structs.fields(Score) if field.type in (int, float, float | None)]


@dataclass(frozen=True)
class Threshold:
    figure: str  # After a class's name and a dot, that class's.
    comparison: str
    limit: float

    @classmethod
    def parse(cls, written: str) -> "Threshold":
        match = re.fullmatch(r"\s*((?:[\w-]+\.)?\w+)\s*([<>]=?)\s*(\d+\.?\d*|\.\d+)(%?)\s*", written)
        if not match or match[1].rpartition(".")[2] not in _FIGURES:
            raise ConfigError(
                f"--require {written!r}: write it like 'goodput>=1.5' or 'batch.error_fraction<1%', in quotes. "
                f"The figures are: {', '.join(_FIGURES)}."
            )
        return cls(match[1], match[2], float(match[3]) / (100 if match[4] else 1))

    def __str__(self) -> str:
        return f"{self.figure}{self.comparison}{self.limit:g}"

    def holds(self, row: Row) -> bool:
        """A figure that is unknown misses."""
        value = row.mean(self.figure)
        return value is not None and _COMPARISONS[self.comparison](value, self.limit)

    def misses(self, report: Report) -> list[str]:
        return [
            f"{row.label} at {row.load:g} missed {self}: "
            + ("it is unknown" if (value := row.mean(self.figure)) is None else f"it is {value:.4g}")
            for row in report.rows
            if not self.holds(row)
        ]


@Parameter(name="*", group="Report")
@dataclass(frozen=True, kw_only=True)
class Output:
    json: Path | None = None
    """Write every figure to this file."""
    html: Path | None = None
    """Write a self-contained page with plots to this file."""
    require: tuple[str, ...] = ()
    """A threshold such as 'goodput>=1.5', or for a class 'batch.p99_ttft_s<2'. A miss makes the exit status 3."""

    @contextmanager
    def reporting(self, source: Source, setup: str) -> Iterator[list[Run]]:
        """A list to add runs to. They are reported even if a later one fails, but judged only if none does."""
        thresholds = [Threshold.parse(written) for written in self.require]
        self._check_files()
        runs: list[Run] = []
        try:
            yield runs
        finally:
            report = Report.of(source, setup, runs)
            if runs:
                self._deliver(report)
        misses = [miss for threshold in thresholds for miss in threshold.misses(report)]
        if thresholds:
            misses += [
                f"{row.label} at {row.load:g} was stopped, so it meets no threshold"
                for row in report.rows
                if row.stopped
            ]
        if misses:
            print(*map(printable, misses), sep="\n", file=sys.stderr)
            sys.exit(MISSED_THRESHOLD)

    def _check_files(self) -> None:
        """Before the runs, so that a slip does not waste them."""
        if self.html:
            require_extra("matplotlib", "--html")
        for path in filter(None, (self.json, self.html)):
            check_writable(path)

    def _deliver(self, report: Report) -> None:
        print_report(report)
        if self.json:
            write_file(self.json, msgspec.json.encode(report) + b"\n")
        if self.html:
            from loadtest.report.page import render_page

            write_file(self.html, render_page(report).encode())


def check_writable(path: Path) -> None:
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ConfigError(f"{path}: cannot be written. Name a file in a folder that exists.")


def write_file(path: Path, content: bytes) -> None:
    try:
        path.write_bytes(content)
    except OSError as cause:
        raise ConfigError(f"{path}: {cause.strerror}.") from None
