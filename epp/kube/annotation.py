"""Settings written on the InferencePool itself, for platforms that fix the picker's arguments."""

import logging
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

from msgspec import structs

from epp.common.errors import ConfigError
from epp.common.problems import ProblemLatch
from epp.config.documents import Document, read_document
from epp.config.loading import map_paths
from epp.config.model import PoolConfig
from epp.kube.objects import SETTINGS_ANNOTATION
from routing.config.pool import PoolSettings
from routing.config.schema import to_plain

BLOCKS = ("traffic", "rollout", "limits", "queue")
_ALGORITHM_BLOCKS = {"ConsistentHash": "consistentHash", "Scored": "scored"}

log = logging.getLogger(__name__)


class Annotation:
    """Applies one InferencePool's annotation, or the last good one in place of a bad one.

    With no good one to go back to, as after a start, it applies the parts of the bad one that can be read.
    """

    def __init__(self) -> None:
        self.has_unread_settings = False
        self._last_good: str | None = None  # Empty if there was no annotation.
        self._problem = ProblemLatch()
        self._last_asked: tuple[PoolConfig, str | None] | None = None
        self._last_result: PoolConfig

    def apply(self, pool: PoolConfig, text: str | None) -> PoolConfig:
        if (pool, text) != self._last_asked:  # Most calls come from a change of pods, and need no parsing.
            self._last_asked = pool, text
            self._last_result = self._read(pool, text)
        return self._last_result

    def _read(self, pool: PoolConfig, text: str | None) -> PoolConfig:
        self.has_unread_settings = False
        try:
            result = annotated(pool, text)
        except ConfigError as cause:
            if self._problem.update(str(cause)):
                kept = "the settings that can be read" if self._last_good is None else "the last good settings"
                log.warning("Keeping %s. %s", kept, cause)
            if self._last_good is not None:
                with suppress(ConfigError):  # After a reload, even the last good one may not fit.
                    return annotated(pool, self._last_good)
            self.has_unread_settings = True
            return _with_readable_parts(pool, self._last_good or text or "")
        self._last_good = text or ""
        self._problem.clear()
        return result


def annotated(pool: PoolConfig, annotation: str | None) -> PoolConfig:
    """The pool with each key that the annotation gives in place of the configured one. Raises ConfigError."""
    if not annotation or not annotation.strip():
        return pool
    return _applied(pool, _document_of(pool, annotation))


def _with_readable_parts(pool: PoolConfig, annotation: str) -> PoolConfig:
    """Each block that is good by itself, and of any other but `rollout`, each such key."""
    with suppress(ConfigError):
        document = _document_of(pool, annotation)
        for block, given in document.data.items():
            keys = [{key: value} for key, value in given.items()] if _is_merged(block, given) else []
            for part in given, *keys:
                with suppress(ConfigError):
                    pool = _applied(pool, replace(document, data={block: part}))
    return pool


def _document_of(pool: PoolConfig, annotation: str) -> Document:
    document = read_document(annotation.encode(), f"annotation {SETTINGS_ANNOTATION} of pool {pool.inference_pool}")
    if not isinstance(document.data, dict):
        raise document.error("expected settings, such as `traffic: {algorithm: Auto}`")
    return document


def _is_merged(block: str, given: object) -> bool:
    return block != "rollout" and isinstance(given, dict)


def _applied(pool: PoolConfig, document: Document) -> PoolConfig:
    data = to_plain({name: getattr(pool, name) for name in PoolSettings.__struct_fields__ if name in ("name", *BLOCKS)})
    for block, given in document.data.items():
        if block not in BLOCKS:
            raise document.error(f"cannot be set here. Use: {', '.join(BLOCKS)}", (str(block),))
        data[block] = _kept(data[block], given) | given if _is_merged(block, given) else given
    settings = replace(document, data=data).convert(PoolSettings)
    blocks = {block: getattr(settings, block) for block in document.data}
    _refuse_files(document, blocks)
    try:
        return structs.replace(pool, **blocks)
    except ValueError as cause:
        raise document.error(str(cause)) from None


def _kept(configured: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Choosing an algorithm drops the blocks of the others."""
    others = [block for name, block in _ALGORITHM_BLOCKS.items() if given.get("algorithm", name) != name]
    return {key: value for key, value in configured.items() if key not in others}


def _refuse_files(document: Document, blocks: dict[str, Any]) -> None:
    """Otherwise whoever can edit a pool could name the picker's own token as a `tokenFile`, and have it sent out."""

    def refuse(key: str, _: str) -> NoReturn:
        raise document.error(f"`{key}` names a file, which only the picker's own configuration may do")

    map_paths(tuple(blocks.values()), refuse)
