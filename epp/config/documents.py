"""YAML and JSON files read into settings, with errors that name the file, the line, the key and the fix."""

import difflib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml
from msgspec import inspect

from epp.common.errors import ConfigError
from epp.common.files import TEXT_ENCODING
from epp.config.plain_yaml import plain_data
from routing.config.schema import from_plain

T = TypeVar("T")
At = tuple[str | int, ...]  # The keys and indexes that lead to a part of a document.

# For mistakes that are hard to see, where libyaml's words do not name the cause.
_YAML_FIXES = {
    "found character that cannot start any token": "Indent with spaces, not tabs, and quote what starts with ` or @.",
    "mapping values are not allowed in this context": "Check the indentation, and that a plain space follows each key.",
    "found invalid Unicode character escape code": "Write an emoji as itself, not as a pair of escapes.",
}


class DocumentError(ConfigError):
    def __init__(self, message: str, at: At, line: int) -> None:
        super().__init__(message)
        self.at = at
        self.line = line


class _Loader(yaml.CSafeLoader):
    """Leaves scalars as written, for the settings' types to read: the label 1.10 stays 1.10, and "80" is a number."""

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self._flattened: set[yaml.Node] = set()

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        return {key: value for key, value in super().construct_mapping(node, deep).items() if value is not None}

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        if node in self._flattened:  # Merged keys (`<<`) and their overrides would now look like duplicates.
            return
        self._flattened.add(node)
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"`{key.value}` is given twice; keep one", problem_mark=key.start_mark
                )
            seen.add(str(key.value))
        super().flatten_mapping(node)


for _scalar in "bool", "int", "float", "timestamp", "value":
    _Loader.add_constructor(f"tag:yaml.org,2002:{_scalar}", _Loader.construct_yaml_str)  # type: ignore[type-var]


@dataclass(frozen=True)
class Document:
    source: str
    data: Any
    content: bytes
    node: yaml.Node | None = None  # None for plain data, which has no blank, and needs nodes only for an error's line.

    @property
    def kind(self) -> str | None:
        return self.data.get("kind") if isinstance(self.data, dict) else None

    def convert(self, kind: type[T], at: At = ()) -> T:
        """The whole document, or the part that `at` leads to."""
        data = self.data
        for step in at:
            data = data[step]
        try:
            settings: T = from_plain(data, kind)
        except msgspec.ValidationError as cause:
            problem, _, where = str(cause).partition(" - at ")
            path = [key or int(index) for key, index in re.findall(r"\.(\w+)|\[(\d+)]", where.partition("[...]")[0])]
            unknown = re.fullmatch(r"Object contains unknown field `(.*)`", problem)
            problem = _with_fix(problem, unknown and unknown[1], _types_at(inspect.type_info(kind), path))
            raise self.error(problem, (*at, *path, *(unknown.groups() if unknown else ()))) from None
        return settings

    def get(self, kind: Any, at: At, default: Any = None) -> Any:
        """Like `convert`, for a part that may be absent."""
        data = self.data
        for depth, step in enumerate(at):
            if isinstance(step, str) and not isinstance(data, dict):
                raise self.error("expected keys and values", at[:depth])
            if isinstance(step, str) and step not in data:
                return default
            data = data[step]
        return self.convert(kind, at)

    def refuse_blank(self, at: At, fix: str) -> None:
        """Raises if the key is there with no value. That usually counts as absent, but here absence grants access."""
        node = self.node
        for step in at:
            if isinstance(node, yaml.MappingNode):
                node = {key.value: value for key, value in node.value}.get(step)
            else:
                node = node.value[step] if isinstance(node, yaml.SequenceNode) else None
        if node and node.tag == "tag:yaml.org,2002:null":
            raise self.error(f"this is empty. {fix}", at)

    def error(self, problem: str, at: At = ()) -> DocumentError:
        node = self.node or yaml.compose(self.content, _Loader)
        assert node
        line = node.start_mark.line
        for step in at:
            if isinstance(node, yaml.SequenceNode) and isinstance(step, int) and step < len(node.value):
                node = node.value[step]
                line = node.start_mark.line
            elif isinstance(node, yaml.MappingNode):
                for key, value in node.value:
                    if key.value == step:
                        node = value
                        line = key.start_mark.line
        where = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in at).lstrip(".")
        message = f"{self.source}:{line + 1}: {where + ': ' if where else ''}{problem.rstrip('.')}."
        return DocumentError(message, at, line + 1)


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as cause:
        raise ConfigError(f"{path}: {cause.strerror}.") from None


