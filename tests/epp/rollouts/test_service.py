"""The moments at which a revision could slip past the rollout: start-up, a reload and a change of endpoints."""

import asyncio
from pathlib import Path

import httpx
import pytest

from epp.common.errors import ConfigError
from epp.config.model import Config
from epp.config.options import Options
from epp.discovery.fleet import Listing
from epp.kube.annotation import Annotation
from epp.kube.overrides import KubeOverrides
from epp.picker import Picker
from epp.state.file_store import FileStore
from loadtest.harness.ports import free_port
from routing.config.schema import from_plain
from routing.model.endpoint import EndpointSpec
from tests.support import observed
from tests.support.rollouts import ALL, canary, manual
from tests.support.routing import Sent, chat

ADDRESSES = [f"127.0.0.1:{free_port()}" for _ in range(5)]
HELD = canary(manual(0), ALL)
VERSION_1 = (Path(__file__).parents[1] / "stored_formats/rollout_state_v1.json").read_text()


def config(*revisions, **settings):
    listed = [{"address": ADDRESSES[n], "labels": {"revision": r} if r else {}} for n, r in enumerate(revisions)]
    return from_plain(
        {"pools": [{"name": "chat", "endpoints": listed, "metrics": {"enabled": False}, **settings}]}, Config
    )


class Watched(Picker):
    """Routes a burst at the very moment of each change, and notes which revisions got any of it."""

    def __init__(self, folder, config, **parts):
        ports = {"grpc_port": 0, "health_port": None, "metrics_port": None, "admin_port": 0}
        super().__init__(Options(**ports, state_dir=folder, shutdown_delay_s=0), config, **parts)
        self.served = asyncio.Queue()
        self.reconciler.on_commit(lambda _: self.served.put_nowait(self._burst()))

    def _burst(self):
        reservations = [Sent(self.router, chat()).decision for _ in range(50)]
        return {
            reservation.endpoint.spec.labels.get("revision")
            for reservation in reservations
            if hasattr(reservation, "endpoint")
        }

    async def served_after(self, config):
        self.reload(config)
        while self.router.pools["chat"].settings != config.pools[0] or not self.served.empty():
            served = await self.served.get()
        return served


def started(folder, config, **parts):
    return observed.started(Watched(folder, config, **parts))


async def test_the_saved_state_is_in_force_for_the_first_request(tmp_path):
    (tmp_path / "rollout-chat.json").write_text(VERSION_1)
    async with started(tmp_path, config("v0", "v1", "v2", "v2", "v4", rollout=HELD)) as picker:
        assert await picker.served.get() == {"v1"}


@pytest.mark.parametrize("stable", ["v1", None])
async def test_a_reload_may_bring_the_rollout_and_its_canary_at_once(tmp_path, stable):
    async with started(tmp_path, config(stable)) as picker:
        assert await picker.served_after(config(stable, "a", "a", rollout=HELD)) == {stable}
        assert await picker.served_after(config(stable, "a", "a")) == {stable, "a"}


async def roll_back(picker):
    async with httpx.AsyncClient() as client:
        url = f"{picker.admin.url}api/rollouts/command"
        while (await client.post(url, json={"action": "rollback"})).status_code == 409:  # The canary has not begun.
            await asyncio.sleep(0.05)


async def test_a_rollback_outlasts_the_removal_of_the_rollout_unless_a_split_names_the_revision(tmp_path):
    async with started(tmp_path, config("v1", "v2", rollout=canary(manual(0), ALL, stable="v1"))) as picker:
        await roll_back(picker)
        assert await picker.served_after(config("v1", "v2", "v3")) == {"v1", "v3"}
    async with started(tmp_path, config("v1", "v2")) as picker:
        assert await picker.served.get() == {"v1"}
        assert await picker.served_after(config("v2")) == {"v2"}
        split = {"split": {"label": "revision", "weights": {"v2": 1}}}
        assert await picker.served_after(config("v1", "v2", traffic=split)) == {"v2"}


async def test_a_rollback_with_no_stable_endpoint_left_still_serves_and_says_so(tmp_path):
    async with started(tmp_path, config("v1", "v2", rollout=canary(manual(0), ALL, stable="v1"))) as picker:
        await roll_back(picker)
        assert await picker.served_after(config("v2", rollout=HELD)) == {"v2"}
        assert "v2 serves as a last resort" in picker.admin.notes["rollout"]("chat")


