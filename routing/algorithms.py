"""The policy behind each value of `traffic.algorithm`."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from routing.auto import Auto
from routing.policy import LeastRequest, Policy, RandomChoice, RoundRobin
from routing.scored import Scored
from routing.settings import Algorithm

if TYPE_CHECKING:
    from routing.pool import Pool

PolicyFactory = Callable[["Pool"], Policy]

POLICIES: dict[Algorithm, PolicyFactory] = {
    "Auto": Auto,
    "ConsistentHash": Auto,  # For requests with no key. Those with one never reach the policy.
    "Scored": Scored,
    "RoundRobin": RoundRobin,
    "LeastRequest": LeastRequest,
    "Random": RandomChoice,
}
