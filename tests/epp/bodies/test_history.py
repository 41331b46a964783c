import json
import sys

import pytest

from epp.bodies import history, prompt_text
from epp.bodies.apis import Api
from epp.bodies.request_reader import read_body
from routing.recent import Recent
from routing.request import Request


def turn(number, **fields):
    messages = [{"role": "user", "content": "tide " * 20_000}]
    for n in range(number):
        messages += {"role": "assistant", "content": f"reply {n}"}, {"role": "user", "content": f"question {n}"}
    return json.dumps({"model": "m", "messages": messages, **fields}).encode()


def read(body, known=None):
    read_body(request := Request(), Api.CHAT, body, known=known)
    return request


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
    known = Recent(10)
    for number in 1, 2, 2, 3, 7, 12:
        assert read(turn(number), known) == read(turn(number))
    assert parsed == [1, 2, 2, 8, 23]


def test_a_conversation_is_remembered_once_and_keeps_none_of_its_bodies():
    known = Recent(10)
    for number in range(1, 9):
        body = bytes(turn(number))
        references = sys.getrefcount(body)
        read(body, known)
        assert sys.getrefcount(body) == references
    assert len(known) == 1


@pytest.mark.parametrize("change", [{"cache_salt": "s"}, {"tools": [{"name": "f"}]}, {"system": "Be brief."}])
def test_a_history_is_read_afresh_when_what_precedes_it_in_the_prompt_changes(change):
    first = read(turn(1), known := Recent(10))
    second = read(turn(2, **change), known)
    assert second == read(turn(2, **change))
    assert not set(first.prompt.blocks) & set(second.prompt.blocks)


def test_a_model_cannot_hide_among_the_messages():
    body = turn(2).replace(b'"reply 0"}', b'"reply 0"}], "model": "other", "messages": [{"role": "user"}')
    assert read(body, Recent(10)).model == json.loads(body)["model"] == "other"


def test_a_history_with_too_many_objects_is_not_parsed(parsed):
    body = turn(2).replace(b'"reply 0"}', b'"reply 0"}' + b",{}" * prompt_text.MAX_BRACES)
    request = read(body, Recent(10))
    assert (request.model, request.prompt.blocks, request.prompt.size_bytes, parsed) == ("m", [], len(body), [])
