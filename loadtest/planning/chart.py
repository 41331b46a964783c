"""A plan in the terminal: the answer for each policy, and a bar for each fleet that was tried."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from epp.common.logs import printable
from loadtest.planning.search import FleetPlan, Sizing

_BAR_COLUMNS = 30


def print_plan(plan: FleetPlan) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    seeds = ", ".join(str(run.seed) for run in plan.policies[0].trials[0].runs)
    objective = " and ".join(map(str, plan.objective))
    console.print(printable(title(plan)), style="bold", soft_wrap=True)
    console.print(f"Objective: {objective}, by {'the mean of seeds' if ',' in seeds else 'seed'} {seeds}.\n")
    console.print(_bars(plan, "#" if console.options.ascii_only else "█"))
    console.print()
    for line in [*map(_answer, plan.policies), *(f"warning: {warning}" for warning in plan.warnings)]:
        console.print(printable(line), soft_wrap=True)


def title(plan: FleetPlan) -> str:
    return f"Simulated: {plan.workload} at {plan.load:g} {plan.load_unit}, on {plan.engine}"


def _answer(sizing: Sizing) -> str:
    fewest = next((trial for trial in sizing.trials if trial.met), None)
    if fewest is None:
        return f"{sizing.policy}: no fleet of up to {sizing.trials[-1].endpoints} endpoints meets the objective."
    answer = f"{sizing.policy}: {fewest.endpoints} endpoint{'s' if fewest.endpoints > 1 else ''}."
    if fewest.seeds_missed:
        answer += f" It is close: {len(fewest.seeds_missed)} of {len(fewest.runs)} seeds missed."
    return answer


def _bars(plan: FleetPlan, block: str) -> Table:
    """The bar is of the objective's first figure."""
    figures = list(dict.fromkeys(threshold.figure for threshold in plan.objective))
    longest = max(trial.figures[figures[0]] or 0 for sizing in plan.policies for trial in sizing.trials) or 1
    table = Table("", box=None, pad_edge=False)
    for heading in "Endpoints", *figures:
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column(no_wrap=True)
    table.add_column(no_wrap=True, overflow="crop")
    for sizing in plan.policies:
        for number, trial in enumerate(sizing.trials):
            bar = block * round(_BAR_COLUMNS * (trial.figures[figures[0]] or 0) / longest)
            table.add_row(
                Text("" if number else printable(sizing.policy)),
                str(trial.endpoints),
                *(_cell(figure, trial.figures[figure]) for figure in figures),
                "met" if trial.met else "missed",
                Text(bar, "green" if trial.met else "red"),
            )
    return table


def _cell(figure: str, value: float | None) -> str:
    return "-" if value is None else format(value, ".1%" if figure.endswith("_fraction") else ".3f")
