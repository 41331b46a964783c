"""A prompt's text, gathered from the messages and parts of any API.

It stays as the JSON bytes it came in. It is only hashed, so there is no need to unescape it.
"""

import re
from collections.abc import Hashable
from itertools import filterfalse
from operator import attrgetter
from typing import Annotated

import msgspec
from msgspec import Meta, Raw
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from routing.model.prompt import MAX_MEDIA, MEDIA_BYTES, Chain, Prompt

ABSENT = Raw()
# Typed clients write out fields that are not set. To an engine these values are the same as no field.
EMPTY = rb'null|""|\[\s*+\]|\{\s*+\}'
is_empty = re.compile(b"|" + EMPTY).fullmatch
_LIST, _OBJECT, _STRING, _NULL = b'[{"n'
# Claude Code changes this line on every call. vLLM drops it, and SGLang does not.
_BILLING_LINE = re.compile(rb'"x-anthropic-billing-header:(?:[^"\\]|\\[^n]){0,4096}+(?:\\n)?')
_TEXT_PARTS = {"text", "input_text", "output_text"}
_CLIENT_TOOLS = "function", "custom_tool", "shell", "local_shell", "apply_patch", "computer", "tool_search"
_SERVER_TOOLS = "web_search", "file_search", "code_interpreter", "image_generation", "mcp"
_SPOKEN_BY_MODEL = {"assistant", "reasoning", *(f"{tool}_call" for tool in _CLIENT_TOOLS + _SERVER_TOOLS)}
# Bounds the work on one request's messages, and again on their parts. Later ones are taken as plain text.
# With one bound for both, each new message would change how the parts of earlier ones are read.
MAX_ITEMS = 5000
MAX_CONTENT_DEPTH = 3  # Each level of lists is parsed again. Messages, their parts, and a tool result's parts.
MAX_BRACES = 250_000  # Parsed, `{}` takes sixty times its size.


class Item(msgspec.Struct, gc=False):
    """A message, a part of one or a Responses item. What is not listed, such as `cache_control`, is not cached."""

    role: str | None = None
    type: str | None = None
    content: Raw = ABSENT
    output: Raw = ABSENT
    text: Raw = ABSENT
    thinking: Raw = ABSENT
    name: Raw = ABSENT
    arguments: Raw = ABSENT
    input: Raw = ABSENT
    tool_calls: Raw = ABSENT
    image_url: Raw = ABSENT
    audio_url: Raw = ABSENT
    video_url: Raw = ABSENT
    input_audio: Raw = ABSENT
    image_embeds: Raw = ABSENT
    source: Raw = ABSENT
    file: Raw = ABSENT
    file_data: Raw = ABSENT
    file_id: Raw = ABSENT


read_items = msgspec.json.Decoder(list[Item]).decode
_read_items_or_one = msgspec.json.Decoder(list[Item] | Item).decode
_read_item = msgspec.json.Decoder(Item).decode
_read_elements = msgspec.json.Decoder(Annotated[list[Raw], Meta(max_length=MAX_ITEMS)]).decode
_texts_of = attrgetter("content", "output", "tool_calls", "text", "thinking", "name", "arguments", "input")


def has_too_many_objects(json: bytes) -> bool:
    return len(json) > 3 * MAX_BRACES and json.count(b"{") > MAX_BRACES


