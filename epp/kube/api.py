"""Calls to the API server. lightkube finds the credentials; replies are decoded into just the fields that we read."""

import os
import ssl
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar
from urllib.parse import quote

import httpx2
import lightkube
import msgspec
import yaml
from lightkube.config import client_adapter

from epp.documents import ConfigError

PAGE_OBJECTS = 100  # A page is decoded in one go, and model servers' pods run to tens of kilobytes each.

T = TypeVar("T")


class ApiError(Exception):
    """`status` is None when no usable answer came."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message.rstrip("."))
        self.status = status


class Fields(msgspec.Struct, rename="camel", frozen=True):
    """Part of an object. What is not declared is skipped, so a change to it is no change."""


@dataclass(frozen=True)
class Kind(Generic[T]):
    api_version: str
    plural: str
    fields: type[T]

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    def __str__(self) -> str:
        return f"{self.plural}.{self.group}".rstrip(".")

    def path(self, namespace: str | None, name: str = "") -> str:
        steps = ["namespaces", namespace, self.plural, name] if namespace else [self.plural, name]
        root = "apis" if self.group else "api"
        return "/".join(["", root, self.api_version, *(quote(step, safe="") for step in steps if step)])


class _PageMetadata(Fields, frozen=True):
    resource_version: str
    more: str = msgspec.field(default="", name="continue")


class _Page(Fields, Generic[T], frozen=True):
    metadata: _PageMetadata
    items: list[T]


class _Event(Fields, frozen=True):
    type: str
    object: msgspec.Raw


class _Status(Fields, frozen=True):
    message: str
    code: int


class Api:
    """Every method raises ApiError and nothing else."""

    def __init__(self) -> None:
        """Connects as KUBECONFIG says, else as this pod's service account, else as ~/.kube/config says."""
        try:
            config = _credentials().get()
            assert config
            self._http = _client(config._replace(user=config.user or lightkube.config.models.User()))
        except (lightkube.ConfigError, OSError, LookupError, TypeError, ValueError, yaml.YAMLError) as cause:
            problem = f"the kubeconfig lacks {cause}" if isinstance(cause, KeyError) else str(cause).rstrip(".")
            raise ConfigError(
                f"Cannot connect to Kubernetes: {problem}. Run in a pod, or point KUBECONFIG at a working kubeconfig."
            ) from None
        self.default_namespace = os.environ.get("NAMESPACE") or config.namespace

    async def aclose(self) -> None:
        await self._http.aclose()

    async def read(self, path: str, fields: type[T]) -> T:
        return await self._call("GET", path, fields)

    async def get(self, kind: Kind[T], namespace: str | None, name: str) -> T | None:
        try:
            return await self.read(kind.path(namespace, name), kind.fields)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def create(self, kind: Kind[T], namespace: str | None, body: Mapping[str, object]) -> T:
        return await self._call("POST", kind.path(namespace), kind.fields, json=body)

    async def swap(
        self, kind: Kind[T], namespace: str, name: str, body: Mapping[str, dict[str, Any]], replaces: str | None
    ) -> bool:
        """Writes the fields in `body` if the object's version is still `replaces` (None: there is no object)."""
        try:
            if replaces is None:
                await self.create(kind, namespace, {"metadata": {"name": name}, **body})
            else:
                # PUT drops what it is not given, such as others' labels. PATCH would need a right of its own.
                whole = await self.read(kind.path(namespace, name), dict[str, Any])
                for key, fields in {**body, "metadata": {"resourceVersion": replaces}}.items():
                    whole[key] = whole.get(key, {}) | fields
                await self._call("PUT", kind.path(namespace, name), kind.fields, json=whole)
        except ApiError as error:
            if error.status == 409 or (error.status == 404 and replaces):
                return False
            raise
        return True

    async def apply(self, kind: Kind[T], namespace: str, name: str, body: Mapping[str, object]) -> T:
        return await self._call(
            "PATCH",
            kind.path(namespace, name),
            kind.fields,
            json=body,
            params={"fieldManager": "inference-picker", "force": "true"},
            headers={"content-type": "application/apply-patch+yaml"},
        )

    async def list(self, kind: Kind[T], namespace: str | None, **query: str) -> tuple[list[T], str]:
        """The objects, and the version to watch from."""
        objects, more = [], ""
        while True:
            params = {**query, "limit": PAGE_OBJECTS, "continue": more}
            page = await self._call("GET", kind.path(namespace), _Page[kind.fields], params=params)  # type: ignore[name-defined]
            objects += page.items
            if not (more := page.metadata.more):
                return objects, page.metadata.resource_version

    async def watch(
        self, kind: Kind[T], namespace: str, version: str, for_s: int, **query: str
    ) -> AsyncIterator[tuple[T, bool]]:
        """Each changed object, and whether it is gone. Ends after `for_s`, or sooner if the server so decides."""
        params = {**query, "watch": "true", "resourceVersion": version, "timeoutSeconds": str(for_s)}
        timeout = httpx2.Timeout(self._http.timeout.connect, read=for_s * 1.2)
        with _as_api_error():
            async with self._http.stream("GET", kind.path(namespace), params=params, timeout=timeout) as response:
                await _check(response)
                unfinished = b""
                # Not `aiter_lines`: that also splits at line breaks which JSON may hold unescaped, such as U+0085.
                async for chunk in response.aiter_bytes():
                    *lines, unfinished = (unfinished + chunk).split(b"\n")
                    for line in lines:
                        event = msgspec.json.decode(line, type=_Event)
                        if event.type == "ERROR":
                            status = msgspec.json.decode(event.object, type=_Status)
                            raise ApiError(status.message, status.code)
                        yield msgspec.json.decode(event.object, type=kind.fields), event.type == "DELETED"

    async def _call(self, method: str, path: str, reply: type[T], **request: Any) -> T:
        with _as_api_error():
            response = await self._http.request(method, path, **request)
            await _check(response)
            return msgspec.json.decode(response.content, type=reply)


