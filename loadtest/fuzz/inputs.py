"""Random bytes and JSON, leaning towards what trips parsers."""

import json
from random import Random

_WORDS = [
    "model",
    '"model":',
    '"usage":{"prompt_tokens":7}',
    "data:",
    "\n\n",
    "\\",
    '"',
    "é",
    "😀",
    "\0",
    "}",
    " ",
    "hi",
]
_KEYS = ["model", "messages", "role", "content", "type", "text", "prompt", "input", "system", "stream", "image_url"]
_BYTES = b'\0\x01\x7f\x80\xff"\\{}[]:,\n'


def cut(data: bytes, rng: Random, most_bytes: int = 2**30) -> list[bytes]:
    """In pieces from empty to whole."""
    pieces = []
    at = 0
    while at < len(data):
        size = min(most_bytes, rng.choice([0, 1, 4, 5, 9, rng.randrange(100), rng.randint(0, len(data)), len(data)]))
        pieces.append(data[at : at + size])
        at += size
    return pieces


def damaged(data: bytes, rng: Random) -> bytes:
    for _ in range(rng.randint(1, 3)):
        at = rng.randint(0, len(data))
        other = rng.randint(0, len(data))
        patch = rng.choice([b"", rng.randbytes(1), bytes([rng.choice(_BYTES)]), data[other : other + 20]])
        data = data[:at] + patch + data[at + rng.choice([0, 1, 1, 1, 8, len(data)]) :]
    return data


def text(rng: Random) -> str:
    return "".join(rng.choices(_WORDS, k=rng.choice([0, 1, 3, 10, 200])))


class Members(list[tuple[str, object]]):
    """A JSON object that keeps its order and its repeated keys."""


def json_value(rng: Random, depth: int = 3) -> object:
    kind = rng.randrange(4 if depth else 2)
    if kind == 0:
        return text(rng)
    if kind == 1:
        return rng.choice([None, True, False, 0, -1, 16, 2**70, 1.5e300])
    return [json_value(rng, depth - 1) for _ in range(rng.randrange(4))] if kind == 2 else json_object(rng, depth - 1)


def json_object(rng: Random, depth: int = 3) -> Members:
    return Members((rng.choice([*_KEYS, text(rng)]), json_value(rng, depth)) for _ in range(rng.randrange(6)))


def written(value: object, rng: Random) -> str:
    """JSON, with any of the spacing and escaping that the standard allows."""
    if isinstance(value, Members):
        body = "{" + ",".join(f"{written(key, rng)}:{written(member, rng)}" for key, member in value) + "}"
    elif isinstance(value, list):
        body = "[" + ",".join(written(item, rng) for item in value) + "]"
    elif isinstance(value, str) and value.isascii() and value.isalpha() and rng.random() < 0.2:
        body = '"' + "".join(rng.choice([c, f"\\u{ord(c):04x}", f"\\u{ord(c):04X}"]) for c in value) + '"'
    else:
        body = json.dumps(value, ensure_ascii=rng.random() < 0.5)
    return rng.choice(["", "", " ", "\r\n\t"]) + body + rng.choice(["", "", " "])
