"""How the admin commands print."""

from collections.abc import Iterable, Sequence
from typing import Annotated

from cyclopts import Parameter
from rich.console import Console
from rich.table import Table
from rich.text import Text

from epp.common.logs import printable
from epp.telemetry.admin.words import UNKNOWN

Json = Annotated[bool, Parameter(negative=(), help="Print JSON.")]
PIPE_WIDTH = 400  # So that grep finds a row on one line.


def open_console() -> Console:
    return Console() if Console().is_terminal else Console(width=PIPE_WIDTH)


def table_of(headings: Sequence[str], rows: Iterable[Sequence[str | None]]) -> Table:
    table = Table(box=None, pad_edge=False)
    for place, heading in enumerate(headings):
        table.add_column(text_of(heading), overflow="fold", no_wrap=place == 0)  # The first holds ids to copy.
    for row in rows:
        table.add_row(*map(text_of, row))
    return table


def text_of(text: str | None) -> Text:
    """Never read as markup, since clients write some of it."""
    return Text(printable(text or UNKNOWN))
