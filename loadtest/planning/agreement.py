"""Holds the simulator against a capture's real latencies, by replaying it at its own speed on its own fleet."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from loadtest.report.scoring import Record, quantile
from loadtest.simulation.gateway import Strategy
from loadtest.simulation.scenario import Scenario
from loadtest.simulation.simulator import simulate
from loadtest.workloads.recording import Served
from loadtest.workloads.traffic import Traffic

# Two times disagree if one is this many times the other, and by more than a network's delay.
MOST_RATIO = 1.5
NETWORK_S = 0.05
_QUANTILES = {"median": 0.5, "p90": 0.9}


def replay_warnings(traffic: Traffic, setups: Iterable[tuple[Scenario, Strategy]]) -> list[str]:
    """A capture does not say which policy served it, so it is enough that one of `setups` agrees with it."""
    recording = traffic.source.recording
    if not recording:
        return []
    if not recording.endpoints or not any(served.latency_s for served in recording.served):
        return [*recording.caveats, "the capture has no latencies, so the simulation is not checked against it."]
    seed = traffic.seeds[0]
    workload = traffic.source.workload(1, seed, traffic.duration)
    found: list[list[str]] = []
    for scenario, strategy in setups:
        records = simulate(workload, replace(scenario, endpoints=recording.endpoints, changes=()), strategy, seed)
        found.append(_disagreements(recording.served, records))
        if not found[-1]:
            return recording.caveats
    closest = min(found, key=len)
    return [
        *recording.caveats,
        f"the simulator disagrees with the capture. At recorded speed on its {recording.endpoints} "
        f"endpoint{'s' if recording.endpoints > 1 else ''}, {'; '.join(closest)}. Do not rely on these "
        "figures. Give an --engine from `epp calibrate`, the --policy that served the traffic, and a capture of all "
        "that those endpoints served.",
    ]


def _disagreements(served: Sequence[Served], records: Sequence[Record]) -> list[str]:
    """Over the requests that were really answered. One that fails in the simulator counts with the time it took."""
    pairs = [(served[record.user], record) for record in records]
    figures = {
        "time to first token": [(real.ttft_s, record.waited_s) for real, record in pairs if real.ttft_s],
        "latency": [(real.latency_s, record.ended_s - record.sent_s) for real, record in pairs if real.latency_s],
    }
    lines = []
    for figure, times in figures.items():
        for name, fraction in _QUANTILES.items():
            real_s = quantile(sorted(real_s for real_s, _ in times), fraction) or 0
            simulated_s = quantile(sorted(simulated_s for _, simulated_s in times), fraction) or 0
            if max(real_s, simulated_s) > MOST_RATIO * min(real_s, simulated_s) + NETWORK_S:
                lines.append(f"{name} {figure} is {simulated_s:.2f} s simulated and {real_s:.2f} s captured")
    return lines
