"""The page's plots, as SVG elements that take their colours from the page's style sheet. No name appears in one."""

import io
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from markupsafe import Markup
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, PercentFormatter, StrMethodFormatter

from loadtest.report.model import TIME_SLICES, Report, Row, Run

# As wide as a phone, so that text is never shrunk. A wider screen puts several side by side.
_SIZE_INCHES = (3.6, 2.6)
_GOLDEN_ANGLE = 137.5
_DASHES = ((), (5, 2), (1, 1.5), (5, 1.5, 1, 1.5))

# Matplotlib takes no CSS, so it draws with these stand-ins, and with #01nnnn for series number nnnn.
_STAND_INS = {"#000001": "var(--text)", "#000002": "var(--rule)", "#000003": "var(--shade)"}
_TEXT, _RULE, _SHADE = _STAND_INS
_STYLE = {
    "axes.edgecolor": _RULE,
    "axes.grid": True,
    "axes.labelcolor": _TEXT,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "font.size": 9,
    "grid.color": _RULE,
    "grid.linewidth": 0.4,
    "savefig.transparent": True,
    "svg.fonttype": "none",
    "text.color": _TEXT,
    "xtick.color": _TEXT,
    "ytick.color": _TEXT,
}


class Series(NamedTuple):
    """The look of one policy or endpoint. Hues that fall close together differ in lightness and in dashes."""

    number: int

    @property
    def color(self) -> str:
        return f"oklch(var(--lightness-{self.number % 3}) 0.16 {(250 + _GOLDEN_ANGLE * self.number) % 360:g})"

    @property
    def dashes(self) -> tuple[float, ...]:
        return _DASHES[self.number % len(_DASHES)]

    @property
    def stand_in(self) -> str:
        return f"#01{self.number:04x}"

    def line(self) -> dict[str, Any]:
        return {"color": self.stand_in, "linestyle": (0, self.dashes), "clip_on": False}


def against_load(report: Report) -> Iterator[Markup]:
    """Lines where there are several loads, and otherwise a numbered bar for each name."""
    titles = {
        "goodput": "Goodput, requests/s",
        "p99_ttft_s": "p99 time to first token, s",
        "cache_hit_fraction": "Cache hits",
    }
    for figure, title in titles.items():
        with _new_axes(title) as axes:
            for number, name in enumerate(report.names):
                rows = report.rows_of(name)
                values = with_gaps([row.mean(figure) for row in rows])
                if len(report.loads) > 1:
                    axes.plot([row.load for row in rows], values, marker="o", markersize=3, **Series(number).line())
                else:
                    width = 0.8 / len(rows)
                    places = [number + 0.6 + (at + 0.5) * width for at in range(len(rows))]
                    axes.bar(places, values, 0.9 * width, color=Series(number).stand_in, zorder=2)
            if len(report.loads) > 1:
                axes.set_xlabel(f"Load, {report.load_unit}")
            else:
                axes.set(xticks=range(1, len(report.names) + 1), xlim=(0.3, len(report.names) + 0.7))
                axes.set_xlabel(f"At {report.loads[0]:g} {report.load_unit}")
                axes.grid(False, axis="x")
            axes.set_ylim(0, None)
            if figure == "cache_hit_fraction":
                _in_percent(axes)
            yield _element(axes, f"{title}, against load")


def ttft_distributions(rows: list[Row], names: list[str]) -> Markup:
    """A line stops short of 100% by the share of requests that failed."""
    with _new_axes("Answered, with a first token by then") as axes:
        for row in rows:
            run = row.runs[0]
            if run.ttft_percentiles_s:
                shares = [(1 - run.score.error_fraction) * percent / 100 for percent in range(101)]
                axes.plot(run.ttft_percentiles_s, shares, **Series(names.index(row.name)).line())
        axes.set(xlabel="Seconds", xscale="log")
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        low, high = axes.get_xlim()
        axes.xaxis.set_minor_locator(LogLocator(subs=(2, 5) if high > 4 * low else "auto"))
        axes.xaxis.set_minor_formatter(NullFormatter() if high > 100 * low else StrMethodFormatter("{x:g}"))
        _in_percent(axes)
        return _element(axes, "Distribution of the time to first token")


def in_flight_over_time(run: Run, rivals: list[Row]) -> Markup:
    """On one scale with its rivals."""
    peaks = [max(timeline.in_flight) for row in rivals for timeline in row.runs[0].endpoints.values()]
    with _new_axes("Requests in flight") as axes:
        _over_time(axes, run, [timeline.in_flight for timeline in run.endpoints.values()])
        axes.set_ylim(0, 1.05 * max([1, *peaks]))
        axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
        return _element(axes, "Requests in flight on each endpoint over time")


def cache_hits_over_time(run: Run) -> Markup:
    with _new_axes("Cache hits") as axes:
        _over_time(axes, run, [with_gaps(timeline.cache_hit_fraction) for timeline in run.endpoints.values()])
        _in_percent(axes)
        return _element(axes, "Cache hits on each endpoint over time")


def with_gaps(values: list[float | None]) -> list[float]:
    """An unknown figure breaks a plotted line, where a zero would flatter it."""
    return [math.nan if value is None else value for value in values]


@contextmanager
def _new_axes(title: str) -> Iterator[Axes]:
    with style.context(_STYLE):
        axes = Figure(_SIZE_INCHES).add_axes((0.15, 0.18, 0.81, 0.71))
        axes.set_title(title)
        yield axes


def _over_time(axes: Axes, run: Run, lines: list[list[float]]) -> None:
    times = [(at + 0.5) * run.score.until_s / TIME_SLICES for at in range(TIME_SLICES)]
    for number, values in enumerate(lines):
        marker = "." if any(map(math.isnan, values)) else ""  # A point between two gaps has no line.
        axes.plot(times, values, linewidth=1, marker=marker, markersize=3, **Series(number).line())
    axes.axvspan(0, run.score.from_s, color=_SHADE, zorder=0)
    axes.set(xlabel="Seconds", xlim=(0, run.score.until_s or 1))


def _in_percent(axes: Axes) -> None:
    axes.set_ylim(0, 1)
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _element(axes: Axes, description: str) -> Markup:
    figure = axes.get_figure(root=True)
    assert figure
    document = io.StringIO()
    figure.savefig(document, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    attributes_and_content = document.getvalue().partition("<svg ")[2]
    styled = re.sub(r"(?<=: )#0[01][0-9a-f]{4}\b", lambda color: _css_color(color[0]), attributes_and_content)
    return Markup('<svg role="img" aria-label="{}" ').format(description) + Markup(styled)


def _css_color(stand_in: str) -> str:
    return _STAND_INS.get(stand_in) or Series(int(stand_in[3:], 16)).color
