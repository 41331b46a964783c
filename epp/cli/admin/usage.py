"""`epp usage`."""

import csv as csv_format
import re
import sys
from calendar import monthrange
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from functools import partial
from json import dumps
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlencode

import msgspec
from cyclopts import Parameter, validators

from epp.cli.admin.client import THIS_MACHINE, Admin
from epp.cli.admin.tables import Json, aligned
from epp.cli.parameters import Repeated, Switch
from epp.common.database import StateFileError
from epp.common.errors import ConfigError
from epp.common.logs import printable
from epp.usage.ledger_file import LedgerFile
from epp.usage.report import PAGE_ROWS, Page, Query, page_of
from epp.usage.tally import COUNTS, Counts, Group

_COLUMNS = (*Group._fields, "month")
_HEADINGS = ("Requests", "Input", "Cached", "Output", "Est. requests", "Est. input", "Est. output")
# Where a spreadsheet would begin a formula. With a semicolon for its separator, it begins a cell after each one.
_FORMULA = re.compile(r"(?:^|(?<=;))(?=[\s\"]*[-=+@\uff0d\uff1d\uff0b\uff20])")

Sums = dict[tuple[str, ...], Counts]


def usage(
    *,
    since: str | None = None,
    until: str | None = None,
    by: Repeated = (),
    json: Json = False,
    csv: Switch = False,
    file: Annotated[Path | None, Parameter(validator=validators.Path(exists=True, dir_okay=False))] = None,
    admin: Admin = THIS_MACHINE,
) -> None:
    """Show requests and tokens by tenant, key, model and day.

    Parameters
    ----------
    since
        The first day, in UTC: 2027-01-31, a month such as 2027-01, today or yesterday. Default: the 1st of the month.
    until
        The last day, written the same way. Default: today.
    by
        What to keep apart, with commas: tenant, key, model, day or month. Default: day,tenant,key,model.
    csv
        Print CSV that is safe to open in a spreadsheet.
    file
        Read this ledger file, in place of asking a running picker.
    """
    if json and csv:
        raise ConfigError("Give --json or --csv, not both.")
    columns = _columns(by)
    query = _query(since, until, datetime.now(UTC).date())
    sums: Sums = defaultdict(Counts)
    incomplete = None
    for page in _pages(partial(_read_page, LedgerFile(file)) if file else partial(_ask_for_page, admin), query):
        incomplete = incomplete or page.incomplete
        for note in page.notes:
            print(f"epp: {printable(note)}.", file=sys.stderr)
        for row in page.rows:
            row["month"] = row["day"].rpartition("-")[0]
            sums[tuple(row[column] for column in columns)].add(Counts(*(row[count] for count in COUNTS)))
    sums = dict(sorted(sums.items()))
    if json:
        _print_json(query, columns, sums, incomplete)
    elif csv:
        _print_csv(columns, sums)
    else:
        _print_table(query, columns, sums)
    if incomplete:
        raise ConfigError(f"{printable(incomplete).rstrip('.')}.")


def _columns(by: Sequence[str]) -> list[str]:
    columns = list(dict.fromkeys(name.strip().lower() for names in by for name in names.split(",")))
    if unknown := [name for name in columns if name not in _COLUMNS]:
        raise ConfigError(f"--by: there is no {unknown[0]!r}. Use some of: {', '.join(_COLUMNS)}.")
    return columns or list(Group._fields)


def _query(since: str | None, until: str | None, today: date) -> Query:
    last = today if until is None else _days("--until", until, today)[-1]
    first = last.replace(day=1) if since is None else _days("--since", since, today)[0]
    if first > last:
        raise ConfigError(f"--since is {first}, which is after the last day, {last}.")
    return Query(first, last)


def _days(flag: str, written: str, today: date) -> list[date]:
    """The day, or each day of the month."""
    text = written.strip().lower()
    if text in ("today", "yesterday"):
        return [today if text == "today" else today - timedelta(days=1)]
    with suppress(ValueError):
        return [datetime.strptime(text, "%Y-%m-%d").date()]
    with suppress(ValueError):
        first = datetime.strptime(text, "%Y-%m").date()
        return [first + timedelta(days=days) for days in range(monthrange(first.year, first.month)[1])]
    raise ConfigError(f"{flag}: {written!r} is not a day. Write it like {today}, {today:%Y-%m}, today or yesterday.")


def _pages(get_page: Callable[[Query], Page], query: Query) -> Iterator[Page]:
    yield (page := get_page(query))
    while page.next:
        yield (page := get_page(msgspec.structs.replace(query, after=page.next)))


def _ask_for_page(admin: Admin, query: Query) -> Page:
    return msgspec.convert(admin.call("GET", f"/api/usage?{urlencode(msgspec.structs.asdict(query))}"), Page)


def _read_page(file: LedgerFile, query: Query) -> Page:
    try:
        return page_of(file.sums(query.start(), query.until.isoformat(), PAGE_ROWS), PAGE_ROWS)
    except StateFileError as cause:
        raise ConfigError(f"{file.path} cannot be read as a ledger: {cause}.") from None


def _total(sums: Sums) -> Counts:
    total = Counts()
    for counts in sums.values():
        total.add(counts)
    return total


def _print_json(query: Query, columns: Sequence[str], sums: Sums, incomplete: str | None) -> None:
    report: dict[str, Any] = {
        "since": query.since.isoformat(),
        "until": query.until.isoformat(),
        "incomplete": incomplete,
        "rows": [dict(zip(columns, names, strict=True)) | msgspec.structs.asdict(n) for names, n in sums.items()],
        "total": msgspec.structs.asdict(_total(sums)),
    }
    print(dumps(report, indent=2))


def _print_csv(columns: Sequence[str], sums: Sums) -> None:
    writer = csv_format.writer(sys.stdout, lineterminator="\n")
    writer.writerow([*columns, *COUNTS])
    for names, counts in sums.items():
        writer.writerow([*(_FORMULA.sub("'", printable(name)) for name in names), *msgspec.structs.astuple(counts)])


def _print_table(query: Query, columns: Sequence[str], sums: Sums) -> None:
    days = f"from {query.since} to {query.until}, in UTC"
    if not sums:
        print(f"No usage {days}.")
        return
    total = _total(sums)
    headings = [heading for heading in _HEADINGS if total.estimated_requests or not heading.startswith("Est.")]
    lines = [*sums.items(), (("Total", *[" "] * (len(columns) - 1)), total)]
    rows = [[*names, *(f"{n:,}" for n in msgspec.structs.astuple(counts)[: len(headings)])] for names, counts in lines]
    print(*aligned([[*map(str.capitalize, columns), *headings], *rows], first_number=len(columns)), sep="\n")
    print(f"\nTokens {days}. Cached ones are part of the input.")
    if total.estimated_requests:
        print("Est.: no server reported these tokens, so they are estimated. They are not in Input or Output.")
