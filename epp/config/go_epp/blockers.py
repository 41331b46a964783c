"""Gathers all that stands in the way of one file, so that it can be mended in one pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from typing import TypeVar

from epp.common.errors import ConfigError
from epp.config.documents import At, Document, DocumentError

T = TypeVar("T")
MAX_BLOCKERS = 50


class Blockers:
    """Whoever notes a blocker goes on with a default, to find the others. What comes of that is never used."""

    def __init__(self, document: Document) -> None:
        self.document = replace(document, data=deepcopy(document.data))
        self._errors: dict[str, DocumentError] = {}

    def note(self, problem: str, at: At) -> None:
        self._add(self.document.error(problem, at))

    @contextmanager
    def noting(self) -> Iterator[None]:
        try:
            yield
        except DocumentError as error:
            self._add(error)

    def convert(self, kind: type[T]) -> T:
        """The document without its faulty keys. Raises if it makes no sense without them."""
        removed: list[At] = []
        while True:
            try:
                return self.document.convert(kind)
            except DocumentError as error:
                lacks_removed_key = "add the key" in str(error) and error.at in removed
                if not lacks_removed_key:
                    self._add(error)
                if not self._remove_key(error.at):
                    raise self._all() from None
                removed.append(error.at[:-1])

    def raise_if_any(self) -> None:
        if self._errors:
            raise self._all()

    def _remove_key(self, at: At) -> bool:
        if not at or not isinstance(at[-1], str):
            return False
        parent = self.document.data
        for step in at[:-1]:
            parent = parent[step]
        return parent.pop(at[-1], None) is not None

    def _add(self, error: DocumentError) -> None:
        self._errors[str(error)] = error
        if len(self._errors) == MAX_BLOCKERS:
            raise self._all()

    def _all(self) -> ConfigError:
        lines = [str(error) for error in sorted(self._errors.values(), key=lambda error: error.line)]
        if len(lines) > 1:
            count = f"at least {len(lines)}" if len(lines) == MAX_BLOCKERS else len(lines)
            lines.insert(0, f"{self.document.source} has {count} problems.")
        return ConfigError("\n".join(lines))
