import json
from collections import Counter
from itertools import combinations, islice, pairwise
from statistics import fmean

import pytest

from epp.common.errors import ConfigError
from epp.dataplane.bodies.apis import Api
from epp.dataplane.bodies.request_reader import read_body
from loadtest.workloads.prompts import Transcript
from loadtest.workloads.synthetic import BUILT_IN, MAX_CONTEXT_TOKENS
from routing.model.request import Request
from tests.support.prefixes import shared_length


def turns_of(workload):
    return [turn for user in workload.users for turn in islice(user.turns, 70)]


def text_of(transcript, salt=0):
    return "".join(message["content"] for message in transcript.messages(salt))


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_seed_gives_one_workload_and_another_seed_another(name):
    source = BUILT_IN[name]
    first = source.workload(3, seed=1)
    assert turns_of(first) == turns_of(first) == turns_of(source.workload(3, seed=1))
    assert turns_of(first) != turns_of(source.workload(3, seed=2))


@pytest.mark.parametrize("name", BUILT_IN)
def test_text_shares_exactly_the_prefixes_that_the_hashes_do(name):
    transcripts = [turn.transcript for turn in turns_of(BUILT_IN[name].workload(2))[:12]]
    for one, other in combinations(transcripts, 2):
        assert len(text_of(one)) == 4 * one.tokens
        shared_blocks = shared_length(one.block_hashes(64), other.block_hashes(64))
        size = shared_blocks * 256
        assert text_of(one)[:size] == text_of(other)[:size]
        if size + 256 + 32 <= 4 * min(one.tokens, other.tokens):
            assert text_of(one)[: size + 256 + 32] != text_of(other)[: size + 256 + 32]


@pytest.mark.parametrize("name", ["agents", "chat"])
def test_the_picker_reads_from_the_text_what_the_simulator_is_given(name):
    def read(transcript):
        request = read_body(Request(), Api.CHAT, json.dumps({"messages": transcript.messages()}).encode())
        return request.prompt

    follows = []
    for earlier, later in pairwise(turn.transcript for turn in turns_of(BUILT_IN[name].workload(1))):
        follows.append(later.prompt().previous_turn_key == earlier.prompt().turn_key)
        assert (read(later).previous_turn_key == read(earlier).turn_key) == follows[-1]
        assert len(later.prompt().blocks) == pytest.approx(len(read(later).blocks), abs=1)
    assert set(follows) == {True, False}


def test_another_salt_shares_no_text():
    transcript = Transcript().then("a", 100_000)
    assert shared_length(text_of(transcript, 1), text_of(transcript, 2)) < 32


def test_agents_have_long_contexts_that_grow_a_little_each_turn():
    workload = BUILT_IN["agents"].workload(48)
    turns = turns_of(workload)
    assert 55_000 < fmean(turn.transcript.tokens for turn in turns) < 80_000
    assert max(turn.transcript.tokens for turn in turns) <= MAX_CONTEXT_TOKENS
    assert max(turn.think_s for turn in turns) == 30
    assert workload.users[-1].start_s < 120
    assert (workload.scored_from_s, workload.until_s) == (400, 2400)


@pytest.mark.parametrize(("name", "prefixes"), [("shared-prefix", 150), ("hot-prefix", 1)])
def test_questions_follow_a_few_long_prefixes(name, prefixes):
    transcripts = [turn.transcript for turn in turns_of(BUILT_IN[name].workload(10))]
    assert {transcript.tokens for transcript in transcripts} == {7_200}
    assert len({transcript.first(6_000) for transcript in transcripts}) == prefixes
    assert len(set(transcripts)) == len(transcripts)


def test_bursts_keep_the_mean_rate_for_as_long_as_asked():
    workload = BUILT_IN["bursts"].workload(10, seconds=600)
    assert len(workload.users) == pytest.approx(6_000, rel=0.05)
    assert max(Counter(int(user.start_s) for user in workload.users).values()) > 45


def test_clipped_prompts_still_end_with_the_user():
    for turn in turns_of(BUILT_IN["chat"].workload(5).clipped(900, 7)):
        assert turn.transcript.tokens <= 900
        assert turn.output_tokens <= 7
        assert turn.transcript.messages()[-1]["role"] == "user"


def test_a_workload_too_large_to_hold_is_refused():
    with pytest.raises(ConfigError, match="Lower the load"):
        BUILT_IN["unique"].workload(1e6)
