"""`epp status` and `epp explain`."""

from json import dumps
from typing import Any
from urllib.parse import urlencode

from rich.console import Console

from epp.cli.admin.client import THIS_MACHINE, Admin
from epp.cli.admin.drain import what_is_left
from epp.cli.admin.tables import Json, open_console, table_of, text_of
from epp.telemetry.admin.words import number, percent, seconds

_STYLES = {"critical": "bold red", "warning": "yellow", "notice": "none"}


def status(*, json: Json = False, admin: Admin = THIS_MACHINE) -> None:
    """Show a running picker's troubles, endpoints, waits, rollouts and drains, and its tenants' balances."""
    report = admin.call("GET", "/api/status")
    if json:
        print(dumps(report, indent=2))
        return
    console = open_console()
    _print_troubles(console, report["troubles"])
    rollouts = {rollout["pool"]: rollout for rollout in report.get("rollouts", ())}
    for pool in report["pools"]:
        revisions = rollouts[pool["name"]]["revisions"] if pool["name"] in rollouts else ()
        _print_pool(console, pool)
        _print_endpoints(console, pool["endpoints"], {revision["name"]: revision["role"] for revision in revisions})
        _print_waits(console, pool["classes"])
    if refused := report["refused_before_a_pool"]:
        counts = ", ".join(f"{count:,} {code}" for code, count in refused.items())
        console.print(text_of(f"Refused before any pool: {counts}"), end="\n\n")
    if drains := report.get("drains"):
        states = [[d["name"], "safe to stop" if d["safe"] else f"waiting for {what_is_left([d])}"] for d in drains]
        console.print(table_of(["Drain", "State"], states), "")
    if report["tenants"]:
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
    console.print(text_of(why["sentence"]), end="\n\n")
    console.print(table_of(["Request", why["id"]], why["facts"]))
    if why["candidates"]:
        console.print("", table_of(why["columns"], why["candidates"]))
    if why["key"]:
        console.print("", table_of(["Column", "Meaning"], why["key"]))


def _print_troubles(console: Console, troubles: list[dict[str, Any]]) -> None:
    for trouble in troubles:
        where = f", pool {trouble['pool']}" if trouble["pool"] else ""
        line = f"{trouble['severity'].capitalize()}{where}: {trouble['text']}"
        console.print(text_of(line), style=_STYLES[trouble["severity"]])
    console.print("" if troubles else "No trouble.\n")


def _print_pool(console: Console, pool: dict[str, Any]) -> None:
    waiting = f"{pool['waiting']} waiting"
    if pool["waiting"]:
        waiting += f" ({pool['held_by_choice']} by choice, the longest for {seconds(pool['longest_wait_s'])})"
    facts = {
        "requests": f"{pool['in_flight']} in flight, {waiting}, {pool['finished']} finished "
        f"({pool['failed']} with an error), {pool['refused']} refused",
        "lately": f"{percent(pool['expected_cached'])} expected cache hits ({_basis(pool['known_hits'])}), "
        f"median first token {seconds(pool['median_ttft_s'])} with the wait",
        **({"fell back": f"{pool['fell_back']} to other pools"} if pool["fell_back"] else {}),
        **({"cache": "; ".join(map(_tier, pool["cache_tiers"]))} if pool["cache_tiers"] else {}),
        **({"split": _split(pool["split"])} if pool["split"] else {}),
        **pool["notes"],
    }
    title = f"Pool {pool['name']}" + (", removed" if pool["removed"] else "")
    console.print(table_of([title, f"{pool['algorithm']}, endpoints: {pool['endpoint_count']}"], facts.items()))


def _print_endpoints(console: Console, endpoints: list[dict[str, Any]], roles: dict[str, str]) -> None:
    def side(name: str | None) -> str:
        about = ", ".join(filter(None, [name, roles.get(name or "")]))
        return f" ({about})" if about else ""

    rows = [
        [
            e["name"] + side(e["side"]),
            ", ".join(filter(None, [e["out_of_service"], e["health"]])),
            *(number(e[count]) for count in ("in_flight", "running", "queued")),
            *(percent(e[share]) for share in ("kv_cache_used", "cache_hits")),
            _cache(e),
            number(e["picks"]),
        ]
        for e in endpoints
    ]
    headings = ["Endpoint", "Health", "In flight", "Running", "Queued", "KV", "Hits", "Cache", "Picks"]
    console.print("", table_of(headings, rows))
    for endpoint in endpoints:
        if endpoint["access_problem"]:
            console.print(text_of(f"Cannot use {endpoint['name']}: {endpoint['access_problem']}"), style="yellow")
        elif endpoint["scrape_problem"]:
            console.print(text_of(f"Cannot scrape {endpoint['name']}: {endpoint['scrape_problem']}"), style="yellow")
        if problem := endpoint["kv_events_problem"]:
            console.print(text_of(f"Cannot follow the KV events of {endpoint['name']}: {problem}"), style="yellow")
    console.print()


def _print_waits(console: Console, classes: list[dict[str, Any]]) -> None:
    if not any(each["waiting"] or each["p95_wait_s"] for each in classes):
        return
    rows = [
        [
            " ".join([str(each["priority"]), *each["objectives"]]),
            number(each["waiting"]),
            *(seconds(each[wait]) for wait in ("longest_wait_s", "median_wait_s", "p95_wait_s")),
            f"{each['refused']} of {each['sampled']}",
        ]
        for each in classes
    ]
    console.print(table_of(["Priority", "Waiting", "Oldest", "Median wait", "p95 wait", "Refused"], rows), "")


def _split(sides: list[dict[str, Any]]) -> str:
    wanted = ", ".join(f"{side['side']} {percent(side['share'])}" for side in sides)
    if not sides[0]["sampled"]:
        return wanted
    got = ", ".join(percent(side["observed"]) for side in sides)
    return f"{wanted}; the last {sides[0]['sampled']} under these weights went {got}"


def _tier(tier: dict[str, Any]) -> str:
    size = f", {percent(tier['filled'])} of about {tier['size_tokens']:,} tokens filled" if tier["size_tokens"] else ""
    return f"{tier['tier']} {percent(tier['expected_cached'])} of prompts{size}"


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
