"""Made-up prompts with a known prefix structure: hashes for the simulator, and chat text for a real server.

A transcript is a run of segments. A segment's key stands for its own text and for all that came before it, so a
key plus a position names a prefix, and no text is needed until a request is really sent.
"""

import random
from bisect import bisect_left
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from operator import attrgetter
from typing import Literal, NamedTuple

from xxhash import xxh3_64_intdigest

from routing.model.prompt import LARGE_BLOCK_BYTES, MAX_HASHED_BYTES, SMALL_BLOCK_BYTES, SMALL_BLOCKS, Prompt

BYTES_PER_TOKEN = 4
Role = Literal["system", "user", "assistant"]

# With its space each is four bytes, and one token in common vocabularies.
_WORDS = (  # noqa: SIM905
    "the and for are but not you all any can had her was one our out day get has him his how man new now old see two "
    "way who boy did its let put say she too use"
).split()
_CORPUS_TOKENS = 2**16
# What our model servers reply with, in turn. These too are four bytes and one token each.
REPLY_WORDS = (" the", " fox", " and", " owl", " sat", " out", " all", " day")
_REPLY = "reply"


class Segment(NamedTuple):
    key: int
    end: int  # In tokens from the start of the transcript.
    role: Role


@dataclass(frozen=True, slots=True)
class Transcript:
    segments: tuple[Segment, ...] = ()

    @property
    def tokens(self) -> int:
        return self.segments[-1].end if self.segments else 0

    def then(self, name: object, tokens: int, role: Role = "user") -> "Transcript":
        """This and `tokens` more. After the same beginning, the same `name` gives the same text."""
        if tokens <= 0:
            return self
        key = self._key_after(self.tokens, name, role)
        return Transcript((*self.segments, Segment(key, self.tokens + tokens, role)))

    def with_reply(self, tokens: int) -> "Transcript":
        """This and the reply that our model servers give to it, which they have cached when it is sent back."""
        return self.then(_REPLY, tokens, "assistant")

    def first(self, tokens: int) -> "Transcript":
        if tokens >= self.tokens:
            return self
        if tokens <= 0:
            return Transcript()
        cut = self._segment_at(tokens)
        return Transcript((*self.segments[:cut], self.segments[cut]._replace(end=tokens)))

    def block_hashes(self, block_tokens: int) -> list[int]:
        """A hash for each whole block, as an engine keys its cache: equal hashes mean an equal prefix."""
        hashes: list[int] = []
        for key, end, _ in self.segments:
            hashes += range(key + (len(hashes) + 1) * block_tokens, key + end + 1, block_tokens)
        return hashes

    def prompt(self) -> Prompt:
        """What the picker would read from the text."""
        small = SMALL_BLOCK_BYTES // BYTES_PER_TOKEN
        large = LARGE_BLOCK_BYTES // BYTES_PER_TOKEN
        blocks = self.first(SMALL_BLOCKS * small).block_hashes(small)
        blocks += self.first(MAX_HASHED_BYTES // BYTES_PER_TOKEN).block_hashes(large)[SMALL_BLOCKS * small // large :]
        turn_key = self._key_at(self.tokens)
        return Prompt(blocks or [turn_key], self.tokens * BYTES_PER_TOKEN, turn_key, self._key_before_last_reply())

    def messages(self, salt: int = 0) -> list[dict[str, str]]:
        """Another salt gives other words in the same structure, so that a run finds no cache left by the last."""
        messages = []
        start = 0
        for role, segments in groupby(self.segments, attrgetter("role")):
            pieces = []
            for key, end, _ in segments:
                is_reply = role == "assistant" and key == self._key_after(start, _REPLY, role)
                pieces.append(reply_text(end - start) if is_reply else _text(key ^ salt, end - start))
                start = end
            messages.append({"role": role, "content": "".join(pieces)})
        return messages

    def _segment_at(self, tokens: int) -> int:
        return bisect_left(self.segments, tokens, key=attrgetter("end"))

    def _key_at(self, tokens: int) -> int:
        return self.segments[self._segment_at(tokens)].key + tokens if tokens else 0

    def _key_after(self, tokens: int, name: object, role: Role) -> int:
        return xxh3_64_intdigest(f"{role} {name}".encode(), self._key_at(tokens)) >> 1

    def _key_before_last_reply(self) -> int | None:
        for at in range(len(self.segments) - 1, 0, -1):
            before = self.segments[at - 1]
            if self.segments[at].role == "assistant" and before.role != "assistant":
                return before.key + before.end
        return None


def reply_text(tokens: int) -> str:
    rounds, rest = divmod(tokens, len(REPLY_WORDS))
    return "".join(REPLY_WORDS) * rounds + "".join(REPLY_WORDS[:rest])


def _text(key: int, tokens: int) -> str:
    """Opens with the key spelled in words, so that no two segments share a prefix. The rest is from one corpus."""
    opening = "".join(" " + _WORDS[key >> shift & 31] for shift in range(0, 40, 5))
    size = tokens * BYTES_PER_TOKEN
    start = key % _CORPUS_TOKENS * BYTES_PER_TOKEN
    text = opening + _corpus()[start : start + size]
    while len(text) < size:
        text += _corpus()[: size - len(text)]
    return text[:size]


@cache
def _corpus() -> str:
    return " " + " ".join(random.Random(0).choices(_WORDS, k=_CORPUS_TOKENS))
