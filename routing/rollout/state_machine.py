"""The rollout's state machine, after OME's: plain functions from one state to the next.

Times are the wall clock's, since the state outlives the process and is shared between replicas.
"""

import operator
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal

import msgspec
from msgspec.structs import replace

from routing.config.pool import Split
from routing.config.rollout import Analysis, Canary, Metric, Operator, Rollout, Step
from routing.model.endpoint import EndpointSpec

# Ours, OME's, a LeaderWorkerSet's, a Deployment's and a StatefulSet's.
REVISION_LABELS = (
    "revision",
    "ome.io/revision-hash",
    "leaderworkerset.sigs.k8s.io/template-revision-hash",
    "pod-template-hash",
    "controller-revision-hash",
)
REMEMBERED_REVISIONS = 1000
_COMPARE = {"LT": operator.lt, "LTE": operator.le, "GT": operator.gt, "GTE": operator.ge}
_WORDS_IF_PASSED = {"LT": "under", "LTE": "at most", "GT": "over", "GTE": "at least"}
_WORDS_IF_FAILED = {"LT": "not under", "LTE": "over", "GT": "not over", "GTE": "under"}

Gate = Literal["analysis", "operator", "pause", "capacity"]  # What ended a step.
GATE_WORDS: dict[Gate, str] = {
    "analysis": "its checks passed",
    "operator": "an operator approved it",
    "pause": "it ran for the whole pause",
    "capacity": "it had enough ready endpoints",
}
Phase = Literal["Stable", "Pending", "Canarying", "Paused", "Failed", "RolledBack"]
Counts = Mapping[str, int]  # Of endpoints, for each revision that has any.


class NotAllowed(Exception):
    """What was asked does not fit the state. The message says why."""


class Result(msgspec.Struct, frozen=True, rename="camel"):
    name: str
    passed: bool | None  # None: inconclusive.
    message: str = ""
    value: float | None = None
    operator: Operator | None = None
    threshold: float | None = None

    @classmethod
    def of(cls, metric: Metric, value: float) -> "Result":
        passed = _COMPARE[metric.operator](value, metric.threshold)
        words = _WORDS_IF_PASSED if passed else _WORDS_IF_FAILED
        message = f"{value:.4g} is {words[metric.operator]} {metric.threshold:g}"
        return cls(metric.name, passed, message, value, metric.operator, metric.threshold)


class Run(msgspec.Struct, frozen=True, rename="camel"):
    """One canary's way through the steps."""

    revision: str
    full_set: int  # How many endpoints the stable revision had at the start: what `capacity: 100%` means.
    step: int
    since: float  # When the step began to wait for its capacity, and then when its weight was applied.
    traffic: int = 0
    weighed: bool = False  # Whether `traffic` is this step's, or still the one before's.
    failed: bool = False  # It timed out, and keeps its weight until an operator decides.
    failed_checks: int = 0
    sampled_at: float | None = None
    concluded_at: float | None = None

    def step_of(self, plan: Canary) -> Step:
        return plan.steps[min(self.step, len(plan.steps) - 1)]  # A reload may have shortened the plan.


class PassedStep(msgspec.Struct, frozen=True, rename="camel"):
    step: int
    traffic: int
    gate: Gate
    failed_checks: int = 0
    results: tuple[Result, ...] = ()  # Of its last sample.


class State(msgspec.Struct, frozen=True, rename="camel"):
    label: str
    stable: str
    run: Run | None = None
    paused_at: float | None = None
    # Neither kind is ever a canary again. The newest comes last.
    retired: tuple[str, ...] = ()
    rolled_back: tuple[str, ...] = ()
    ended_in: Literal["Stable", "RolledBack"] = "Stable"
    message: str = ""
    results: tuple[Result, ...] = ()
    passed_steps: tuple[PassedStep, ...] = ()  # Of the latest canary, also once it is promoted or rolled back.


