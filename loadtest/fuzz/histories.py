"""Reading a conversation turn by turn, with its history remembered, against reading each body whole."""

import json
from random import Random
from typing import Any

from epp.dataplane.bodies.apis import Api
from epp.dataplane.bodies.history import MIN_BODY_BYTES, KnownHistories
from epp.dataplane.bodies.request_reader import read_body
from loadtest.fuzz.inputs import damaged, text
from routing.bounded_dict import BoundedDict
from routing.model.request import Request

Json = dict[str, Any]


def conversation(rng: Random) -> None:
    known: KnownHistories = BoundedDict(rng.choice([1, 100]))
    layout: Json = rng.choice([{}, {"separators": (",", ":")}, {"indent": 2}, {"sort_keys": True}])
    messages = [_message(rng), {"role": "user", "content": "tide " * (MIN_BODY_BYTES // 5)}]
    fields = {name: _field(name, rng) for name in rng.sample(_FIELDS, rng.randrange(len(_FIELDS)))}
    order = {name: rng.random() for name in (*_FIELDS, "messages")}
    for _ in range(8):
        messages += [_message(rng) for _ in range(rng.randrange(6))]
        if rng.random() < 0.1:
            messages[rng.choice([0, -1, -2])] = _message(rng)
        if rng.random() < 0.2:
            changed = rng.choice(_FIELDS)
            fields[changed] = _field(changed, rng)
        members = sorted([*fields.items(), ("messages", messages)], key=lambda member: order[member[0]])
        body = json.dumps(dict(members), **layout).encode()
        at = rng.choice([0, len(body) - 300])
        for variant in body, body[:at] + damaged(body[at : at + 300], rng) + body[at + 300 :]:
            whole = read_body(Request(), Api.CHAT, variant, ["user"])
            by_turns = read_body(Request(), Api.CHAT, variant, ["user"], known)
            assert by_turns == whole, variant[-2000:]


_FIELDS = ("model", "user", "system", "cache_salt", "tools", "metadata")


def _field(name: str, rng: Random) -> object:
    """Some hold lists of messages that are not the prompt's."""
    if name in ("tools", "metadata"):
        return rng.choice([[_message(rng), _message(rng)], {"messages": [_message(rng), _message(rng)]}])
    return text(rng)


def _message(rng: Random) -> Json:
    image = {"type": "image_url", "image_url": text(rng)}
    nested = {"role": "assistant", "content": text(rng)}
    content = rng.choice([text(rng), text(rng) * 50, None, "assistant", [{"text": text(rng)}, image], [image, nested]])
    calls = {"tool_calls": [{"name": text(rng)}]} if rng.random() < 0.2 else {}
    return {"role": rng.choice(["user", "assistant", "assistant", "tool"]), "content": content, **calls}
