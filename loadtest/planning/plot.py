"""A plan as an image: each figure of the objective against the size of the fleet."""

import io

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from epp.common.logs import printable
from loadtest.planning.chart import title
from loadtest.planning.search import FleetPlan
from loadtest.report.plots import with_gaps

_MARKERS = "osD^v"


def render_plot(plan: FleetPlan, image_format: str) -> bytes:
    with rc_context({"text.parse_math": False}):  # A file's name may hold a dollar sign.
        figure = Figure((7.5, 1 + 3 * len(plan.objective)), layout="constrained")
        figure.suptitle(printable(title(plan)), fontsize=11, wrap=True)
        for place, threshold in enumerate(plan.objective, 1):
            axes = figure.add_subplot(len(plan.objective), 1, place)
            lines = [axes.axhline(threshold.limit, color="black", linestyle="--", linewidth=1)]
            labels = [str(threshold)]
            for number, sizing in enumerate(plan.policies):
                sizes = [trial.endpoints for trial in sizing.trials]
                values = with_gaps([trial.figures[threshold.figure] for trial in sizing.trials])
                lines += axes.plot(sizes, values, marker=_MARKERS[number // 10 % len(_MARKERS)], clip_on=False)
                labels.append(f"{printable(sizing.policy)}: {sizing.endpoints or f'over {sizes[-1]}'}")
            axes.set(xlabel="Endpoints", ylabel=threshold.figure, ylim=(0, None))
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            if threshold.figure.endswith("_fraction"):
                axes.yaxis.set_major_formatter(PercentFormatter(1))
            axes.grid(color="#e9ecef")
            axes.legend(lines, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        image = io.BytesIO()
        figure.savefig(image, format=image_format, dpi=150)
    return image.getvalue()
