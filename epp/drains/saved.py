"""The drains as they are stored."""

from msgspec import Struct

from epp.state.saved_document import SavedDocument


class Drain(Struct, frozen=True):
    since_unix_s: float
    clear_on: tuple[str, ...] = ()  # The replicas that obey it and have no request left there.


class State(Struct, frozen=True):
    drains: dict[str, Drain] = {}  # By one of `EndpointSpec.known_as`, the oldest first.


class SavedDrains(SavedDocument[State]):
    kind = State
    format_version = 1
    if_damaged = "Restore it, or delete it and drain again"
