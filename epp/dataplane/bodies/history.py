"""A conversation's earlier messages, which come again in every turn.

Hashing their bytes is many times quicker than parsing them, so what they add to a prompt is remembered by that hash.
Finding them is a guess, and parsing checks it: they must be whole messages, and a stand-in put in their place must
come out as the body's first message.
"""

import re
import secrets
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import islice

from msgspec import DecodeError
from xxhash import xxh3_128_intdigest

from epp.dataplane.bodies.prompt_text import Item, PromptText, has_too_many_objects, read_items
from routing.bounded_dict import BoundedDict

REMEMBERED_HISTORIES = 2000
MIN_BODY_BYTES = 64 * 2**10  # A shorter one is parsed about as quickly.
SEARCHED_SHARE = 0.25  # Of the body, from its end. It bounds what a body with no history loses.
MAX_MISSED_TURNS = 3  # Other replicas may have served them.
_MESSAGES = re.compile(rb'"messages"\s*:\s*\[')
_BEFORE_ROLE = re.compile(rb',\s*\{\s*"role"\s*:\s*\Z')
_BEFORE_ROLE_BYTES = 64
# Both are secret, so that no client can write the stand-in itself, or two histories with one hash.
STAND_IN_ROLE = secrets.token_hex(16)
_SEED = secrets.randbits(64)
_STAND_IN = b'{"role":"%b"}' % STAND_IN_ROLE.encode()

# By the state of the prompt's opening and the history's hash. The event loop shares it with the thread for large
# bodies, with no lock: a text in it is only ever forked, and an entry that the other took is just parsed again.
KnownHistories = BoundedDict[tuple[Hashable, int], PromptText]


@dataclass(slots=True)
class History:
    """The messages before the last reply are `body[start:end]`, and a comma follows them."""

    body: bytes
    start: int
    end: int

    @classmethod
    def find(cls, body: bytes) -> "History | None":
        if len(body) < MIN_BODY_BYTES or not (end := next(_commas_before_replies(body, len(body)), None)):
            return None
        messages = _MESSAGES.match(body, body.find(b'"messages"', 0, end), end)
        return cls(body, messages.end(), end) if messages else None

    def body_with_stand_in(self) -> bytes:
        return b"".join([self.body[: self.start], _STAND_IN, self.body[self.end :]])

    def put_back(self, with_stand_in: bytes) -> list[bytes | memoryview]:
        """Undoes `body_with_stand_in`, after any edits to that. The history itself is not copied."""
        before, _, after = with_stand_in.partition(_STAND_IN)
        return [before, memoryview(self.body)[self.start : self.end], after]

    def after(self, opening: PromptText, known: KnownHistories) -> PromptText:
        """The prompt's text up to the last reply. Only what no earlier turn has brought is parsed."""
        view, state = memoryview(self.body), opening.state()
        key = state, xxh3_128_intdigest(view[self.start : self.end], _SEED)
        if not (text := known.get(key)):
            text, start = opening, self.start
            for end in islice(_commas_before_replies(self.body, self.end), MAX_MISSED_TURNS + 1):
                if earlier := known.pop((state, xxh3_128_intdigest(view[self.start : end], _SEED)), None):
                    text, start = earlier.fork(), end + 1
                    break
            text.add_items(_read_messages(view[start : self.end]))
            text.hashed()
        known.remember(key, text)
        text = text.fork()
        text.billing_key = opening.billing_key
        return text


def _read_messages(between_brackets: memoryview) -> list[Item]:
    if has_too_many_objects(json := b"".join([b"[", between_brackets, b"]"])):
        raise DecodeError("too many objects")
    if not (messages := read_items(json)):
        raise DecodeError("a comma follows no message")
    return messages


def _commas_before_replies(body: bytes, end: int) -> Iterator[int]:
    """The latest first."""
    start = len(body) - int(len(body) * SEARCHED_SHARE)
    while (end := body.rfind(b'"assistant"', start, end)) >= 0:
        if not (before := _BEFORE_ROLE.search(body, end - _BEFORE_ROLE_BYTES, end)):
            return
        yield before.start()
