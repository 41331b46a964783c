"""A local copy of some objects: list, watch for a minute, and list again. A failure leaves the last copy in place."""

import asyncio
import logging
import random
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from epp.kube.api import Api, ApiError, Kind
from epp.kube.objects import Object

RELIST_EVERY_S = 60  # A watch can go quiet with no error, and only a list shows what it missed.
FIRST_RETRY_S = 0.25
LONGEST_RETRY_S = 5.0
LONGEST_OPTIONAL_RETRY_S = 30.0

T = TypeVar("T", bound=Object)
log = logging.getLogger(__name__)


class Mirror(Generic[T]):
    def __init__(
        self, api: Api, kind: Kind[T], namespace: str, on_change: Callable[[], None], optional: bool, **query: str
    ) -> None:
        self.objects: dict[str, T] = {}
        self.loaded = False  # Listed once or, if optional, tried once.
        self.synced_at_s = time.monotonic()
        self.query = query
        self._api = api
        self._kind = kind
        self._namespace = namespace
        self._on_change = on_change
        self._optional = optional
        self._problem: str | None = None
        self.task = asyncio.create_task(self._run())
        self.task.add_done_callback(lambda _: on_change())

    async def _run(self) -> None:
        retry_s = FIRST_RETRY_S
        while True:
            started_at_s = time.monotonic()
            try:
                await self._list_and_watch()
            except ApiError as error:
                self._failed(error)
            if time.monotonic() - started_at_s > RELIST_EVERY_S / 2:
                retry_s = FIRST_RETRY_S
            await asyncio.sleep(retry_s * random.uniform(0.5, 1))
            retry_s = min(2 * retry_s, LONGEST_OPTIONAL_RETRY_S if self._optional else LONGEST_RETRY_S)

    async def _list_and_watch(self) -> None:
        listed, version = await self._api.list(self._kind, self._namespace, **self.query)
        self.objects = {found.metadata.name: found for found in listed}
        self.loaded = True
        self.synced_at_s = time.monotonic()
        self._on_change()
        async for changed, gone in self._api.watch(self._kind, self._namespace, version, RELIST_EVERY_S, **self.query):
            self.synced_at_s = time.monotonic()
            name = changed.metadata.name
            if gone:
                self.objects.pop(name, None)
                self._on_change()
            elif changed != self.objects.get(name):
                self.objects[name] = changed
                self._on_change()
        self._problem = None

    def _failed(self, error: ApiError) -> None:
        # Deleted pods and pools show in a list. A 404 for them may be no more than a proxy in front of the API server.
        if error.status == 404 and self._optional:
            self.objects = {}
        self.loaded |= self._optional
        self._on_change()
        if error.status == 410 or str(error) == self._problem:
            return
        self._problem = str(error)
        advice = {
            400: "Check the selector.",
            403: f"To use them, let the picker's service account list and watch {self._kind}.",
            404: "Is their CRD installed?",
        }.get(error.status or 0, "Routing goes on from what was last known.")
        level = logging.INFO if self._optional else logging.ERROR
        log.log(level, "Cannot follow %s in %s: %s. %s", self._kind, self._namespace, error, advice)
