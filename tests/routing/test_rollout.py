import random
from contextlib import suppress

import pytest

from routing.config.rollout import Rollout
from routing.config.schema import from_plain
from routing.rollout import state_machine as rollout
from routing.rollout.state_machine import NotAllowed, Result, State
from tests.support.rollouts import ALL, analysed, canary, manual
from tests.support.routing import endpoints


class Machine:
    def __init__(self, settings, **present):
        self.plan, self.state, self.now = from_plain(settings, Rollout).plan, State("revision", "v1"), 1000.0
        self.last_resort = from_plain(settings, Rollout).last_resort
        self.see(**present or {"v1": 4, "v2": 4})

    def see(self, **present):
        self.present = present
        self.wait(0)

    def wait(self, seconds):
        self.now += seconds
        self.state = rollout.advance(self.state, self.plan, self.present, self.present, self.now)

    def sample(self, *verdicts, after=10):
        self.now += after
        self.state = rollout.sampled(self.state, self.plan, [Result("m", v) for v in verdicts], self.now)
        self.wait(0)

    def promote(self):
        self.state = rollout.promote(self.state, self.plan, self.now)
        self.wait(0)

    def roll_back(self):
        self.state = rollout.roll_back(self.state, "asked", self.present)

    @property
    def shows(self):
        weights = rollout.split_of(self.state, self.present, self.last_resort).weights
        return rollout.phase_of(self.state, self.plan), {name: weight for name, weight in weights.items() if weight}


@pytest.mark.parametrize("label", rollout.REVISION_LABELS)
def test_the_only_revision_is_stable_whichever_known_label_names_it(label):
    assert rollout.begin(Rollout(), endpoints(2, **{label: "abc"})) == State(label, "abc")


@pytest.mark.parametrize("stable", [None, "typo"])
def test_the_stable_revision_is_never_guessed(stable):
    with pytest.raises(NotAllowed, match=r"stableRevision.*'v1', 'v2'"):
        rollout.begin(Rollout(stable_revision=stable), endpoints(3, revision="v1") + endpoints(1, 3, revision="v2"))


def test_blue_green_waits_for_a_full_set_and_then_moves_all_traffic():
    machine = Machine({}, v1=4, v2=3)
    assert machine.shows == ("Pending", {"v1": 100})
    machine.see(v1=4, v2=4)
    machine.wait(9999)
    assert machine.shows == ("Stable", {"v2": 100})


def test_a_timed_step_counts_from_its_weight_and_cannot_be_promoted():
    machine = Machine(canary({"traffic": 10, "capacity": "26%", "pause": {"duration": 60}}, ALL), v1=4, v2=1)
    machine.wait(500)
    machine.see(v1=4, v2=2)
    machine.wait(59)
    assert machine.shows == ("Canarying", {"v1": 90, "v2": 10})
    with pytest.raises(NotAllowed, match="ends in 1s"):
        machine.promote()
    machine.wait(1)
    assert machine.shows == ("Pending", {"v1": 90, "v2": 10})


def test_capacity_that_never_comes_fails_the_step_until_it_is_resumed():
    machine = Machine(canary(ALL, readyTimeout=60), v1=4, v2=1)
    machine.wait(60)
    machine.see(v1=4, v2=4)
    assert machine.shows == ("Failed", {"v1": 100})
    machine.state = rollout.resume(machine.state, machine.now)
    machine.wait(0)
    assert machine.shows == ("Stable", {"v2": 100})


def test_promoting_passes_one_manual_step():
    machine = Machine(canary(manual(10), manual(50), ALL))
    machine.wait(9999)
    assert machine.shows == ("Paused", {"v1": 90, "v2": 10})
    machine.promote()
    assert machine.shows == ("Paused", {"v1": 50, "v2": 50})


def test_a_promotion_says_why_and_keeps_each_step_with_its_checks():
    timed = {"traffic": 60, "pause": {"duration": 5}}
    machine = Machine(canary(analysed(10, failureLimit=2), analysed(20), manual(50), timed, ALL))
    for verdict in False, True, True:
        machine.sample(verdict)
    machine.promote()
    machine.wait(5)
    assert machine.state.message == (
        "Promoted v2. Its checks passed at 10%, 20% of traffic; an operator approved it at 50% of traffic; "
        "it ran for the whole pause at 60% of traffic."
    )
    passed = (Result("m", True),)
    assert [(step.gate, step.failed_checks, step.results) for step in machine.state.passed_steps] == [
        ("analysis", 1, passed),
        ("analysis", 0, passed),
        ("operator", 0, ()),
        ("pause", 0, ()),
        ("capacity", 0, ()),
    ]
    forced = rollout.make_stable(machine.state, "v1")
    assert (forced.message, forced.passed_steps) == ("Promoted v1. An operator forced it.", ())
    machine.see(v2=4, v3=4)
    assert machine.state.passed_steps == ()


def test_time_spent_paused_does_not_count():
    machine = Machine(canary({"traffic": 10, "pause": {"duration": 60}}, ALL))
    machine.wait(30)
    machine.state = rollout.pause(machine.state, machine.now)
    machine.wait(500)
    machine.state = rollout.resume(machine.state, machine.now)
    machine.wait(29)
    assert machine.shows == ("Canarying", {"v1": 90, "v2": 10})
    machine.wait(1)
    assert machine.shows[0] == "Stable"


