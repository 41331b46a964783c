"""A request's place in a distributed trace."""

from msgspec import Struct

SAMPLED = 0x01  # Of W3C's trace flags.


class Trace(Struct, frozen=True, gc=False):
    trace_id: int
    span_id: int  # Of the picker's span, which is the parent of the engine's.
    flags: int
    parent_id: int | None  # None: the trace begins here.
    began_at_s: float  # When the request's headers came.

    @property
    def id(self) -> str:
        return f"{self.trace_id:032x}"

    @property
    def sampled(self) -> bool:
        return bool(self.flags & SAMPLED)

    @property
    def traceparent(self) -> str:
        return f"00-{self.id}-{self.span_id:016x}-{self.flags:02x}"
