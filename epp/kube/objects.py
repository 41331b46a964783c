"""The kinds of object that describe a pool, with the fields that routing reads."""

from typing import Any

from msgspec import field

from epp.config.scrape import AppProtocol
from epp.kube.api import Fields, Kind
from routing.model.address import join_address
from routing.model.endpoint import POD_RANK, EndpointSpec

POOL_GROUP = "inference.networking.k8s.io"
ALPHA_GROUP = "inference.networking.x-k8s.io"
SERVICE_LABEL = "kubernetes.io/service-name"
SETTINGS_ANNOTATION = "inference-picker/settings"


class Annotations(Fields, frozen=True):
    active_ports: str | None = field(default=None, name="llm-d.ai/active-ports")
    older_active_ports: str | None = field(default=None, name=f"{POOL_GROUP}/active-ports")
    settings: str | None = field(default=None, name=SETTINGS_ANNOTATION)


class Metadata(Fields, frozen=True):
    name: str
    uid: str = ""
    labels: dict[str, str] = {}
    annotations: Annotations = Annotations()
    creation_timestamp: str = ""
    deletion_timestamp: str | None = None


class Object(Fields, frozen=True):
    metadata: Metadata


class Version(Fields, frozen=True):
    """The metadata of an object that is written by compare-and-swap."""

    resource_version: str


class _Condition(Fields, frozen=True):
    type: str
    status: str


class _ContainerStatus(Fields, frozen=True):
    restart_count: int = 0


class _PodStatus(Fields, frozen=True):
    ip: str = field(default="", name="podIP")
    conditions: tuple[_Condition, ...] = ()
    container_statuses: tuple[_ContainerStatus, ...] = ()


class _ContainerPort(Fields, frozen=True):
    container_port: int
    name: str = ""


class _Container(Fields, frozen=True):
    ports: tuple[_ContainerPort, ...] = ()
    command: tuple[str, ...] = ()
    args: tuple[str, ...] = ()


class _PodSpec(Fields, frozen=True):
    containers: tuple[_Container, ...] = ()
    service_account_name: str = "default"


class Pod(Object, frozen=True):
    status: _PodStatus = _PodStatus()

    @property
    def is_serving(self) -> bool:
        is_ready = _Condition("Ready", "True") in self.status.conditions
        return is_ready and bool(self.status.ip) and not self.metadata.deletion_timestamp

    def endpoints(self, ports: tuple[int, ...]) -> list[EndpointSpec]:
        metadata = self.metadata
        status = self.status
        if not self.is_serving:
            return []
        active = metadata.annotations.active_ports
        if active is None:
            active = metadata.annotations.older_active_ports
        incarnation = f"{metadata.uid}/{sum(container.restart_count for container in status.container_statuses)}"
        return [
            EndpointSpec(
                join_address(status.ip, port), metadata.labels, f"{metadata.name}{POD_RANK}{rank}", incarnation
            )
            for rank, port in enumerate(ports)
            if active is None or str(port) in map(str.strip, active.split(","))
        ]


class PodWithSpec(Pod, frozen=True):
    spec: _PodSpec = _PodSpec()

    @property
    def command_lines(self) -> str:
        return " ".join(word for container in self.spec.containers for word in container.command + container.args)

    def port_number(self, port: int | str) -> int | None:
        named = {port.name: port.container_port for container in self.spec.containers for port in container.ports}
        return port if isinstance(port, int) else named.get(port)


class _Port(Fields, frozen=True):
    number: int


class _Selector(Fields, frozen=True):
    match_labels: dict[str, str]


class PickerRef(Fields, frozen=True):
    name: str
    kind: str = "Service"
    port: _Port | None = None


class _PoolSpec(Fields, frozen=True):
    selector: _Selector
    target_ports: tuple[_Port, ...]
    app_protocol: AppProtocol | None = None  # A current CRD fills in `http`, so None means a stale one.
    endpoint_picker_ref: PickerRef | None = None


class InferencePool(Object, frozen=True):
    spec: _PoolSpec

    @property
    def ports(self) -> tuple[int, ...]:
        return tuple(port.number for port in self.spec.target_ports)


class _PoolRef(Fields, frozen=True):
    name: str
    group: str = POOL_GROUP


class _PoolRuleSpec(Fields, frozen=True):
    pool_ref: _PoolRef = _PoolRef("")
    priority: int = 0
    rules: tuple[dict[str, Any], ...] = ()


class PoolRule(Object, frozen=True):
    """An InferenceObjective, which has a priority, or an InferenceModelRewrite, which has rules."""

    spec: _PoolRuleSpec = _PoolRuleSpec()

    def applies_to(self, pool: str) -> bool:
        return self.spec.pool_ref == _PoolRef(pool) and not self.metadata.deletion_timestamp


class _RevisionTraffic(Fields, frozen=True):
    revision_name: str = ""
    percent: int = 0


class _Component(Fields, frozen=True):
    traffic: tuple[_RevisionTraffic, ...] = ()


class _OmeStatus(Fields, frozen=True):
    components: dict[str, _Component] = {}


class OmeService(Object, frozen=True):
    status: _OmeStatus = _OmeStatus()


class ServicePort(Fields, frozen=True):
    port: int
    name: str = ""
    protocol: str = "TCP"
    target_port: int | str = 0
    app_protocol: str | None = None


class _ServiceSpec(Fields, frozen=True):
    type: str = "ClusterIP"
    selector: dict[str, str] = {}
    ports: tuple[ServicePort, ...] = ()


class Service(Object, frozen=True):
    spec: _ServiceSpec


class _SliceEndpoint(Fields, frozen=True):
    addresses: tuple[str, ...]


class EndpointSlice(Object, frozen=True):
    endpoints: tuple[_SliceEndpoint, ...] | None = None


PODS = Kind("v1", "pods", Pod)
ENDPOINT_SLICES = Kind("discovery.k8s.io/v1", "endpointslices", EndpointSlice)
SERVICES = Kind("v1", "services", Service)
POOLS = Kind(f"{POOL_GROUP}/v1", "inferencepools", InferencePool)
OME_SERVICES = Kind("ome.io/v1beta1", "inferenceservices", OmeService)
# If both API groups have an object of the same name, the one in the group listed last wins.
OBJECTIVES = [Kind(f"{group}/v1alpha2", "inferenceobjectives", PoolRule) for group in (ALPHA_GROUP, "llm-d.ai")]
REWRITES = [Kind(f"{group}/v1alpha2", "inferencemodelrewrites", PoolRule) for group in (ALPHA_GROUP, "llm-d.ai")]
