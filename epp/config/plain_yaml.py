"""Reads YAML that is only keys, lists and text, as large files are.

It builds no tree of nodes. That is several times quicker, and freeing such a tree would hold the interpreter.
"""

from contextlib import suppress
from typing import Any

import yaml

_NOT_TEXT = {"", "~", "null", "Null", "NULL", "<<"}  # Unless quoted.
_MAX_DEPTH = 32


def plain_data(content: bytes) -> Any:
    """None for a file with a mistake, a second document, or any anchor, tag, merge, null or repeated key."""
    enclosing: list[list[Any]] = []
    items: list[Any] = []
    with suppress(yaml.YAMLError, TypeError):  # The latter is for a list as a key.
        for event in iter(yaml.CSafeLoader(content).get_event, None):
            if type(event) is yaml.ScalarEvent:
                if event.anchor or event.tag or (event.value in _NOT_TEXT and not event.style):
                    return None
                items.append(event.value)
            elif isinstance(event, yaml.CollectionStartEvent):
                if event.anchor or event.tag or len(enclosing) == _MAX_DEPTH:
                    return None
                enclosing.append(items)
                items = []
            elif isinstance(event, yaml.CollectionEndEvent):
                is_mapping = type(event) is yaml.MappingEndEvent
                value = dict(zip(items[::2], items[1::2], strict=True)) if is_mapping else items
                if is_mapping and 2 * len(value) != len(items):
                    return None
                items = enclosing.pop()
                items.append(value)
            elif type(event) is yaml.AliasEvent:
                return None
        return items[0] if len(items) == 1 else None
    return None
