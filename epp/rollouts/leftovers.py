"""What a rollout's saved state still rules in a pool that has no `rollout` block."""

import logging
from collections.abc import Callable, Sequence

from epp.config.model import PoolConfig
from epp.discovery.fleet import ListedPool
from epp.rollouts.saved_state import SavedState
from epp.state.store import StateStore, StoreError
from routing.config.pool import Split
from routing.model.endpoint import EndpointSpec
from routing.rollout import state_machine as rollout
from routing.rollout.state_machine import State

log = logging.getLogger(__name__)


class Leftovers:
    def __init__(self, open_store: Callable[[PoolConfig], StateStore]) -> None:
        self.states: dict[str, State | None] = {}  # By pool, once it has been looked for.
        self._open_store = open_store

    async def look_for(self, listed: ListedPool) -> None:
        """Only once, and only in a pool whose labels differ, since a single revision serves whatever the state says."""
        name = listed.config.name
        if name in self.states or all(spec.labels == listed.endpoints[0].labels for spec in listed.endpoints):
            return
        saved = SavedState(self._open_store(listed.config))
        try:
            await saved.load()
        except StoreError as cause:  # A picker that never ran a rollout usually has no right to look.
            level = logging.WARNING if listed.has_unread_settings else logging.DEBUG
            log.log(level, "Cannot tell whether pool %s has had a rollout: %s", name, cause)
        self.states[name] = saved.state

    def split_for(self, listed: ListedPool, answering: Sequence[EndpointSpec]) -> Split | None:
        """None leaves the pool to its own settings. A split that the operator wrote always counts."""
        if not (state := self.states.get(listed.config.name)) or listed.config.traffic.split:
            return None
        present = rollout.revisions(state.label, answering)
        if listed.has_unread_settings:  # The block may be among them, so the weights stay where they were.
            return rollout.split_of(state, present)
        weights = {name: float(count) for name, count in present.items() if name not in state.rolled_back}
        return Split(state.label, weights) if 0 < len(weights) < len(present) else None
