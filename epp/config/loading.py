"""A configuration of either format, together with what the command line adds, as one Config."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from msgspec import Struct, structs

from epp.common.errors import ConfigError
from epp.config.documents import Document, read_document, read_file
from epp.config.model import SOURCE_KEYS, Config, listed_endpoints
from epp.config.watched_file import WatchedFile

GO_KIND = "EndpointPickerConfig"
DEFAULT_POOL = "default"

T = TypeVar("T")


@dataclass(frozen=True)
class Given:
    """What flags say. The mappings are written as in a configuration file."""

    endpoints: Sequence[str] = ()
    pool_name: str | None = None
    pods: Mapping[str, Any] | None = None
    namespace: str | None = None
    metrics: Mapping[str, Any] = field(default_factory=dict)  # Defaults for keys that the file leaves out.
    switches: Sequence[str] = ()  # Top-level keys to turn on.

    def __post_init__(self) -> None:
        try:
            listed_endpoints(tuple(self.endpoints))
        except ValueError as cause:
            raise ConfigError(f"--endpoint: {cause}.") from None

    @property
    def source(self) -> dict[str, Any]:
        if self.endpoints:
            return {"endpoints": self.endpoints}
        if self.pods:
            return {"pods": self.pods}
        return {"inferencePool": self.pool_name} if self.pool_name else {}


def load_config(file: Path | None, given: Given = Given(), text: str | None = None) -> Config | WatchedFile[Config]:
    """What `Picker` takes. With neither a file nor text, the flags are the whole configuration."""
    if file:
        return WatchedFile(file, partial(parse_config, source=str(file), folder=file.absolute().parent, given=given))
    if not text and not given.source:
        raise ConfigError("nothing to route to. Give --endpoint HOST:PORT, or --config-file.")
    return parse_config(os.fsencode(text or "{}"), "--config-text" if text else "flags", Path.cwd(), given)


def read_config(file: Path, pool_name: str | None = None) -> Config:
    """For a command that only looks at a file. An EndpointPickerConfig leaves its pool to flags, so one stands in."""
    if read_document(read_file(file), str(file)).kind == GO_KIND:
        pool_name = pool_name or DEFAULT_POOL
    return current(load_config(file, Given(pool_name=pool_name)))


def current(config: Config | WatchedFile[Config]) -> Config:
    return config.value if isinstance(config, WatchedFile) else config


def parse_config(content: bytes, source: str, folder: Path, given: Given = Given()) -> Config:
    document = read_document(content, source)
    if not isinstance(document.data, dict):
        raise document.error("expected keys such as `pools`")
    if document.kind == GO_KIND:
        from epp.config.go_epp.translation import translate  # A dozen modules, which other pickers do without.

        document = replace(document, data=translate(document, given.pool_name or DEFAULT_POOL, given.metrics))
        if "endpointsFile" in document.data["pools"][0]:
            given = replace(given, pool_name=None, pods=None)  # The Go EPP demands one of these flags even then.
        elif not given.source:
            raise ConfigError(f"{source} names no endpoints. Give --endpoint, or run `epp serve` with --pool-name.")
    elif document.kind:
        raise document.error(f"kind {document.kind} is not a configuration. For OME or HyperPod, see `epp import`")
    document.refuse_blank(("apiKeysFile",), "Name a file, or remove the line to admit anyone")
    data = document.data | {"pools": _pools(document, given)} | dict.fromkeys(given.switches, True)
    config = replace(document, data=data).convert(Config)

    def absolute(key: str, path: str) -> str:
        if "\0" in path:
            raise ConfigError(f"{source}: `{key}` holds a NUL character. Write a path with `\\` in single quotes.")
        return str(folder / os.path.expanduser(path))  # noqa: PTH111

    return map_paths(config, absolute)


def map_paths(value: T, change: Callable[[str, str], str]) -> T:
    """Passes each path in the settings, with its key, through `change`. A path's key ends in File or Dir."""
    if isinstance(value, tuple):
        return type(value)(map_paths(item, change) for item in value)
    if not isinstance(value, Struct):
        return value
    changed = {}
    for name, key in zip(value.__struct_fields__, value.__struct_encode_fields__, strict=True):
        item = getattr(value, name)
        is_path = isinstance(item, str) and name.rpartition("_")[2] in ("file", "dir", "directory")
        changed[name] = change(key, item) if is_path else map_paths(item, change)
    return structs.replace(value, **changed)


def _pools(document: Document, given: Given) -> object:
    """The flags' endpoints go to the pool that names none, so a platform's fixed flags work with our format too."""
    pools = document.data.get("pools", [{"name": given.pool_name or DEFAULT_POOL}] if given.source else [])
    if not isinstance(pools, list) or not all(isinstance(pool, dict) for pool in pools):
        return pools  # `Document.convert` will report what is wrong with it.
    pools = [pool if pool.keys() & SOURCE_KEYS.values() else pool | given.source for pool in pools]
    if given.source and not any(given.source.items() <= pool.items() for pool in pools):
        raise document.error("both the flags and this file say where the endpoints are. Keep one of them", ("pools",))
    for pool in pools:
        if given.namespace and pool.keys() & {"inferencePool", "pods"}:
            pool.setdefault("namespace", given.namespace)
        if given.metrics and isinstance(pool.get("metrics", {}), dict):
            pool["metrics"] = {**given.metrics, **pool.get("metrics", {})}
    return pools
