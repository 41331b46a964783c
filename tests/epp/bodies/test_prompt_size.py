"""Text that a server reads counts as load and quota, wherever in the body it is."""

import json

import pytest

from epp.dataplane.bodies import prompt_text
from routing.bounded_dict import BoundedDict
from tests.epp.bodies.test_history import read, turn


@pytest.mark.parametrize("field", ["content", "output", "text", "thinking", "arguments", "input", "tool_calls"])
def test_text_beyond_the_items_that_are_read_still_counts(field):
    items = [{}] * prompt_text.MAX_ITEMS + [{field: "tide " * 1000}]
    for members in {"input": items}, {"messages": [{"role": "user", "content": items}]}:
        assert read(json.dumps(members).encode()).prompt.size_bytes > 5000


@pytest.mark.parametrize("field", ["prompt", "input"])
@pytest.mark.parametrize("messages", [[{"role": "user", "content": "hi"}], json.loads(turn(2))["messages"]])
def test_messages_do_not_hide_the_prompt_of_another_api(field, messages):
    without, both = (json.dumps({"messages": messages, **more}).encode() for more in ({}, {field: "tide " * 1000}))
    assert read(both, BoundedDict(10)) == read(both)
    assert read(both).prompt.size_bytes > read(without).prompt.size_bytes + 5000


def test_messages_of_an_unknown_shape_count_as_the_whole_body():
    body = turn(2).replace(b'"reply 0"', b'"reply 0", "type": 1')
    assert read(body, BoundedDict(10)).prompt.size_bytes == len(body)


@pytest.mark.parametrize("content", [None, ""])
def test_empty_content_does_not_hide_a_tools_output(content):
    item = {"type": "function_call_output", "content": content, "output": "tide " * 1000}
    assert read(json.dumps({"input": [item]}).encode()).prompt.size_bytes > 5000
