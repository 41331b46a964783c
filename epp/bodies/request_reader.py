"""Reads what routing needs from a request body, and tolerates the rest: validation is the model server's job.

Prompt text stays as the JSON bytes it came in. It is only hashed, so there is no need to unescape it.
"""

import re
from collections.abc import Collection

import msgspec
from msgspec import Raw
from xxhash import xxh3_128_digest

from epp.bodies.apis import Api
from epp.bodies.forms import form_model, is_form
from routing.prompt import Prompt
from routing.request import Request

UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_ABSENT = Raw()
_LIST, _STRING, _NULL = b'["n'
# An image costs the engine about a thousand tokens, however many bytes carry it.
_MEDIA_STAND_IN_DIGESTS = 4096 // 16
# Coding agents change this line on every call, and engines drop it.
_BILLING_LINE = re.compile(rb'"x-anthropic-billing-header:(?:[^"\\]|\\[^n]){0,4096}+(?:\\n)?')
_TEXT_PARTS = {"text", "input_text", "output_text"}
_CLIENT_TOOLS = "function", "custom_tool", "shell", "local_shell", "apply_patch", "computer", "tool_search"
_SERVER_TOOLS = "web_search", "file_search", "code_interpreter", "image_generation", "mcp"
_SPOKEN_BY_MODEL = {"assistant", "reasoning", *(f"{tool}_call" for tool in _CLIENT_TOOLS + _SERVER_TOOLS)}
# Bounds the work on one request. Later items count in the prompt's size, but not in its key.
MAX_ITEMS = 5000
MAX_CONTENT_DEPTH = 3  # Each level of lists is parsed again. Messages, their parts, and a tool result's parts.
# Parsed, `{}` takes sixty times its size. Braces and colons bound objects and keys, and are quick to count.
MAX_BRACES = 250_000
MAX_COLONS = 1_000_000
MAX_VALUE_BYTES = 4096  # Of a name or an id, which outlives the body. A longer one counts as absent.


class _Item(msgspec.Struct, gc=False):
    """A message, a part of one or a Responses item. What is not listed, such as `cache_control`, is not cached."""

    role: str | None = None
    type: str | None = None
    content: Raw = _ABSENT
    output: Raw = _ABSENT
    text: Raw = _ABSENT
    thinking: Raw = _ABSENT
    name: Raw = _ABSENT
    arguments: Raw = _ABSENT
    input: Raw = _ABSENT
    tool_calls: Raw = _ABSENT
    image_url: Raw = _ABSENT
    audio_url: Raw = _ABSENT
    video_url: Raw = _ABSENT
    input_audio: Raw = _ABSENT
    image_embeds: Raw = _ABSENT
    source: Raw = _ABSENT
    file: Raw = _ABSENT
    file_data: Raw = _ABSENT
    file_id: Raw = _ABSENT


class _Fields(msgspec.Struct, gc=False):
    model: Raw = _ABSENT
    stream: Raw = _ABSENT
    max_tokens: Raw = _ABSENT
    max_completion_tokens: Raw = _ABSENT
    max_output_tokens: Raw = _ABSENT
    user: Raw = _ABSENT
    prompt_cache_key: Raw = _ABSENT
    previous_response_id: Raw = _ABSENT
    cache_salt: Raw = _ABSENT
    tools: Raw = _ABSENT
    functions: Raw = _ABSENT
    system: Raw = _ABSENT
    instructions: Raw = _ABSENT
    prompt: Raw = _ABSENT
    input: Raw = _ABSENT


class _Body(_Fields, gc=False):
    messages: list[_Item] | None = None


_read_body = msgspec.json.Decoder(_Body).decode
_read_fields = msgspec.json.Decoder(_Fields).decode
_read_items = msgspec.json.Decoder(list[_Item]).decode
_read_members = msgspec.json.Decoder(dict[str, Raw]).decode


def read_members(body: bytes) -> dict[str, Raw]:
    if len(body) > MAX_COLONS and body.count(b":") > MAX_COLONS:
        raise msgspec.DecodeError("too many keys")
    try:
        return _read_members(body)
    except msgspec.DecodeError:
        return _read_members(_without_surrogates(body))


