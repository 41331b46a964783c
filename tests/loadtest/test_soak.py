"""The soak passes on the picker, and each of its checks fails on a picker that deserves it."""

import subprocess
import sys

import pytest

from loadtest.soak import run
from loadtest.soak.checks import Check, Findings, Footprint
from loadtest.soak.traffic import Answer, Call
from loadtest.soak.witness import Connection, Visit

BROKEN_PICKER = """
import logging, os, signal
from epp.cli.main import main
from epp.dataplane.extproc.exchange import Exchange
from epp.dataplane.extproc.relay import Relay
from epp.telemetry.metrics.page import Metrics
from routing.scheduling.reservation import Reservation

forward, echo, route, page, leaked = Exchange._forward, Relay.echo, Exchange._route, Metrics.page, []

def page_badly(self):  # The soak reads ten pages among its samples, so this leak is the same at any speed.
    leaked.extend((b"x" * 2**22, open(os.devnull)) for _ in range(10 if len(leaked) < 100 else 0))
    return page(self)

def forward_badly(self, reservation, wants_usage, original, edit):
    self._budget.buffered_bytes += 1
    forward(self, reservation, wants_usage, original, lambda: [b"".join(edit()).replace(b"1e-07", b"1E-07")])

def route_badly(self, ended_by):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if self._request.id.endswith("7"):
        raise RuntimeError("a fault")
    route(self, ended_by)

Exchange._forward, Exchange._route = forward_badly, route_badly
Relay.echo = lambda self, chunk: echo(self, chunk.replace(b"fox", b"fix"))
Metrics.page = page_badly
Reservation.release = lambda self, outcome: None
main()
"""


def test_a_short_soak_meets_every_fault_and_passes():
    command = [sys.executable, "-m", "loadtest.soak", "--minutes", "0.12"]
    soak = subprocess.run(command, capture_output=True, text=True, timeout=170)
    assert soak.returncode == 0, soak.stdout + soak.stderr
    replacements = "new configuration", "new certificate", "new picker"
    for expected in "answered", "kill", "hang", "asleep", "401", "garbage", "half cut", *replacements:
        assert f" {expected} " in soak.stdout


async def test_every_check_fails_on_a_picker_that_is_broken_in_every_way():
    findings = await run.Soak(6, seed=0, rate=30, epp=[sys.executable, "-c", BROKEN_PICKER], settle_s=2).run()
    assert set(findings.problems) == set(Check), findings.report()


CALL = Call("id", "/v1/completions", "plain", {}, b'{"model":"plain"}')
CUT_OFF = {"status": 200, "body": b"da", "error": "reset"}
FROM_ENVOY = {"status": 503, "endpoint": "a", "complete": True}
ANSWERED = {"status": 200, "body": b"data", "complete": True}
UNANSWERED = {"status": None, "reply": b"", "finished": False}
DROPPED = {"connection": Connection(dropped_at_s=15)}


def visit(endpoint="a", **changes):
    return Visit(endpoint, **{"request": CALL.body, "status": 200, "reply": b"data", "finished": True} | changes)


@pytest.mark.parametrize(
    ("answer", "visits", "failed"),
    [
        (CUT_OFF, [visit(**DROPPED)], None),
        (CUT_OFF, [visit("b", **UNANSWERED | DROPPED), visit()], Check.FAILURES),
        (CUT_OFF, [visit(connection=Connection(dropped_at_s=25))], Check.FAILURES),
        (CUT_OFF, [visit(fault="cut")], Check.FAILURES),
        (CUT_OFF, [visit(fault="stall")], Check.FAILURES),
        (FROM_ENVOY, [], Check.FAILURES),
        (FROM_ENVOY, [visit(**UNANSWERED | DROPPED)], Check.FAILURES),
        (FROM_ENVOY, [visit(reply=b"", finished=False, **DROPPED)], None),
        (ANSWERED | {"status": 503}, [visit(status=503, fault="busy")], Check.FAILURES),
        (ANSWERED | {"status": 401}, [visit(status=401, fault="unauthorized")], Check.FAILURES),
        (ANSWERED, [visit("b", status=503), visit()], None),
        (ANSWERED, [visit("b", **UNANSWERED | DROPPED), visit()], None),
        (ANSWERED, [visit("b", **UNANSWERED), visit()], Check.REQUEST_BYTES),
        (ANSWERED, [visit("b", fault="hang", **UNANSWERED), visit()], None),
        (ANSWERED, [visit(status=503), visit()], Check.REQUEST_BYTES),
        (FROM_ENVOY, [visit(fault="error", status=500)], Check.FAILURES),
        (ANSWERED | {"status": 500}, [visit(status=500, fault="error")], None),
        (ANSWERED | {"status": 500}, [visit(status=500)], Check.FAILURES),
        (ANSWERED | {"status": 500}, [visit(status=500, fault="garbage")], Check.FAILURES),
        (ANSWERED, [visit(finished=False, **DROPPED)], Check.REPLY_BYTES),
        (ANSWERED, [visit(), visit()], Check.REQUEST_BYTES),
    ],
)
def test_only_what_its_endpoint_did_to_it_or_its_connection_excuses_a_request(answer, visits, failed):
    findings = Findings()
    findings.judge_request(CALL, Answer(ended_at_s=20, **answer), visits)
    assert list(findings.problems) == ([failed] if failed else [])


@pytest.mark.parametrize("told_apart_by", ["fault_began_at_s", "introductions"])
@pytest.mark.parametrize(("hangs", "failed"), [([1, 1, 1, 2, 2, 2], []), ([1, 1, 1, 1], [Check.FAILURES])])
def test_each_picker_may_lose_three_requests_to_each_hang(told_apart_by, hangs, failed):
    findings = Findings()
    for hang in hangs:
        held = visit(fault="hang", **{told_apart_by: hang}, **UNANSWERED)
        findings.judge_request(CALL, Answer(ended_at_s=12, gave_up=True), [held])
    assert list(findings.problems) == failed


def test_warming_up_and_peaks_are_not_growth():
    findings, cold, warm, busy = Findings(), Footprint(2**20, 5), Footprint(2**27, 30), Footprint(2**29, 300)
    findings.judge_growth("It", [cold, cold, warm, warm, warm, busy, warm, busy], allocator_lets_go=True)
    assert not findings.problems


@pytest.mark.parametrize(("allocator_lets_go", "failed"), [(True, [Check.MEMORY]), (False, [])])
def test_slow_growth_is_a_leak_only_where_the_allocator_cannot_explain_it(allocator_lets_go, failed):
    findings = Findings()
    findings.judge_growth("It", [Footprint(mib * 2**20, 30) for mib in range(60, 100)], allocator_lets_go)
    assert list(findings.problems) == failed
