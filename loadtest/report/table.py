"""The report in words and cells, which the terminal and the page both show."""

from collections import Counter
from statistics import fmean
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from epp.common.logs import printable
from loadtest.report.model import Report, Row


class Column(NamedTuple):
    figure: str
    heading: str
    form: str
    scale: float = 1

    def cell(self, row: Row) -> str:
        value = row.mean(self.figure)
        return "-" if value is None else format(value * self.scale, self.form)


_COLUMNS = [
    Column("goodput", "Goodput\n/s", ".2f"),
    Column("good_fraction", "Good", ".0%"),
    Column("finished_per_s", "Done\n/s", ".2f"),
    Column("mean_ttft_s", "TTFT\nmean s", ".2f"),
    Column("p99_ttft_s", "TTFT\np99 s", ".2f"),
    Column("ttft_over_60s_fraction", "Over\n60 s", ".1%"),
    Column("mean_token_s", "Token\nms", ".1f", 1000),
    Column("cache_hit_fraction", "Cache\nhits", ".0%"),
    Column("worst_tenth_turns_per_hour", "Worst\ntenth/h", ".0f"),
    Column("error_fraction", "Errors", ".1%"),
]
_MOST_ERRORS_SHOWN = 5


def title(report: Report) -> str:
    return f"{report.origin.capitalize()}: {report.workload}"


def subtitle(report: Report) -> str:
    seeds = ", ".join(map(str, dict.fromkeys(run.seed for run in report.runs)))
    return f"{report.setup}. Load is in {report.load_unit}. {'Mean of seeds' if ',' in seeds else 'Seed'} {seeds}."


def columns(report: Report) -> list[Column]:
    """Those with something to show."""
    return [column for column in _COLUMNS if any(getattr(run.score, column.figure) is not None for run in report.runs)]


def capacities(report: Report) -> list[str]:
    lines = []
    for name, capacity in report.capacity.items():
        lowest = min(run.load for run in report.runs if run.name == name)
        amount = f"under {lowest:g}" if capacity.load is None else f"{round(capacity.load, 2):g}"
        lines.append(f"Capacity of {name}: {'' if capacity.reached else 'at least '}{amount} {report.load_unit}.")
    return lines


def notes(report: Report) -> list[str]:
    """Warnings, errors by cause and the share of each revision."""
    lines = []
    for row in report.rows:
        found = [f"warning: {warning}" for run in row.runs for warning in run.warnings]
        found += [f"the best was {run.variant}" for run in row.runs if run.variant]
        if not all(run.score.requests for run in row.runs):  # One such seed pulls the mean down.
            found.append("warning: no request was sent in the scored window. Run for longer.")
        errors = sum((Counter(run.score.errors) for run in row.runs), Counter[str]())
        found += [f"{count} failed: {error}" for error, count in errors.most_common(_MOST_ERRORS_SHOWN)]
        shares = [
            f"{side} {fmean(run.score.side_fractions.get(side, 0) for run in row.runs):.1%}"
            for side in sorted({side for run in row.runs for side in run.score.side_fractions})
        ]
        found += [f"share per revision: {', '.join(shares)}"] if shares else []
        lines += [f"{row.name} at {row.load:g}: {line}" for line in dict.fromkeys(found)]
    return lines


def print_report(report: Report) -> None:
    shown, rows = columns(report), report.rows
    table = Table("", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, padding=(0, 0, 0, 1))
    for heading in ["Load", *(column.heading for column in shown)]:
        table.add_column(heading, justify="right")
    for row in rows:
        table.add_row(_plain(row.name), f"{row.load:g}", *(column.cell(row) for column in shown))
    console = Console(highlight=False)
    # A narrow terminal may wrap the lines, but no figure is cut short.
    console.width = max(console.width, console.measure(table, options=console.options.update_width(1000)).maximum)
    console.print(_plain(title(report)), style="bold")
    console.print(_plain(subtitle(report)), end="\n\n", soft_wrap=True)
    console.print(table)
    for line in capacities(report) + notes(report):
        console.print(_plain(line), soft_wrap=True)


def _plain(text: str) -> Text:
    """Names and servers' messages carry no markup and no terminal escapes."""
    return Text(printable(text))