def label_selector(labels: Mapping[str, str]) -> str:
    return ",".join(f"{key}={value}" for key, value in sorted(labels.items()))


def _client(config: lightkube.SingleConfig) -> httpx2.AsyncClient:
    options = client_adapter.ConnectionParams().httpx_params(config)
    # Python 3.13 turns this on, and then refuses the authorities of EKS clusters that kubectl accepts.
    options["verify"].verify_flags &= ~ssl.VERIFY_X509_STRICT
    return httpx2.AsyncClient(**options)


def _credentials() -> lightkube.KubeConfig:
    files = [Path(name).expanduser() for name in os.environ.get("KUBECONFIG", "").split(os.pathsep) if name]
    if not files:
        return lightkube.KubeConfig.from_env()
    # Of several files, kubectl skips the missing ones, and takes each entry from the first that has it.
    merged, *others = map(_kubeconfig, [file for file in files if file.exists()] or files)
    for other in others:
        merged.current_context = merged.current_context or other.current_context
        merged.clusters = other.clusters | merged.clusters
        merged.contexts = other.contexts | merged.contexts
        merged.users = other.users | merged.users
    return merged


def _kubeconfig(file: Path) -> lightkube.KubeConfig:
    """Any of its lists may be absent or null."""
    written = msgspec.convert(yaml.safe_load(file.read_bytes()) or {}, dict[str, Any])
    lists = {key: written.get(key) or [] for key in ("clusters", "contexts", "users")}
    return lightkube.KubeConfig.from_dict(written | lists, file)


async def _check(response: httpx2.Response) -> None:
    if not response.is_success:
        try:
            message = msgspec.json.decode(await response.aread(), type=_Status).message
        except msgspec.DecodeError:
            message = f"{response.status_code} {response.reason_phrase}"
        raise ApiError(message, response.status_code)


@contextmanager
def _as_api_error() -> Iterator[None]:
    try:
        yield
    except msgspec.DecodeError as cause:
        raise ApiError(f"the API server's answer is not as expected: {cause}") from None
    except (httpx2.HTTPError, lightkube.ConfigError, OSError, ValueError, KeyError) as cause:
        # The last four come from a token file or a credential plugin.
        raise ApiError(f"no answer from the API server: {str(cause) or type(cause).__name__}") from None
