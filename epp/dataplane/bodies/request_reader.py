"""Reads what routing needs from a request body, and tolerates the rest: validation is the model server's job."""

from collections.abc import Collection
from itertools import filterfalse
from operator import attrgetter

import msgspec
from msgspec import Raw
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from epp.dataplane.bodies.apis import Api, is_other_text
from epp.dataplane.bodies.forms import form_model, is_form
from epp.dataplane.bodies.history import STAND_IN_ROLE, History, KnownHistories
from epp.dataplane.bodies.prompt_text import ABSENT, Item, PromptText, has_too_many_objects, is_empty
from epp.dataplane.bodies.steering import SteeringFields
from routing.model.prompt import Chain, Prompt
from routing.model.request import Request

UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
MAX_COLONS = 1_000_000  # They bound the keys, and are quick to count.
MAX_VALUE_BYTES = 4096  # Of a name or an id, which outlives the body. A longer one counts as absent.


class _Fields(SteeringFields, gc=False):
    model: Raw = ABSENT
    stream: Raw = ABSENT
    stream_options: Raw = ABSENT
    background: Raw = ABSENT
    store: Raw = ABSENT
    max_tokens: Raw = ABSENT
    max_completion_tokens: Raw = ABSENT
    max_output_tokens: Raw = ABSENT
    user: Raw = ABSENT
    session_id: Raw = ABSENT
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


class _Generate(_Fields, gc=False):
    """In other APIs some of these names mean something else: `text` is a Responses request's format."""

    text: Raw = ABSENT
    input_ids: Raw = ABSENT
    token_ids: Raw = ABSENT
    image_data: Raw = ABSENT
    video_data: Raw = ABSENT
    audio_data: Raw = ABSENT
    content_parts: Raw = ABSENT
    sampling_params: Raw = ABSENT


class _Sampling(msgspec.Struct, gc=False):
    max_new_tokens: int | None = None  # SGLang
    max_tokens: int | None = None  # vLLM


class Reading(msgspec.Struct, gc=False):
    request: Request
    fields: _Fields | None = None  # None unless the body is a JSON object. They keep the body in memory.
    history: slice | None = None  # These bytes of the body are whole messages, and hold no top-level member.

    @property
    def own_salt(self) -> str | None:
        """The client's `cache_salt`: empty if it gave none, and None if it is not a string."""
        return _own_salt(self.fields) if self.fields else ""


_TRUE = Raw(b"true")
_FALSE = Raw(b"false")
_rare_fields = attrgetter("background", "prompt_cache_key", "user", "session_id", "vllm_xargs", "previous_response_id")
_read_body = msgspec.json.Decoder(_Body).decode
_read_fields = msgspec.json.Decoder(_Fields).decode
_read_generate = msgspec.json.Decoder(_Generate).decode
_read_sampling = msgspec.json.Decoder(_Sampling).decode
_read_members = msgspec.json.Decoder(dict[str, Raw]).decode


def read_members(body: bytes) -> dict[str, Raw]:
    if len(body) > MAX_COLONS and body.count(b":") > MAX_COLONS:
        raise msgspec.DecodeError("too many keys")
    try:
        return _read_members(body)
    except msgspec.DecodeError:
        return _read_members(without_surrogates(body))


def read_body(
    request: Request,
    api: Api,
    body: bytes,
    wanted_fields: Collection[str] = (),
    known: KnownHistories | None = None,
    secret: int = 0,
) -> Request:
    """The request with what its body tells. One that cannot be read is routed on load."""
    return reading_of(request, api, body, wanted_fields, known, secret).request


def reading_of(
    request: Request, api: Api, body: bytes, wanted_fields: Collection[str], known: KnownHistories | None, secret: int
) -> Reading:
    if is_form(request.headers):
        model = form_model(request.headers["content-type"], body)
        return Reading(replace(request, body_bytes=len(body), model=model, writes_text=False))
    wants_prompt = api is not Api.OTHER
    if wants_prompt:  # The server may read what we cannot, so its size still counts as load and quota.
        writes_text = api is not Api.EMBEDDINGS
        request = replace(request, body_bytes=len(body), prompt=Prompt([], len(body)), writes_text=writes_text)
    else:
        is_text = is_other_text(request.path) and b";base64," not in body  # The size of media says nothing of tokens.
        text_bytes = len(body) if is_text else 0
        request = replace(request, body_bytes=len(body), other_text_bytes=text_bytes, writes_text=False)
    try:
        if api is Api.GENERATE:
            return _generation(request, body, wanted_fields, secret)
        if wants_prompt and known is not None and (read := _last_turn(request, body, wanted_fields, known, secret)):
            return read
        fields = _fields_and_messages(body) if wants_prompt and not has_too_many_objects(body) else _read_fields(body)
        prompt = request.prompt
        if isinstance(fields, _Body):
            prompt = _prompt(_opening(fields, secret), fields.messages, fields.input)
        return Reading(_with_fields(request, prompt, fields, body, wanted_fields), fields)
    except UNREADABLE:
        if (mended := without_surrogates(body)) != body:
            return reading_of(request, api, mended, wanted_fields, known, secret)
    return Reading(request)