def read_body(request: Request, api: Api, body: bytes, wanted_fields: Collection[str] = ()) -> None:
    """Fills in what the body tells. One that cannot be read is routed on load."""
    request.body_bytes = len(body)
    if is_form(request.headers):
        request.model = form_model(request.headers["content-type"], body)
        return
    unread = len(body) > 3 * MAX_BRACES and body.count(b"{") > MAX_BRACES
    try:
        try:
            fields = _read_fields(body) if unread else _read_body(body)
        except msgspec.ValidationError:
            fields = _read_fields(body)  # Messages of a shape we do not know still come with a model.
        request.model = _text(fields.model) or ""
        request.streamed = _value(fields.stream) is True
        limit = _value(fields.max_completion_tokens) or _value(fields.max_tokens) or _value(fields.max_output_tokens)
        request.max_output_tokens = limit if type(limit) is int and 0 < limit < 2**31 else None
        request.session = request.session or _text(fields.prompt_cache_key) or _text(fields.user)
        request.previous_response_id = request.previous_response_id or _text(fields.previous_response_id)
        if wanted_fields:
            members = read_members(body)
            found = {name: _value(members[name]) for name in wanted_fields if name in members}
            request.body_fields = {name: str(value) for name, value in found.items() if type(value) in (str, int)}
        if api is not Api.OTHER and not unread:
            request.prompt = _prompt(fields)
    except UNREADABLE:
        if (mended := _without_surrogates(body)) != body:
            read_body(request, api, mended, wanted_fields)
            return
        unread = True
    if unread and api is not Api.OTHER:  # The server may read what we did not, so it still counts as load and quota.
        request.prompt = Prompt([], len(body))


def _without_surrogates(body: bytes) -> bytes:
    """JavaScript clients cut text inside an emoji. JSON allows the half that is left, and msgspec does not."""
    return body.replace(rb"\ud", rb"\ue").replace(rb"\uD", rb"\ue")


def _value(raw: Raw) -> object:
    return msgspec.json.decode(raw) if 0 < len(raw) <= MAX_VALUE_BYTES else None


def _text(raw: Raw) -> str | None:
    return value if type(value := _value(raw)) is str else None


def _prompt(fields: _Fields) -> Prompt:
    """The prompt in the order that engines lay it out: function definitions, the system prompt, then each turn."""
    text = _PromptText()
    text.pieces += (fields.tools, fields.functions, fields.instructions)
    if fields.system:
        first = len(text.pieces)
        text.add_content(fields.system)
        if len(text.pieces) > first and (billing := _BILLING_LINE.match(text.pieces[first])):
            rest = memoryview(text.pieces[first])[billing.end() :]
            text.pieces[first] = b'"' + rest if len(rest) > 1 else b""
    if isinstance(fields, _Body) and fields.messages:
        text.add_items(fields.messages)
    elif fields.input:
        text.add_content(fields.input)
    else:
        text.pieces.append(fields.prompt)
    joined, earlier = b"".join(text.pieces), text.pieces_before_last_reply
    previous_turn_bytes = None if earlier is None else len(joined) - sum(map(len, text.pieces[earlier:]))
    return Prompt.of(joined, bytes(fields.cache_salt), previous_turn_bytes)


class _PromptText:
    def __init__(self) -> None:
        self.pieces: list[Raw | bytes] = []
        self.pieces_before_last_reply: int | None = None
        self._items_left = MAX_ITEMS

    def add_content(self, content: Raw, depth: int = 0) -> None:
        first_byte = memoryview(content)[0]
        if first_byte == _LIST and self._items_left > 0 and depth < MAX_CONTENT_DEPTH:
            try:
                self.add_items(_read_items(content), depth + 1)
            except msgspec.ValidationError:  # Strings or token ids.
                self.pieces.append(content)
        elif first_byte in (_STRING, _LIST):
            self.pieces.append(content)

    def add_items(self, items: list[_Item], depth: int = 1) -> None:
        pieces, replying = self.pieces, False
        read, self._items_left = items[: max(0, self._items_left)], self._items_left - len(items)
        for item in read:
            role, kind, content = item.role, item.type, item.content or item.output
            # One reply may be several Responses items in a row.
            was_replying, replying = replying, (role or kind) in _SPOKEN_BY_MODEL
            if replying and not was_replying:
                self.pieces_before_last_reply = len(pieces)
            if role:
                pieces.append(role.encode())
            if content and memoryview(content)[0] == _STRING:  # Nearly always, so it is spared a call.
                pieces.append(content)
            elif content:
                self.add_content(content, depth)
            if item.tool_calls:
                pieces.append(item.tool_calls)
            if not role:
                pieces += filter(None, (item.text, item.thinking, item.name, item.arguments, item.input))
                if kind not in _TEXT_PARTS and (media := _media(item)):
                    pieces.append(xxh3_128_digest(media) * _MEDIA_STAND_IN_DIGESTS)
        pieces += [item.content for item in items[len(read) :]]


def _media(item: _Item) -> Raw | None:
    linked = item.image_url, item.audio_url, item.video_url, item.file_id
    for media in *linked, item.source, item.input_audio, item.image_embeds, item.file, item.file_data:
        if media and memoryview(media)[0] != _NULL:  # Typed clients write every field of a part.
            return media
    return None
