"""Closed loops, mixes and SDK clients in the simulator."""

import json
from collections import Counter
from dataclasses import replace
from itertools import islice
from statistics import fmean

import pytest

from epp.common.errors import ConfigError
from loadtest.engine.model import Profile
from loadtest.report.scoring import class_scores
from loadtest.simulation.baselines import BASELINES, flow_control
from loadtest.simulation.gateway import Strategy
from loadtest.simulation.scenario import Change, Scenario
from loadtest.simulation.simulator import simulate
from loadtest.workloads.mixes import open_workload
from loadtest.workloads.model import Turn, open_loop
from loadtest.workloads.prompts import Transcript
from loadtest.workloads.sdk import Sdk
from loadtest.workloads.synthetic import BUILT_IN
from routing.config.pool import Limits, PoolSettings

ONE = Scenario(endpoints=1)
PLAIN = BASELINES["round-robin"]


def turn(name, output_tokens):
    return Turn(Transcript().then(name, 100), output_tokens)


def behind_a_long_reply(sdk, strategy, scenario=ONE):
    """The record of a request that comes a second into a reply of about 30 s."""
    workload = replace(open_loop([(0, turn("long", 5000)), (1, turn("short", 5))], until_s=2), sdk=sdk)
    first, second = simulate(workload, scenario, strategy)
    assert first.succeeded
    return second


def one_at_a_time(waiting):
    return Strategy(PoolSettings("simulated", limits=Limits(max_concurrent_requests=1, max_queue_size=waiting)))


def test_users_never_run_out_of_turns():
    records = simulate(BUILT_IN["chat"].workload(1, seconds=2000), ONE, PLAIN)
    assert len(records) > 150
    assert 1950 < records[-1].sent_s <= 2000


def test_a_user_who_never_pauses_does_not_spin_on_errors():
    records = simulate(BUILT_IN["batch"].workload(1, seconds=60), Scenario(1, Profile(kv_cache_tokens=4096)), PLAIN)
    assert {record.error_status for record in records} == {400}
    assert 50 <= len(records) <= 60


def test_a_wait_in_the_router_times_out_and_is_retried_until_the_client_gives_up():
    record = behind_a_long_reply(Sdk(timeout_s=5), one_at_a_time(waiting=1))
    assert (record.error, record.retries) == ("timed out after 5 s of silence", 2)
    assert 15 + 0.75 * 1.5 <= record.waited_s <= 15 + 1.5


def test_a_retry_that_is_served_counts_its_wait_from_the_first_attempt():
    record = behind_a_long_reply(Sdk(timeout_s=20), one_at_a_time(waiting=1))
    assert (record.succeeded, record.retries, record.sent_s) == (True, 1, 1)
    assert record.ttft_s > 25


def test_a_refusal_is_retried_after_its_retry_after():
    record = behind_a_long_reply(Sdk(retries=3), one_at_a_time(waiting=0))
    assert (record.error_status, record.retries, record.waited_s) == (429, 3, 3)
    assert behind_a_long_reply(None, one_at_a_time(waiting=0)).waited_s == 0


def test_a_wait_in_the_engine_times_out_too_but_a_long_stream_does_not():
    record = behind_a_long_reply(Sdk(timeout_s=5), PLAIN, Scenario(1, Profile(max_running=1)))
    assert (record.error, record.retries) == ("timed out after 5 s of silence", 2)


def test_a_client_that_gives_up_frees_its_place_in_the_router_and_the_engine():
    arrivals = [(0, turn("long", 5000)), (1, turn("given up", 50_000)), (28, turn("later", 5))]
    workload = replace(open_loop(arrivals, until_s=30), sdk=Sdk(timeout_s=10, retries=0))
    strategy = Strategy(PoolSettings("simulated", limits=Limits(max_concurrent_requests=2)))
    _, given_up, later = simulate(workload, Scenario(1, Profile(max_running=1)), strategy)
    assert (given_up.succeeded, later.succeeded) == (False, True)


@pytest.mark.parametrize("retries_streams", [False, True])
def test_only_clients_that_retry_streams_survive_the_death_of_an_endpoint(retries_streams):
    workload = replace(BUILT_IN["unique"].workload(10, seconds=20), sdk=Sdk(retries_streams=retries_streams))
    records = simulate(workload, Scenario(changes=(Change(10, "kill"),)), PLAIN)
    assert all(record.succeeded for record in records) == retries_streams


def test_long_pauses_and_long_replies_are_as_long_as_they_are_said_to_be():
    def turns(name, **options):
        return [each for user in BUILT_IN[name].workload(50, **options).users for each in islice(user.turns, 70)]

    pauses = [each.think_s for each in turns("agents", max_pause_s=600)]
    assert (max(pauses), fmean(pauses)) == (600, pytest.approx(60, rel=0.2))  # The recorded mean is 60 s.
    assert fmean(each.output_tokens for each in turns("reasoning")) > 3000


@pytest.fixture
def mix(tmp_path):
    def write(*classes):
        (tmp_path / "mix.yaml").write_text(json.dumps({"classes": classes, "duration": "1m"}))
        return open_workload(str(tmp_path / "mix.yaml"))

    return write


FLOOD = {"name": "bulk", "workload": "batch", "load": 40}
LIGHT = {"name": "light", "workload": "unique", "load": 0.5}


def test_a_mix_scales_every_class_and_finds_traces_beside_its_file(mix, tmp_path):
    (tmp_path / "own.jsonl").write_text('{"turns": [[300, 3, 1, -1, 0]]}')
    workload = mix(FLOOD, {"name": "own", "workload": "own.jsonl", "load": 3}).workload(0.5)
    assert Counter(user.request_class.name for user in workload.users) == {"bulk": 20, "own": 2}
    assert (workload.scored_from_s, workload.until_s) == (30, 60)


@pytest.mark.parametrize("edge", [{"priority": 10}, {"tenant": "light"}], ids=str)
def test_a_classs_priority_and_tenant_reach_the_routers_queue(mix, edge):
    def light_ttft_s(light):
        workload = mix(FLOOD, light).workload()
        records = simulate(workload, ONE, flow_control(3))
        return class_scores(workload, records, Profile().cold_prefill_s)["light"].mean_ttft_s

    assert light_ttft_s(LIGHT | edge) < light_ttft_s(LIGHT) / 4


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        ([], "classes"),
        ([FLOOD, FLOOD], "the same `name`"),
        ([FLOOD | {"tenant": "a\nb"}], "letters, digits"),
        ([FLOOD | {"ttft": "soon"}], "not a duration"),
        ([FLOOD | {"workload": "absent"}], "no such file or workload"),
    ],
)
def test_a_broken_mix_names_the_cause(mix, classes, message):
    with pytest.raises(ConfigError, match=message):
        mix(*classes)
