"""A real API server and etcd on loopback. No controller or kubelet runs, so tests play their parts."""

import asyncio
import itertools
import json
import os
import secrets
import ssl
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from loadtest.harness.ports import free_port
from tests.support.processes import running, until
from tests.support.tools import program

UPSTREAM_CRDS = Path(__file__).parents[2].parent / "shared" / "crds"
CRD_SOURCES = ["own", "upstream"] if UPSTREAM_CRDS.exists() else ["own"]
POOL_GROUP = "inference.networking.k8s.io"
ALPHA_GROUP = "inference.networking.x-k8s.io"
READ = ["get", "list", "watch"]
# All that a picker must have.
LEAST_RIGHTS = [{"apiGroups": ["", POOL_GROUP], "resources": ["pods", "inferencepools"], "verbs": READ}]
MAY_READ_METRICS = [{"nonResourceURLs": ["/metrics"], "verbs": ["get"]}]
_CLUSTER_KINDS = {"CustomResourceDefinition", "Namespace", "ClusterRole", "ClusterRoleBinding"}
_ANYTHING = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}


def crd(api_version, kind, spec=_ANYTHING):
    group, version = api_version.split("/")
    schema = {"type": "object", "properties": {"spec": spec, "status": _ANYTHING}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.lower()}s.{group}", "annotations": {"api-approved.kubernetes.io": "unapproved"}},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [{"name": version, "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}],
        },
    }


def pool_crd(stale=False):
    ports = {"type": "array", "items": _ANYTHING}
    fields = {"selector": _ANYTHING, "targetPorts": ports, "endpointPickerRef": _ANYTHING}
    if not stale:
        fields["appProtocol"] = {"type": "string", "default": "http"}
    return crd(f"{POOL_GROUP}/v1", "InferencePool", {"type": "object", "properties": fields})


def upstream_crd(folder, name):
    return yaml.safe_load((UPSTREAM_CRDS / folder / f"{name}.yaml").read_bytes())


