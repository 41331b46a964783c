import sys

import pytest

from epp.dataplane.extproc import chunks
from loadtest.fuzz import wire
from loadtest.fuzz.targets import TARGETS, run_case
from tests.support.processes import running

SLOW_TARGETS = {"lane": 15, "kv-tracking": 60, "times": 40, "databases": 60, "xds": 60}  # How many cases each gets.


@pytest.mark.parametrize("target", TARGETS)
def test_our_parsers_agree_with_independent_ones(target):
    for seed in range(SLOW_TARGETS.get(target, 300)):
        run_case(target, seed)


def test_a_fault_is_found_and_comes_with_the_command_to_replay_it(monkeypatch):
    monkeypatch.setattr(wire, "plain_response_chunk", lambda message: chunks.plain_response_chunk(message[:-1]))
    with pytest.raises(AssertionError, match=r"python -m loadtest\.fuzz chunks --seed \d+"):
        list(map(run_case, ["chunks"] * 100, range(100)))


def test_the_command_reports_what_it_ran():
    with running([sys.executable, "-m", "loadtest.fuzz", "rewrite", "--seed=7", "--seconds=0"]) as command:
        assert command.wait(60) == 0
        assert "rewrite: 1 cases from seed 7 passed" in command.output
