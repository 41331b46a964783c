"""How the admin commands print."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated

from cyclopts import Parameter
from rich.cells import cell_len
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


def aligned(rows: Sequence[Sequence[str]], first_number: int) -> Iterator[str]:
    """Lines that never fold, for more rows than rich can lay out: it takes a second for a thousand."""
    cells = [[printable(text or UNKNOWN) for text in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        gaps = (" " * (width - cell_len(text)) for text, width in zip(row, widths, strict=True))
        yield "  ".join(
            text + gap if place < first_number else gap + text
            for place, (text, gap) in enumerate(zip(row, gaps, strict=True))
        )


def text_of(text: str | None) -> Text:
    """Never read as markup, since clients write some of it."""
    return Text(printable(text or UNKNOWN))
