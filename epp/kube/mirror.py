"""A local copy of some objects: list, watch for a minute, and list again. A failure leaves the last copy in place."""

import asyncio
import logging
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from epp.common.problems import ProblemLatch
from epp.kube.api import Api, ApiError, Kind
from epp.kube.objects import Object

T = TypeVar("T", bound=Object)
log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Intervals:
    relist_s: int = 60  # A watch can go quiet with no error, and only a list shows what it missed.
    first_retry_s: float = 0.25
    longest_retry_s: float = 5.0
    longest_optional_retry_s: float = 30.0


DEFAULT_INTERVALS = Intervals()


class Mirror(Generic[T]):
    def __init__(
        self,
        api: Api,
        kind: Kind[T],
        namespace: str,
        on_change: Callable[[], None],
        optional: bool,
        intervals: Intervals = DEFAULT_INTERVALS,
        **query: str,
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
        self._intervals = intervals
        self._problem = ProblemLatch()
        self.task = asyncio.create_task(self._run())
        self.task.add_done_callback(lambda _: on_change())

    async def _run(self) -> None:
        intervals = self._intervals
        longest_retry_s = intervals.longest_optional_retry_s if self._optional else intervals.longest_retry_s
        retry_s = intervals.first_retry_s
        while True:
            started_at_s = time.monotonic()
            try:
                await self._list_and_watch()
            except ApiError as error:
                self._failed(error)
            if time.monotonic() - started_at_s > intervals.relist_s / 2:
                retry_s = intervals.first_retry_s
            await asyncio.sleep(retry_s * random.uniform(0.5, 1))
            retry_s = min(2 * retry_s, longest_retry_s)

    async def _list_and_watch(self) -> None:
        listed, version = await self._api.list(self._kind, self._namespace, **self.query)
        self.objects = {found.metadata.name: found for found in listed}
        self.loaded = True
        self.synced_at_s = time.monotonic()
        self._on_change()
        changes = self._api.watch(self._kind, self._namespace, version, self._intervals.relist_s, **self.query)
        async for changed, gone in changes:
            self.synced_at_s = time.monotonic()
            name = changed.metadata.name
            if gone:
                self.objects.pop(name, None)
                self._on_change()
            elif changed != self.objects.get(name):
                self.objects[name] = changed
                self._on_change()
        self._problem.clear()

    def _failed(self, error: ApiError) -> None:
        # For an optional kind, 404 means that its CRD is gone. Pods and pools are kept: their deletion would show in a
        # list, and the 404 may come from a proxy in front of the API server.
        if error.status == 404 and self._optional:
            self.objects = {}
        self.loaded |= self._optional
        self._on_change()
        if error.status == 410 or not self._problem.update(str(error)):
            return
        advice = {
            400: "Check the selector.",
            403: f"To use them, let the picker's service account list and watch {self._kind}.",
            404: "Is their CRD installed?",
        }.get(error.status or 0, "Routing goes on from what was last known.")
        level = logging.INFO if self._optional else logging.ERROR
        log.log(level, "Cannot follow %s in %s: %s. %s", self._kind, self._namespace, error, advice)
