"""Reads request bodies for all exchanges, and owns what they share: known histories, the hash secret and a thread."""

import asyncio
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

from xxhash import xxh3_64_intdigest

from epp.dataplane.bodies.apis import Api
from epp.dataplane.bodies.fair_share import FairShare, RunAside, WhenDone, Work
from epp.dataplane.bodies.history import REMEMBERED_HISTORIES, KnownHistories
from epp.dataplane.bodies.prompt_secret import PromptSecret
from epp.dataplane.bodies.request_reader import Reading, reading_of
from routing.bounded_dict import BoundedDict
from routing.model.request import Request


def body_thread() -> RunAside:
    """Runs work on one thread, and calls back on the event loop."""
    thread = ThreadPoolExecutor(1, "bodies")

    def run_aside(work: Work, when_done: WhenDone) -> None:
        running = asyncio.get_running_loop().run_in_executor(thread, work)
        running.add_done_callback(lambda done: when_done(done.result))

    return run_aside


class BodyReader:
    def __init__(self, run_aside: RunAside | None = None) -> None:
        """With no `run_aside`, every body is read at once, on the caller's thread."""
        self.secret = PromptSecret.new()
        self._histories: KnownHistories = BoundedDict(REMEMBERED_HISTORIES)
        self._shares = FairShare(run_aside) if run_aside else None

    def agree_on_secret(self, peers_secret: PromptSecret) -> None:
        self.secret = min(self.secret, peers_secret)

    def read(self, request: Request, api: Api, body: bytes, wanted_fields: Collection[str], salt: str = "") -> Reading:
        """Prompts with different values of `salt` share no hash, as they share no block in an engine."""
        secret = xxh3_64_intdigest(salt.encode(), self.secret.value) if salt else self.secret.value
        return reading_of(request, api, body, wanted_fields, self._histories, secret)

    def is_behind(self, tenant: str, size_bytes: int) -> bool:
        return self._shares is not None and self._shares.is_behind(tenant, size_bytes)

    def schedule(self, tenant: str, size_bytes: int, work: Work, when_done: WhenDone, first: bool = False) -> None:
        if self._shares:
            self._shares.schedule(tenant, size_bytes, work, when_done, first)
        else:
            when_done(work)
