"""An EndpointPickerConfig, rewritten in our own format."""

import logging
from collections.abc import Mapping
from typing import Any, Literal

from epp.config.documents import Document
from epp.config.go_epp.blockers import Blockers
from epp.config.go_epp.caches import kv_events_of, kv_offload_of
from epp.config.go_epp.catalog import CONFORMANCE, PARSERS
from epp.config.go_epp.document import DataLayer, EndpointPickerConfig, unsupported_keys
from epp.config.go_epp.flow_control import queue_of
from epp.config.go_epp.plugins import Plugin, Plugins
from epp.config.go_epp.profiles import primary_port_of, traffic_of
from epp.config.scrape import Port
from routing.config.schema import HeaderName, Name, to_plain

MAX_OFFERED_ENDPOINTS = 8
_SOURCES = ("metrics-data-source", "endpoint-notification-source")
# Those of Claude Code, OpenCode and Codex.
_AGENT_HEADERS = ("x-claude-code-session-id", "x-session-affinity", "session-id", "session_id")
_METRIC_NAMES = {
    "queuedRequestsSpec": "queued",
    "runningRequestsSpec": "running",
    "kvUsageSpec": "kvCacheUsage",
    "loraSpec": "loraInfo",
    "cacheInfoSpec": "cacheInfo",
    "cacheBlockSizeLabelName": "blockSizeLabel",
    "cacheNumBlocksLabelName": "blockCountLabel",
    "cacheBlockSizeSpec": "blockSize",
    "cacheNumBlocksSpec": "blockCount",
}

log = logging.getLogger(__name__)


def translate(document: Document, pool_name: str, metrics_flags: Mapping[str, Any]) -> dict[str, Any]:
    """Its one pool has no source of endpoints unless the file has file discovery."""
    blockers = Blockers(document)
    config = blockers.convert(EndpointPickerConfig)
    for problem, at in unsupported_keys(config):
        blockers.note(problem, at)
    if config.data and config.data_layer != DataLayer():
        blockers.note("`data` is the older name of `dataLayer`. Keep one", ("data",))
    plugins = Plugins(blockers, config.plugins)
    for parser in *config.request_handler.parsers, config.parser:
        if parser.plugin_ref:
            plugins.named(parser.plugin_ref, ("requestHandler",), PARSERS)
    traffic, offered = traffic_of(plugins, config.scheduling_profiles)
    pool = {
        "name": pool_name,
        "traffic": to_plain(traffic),
        "queue": to_plain(queue_of(plugins, config)),
        "kvEvents": to_plain(kv_events_of(plugins)),
        "kvOffload": to_plain(kv_offload_of(plugins)),
        "primaryPort": primary_port_of(plugins),
        "metrics": _metrics(plugins, config, metrics_flags),
    }
    discovery = (config.data or config.data_layer).discovery
    name = discovery.endpoints.plugin_ref or discovery.plugin_ref
    if name and (files := plugins.named(name, ("dataLayer", "discovery"), ["file-discovery"])):
        pool["endpointsFile"] = files.require("path", Name)
    translated = {"pools": [pool], "conformance": bool(plugins.of_type(*CONFORMANCE))}
    if identity := plugins.only("agent-identity"):
        translated["tenantHeaders"] = [*identity.get("additionalSessionHeaders", list[HeaderName], []), *_AGENT_HEADERS]
    blockers.raise_if_any()
    if unused := [*plugins.passed_over(), *(f"metrics.{key}" for key in config.metrics)]:
        log.info("%s: these have no meaning here, and are ignored: %s", document.source, ", ".join(unused))
    return translated | ({"fallbacks": min(offered, MAX_OFFERED_ENDPOINTS) - 1} if offered > 1 else {})


def _metrics(plugins: Plugins, config: EndpointPickerConfig, flags: Mapping[str, Any]) -> dict[str, Any]:
    layer = config.data or config.data_layer
    at = ("data" if config.data else "dataLayer", "sources")
    listed = [plugins.named(source.plugin_ref, at, _SOURCES) for source in layer.sources]
    sources = [source for source in listed if source and source.type == "metrics-data-source"]
    metrics = {**flags, "enabled": bool(sources or layer.inject_defaults)}
    for source in (sources or plugins.of_type("metrics-data-source"))[:1]:
        given = source.given(
            scheme=("scheme", Literal["http", "https"]),
            path=("path", str),
            port=("port", Port),
            insecureSkipVerify=("insecureSkipVerify", bool),
            caFile=("caCertPath", str),
            certFile=("clientCertPath", str),
            keyFile=("clientKeyPath", str),
        )
        metrics |= {key: value for key, value in given.items() if value != ""}
    metrics.setdefault("insecureSkipVerify", metrics.get("scheme") == "https")  # As the Go EPP does.
    if names := [names for plugin in plugins.of_type("core-metrics-extractor") for names in _engines(plugin)]:
        metrics["names"] = names
    return metrics


def _engines(extractor: Plugin) -> list[dict[str, Any]]:
    engines = extractor.get("engineConfigs", list[dict[str, Any]], [])
    for engine in engines:
        if unknown := sorted(engine.keys() - {*_METRIC_NAMES, "name", "customMetrics"}):
            extractor.block(f"unknown key {unknown[0]}. Use: {', '.join(_METRIC_NAMES)}", "engineConfigs")
        if not engine.get("queuedRequestsSpec"):
            extractor.block("give each a `queuedRequestsSpec`, by which it is recognised", "engineConfigs")
    return [
        {ours: engine[theirs] for theirs, ours in _METRIC_NAMES.items() if engine.get(theirs)} for engine in engines
    ]