def test_failures_add_up_within_a_step_and_a_breach_outweighs_an_inconclusive_metric():
    machine = Machine(canary(analysed(10, failureLimit=2, bake=100), ALL))
    machine.sample(False, None)
    machine.sample(True)
    assert machine.shows[0] == "Canarying"
    machine.sample(True, False)
    assert machine.shows == ("RolledBack", {"v1": 100})


def test_a_pass_advances_after_the_bake_and_clears_the_failures():
    machine = Machine(canary(analysed(10, failureLimit=2, bake=30), analysed(50, failureLimit=2), ALL))
    machine.sample(False)
    machine.sample(True)
    assert machine.shows[1]["v2"] == 10
    machine.sample(True)
    machine.sample(False)
    assert machine.shows == ("Canarying", {"v1": 50, "v2": 50})


@pytest.mark.parametrize(
    ("policy", "at_once", "on_stall"),
    [("Hold", "Canarying", "Failed"), ("RollbackOnStall", "Canarying", "RolledBack"), ("Rollback", "RolledBack", None)],
)
def test_an_inconclusive_sample_follows_the_policy(policy, at_once, on_stall):
    machine = Machine(canary(analysed(10, onInconclusive=policy, bake=999), ALL, readyTimeout=60))
    machine.sample(True, after=50)
    machine.sample(True, None, after=59)
    assert machine.shows[0] == at_once
    if on_stall:
        machine.sample(None, after=1)
        assert machine.shows[0] == on_stall


def test_a_rolled_back_revision_stays_so_after_it_leaves_and_another_is_promoted():
    machine = Machine(canary(manual(10), ALL))
    machine.roll_back()
    machine.see(v1=4, v3=4)
    machine.promote()
    machine.see(v1=4, v2=4, v3=4)
    assert machine.shows == ("Stable", {"v3": 100})


def test_a_finished_rollout_can_be_undone_once():
    machine = Machine({})
    machine.see(v1=4, v2=4, v3=4)
    machine.roll_back()
    machine.roll_back()
    machine.wait(1)
    assert machine.shows == ("RolledBack", {"v2": 100})


def test_a_rollout_is_not_undone_onto_a_revision_with_no_endpoints():
    machine = Machine({})
    machine.see(v2=4)
    with pytest.raises(NotAllowed, match="no endpoints"):
        machine.roll_back()


def test_traffic_returns_to_an_earlier_revision_when_the_one_that_has_it_all_is_gone():
    machine = Machine(canary(manual(100)))
    machine.see(v1=4)
    assert machine.shows[1] == {"v1": 100}
    machine.see(v1=4, v2=4)
    machine.promote()
    machine.see(v1=4)
    assert machine.shows[1] == {"v1": 100}


def test_a_newer_revision_waits_for_the_canary_and_then_starts_from_the_first_step():
    machine = Machine(canary(manual(10), manual(50), ALL))
    machine.promote()
    machine.see(v1=4, v2=4, v3=4)
    assert machine.shows[1] == {"v1": 50, "v2": 50}
    machine.see(v1=4, v3=4)
    assert machine.shows[1] == {"v1": 90, "v3": 10}


def test_a_reload_that_edits_the_plan_changes_the_current_step():
    machine = Machine(canary(manual(10), manual(20), manual(50), ALL))
    machine.promote()
    machine.plan = from_plain(canary(manual(5), manual(6), ALL), Rollout).plan
    machine.wait(0)
    assert machine.shows[1]["v2"] == 6


@pytest.mark.parametrize("seed", range(30))
def test_whatever_happens_some_endpoint_serves_and_a_rolled_back_revision_only_if_no_other_can(seed):
    rng, dropped = random.Random(seed), set()
    machine = Machine(canary(manual(0), analysed(10), {"traffic": 50, "pause": {"duration": 9}}, ALL, readyTimeout=99))
    for turn in range(300):
        with suppress(NotAllowed):
            match rng.randrange(6):
                case 0:
                    machine.see(**{f"v{1 + rng.randrange(2 + turn // 20)}": rng.randint(1, 4) for _ in range(5)})
                case 1 if rollout.running_analysis(machine.state, machine.plan):
                    machine.sample(rng.choice([True, True, False, None]))
                case 2:
                    machine.promote()
                case 3 if rng.random() < 0.2:
                    machine.roll_back()
                case 4:
                    machine.state = rng.choice([rollout.pause, *[rollout.resume] * 3])(machine.state, machine.now)
                case _:
                    machine.wait(rng.randrange(40))
        dropped.update(machine.state.rolled_back)
        assert sum(machine.shows[1].values()) == 100
        assert machine.shows[1].keys() & machine.present
        assert not dropped & machine.shows[1].keys() or dropped >= machine.present.keys()
    assert dropped


@pytest.mark.parametrize(("last_resort", "serving"), [(True, "v2"), (False, "v1")])
def test_a_rolled_back_revision_serves_only_while_no_other_has_an_endpoint(last_resort, serving):
    machine = Machine(canary(manual(10), ALL) | {"lastResort": last_resort})
    machine.roll_back()
    machine.see(v2=8)
    assert machine.shows == ("RolledBack", {serving: 100})
    machine.see(v1=1, v2=8)
    assert machine.shows == ("RolledBack", {"v1": 100})