def _fields_and_messages(body: bytes) -> _Fields:
    try:
        return _read_body(body)
    except msgspec.ValidationError:  # Messages of a shape we do not know still come with a model.
        return _read_fields(body)


def _last_turn(
    request: Request, body: bytes, wanted_fields: Collection[str], known: KnownHistories, secret: int
) -> Reading | None:
    """The same result as reading the whole body, or None for a body with no history that can be set apart.

    The bounds on objects and keys apply to what is parsed, so this may read a body that is too much to read whole.
    """
    if not (history := History.find(body)) or has_too_many_objects(rest := history.body_with_stand_in()):
        return None
    try:
        fields = _read_body(rest)
        if not fields.messages or fields.messages[0].role != STAND_IN_ROLE:  # It was cut from some other list.
            return None
        text = history.after(_opening(fields, secret), known)
    except UNREADABLE:
        return None
    prompt = _prompt(text, fields.messages[1:], fields.input)
    span = slice(history.start, history.end)
    return Reading(_with_fields(request, prompt, fields, rest, wanted_fields), fields, span)


def _generation(request: Request, body: bytes, wanted_fields: Collection[str], secret: int) -> Reading:
    fields = _read_generate(body)
    text = _opening(fields, secret, fields.text, fields.input_ids, fields.token_ids)
    for media in filterfalse(is_empty, (fields.image_data, fields.video_data, fields.audio_data, fields.content_parts)):
        text.add_media(media)
    try:
        sampling = _read_sampling(fields.sampling_params)
    except msgspec.DecodeError:  # There are none, or a list of them for a batch.
        sampling = _Sampling()
    request = _with_fields(request, text.prompt(), fields, body, wanted_fields)
    # The engine ignores a limit at the top level, so it must not lower a quota's charge.
    limit = _token_limit(max(sampling.max_new_tokens or 0, sampling.max_tokens or 0))
    return Reading(replace(request, max_output_tokens=limit), fields)


def _token_limit(limit: object) -> int | None:
    return limit if type(limit) is int and 0 < limit < 2**31 else None


def _with_fields(
    request: Request, prompt: Prompt, fields: _Fields, body: bytes, wanted_fields: Collection[str]
) -> Request:
    request = replace(
        request,
        model=_text(fields.model) or "",
        prompt=prompt,
        streamed=fields.stream == _TRUE,
        may_store=request.may_store and fields.store != _FALSE,
    )
    if any(limits := (fields.max_completion_tokens, fields.max_tokens, fields.max_output_tokens)):
        limit = next(filter(None, map(small_value, limits)), None)
        request = replace(request, max_output_tokens=_token_limit(limit))
    if wanted_fields:
        request = replace(request, body_fields=_wanted(body, wanted_fields))
    return _with_rare_fields(request, fields) if any(_rare_fields(fields)) else request


def _with_rare_fields(request: Request, fields: _Fields) -> Request:
    return replace(
        request,
        background=bool(small_value(fields.background)),  # vLLM also takes 1 and "true".
        session=request.session or _text(fields.prompt_cache_key) or _text(fields.user),
        engine_session=_engine_session(request, fields),
        previous_response_id=request.previous_response_id or _text(fields.previous_response_id),
    )


def _engine_session(request: Request, fields: _Fields) -> str | None:
    """vLLM takes the body's, then the header's, and then one among `vllm_xargs`. Empty: there may be such a one."""
    return _text(fields.session_id) or request.engine_session or (None if is_empty(fields.vllm_xargs) else "")


def _wanted(body: bytes, names: Collection[str]) -> dict[str, str]:
    try:
        members = read_members(body)
    except UNREADABLE:
        return {}
    found = {name: small_value(members[name]) for name in names if name in members}
    return {name: str(value) for name, value in found.items() if type(value) in (str, int)}


def without_surrogates(body: bytes) -> bytes:
    """JavaScript clients cut text inside an emoji. JSON allows the half that is left, and msgspec does not."""
    return body.replace(rb"\ud", rb"\ue").replace(rb"\uD", rb"\ue")


def small_value(raw: Raw) -> object:
    return msgspec.json.decode(raw) if 0 < len(raw) <= MAX_VALUE_BYTES else None


def _text(raw: Raw) -> str | None:
    return value if type(value := small_value(raw)) is str else None


def _own_salt(fields: _Fields) -> str | None:
    return "" if is_empty(fields.cache_salt) else _text(fields.cache_salt)


def _opening(fields: _Fields, secret: int, *prompts: Raw) -> PromptText:
    """Engines lay a prompt out as function definitions, the system prompt, and then each turn."""
    salt = _own_salt(fields) if fields.cache_salt else ""
    for part in fields.extra_key, fields.lora_path:  # SGLang keeps a cache for each value of these, too.
        if part and not is_empty(part):
            secret = xxh3_64_intdigest(part, secret)
    chain = Chain.empty(bytes(fields.cache_salt) if salt is None else salt.encode(), secret)
    opening = fields.tools, fields.functions, fields.instructions, fields.prompt, *prompts
    text = PromptText(chain, [*filterfalse(is_empty, filter(None, opening))] if any(opening) else [])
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