def _revision_label(settings: Rollout, endpoints: Sequence[EndpointSpec]) -> str:
    carried = (label for label in REVISION_LABELS if any(label in endpoint.labels for endpoint in endpoints))
    return settings.revision_label or next(carried, REVISION_LABELS[0])


def revisions(label: str, endpoints: Iterable[EndpointSpec]) -> Counter[str]:
    """A server counts once, so that finding its ranks adds no capacity."""
    return Counter(endpoint.labels.get(label, "") for endpoint in endpoints if not endpoint.rank_index)


def named(revision: str) -> str:
    return revision or "(no label)"


def begin(settings: Rollout, serving: Sequence[EndpointSpec]) -> State:
    """The first state. It is never a guess, which might hand all traffic to the canary."""
    label = _revision_label(settings, serving)
    found = sorted(revisions(label, serving))
    stable = found[0] if len(found) == 1 and settings.stable_revision is None else settings.stable_revision
    if stable not in found:
        raise NotAllowed(
            f"no saved state says which revision is stable. Set `rollout.stableRevision` to a value of the "
            f"endpoints' `{label}` label: {', '.join(map(repr, found))}"
        )
    return State(label, stable)


def stopgap(settings: Rollout, serving: Sequence[EndpointSpec], earlier: Split | None) -> Split:
    """What to route by while the rollout cannot begin. Unless told which revision is stable, it moves no traffic."""
    label = _revision_label(settings, serving)
    found = revisions(label, serving)
    if settings.stable_revision is not None and settings.stable_revision in found:
        return Split(label, {settings.stable_revision: 100})
    if earlier and reaches(earlier, serving):
        return earlier
    return Split(label, {name: 100 * count / len(serving) for name, count in found.items()} or {"": 100})


def reaches(split: Split, endpoints: Iterable[EndpointSpec]) -> bool:
    return any(map(split.weights.get, revisions(split.label, endpoints)))


def split_of(state: State, present: Collection[str], last_resort: bool = True) -> Split:
    """A revision that is not named gets nothing, so a new one is safe from the moment it appears.

    With `last_resort`, some revision serves for as long as any has an endpoint.
    """
    stable = next((name for name in (state.stable, *reversed(state.retired)) if name in present), state.stable)
    weights: dict[str, float] = {stable: 100}
    if state.run and state.run.revision in present:
        weights = {stable: 100 - state.run.traffic, state.run.revision: state.run.traffic}
    if last_resort and present and not any(map(weights.get, present)):
        weights = {_least_doubted(state, present): 100}
    return Split(state.label, weights)


def _least_doubted(state: State, present: Collection[str]) -> str:
    """The canary, or else a waiting revision, or else the last to be rolled back."""
    canary = [state.run.revision] if state.run else []
    waiting = sorted(set(present).difference(state.rolled_back))
    return next(name for name in (*canary, *waiting, *reversed(state.rolled_back)) if name in present)


def phase_of(state: State, plan: Canary) -> Phase:
    run = state.run
    if run and run.failed:
        return "Failed"
    if state.paused_at is not None:
        return "Paused"
    if not run:
        return state.ended_in
    if not run.weighed:
        return "Pending"
    step = run.step_of(plan)
    return "Paused" if step.pause and step.pause.duration is None and not step.analysis else "Canarying"


def describe(state: State, plan: Canary) -> str:
    where = f"{named(state.stable)} has all traffic"
    if run := state.run:
        where = f"step {run.step + 1} of {len(plan.steps)}, {named(run.revision)} has {run.traffic}% of traffic"
    return f"{phase_of(state, plan)}, {where}. {state.message}".strip()


