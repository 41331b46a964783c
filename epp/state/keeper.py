"""Carries response ids and quota levels over a restart. No request waits for the disk, or fails because of it."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import count, islice
from typing import TypeVar

from epp.common.database import StateFileError
from epp.discovery.fleet import Fleet
from epp.state.file_store import state_home
from epp.state.picker_file import Changes, PickerFile, SavedLevels
from routing.admission.quotas import Levels, Quotas
from routing.affinity.stored_responses import StoredResponse, StoredResponses

SAVE_EVERY_S = 0.5
REREAD_AFTER_S = 10.0
MAX_WAIT_S = 10.0  # For the disk, as the picker starts and as it stops.
LONGEST_OVERLAP_S = 600.0  # With a predecessor that is still draining, and saving the ids that it issues.
IDS_AT_ONCE = 1000  # Bounds how long loading or saving keeps the event loop.
_NEW_ADDRESS = (
    "This picker starts with no usage, debts or drains, but %s has those of %s. If only the address has changed, "
    "stop it and give those files this one's address, as in %s"
)
_NEW_FOLDER = (
    "This picker starts with no usage, debts or drains, but one at its address has left some. If only its "
    "configuration file or state folder has moved, start it with --state-dir %s"
)

T = TypeVar("T")
log = logging.getLogger(__name__)


class StateKeeper:
    def __init__(
        self,
        file: PickerFile,
        responses: StoredResponses,
        quotas: Quotas,
        unix_time: Callable[[], float],
        *,
        save_every_s: float = SAVE_EVERY_S,
        reread_after_s: float = REREAD_AFTER_S,
        max_wait_s: float = MAX_WAIT_S,
    ) -> None:
        self._file = file
        self._responses = responses
        self._quotas = quotas
        self._unix_time = unix_time
        self._save_every_s = save_every_s
        self._reread_after_s = reread_after_s
        self._max_wait_s = max_wait_s
        self._thread = ThreadPoolExecutor(1, "state")  # Its own, so that a disk that hangs holds up nothing else.
        self._tried_to_load = asyncio.Event()
        self._quotas_are_configured = False
        self._to_restore: SavedLevels | None = None
        self._saved_levels = Levels()
        self._unsaved: OrderedDict[str, StoredResponse | None] = OrderedDict()
        self._being_saved: Changes = {}  # Kept until it is on the disk.
        self._to_save_again: Iterator[str] = iter(())
        self._read_up_to = 0  # A row's number.
        self._trouble: str | None = None
        responses.on_change = self._note

    async def prepare(self, fleet: Fleet) -> None:
        """The picker is not ready until the file has been read, so that the first request finds what it holds."""
        if fleet.is_first:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._tried_to_load.wait(), self._max_wait_s)

    def commit(self, fleet: Fleet) -> None:
        """After the router's."""
        self._quotas_are_configured = True
        self._restore_levels()

    async def run(self) -> None:
        with suppress(OSError):  # The next step reports it.
            if others := await self._off_the_loop(self._file.other_pickers):
                log.warning(_NEW_ADDRESS, self._file.path.parent, ", ".join(others), self._file.path.name)
            for folder in await self._off_the_loop(partial(self._file.folders_of_namesakes, state_home())):
                log.warning(_NEW_FOLDER, folder)
        while not await self._load():  # Nothing is written over what has not been read.
            await asyncio.sleep(self._reread_after_s)
        try:
            for saves in count():
                await asyncio.sleep(self._save_every_s)
                await self._save()
                if saves * self._save_every_s < LONGEST_OVERLAP_S:
                    with suppress(StateFileError):  # The next save reports it.
                        await self._read_new_ids()
        finally:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._save(), self._max_wait_s)

    def _note(self, response_id: str, response: StoredResponse | None) -> None:
        # An id that is forgotten before it was saved leaves no trace, which bounds this while the disk is away.
        if not self._unsaved.pop(response_id, None) or response:
            self._unsaved[response_id] = response

    async def _load(self) -> bool:
        try:
            self._to_restore = await self._off_the_loop(self._file.levels)
            self._restore_levels()
            self._read_up_to = 0
            await self._read_new_ids()
        except StateFileError as cause:
            self._report(f"cannot be read: {cause}. It is left as it is; move it away to start afresh")
            return False
        finally:
            self._tried_to_load.set()
        return True

    async def _read_new_ids(self) -> None:
        while page := await self._off_the_loop(self._file.responses, self._read_up_to, IDS_AT_ONCE):
            for saved in page:
                if saved.id not in self._unsaved:  # It may have been forgotten since it was saved.
                    self._responses.restore(saved.id, saved.stored)
            self._read_up_to = page[-1].number

    def _restore_levels(self) -> None:
        if self._quotas_are_configured and (saved := self._to_restore):
            self._to_restore = None
            self._quotas.restore(saved.levels, age_s=max(0, self._unix_time() - saved.saved_at_unix_s))

    async def _save(self) -> None:
        levels = self._quotas.levels()
        changed = SavedLevels(self._unix_time(), levels) if levels != self._saved_levels else None
        while (changes := self._next_changes()) or changed:
            try:
                is_new = await self._off_the_loop(self._file.save, changes, changed)
            except StateFileError as cause:
                self._report(f"cannot be written: {cause}. Give --state-dir a folder that the picker can write")
                return
            self._report(None)
            self._being_saved = {}
            self._saved_levels = levels
            if is_new:  # The earlier one, if any, was deleted under us.
                self._to_save_again = iter(self._responses.ids())
            changed = SavedLevels(self._unix_time(), levels) if is_new and not changed else None

    def _next_changes(self) -> Changes:
        if not self._being_saved:
            again = {name: self._responses.find(name) for name in islice(self._to_save_again, IDS_AT_ONCE)}
            size = min(IDS_AT_ONCE, len(self._unsaved))
            self._being_saved = again or dict(self._unsaved.popitem(last=False) for _ in range(size))
        return self._being_saved

    async def _off_the_loop(self, work: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)

    def _report(self, trouble: str | None) -> None:
        if trouble and trouble != self._trouble:
            log.warning("A restart would lose response ids and quota debts, since %s %s", self._file.path, trouble)
        elif self._trouble and not trouble:
            log.info("Response ids and quota debts are kept in %s again", self._file.path)
        self._trouble = trouble
