"""A mapping that forgets its oldest entry, so that nothing the picker remembers grows without bound."""

from collections import OrderedDict
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class BoundedDict(OrderedDict[Key, Value]):
    def __init__(self, limit: int) -> None:
        super().__init__()
        self.limit = limit

    def remember(self, key: Key, value: Value) -> None:
        self.pop(key, None)
        self[key] = value
        if len(self) > self.limit:
            self.popitem(last=False)
