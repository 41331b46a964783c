import json
from types import SimpleNamespace

import pytest

from epp.rollouts import runner
from epp.state.file_store import FileStore
from epp.state.store import StoreError
from routing.model.outcome import Outcome
from routing.rollout import state_machine as rollout
from tests.support.rollouts import ALL, analysed, canary
from tests.support.routing import Fleet, endpoints

BOTH = endpoints(1, revision="v1") + endpoints(1, 1, revision="v2")


class Flaky(FileStore):
    away = False

    async def load(self):
        self.check()
        return await super().load()

    async def save(self, content, replaces):
        self.check()
        return await super().save(content, replaces)

    def check(self):
        if self.away:
            raise StoreError("it is away")


class Replica(Fleet):
    def __init__(self, folder, settings, clock):
        super().__init__(BOTH, rollout=settings)
        self.store = Flaky(folder, "chat")
        self.runner = runner.Runner(
            "chat", self.pool.settings.rollout, self.store, BOTH[:1], clock=clock, wall_clock=clock
        )
        self.runner.attach(self.pool)
        self.runner.expect(self.pool.settings.rollout, BOTH)
        self.router.observers.append(self.runner.measures)

    @property
    def share(self):
        return self.pool.members.split.weights.get("v2", 0)

    def traffic(self, canary_status, count=100):
        for _ in range(count):
            reservation = self.reservation()
            reservation.release(Outcome(canary_status if reservation.record.side == "v2" else 200, True))


@pytest.fixture
def world(tmp_path):
    world = SimpleNamespace(now=1000.0, replicas=[], file=tmp_path / "rollout-chat.json")

    async def wait(seconds):
        for _ in range(seconds):
            world.now += 1
            for replica in world.replicas:
                replica.now = world.now
                await replica.runner.tick()

    async def start(*steps):
        world.replicas.append(replica := Replica(tmp_path, canary(*steps), lambda: world.now))
        replica.scrape(1)
        await wait(1)
        return replica

    world.wait, world.start = wait, start
    return world


async def test_each_interval_is_judged_once_however_many_replicas_there_are(world):
    replicas = [await world.start(analysed(50, failureLimit=3), ALL) for _ in range(3)]
    for failed_checks in 1, 2:
        for replica in replicas:
            replica.traffic(500)
        await world.wait(11)
        assert [replica.runner.state.run.failed_checks for replica in replicas] == [failed_checks] * 3


async def test_an_idle_replica_leaves_the_sample_to_one_with_traffic(world):
    idle, busy = [await world.start(analysed(50, onInconclusive="Rollback"), ALL) for _ in range(2)]
    busy.traffic(200)
    await world.wait(13)
    assert idle.share == busy.share == 100


async def test_requests_add_up_over_inconclusive_samples(world):
    replica = await world.start(analysed(100))
    for _ in range(4):
        assert replica.runner.state.stable == "v1"
        replica.traffic(200, count=5)
        await world.wait(12)
    assert replica.runner.state.stable == "v2"


async def test_requests_before_the_initial_delay_are_not_judged(world):
    replica = await world.start(analysed(50, initialDelay=30), ALL)
    replica.traffic(500)
    await world.wait(31)
    replica.traffic(200)
    await world.wait(11)
    assert replica.runner.state.stable == "v2"


async def test_with_the_store_away_a_canary_gains_nothing(world):
    replica = await world.start(analysed(50), ALL)
    replica.store.away = True
    replica.traffic(200)
    await world.wait(30)
    assert replica.share == 50
    assert "it is away" in replica.runner.problem


async def test_with_the_store_away_a_bad_canary_is_still_rolled_back_and_the_others_learn_later(world):
    cut_off, other = [await world.start(analysed(50), ALL) for _ in range(2)]
    cut_off.store.away = True
    cut_off.traffic(500)
    await world.wait(15)
    assert (cut_off.share, other.share) == (0, 50)
    cut_off.store.away = False
    await world.wait(1)
    assert (cut_off.share, other.share) == (0, 0)


async def test_a_store_that_lost_its_content_is_given_the_rollback_again(world):
    first = await world.start(analysed(50), ALL)
    await first.runner.change(lambda state: rollout.roll_back(state, "asked"))
    world.file.unlink()
    world.replicas.clear()
    newcomer = await world.start(analysed(50), ALL)
    world.replicas.insert(0, first)
    await world.wait(1)
    assert (first.share, newcomer.share) == (0, 0)


async def test_a_file_damaged_meanwhile_is_reported_and_left_alone(world):
    replica = await world.start(analysed(50), ALL)
    world.file.write_text("{")
    await world.wait(15)
    assert "damaged" in replica.runner.problem
    assert (world.file.read_text(), replica.share) == ("{", 50)


async def test_an_endpoint_that_refuses_connections_is_no_capacity(world, tmp_path):
    world.replicas.append(replica := Replica(tmp_path, {}, lambda: world.now))
    await world.wait(2)
    replica.pool.reached(replica.endpoint(1), False)
    await world.wait(30)
    assert replica.share == 0
    replica.scrape(1)
    await world.wait(1)
    assert replica.share == 100


def relist(replica, specs):
    replica.runner.expect(replica.pool.settings.rollout, specs)
    replica.update(specs)


@pytest.mark.parametrize("lists", [BOTH[:1], BOTH[:1] + endpoints(1, 2, revision="older")], ids=["nothing", "another"])
async def test_a_replica_that_has_not_listed_the_canary_leaves_it_to_the_others_for_a_while(world, tmp_path, lists):
    await world.start(step := analysed(50), ALL)
    world.replicas[:] = [late := Replica(tmp_path, canary(step, ALL), lambda: world.now)]
    relist(late, lists)
    await world.wait(60)
    assert late.runner.state.run.revision == "v2"
    await world.wait(int(runner.LISTING_LAG_S))
    assert not late.runner.state.run or late.runner.state.run.revision != "v2"


async def test_a_prefiller_does_not_keep_a_canary_with_no_working_decoder_going(world):
    replica = await world.start(analysed(50), ALL)
    replica.update(BOTH + endpoints(1, 2, revision="v2", **{"llm-d.ai/role": "prefill"}), traffic={"prefill": {}})
    replica.pool.reached(replica.endpoint(1), False)
    await world.wait(15)
    assert replica.runner.state.rolled_back == ("v2",)


async def test_a_state_left_in_a_store_does_not_undo_what_came_after(world, tmp_path):
    replica = await world.start(analysed(50), ALL)
    await replica.runner.use(FileStore(tmp_path / "other", "chat"))
    await replica.runner.change(lambda state: rollout.make_stable(state, "v2"))
    await replica.runner.use(FileStore(tmp_path, "chat"))
    assert replica.runner.state.stable == json.loads(world.file.read_text())["state"]["stable"] == "v2"
