"""A manifest that remembers which of its fields were used, so that the rest can be listed."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from epp.common.errors import ConfigError
from epp.config.documents import At, Document
from epp.config.scrape import Port

# It becomes a label's value, and with a suffix a Service's name.
_OBJECT_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]{0,61}[a-z0-9])?")
USUAL_PORT = 8080  # The default of both OME and HyperPod.


@dataclass(frozen=True)
class Choices:
    """The flags of `epp import`: settings that a manifest may lack."""

    port: int | None
    prometheus: str | None
    session_header: str
    capture_directory: str


@dataclass
class Imported:
    pod_labels: dict[str, str]
    port: int
    pool: dict[str, Any]  # Keyword arguments of PoolConfig.
    settings: dict[str, Any] = field(default_factory=dict)  # Keyword arguments of Config.


class Manifest:
    def __init__(self, document: Document, at: At) -> None:
        self._document = document
        self._root = at
        self._taken: set[At] = set()
        self._aside: list[At] = []
        self.notes: list[str] = []  # What the user must check or do.

    @property
    def kind(self) -> str:
        return str(self.peek("kind", str))

    @property
    def name(self) -> str:
        if not _OBJECT_NAME.fullmatch(name := self.peek("metadata.name", str, "")):
            raise self.error("give a name of up to 63 lower-case letters, digits, dots and dashes", "metadata.name")
        return str(name)

    def peek(self, path: str | At, kind: Any = Any, default: Any = None) -> Any:
        return self._document.get(kind, (*self._root, *_steps(path)), default)

    def take(self, path: str | At, kind: Any, default: Any = None) -> Any:
        self._taken.add(_steps(path))
        return self.peek(path, kind, default)

    def ejected(self, path: str | At) -> Any:
        """Removes a field that our settings would refuse from the block around it, and leaves it to the platform."""
        *parent, key = _steps(path)
        if (value := self.peek(path)) is not None:
            del self.peek(tuple(parent))[key]
            self._aside.append(_steps(path))
        return value

    def port(self, chosen: int | None, declared: Port | None) -> int:
        if not (chosen or declared):
            self.notes.append(f"The manifest names no model port, so {USUAL_PORT} is assumed. Set it with --port.")
        return chosen or declared or USUAL_PORT

    def error(self, problem: str, path: str | At = ()) -> ConfigError:
        return self._document.error(problem, (*self._root, *_steps(path)))

    def left(self, jobs: Mapping[str, str]) -> Iterator[tuple[str, str]]:
        """Each field that was not taken, with the job that it belongs to."""
        for at in *self._untaken(self.peek("spec", dict[str, Any], {}), ("spec",)), *self._aside:
            job = next((jobs[str(step)] for step in reversed(at) if step in jobs), "not used by the picker")
            yield "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in at)[1:], job

    def _untaken(self, value: Any, at: At) -> Iterator[At]:
        if at in self._taken:
            return
        if any(taken[: len(at)] == at for taken in self._taken) and isinstance(value, dict | list):
            for step, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from self._untaken(item, (*at, step))
        else:
            yield at


def _steps(path: str | At) -> At:
    return tuple(path.split(".")) if isinstance(path, str) else path
