"""`epp status` and `epp explain`."""

from json import dumps
from typing import Any
from urllib.parse import urlencode

from rich.console import Console

from epp.cli.admin.client import THIS_MACHINE, Admin
from epp.cli.admin.tables import Json, open_console, table_of, text_of
from epp.telemetry.admin.words import number, percent, seconds


def status(*, json: Json = False, admin: Admin = THIS_MACHINE) -> None:
    """Show a running picker's endpoints, queue and rollout, and its tenants' balances."""
    report = admin.call("GET", "/api/status")
    if json:
        print(dumps(report, indent=2))
        return
    console = open_console()
    if not report["ready"]:
        console.print("Not ready\n", style="bold red")
    for pool in report["pools"]:
        _print_pool(console, pool)
    if report.get("tenants"):
        _print_tenants(console, report["tenants"], report["tenant_count"])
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
        console.print(table_of(["Recent requests", "Model", "Endpoint", "Waited", "First token", "Result"], rows))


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
    console = open_console()
    console.print(table_of(["Request", why["id"]], why["facts"]))
    if why["candidates"]:
        console.print("", table_of(why["columns"], why["candidates"]))


def _print_pool(console: Console, pool: dict[str, Any]) -> None:
    waiting = f"{pool['waiting']} waiting"
    if pool["waiting"]:
        waiting += f" ({pool['held_by_choice']} by choice, the longest for {seconds(pool['longest_wait_s'])})"
    sides = [f"{s['side']} {percent(s['observed'])} of {percent(s['share'])} wanted" for s in pool["split"]]
    facts = {
        "requests": f"{pool['in_flight']} in flight, {waiting}, {pool['finished']} finished, {pool['refused']} refused",
        "lately": f"{percent(pool['expected_cached'])} expected cache hits ({_basis(pool['known_hits'])}), "
        f"median first token {seconds(pool['median_ttft_s'])} with the wait",
        **({"fell back": f"{pool['fell_back']} to other pools"} if pool.get("fell_back") else {}),
        **({"split": ", ".join(sides)} if sides else {}),
        **pool["notes"],
    }
    title = f"Pool {pool['name']}" + (", removed" if pool.get("removed") else "")
    console.print(table_of([title, f"{pool['algorithm']}, endpoints: {pool['endpoint_count']}"], facts.items()))
    rows = [
        [
            e["name"] + (f" ({e['side']})" if e["side"] else ""),
            ", ".join(filter(None, [e.get("out_of_service"), e["health"]])),
            *(number(e[count]) for count in ("in_flight", "running", "queued")),
            *(percent(e[share]) for share in ("kv_cache_used", "cache_hits")),
            _cache(e),
            number(e["picks"]),
        ]
        for e in pool["endpoints"]
    ]
    headings = ["Endpoint", "Health", "In flight", "Running", "Queued", "KV", "Hits", "Cache", "Picks"]
    console.print("", table_of(headings, rows))
    for endpoint in pool["endpoints"]:
        if endpoint.get("access_problem"):
            console.print(text_of(f"Cannot use {endpoint['name']}: {endpoint['access_problem']}"), style="yellow")
        elif endpoint["scrape_problem"]:
            console.print(text_of(f"Cannot scrape {endpoint['name']}: {endpoint['scrape_problem']}"), style="yellow")
        if problem := endpoint["kv_events_problem"]:
            console.print(text_of(f"Cannot follow the KV events of {endpoint['name']}: {problem}"), style="yellow")
    console.print()


def _basis(known_share: float | None) -> str:
    return f"known for {percent(known_share)} of requests" if known_share else "estimated"


def _cache(endpoint: dict[str, Any]) -> str:
    basis = "known" if endpoint["cache_is_known"] else "estimated"
    return f"{basis}, offloads {endpoint['offload_tokens']:,} tokens" if endpoint["offload_tokens"] else basis


def _print_tenants(console: Console, tenants: list[dict[str, Any]], count: int) -> None:
    rows = []
    for tenant in tenants:
        quota = tenant["quota"]
        budget = tenant["budget"]
        budget_cells = [f"{_left(budget)} a {budget['per']}", _hours(budget["reset_s"])] if budget else [None, None]
        rows.append([tenant["name"], quota and f"{_left(quota)} a minute", *budget_cells])
    console.print(table_of(["Tenant", "Quota left", "Budget left", "Renews in"], rows))
    if count > len(tenants):
        console.print(f"These have the least left, of {count:,} tenants.")
    console.print()


def _left(allowance: dict[str, Any]) -> str:
    return f"{allowance['remaining_tokens']:,} of {allowance['limit_tokens']:,}"


def _hours(time_s: float) -> str:
    hours = time_s / 3600
    return f"{hours:.1f} h" if hours < 48 else f"{hours / 24:.0f} days"
