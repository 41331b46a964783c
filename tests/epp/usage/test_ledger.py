"""One picker's ledger: what it counts, and what it does when the disk fails it."""

import asyncio
import sqlite3
import stat
import threading
from contextlib import closing

import pytest

from epp.common.database import StateFileError
from epp.usage.ledger_file import LedgerFile
from epp.usage.report import PAGE_ROWS, Query
from epp.usage.tally import OTHER, Counts, Group
from routing.model.outcome import Outcome, Usage
from tests.support.ledgers import DAY_S, NOON_S, replica
from tests.support.observed import eventually
from tests.support.routing import chat, text

MONTHLY = {"name": "shop", "budget": {"tokens": 1000, "per": "month"}}
DAILY = {"name": "*", "budget": {"tokens": 1000, "per": "day"}}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state" / "usage.sqlite3"


def saved(path):
    return LedgerFile(path).sums(Group("", "", "", ""), "9999", 10**6)


def block(path):
    path.parent.write_text("A file is in the folder's place, which stops even root.")


async def test_reported_and_estimated_tokens_are_kept_apart_and_what_took_no_work_is_left_out(path):
    async with replica(path, save_every_s=60) as picker:
        for request, outcome in [
            (chat(), Outcome(200, True, Usage(100, 8, 96))),
            (chat(), Outcome(200, True, Usage(10, None), response_bytes=900, generated_text=False)),
            (chat(text(1, 400)), Outcome(200, False, streamed_events=5)),
            (chat(text(1, 400)), Outcome(400, True)),
            (chat(bodyless=True), Outcome(200, True, response_bytes=900)),
        ]:
            picker.fleet.reservation(request).release(outcome)
    assert saved(path) == {Group("2027-01-15", "default-flow", "", "llama"): Counts(3, 110, 96, 8, 1, 100, 5)}
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


async def test_a_request_counts_on_the_day_that_it_ends_and_for_the_model_that_served(path):
    async with replica(path, tenants=[DAILY]) as picker:
        picker.fleet.update(modelRewrites=[{"targets": [{"modelRewrite": "llama-v2"}]}])
        picker.serve(1)
        reservation = picker.fleet.reservation(chat(tenant="shop", key_name="web"))
        picker.fleet.advance(DAY_S / 2)
        reservation.release(Outcome(200, True, Usage(20, 0)))
        assert picker.spent("*") == 20
    assert saved(path) == {
        Group("2027-01-15", "shop", "web", "llama-v2"): Counts(1, 1),
        Group("2027-01-16", "shop", "web", "llama-v2"): Counts(1, 20),
    }


async def test_budgets_know_what_was_spent_from_the_first_request_after_a_restart(path):
    for days_ago, tokens in (15, 1), (14, 20), (1, 300), (0, 4000):
        async with replica(path, at_s=NOON_S - days_ago * DAY_S) as picker:
            picker.serve(tokens)
            picker.serve(tokens, tenant="unlisted")
    async with replica(path, tenants=[MONTHLY, DAILY]) as picker:
        assert (picker.spent("shop"), picker.spent("*")) == (4320, 4000)


async def test_what_a_draining_predecessor_saves_reaches_its_successors_budget(path):
    async with replica(path) as old, replica(path, tenants=[MONTHLY], recount_every_s=0.01) as new:
        old.serve(100)
        new.serve(5)
        await eventually(lambda: new.spent() == 105)
        assert await new.tokens() == 105


async def test_what_cannot_be_saved_is_still_reported_and_is_saved_once_when_it_can_be(path, caplog):
    block(path)
    async with replica(path) as picker:
        picker.serve(1)
        await eventually(lambda: "cannot be written" in caplog.text)
        picker.serve(20)
        page = await picker.service.page(Query())
        assert ([row["input_tokens"] for row in page.rows], page.incomplete) == ([21], None)
        assert "only in memory" in page.notes[0]
        path.parent.unlink()
        await eventually(lambda: not picker.ledger.unsaved_requests)
        assert await picker.tokens() == 21
    assert list(saved(path).values()) == [Counts(2, 21)]


