"""Leaves a request with an API key one way to name what a server has stored: the id whose owner the router checks.

Reading for routing tolerates what it cannot make out. Here that would be a way round the check, so it is refused.
"""

import posixpath
import re
from urllib.parse import unquote

import msgspec
from msgspec import Raw

from epp.dataplane.bodies.apis import RESPONSES_OPERATIONS
from epp.dataplane.bodies.prompt_text import has_too_many_objects, read_items
from epp.dataplane.bodies.request_reader import UNREADABLE, read_members, without_surrogates
from routing.affinity.stored_responses import NO_SUCH_RESPONSE
from routing.model.outcome import Reason, Refusal
from routing.model.request import Request

_STORED_OBJECTS = re.compile(r"(?:^|/)(?:(?P<responses>responses)|conversations)(?:/(?P<id>[^/]+)|$)", re.IGNORECASE)
_UNREADABLE_BODY = Refusal(
    Reason.INVALID_BODY,
    "With an API key, a Responses request must be a JSON object in UTF-8, which the proxy sends to the picker whole.",
)
_CHOSEN_ID = Refusal(
    Reason.INVALID_BODY, "With an API key, the server chooses a response's id. Leave `request_id` out of the body."
)
_UNKNOWN_OWNER = Refusal(
    Reason.UNKNOWN_RESPONSE,
    "With an API key, conversations and item references cannot be used. Use `previous_response_id`, or send the items.",
)


def unchecked_access(request: Request, body: bytes) -> Refusal | None:
    """`request` has been read from `body`."""
    # As a server that decodes and tidies its paths would take it. What precedes the version is a proxy's prefix.
    path = posixpath.normpath(unquote(request.path)).rpartition("/v1/")[2]
    if not (found := _STORED_OBJECTS.search(path)):
        return None
    if not found["responses"]:
        return _UNKNOWN_OWNER
    named = found["id"]
    names_id = named is not None and named not in RESPONSES_OPERATIONS
    if names_id and named != request.previous_response_id:
        return NO_SUCH_RESPONSE
    if names_id and not body:
        return None
    if request.bodyless:  # A listing would show every tenant's.
        return NO_SUCH_RESPONSE
    try:
        return _in_body(read_members(body), request.previous_response_id)
    except UNREADABLE:
        return _UNREADABLE_BODY


def _in_body(members: dict[str, Raw], checked_id: str | None) -> Refusal | None:
    for name, value in members.items():
        match name.casefold():  # Go's parser ignores the case of keys.
            case "previous_response_id" if (msgspec.json.decode(value, type=str | None) or checked_id) != checked_id:
                return NO_SUCH_RESPONSE
            case "request_id" if bytes(value) != b"null":  # vLLM stores the response under it, over any other.
                return _CHOSEN_ID
            case "conversation" if bytes(value) != b"null":
                return _UNKNOWN_OWNER
            case "input" if _refers_to_items(bytes(value)):
                return _UNKNOWN_OWNER
    return None


def _refers_to_items(items: bytes) -> bool:
    """A reference may leave out its type. A message may too, but has a role."""
    if not items.startswith(b"["):
        return False
    if has_too_many_objects(items):
        raise msgspec.DecodeError("too many objects")
    return any(
        item.type == "item_reference" or not (item.type or item.role) for item in read_items(without_surrogates(items))
    )
