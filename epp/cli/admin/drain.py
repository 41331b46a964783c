"""`epp drain` and `epp undrain`."""

import sys
import time
from math import inf
from typing import Any
from urllib.parse import urlencode

from epp.cli.admin.client import THIS_MACHINE, Admin
from epp.common.errors import ConfigError
from epp.common.logs import printable
from routing.config.schema import Duration

POLL_S = 0.25


def drain(address: str, /, *, timeout: str | None = None, wait: bool = True, admin: Admin = THIS_MACHINE) -> None:
    """Send an endpoint no new requests, and return when its server is safe to stop.

    Parameters
    ----------
    address
        HOST:PORT or a URL, a host for all its ports, or a name that `epp status` shows.
    timeout
        Fail if it is not safe by then, as in 10m. The endpoint stays drained.
    wait
        With --no-wait, return at once.
    """
    try:
        deadline_s = time.monotonic() + (inf if timeout is None else Duration.parse(timeout))
    except ValueError as cause:
        raise ConfigError(f"--timeout: {cause}.") from None
    drains = admin.call("POST", "/api/drains/drain", {"address": address})
    names = [each["name"] for each in drains]
    subject = printable(", ".join(names))
    _warn_of(drains)
    print(f"{subject} gets no new requests.", flush=True)
    try:
        if wait:
            _wait_for(names, deadline_s, admin)
            print(f"{subject} is safe to stop. `epp undrain` puts it back in service.")
    except KeyboardInterrupt:
        raise ConfigError(f"{subject} stays drained, and is not yet safe to stop.") from None


def undrain(address: str, /, *, admin: Admin = THIS_MACHINE) -> None:
    """Put a drained endpoint back in service.

    Parameters
    ----------
    address
        As for `epp drain`.
    """
    ended = admin.call("POST", "/api/drains/undrain", {"address": address})
    print(printable(f"{', '.join(ended)} is no longer drained." if ended else f"{address} was not drained."))


def _wait_for(names: list[str], deadline_s: float, admin: Admin) -> None:
    shown = ""
    while True:
        drains = admin.call("GET", f"/api/drains?{urlencode({'name': names}, doseq=True)}")
        if len(drains) < len(names):
            raise ConfigError("It has been undrained meanwhile, so it is not safe to stop.")
        if all(each["safe"] for each in drains):
            return
        if (left := what_is_left(drains)) != shown:
            shown = left
            print(f"Waiting for {left}.", flush=True)
        if time.monotonic() >= deadline_s:
            raise ConfigError(f"It stays drained, but is not safe to stop yet: it is waiting for {left}.")
        time.sleep(POLL_S)


def what_is_left(drains: list[dict[str, Any]]) -> str:
    counts = {
        "in flight": sum(each["in_flight"] for each in drains),
        "that may be retried on it": sum(each["may_be_retried"] for each in drains),
        "in the engine": sum(each["in_engine"] for each in drains),
    }
    left = [f"{count} request{'s' * (count > 1)} {where}" for where, count in counts.items() if count]
    if any(each["awaited_replicas"] is None for each in drains):
        left.append("news of the other replicas")
    elif replicas := {replica for each in drains for replica in each["awaited_replicas"]}:
        left.append(f"{len(replicas)} other replica{'s' * (len(replicas) > 1)}")
    return ", ".join(left)


def _warn_of(drains: list[dict[str, Any]]) -> None:
    pools = sorted({pool for each in drains for pool in each["emptied_pools"]})
    warnings = [f"Pool {pool} has no endpoint left in service, and no `fallbackTo`." for pool in pools]
    if problem := drains[0]["problem"]:
        warnings.append(f"A restart of the picker would forget this drain. {problem}")
    for warning in warnings:
        print(f"epp: {printable(warning)}", file=sys.stderr)
