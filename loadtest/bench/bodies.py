"""Request bodies like an agent's: conversations of many turns, with the quotes and line ends that JSON must escape."""

import json
import random
from collections.abc import Iterator
from itertools import count

from loadtest.model_server.server import DEFAULT_MODEL

CONVERSATIONS = 16
TURNS_A_CONVERSATION = 8  # So one request in eight has a cold prompt.
_WORDS = ["the", "request", "def", "return", "self.value", '"name":', "of", "cache\n", "    if", "(x)", "model", "é"]
_CONVERSATION, _TURN = b"<conversation>", b"<turn>"


def chat_bodies(size_bytes: int, stream: bool, seed: int, turns: int = TURNS_A_CONVERSATION) -> Iterator[bytes]:
    rng, messages, room = random.Random(seed), list[dict[str, str]](), size_bytes - 200
    while room > 0:
        length = min(room, int(rng.lognormvariate(7.5, 1.2)) + 40)
        text = " ".join(rng.choices(_WORDS, k=length // 7))
        messages.append({"role": ("user", "assistant")[len(messages) % 2], "content": text})
        room -= len(json.dumps(messages[-1], ensure_ascii=False).encode()) + 2
    messages = [{"role": "system", "content": _CONVERSATION.decode()}, *messages]
    messages.append({"role": "user", "content": _TURN.decode()})
    body = json.dumps({"model": DEFAULT_MODEL, "stream": stream, "messages": messages}, ensure_ascii=False).encode()
    head, rest = body.split(_CONVERSATION)
    middle, tail = rest.split(_TURN)
    for number in count():
        slot, turn = number % CONVERSATIONS, number // CONVERSATIONS
        conversation = b"%d.%d.%d" % (seed, slot, (turn + slot) // turns)
        yield b"".join([head, conversation, middle, b"%d" % number, tail])