async def test_what_cannot_be_saved_at_a_stop_goes_to_the_log(path, caplog):
    block(path)
    async with replica(path) as picker:
        picker.serve(21)
    [[row]] = [record.usage for record in caplog.records if record.levelname == "ERROR"]
    assert (row["day"], row["tenant"], row["key"], row["input_tokens"]) == ("2027-01-15", "shop", "web", 21)


def from_a_later_release(path):
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute("PRAGMA user_version = 2")


@pytest.mark.parametrize("spoil", [from_a_later_release, lambda path: path.write_bytes(b"garbage" * 999)])
async def test_a_file_that_cannot_be_read_is_left_alone_and_never_reported_as_no_usage(path, spoil):
    async with replica(path) as picker:
        picker.serve(1)
    spoil(path)
    spoilt = path.read_bytes()
    async with replica(path, tenants=[MONTHLY]) as picker:
        picker.serve(20)
        with pytest.raises(StateFileError):
            await picker.rows()
        moved = path.rename(path.with_suffix(".old"))
    assert (moved.read_bytes(), list(saved(path).values())) == (spoilt, [Counts(1, 20)])


async def test_a_disk_that_hangs_holds_up_no_request_and_loses_none(path):
    hanging = threading.Event()
    answers = threading.Event()

    class Hanging(LedgerFile):
        def add(self, tally):
            hanging.set()
            answers.wait(30)
            super().add(tally)

    async with replica(Hanging(path), max_wait_s=30) as picker:
        picker.serve(1)
        await eventually(hanging.is_set)
        picker.serve(20)
        asyncio.get_running_loop().call_soon(answers.set)
    assert list(saved(path).values()) == [Counts(2, 21)]


async def test_memory_is_bounded_while_the_disk_is_away_and_no_token_is_lost(path):
    block(path)
    async with replica(path, bounds={"max_rows": 50}) as picker:
        for number in range(2000):
            picker.serve(1, tenant=f"tenant-{number // 10}", model=f"model-{number % 10}")
            if number % 30 == 0:
                await picker.rows()
        rows = await picker.rows()
    assert (len(rows), sum(row["input_tokens"] for row in rows)) == (101, 2000)
    assert sum(row["input_tokens"] for row in rows if row["tenant"] == "tenant-20") == 10


async def test_clients_cannot_fill_a_day_with_names_or_crowd_out_configured_ones(path):
    async with replica(path, tenants=[MONTHLY], bounds={"max_unlisted_names": 3}) as picker:
        for number in range(100):
            picker.serve(1, tenant=f"claimed-{number}", key="", model=f"model-{number}")
        picker.serve(1, tenant="shop", key="")
        picker.serve(1, tenant="by-key")
        picker.fleet.advance(DAY_S)
        picker.serve(1, tenant="tomorrow", key="", model="new")
    assert {(group.tenant, group.model): counts.requests for group, counts in saved(path).items()} == {
        **{(f"claimed-{number}", f"model-{number}"): 1 for number in range(3)},
        (OTHER, OTHER): 97,
        ("shop", "llama"): 1,
        ("by-key", "llama"): 1,
        ("tomorrow", "new"): 1,
    }


async def test_pages_give_each_group_once_whether_it_is_saved_unsaved_or_both(path):
    groups = [Group("2027-01-15", f"tenant-{number:05}", "web", "llama") for number in range(PAGE_ROWS + 100)]
    LedgerFile(path).add(dict.fromkeys(groups[::2] + groups[1::4], Counts(1, 1)))
    LedgerFile(path).add(dict.fromkeys(groups[::2], Counts(1, 1)))
    async with replica(path, save_every_s=60) as picker:
        for group in groups[1::2]:
            picker.serve(10, group.tenant)
        rows = await picker.rows()
    assert [row["tenant"] for row in rows] == [group.tenant for group in groups]
    assert [row["input_tokens"] for row in rows] == [2, 11, 2, 10] * (len(groups) // 4)
