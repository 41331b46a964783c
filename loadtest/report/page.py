"""The report as one HTML file, with no script and no outside asset."""

from importlib.resources import files

import jinja2

from loadtest.report import plots, table
from loadtest.report.model import Report, Row


def render_page(report: Report) -> str:
    loads: dict[float, list[Row]] = {}
    for row in report.rows:
        loads.setdefault(row.load, []).append(row)
    template: jinja2.Template = jinja2.Template(files(__package__).joinpath("page.html").read_text(), autoescape=True)
    # The load at which goodput differs most between policies is the one to open on.
    opened = max(loads, key=lambda load: _spread([row.mean("goodput") or 0 for row in loads[load]]))
    return template.render(report=report, table=table, plots=plots, loads=loads, opened=opened)


def _spread(values: list[float]) -> float:
    return max(values) - min(values)
