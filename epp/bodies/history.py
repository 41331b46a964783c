"""A conversation's earlier messages, which come again in every turn.

Hashing their bytes is many times quicker than parsing them, so what they add to a prompt is remembered by that hash.
Finding them is a guess, and parsing checks it: they must be whole messages, and the body must be whole without them.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from msgspec import DecodeError
from xxhash import xxh3_128_intdigest

from epp.bodies.prompt_text import PromptText, has_too_many_objects, read_items
from routing.recent import Recent

REMEMBERED_HISTORIES = 2000
MIN_BODY_BYTES = 64 * 2**10  # A shorter one is parsed about as quickly.
SEARCHED_SHARE = 0.25  # Of the body, from its end. It bounds what a body with no history loses.
MAX_MISSED_TURNS = 3  # Other replicas may have served them.
_MESSAGES = re.compile(rb'"messages"\s*:\s*\[')
_BEFORE_ROLE = re.compile(rb',\s*\{\s*"role"\s*:\s*\Z')
_BEFORE_ROLE_BYTES = 64

KnownHistories = Recent[int, PromptText]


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

    def rest_of_body(self) -> bytes:
        return self.body[: self.start] + self.body[self.end + 1 :]

    def after(self, opening: PromptText, known: KnownHistories) -> PromptText:
        """The prompt's text up to the last reply. Only what no earlier turn has brought is parsed."""
        view, seed = memoryview(self.body), opening.hashed().key
        key = xxh3_128_intdigest(view[self.start : self.end], seed)
        if not (text := known.get(key)):
            text, start = opening, self.start
            for end in islice(_commas_before_replies(self.body, self.end), MAX_MISSED_TURNS + 1):
                if earlier := known.pop(xxh3_128_intdigest(view[self.start : end], seed), None):
                    text, start = earlier.fork(), end + 1
                    break
            if has_too_many_objects(messages := b"".join([b"[", view[start : self.end], b"]"])):
                raise DecodeError("too many objects")
            text.add_items(read_items(messages))
            text.hashed()
        known.remember(key, text)
        return text.fork()


def _commas_before_replies(body: bytes, end: int) -> Iterator[int]:
    """The latest first."""
    start = len(body) - int(len(body) * SEARCHED_SHARE)
    while (end := body.rfind(b'"assistant"', start, end)) >= 0:
        if not (before := _BEFORE_ROLE.search(body, end - _BEFORE_ROLE_BYTES, end)):
            return
        yield before.start()
