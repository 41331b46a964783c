"""A SageMaker HyperPod InferenceEndpointConfig or JumpStartModel."""

from typing import Literal

from epp.config.capture import AccessLog, DataCapture, Payloads
from epp.config.importing.manifest import Choices, Imported, Manifest
from epp.config.scrape import Port, Scrape
from routing.config.pool import ConsistentHash, Header, Limits, Traffic
from routing.config.scored import Scoring

JOBS = {
    "dnsConfig": "DNS",
    **dict.fromkeys(["model", "modelName", "modelVersion", "modelSourceConfig"], "model sources"),
    **dict.fromkeys(["instanceType", "instanceTypes", "nodeAffinity", "server"], "node provisioning"),
    **dict.fromkeys(["replicas", "InitialReplicaCount", "autoScalingSpec"], "autoscaling"),
    **dict.fromkeys(["worker", "kubernetes", "environmentVariables", "maxDeployTimeInSeconds"], "running pods"),
    **dict.fromkeys(["endpointName", "sageMakerEndpoint", "invocationEndpoint", "tags"], "the SageMaker endpoint"),
    **dict.fromkeys(["tlsConfig", "loadBalancer"], "the load balancer"),
    "kvCacheSpec": "the engine's cache",
    "metrics": "HyperPod's own monitoring",
    "dataCapture": "capture at the SageMaker endpoint",
    "s3Uri": "shipping captures to S3",
    "kmsKeyId": "encrypting captures: the picker's files are plain",
}


def import_hyperpod(manifest: Manifest, choices: Choices) -> Imported:
    if manifest.peek("spec.pdSpec") is not None:
        raise manifest.error(
            "only HyperPod's router can hand a request from its prefill to its decode pods", "spec.pdSpec"
        )
    labels = {"app": manifest.name, "deploying-service": "hyperpod-inference"}
    manifest.notes.append("The pool's selector assumes HyperPod's pod labels. Compare it with your pods.")
    port = manifest.port(choices.port, manifest.take("spec.worker.modelInvocationPort.containerPort", Port))
    speaks = manifest.take("spec.worker.modelInvocationPort.name", Literal["http", "grpc"])
    pool = {
        "traffic": _traffic(manifest, choices.session_header),
        "limits": manifest.take("spec.worker.requestLimits", Limits, Limits()),
        "metrics": manifest.take("spec.metrics.modelMetrics", Scrape, Scrape()),
        "app_protocol": "kubernetes.io/h2c" if speaks == "grpc" else "http",
    }
    return Imported(labels, port, pool, {"data_capture": _capture(manifest, choices.capture_directory)})


def _traffic(manifest: Manifest, session_header: str) -> Traffic:
    if not manifest.take("spec.intelligentRoutingSpec.enabled", bool):
        balancing = Literal["least_outstanding_requests", "round_robin"]
        in_turn = manifest.take("spec.loadBalancer.routingAlgorithm", balancing) == "round_robin"
        return Traffic("RoundRobin" if in_turn else "LeastRequest")
    strategies = Literal["prefixaware", "kvaware", "session", "roundrobin"]
    match manifest.take("spec.intelligentRoutingSpec.routingStrategy", strategies):
        case "roundrobin":
            return Traffic("RoundRobin")
        case "session":
            manifest.notes.append(f"Sessions are told apart by the header {session_header}. See --session-header.")
            return Traffic("ConsistentHash", ConsistentHash("Header", (Header(session_header),)))
        case "kvaware":
            manifest.notes.append("kvaware becomes Auto, which estimates cache hits and reads no cache events.")
            return Traffic("Auto")
    return Traffic("Scored", scored=Scoring({"prefix": 3, "activeRequests": 1}))


def _capture(manifest: Manifest, directory: str) -> DataCapture | None:
    access_log = manifest.take("spec.dataCapture.loadBalancer", AccessLog, AccessLog(enabled=False))
    # Both of these tiers record payloads, and the picker records them once.
    tiers = [f"spec.dataCapture.{tier}" for tier in ("modelPod", "sagemakerEndpoint")]
    if tier := next((tier for tier in tiers if manifest.peek(f"{tier}.enabled", bool)), None):
        manifest.ejected(f"{tier}.kmsKeyId")
        return DataCapture(directory, access_log, manifest.take(tier, Payloads))
    return DataCapture(directory, access_log) if access_log.enabled else None
