"""`python -m loadtest.auto_plot REPORT.json OUT.svg`: the plot of docs/auto.md, from `epp simulate --json`."""

from pathlib import Path

import msgspec
from matplotlib import style
from matplotlib.figure import Figure

from epp.common.errors import ConfigError
from epp.config.documents import read_file
from loadtest.arguments import run_module
from loadtest.report.model import Report
from loadtest.report.plots import with_gaps

_PLOTS = {"goodput": "Goodput, requests/s", "p99_ttft_s": "p99 time to first token, s"}
# Text stays text in the SVG, and a `$` in a policy's name starts no formula.
_STYLE = {"svg.fonttype": "none", "text.parse_math": False}
_COLORS = 10  # In the style's cycle. Each round of them has another look.
_LOOKS = ("o-", "s--", "^:")


def main(report_file: Path, out: Path) -> None:
    """Plot goodput beside the tail that it costs.

    Parameters
    ----------
    report_file
        What --json wrote.
    out
        The SVG file to write.
    """
    try:
        report = msgspec.json.decode(read_file(report_file), type=Report)
    except msgspec.DecodeError as cause:
        raise ConfigError(f"{report_file}: not a report that --json wrote: {cause}.") from None
    with style.context(["seaborn-v0_8-whitegrid", "tableau-colorblind10", _STYLE]):
        try:
            draw(report).savefig(out, format="svg", metadata={"Date": None})
        except OSError as cause:
            raise ConfigError(f"{out}: {cause.strerror}.") from None


def draw(report: Report) -> Figure:
    figure = Figure((9.5, 3.2), layout="constrained")
    for axes, (field, title) in zip(figure.subplots(1, 2), _PLOTS.items(), strict=True):
        for number, name in enumerate(report.names):
            rows = report.rows_of(name)
            values = with_gaps([row.mean(field) for row in rows])
            look = _LOOKS[number // _COLORS % len(_LOOKS)]
            axes.plot([row.load for row in rows], values, look, markersize=4)
        axes.set(title=f"{title} ({report.origin})", xlabel=f"Load, {report.load_unit}", ylim=(0, None))
    figure.legend(figure.axes[0].lines, report.names, loc="outside right center")
    return figure


if __name__ == "__main__":
    run_module("loadtest.auto_plot", main)
