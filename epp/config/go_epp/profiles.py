"""Scheduling profiles and their handler as a pool's `traffic`."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from epp.config.go_epp.catalog import DECIDERS, HANDLERS, LABEL_FILTERS, MEDIA_DECIDER, SPLITTING_HANDLERS
from epp.config.go_epp.document import Profile
from epp.config.go_epp.flow_control import shedding_of
from epp.config.go_epp.plugins import Plugin, Plugins
from epp.config.go_epp.scoring import Members, endpoints_picked, scoring_of
from epp.config.scrape import Port
from routing.config.pool import Traffic
from routing.config.roles import DECODE_ROLE, ENCODE_ROLE, PREFILL_ROLE, Encode, LabelRule, Prefill
from routing.config.schema import Count, Name

_PRIMARY_PORT = 8000
_ROLES = {"decode-filter": DECODE_ROLE, "prefill-filter": PREFILL_ROLE, "encode-filter": ENCODE_ROLE}


def traffic_of(plugins: Plugins, profiles: tuple[Profile, ...]) -> tuple[Traffic, int]:
    """The pool's `traffic`, and how many endpoints to offer the proxy for each request."""
    members = _members(plugins, profiles)
    traffic = Traffic("Scored", shedding=shedding_of(plugins))
    handler = plugins.only(*HANDLERS, what="profile handler")
    if handler and handler.type in SPLITTING_HANDLERS:
        _check_order(handler)
        main = _profile(handler, "decode", members)
        traffic = replace(
            traffic, prefill=_prefill(plugins, handler, members), encode=_encode(plugins, handler, members)
        )
    else:
        main, *others = members.values()
        if others:
            plugins.blockers.note("several profiles need disagg-profile-handler", ("schedulingProfiles",))
    traffic = replace(traffic, scored=scoring_of(plugins, main), selector=_selector(main))
    return traffic, endpoints_picked(plugins, main)


def primary_port_of(plugins: Plugins) -> int | None:
    for handler in plugins.of_type("data-parallel-profile-handler", "pd-profile-handler"):
        usual = None if handler.type == "pd-profile-handler" else _PRIMARY_PORT
        return handler.get("primaryPort", Port) if handler.get("primaryPort", int) else usual
    return None


def _members(plugins: Plugins, profiles: tuple[Profile, ...]) -> dict[str, Members]:
    members: dict[str, Members] = {}
    for number, profile in enumerate(profiles):
        at = ("schedulingProfiles", number)
        if profile.name in members:
            plugins.blockers.note(f"the name {profile.name} is taken. Give each profile its own", at)
        members[profile.name] = [
            (plugin, ref.weight)
            for n, ref in enumerate(profile.plugins)
            if (plugin := plugins.named(ref.plugin_ref, (*at, "plugins", n)))
        ]
    return members or {"default": [(plugin, 1) for plugin in plugins.by_name.values()]}


def _check_order(handler: Plugin) -> None:
    if re.sub("[-_]", "", handler.get("stageOrder", str, "")).lower() not in ("", "decodefirst", "decode"):
        handler.block("not supported: the decoder is always chosen first. Write decode-first", "stageOrder")


def _profile(handler: Plugin, stage: str, members: dict[str, Members]) -> Members:
    name = _first(handler, f"profiles.{stage}", f"{stage}Profile") or stage
    if name not in members:
        handler.block(f"there is no profile named {name}. Add it to `schedulingProfiles`")
    return members.get(name, [])


def _first(handler: Plugin, *spellings: str) -> str | None:
    return next(filter(None, (handler.get(key, str) for key in spellings)), None)


def _encode(plugins: Plugins, handler: Plugin, members: dict[str, Members]) -> Encode | None:
    decider = _first(handler, "deciders.encode", "encodeDeciderPluginName")
    if not decider or not plugins.named(decider, handler.at, [MEDIA_DECIDER]):
        return None
    profile = _profile(handler, "encode", members)
    return Encode(_selector(profile), scoring_of(plugins, profile), endpoints_picked(plugins, profile))


def _prefill(plugins: Plugins, handler: Plugin, members: dict[str, Members]) -> Prefill | None:
    if (when := _when_to_split(plugins, handler)) is None:
        return None
    profile = _profile(handler, "prefill", members)
    return Prefill(_selector(profile), scoring_of(plugins, profile), **when)


def _when_to_split(plugins: Plugins, handler: Plugin) -> dict[str, int] | None:
    """The thresholds for disaggregating a request, as fields of `Prefill`. None: never disaggregate."""
    if "threshold" in handler.parameters:  # It predates deciders, and is in bytes: 4 to a token.
        return {"min_uncached_tokens": handler.get("threshold", Count, 0) // 4}
    usual = "prefix-based-pd-decider" if handler.type == "pd-profile-handler" else None
    name = _first(handler, "deciders.prefill", "prefillDeciderPluginName", "deciderPluginName") or usual
    if not name or not (decider := plugins.named(name, handler.at, DECIDERS)):
        return None
    if decider.type == "always-disagg-pd-decider":
        return {}
    when = decider.given(min_uncached_tokens=("nonCachedTokens", Count), min_prompt_tokens=("promptTokens", Count))
    return when if when.get("min_uncached_tokens") else None


def _selector(members: Members) -> tuple[LabelRule, ...]:
    return tuple(rule for plugin, _ in members if plugin.type in LABEL_FILTERS for rule in _label_rules(plugin))


def _label_rules(plugin: Plugin) -> Iterator[LabelRule]:
    if plugin.type in _ROLES:
        yield _ROLES[plugin.type]
    elif plugin.type == "by-label":
        label = plugin.require("label", Name)
        values = plugin.get("validValues", tuple[str, ...], ())
        unlabelled = plugin.get("allowsNoLabel", bool, False)
        if not plugin.parameters.get("validValues") and not unlabelled:
            plugin.block("no endpoint could pass: give `validValues`")
        yield LabelRule(label, "In" if values else "DoesNotExist", values, unlabelled)
    else:
        for label, value in plugin.get("matchLabels", dict[Name, str], {}).items():
            yield LabelRule(label, "In", (value,))
        yield from plugin.get("matchExpressions", tuple[LabelRule, ...], ())
