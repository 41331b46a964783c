"""Reads request bodies for all exchanges, and owns what they share: known histories, the hash secret and a thread."""

import asyncio
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from epp.dataplane.bodies.apis import Api
from epp.dataplane.bodies.history import REMEMBERED_HISTORIES, KnownHistories
from epp.dataplane.bodies.prompt_secret import PromptSecret
from epp.dataplane.bodies.request_reader import read_body
from routing.bounded_dict import BoundedDict
from routing.model.request import Request

LARGE_BODY_BYTES = 2**20  # Reading one takes over a millisecond, which other streams should not wait for.

Work = Callable[[], Any]
# Is given a function that returns the work's result, or raises its exception.
WhenDone = Callable[[Work], None]
RunAside = Callable[[Work, WhenDone], None]


def body_thread() -> RunAside:
    """Runs work on one thread, and calls back on the event loop."""
    thread = ThreadPoolExecutor(1, "bodies")

    def run_aside(work: Work, when_done: WhenDone) -> None:
        running = asyncio.get_running_loop().run_in_executor(thread, work)
        running.add_done_callback(lambda done: when_done(done.result))

    return run_aside


class BodyReader:
    def __init__(self, run_aside: RunAside | None = None) -> None:
        """With no `run_aside`, even a large body is read on the caller's thread."""
        self.secret = PromptSecret.new()
        self._histories: KnownHistories = BoundedDict(REMEMBERED_HISTORIES)
        self._run_aside = run_aside

    def agree_on_secret(self, peers_secret: PromptSecret) -> None:
        self.secret = min(self.secret, peers_secret)

    def read(self, request: Request, api: Api, body: bytes, wanted_fields: Collection[str]) -> Request:
        return read_body(request, api, body, wanted_fields, self._histories, self.secret.value)

    def schedule(self, size_bytes: int, work: Work, when_done: WhenDone) -> None:
        """Work on a small body is done before this returns. Work on a large one is done on another thread."""
        if self._run_aside and size_bytes > LARGE_BODY_BYTES:
            self._run_aside(work, when_done)
        else:
            when_done(work)
