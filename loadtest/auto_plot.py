"""`python -m loadtest.auto_plot REPORT.json OUT.svg`: the plot of docs/auto.md, from `epp simulate --json`."""

from pathlib import Path

import msgspec
from cyclopts import App
from matplotlib import style
from matplotlib.figure import Figure

from loadtest.report.model import Report


def main(report_file: Path, out: Path) -> None:
    """Plot goodput beside the tail that it costs."""
    report = msgspec.json.decode(report_file.read_bytes(), type=Report)
    plots = {"goodput": "Goodput, requests/s", "p99_ttft_s": "p99 time to first token, s"}
    with style.context(["seaborn-v0_8-whitegrid", "tableau-colorblind10", {"svg.fonttype": "none"}]):
        figure = Figure((9.5, 3.2), layout="constrained")
        for axes, (field, title) in zip(figure.subplots(1, 2), plots.items(), strict=True):
            for name in report.names:
                rows = [row for row in report.rows if row.name == name]
                values = [row.mean(field) or 0 for row in rows]
                axes.plot([row.load for row in rows], values, "o-", markersize=4, label=name)
            axes.set(title=f"{title} ({report.origin})", xlabel=f"Load, {report.load_unit}", ylim=(0, None))
        figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")
        figure.savefig(out, metadata={"Date": None})


if __name__ == "__main__":
    App(default_command=main)()
