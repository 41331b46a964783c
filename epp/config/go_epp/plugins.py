"""The plugins that one file declares, and their parameters."""

import difflib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from epp.config.documents import At
from epp.config.go_epp.blockers import Blockers
from epp.config.go_epp.catalog import BUILT_IN, IMPLIED, KNOWN, NEAREST, PARAMETERS, PASSED_OVER
from epp.config.go_epp.document import PluginSpec


@dataclass(frozen=True)
class Plugin:
    type: str
    parameters: dict[str, Any]
    blockers: Blockers
    at: At
    asked_for: set[str] = field(default_factory=set)

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        """A parameter as `kind`, or the default if it is absent or faulty. A key with dots leads into nested ones."""
        self.asked_for.add(key)
        if self.parameters:
            with self.blockers.noting():
                return self.blockers.document.get(kind, (*self.at, "parameters", *key.split(".")), default)
        return default

    def require(self, key: str, kind: Any) -> Any:
        """None if it is absent or faulty."""
        if key not in self.parameters:
            self.block(f"{self.type} needs the parameter `{key}`")
        return self.get(key, kind)

    def given(self, **keys: tuple[str, Any]) -> dict[str, Any]:
        """Maps `our_field=(parameter, type)` to the values given. Absent ones keep our defaults, which are Go's."""
        values = {name: self.get(key, kind) for name, (key, kind) in keys.items()}
        return {name: value for name, value in values.items() if value is not None}

    def block(self, problem: str, key: str = "") -> None:
        self.blockers.note(problem, (*self.at, "parameters", *key.split(".")) if key else self.at)


class Plugins:
    def __init__(self, blockers: Blockers, specs: tuple[PluginSpec, ...]) -> None:
        self.blockers = blockers
        self.by_name: dict[str, Plugin] = {}
        for number, spec in enumerate(specs):
            plugin = Plugin(spec.type, spec.parameters, blockers, ("plugins", number))
            _check(plugin)
            if self.by_name.setdefault(spec.name or spec.type, plugin) is not plugin:
                plugin.block(f"the name {spec.name or spec.type} is taken. Give each plugin its own `name`")

    def of_type(self, *types: str) -> list[Plugin]:
        return [plugin for plugin in self.by_name.values() if plugin.type in types]

    def only(self, *types: str, what: str = "") -> Plugin | None:
        """For a type of which a file may have one at most."""
        declared = self.of_type(*types)
        for other in declared[1:]:
            other.block(f"there can be only one {what or other.type}")
        return declared[0] if declared else None

    def named(self, name: str, at: At, types: Collection[str] = KNOWN) -> Plugin | None:
        """None if it cannot be used."""
        plugin = self.by_name.get(name)
        if not plugin and name in IMPLIED:
            plugin = Plugin(name, {}, self.blockers, at)
        if not plugin:
            self.blockers.note(f"no plugin is named {name}. Declare it under `plugins`", at)
        elif plugin.type in types:
            return plugin
        elif plugin.type in KNOWN:  # Any other is noted where it is declared.
            self.blockers.note(f"{name} does not fit here. Name one of: {', '.join(types)}", at)
        return None

    def passed_over(self) -> Iterator[str]:
        for name, plugin in self.by_name.items():
            used = {*_parameters_of(plugin), *plugin.asked_for}
            yield from (f"{name}.{key}" for key in plugin.parameters if key not in used)


def _parameters_of(plugin: Plugin) -> list[str]:
    return PARAMETERS.get(plugin.type, "").split()


def _check(plugin: Plugin) -> None:
    if plugin.type not in KNOWN:
        nearest = NEAREST.get(plugin.type) or next(iter(difflib.get_close_matches(plugin.type, KNOWN, 1, 0.75)), None)
        fix = f"The nearest is {nearest}" if nearest else "Nothing here is like it: remove it"
        plugin.block(f"the plugin {plugin.type} is not supported. {fix}")
        return
    allowed = _parameters_of(plugin)
    for key in plugin.parameters:
        if key not in allowed and key not in PASSED_OVER and plugin.type not in BUILT_IN:
            plugin.block(f"not supported. {plugin.type} takes {', '.join(allowed) or 'no parameters'}", key)
