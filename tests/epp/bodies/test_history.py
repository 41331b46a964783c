import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from epp.dataplane.bodies import history, prompt_text
from epp.dataplane.bodies.apis import Api
from epp.dataplane.bodies.request_reader import read_body
from loadtest.fuzz.targets import run_case
from routing.bounded_dict import BoundedDict
from routing.model.request import Request


def turn(number, **fields):
    messages = [{"role": "user", "content": "tide " * 20_000}]
    for n in range(number):
        messages += {"role": "assistant", "content": f"reply {n}"}, {"role": "user", "content": f"question {n}"}
    return json.dumps({"model": "m", "messages": messages, **fields}).encode()


def read(body, known=None):
    return read_body(Request(), Api.CHAT, body, known=known)


@pytest.fixture
def parsed(monkeypatch):
    """How many messages of each history were parsed."""
    counts = []

    def read_items(messages):
        counts.append(len(items := prompt_text.read_items(messages)))
        return items

    monkeypatch.setattr(history, "read_items", read_items)
    return counts


def test_only_the_messages_that_no_earlier_turn_brought_are_parsed(parsed):
    known = BoundedDict(10)
    for number in 1, 2, 2, 3, 7, 12:
        assert read(turn(number), known) == read(turn(number))
    assert parsed == [1, 2, 2, 8, 23]


def test_a_conversation_is_remembered_once_and_keeps_none_of_its_bodies():
    known = BoundedDict(10)
    for number in range(1, 9):
        body = bytes(turn(number))
        references = sys.getrefcount(body)
        read(body, known)
        assert sys.getrefcount(body) == references
    assert len(known) == 1


@pytest.mark.parametrize("change", [{"cache_salt": "s"}, {"tools": [{"name": "f"}]}, {"system": "Be brief."}])
def test_a_history_is_read_afresh_when_what_precedes_it_in_the_prompt_changes(change):
    first = read(turn(1), known := BoundedDict(10))
    second = read(turn(2, **change), known)
    assert second == read(turn(2, **change))
    assert not set(first.prompt.blocks) & set(second.prompt.blocks)


def test_a_model_cannot_hide_among_the_messages():
    body = turn(2).replace(b'"reply 0"}', b'"reply 0"}], "model": "other", "messages": [{"role": "user"}')
    assert read(body, BoundedDict(10)).model == json.loads(body)["model"] == "other"


def test_a_history_with_too_many_objects_is_not_parsed(parsed):
    body = turn(2).replace(b'"reply 0"}', b'"reply 0"}' + b",{}" * prompt_text.MAX_BRACES)
    request = read(body, BoundedDict(10))
    assert (request.model, request.prompt.blocks, request.prompt.size_bytes, parsed) == ("m", [], len(body), [])


LONG = json.dumps({"role": "user", "content": "tide " * 20_000}).encode()
REPLY = b'{"role": "assistant", "content": "ebb"}'
ESCAPED_REPLY = rb'{"role": "\u0061ssistant", "content": "flow"}'


@pytest.mark.parametrize(
    "members",
    [
        b'"metadata": {"messages": [%b, %b]}, "messages": [%b]' % (LONG, REPLY, ESCAPED_REPLY),
        b'"messages": [%b, %b], "messages": [%b]' % (LONG, REPLY, ESCAPED_REPLY),
        b'"metadata": %b, "messages": [ , %b]' % (LONG, REPLY),
    ],
    ids=["another list", "a repeated key", "a stray comma"],
)
def test_what_only_looks_like_a_history_is_read_whole(members):
    body = b'{"model": "m", %b}' % members
    assert read(body, BoundedDict(10)) == read(body)


def test_a_conversation_with_more_parts_than_are_read_is_followed_from_turn_to_turn():
    parts = [{"type": "text", "text": "tide"}] * 10
    messages = [{"role": role, "content": parts} for role in ("user", "assistant") * (prompt_text.MAX_ITEMS // 19)]
    known, keys = BoundedDict(10), []
    for end in range(len(messages) - 11, len(messages), 2):
        body = json.dumps({"messages": messages[:end]}).encode()
        request = read(body, known)
        assert request == read(body)
        keys += request.prompt.previous_turn_key, request.prompt.turn_key
    assert keys[1:-1:2] == keys[2::2]


def test_openings_with_the_same_text_in_other_parts_do_not_share_a_history():
    read(turn(2, system=[{}] * prompt_text.MAX_ITEMS), known := BoundedDict(10))
    assert read(turn(2), known) == read(turn(2))


def test_a_history_is_not_known_by_a_hash_that_a_client_could_work_out():
    """With its seed known, xxHash is easy to collide, and a history would pass for one with less text."""
    script = "from tests.epp.bodies.test_history import *; read(turn(1), known := BoundedDict(1)); print(*known)"
    assert len({subprocess.check_output([sys.executable, "-c", script], timeout=60) for _ in range(2)}) == 2


@pytest.mark.parametrize("max_items", [3, 12])
def test_turns_add_up_to_the_whole_wherever_the_bound_on_items_falls(max_items, monkeypatch):
    monkeypatch.setattr(prompt_text, "MAX_ITEMS", max_items)
    for seed in range(40):
        run_case("histories", seed)


def test_a_turn_may_be_read_while_the_other_thread_is_partway_through_one(monkeypatch):
    read(turn(2), known := BoundedDict(1))

    def read_items(messages):
        monkeypatch.undo()
        with ThreadPoolExecutor(1) as thread:
            for number in 2, 4, 3:
                assert thread.submit(read, turn(number), known).result() == read(turn(number))
        return prompt_text.read_items(messages)

    monkeypatch.setattr(history, "read_items", read_items)
    for number in 3, 4:
        assert read(turn(number), known) == read(turn(number))
    assert history.read_items is not read_items
    assert len(known) == 1
