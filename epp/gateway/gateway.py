"""Joins a picker to an Envoy of its own: each starts, learns of changes and stops in step with the other."""

import asyncio
import time

from epp.common.errors import ConfigError
from epp.config.options import LOOPBACK
from epp.dataplane.extproc.headers import POOL
from epp.discovery.fleet import Fleet
from epp.gateway.certificate import Certificate
from epp.gateway.clusters import Clusters
from epp.gateway.envoy_process import EnvoyProcess
from epp.gateway.xds import CONFIG_SOURCE
from epp.picker import Picker
from epp.proxies import cors, envoy_config
from epp.proxies.envoy_config import Listener
from epp.proxies.messages import Json, typed
from routing.model.address import join_address


class Gateway:
    def __init__(
        self, picker: Picker, envoy: EnvoyProcess, listener: Listener, certificate: Certificate | None
    ) -> None:
        self.picker = picker
        self.ready = asyncio.Event()
        self._envoy = envoy
        self._listener = listener
        self._certificate = certificate
        picker.reconciler.on_prepare(self._publish_routes)
        picker.reconciler.on_prepare(Clusters(envoy.xds, time.monotonic).update)
        picker.add_service(self._run_envoy)
        picker.stop_proxy = envoy.stop

    @property
    def url(self) -> str:
        return f"{'https' if self._certificate else 'http'}://{join_address(self._listener.host, self._listener.port)}"

    async def _run_envoy(self) -> None:
        # Envoy starts last, so that no request meets a picker that does not know its pools and models yet.
        await self.picker.reconciler.synced.wait()
        await self.picker.models.polled.wait()
        async with asyncio.TaskGroup() as tasks:
            if self._certificate:
                self._certificate.publish(self._envoy.xds)
                tasks.create_task(self._certificate.follow(self._envoy.xds))
            tasks.create_task(self._envoy.run(self._bootstrap()))
            await self._envoy.started()
            if self._certificate:
                await self._certificate.check_accepted(self._envoy.xds)
            # Envoy starts even without a cluster that it has rejected, and that pool's requests would all fail.
            if await self._envoy.xds.is_rejected("clusters") or await self._envoy.xds.is_rejected("routes"):
                raise ConfigError("Envoy rejected a pool's settings. Its own message, above, says why.")
            self.ready.set()

    async def _publish_routes(self, fleet: Fleet) -> None:
        """They change with the body limit, up to which Envoy keeps a request for a retry, and with the origins."""
        to_pool = envoy_config.forward(int(fleet.config.limits.max_body_bytes), cluster_header=POOL)
        origins = cors.allowed_origins(fleet.config, self.picker.options.allow_origins)
        routes = self._listener.route_config([to_pool], origins)
        self._envoy.xds.publish("routes", [typed("config.route.v3.RouteConfiguration", **routes)])

    def _bootstrap(self) -> Json:
        routes = {"rds": {"route_config_name": "public", "config_source": CONFIG_SOURCE}}
        listener = self._listener.serving(routes)
        to_picker = envoy_config.picker_cluster(join_address(LOOPBACK, self.picker.server.port))
        return envoy_config.bootstrap(listener, [to_picker]) | {"dynamic_resources": {"cds_config": CONFIG_SOURCE}}
