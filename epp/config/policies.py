"""The policy that a value of `traffic.algorithm` names: one of ours, or one that another package has installed."""

from functools import cache
from importlib.metadata import entry_points

from routing.policies.interface import Policy, PolicyFactory
from routing.policies.registry import BUILT_IN_POLICIES

ENTRY_POINT_GROUP = "epp.policies"


def installed_policies() -> list[str]:
    return sorted(entry_points(group=ENTRY_POINT_GROUP).names - BUILT_IN_POLICIES.keys())


@cache
def find_policy(name: str) -> PolicyFactory:
    """Raises ValueError, with the cause and the fix."""
    if name in BUILT_IN_POLICIES:
        return BUILT_IN_POLICIES[name]
    entries = list(entry_points(group=ENTRY_POINT_GROUP, name=name))
    if not entries:
        names = ", ".join([*BUILT_IN_POLICIES, *installed_policies()])
        raise ValueError(f"the algorithm {name!r} is not installed. Use one of: {names}")
    if len(entries) > 1:
        raise ValueError(f"{' and '.join(entry.value for entry in entries)} are both named {name!r}. Uninstall one")
    try:
        policy = entries[0].load()
    except Exception as cause:  # Another package's code can raise anything.
        raise ValueError(f"the algorithm {name!r} cannot be loaded from {entries[0].value}: {cause!r}") from None
    if not (isinstance(policy, type) and issubclass(policy, Policy)):
        raise ValueError(f"the algorithm {name!r}, {entries[0].value}, is not a subclass of routing.policy.Policy")
    return policy
