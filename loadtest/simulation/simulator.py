"""Runs a workload through the real routing code and simulated engines, on a virtual clock."""

from collections.abc import Callable
from functools import partial
from math import inf
from random import Random

from loadtest.report.scoring import Record
from loadtest.simulation.clients import Clients
from loadtest.simulation.gateway import Gateway, Strategy
from loadtest.simulation.scenario import Change, Scenario
from loadtest.simulation.server import Server
from loadtest.simulation.timeline import Timeline
from loadtest.workloads.model import Workload

MAX_DRAIN_S = 4 * 3600  # Ends the run of a policy that holds a request for ever.


def simulate(
    workload: Workload,
    scenario: Scenario,
    strategy: Strategy,
    seed: int = 1,
    is_worth_awaiting: Callable[[Record, float], bool] = lambda record, now_s: True,
) -> list[Record]:
    """A record for each request sent, in the order of sending.

    After the workload's end, it runs while an open request `is_worth_awaiting` at the time given.
    """
    timeline = Timeline()
    gateway = Gateway(scenario, strategy, timeline, Random(seed))
    clients = Clients(workload, timeline, Random(f"clients {seed}"), gateway.submit)
    servers: list[Server] = []

    def add_servers(count: int) -> None:
        new = [Server(scenario.profile, scenario.reports_cache, timeline, gateway.callbacks) for _ in range(count)]
        servers.extend(new)
        gateway.add(new)

    def apply(change: Change) -> None:
        if change.action == "add":
            add_servers(1)
        elif change.action == "kill":
            servers[change.endpoint].kill()
        else:
            servers[change.endpoint].slow_down(change.slowdown)

    add_servers(scenario.endpoints)
    for change in scenario.changes:
        timeline.at(change.at_s, partial(apply, change))
    clients.start()
    while not clients.done and timeline.now_s <= workload.until_s:
        timeline.step()
    for record in clients.records:
        while record.ended_s == inf and is_worth_awaiting(record, timeline.now_s):
            if timeline.now_s >= workload.until_s + MAX_DRAIN_S:
                break
            timeline.step()
    clients.stop()
    return clients.records
