"""Installs the Helm chart, and plays the kubelet for its pods: containers run as processes on loopback."""

import base64
import json
import os
import re
import ssl
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import grpc
import httpx
from cryptography import x509
from grpc_health.v1 import health_pb2, health_pb2_grpc

from loadtest.harness.ports import free_port
from tests.support.extproc import request_headers
from tests.support.picker_client import exchange
from tests.support.processes import running
from tests.support.tools import program

CHART = Path(__file__).parents[2] / "deploy" / "chart"
REQUIRED = {"image": {"repository": "example.invalid/epp"}}
WORKLOADS = "Deployment", "StatefulSet"
# A pod has a network of its own. These processes have only loopback to keep to.
ON_LOOPBACK = ["--host=$(LOOPBACK)", "--admin-port=off"]


def helm(namespace, *arguments, **values):
    if "gateway" not in values:
        values["pool"] = {"selector": {"app": "model"}} | values.get("pool", {})
    values = REQUIRED | values
    with tempfile.TemporaryDirectory() as home:
        environment = namespace.environment() | {f"HELM_{part}_HOME": home for part in ("CACHE", "CONFIG", "DATA")}
        command = [program("helm"), *map(str, arguments), "--values=-"]
        return subprocess.run(command, input=json.dumps(values), env=environment, capture_output=True, text=True)


class Release:
    """Its name, and so its pool's, is `pool`."""

    def __init__(self, namespace, **values):
        self.namespace = namespace
        self.ports = {name: free_port() for name in ("grpc", "health", "metrics")}
        self.admin_port = free_port()
        self.upgrade(**values)

    def upgrade(self, **values):
        extra = [f"--admin-port={self.admin_port}"] if "gateway" in values else ON_LOOPBACK
        done = helm(self.namespace, "upgrade", "--install", "pool", CHART, ports=self.ports, extraArgs=extra, **values)
        assert done.returncode == 0, done.stderr
        [self.workload] = filter(None, (self.namespace.get("apps/v1", kind, "pool-epp") for kind in WORKLOADS))
        self.spec = self.workload["spec"]["template"]["spec"]

    @contextmanager
    def pod(self, number=1, disks=None):
        """`disks` is a folder for the volumes that outlast a pod."""
        with tempfile.TemporaryDirectory() as root:
            for claim in self.workload["spec"].get("volumeClaimTemplates", ()):
                name = claim["metadata"]["name"]
                (disks / f"{name}-{number}").mkdir(exist_ok=True)
                Path(root, name).symlink_to(disks / f"{name}-{number}")
            pod = Pod(self, number, Path(root))
            with pod.running("epp") as pod.picker:
                yield pod


class Pod:
    def __init__(self, release, number, root):
        self.name, self.host = f"pool-epp-{number}", f"127.0.0.{number}"
        self.ip = f"192.0.2.{number}"  # Only ever written down: an EndpointSlice refuses loopback.
        self._release, self._root, namespace = release, root, release.namespace
        self.containers = {c["name"]: c for c in release.spec.get("initContainers", []) + release.spec["containers"]}
        self._fields = {"metadata.name": self.name, "metadata.namespace": namespace.name, "status.podIP": self.ip}
        self._fields |= {"metadata.uid": f"uid-{number}", "spec.nodeName": f"node-{number}"}
        self._environment = namespace.server.environment(namespace.token(release.spec["serviceAccountName"]))
        for volume in release.spec["volumes"]:
            (root / volume["name"]).mkdir()
            for source in volume["projected"]["sources"] if "projected" in volume else [volume]:
                for path, content in self._files_of(source).items():
                    (root / volume["name"] / path).write_bytes(content)
        for file in (root / "config").glob("*.yaml"):
            file.write_text(self.as_mounted("epp", file.read_text()))

    def _files_of(self, source):
        get = self._release.namespace.get
        if "configMap" in source:
            return {
                key: text.encode() for key, text in get("v1", "ConfigMap", source["configMap"]["name"])["data"].items()
            }
        if secret := source.get("secret"):
            data = get("v1", "Secret", secret.get("name") or secret["secretName"])["data"]
            items = secret.get("items") or [{"key": key, "path": key} for key in data]
            return {item["path"]: base64.b64decode(data[item["key"]]) for item in items}
        return {}

    def as_mounted(self, container, text):
        """Mounting takes root, so each mount's path is replaced by the folder that holds its volume."""
        folders = {m["mountPath"]: str(self._root / m["name"]) for m in self.containers[container]["volumeMounts"]}
        return re.sub(f"({'|'.join(folders)})(?![\\w-])", lambda found: folders[found[1]], text)

    def _value_of(self, container, variable):
        if "value" in variable:
            return self.as_mounted(container, variable["value"])
        return self._fields[variable["valueFrom"]["fieldRef"]["fieldPath"]]

    def running(self, name, command=None):
        """The container's own command, or another one inside it."""
        container = self.containers[name]
        variables = {variable["name"]: self._value_of(name, variable) for variable in container.get("env", [])}
        command = command or container.get("command", ["epp"]) + container["args"]
        command = [re.sub(r"\$\(LOOPBACK\)|0\.0\.0\.0", self.host, self.as_mounted(name, part)) for part in command]
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        return running(command, env=self._environment | variables | {"PATH": path})

    def passes(self, probe):
        spec = self.containers["epp"][f"{probe}Probe"]
        if target := spec.get("httpGet"):
            return httpx.get(
                f"{target['scheme']}://{self.host}:{target['port']}{target['path']}", verify=False
            ).is_success
        target = spec["grpc"]
        return is_serving(f"{self.host}:{target['port']}", target["service"])

    def pick(self):
        address = self.host, self._release.ports["grpc"]
        return pick(*address, tls="--secure-serving=true" in self.containers["epp"]["args"])


def is_serving(address, service):
    with grpc.insecure_channel(address) as channel, suppress(grpc.RpcError):
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service), timeout=10)
        return reply.status == reply.SERVING
    return False


def pick(host, port, tls=False):
    """The endpoint that a picker chooses for a request with no body."""
    if tls:
        served = ssl.get_server_certificate((host, port)).encode()
        name = x509.load_pem_x509_certificate(served).subject.rfc4514_string().removeprefix("CN=")
        trusted = grpc.ssl_channel_credentials(served)
        channel = grpc.secure_channel(f"{host}:{port}", trusted, [("grpc.ssl_target_name_override", name)])
    else:
        channel = grpc.insecure_channel(f"{host}:{port}")
    with channel, exchange(channel, request_headers("/health", end=True)) as (_, replies):
        return next(replies).destination
