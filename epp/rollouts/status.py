"""A rollout as `epp rollout status` and the live page show it."""

from collections.abc import Iterator

import msgspec

from epp.rollouts.runner import Runner
from epp.telemetry.admin.troubles import Trouble
from routing.rollout import state_machine as rollout
from routing.rollout.state_machine import Phase, Result, State


class Revision(msgspec.Struct):
    name: str
    role: str
    endpoints: int
    traffic: float


class Event(msgspec.Struct):
    """A step that was passed, or the last sample."""

    text: str
    results: tuple[Result, ...]


class Status(msgspec.Struct):
    pool: str
    phase: Phase
    summary: str
    revisions: list[Revision] = []
    results: tuple[Result, ...] = ()
    state: State | None = None
    history: list[Event] = []


def status_of(runner: Runner) -> Status:
    state = runner.state
    problem = runner.problem and f"It cannot go on: {runner.problem}"
    if not state:
        return Status(runner.name, "Failed" if problem else "Pending", problem or "Pending: the pool has no endpoints.")
    present = runner.present(state)
    weights = rollout.split_of(state, present, runner.settings.last_resort).weights
    roles = dict.fromkeys(state.retired, "retired") | dict.fromkeys(state.rolled_back, "rolled back")
    roles |= {state.stable: "stable"} | ({state.run.revision: "canary"} if state.run else {})
    revisions = [
        Revision(name, roles.get(name, "waiting"), present[name], weights.get(name, 0))
        for name in sorted({*present, *weights})
    ]
    if present and not any(rollout.split_of(state, present, last_resort=False).weights.get(name) for name in present):
        serving = "".join(
            f", so {rollout.named(name)} serves as a last resort" for name in present if weights.get(name)
        )
        problem = (
            f"No revision with weight has an endpoint{serving}: bring the stable one back, or use `promote --force`."
        )
    gone = "The canary has no endpoints, so it gets none." if state.run and state.run.revision not in present else None
    summary = " ".join(filter(None, [rollout.describe(state, runner.plan), gone, problem]))
    phase = "Failed" if problem else rollout.phase_of(state, runner.plan)
    return Status(runner.name, phase, summary, revisions, state.results, state, list(_history(state)))


def trouble_of(status: Status) -> Trouble | None:
    """A rollback is trouble for as long as the dropped revision's servers are still in the pool."""
    run = status.state and status.state.run
    has_leftovers = any(revision.role == "rolled back" and revision.endpoints for revision in status.revisions)
    if status.phase == "Failed" or (status.phase == "RolledBack" and has_leftovers) or (run and run.failed_checks):
        return Trouble("warning", f"Rollout: {status.summary}", status.pool)
    return None


def _history(state: State) -> Iterator[Event]:
    for step in state.passed_steps:
        failures = f" (failed samples before that: {step.failed_checks})" if step.failed_checks else ""
        text = f"Step {step.step + 1}, at {step.traffic}% of traffic: {rollout.GATE_WORDS[step.gate]}{failures}"
        yield Event(text, step.results)
    # Until a step takes a sample of its own, the last one is the step before's.
    if state.run:
        is_new = state.run.sampled_at is not None
    else:
        is_new = all(step.results != state.results for step in state.passed_steps)
    if state.results and is_new:
        yield Event("Last sample", state.results)
