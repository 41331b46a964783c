"""`epp usage`, on a ledger's file."""

import csv
import io
import json

import pytest

from epp.cli.main import main
from epp.usage.ledger_file import LedgerFile
from epp.usage.report import PAGE_ROWS
from epp.usage.tally import Counts, Group

SPENT = {
    Group("2026-12-31", "shop", "web", "llama"): Counts(1, 1),
    Group("2027-01-01", "shop", "web", "llama"): Counts(2, 20_000, 15_000, 7),
    Group("2027-01-31", "shop", "app", "qwen"): Counts(3, 300, 0, 0, 1, 40, 5),
    Group("2027-01-31", "[red]lab", "", "qwen"): Counts(4, 4000),
    Group("2027-02-01", "shop", "web", "llama"): Counts(5, 500_000),
}
JANUARY = "--since", "2027-01", "--until", "2027-01"


@pytest.fixture
def run(tmp_path, capsys):
    def run(*flags, spent=SPENT):
        path = tmp_path / "usage.sqlite3"
        if not path.exists():
            LedgerFile(path).add(spent)
        with pytest.raises(SystemExit) as ended:
            main(["usage", "--file", str(path), *flags])
        return ended.value.code or capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ([*JANUARY, "--by", "tenant"], [["[red]lab", 4000], ["shop", 20_300]]),
        (["--until", "2027-01-30", "--by", "model, key"], [["llama", "web", 20_000]]),
        (
            ["--since", "2026-12-31", "--until", "2027-01-01", "--by=month", "--by=tenant"],
            [["2026-12", "shop", 1], ["2027-01", "shop", 20_000]],
        ),
        (["--until", "2027-02"], [["2027-02-01", "shop", "web", "llama", 500_000]]),
    ],
)
def test_days_are_chosen_and_summed_as_asked(run, flags, wanted):
    report = json.loads(run("--json", *flags))
    names = [[value for value in row.values() if isinstance(value, str)] for row in report["rows"]]
    assert [[*named, row["input_tokens"]] for named, row in zip(names, report["rows"], strict=True)] == wanted
    assert report["total"]["input_tokens"] == sum(row[-1] for row in wanted)


def test_the_table_has_a_total_and_shows_estimates_only_if_there_are_some(run):
    lines = [line.split() for line in run(*JANUARY, "--by", "tenant").splitlines()]
    assert lines[1:4] == [
        ["[red]lab", "4", "4,000", "0", "0", "0", "0", "0"],
        ["shop", "5", "20,300", "15,000", "7", "1", "40", "5"],
        ["Total", "9", "24,300", "15,000", "7", "1", "40", "5"],
    ]
    assert "Est." not in run("--until", "2027-02")
    assert run("--until", "2020-02") == "No usage from 2020-02-01 to 2020-02-29, in UTC.\n"


def test_every_page_is_read(run):
    spent = {Group("2027-01-01", f"tenant-{n}", "", "llama"): Counts(1) for n in range(2 * PAGE_ROWS)}
    assert json.loads(run(*JANUARY, "--by=model", "--json", spent=spent))["total"]["requests"] == 2 * PAGE_ROWS


def test_no_cell_of_the_csv_is_a_formula_whichever_separator_the_spreadsheet_uses(run):
    names = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "a\r\n=1", 'a",=1', "a;=1", 'a;"=1', "\uff1d1", "a-b,é"]
    spent = {Group("2027-01-01", name, name, name): Counts(1) for name in names}
    output = run(*JANUARY, "--csv", spent=spent)
    rows = list(csv.DictReader(io.StringIO(output)))
    assert (len(rows), len(output.splitlines())) == (len(names), len(names) + 1)
    assert {"a-b,é", "'=1+1"} <= {row["model"] for row in rows}
    for separator in ",;\t":
        cells = [cell for row in csv.reader(io.StringIO(output), delimiter=separator) for cell in row]
        assert [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@\uff1d"))] == []


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--since", "last week"], "--since: 'last week' is not a day"),
        (["--until", "2027-02-30"], "--until: '2027-02-30' is not a day"),
        (["--since", "2027-02", "--until", "2027-01"], "after the last day"),
        (["--by", "team"], "there is no 'team'"),
        (["--json", "--csv"], "not both"),
    ],
)
def test_a_wrong_flag_is_named(run, flags, words):
    assert words in run(*flags)


def test_a_file_that_is_no_ledger_is_named(run, tmp_path):
    (tmp_path / "usage.sqlite3").write_text("garbage" * 99)
    assert "usage.sqlite3 cannot be read as a ledger" in run()