@pytest.mark.parametrize("text", ["rollout: [", "rollout: {grups: []}", "rolout: {}", "rollout: {}\nlimits: 3"])
async def test_a_picker_that_starts_with_a_bad_annotation_keeps_the_saved_weights(tmp_path, text):
    async def annotated_source(pool):
        specs = [EndpointSpec(endpoint.address, endpoint.labels) for endpoint in pool.endpoints]
        yield Listing(tuple(specs), KubeOverrides("models", Annotation(), text))

    (tmp_path / "rollout-chat.json").write_text(VERSION_1)
    async with started(tmp_path, config("v0", "v1", "v2", "v2", "v4"), source=annotated_source) as picker:
        assert await picker.served.get() == {"v1"}


async def test_the_state_moves_with_a_pool_whose_new_source_has_another_store(tmp_path):
    def store_of(pool):
        return FileStore(tmp_path / pool.app_protocol, pool.name)

    moved = config("v1", "a", "a", rollout=HELD, appProtocol="kubernetes.io/h2c")
    async with started(tmp_path, config("v1", rollout=HELD), open_rollout_store=store_of) as picker:
        await picker.served_after(moved)
    async with started(tmp_path, moved, open_rollout_store=store_of) as picker:
        assert await picker.served.get() == {"v1"}


async def test_prefillers_with_a_label_of_their_own_are_no_revision(tmp_path):
    apart = {"selector": [{"key": "revision", "operator": "NotIn", "values": ["prefill"]}]}
    async with started(tmp_path, config("v1", "prefill", rollout={}, traffic=apart)) as picker:
        assert await picker.served.get() == {"v1"}
        assert picker.admin.notes["rollout"]("chat") == "Stable, v1 has all traffic."


async def test_a_pool_that_starts_empty_takes_its_first_revision_as_stable(tmp_path):
    async with started(tmp_path, config(rollout=HELD)) as picker:
        assert await picker.served_after(config("v1", rollout=HELD)) == {"v1"}
        assert await picker.served_after(config("v1", "a", "a", rollout=HELD)) == {"v1"}


@pytest.mark.parametrize(
    ("saved", "revisions", "complaint"),
    [(None, ["v1", "v2"], "stableRevision"), ("{", ["v1"], "damaged"), ('{"version": 2}', ["v1"], "newer release")],
)
async def test_a_picker_that_cannot_know_the_state_does_not_start(tmp_path, saved, revisions, complaint):
    if saved:
        (tmp_path / "rollout-chat.json").write_text(saved)
    with pytest.raises(ConfigError, match=f"`rollout` of pool chat.*{complaint}"):
        await Watched(tmp_path, config(*revisions, rollout=HELD)).run()


async def test_with_no_usable_store_a_rollout_is_refused_by_name_and_a_split_still_works(tmp_path):
    (not_a_folder := tmp_path / "file").touch()
    with pytest.raises(ConfigError, match=r"`rollout` of pool chat.*--state-dir"):
        await Watched(not_a_folder, config("v1", rollout=HELD)).run()
    split = {"split": {"label": "revision", "weights": {"v2": 1}}}
    async with started(not_a_folder, config("v1", "v2", traffic=split)) as picker:
        assert await picker.served.get() == {"v2"}


async def test_a_reload_that_brings_a_rollout_with_no_store_keeps_the_revision_that_served(tmp_path):
    (not_a_folder := tmp_path / "file").touch()
    async with started(not_a_folder, config("v1")) as picker:
        assert await picker.served_after(config("v1", "a", "a", rollout={})) == {"v1"}
        while "--state-dir" not in picker.admin.notes["rollout"]("chat"):
            await asyncio.sleep(0.01)


@pytest.mark.parametrize(("weights", "serving"), [({"v1": 1, "v2": 0}, {"v1"}), (None, {"v1", "v2"})])
async def test_a_rollout_that_cannot_tell_the_stable_revision_moves_no_traffic(tmp_path, weights, serving):
    traffic = {"split": {"label": "revision", "weights": weights}} if weights else {}
    async with started(tmp_path, config("v1", "v2", "v2", traffic=traffic)) as picker:
        assert await picker.served_after(config("v1", "v2", "v2", "v3", rollout=HELD)) == serving


@pytest.mark.parametrize(
    ("command", "status", "complaint"),
    [
        ({"action": "explode"}, 400, "Not a rollout command"),
        ({"action": "pause", "pool": "other"}, 404, "one of those with a rollout: chat"),
        ({"action": "rollback"}, 409, "no rollout is under way"),
        ({"action": "promote", "force": "v9"}, 409, "no endpoint has the revision 'v9'"),
    ],
)
async def test_a_command_that_does_not_fit_is_refused_with_the_cause(tmp_path, command, status, complaint):
    async with started(tmp_path, config("v1", rollout=HELD)) as picker, httpx.AsyncClient() as client:
        response = await client.post(f"{picker.admin.url}api/rollouts/command", json=command)
        assert response.status_code == status
        assert complaint in response.text
