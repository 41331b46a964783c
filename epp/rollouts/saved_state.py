"""A rollout's state as it is stored."""

from epp.state.saved_document import SavedDocument
from routing.rollout.state_machine import State


class SavedState(SavedDocument[State]):
    kind = State
    format_version = 1
    if_damaged = "Restore it, or remove the endpoints of any revision that was rolled back and then delete it"
