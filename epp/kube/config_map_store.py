"""A document in a ConfigMap, whose `resourceVersion` makes the compare-and-swap."""

from collections.abc import Iterator
from contextlib import contextmanager

from epp.kube.api import Api, ApiError, Fields, Kind
from epp.kube.objects import Version
from epp.state.store import Stored, StoreError

KEY = "state.json"


class _ConfigMap(Fields, frozen=True):
    metadata: Version
    data: dict[str, str] = {}


CONFIG_MAPS = Kind("v1", "configmaps", _ConfigMap)


def config_map_name(pool: str, kind: str = "rollout") -> str:
    return f"{pool}-{kind}-state"


class ConfigMapStore:
    def __init__(self, api: Api, namespace: str, pool: str, kind: str = "rollout") -> None:
        self._api = api
        self._namespace = namespace
        self._name = config_map_name(pool, kind)
        self.location = f"ConfigMap {namespace}/{self._name}"

    async def load(self) -> Stored | None:
        with _as_store_error():
            found = await self._api.get(CONFIG_MAPS, self._namespace, self._name)
        if found and KEY not in found.data:
            raise StoreError(f"it has no {KEY}, so it is not the picker's. Rename or delete it")
        return Stored(found.data[KEY], found.metadata.resource_version) if found else None

    async def save(self, content: str, replaces: str | None) -> bool:
        with _as_store_error():
            return await self._api.swap(CONFIG_MAPS, self._namespace, self._name, {"data": {KEY: content}}, replaces)


@contextmanager
def _as_store_error() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        fix = ". Let the picker's service account get, create and update it" if error.status == 403 else ""
        raise StoreError(f"{error}{fix}") from None
