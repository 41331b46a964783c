"""Joins a picker to an Envoy of its own: each starts, learns of changes and stops in step with the other."""

import asyncio

from epp.config.options import LOOPBACK
from epp.dataplane.extproc.headers import POOL
from epp.gateway.certificate import Certificate
from epp.gateway.clusters import CLUSTERS_FILE, Clusters
from epp.gateway.envoy_process import EnvoyProcess
from epp.picker import Picker
from epp.proxies import envoy_config
from epp.proxies.envoy_config import Listener
from epp.proxies.messages import Json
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
        picker.reconciler.on_prepare(Clusters(envoy).update)
        picker.add_service(self._run_envoy)

    @property
    def url(self) -> str:
        return f"{'https' if self._certificate else 'http'}://{join_address(self._listener.host, self._listener.port)}"

    async def _run_envoy(self) -> None:
        # The public port opens last, so that whoever finds it open gets a true answer.
        await self.picker.reconciler.synced.wait()
        await self.picker.models.polled.wait()
        async with asyncio.TaskGroup() as tasks:
            if self._certificate:
                await self._certificate.hand_to(self._envoy)
                tasks.create_task(self._certificate.follow(self._envoy))
            tasks.create_task(self._envoy.run(self._bootstrap()))
            await self._envoy.started()
            if self._certificate:
                await self._certificate.check_taken_by(self._envoy)
            self.ready.set()
            await self.picker.stopping.wait()
            await self._envoy.ask("/drain_listeners?graceful", "POST")

    def _bootstrap(self) -> Json:
        limit = int(self.picker.config.limits.max_body_bytes)
        routes = self._listener.route_config([envoy_config.forward(limit, cluster_header=POOL)])
        listener = self._listener.serving({"route_config": routes}, limit)
        to_picker = envoy_config.picker_cluster(join_address(LOOPBACK, self.picker.server.port))
        pools = {"cds_config": envoy_config.from_file(self._envoy.folder / CLUSTERS_FILE)}
        return envoy_config.bootstrap(listener, [to_picker]) | {"dynamic_resources": pools}