def advance(state: State, plan: Canary, present: Counts, ready: Counts, now: float) -> State:
    """Takes every transition that needs only the endpoints and the time."""
    if state.paused_at is not None:
        return state
    state = _choose_canary(state, present, now)
    while (run := state.run) and not run.failed:
        step = run.step_of(plan)
        if not run.weighed or run.traffic != step.traffic:
            # A fleet that has shrunk since the start cannot be asked for more than it has.
            needed = max(step.endpoints_needed(min(run.full_set, sum(present.values()))), step.traffic > 0)
            if (have := ready.get(run.revision, 0)) < needed:
                return _await_capacity(state, run, plan, f"{have} of {needed} endpoints are ready", now)
            run = Run(run.revision, run.full_set, run.step, now, step.traffic, weighed=True)
            state = replace(state, run=run, message="")
        if step.analysis or (step.pause and (step.pause.duration is None or now < run.since + step.pause.duration)):
            break
        if not ready.get(run.revision) and step.traffic:
            return _await_capacity(state, run, plan, "no endpoint is ready", now)
        state = _next_step(state, run, plan, "pause" if step.pause else "capacity", now)
    return state


def _choose_canary(state: State, present: Counts, now: float) -> State:
    """One at a time: a newer revision waits until the canary is done, has failed or is gone."""
    run = state.run
    known = {state.stable, *state.retired, *state.rolled_back, run and run.revision}
    new = min(present.keys() - known, default=None)
    if new is None or (run and run.revision in present and not run.failed):
        return state
    if run and run.failed:
        state = roll_back(state, "it had failed")
    full_set = present.get(state.stable) or present[new]
    return replace(state, run=Run(new, full_set, 0, now), message="", results=(), passed_steps=())


def _await_capacity(state: State, run: Run, plan: Canary, shortfall: str, now: float) -> State:
    if run.weighed:
        run = replace(run, weighed=False, since=now)
    if now < run.since + plan.ready_timeout:
        return replace(state, run=run, message=f"Waiting for capacity: {shortfall}.")
    return replace(state, run=replace(run, failed=True), message=f"After readyTimeout, {shortfall}.")


def _next_step(state: State, run: Run, plan: Canary, gate: Gate, now: float) -> State:
    results = () if run.sampled_at is None else state.results
    passed = PassedStep(run.step, run.traffic, gate, run.failed_checks, results)
    state = replace(state, passed_steps=(*state.passed_steps, passed))
    if run.step + 1 < len(plan.steps):
        return replace(state, run=Run(run.revision, run.full_set, run.step + 1, now, run.traffic), message="")
    return _promoted(state, run.revision, _why_promoted(state.passed_steps))


def _why_promoted(steps: Sequence[PassedStep]) -> str:
    """A step with no gate of its own is named only if all are such."""
    shares: dict[Gate, list[str]] = {}
    for step in [step for step in steps if step.gate != "capacity"] or steps:
        shares.setdefault(step.gate, []).append(f"{step.traffic}%")
    return "; ".join(f"{GATE_WORDS[gate]} at {', '.join(at)} of traffic" for gate, at in shares.items()).capitalize()


def running_analysis(state: State, plan: Canary) -> Analysis | None:
    run = state.run
    return run.step_of(plan).analysis if run and run.weighed and not run.failed and state.paused_at is None else None


def sample_due_at(run: Run, analysis: Analysis) -> float:
    return run.since + analysis.initial_delay if run.sampled_at is None else run.sampled_at + analysis.interval


def verdict_of(results: Sequence[Result]) -> bool | None:
    verdicts = {result.passed for result in results}
    if False in verdicts:
        return False
    return None if None in verdicts else True


def sampled(state: State, plan: Canary, results: Sequence[Result], now: float) -> State:
    run = state.run
    analysis = running_analysis(state, plan)
    passed = verdict_of(results)
    assert run
    assert analysis
    why = "; ".join(f"{result.name}: {result.message}" for result in results if result.passed is passed)
    run = replace(run, sampled_at=now, concluded_at=run.concluded_at if passed is None else now)
    state = replace(state, run=run, results=tuple(results), message="")
    if passed:
        pause = run.step_of(plan).pause
        is_due = now >= run.since + ((pause and pause.duration) or 0)
        return _next_step(state, run, plan, "analysis", now) if is_due else state
    if passed is False:
        run = replace(run, failed_checks=run.failed_checks + 1)
        if run.failed_checks >= analysis.failure_limit:
            return roll_back(state, why)
        return replace(state, run=run, message=f"Failed check {run.failed_checks} of {analysis.failure_limit}: {why}.")
    stalled = now >= (run.concluded_at or run.since) + plan.ready_timeout
    if analysis.on_inconclusive == "Rollback" or (stalled and analysis.on_inconclusive == "RollbackOnStall"):
        return roll_back(state, f"the analysis was inconclusive: {why}")
    message = f"Inconclusive{' for longer than readyTimeout' if stalled else ''}: {why}."
    return replace(state, run=replace(run, failed=stalled), message=message)


