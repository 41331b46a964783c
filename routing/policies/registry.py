"""The policy behind each value of `traffic.algorithm`."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from routing.config.pool import Algorithm
from routing.policies.auto.policy import Auto
from routing.policies.interface import LeastRequest, Policy, RandomChoice, RoundRobin
from routing.policies.scored.policy import Scored

if TYPE_CHECKING:
    from routing.scheduling.pool import Pool

PolicyFactory = Callable[["Pool"], Policy]

POLICIES: dict[Algorithm, PolicyFactory] = {
    "Auto": Auto,
    "ConsistentHash": Auto,  # For requests with no key. Those with one never reach the policy.
    "Scored": Scored,
    "RoundRobin": RoundRobin,
    "LeastRequest": LeastRequest,
    "Random": RandomChoice,
}
