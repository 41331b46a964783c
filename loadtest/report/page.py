"""The report as one HTML file, with no script and no outside asset. Names appear in its HTML, never in a plot."""

import base64
import io
import math
from importlib.resources import files

import jinja2
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter, StrMethodFormatter

from loadtest.report import table
from loadtest.report.model import TIME_SLICES, Report, Row, Run

_COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#8c564b", "#7f7f7f", "#111111"]
_STYLE = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa3ad",
    "axes.grid": True,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "font.size": 9,
    "grid.color": "#e9ecef",
    "svg.fonttype": "none",
}


def render_page(report: Report) -> str:
    colors = {name: _color(number) for number, name in enumerate(report.names)}
    loads: dict[float, list[Row]] = {}
    for row in report.rows:
        loads.setdefault(row.load, []).append(row)
    template: jinja2.Template = jinja2.Template(files(__package__).joinpath("page.html").read_text(), autoescape=True)
    with style.context(_STYLE):
        return template.render(
            report=report,
            table=table,
            colors=colors,
            color=_color,
            loads=loads,
            # Past the knee the policies differ most, so that is the load to open on.
            opened=max(loads, key=lambda load: _spread([row.mean("goodput") or 0 for row in loads[load]])),
            load_plot=_against_load(report, colors),
            ttft_plot=lambda rows: _ttft_distributions(rows, colors),
            time_plot=_over_time,
        )


def _color(number: int) -> str:
    return _COLORS[number % len(_COLORS)]


def _spread(values: list[float]) -> float:
    return max(values) - min(values)


def _against_load(report: Report, colors: dict[str, str]) -> str:
    figure = Figure((10.5, 3.1), layout="constrained")
    plots = {
        "goodput": "Goodput, requests/s",
        "p99_ttft_s": "p99 time to first token, s",
        "cache_hit_fraction": "Cache hits",
    }
    for axes, (field, title) in zip(figure.subplots(1, 3), plots.items(), strict=True):
        for number, (name, color) in enumerate(colors.items()):
            rows = report.rows_of(name)
            values = with_gaps([row.mean(field) for row in rows])
            if report.capacity:
                axes.plot([row.load for row in rows], values, "o-", color=color, markersize=4, clip_on=False)
                axes.set_xlabel(f"Load, {report.load_unit}")
            else:
                axes.bar(number, values[-1], color=color, zorder=2)
                axes.set(xticks=[], xlim=(-1, len(colors)), xlabel=f"At {rows[-1].load:g} {report.load_unit}")
        axes.set(title=title, ylim=(0, None))
    _in_percent(figure.axes[-1])
    return _data_url(figure)


def _ttft_distributions(rows: list[Row], colors: dict[str, str]) -> str:
    figure = Figure((10.5, 2.9), layout="constrained")
    axes = figure.subplots()
    for row in rows:
        if times := row.runs[0].ttft_percentiles_s:
            axes.plot(times, [percent / 100 for percent in range(101)], color=colors[row.name], clip_on=False)
    axes.set(title="Answered requests with a first token by this time", xlabel="Seconds", xscale="log")
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    low, high = axes.get_xlim()
    axes.xaxis.set_minor_formatter(NullFormatter() if high > 20 * low else StrMethodFormatter("{x:g}"))
    _in_percent(axes)
    return _data_url(figure)


def _over_time(run: Run, rivals: list[Row]) -> str:
    figure = Figure((10.5, 2.2), layout="constrained")
    in_flight, hits = figure.subplots(1, 2)
    times = [(at + 0.5) * run.score.until_s / TIME_SLICES for at in range(TIME_SLICES)]
    for number, timeline in enumerate(run.endpoints.values()):
        in_flight.plot(times, timeline.in_flight, color=_color(number), linewidth=1)
        fractions = with_gaps(timeline.cache_hit_fraction)
        hits.plot(times, fractions, ".-", color=_color(number), linewidth=1, markersize=3, clip_on=False)
    for axes, title in (in_flight, "Requests in flight"), (hits, "Cache hits"):
        axes.axvspan(0, run.score.from_s, color="#f1f3f5", zorder=0)
        axes.set(title=title, xlabel="Seconds", xlim=(0, run.score.until_s or 1), ylim=(0, None))
    peaks = [max(timeline.in_flight) for row in rivals for timeline in row.runs[0].endpoints.values()]
    in_flight.set_ylim(0, 1.05 * max([1, *peaks]))  # One scale for all at this load.
    in_flight.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    _in_percent(hits)
    return _data_url(figure)


def with_gaps(values: list[float | None]) -> list[float]:
    """An unknown figure breaks a plotted line, where a zero would flatter it."""
    return [math.nan if value is None else value for value in values]


def _in_percent(axes: Axes) -> None:
    axes.set_ylim(0, 1)
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _data_url(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
