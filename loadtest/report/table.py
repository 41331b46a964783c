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
        """A share is never rounded to all or to none."""
        value = row.mean(self.figure)
        if value is None:
            return "-"
        text = format(value * self.scale, self.form)
        if self.form.endswith("%") and 0 < value < 1:
            return _ALMOST.get(text, text)
        return text


_ALMOST = {"0%": "<1%", "0.0%": "<0.1%", "100%": ">99%", "100.0%": ">99.9%"}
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
    Column("retries_per_request", "Retries", ".2f"),
    Column("error_fraction", "Errors", ".1%"),
]
_MOST_ERRORS_SHOWN = 5


def title(report: Report) -> str:
    return f"{report.origin.capitalize()}: {report.workload}"


def subtitle(report: Report) -> str:
    sentences = [f"{report.setup}.", f"Load is in {report.load_unit}."]
    if len(samplings := {_sampling(row) for row in report.rows}) == 1:
        sentences.append(samplings.pop().capitalize() + ".")
    return " ".join(sentences)


def _sampling(row: Row) -> str:
    seeds = ", ".join(str(run.seed) for run in row.runs)
    score = row.runs[0].score
    window = f"scored from {round(score.from_s, 1):g} to {round(score.until_s, 1):g} s"
    return f"{'mean of seeds' if len(row.runs) > 1 else 'seed'} {seeds}, {window}"


def columns(report: Report) -> list[Column]:
    """Those with something to show."""
    return [column for column in _COLUMNS if any(getattr(run.score, column.figure) is not None for run in report.runs)]


def capacities(report: Report) -> list[str]:
    lines = []
    for name, capacity in report.capacity.items():
        rows = report.rows_of(name)
        lowest = min(row.load for row in rows if not row.stopped and row.mean("good_fraction") is not None)
        amount = f"under {lowest:g}" if capacity.load is None else f"{round(capacity.load, 2):g}"
        lines.append(f"Capacity of {name}: {'' if capacity.reached else 'at least '}{amount} {report.load_unit}.")
    return lines


def warnings(report: Report) -> list[str]:
    """Reasons not to take a row's figures as they stand."""
    lines = []
    for row in report.rows:
        found = [warning for run in row.runs for warning in run.warnings]
        found += [
            f"no request was sent in the scored window of seed {run.seed}, which is left out. Run for longer."
            for run in row.runs
            if not run.score.requests
        ]
        lines += [f"{row.label} at {row.load:g}: warning: {line}" for line in dict.fromkeys(found)]
    return lines


def notes(report: Report) -> list[str]:
    """Errors by cause, the share of each revision, and whatever else sets a row apart."""
    rows = report.rows
    sampled_alike = len({_sampling(row) for row in rows}) == 1
    lines = []
    for row in rows:
        found = [] if sampled_alike else [_sampling(row)]
        found += [f"the best was {run.variant}" for run in row.runs if run.variant]
        errors = sum((Counter(run.score.errors) for run in row.runs), Counter[str]())
        found += [f"{count} failed: {error}" for error, count in errors.most_common(_MOST_ERRORS_SHOWN)]
        shares = [
            f"{side} {fmean(run.score.side_fractions.get(side, 0) for run in row.runs):.1%}"
            for side in sorted({side for run in row.runs for side in run.score.side_fractions})
        ]
        found += [f"share per revision: {', '.join(shares)}"] if shares else []
        lines += [f"{row.label} at {row.load:g}: {line}" for line in dict.fromkeys(found)]
    return lines


def print_report(report: Report) -> None:
    shown = columns(report)
    rows = []
    for row in report.rows:
        rows.append([row.label, f"{row.load:g}", *(column.cell(row) for column in shown)])
        rows += [[f"  {name}", "", *(column.cell(row.of_class(name)) for column in shown)] for name in row.classes]
    console = Console(highlight=False, soft_wrap=True)
    console.print(_plain(title(report)), style="bold")
    console.print(_plain(subtitle(report)), end="\n\n")
    print_table(["Load", *(column.heading for column in shown)], rows)
    for line in capacities(report) + warnings(report) + notes(report):
        console.print(_plain(line))


def print_table(headings: list[str], rows: list[list[str]]) -> None:
    """Each row starts with its name, which has no heading."""
    table = Table("", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, padding=(0, 0, 0, 1))
    for heading in headings:
        table.add_column(heading, justify="right")
    for row in rows:
        table.add_row(*map(_plain, row))
    console = Console(highlight=False)
    # A narrow terminal may wrap the lines, but no figure is cut short.
    console.width = max(console.width, console.measure(table, options=console.options.update_width(1000)).maximum)
    console.print(table)


def _plain(text: str) -> Text:
    """Names and servers' messages carry no markup and no terminal escapes."""
    return Text(printable(text))