def make_stable(state: State, revision: str) -> State:
    """The operator's way to overrule all that went before."""
    if not state.run or state.run.revision != revision:
        state = replace(state, passed_steps=())
    return _promoted(state, revision, "An operator forced it")


def _promoted(state: State, revision: str, why: str) -> State:
    return replace(
        state,
        stable=revision,
        run=None,
        retired=_remember(state.retired, state.stable, but=revision),
        rolled_back=tuple(name for name in state.rolled_back if name != revision),
        ended_in="Stable",
        message=f"Promoted {named(revision)}. {why}.",
        results=(),
    )


def roll_back(state: State, why: str, present: Collection[str] = ()) -> State:
    """Drops the canary. With none, undoes the last rollout, if the revision that it replaced is still `present`."""
    if state.run:
        dropped = state.run.revision
    elif state.ended_in == "RolledBack":
        return state  # So that a repeated command, or one that the analysis beat, goes no further back.
    elif state.retired and state.retired[-1] in present:
        dropped = state.stable
        state = replace(state, stable=state.retired[-1], retired=state.retired[:-1])
    else:
        raise NotAllowed("no rollout is under way, and the revision before the stable one has no endpoints")
    rolled_back = _remember(state.rolled_back, dropped)
    message = f"Rolled back {named(dropped)}: {why}."
    return replace(state, run=None, rolled_back=rolled_back, ended_in="RolledBack", message=message)


def keeping_rollbacks(stored: State, own: State) -> State:
    """The store may have missed a rollback, or lost it. Only making that revision stable undoes one."""
    if stored.run and stored.run.revision in own.rolled_back:
        stored = roll_back(stored, "the store had no record of its earlier rollback")
    known = {stored.stable, *stored.retired, *stored.rolled_back}
    missed = tuple(name for name in own.rolled_back if name not in known)
    return replace(stored, rolled_back=(*missed, *stored.rolled_back)[-REMEMBERED_REVISIONS:])


def promote(state: State, plan: Canary, now: float) -> State:
    run = state.run
    if not run:
        raise NotAllowed("no rollout is under way")
    if state.paused_at is not None:
        raise NotAllowed("the rollout is paused. Resume it first")
    if not run.weighed:
        raise NotAllowed("the step still lacks its capacity. Add endpoints, or lower its `capacity`")
    step = run.step_of(plan)
    if not step.analysis and step.pause and step.pause.duration is not None:
        raise NotAllowed(f"this step is timed, and ends in {max(0, run.since + step.pause.duration - now):.0f}s")
    return _next_step(state, run, plan, "operator", now)


def pause(state: State, now: float) -> State:
    return state if state.paused_at is not None else replace(state, paused_at=now)


def resume(state: State, now: float) -> State:
    """Time spent paused does not count. A step that had failed starts its clock again."""
    run = state.run
    if run and run.failed:
        run = replace(run, failed=False, since=now, sampled_at=None, concluded_at=None)
        return replace(state, run=run, paused_at=None, message="")
    if run and state.paused_at is not None:
        lost = now - state.paused_at
        run = replace(run, since=run.since + lost, concluded_at=run.concluded_at and run.concluded_at + lost)
    return replace(state, run=run, paused_at=None)


def _remember(names: tuple[str, ...], new: str, but: str | None = None) -> tuple[str, ...]:
    return tuple(name for name in dict.fromkeys((*names, new)) if name != but)[-REMEMBERED_REVISIONS:]
