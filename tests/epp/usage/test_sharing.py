"""Ledgers that are summed over replicas, through a real Valkey."""

import re
import shutil
from pathlib import Path

import pytest
from valkey import Valkey

from epp.config.store import Store
from epp.replicas.client import connect
from epp.replicas.usage_store import ValkeyUsageStore
from epp.usage.ledger_file import LedgerFile
from epp.usage.report import Query
from epp.usage.sharing import StoreAwayError
from epp.usage.tally import Counts, Group
from loadtest.harness.ports import free_port
from tests.support.ledgers import DAY_S, NOON_S, replica
from tests.support.observed import eventually
from tests.support.valkey import valkey

MONTHLY = [{"name": "shop", "budget": {"tokens": 10**6, "per": "month"}}]
ROWS = "epp:chat-production:usage:1:rows"
ORDER = "epp:chat-production:usage:1:order"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Every test connects as the user that the docs set up."""
    page = (Path(__file__).parents[3] / "docs" / "replicas.md").read_text()
    password = tmp_path_factory.mktemp("valkey") / "password"
    password.write_text("PASSWORD")
    with valkey(port := free_port()), Valkey("127.0.0.1", port) as admin:
        admin.execute_command(*re.search("ACL SETUSER .*", page)[0].split())
        yield admin, Store(f"redis://epp@127.0.0.1:{port}", "chat-production", str(password))


@pytest.fixture
def admin(server):
    server[0].flushall()
    return server[0]


@pytest.fixture
def start(server, admin, tmp_path):
    def start(name, kind=ValkeyUsageStore, settings=server[1], **options):
        return replica(tmp_path / name / "usage.sqlite3", kind(connect(settings), settings), **options)

    return start


async def shared_by(picker):
    """What it reports once all that it has counted is in the store."""
    await eventually(lambda: not picker.ledger.unsaved_requests)
    return await picker.tokens()


async def test_each_replica_reports_the_sum_and_counts_it_against_budgets(start):
    async with start("a") as a, start("b", tenants=MONTHLY, recount_every_s=0.01) as b:
        for _ in range(3):
            a.serve(100, model='é "\\ \0')
            b.serve(1, model='é "\\ \0')
            await shared_by(a)
        assert [await shared_by(b), await shared_by(a)] == [303, 303]
        assert await a.rows() == await b.rows()
        await eventually(lambda: b.spent() == 303)


async def test_a_replica_with_an_empty_disk_starts_with_all_that_others_left(start, tmp_path):
    groups = [Group("2027-01-14", "shop", "web", f"model-{number}") for number in range(1200)]
    LedgerFile(tmp_path / "a" / "usage.sqlite3").add(dict.fromkeys(groups, Counts(1, 2**32)))
    async with start("a", save_every_s=60) as a:
        a.serve(7)
    async with start("b", tenants=MONTHLY, save_every_s=60) as b:
        assert b.spent() == 1200 * 2**32 + 7


async def test_an_answer_that_is_lost_counts_nothing_twice(start):
    class Lossy(ValkeyUsageStore):
        exchanges = 0

        async def exchange(self, *arguments):
            received = await super().exchange(*arguments)
            self.exchanges += 1
            if self.exchanges % 2:
                raise StoreAwayError("no answer")
            return received

    async with start("a", Lossy) as a:
        for _ in range(5):
            a.serve(10)
            await shared_by(a)
            await shared_by(a)
    async with start("b") as b:
        assert await b.tokens() == 50


async def test_a_store_that_was_emptied_gets_back_even_the_rows_of_a_replica_that_is_gone(start, admin):
    async with start("gone") as gone:
        gone.serve(100)
    async with start("a") as a:
        a.serve(1)
        assert await shared_by(a) == 101
        admin.flushall()
        await a.rows()
    async with start("new") as new:
        assert await new.tokens() == 101


async def test_a_store_that_fails_over_to_an_older_copy_is_made_whole(start, admin):
    async with start("a") as a:
        a.serve(1)
    older = {key: admin.dump(key) for key in (ROWS, ORDER)}
    async with start("a") as a:
        a.serve(20)
    for key, content in older.items():
        admin.restore(key, 0, content, replace=True)
    async with start("b") as b:
        for model in "xyz":  # The store's numbers pass those that `a` has seen.
            b.serve(100, model=model)
    async with start("a") as a, start("b") as b:
        assert [await a.tokens(), await b.tokens()] == [321, 321]


async def test_a_file_that_is_copied_or_deleted_neither_doubles_nor_hides_anything(start, tmp_path):
    async with start("a") as a:
        a.serve(1)
    shutil.copytree(tmp_path / "a", tmp_path / "copy")
    async with start("copy") as copy:
        copy.serve(20)
    async with start("a", save_every_s=60) as a:
        a.serve(300)
        a.ledger.save()
        assert await a.tokens() == 321
        shutil.rmtree(tmp_path / "a")
        a.serve(4000)
    async with start("a") as a, start("new") as new:
        assert [await a.tokens(), await new.tokens()] == [4321, 4321]


async def test_what_the_disk_refuses_at_a_stop_goes_to_the_store(start, tmp_path):
    (tmp_path / "a").write_text("A file is in the folder's place.")
    async with start("a") as a:
        a.serve(21)
    async with start("b") as b:
        assert await b.tokens() == 21


async def test_a_report_says_so_while_the_store_is_away(start):
    async with start("a", settings=Store(f"redis://127.0.0.1:{free_port()}", "test")) as a:
        a.serve(21)
        page = await a.service.page(Query())
        assert [row["input_tokens"] for row in page.rows] == [21]
        assert page.incomplete.startswith("Other replicas' usage may be missing: the store failed")
    async with start("a") as a:
        assert (await a.service.page(Query())).incomplete is None
    async with start("b") as b:
        assert await b.tokens() == 21


async def test_old_days_leave_the_store_and_stay_in_the_files_that_had_them(start):
    for days, tokens in (0, 1), (1, 20), (100, 300):
        async with start("a", at_s=NOON_S + days * DAY_S) as a:
            a.serve(tokens)
    later_s = NOON_S + 100 * DAY_S
    async with start("a", at_s=later_s) as a, start("new", at_s=later_s) as new:
        assert [await a.tokens(), await new.tokens()] == [321, 320]
        assert "before 2027-01-16" in (await new.service.page(Query())).notes[0]


async def test_rows_of_format_1_in_the_store_are_read(start, admin):
    name = '[["2027-01-04","shop","web","llama"],"writer-1"]'
    admin.hset(ROWS, mapping={name: "[7,600,500,40,1,30,2]", "changes": 1})
    admin.zadd(ORDER, {name: 1})
    async with start("a") as a:
        [row] = await a.rows()
    assert list(row.values()) == ["2027-01-04", "shop", "web", "llama", 7, 600, 500, 40, 1, 30, 2]
