"""The rights that a picker needs for what it is set to do, and whether its service account has them."""

import re
from dataclasses import dataclass, replace
from typing import Any

from epp.config.model import PoolConfig
from epp.kube.access import REVIEWS, is_allowed
from epp.kube.api import Api, Kind
from epp.kube.config_map_store import CONFIG_MAPS, config_map_name
from epp.kube.discovery import OME_SERVICE_LABEL
from epp.kube.election import LEASES, lease_name
from epp.kube.objects import ENDPOINT_SLICES, OME_SERVICES, PODS, POOLS, SERVICES, InferencePool

FOLLOW = ("list", "watch")


@dataclass(frozen=True, slots=True)
class Right:
    kind: Kind[Any]
    verbs: tuple[str, ...]
    name: str = ""  # Of the one object that it is needed for.

    @property
    def as_rule(self) -> str:
        return (
            f'{{apiGroups: ["{self.kind.group}"], resources: [{self.kind.plural}], verbs: [{", ".join(self.verbs)}]}}'
        )


TO_CHECK_TOKENS = [Right(kind, ("create",)) for kind in REVIEWS]


def checks_tokens(flags: str) -> bool:
    return not re.search(r"-metrics-endpoint-auth=[fF0]|-metrics-port[= ]off", flags)


def keeps_to_its_sidecar(flags: str) -> bool:
    return bool(re.search(r"-grpc-host[= ]127\.0\.0\.1\b", flags))


def rights_needed(namespace: str, pool: InferencePool, config: PoolConfig, flags: str) -> list[Right]:
    name = pool.metadata.name
    needed = [Right(PODS, FOLLOW), Right(POOLS, FOLLOW, name)]
    if ome_service := pool.spec.selector.match_labels.get(OME_SERVICE_LABEL):
        needed.append(Right(OME_SERVICES, FOLLOW, ome_service))
    elif config.rollout:
        needed += _to_swap(CONFIG_MAPS, config_map_name(name))
    if re.search(r"-ha-enable-leader-election(?!=[fF0])|-leader-service", flags):
        needed += _to_swap(LEASES, lease_name(namespace, name))
    if flag := re.search(r"-leader-service[= ](?P<service>[a-z0-9-]+)", flags):
        needed.append(Right(SERVICES, ("get",), flag["service"]))
        needed.append(Right(ENDPOINT_SLICES, ("create", "patch"), flag["service"]))
    return needed


def _to_swap(kind: Kind[Any], name: str) -> list[Right]:
    """RBAC cannot limit `create` to one name: a POST is authorised before its object's name is known."""
    return [Right(kind, ("create",)), Right(kind, ("get", "update"), name)]


async def lacking(api: Api, namespace: str, account: str, rights: list[Right]) -> list[Right]:
    """Each right that the account does not have in full, with only the verbs that are missing."""
    who = {
        "user": f"system:serviceaccount:{namespace}:{account}",
        "groups": ["system:authenticated", "system:serviceaccounts", f"system:serviceaccounts:{namespace}"],
    }

    async def may(verb: str, right: Right) -> bool:
        scope = "" if right.kind in REVIEWS else namespace
        what = {"namespace": scope, "group": right.kind.group, "resource": right.kind.plural, "name": right.name}
        return await is_allowed(api, {**who, "resourceAttributes": {**what, "verb": verb}})

    lacked = []
    for right in rights:
        if verbs := [verb for verb in right.verbs if not await may(verb, right)]:
            lacked.append(replace(right, verbs=tuple(verbs)))
    return lacked
