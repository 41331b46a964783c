import json

from epp.config.model import Config, PoolConfig
from epp.discovery.fleet import Fleet, ListedPool
from epp.gateway import clusters
from epp.gateway.envoy_process import EnvoyProcess
from tests.support.routing import address, endpoints


async def test_what_has_left_stays_with_envoy_until_a_later_change(tmp_path, monkeypatch):
    async def known_after(name, first):
        pool = PoolConfig(name, endpoints=())
        await kept.update(Fleet(Config((pool,)), {name: ListedPool(pool, tuple(endpoints(1, first)))}))
        names = [
            cluster["name"] for cluster in json.loads((tmp_path / clusters.CLUSTERS_FILE).read_text())["resources"]
        ]
        files = {name: (tmp_path / f"{name}.json").read_text() for name in names}
        return {name: [n for n in range(3) if f'"{address(n)[:-5]}"' in text] for name, text in files.items()}

    monkeypatch.setattr(clusters, "KEPT_FOR_S", 0)
    kept = clusters.Clusters(EnvoyProcess("not started", tmp_path))
    assert await known_after("a", 0) == {"a-http": [0]}
    assert await known_after("a", 1) == {"a-http": [0, 1]}
    assert await known_after("b", 2) == {"a-http": [1], "b-http": [2]}
    assert await known_after("b", 2) == {"b-http": [2]}
