"""Calls to the API server. Replies are decoded into just the fields that we read."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import aclosing, contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from urllib.parse import quote

import httpx2
import lightkube
import msgspec

from epp.kube.credentials import connect

PAGE_OBJECTS = 100  # A page is decoded in one go, and model servers' pods run to tens of kilobytes each.
RETRIES = 10  # Of a call that is answered with Retry-After. As many as client-go makes.
LONGEST_RETRY_AFTER_S = 60

T = TypeVar("T")


class ApiError(Exception):
    """`status` is None when no usable answer came."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message.rstrip("."))
        self.status = status


class Fields(msgspec.Struct, rename="camel", frozen=True):
    """Part of an object. Undeclared fields are skipped, so objects that differ only in those are equal."""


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

    def __init__(self, page_objects: int = PAGE_OBJECTS) -> None:
        self._http, self.default_namespace = connect()
        self._page_objects = page_objects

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
        objects = []
        more = ""
        while True:
            params = {**query, "limit": self._page_objects, "continue": more}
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
            async with aclosing(await self._send("GET", kind.path(namespace), params=params, timeout=timeout)) as reply:
                async for line in _lines(reply):
                    event = msgspec.json.decode(line, type=_Event)
                    if event.type == "ERROR":
                        status = msgspec.json.decode(event.object, type=_Status)
                        raise ApiError(status.message, status.code)
                    yield msgspec.json.decode(event.object, type=kind.fields), event.type == "DELETED"

    async def _call(self, method: str, path: str, fields: type[T], **request: Any) -> T:
        with _as_api_error():
            async with aclosing(await self._send(method, path, **request)) as reply:
                return msgspec.json.decode(await reply.aread(), type=fields)

    async def _send(self, method: str, path: str, **request: Any) -> httpx2.Response:
        """A successful reply, with its body still to be read."""
        retries_left = RETRIES
        while True:
            reply = await self._http.send(self._http.build_request(method, path, **request), stream=True)
            if reply.is_success:
                return reply
            async with aclosing(reply):
                await reply.aread()
            wait_s = _retry_after_s(reply)
            if wait_s is None or not retries_left:
                raise _error_of(reply)
            retries_left -= 1
            await asyncio.sleep(wait_s)


def label_selector(labels: Mapping[str, str]) -> str:
    return ",".join(f"{key}={value}" for key, value in sorted(labels.items()))


async def _lines(reply: httpx2.Response) -> AsyncIterator[bytes]:
    """Not `aiter_lines`: that also splits at line breaks which JSON may hold unescaped, such as U+0085."""
    unfinished = b""
    async for chunk in reply.aiter_bytes():
        *lines, unfinished = (unfinished + chunk).split(b"\n")
        for line in lines:
            yield line


def _retry_after_s(reply: httpx2.Response) -> int | None:
    """The server asks for a wait when it is overloaded, and while it fills its caches after a start."""
    seconds = reply.headers.get("retry-after", "")
    is_busy = reply.status_code == 429 or reply.is_server_error
    return min(int(seconds), LONGEST_RETRY_AFTER_S) if is_busy and seconds.isdecimal() else None


def _error_of(reply: httpx2.Response) -> ApiError:
    try:
        return ApiError(msgspec.json.decode(reply.content, type=_Status).message, reply.status_code)
    except msgspec.DecodeError:
        return ApiError(f"{reply.status_code} {reply.reason_phrase}", reply.status_code)


@contextmanager
def _as_api_error() -> Iterator[None]:
    try:
        yield
    except msgspec.DecodeError as cause:
        raise ApiError(f"the API server's answer is not as expected: {cause}") from None
    except (httpx2.HTTPError, lightkube.ConfigError, OSError, ValueError, KeyError) as cause:
        # The last four come from a token file or a credential plugin.
        raise ApiError(f"no answer from the API server: {str(cause) or type(cause).__name__}") from None