class PromptText(msgspec.Struct, eq=False, gc=False):
    """The same whether its messages are added at once or a few at a time."""

    _chain: Chain
    _pieces: list[Raw | bytes]  # Not yet in the chain.
    _pieces_before_last_reply: int | None = None
    _previous_turn_key: int | None = None
    _replying: bool = False
    _media: tuple[int, ...] = ()
    _messages_left: int = MAX_ITEMS
    _parts_left: int = MAX_ITEMS
    billing_key: int = 0  # No part of the state, so a text that is remembered has an earlier request's.

    def add_system(self, system: Raw) -> None:
        pieces, first = self._pieces, len(self._pieces)
        self.add_content(system)
        if len(pieces) > first and (billing := _BILLING_LINE.match(pieces[first])):
            self.billing_key = xxh3_64_intdigest(billing[0], self._chain.last_hash)
            rest = memoryview(pieces[first])[billing.end() :]
            pieces[first] = b'"' + rest if len(rest) > 1 else b""

    def add_media(self, media: Raw) -> None:
        digest = xxh3_128_digest(media)
        self._pieces.append(digest * (MEDIA_BYTES // len(digest)))
        self._media = (*self._media, int.from_bytes(digest))[-MAX_MEDIA:]

    def add_content(self, content: Raw, depth: int = 0) -> None:
        """`depth` is how many lists enclose it. The items of the outermost are messages, and all others are parts."""
        first_byte = memoryview(content)[0]
        if first_byte in (_LIST, _OBJECT) and depth < MAX_CONTENT_DEPTH and (self._parts_left or not depth):
            try:
                self.add_items(_read_parts(content) if depth else read_items(content), depth + 1)
            except msgspec.ValidationError:  # A batch of strings, or token ids.
                self._pieces.append(content)
        elif first_byte in (_STRING, _LIST, _OBJECT) and not is_empty(content):
            self._pieces.append(content)

    def add_items(self, items: list[Item], depth: int = 1) -> None:
        pieces = self._pieces
        if depth == 1:
            read, replying = items[: self._messages_left], self._replying
            self._messages_left -= len(read)
        else:
            read, replying = items[: self._parts_left], False
            self._parts_left -= len(read)
        for item in read:
            role, kind, content = item.role, item.type, item.content
            # One reply may be several Responses items in a row.
            was_replying, replying = replying, (role or kind) in _SPOKEN_BY_MODEL
            if replying and not was_replying:
                self._pieces_before_last_reply = len(pieces)
            if role:
                pieces.append(role.encode())
            if len(content) > 2 and memoryview(content)[0] == _STRING:  # Nearly always, so it is spared a call.
                pieces.append(content)
            elif content:
                self.add_content(content, depth)
            if item.output:
                self.add_content(item.output, depth)
            if item.tool_calls and not is_empty(item.tool_calls):
                pieces.append(item.tool_calls)
            if kind or not role:
                texts = filter(None, (item.text, item.thinking, item.name, item.arguments, item.input))
                pieces += filterfalse(is_empty, texts)
                if kind not in _TEXT_PARTS and (media := _media(item)):
                    self.add_media(media)
        for item in items[len(read) :]:
            pieces += filterfalse(is_empty, filter(None, _texts_of(item)))
        self._replying = replying

    def hashed(self) -> Chain:
        """Hashes what has been added, and lets go of the body that it came from."""
        pieces, chain = self._pieces, self._chain
        if (earlier := self._pieces_before_last_reply) is not None:
            chain, pieces = chain.extended(pieces[:earlier]), pieces[earlier:]
            self._previous_turn_key = chain.key
        self._chain, self._pieces, self._pieces_before_last_reply = chain.extended(pieces), [], None
        return self._chain

    def state(self) -> Hashable:
        """Two texts with the same state give the same prompt, whatever is added to both."""
        chain = self.hashed()
        items_left = self._messages_left, self._parts_left
        return chain.key, chain.size_bytes, self._previous_turn_key, self._replying, self._media, items_left

    def fork(self) -> "PromptText":
        return replace(self, _pieces=[*self._pieces])

    def prompt(self) -> Prompt:
        return self.hashed().prompt(self._previous_turn_key, self.billing_key, self._media)


def _read_parts(content: Raw) -> list[Item]:
    """A computer's screenshot is one part with no list around it. vLLM also takes bare strings among parts."""
    try:
        parts: list[Item] | Item = _read_items_or_one(content)
    except msgspec.ValidationError:
        if bytes(content).count(b",") > MAX_BRACES:  # The decoder checks a length only afterwards.
            raise
        elements = _read_elements(content)
        return [Item(text=each) if memoryview(each)[0] == _STRING else _read_item(each) for each in elements]
    return [parts] if isinstance(parts, Item) else parts


def _media(item: Item) -> Raw | None:
    linked = item.image_url, item.audio_url, item.video_url, item.file_id
    for media in *linked, item.source, item.input_audio, item.image_embeds, item.file, item.file_data:
        if media and memoryview(media)[0] != _NULL:  # Typed clients write every field of a part.
            return media
    return None
