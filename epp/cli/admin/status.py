"""`epp status` and `epp explain`."""

from collections.abc import Iterable, Sequence
from json import dumps
from typing import Annotated, Any
from urllib.parse import urlencode

from cyclopts import Parameter
from rich.console import Console
from rich.table import Table
from rich.text import Text

from epp.cli.admin.client import THIS_MACHINE, Admin
from epp.common.logs import printable
from epp.telemetry.admin.words import UNKNOWN, number, percent, seconds

Json = Annotated[bool, Parameter(negative=(), help="Print JSON.")]
PIPE_WIDTH = 400  # So that grep finds a row on one line.


def status(*, json: Json = False, admin: Admin = THIS_MACHINE) -> None:
    """Show a running picker's endpoints, queue and rollout."""
    report = admin.call("GET", "/api/status")
    if json:
        print(dumps(report, indent=2))
        return
    console = _console()
    if not report["ready"]:
        console.print("Not ready\n", style="bold red")
    for pool in report["pools"]:
        _print_pool(console, pool)
    rows = [
        [
            d["id"],
            d["model"],
            d["endpoint"],
            seconds(d["waited_s"] or None),
            seconds(d["ttft_s"]),
            f"{d['status'] or ''} {d['state']}".strip(),
        ]
        for d in report["decisions"]
    ]
    if rows:
        console.print(_table(["Recent requests", "Model", "Endpoint", "Waited", "First token", "Result"], rows))


def explain(request_id: str, /, *, json: Json = False, admin: Admin = THIS_MACHINE) -> None:
    """Show why a request went where it did.

    Parameters
    ----------
    request_id
        The request's x-request-id, or its trace id. `epp status` lists recent ones.
    """
    why = admin.call("GET", f"/api/explain?{urlencode({'id': request_id}, errors='replace')}")
    if json:
        print(dumps(why, indent=2))
        return
    console = _console()
    console.print(_table(["Request", why["id"]], why["facts"]))
    if why["candidates"]:
        console.print("", _table(why["columns"], why["candidates"]))


def _print_pool(console: Console, pool: dict[str, Any]) -> None:
    waiting = f"{pool['waiting']} waiting"
    if pool["waiting"]:
        waiting += f" ({pool['held_by_choice']} by choice, the longest for {seconds(pool['longest_wait_s'])})"
    sides = [f"{s['side']} {percent(s['observed'])} of {percent(s['share'])} wanted" for s in pool["split"]]
    facts = {
        "requests": f"{pool['in_flight']} in flight, {waiting}, {pool['finished']} finished, {pool['refused']} refused",
        "lately": f"{percent(pool['expected_cached'])} expected cache hits, "
        f"median first token {seconds(pool['median_ttft_s'])} with the wait",
        **({"fell back": f"{pool['fell_back']} to other pools"} if pool.get("fell_back") else {}),
        **({"split": ", ".join(sides)} if sides else {}),
        **pool["notes"],
    }
    console.print(
        _table([f"Pool {pool['name']}", f"{pool['algorithm']}, endpoints: {pool['endpoint_count']}"], facts.items())
    )
    rows = [
        [
            e["name"] + (f" ({e['side']})" if e["side"] else ""),
            e["health"],
            *(number(e[count]) for count in ("in_flight", "running", "queued")),
            *(percent(e[share]) for share in ("kv_cache_used", "cache_hits")),
            number(e["picks"]),
        ]
        for e in pool["endpoints"]
    ]
    console.print("", _table(["Endpoint", "Health", "In flight", "Running", "Queued", "KV", "Hits", "Picks"], rows))
    for endpoint in pool["endpoints"]:
        if endpoint.get("access_problem"):
            console.print(_text(f"Cannot use {endpoint['name']}: {endpoint['access_problem']}"), style="yellow")
        elif endpoint["scrape_problem"]:
            console.print(_text(f"Cannot scrape {endpoint['name']}: {endpoint['scrape_problem']}"), style="yellow")
    console.print()


def _console() -> Console:
    return Console() if Console().is_terminal else Console(width=PIPE_WIDTH)


def _table(headings: Sequence[str], rows: Iterable[Sequence[str | None]]) -> Table:
    table = Table(box=None, pad_edge=False)
    for place, heading in enumerate(headings):
        table.add_column(_text(heading), overflow="fold", no_wrap=place == 0)  # The first holds ids to copy.
    for row in rows:
        table.add_row(*map(_text, row))
    return table


def _text(text: str | None) -> Text:
    """Never read as markup, since clients write some of it."""
    return Text(printable(text or UNKNOWN))
