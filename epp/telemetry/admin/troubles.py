"""What an operator should see first, and how other parts of the picker add to it."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

# The worst first. Critical: most requests fail. Warning: some do, or soon may. Notice: no fault of the fleet's.
Severity = Literal["critical", "warning", "notice"]


class Trouble(Struct, frozen=True):
    severity: Severity
    text: str
    pool: str | None = None
    request_id: str | None = None  # The latest that it touched.


class Section(NamedTuple):
    content: object
    troubles: Sequence[Trouble] = ()
