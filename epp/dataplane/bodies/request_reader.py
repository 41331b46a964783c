"""Reads what routing needs from a request body, and tolerates the rest: validation is the model server's job."""

from collections.abc import Collection

import msgspec
from msgspec import Raw

from epp.dataplane.bodies.apis import Api, is_other_text
from epp.dataplane.bodies.forms import form_model, is_form
from epp.dataplane.bodies.history import STAND_IN_ROLE, History, KnownHistories
from epp.dataplane.bodies.prompt_text import ABSENT, Item, PromptText, has_too_many_objects
from routing.model.prompt import Chain, Prompt
from routing.model.request import Request

UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
MAX_COLONS = 1_000_000  # They bound the keys, and are quick to count.
MAX_VALUE_BYTES = 4096  # Of a name or an id, which outlives the body. A longer one counts as absent.


class _Fields(msgspec.Struct, gc=False):
    model: Raw = ABSENT
    stream: Raw = ABSENT
    max_tokens: Raw = ABSENT
    max_completion_tokens: Raw = ABSENT
    max_output_tokens: Raw = ABSENT
    user: Raw = ABSENT
    prompt_cache_key: Raw = ABSENT
    previous_response_id: Raw = ABSENT
    cache_salt: Raw = ABSENT
    tools: Raw = ABSENT
    functions: Raw = ABSENT
    system: Raw = ABSENT
    instructions: Raw = ABSENT
    prompt: Raw = ABSENT
    input: Raw = ABSENT


class _Body(_Fields, gc=False):
    messages: list[Item] | None = None


_read_body = msgspec.json.Decoder(_Body).decode
_read_fields = msgspec.json.Decoder(_Fields).decode
_read_members = msgspec.json.Decoder(dict[str, Raw]).decode


def read_members(body: bytes) -> dict[str, Raw]:
    if len(body) > MAX_COLONS and body.count(b":") > MAX_COLONS:
        raise msgspec.DecodeError("too many keys")
    try:
        return _read_members(body)
    except msgspec.DecodeError:
        return _read_members(_without_surrogates(body))


def read_body(
    request: Request,
    api: Api,
    body: bytes,
    wanted_fields: Collection[str] = (),
    known: KnownHistories | None = None,
    secret: int = 0,
) -> None:
    """Fills in what the body tells. One that cannot be read is routed on load."""
    request.body_bytes = len(body)
    if is_form(request.headers):
        request.model = form_model(request.headers["content-type"], body)
        return
    wants_prompt = api is not Api.OTHER
    if wants_prompt:  # The server may read what we cannot, so that still counts as load and quota.
        request.prompt = Prompt([], len(body))
    elif is_other_text(request.path) and b";base64," not in body:  # The size of media says nothing of its tokens.
        request.other_text_bytes = len(body)
    try:
        if wants_prompt and known is not None and _read_last_turn(request, body, wanted_fields, known, secret):
            return
        if wants_prompt and not has_too_many_objects(body):
            _read_whole(request, body, wanted_fields, secret)
        else:
            _fill_in(request, _read_fields(body), body, wanted_fields)
    except UNREADABLE:
        if (mended := _without_surrogates(body)) != body:
            read_body(request, api, mended, wanted_fields, known, secret)


def _read_whole(request: Request, body: bytes, wanted_fields: Collection[str], secret: int) -> None:
    try:
        fields = _read_body(body)
    except msgspec.ValidationError:  # Messages of a shape we do not know still come with a model.
        _fill_in(request, _read_fields(body), body, wanted_fields)
        return
    _fill_in(request, fields, body, wanted_fields)
    request.prompt = _prompt(_opening(fields, secret), fields.messages, fields.input)


def _read_last_turn(
    request: Request, body: bytes, wanted_fields: Collection[str], known: KnownHistories, secret: int
) -> bool:
    """The same result as `_read_whole`, or False for a body with no history that can be set apart.

    The bounds on objects and keys apply to what is parsed, so this may read a body that is too much to read whole.
    """
    if not (history := History.find(body)) or has_too_many_objects(rest := history.body_with_stand_in()):
        return False
    try:
        fields = _read_body(rest)
        if not fields.messages or fields.messages[0].role != STAND_IN_ROLE:  # It was cut from some other list.
            return False
        text = history.after(_opening(fields, secret), known)
    except UNREADABLE:
        return False
    _fill_in(request, fields, rest, wanted_fields)
    request.prompt = _prompt(text, fields.messages[1:], fields.input)
    return True


def _fill_in(request: Request, fields: _Fields, body: bytes, wanted_fields: Collection[str]) -> None:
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


def _without_surrogates(body: bytes) -> bytes:
    """JavaScript clients cut text inside an emoji. JSON allows the half that is left, and msgspec does not."""
    return body.replace(rb"\ud", rb"\ue").replace(rb"\uD", rb"\ue")


def _value(raw: Raw) -> object:
    return msgspec.json.decode(raw) if 0 < len(raw) <= MAX_VALUE_BYTES else None


def _text(raw: Raw) -> str | None:
    return value if type(value := _value(raw)) is str else None


def _opening(fields: _Fields, secret: int) -> PromptText:
    """Engines lay a prompt out as function definitions, the system prompt, and then each turn."""
    chain = Chain.empty(bytes(fields.cache_salt), secret)
    text = PromptText(chain, [fields.tools, fields.functions, fields.instructions, fields.prompt])
    if fields.system:
        text.add_system(fields.system)
    return text


def _prompt(text: PromptText, messages: list[Item] | None, responses_input: Raw) -> Prompt:
    """Every API's field counts. Otherwise one that the server ignores could hide the one that it reads."""
    if messages:
        text.add_items(messages)
    if responses_input:
        text.add_content(responses_input)
    return text.prompt()
