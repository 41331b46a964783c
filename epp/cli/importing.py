"""`epp import`."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from cyclopts import Parameter, validators
from msgspec import Struct, structs

from epp.common.errors import ConfigError
from epp.common.logs import printable
from epp.config.documents import read_documents, read_file
from epp.config.importing import hyperpod, ome
from epp.config.importing.manifest import Choices, Imported, Manifest
from epp.config.model import Config, PoolConfig
from epp.config.options import Options
from routing.config.schema import Name, to_plain


@dataclass(frozen=True)
class _Importer:
    api_group: str
    translate: Callable[[Manifest, Choices], Imported]
    jobs: dict[str, str]  # What the platform goes on doing, by the manifest's field.


_HYPERPOD = _Importer("inference.sagemaker.aws.amazon.com", hyperpod.import_hyperpod, hyperpod.JOBS)
_IMPORTERS = {
    "InferenceService": _Importer("ome.io", ome.import_ome, ome.JOBS),
    "InferenceEndpointConfig": _HYPERPOD,
    "JumpStartModel": _HYPERPOD,
}


def import_manifest(
    file: Path,
    /,
    *,
    only: Literal["config", "pool"] | None = None,
    name: str | None = None,
    port: Annotated[int | None, Parameter(validator=validators.Number(gte=1, lte=65535))] = None,
    prometheus: str | None = None,
    session_header: str = "x-session-id",
    capture_directory: str = "/var/lib/epp/capture",
) -> None:
    """Print our configuration and an InferencePool for a manifest, and list what stays the platform's job.

    Parameters
    ----------
    file
        Holds an OME InferenceService, or a HyperPod InferenceEndpointConfig or JumpStartModel.
    only
        Print one of the two documents.
    name
        The object to import, where the file holds several.
    port
        The model server's port. Default: the manifest's.
    prometheus
        The address that a canary's queries go to. Default: the manifest's.
    session_header
        What tells sessions apart, for HyperPod's session strategy.
    capture_directory
        Where captured data goes, in place of HyperPod's bucket.
    """
    if not (session_header and capture_directory):
        raise ConfigError("--session-header and --capture-directory cannot be empty.")
    manifest = _find(file, name)
    importer = _IMPORTERS[manifest.kind]
    imported = importer.translate(manifest, Choices(port, prometheus, session_header, capture_directory))
    namespace = manifest.peek("metadata.namespace", Name)
    pool = PoolConfig(manifest.name, inference_pool=manifest.name, namespace=namespace, **imported.pool)
    documents = {"config": _written(Config((pool,), **imported.settings)), "pool": _inference_pool(pool, imported)}
    print(yaml.safe_dump_all([documents[only]] if only else documents.values(), sort_keys=False), end="")
    left = [f"  {field}: {job}" for field, job in manifest.left(importer.jobs)]
    for line in *manifest.notes, *(["These remain the platform's job:", *left] if left else []):
        print(printable(line), file=sys.stderr)


def _find(file: Path, name: str | None) -> Manifest:
    found = [
        manifest
        for manifest in _objects(file)
        if manifest.kind in _IMPORTERS
        and manifest.peek("apiVersion", str, "").partition("/")[0] == _IMPORTERS[manifest.kind].api_group
        and name in (None, manifest.name)
    ]
    if not found:
        wanted = ", ".join(f"{kind} of {importer.api_group}" for kind, importer in _IMPORTERS.items())
        raise ConfigError(f"{file}: nothing{f' named {name}' if name else ''} to import. Expected one of: {wanted}.")
    if len(found) > 1:
        raise ConfigError(f"{file} holds {', '.join(manifest.name for manifest in found)}. Choose one with --name.")
    return found[0]


def _objects(file: Path) -> Iterator[Manifest]:
    for document in read_documents(read_file(file), str(file)):
        if document.kind == "List":  # As `kubectl get -o yaml` prints several.
            yield from (Manifest(document, ("items", n)) for n in range(len(document.get(list, ("items",), []))))
        elif document.kind:
            yield Manifest(document, ())


def _inference_pool(pool: PoolConfig, imported: Imported) -> dict[str, Any]:
    service = f"epp-{pool.name}" if pool.name[0].isdigit() else pool.name  # Its name must start with a letter.
    picker = service.replace(".", "-")[:50].rstrip("-") + "-epp"  # As the chart names it.
    return {
        "apiVersion": "inference.networking.k8s.io/v1",
        "kind": "InferencePool",
        "metadata": {"name": pool.name} | ({"namespace": pool.namespace} if pool.namespace else {}),
        "spec": {
            "selector": {"matchLabels": imported.pod_labels},
            "targetPorts": [{"number": imported.port}],
            # The default is left out, since a CRD from before v1.4 has no such field.
            **({"appProtocol": pool.app_protocol} if pool.app_protocol != "http" else {}),
            "endpointPickerRef": {"name": picker, "port": {"number": Options().grpc_port}},
        },
    }


def _written(value: object) -> Any:
    """Settings as a person would write them, with no defaults."""
    if isinstance(value, Struct):
        fields = [field for field in structs.fields(value) if getattr(value, field.name) != _default(field)]
        return {field.encode_name: _written(getattr(value, field.name)) for field in fields}
    return [_written(item) for item in value] if isinstance(value, tuple) else to_plain(value)


def _default(field: structs.FieldInfo) -> object:
    return field.default_factory() if callable(field.default_factory) else field.default
