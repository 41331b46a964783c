import json
import re
from datetime import UTC, datetime
from itertools import islice

import msgspec
import pytest

from epp.common.errors import ConfigError
from epp.telemetry.capture.records import Access, CaptureData, Event, EventMetadata, Payload
from loadtest.simulation.gateway import Strategy
from loadtest.simulation.scenario import Scenario
from loadtest.simulation.simulator import simulate
from loadtest.workloads.traces import open_source
from tests.support.extproc import chat_body
from tests.support.prefixes import shared_length

FIRST = {"timestamp": 1000, "input_length": 1100, "output_length": 5, "hash_ids": [1, 2, 3]}
SECOND = {"timestamp": 5000, "input_length": 1536, "output_length": 9, "hash_ids": [1, 2, 4]}
SESSION = {"session": "a", "turns": [[1000, 10, 0, -1, 0], [1500, 20, 99, 0, 960], [1600, 30, 2, 0, 500]]}


@pytest.fixture
def trace(tmp_path):
    def write(*lines, encoding="utf-8", end="\n"):
        text = "".join((line if isinstance(line, str) else json.dumps(line)) + end for line in lines)
        (tmp_path / "trace.jsonl").write_bytes(text.encode(encoding))
        return str(tmp_path / "trace.jsonl")

    return write


def shared_tokens(one, other):
    return shared_length(one.transcript.block_hashes(1), other.transcript.block_hashes(1))


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n\r\n"), ("utf-8", "\r")])
def test_a_mooncake_trace_keeps_its_times_lengths_and_prefixes(trace, encoding, end):
    early, late = open_source(trace(SECOND, FIRST, encoding=encoding, end=end)).workload(2).users
    assert (early.start_s, late.start_s) == (0, 2)
    assert [(user.turns[0].transcript.tokens, user.turns[0].output_tokens) for user in (early, late)] == [
        (1100, 5),
        (1536, 9),
    ]
    assert shared_tokens(early.turns[0], late.turns[0]) == 1024


def test_requests_stamped_alike_are_spread_over_the_clocks_tick(trace):
    workload = open_source(trace(*[FIRST | {"timestamp": 3000 * (n // 50)} for n in range(150)])).workload()
    starts = [user.start_s for user in workload.users]
    assert len(set(starts)) == 150
    assert starts[49] < 3 <= starts[50]
    assert (workload.scored_from_s, workload.until_s) == (0.9, 9)


def test_recorded_conversations_keep_their_prefixes_and_share_none_between_plays(trace):
    one, other = (list(islice(user.turns, 4)) for user in open_source(trace(SESSION)).workload(2).users)
    opening, follow_up, branch, again = one
    assert [turn.transcript.tokens for turn in one] == [1000, 1500, 1600, 1000]
    assert [turn.think_s for turn in one[:3]] == [0, 30, 2]
    assert (shared_tokens(opening, follow_up), shared_tokens(opening, branch)) == (1000, 500)
    assert follow_up.transcript.prompt().previous_turn_key == opening.transcript.prompt().turn_key
    assert shared_tokens(opening, again) == shared_tokens(opening, other[0]) == 0


def test_recorded_pauses_are_kept_up_to_the_cap(trace):
    [user] = open_source(trace(SESSION)).workload(1, max_pause_s=600).users
    assert [turn.think_s for turn in islice(user.turns, 3)] == [0, 99, 2]


@pytest.mark.parametrize(
    ("first", "broken", "cause"),
    [
        (FIRST, '{"timestamp": 1', "truncated"),
        (FIRST, "[1, 2]", "Expected `object`"),
        (FIRST, {"timestamp": 1}, "input_length"),
        (FIRST, FIRST | {"output_length": -1}, "output_length"),
        (FIRST, FIRST | {"timestamp": "noon"}, "timestamp"),
        (FIRST, FIRST | {"hash_ids": [1]}, "1100 tokens need 3"),
        (SESSION, {"turns": []}, "turns"),
        (SESSION, {"turns": [[1, 2, 3]]}, "turns[0]"),
        (SESSION, {"turns": [[9, 1, 0, 0, 0]]}, "no earlier turn"),
        (SESSION, {"turns": [[9, 1, 0, -1, 0], [20, 1, 0, 0, 10]]}, "turn 1 shares 10 tokens"),
    ],
)
def test_a_broken_trace_gives_its_file_its_line_and_the_cause(trace, first, broken, cause):
    with pytest.raises(ConfigError, match=rf"trace\.jsonl:3: .*{re.escape(cause)}"):
        open_source(trace(first, "", broken))


def test_an_empty_trace_and_an_unknown_name_say_so(trace):
    with pytest.raises(ConfigError, match="empty"):
        open_source(trace())
    with pytest.raises(ConfigError, match="one of: agents"):
        open_source("agent")


def captured(at_s, body, output_tokens):
    time = datetime.fromtimestamp(1e9 + at_s, UTC)
    access = Access(1, time, "id", "POST", "/v1/chat/completions", "llama", "t", len(body), output_tokens=output_tokens)
    sent = CaptureData(Payload("application/json", "INPUT", body.decode(), "JSON"))
    return msgspec.json.encode(Event(sent, EventMetadata("id", time), "0", access)).decode()


def test_a_capture_replays_in_the_simulator_with_its_prefixes_and_turns_but_not_its_text(trace, tmp_path):
    secret = "confidential " * 600
    path = trace(
        captured(0, chat_body(secret), 11),
        captured(5, chat_body(secret, "Yes.", "Why? " * 100), 22),
        captured(7, chat_body(secret + "And this?"), 33),
        captured(9, chat_body(secret, model="other"), 44),
        captured(9, b"{}", 0),
    )
    workload = open_source(path).workload()
    assert workload == open_source(str(tmp_path)).workload()
    opening, follow_up, _, _ = [user.turns[0] for user in workload.users]
    assert follow_up.transcript.prompt().previous_turn_key == opening.transcript.prompt().turn_key
    assert "confidential" not in str(follow_up.transcript.messages())
    records = simulate(workload, Scenario(endpoints=1), Strategy())
    assert [(r.sent_s, r.output_tokens, r.cached_tokens) for r in records] == [
        (0, 11, 0),
        (5, 22, 1920),
        (7, 33, 1920),
        (9, 44, 0),
    ]


def test_a_trace_in_another_encoding_is_refused_with_the_fix(trace):
    with pytest.raises(ConfigError, match=r":1: .*in UTF-8"):
        open_source(trace(FIRST, encoding="utf-16"))
