"""An OME InferenceService. Our `traffic` and `rollout` use its field names, so most of it carries over as it is."""

from typing import Any

from msgspec.structs import replace

from epp.config.documents import At
from epp.config.importing.manifest import Choices, Imported, Manifest
from epp.config.scrape import Port
from routing.config.pool import Traffic
from routing.config.rollout import Group, Rollout

JOBS = {
    **dict.fromkeys(["model", "runtime"], "model sources and runtimes"),
    **dict.fromkeys(["engine", "decoder", "router", "predictor", "groups"], "running and replacing pods"),
    **dict.fromkeys(["acceleratorSelector", "placement"], "node provisioning and placement"),
    **dict.fromkeys(["kedaConfig", "scalingPolicy"], "autoscaling"),
    **dict.fromkeys(["authRef", "providerRef"], "OME's own access to Prometheus"),
    "pairingProtocol": "pairing prefill with decode",
}
_READY_TIMEOUT = "ome.io/rollout-ready-timeout"
_PROXY_ANNOTATIONS = tuple(f"ome.io/{kind}" for kind in ("circuit-breaker", "retry", "timeout", "btp.", "dr."))


def import_ome(manifest: Manifest, choices: Choices) -> Imported:
    # Where prefill and decode are split, OME's router carries out the hand-off, so it stays in front.
    component = "engine" if manifest.peek("spec.decoder") is None else "router"
    labels = {"ome.io/inferenceservice": manifest.name, "component": component}
    if manifest.peek(f"spec.{component}.leader") is not None:
        labels |= {"ome.io/runner": "leader", "ome.io/pod-ordinal": "0"}
    annotations = manifest.peek("metadata.annotations", dict[str, str], {})
    if for_proxy := [name for name in annotations if name.startswith(_PROXY_ANNOTATIONS)]:
        manifest.notes.append(f"Retries, timeouts and breakers are the proxy's: set {', '.join(for_proxy)} there.")
    pool = {
        "traffic": manifest.take("spec.traffic", Traffic, Traffic()),
        "rollout": _rollout(manifest, component, choices.prometheus, annotations.get(_READY_TIMEOUT)),
    }
    if pool["rollout"] and manifest.peek("spec.traffic.split"):
        raise manifest.error("the rollout sets the weights itself. Remove one of them", "spec.traffic.split")
    return Imported(labels, manifest.port(choices.port, _http_port(manifest, component)), pool)


def _http_port(manifest: Manifest, component: str) -> int | None:
    for runner in ("leader", "runner"), ("runner",):
        at = ("spec", component, *runner, "ports")
        names = [port.get("name") for port in manifest.peek(at, list[dict[str, Any]], [])]
        for name in "http", "http1", None:
            if name in names:
                return int(manifest.peek((*at, names.index(name), "containerPort"), Port, 0)) or None
    return None


def _rollout(manifest: Manifest, component: str, prometheus: str | None, ready_timeout: str | None) -> Rollout | None:
    for number, written in enumerate(manifest.peek("spec.rollout.groups", list[dict[str, Any]], [])):
        at = ("spec", "rollout", "groups", number)
        # A rolling update needs no weights: revisions share traffic by their ready pods.
        if component in manifest.peek((*at, "components"), list[str], [component]) and "rollingUpdate" not in written:
            if "canary" in written:
                _adapt_canary(manifest, (*at, "canary"), prometheus, ready_timeout)
            manifest.notes.append("While OME publishes revision weights, the picker follows those and not `rollout`.")
            group = replace(manifest.take(at, Group), components=())
            return Rollout((group,), revision_label="ome.io/revision-hash")
    return None


def _adapt_canary(manifest: Manifest, at: At, prometheus: str | None, ready_timeout: str | None) -> None:
    if manifest.ejected((*at, "prometheus", "authRef")):
        manifest.notes.append("The picker reads no Secrets: mount Prometheus's token, and name it in `tokenFile`.")
    if manifest.ejected((*at, "prometheus", "providerRef")) and not prometheus:
        raise manifest.error("only OME knows the address behind `providerRef`. Give it with --prometheus", at)
    canary = manifest.peek(at)
    if prometheus:
        canary.setdefault("prometheus", {})["serverAddress"] = prometheus
    if ready_timeout:
        canary["readyTimeout"] = ready_timeout
