import asyncio
import os
import shutil
import sqlite3
import stat
import threading
from contextlib import asynccontextmanager, closing, suppress
from types import SimpleNamespace

import pytest

from epp.state.keeper import StateKeeper
from epp.state.picker_file import PickerFile
from routing.affinity.stored_responses import REMEMBERED_RESPONSES, StoredResponse
from routing.model.outcome import Outcome, Usage
from tests.support.observed import eventually
from tests.support.routing import Fleet, address, chat

TENANTS = [{"name": "shop", "nominal": 1000}, {"name": "guest", "nominal": 0, "borrowingLimit": 600}]
FIRST = SimpleNamespace(is_first=True)


@pytest.fixture
def file(tmp_path):
    return PickerFile(tmp_path / "state ?#" / "picker.sqlite3")


@asynccontextmanager
async def picker(file, tenants=TENANTS, unix_s=0.0, **intervals):
    fleet = Fleet(4, tenants, traffic={"algorithm": "RoundRobin"})
    intervals = {"save_every_s": 0.01, "reread_after_s": 0.01, **intervals}
    keeper = StateKeeper(file, fleet.router.responses, fleet.router.quotas, lambda: unix_s, **intervals)
    running = asyncio.create_task(keeper.run())
    await keeper.prepare(FIRST)
    keeper.commit(FIRST)
    try:
        yield fleet
    finally:
        running.cancel()
        with suppress(asyncio.CancelledError):
            await running


def store(fleet, response_id, tenant="shop", tokens=0):
    reservation = fleet.reservation(chat(tenant=tenant, authenticated=True))
    reservation.issued(response_id)
    reservation.release(Outcome(200, True, Usage(tokens, 0)))


def saved_ids(file):
    return [saved.id for saved in file.responses(0, 10**6)]


@pytest.mark.parametrize(("down_s", "balance"), [(0, -4000), (90, -2500), (3600, 1000), (-500, -4000)])
async def test_quotas_refill_while_the_picker_is_down(file, down_s, balance):
    async with picker(file, save_every_s=60) as fleet:
        store(fleet, "resp_1", tokens=5000)
    async with picker(file, unix_s=down_s) as fleet:
        assert fleet.router.quotas.balances()["shop"] == pytest.approx(balance)


@pytest.mark.parametrize(("down_s", "is_refused"), [(230, True), (250, False)])
async def test_what_was_borrowed_is_still_owed(file, down_s, is_refused):
    async with picker(file) as fleet:
        fleet.advance(60)
        store(fleet, "resp_1", "guest", tokens=3000)
    async with picker(file, unix_s=down_s) as fleet:
        assert bool(fleet.router.quotas.refusal(chat(tenant="guest"))) == is_refused


async def test_ids_that_a_draining_picker_issues_reach_a_successor_that_has_already_started(file):
    async with picker(file) as draining, picker(file) as successor:
        store(draining, "resp_1")
        await eventually(lambda: successor.router.responses.find("resp_1"))


async def test_with_nothing_to_keep_nothing_is_written(file):
    async with picker(file, tenants=()) as fleet:
        fleet.serve()
        await asyncio.sleep(0.05)
    assert not file.path.parent.exists()


async def test_only_the_user_can_read_it(file):
    async with picker(file) as fleet:
        store(fleet, "resp_1")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file.path.parent, file.path)] == [0o700, 0o600]


async def test_a_full_table_comes_back_and_the_file_forgets_what_the_picker_does(file):
    stored = StoredResponse("chat", address(1), "llama", "shop", "first")
    file.save({str(number): stored for number in range(REMEMBERED_RESPONSES)}, None)
    async with picker(file, max_wait_s=600) as fleet:
        assert fleet.router.responses.find("0") == fleet.router.responses.find("199999") == stored
        store(fleet, "resp_1")
    assert saved_ids(file) == [*map(str, range(1, REMEMBERED_RESPONSES)), "resp_1"]


async def test_a_picker_whose_address_has_changed_says_where_its_state_is(tmp_path, caplog):
    earlier, later = (PickerFile(tmp_path / f"picker-{host}_8080.sqlite3") for host in ("127.0.0.1", "0.0.0.0"))
    for file in earlier, later, later:
        async with picker(file) as fleet:
            store(fleet, "resp_1")
    assert caplog.text.count("has those of") == caplog.text.count("has those of 127.0.0.1_8080.") == 1


def damage(path):
    path.write_bytes(b"not a database" * 100)


def cut_short(path):
    os.truncate(path, 5000)


def run_sql(statement):
    def change(path):
        with closing(sqlite3.connect(path, isolation_level=None)) as database:
            database.execute(statement)

    return change


@pytest.mark.parametrize(
    "spoil",
    [
        damage,
        cut_short,
        run_sql("PRAGMA user_version = 2"),
        run_sql("PRAGMA user_version = 0"),
        run_sql("UPDATE quotas SET levels = '[]'"),
        run_sql("UPDATE responses SET address = x'ff'"),
    ],
)
async def test_a_file_that_cannot_be_read_is_left_alone_until_it_is_moved_away(file, spoil, caplog):
    async with picker(file) as fleet:
        store(fleet, "resp_1", tokens=100)
    spoil(file.path)
    spoilt = file.path.read_bytes()
    async with picker(file) as fleet:
        store(fleet, "resp_2")
        await asyncio.sleep(0.1)
    assert file.path.read_bytes() == spoilt
    assert caplog.text.count(f"{file.path} cannot be read") == 1
    async with picker(file) as fleet:
        store(fleet, "resp_3")
        file.path.unlink()
        await eventually(lambda: "resp_3" in saved_ids(file))


async def test_what_could_not_be_written_is_written_once_it_can_be(file, caplog):
    file.path.parent.write_text("A file is in the folder's place, which stops even root.")
    async with picker(file) as fleet:
        store(fleet, "resp_1", tokens=100)
        await eventually(lambda: "cannot be written" in caplog.text)
        store(fleet, "resp_2")
        file.path.parent.unlink()
    assert saved_ids(file) == ["resp_1", "resp_2"]
    assert file.levels().levels.own == {"shop": 900}


async def test_a_folder_that_is_cleaned_away_is_written_again_whole(file):
    async with picker(file) as fleet:
        store(fleet, "resp_1", tokens=100)
    async with picker(file, save_every_s=600) as fleet:
        shutil.rmtree(file.path.parent)
        store(fleet, "resp_2")
    assert saved_ids(file) == ["resp_1", "resp_2"]
    assert file.levels().levels.own == {"shop": 900}


async def test_a_disk_that_hangs_holds_up_no_request_and_what_it_holds_counts_later(file):
    async with picker(file) as fleet:
        store(fleet, "resp_1", tokens=5000)
    answers = threading.Event()

    class Hanging(PickerFile):
        def levels(self):
            answers.wait(30)
            return super().levels()

    async with picker(Hanging(file.path), max_wait_s=0.05) as fleet:
        store(fleet, "resp_2")
        answers.set()
        await eventually(lambda: fleet.router.responses.find("resp_1"))
        assert fleet.router.quotas.balances()["shop"] == -4000
