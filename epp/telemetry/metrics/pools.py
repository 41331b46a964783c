"""Gauges of pools and endpoints. They cost nothing until the page is asked for."""

from collections.abc import Callable
from statistics import fmean

from epp.telemetry.metrics.page import Metrics, Samples
from routing.model.endpoint import Endpoint
from routing.model.load import Load
from routing.router import Router
from routing.scheduling.pool import Pool


def _fresh_loads(pool: Pool) -> list[Load]:
    now_s = pool.clock()
    return [load for endpoint in pool.endpoints.values() if (load := endpoint.fresh_load(now_s))]


def split_shares(pool: Pool) -> dict[str, float]:
    weights = pool.members.split.weights if pool.members.split else {}
    return {side: weight / sum(weights.values()) for side, weight in weights.items()}


def publish_pools(metrics: Metrics, router: Router) -> None:
    def of_pools(name: str, help: str, read: Callable[[Pool], float | None], label: str = "pool") -> None:
        def samples() -> Samples:
            return (((pool.name,), value) for pool in list(router.pools.values()) if (value := read(pool)) is not None)

        metrics.gauge(name, help, samples, (label,))

    def average(name: str, of: str, read: Callable[[Load], float | None]) -> None:
        def mean(pool: Pool) -> float | None:
            known = [value for load in _fresh_loads(pool) if (value := read(load)) is not None]
            return fmean(known) if known else None

        of_pools(f"llm_d_epp_average_{name}", f"Mean {of} of the endpoints with fresh metrics.", mean, "name")

    average("kv_cache_utilization", "KV-cache use", lambda load: load.kv_cache_used_fraction)
    average("queue_size", "waiting requests", lambda load: load.queued_requests)
    average("running_requests", "running requests", lambda load: load.running_requests)
    of_pools("llm_d_epp_ready_endpoints", "Endpoints with fresh metrics.", lambda pool: len(_fresh_loads(pool)), "name")
    of_pools("epp_endpoints", "Endpoints in the pool.", lambda pool: len(pool.endpoints))
    of_pools("epp_held_requests", "Waiting requests that the policy holds by choice.", lambda p: p.queue.held_by_choice)
    of_pools("epp_demand_requests", "Requests that this replica holds or has in flight.", _demand)
    metrics.gauge(
        "llm_d_epp_flow_control_pool_saturation",
        "How full the pool is. 1 is full.",
        lambda: {(pool.name, "effective"): pool.saturation() for pool in router.pools.values()},
        ("inference_pool", "stage"),
    )
    metrics.gauge(
        "llm_d_epp_prefix_indexer_size",
        "Blocks in the prefix index.",
        lambda: sum(pool.cache.blocks for pool in router.pools.values()),
    )
    metrics.gauge(
        "epp_split_share",
        "The share of requests that each side should get.",
        lambda: {(p.name, side): share for p in router.pools.values() for side, share in split_shares(p).items()},
        ("pool", "side"),
    )


def publish_endpoints(metrics: Metrics, router: Router) -> None:
    def each(read: Callable[[Endpoint], float | None]) -> Callable[[], Samples]:
        return lambda: (
            ((pool.name, name), value)
            for pool in list(router.pools.values())
            for name, endpoint in _by_name(pool).items()
            if (value := read(endpoint)) is not None
        )

    def scraped(read: Callable[[Load], float | None]) -> Callable[[], Samples]:
        return each(lambda endpoint: read(load) if (load := endpoint.fresh_load(router.clock())) else None)

    def age_s(endpoint: Endpoint) -> float | None:
        return router.clock() - endpoint.scraped_at_s if endpoint.load else None

    def in_flight() -> Samples:
        yield from each(lambda endpoint: len(endpoint.attempts))()
        for pool in router.pools_in_use():
            yield from (((pool.name, endpoint.name), len(endpoint.attempts)) for endpoint in pool.members.departed())

    def drained() -> Samples:
        for pool in list(router.pools.values()):
            yield from (((pool.name, name), 1) for name, e in _by_name(pool).items() if e in pool.members.drained)

    metrics.gauge(
        "llm_d_epp_per_endpoint_queue_size",
        "Requests waiting in the engine.",
        scraped(lambda load: load.queued_requests),
        ("name", "model_server_endpoint"),
    )
    for name, help, read in (
        ("in_flight_requests", "Requests booked on it, by any replica.", in_flight),
        ("drained", "1 while `epp drain` keeps new requests from it.", drained),
        ("set_aside", "1 while it is failing, and gets only probes.", each(lambda e: e.health.ejected)),
        ("scrape_age_seconds", "Age of its last good scrape.", each(age_s)),
        ("kv_cache_utilization", "Its KV-cache use, from 0 to 1.", scraped(lambda load: load.kv_cache_used_fraction)),
    ):
        # Not `endpoint`: the Prometheus Operator gives that label to every target, and the target's wins.
        metrics.gauge(f"epp_endpoint_{name}", help, read, ("pool", "model_server_endpoint"))


def _demand(pool: Pool) -> int:
    """Leaves out other replicas' reservations, so that the sum over replicas counts each request once."""
    return len(pool.queue) + len(pool.running)


def _by_name(pool: Pool) -> dict[str, Endpoint]:
    """Where endpoints share a name, as the addresses of one host may, all go by their ids."""
    named = {endpoint.name: endpoint for endpoint in pool.endpoints.values()}
    return named if len(named) == len(pool.endpoints) else dict(pool.endpoints)
