"""The policy behind each built-in value of `traffic.algorithm`."""

from routing.policies.auto.policy import Auto
from routing.policies.interface import PolicyFactory
from routing.policies.scored.policy import Scored
from routing.policies.simple import LeastRequest, RandomChoice, RoundRobin

BUILT_IN_POLICIES: dict[str, PolicyFactory] = {
    "Auto": Auto,
    "ConsistentHash": Auto,  # For requests with no key. Those with one never reach the policy.
    "Scored": Scored,
    "RoundRobin": RoundRobin,
    "LeastRequest": LeastRequest,
    "Random": RandomChoice,
}
