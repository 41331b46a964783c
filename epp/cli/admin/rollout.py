"""`epp rollout`: looks at and steers the rollouts of a running picker."""

from json import dumps
from typing import Any

from cyclopts import App

from epp.cli.admin.client import THIS_MACHINE, Admin
from epp.common.logs import printable
from routing.rollout.state_machine import named

app = App("rollout", help="Look at and steer a rollout.")
_VERDICTS = {True: "passed", False: "failed", None: "inconclusive"}


@app.command(sort_key=0)
def status(*, json: bool = False, admin: Admin = THIS_MACHINE) -> None:
    """Show each rollout's step, its revisions, the steps that it has passed and its last sample.

    Parameters
    ----------
    json
        Print the whole state as JSON.
    """
    rollouts = admin.call("GET", "/api/rollouts")
    if json:
        print(dumps(rollouts, indent=2))
    else:
        print("\n\n".join(map(_text, rollouts)) or "No pool has a `rollout` in its configuration.")


@app.command(sort_key=1)
def promote(*, pool: str | None = None, force: str | None = None, admin: Admin = THIS_MACHINE) -> None:
    """End the current manual or analysis step, and go to the next.

    Parameters
    ----------
    pool
        Needed when several pools have a rollout.
    force
        Make this revision the stable one now, with no steps, even if it was retired or rolled back.
    """
    _send(admin, action="promote", pool=pool, force=force)


@app.command(sort_key=2)
def pause(*, pool: str | None = None, admin: Admin = THIS_MACHINE) -> None:
    """Hold the weights, the clock and the analysis where they are."""
    _send(admin, action="pause", pool=pool)


@app.command(sort_key=3)
def resume(*, pool: str | None = None, admin: Admin = THIS_MACHINE) -> None:
    """Go on after a pause, or give a failed step another try."""
    _send(admin, action="resume", pool=pool)


@app.command(sort_key=4)
def rollback(*, pool: str | None = None, admin: Admin = THIS_MACHINE) -> None:
    """Return all traffic to the stable revision, or after a finished rollout to the one before it."""
    _send(admin, action="rollback", pool=pool)


def _send(admin: Admin, **command: str | None) -> None:
    print(_text(admin.call("POST", "/api/rollouts/command", command)))


def _text(rollout: dict[str, Any]) -> str:
    width = max((len(named(revision["name"])) for revision in rollout["revisions"]), default=0)
    lines = [f"{rollout['pool']}: {rollout['summary']}"]
    lines += [
        f"  {named(r['name']):{width}}  {r['role']:11} {r['traffic']:3g}% of traffic, endpoints: {r['endpoints']}"
        for r in rollout["revisions"]
    ]
    for event in rollout["history"]:
        lines.append(f"  {event['text']}")
        lines += [f"    {r['name']} {_VERDICTS[r['passed']]}: {r['message']}" for r in event["results"]]
    return "\n".join(map(printable, lines))