@contextmanager
def api_server(folder):
    """Yields an ApiServer that has the InferencePool CRD."""
    clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    etcd = [
        *(program("etcd"), f"--data-dir={folder}/etcd", f"--initial-cluster=default={peers}"),
        *(f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}"),
        *(f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"),
        *("--unsafe-no-fsync", "--heartbeat-interval=10", "--election-timeout=100"),  # It is alone, and short-lived.
    ]
    with running(etcd) as process:
        process.until(lambda: httpx.get(f"{clients}/health").is_success)
        server = ApiServer(folder, clients)
        try:
            server.start()
            server.install(pool_crd())
            yield server
        finally:
            server.kill()


class ApiServer:
    def __init__(self, folder, etcd_url):
        self.folder, self.port, self.token = folder, free_port(), secrets.token_hex()
        self.url, self.ca_file = f"https://127.0.0.1:{self.port}", folder / "apiserver.crt"
        self._running, self._numbers = ExitStack(), itertools.count()
        (folder / "tokens.csv").write_text(f"{self.token},admin,1,system:masters\n")
        (key := folder / "accounts.key").write_bytes(
            ec.generate_private_key(ec.SECP256R1()).private_bytes(
                serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
            )
        )
        self._command = [
            *(program("kube-apiserver"), f"--etcd-servers={etcd_url}", f"--cert-dir={folder}"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", f"--secure-port={self.port}"),
            *(f"--token-auth-file={folder}/tokens.csv", "--authorization-mode=RBAC"),
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
            *(f"--service-account-issuer={self.url}", "--service-cluster-ip-range=10.0.0.0/24"),
            "--endpoint-reconciler-type=none",
            "--disable-admission-plugins=ServiceAccount",  # Nothing here makes the `default` account.
            "--feature-gates=WatchList=false",  # This etcd is too old for it.
        ]

    def start(self):
        process = self._running.enter_context(running(self._command))
        process.until(lambda: self.ca_file.with_suffix(".key").exists(), timeout_s=120)
        trust, headers = ssl.create_default_context(cafile=self.ca_file), {"authorization": f"Bearer {self.token}"}
        self.http = self._running.enter_context(
            httpx.Client(base_url=self.url, verify=trust, headers=headers, timeout=30)
        )
        process.until(lambda: self.http.get("/readyz").is_success, timeout_s=120)

    def kill(self):
        self._running.close()

    def call(self, method, path, body=None, content_type="application/json", **params):
        content = None if body is None else json.dumps(body)
        reply = self.http.request(method, path, content=content, headers={"content-type": content_type}, params=params)
        assert reply.is_success, f"{method} {path}: {reply.text}"
        return reply.json()

    def apply(self, manifest, namespace=None):
        path = path_of(manifest["apiVersion"], manifest["kind"], namespace, manifest["metadata"]["name"])
        return self.call("PATCH", path, manifest, "application/apply-patch+yaml", fieldManager="tests", force="true")

    def install(self, definition):
        """Adds or replaces a CRD, and waits until it is served."""
        spec = self.apply(definition)["spec"]
        path = path_of(f"{spec['group']}/{spec['versions'][0]['name']}", spec["names"]["kind"])
        until(lambda: self.http.get(path).is_success)

    def uninstall(self, definition):
        path = path_of(definition["apiVersion"], definition["kind"], name=definition["metadata"]["name"])
        self.call("DELETE", path)
        until(lambda: self.http.get(path).status_code == 404)

    def namespace(self):
        """A new, empty one."""
        name = f"test-{next(self._numbers)}"
        self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
        return Namespace(self, name)

    def environment(self, token=None, namespace="default", url=None):
        """For a process that is to use this server, as the admin unless a token is given."""
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [
                {"name": "test", "cluster": {"server": url or self.url, "certificate-authority": str(self.ca_file)}}
            ],
            "users": [{"name": "test", "user": {"token": token or self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": namespace}}],
        }
        (file := self.folder / f"kubeconfig-{next(self._numbers)}").write_text(json.dumps(config))
        return os.environ | {"KUBECONFIG": str(file), "NAMESPACE": namespace}


def path_of(api_version, kind, namespace=None, name=""):
    plural = f"{kind.lower()}s".replace("policys", "policies")
    scope = "" if kind in _CLUSTER_KINDS or not namespace else f"/namespaces/{namespace}"
    return f"/{'apis' if '/' in api_version else 'api'}/{api_version}{scope}/{plural}/{name}".rstrip("/")


class Namespace:
    def __init__(self, server, name):
        self.server, self.name = server, name

    def apply(self, api_version, kind, name, metadata=None, **fields):
        manifest = {"apiVersion": api_version, "kind": kind, "metadata": {"name": name, **(metadata or {})}, **fields}
        return self.server.apply(manifest, self.name)

    def get(self, api_version, kind, name):
        reply = self.server.http.get(path_of(api_version, kind, self.name, name))
        return None if reply.status_code == 404 else reply.raise_for_status().json()

    def delete(self, api_version, kind, name, grace_s=0):
        """With a grace period a pod stays, terminating and still Ready, until it is deleted again with none."""
        self.server.call("DELETE", path_of(api_version, kind, self.name, name), gracePeriodSeconds=grace_s)

    def pool(self, *ports, name="pool", selector=None, settings=None, **spec):
        """`settings` is the text of our annotation."""
        spec = {
            "selector": {"matchLabels": selector or {"app": "model"}},
            "targetPorts": [{"number": port} for port in ports or [8000]],
            "endpointPickerRef": {"name": "picker", "port": {"number": 9002}},
        } | spec
        metadata = {"annotations": {"inference-picker/settings": settings} if settings else {}}
        return self.apply(f"{POOL_GROUP}/v1", "InferencePool", name, metadata, spec=spec)

    def pod(self, name, ip, labels=None, annotations=None, ready=True, restarts=0, **spec):
        """Creates or changes a pod. `labels` are added to `app: model`, which is the pool's default selector."""
        metadata = {"labels": {"app": "model", **(labels or {})}, "annotations": annotations or {}}
        spec = {"nodeName": "node", "containers": [{"name": "main", "image": "none"}]} | spec
        self.apply("v1", "Pod", name, metadata, spec=spec)
        status = {
            "phase": "Running",
            "podIP": ip,
            "podIPs": [{"ip": ip}],
            "conditions": [{"type": "Ready", "status": str(ready)}],
            "containerStatuses": [{"name": "main", "restartCount": restarts}],
        }
        path = path_of("v1", "Pod", self.name, f"{name}/status")
        self.server.call("PATCH", path, {"status": status}, "application/merge-patch+json")

    def account(self, rules=LEAST_RIGHTS, name="picker", cluster_rules=None):
        """Creates or changes a service account's rights, and returns a token of it."""
        self.apply("v1", "ServiceAccount", name)
        self._grant("Role", name, name, rules)
        if cluster_rules:
            self._grant("ClusterRole", f"{self.name}-{name}", name, cluster_rules)
        return self.token(name)

    def token(self, account):
        path = path_of("v1", "ServiceAccount", self.name, f"{account}/token")
        return self.server.call("POST", path, {"spec": {}})["status"]["token"]

    def environment(self, token=None):
        return self.server.environment(token, self.name)

    def _grant(self, kind, name, account, rules):
        group = "rbac.authorization.k8s.io"
        subjects = [{"kind": "ServiceAccount", "name": account, "namespace": self.name}]
        role = {"apiGroup": group, "kind": kind, "name": name}
        self.apply(f"{group}/v1", kind, name, rules=rules)
        self.apply(f"{group}/v1", f"{kind}Binding", name, subjects=subjects, roleRef=role)
        until(lambda: all(self._may(account, rule) for rule in rules))  # The authoriser learns of both by a watch.

    def _may(self, account, rule):
        asked = {"verb": rule["verbs"][0]}
        if "nonResourceURLs" in rule:
            spec = {"nonResourceAttributes": asked | {"path": rule["nonResourceURLs"][0]}}
        else:
            what = {"namespace": self.name, "group": rule["apiGroups"][0], "resource": rule["resources"][0]}
            spec = {"resourceAttributes": asked | what}
        review = {"spec": spec | {"user": f"system:serviceaccount:{self.name}:{account}"}}
        reviews = path_of("authorization.k8s.io/v1", "SubjectAccessReview")
        return self.server.call("POST", reviews, review)["status"]["allowed"]


class Wire:
    """A TCP relay to a server, which can be cut or made to swallow what open connections carry."""

    def __init__(self, server):
        self.port, self._server = free_port(), server
        self.url = f"https://127.0.0.1:{self.port}"
        self._writers, self._silenced = set(), set()

    async def open(self):
        self._listener = await asyncio.start_server(self._relay, "127.0.0.1", self.port)

    def cut(self):
        self._listener.close()
        for writer in self._writers:
            writer.transport.abort()

    def silence(self):
        self._silenced |= self._writers

    async def _relay(self, reader, writer):
        server_reader, server_writer = await asyncio.open_connection("127.0.0.1", self._server.port)
        self._writers |= {writer, server_writer}
        await asyncio.gather(self._copy(reader, server_writer), self._copy(server_reader, writer))

    async def _copy(self, reader, writer):
        while data := await reader.read(2**16):
            if writer not in self._silenced:
                writer.write(data)
