"""What a server says of a model, and how OpenAI's and Anthropic's clients expect to hear it."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Any
from urllib.parse import parse_qs

import msgspec

from epp.common.turns import in_turns
from routing.model.outcome import Reason, Refusal

Json = dict[str, Any]

MAX_MODELS = 10_000  # In one server's list.
# The list is split in one go, at a cost for each value. 4 MiB of vLLM's entries have about 180,000.
MAX_VALUES = 250_000

# vLLM's and SGLang's name for a model's context length, Anthropic's, two of hosted providers', and llama.cpp's.
_CONTEXT_KEYS = "max_model_len", "max_input_tokens", "context_length", "context_window", "n_ctx"
_TYPES = {"id": str, "created": int, "owned_by": str, "root": str, "parent": str}
_LAST_SECOND = 253_402_300_799  # Of the year 9999.


class Card(msgspec.Struct, frozen=True):
    id: str
    created: int | None = None
    owned_by: str | None = None
    root: str | None = None
    parent: str | None = None  # An adapter's base model.
    context_tokens: int | None = None
    entry: bytes = b"{}"  # All that the server said. As JSON, since a pool keeps a card for each server and adapter.

    def for_openai(self) -> Json:
        told = msgspec.json.decode(self.entry, type=Json)
        told.pop("root", None)  # It is often a path on the server.
        card = {"id": self.id, "object": "model", "created": self.created or 0, "owned_by": self.owned_by or "epp"}
        return told | card | {"parent": self.parent, "max_model_len": self.context_tokens}

    def for_anthropic(self) -> Json:
        created = datetime.fromtimestamp(min(max(self.created or 0, 0), _LAST_SECOND), UTC)
        unless_told = {"display_name": self.id, "created_at": created, "lifecycle": "active"}
        return unless_told | self.for_openai() | {"type": "model", "max_input_tokens": self.context_tokens}


class _List(msgspec.Struct):
    data: Annotated[list[msgspec.Raw], msgspec.Meta(max_length=MAX_MODELS)]


async def cards_in(page: bytes) -> list[Card] | None:
    """None if it is no list of models, or too long a one."""
    if page.count(b",") > MAX_VALUES:
        return None
    with suppress(ValueError, RecursionError, msgspec.DecodeError):
        entries = msgspec.json.decode(page, type=_List).data
        return [_card(msgspec.json.decode(entry, type=Json)) async for entry in in_turns(entries)]
    return None


def _card(entry: Json) -> Card:
    facts = entry["meta"] | entry if isinstance(entry.get("meta"), dict) else entry
    lengths = (length for key in _CONTEXT_KEYS if type(length := facts.get(key)) is int and length > 0)
    # Providers differ in what they put there, and one odd field must not hide all their models.
    usable = {key: entry[key] for key, kind in _TYPES.items() if type(entry.get(key)) is kind}
    card = msgspec.convert(usable | {"context_tokens": next(lengths, None), "entry": msgspec.json.encode(entry)}, Card)
    if card.parent and card.owned_by == "sglang":  # For an adapter's bare name it would run the base model.
        return msgspec.structs.replace(card, id=f"{card.parent}:{card.id}")
    return card


class _Paging(msgspec.Struct):
    limit: Annotated[int, msgspec.Meta(ge=1)] | None = None
    after_id: str | None = None
    before_id: str | None = None


def anthropic_page(cards: Sequence[Card], query: str) -> Json | Refusal:
    asked = parse_qs(query)
    try:
        paging = msgspec.convert({name: values[-1] for name, values in asked.items()}, _Paging, strict=False)
    except msgspec.ValidationError:
        return Refusal(Reason.INVALID_BODY, "`limit` must be a whole number above 0.")
    entries = [card.for_anthropic() for card in cards]
    if stages := asked.get("lifecycle[]") or asked.get("lifecycle"):
        entries = [entry for entry in entries if entry["lifecycle"] in stages]
    names = [entry["id"] for entry in entries]
    if any(cursor and cursor not in names for cursor in (paging.after_id, paging.before_id)):
        return Refusal(Reason.INVALID_BODY, "`after_id` and `before_id` must name a model in the list.")
    start = names.index(paging.after_id) + 1 if paging.after_id else 0
    between = entries[start : names.index(paging.before_id) if paging.before_id else None]
    limit = paging.limit or len(between)
    page = between[-limit:] if paging.before_id else between[:limit]
    return {
        "object": "list",
        "data": page,
        "has_more": len(page) < len(between),
        "first_id": page[0]["id"] if page else None,
        "last_id": page[-1]["id"] if page else None,
    }