def read_text(path: Path, errors: str = "replace") -> str:
    return read_file(path).decode(TEXT_ENCODING, errors)


def read_documents(content: bytes, source: str) -> list[Document]:
    if (plain := plain_data(content)) is not None:
        return [Document(source, plain, content)]
    loader = _Loader(content)
    documents = []
    try:
        while loader.check_node():
            node = loader.get_node()
            if node is not None and (data := loader.construct_document(node)) is not None:
                documents.append(Document(source, data, content, node))
    except yaml.MarkedYAMLError as cause:
        line = f":{cause.problem_mark.line + 1}" if cause.problem_mark else ""
        problem = " ".join(filter(None, [cause.problem, cause.context]))
        fix = _YAML_FIXES.get(cause.problem or "", "")
        raise ConfigError(f"{source}{line}: not valid YAML: {problem}. {fix}".rstrip()) from None
    except yaml.YAMLError as cause:
        raise ConfigError(f"{source}: not text in UTF-8: {str(cause).splitlines()[0]}. Save it as UTF-8.") from None
    return documents


def read_document(content: bytes, source: str) -> Document:
    documents = read_documents(content, source)
    if not documents:
        raise ConfigError(f"{source}: the file is empty.")
    if len(documents) > 1:
        raise documents[1].error("a second YAML document starts here. Keep one, or merge them")
    return documents[0]


def _with_fix(problem: str, unknown_key: str | None, expected: list[inspect.Type]) -> str:
    if unknown_key is not None:
        keys = [field.encode_name for kind in expected if isinstance(kind, inspect.StructType) for field in kind.fields]
        close = difflib.get_close_matches(unknown_key, keys, n=1)
        return "unknown key. " + (
            f"Write `{close[0]}`, if that is what you meant" if close else f"Use: {', '.join(keys)}"
        )
    if problem.startswith("Invalid enum value"):
        values = [str(value) for kind in expected if isinstance(kind, inspect.LiteralType) for value in kind.values]
        return f"{problem.removeprefix('Invalid enum value ')} is not allowed. Use one of: {', '.join(values)}"
    for kind in expected:
        match kind:
            case inspect.Metadata(inspect.StrType(pattern=str(pattern)), {"description": allowed}):
                if problem.endswith(f"matching regex {pattern!r}"):
                    return f"expected {allowed}"
    return problem.replace("Object missing required field", "add the key")


def _types_at(kind: inspect.Type, path: list[str | int]) -> list[inspect.Type]:
    def walk(kind: inspect.Type, path: list[str | int]) -> Iterator[inspect.Type]:
        if isinstance(kind, inspect.Metadata):
            yield kind
            yield from walk(kind.type, path)
        elif isinstance(kind, inspect.UnionType):
            for member in kind.types:
                yield from walk(member, path)
        elif isinstance(kind, inspect.DictType) and not path:  # msgspec does not say if a key or a value failed.
            yield from walk(kind.key_type, path)
            yield from walk(kind.value_type, path)
        elif not path:
            yield kind
        elif isinstance(kind, inspect.CollectionType):
            yield from walk(kind.item_type, path[1:])
        elif isinstance(kind, inspect.StructType):
            for field in kind.fields:
                if field.encode_name == path[0]:
                    yield from walk(field.type, path[1:])

    return list(walk(kind, path))
