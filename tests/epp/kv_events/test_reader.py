"""The reader, over ZeroMQ sockets on loopback, before simulated servers that publish as vLLM does."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import httpx
import msgspec
import pytest
import zmq
from starlette.middleware import Middleware
from starlette.responses import JSONResponse

from epp.config.model import Config, PoolConfig
from epp.discovery.fleet import Fleet as Listed
from epp.discovery.fleet import ListedPool
from epp.kv_events.reader import KvEventsReader
from loadtest.engine.model import Profile
from loadtest.harness.ports import free_port
from loadtest.model_server.kv_publisher import encoded
from loadtest.model_server.server import ModelServer
from routing.config.schema import from_plain
from routing.kv_cache.events.changes import Cleared, Medium, Stored
from routing.model.endpoint import EndpointSpec
from routing.model.load import Load
from tests.support.observed import eventually
from tests.support.routing import OK, Fleet, chat, ranks_of, text
from tests.support.stack import chat_body

CACHE_TOKENS = 8192
LOOPBACK = "tcp://127.0.0.1"


def server(**options):
    return ModelServer(profile=Profile(kv_cache_tokens=CACHE_TOKENS), speed=1000, **{"kv_events": True} | options)


def words(name, size=8192):
    return text(name, size // 2).hex()


class Rig:
    def __init__(self, specs, client, kv_events, retry_s=0, replay_s=3600):
        self.fleet = Fleet(specs)
        self.reader = KvEventsReader(self.fleet.router, tick_s=0.01, retry_s=retry_s, replay_s=replay_s)
        self.endpoints = list(self.fleet.pool.endpoints.values())
        self.events = self.fleet.pool.cache.events
        self._client = client
        self.configure(kv_events)
        for endpoint in self.endpoints:
            self.fleet.pool.scraped(endpoint, Load(0, 0, kv_cache_tokens=CACHE_TOKENS))

    def configure(self, kv_events):
        pool = from_plain({"name": "chat", "endpoints": [], "kvEvents": kv_events}, PoolConfig)
        self.reader.commit(Listed(Config((pool,)), {"chat": ListedPool(pool, ())}))

    def batches(self, result="applied"):
        return self.reader.batches["chat", result]

    def held_bytes(self, prompt, endpoint=None):
        ticket = self.fleet.pool.ticket_for(chat(prompt.encode()), self.fleet.now)
        return self.fleet.pool.cache.held_bytes(endpoint or self.endpoints[0], ticket.blocks)

    async def bypass(self, prompt, headers=None):
        url = f"http://{self.endpoints[0].address}/v1/chat/completions"
        (await self._client.post(url, json=chat_body(prompt), headers=headers)).raise_for_status()

    async def ask(self, prompt):
        reservation = self.fleet.reservation(chat(prompt.encode()))
        before = self.batches()
        rank = {"x-data-parallel-rank": str(reservation.endpoint.rank or 0)}
        await self.bypass(prompt, {"x-session-id": reservation.stamp, **rank})
        await eventually(lambda: self.batches() > before)
        reservation.release(OK)
        return reservation.endpoint


@asynccontextmanager
async def following(*servers, specs=None, **kv_events):
    async with AsyncExitStack() as stack:
        for each in servers:
            await stack.enter_async_context(each.running())
        client = await stack.enter_async_context(httpx.AsyncClient(trust_env=False))
        rig = Rig(specs or [EndpointSpec(each.address) for each in servers], client, kv_events)
        async with reading(rig):
            yield rig


@asynccontextmanager
async def reading(rig):
    task = asyncio.create_task(rig.reader.run())
    try:
        yield
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


async def subscribed(rig, engine):
    await eventually(lambda: all(publisher.subscriptions for publisher in engine.publishers))
    await eventually(lambda: len(rig.events.trackers) == len(rig.endpoints))


async def assert_sees_an_eviction(rig, engine):
    await subscribed(rig, engine)
    await rig.ask(words("ours"))
    assert rig.held_bytes(words("ours")) == 8192
    await rig.bypass(words("theirs", 4 * CACHE_TOKENS - 4096))
    await eventually(lambda: 3500 < rig.held_bytes(words("ours")) < 4500)


def answering(pages):
    """Middleware that answers these paths itself, and has no /kv_event_sources unless that is one of them."""

    def wrap(app):
        async def answer(scope, receive, send):
            page = pages().get(scope["path"])
            if page is None and scope["path"] != "/kv_event_sources":
                await app(scope, receive, send)
            else:
                answer = page if isinstance(page, JSONResponse) else JSONResponse(page, 404 if page is None else 200)
                await answer(scope, receive, send)

        return answer

    return [Middleware(wrap)]


async def test_vllm_is_asked_for_its_port():
    async with following(engine := server()) as rig:
        await assert_sees_an_eviction(rig, engine)


async def test_sglang_is_asked_for_its_port():
    engine = server(middleware=answering(lambda: {"/server_info": {"kv_events": {"endpoint_port_base": port}}}))
    port = engine.publishers[0].port
    async with following(engine) as rig:
        await assert_sees_an_eviction(rig, engine)


@pytest.mark.parametrize(
    ("described", "cause"),
    [
        ({"dp_size": 2}, "ranks have a cache each"),
        ({"endpoint_host": "127.0.0.2"}, "it sends them to 'tcp://127.0.0.2"),
    ],
)
async def test_sglang_is_not_followed_where_its_port_would_mislead(described, cause):
    engine = server(middleware=answering(lambda: {"/server_info": {"kv_events": source}}))
    source = {"endpoint_port_base": engine.publishers[0].port, **described}
    async with following(engine) as rig:
        assert cause in await eventually(lambda: rig.reader.problem_of(rig.endpoints[0]))
        assert not rig.events.trackers


async def test_an_engine_that_fails_to_answer_is_asked_again():
    answers = iter([{"/kv_event_sources": JSONResponse({}, 503)}])
    engine = server(middleware=answering(lambda: next(answers, {"/kv_event_sources": {"0": source}})))
    source = engine.publishers[0].source
    async with following(engine) as rig:
        await assert_sees_an_eviction(rig, engine)


async def test_a_port_and_a_topic_can_be_given_for_an_engine_that_cannot_be_asked():
    engine = server(middleware=answering(dict))
    engine.publishers[0].topic = "kv@here"
    async with following(engine, port=engine.publishers[0].port, topic="kv@") as rig:
        await assert_sees_an_eviction(rig, engine)


async def test_engines_can_connect_to_the_picker_and_only_the_pools_own_are_heard():
    listen = f"127.0.0.1:{free_port()}"
    engine, stranger = server(), server()
    for each in engine, stranger:
        each.publishers[0].connect_to = listen
        each.publishers[0].topic = f"kv@{each.address}@demo"
    async with following(engine, stranger, specs=[EndpointSpec(engine.address)], listen=listen, topic="kv@") as rig:
        await eventually(lambda: stranger.publishers[0].subscriptions)
        stranger.publishers[0].add(Cleared())
        await assert_sees_an_eviction(rig, engine)
        await eventually(lambda: rig.batches() == engine.publishers[0].batches)


async def test_each_rank_has_its_own_events():
    engine = server(ranks=range(2))
    async with following(engine, specs=ranks_of([EndpointSpec(engine.address)], 2)) as rig:
        await subscribed(rig, engine)
        holder = await rig.ask(words("ours"))
        before = rig.batches()
        engine.engines[1 - holder.rank].cache.reset()
        await eventually(lambda: rig.batches() > before)
        assert rig.held_bytes(words("ours"), holder) == 8192
        engine.engines[holder.rank].cache.reset()
        await eventually(lambda: not rig.held_bytes(words("ours"), holder))


@pytest.mark.parametrize("can_replay", [True, False])
async def test_a_gap_is_replayed_or_else_leaves_the_estimate(can_replay):
    engine = server()
    [publisher] = engine.publishers
    async with following(engine, **{} if can_replay else {"port": publisher.port}) as rig:
        await subscribed(rig, engine)
        await rig.ask(words("ours"))
        publisher.drops_batches = True
        await rig.bypass(words("theirs", 4 * CACHE_TOKENS - 64))
        publisher.drops_batches = False
        await rig.ask(words("next"))
        await eventually(lambda: rig.batches() + rig.batches("lost") == publisher.batches)
        assert bool(rig.batches("lost")) is not can_replay
        assert rig.held_bytes(words("ours")) == (0 if can_replay else 8192)


async def test_a_restart_in_place_empties_the_cache():
    engine = server()
    async with following(specs=[EndpointSpec(engine.address)], port=engine.publishers[0].port) as rig:
        for name in "before", "after":
            async with engine.running():
                await subscribed(rig, engine)
                await rig.ask(words(name))
        assert (rig.held_bytes(words("before")), rig.held_bytes(words("after"))) == (0, 8192)


async def test_a_restart_with_smaller_blocks_is_followed_though_its_sequence_has_passed_the_old_one():
    async with bare_publishers("127.0.0.1") as (rig, [socket]):
        [endpoint] = rig.endpoints
        socket.send_multipart(frames(0, encoded([Stored(Medium.GPU, [1], None, 64)])))
        await eventually(rig.batches)
        socket.recv()
        rig.events.restarted(endpoint)
        await eventually(lambda: socket.poll(0) and socket.recv() == b"\x01")
        socket.send_multipart(frames(5, encoded([Stored(Medium.GPU, [2, 3], None, 16)])))
        await eventually(lambda: rig.batches() == 2)
        assert rig.events.trackers[endpoint].blocks == 2


async def test_an_engine_that_restarts_is_asked_again():
    engine = server()
    async with following(specs=[EndpointSpec(engine.address)]) as rig:
        async with engine.running():
            await subscribed(rig, engine)
        rig.fleet.pool.reached(rig.endpoints[0], False)
        engine.publishers[0].port = free_port()
        async with engine.running():
            rig.fleet.pool.reached(rig.endpoints[0], True)
            await assert_sees_an_eviction(rig, engine)


async def test_an_engine_cannot_send_the_picker_to_another_host():
    other = server(host="127.0.0.2")
    elsewhere = {"0": other.publishers[0].source}
    engine = server(middleware=answering(lambda: {"/kv_event_sources": elsewhere}))
    async with following(engine, other, specs=[EndpointSpec(engine.address)]) as rig:
        problem = await eventually(lambda: rig.reader.problem_of(rig.endpoints[0]))
        assert "it sends them to 'tcp://127.0.0.2" in problem
        assert (other.publishers[0].subscriptions, rig.fleet.reservation(chat(b"hello")).stamp) == (0, None)


async def test_engines_that_name_the_same_port_are_not_followed_until_one_has_gone():
    first = server()
    second = server(middleware=answering(lambda: {"/kv_event_sources": {"0": first.publishers[0].source}}))
    async with following(first, second) as rig:
        await eventually(lambda: all(map(rig.reader.problem_of, rig.endpoints)))
        assert not rig.events.trackers
        rig.fleet.update([rig.endpoints[0].spec])
        rig.configure({})
        await eventually(lambda: rig.endpoints[0] in rig.events.trackers)


async def test_an_engine_whose_events_never_come_is_reported_until_they_do():
    async with following(engine := server()) as rig:
        await subscribed(rig, engine)
        for number in range(5):
            rig.fleet.serve(chat(words(number).encode()))
            rig.fleet.advance(1)
        assert "none come" in await eventually(lambda: rig.reader.problem_of(rig.endpoints[0]))
        await eventually(lambda: engine.publishers[0].subscriptions > 1)
        await rig.ask(words("heard"))
        assert rig.reader.problem_of(rig.endpoints[0]) is None


async def test_a_reload_that_turns_events_off_ends_the_stamps():
    async with following(engine := server()) as rig:
        await subscribed(rig, engine)
        await rig.ask(words("ours"))
        rig.configure({"enabled": False})
        assert rig.fleet.reservation(chat(b"hello")).stamp is None
        assert rig.held_bytes(words("ours")) == 8192


@asynccontextmanager
async def bare_publishers(*hosts):
    """Sockets on one port of each host, to send any frames from."""
    port = free_port()
    with zmq.Context() as context:
        sockets = [context.socket(zmq.XPUB) for _ in hosts]
        try:
            for socket, host in zip(sockets, hosts, strict=True):
                socket.sndhwm = 0
                socket.xpub_verbose = True
                socket.bind(f"tcp://{host}:{port}")
            async with following(specs=[EndpointSpec(f"{host}:{port}") for host in hosts], port=port) as rig:
                await eventually(lambda: all(socket.poll(0) for socket in sockets))
                yield rig, sockets
        finally:
            context.destroy(linger=0)


def frames(sequence, payload):
    return [b"", sequence.to_bytes(8, "big"), payload]


async def test_duplicates_and_garbage_change_nothing():
    async with bare_publishers("127.0.0.1") as (rig, [socket]):
        socket.send_multipart(frames(7, cleared := encoded([Cleared()])))
        await eventually(rig.batches)
        rig.fleet.serve(chat(words("ours").encode()))
        for message in [b"one frame"], frames(7, cleared), frames(8, b"\xc1"), frames(8, encoded([])):
            socket.send_multipart(message)
        await eventually(lambda: rig.batches() == 2)
        assert (rig.batches("duplicate"), rig.batches("unreadable"), rig.held_bytes(words("ours"))) == (1, 1, 8192)


async def test_one_engines_flood_stops_neither_the_loop_nor_another_engines_events():
    flood = 3000
    async with bare_publishers("127.0.0.1", "127.0.0.2") as (rig, [flooding, quiet]):
        payload = encoded([Stored(Medium.GPU, [n], None, 16) for n in range(100)])
        for sequence in range(flood):
            flooding.send_multipart(frames(sequence, payload))
        await eventually(rig.batches)
        quiet.send_multipart(frames(0, msgspec.msgpack.encode([1.0, []])))
        await eventually(lambda: rig.events.is_heard(rig.endpoints[1]))
        assert rig.batches() < flood


async def test_a_replay_that_is_not_answered_holds_up_only_its_own_engine():
    listen = f"127.0.0.1:{free_port()}"
    specs = [EndpointSpec("127.0.0.1:8000"), EndpointSpec("127.0.0.2:8000")]

    def batch(sequence, spec):
        topic = f"kv@{spec.address}@demo".encode()
        return [topic, *frames(sequence, encoded([Stored(Medium.GPU, [sequence], None, 16)]))[1:]]

    with zmq.Context() as context, context.socket(zmq.XPUB) as sender, context.socket(zmq.ROUTER) as replayer:
        sender.linger = replayer.linger = 0
        sender.connect(f"tcp://{listen}")
        async with following(specs=specs, listen=listen, replayPort=replayer.bind_to_random_port(LOOPBACK)) as rig:
            await eventually(lambda: sender.poll(0) and len(rig.events.trackers) == 2)
            for message in batch(0, specs[0]), batch(2, specs[0]), batch(3, specs[0]), batch(0, specs[1]):
                sender.send_multipart(message)
            await eventually(lambda: rig.events.is_heard(rig.endpoints[1]) and replayer.poll(0))
            assert (rig.batches(), rig.batches("lost")) == (2, 0)
            asker, *_ = replayer.recv_multipart()
            replayer.send_multipart([asker, b"", *batch(1, specs[0])])
            await eventually(lambda: rig.batches() == 5)
            assert (rig.events.trackers[rig.endpoints[0]].blocks, rig.batches("lost")) == (4, 0)


async def test_an_engine_that_leaves_a_replay_unanswered_is_not_asked_again_at_once():
    with zmq.Context() as context, context.socket(zmq.XPUB) as sender, context.socket(zmq.ROUTER) as replayer:
        sender.linger = replayer.linger = 0
        ports = {"port": sender.bind_to_random_port(LOOPBACK), "replayPort": replayer.bind_to_random_port(LOOPBACK)}
        async with reading(rig := Rig([EndpointSpec("127.0.0.1:8000")], None, ports, retry_s=10, replay_s=0.1)):
            await eventually(lambda: sender.poll(0))
            for sequence in 0, 2, 4, 6:
                sender.send_multipart(frames(sequence, encoded([])))
            await eventually(lambda: rig.batches("lost") == 3)
        asked_from = [replayer.recv_multipart()[-1][-1] for _ in range(3) if replayer.poll(0)]
        assert set(asked_from) <= {1}


@pytest.mark.parametrize("in_a_pod", [False, True])
async def test_an_endpoint_keeps_its_event_port_without_its_hosts_lower_port(in_a_pod):
    specs = [EndpointSpec(f"127.0.0.1:800{n}", {}, *((f"pod-rank-{n}", "uid/0") if in_a_pod else ())) for n in (0, 1)]
    with zmq.Context() as context, context.socket(zmq.XPUB) as second:
        second.linger = 0
        port = second.bind_to_random_port(LOOPBACK) - 1
        rig = Rig(specs[in_a_pod:], None, {"port": port})
        rig.fleet.update(specs[1:])
        rig.configure({"port": port})
        async with reading(rig):
            await eventually(lambda: second.poll(0))


async def test_a_large_batch_is_applied_and_its_blocks_are_freed_a_part_at_a_time():
    blocks = 200_000
    async with bare_publishers("127.0.0.1") as (rig, [socket]):
        [endpoint] = rig.endpoints
        rig.fleet.pool.scraped(endpoint, Load(0, 0, kv_cache_tokens=blocks))
        socket.send_multipart(frames(0, encoded([Stored(Medium.GPU, list(range(2**62, 2**62 + blocks)), None, 1)])))
        seen = set()
        async with asyncio.timeout(60):
            while blocks not in seen:
                seen.add(rig.events.trackers[endpoint].blocks)
                await asyncio.sleep(0)
        assert seen > {0, blocks}
        rig.events.missed(endpoint)
        assert (rig.events.trackers[endpoint].blocks, len(rig.events.discarded)) == (0, blocks)
        await eventually(lambda: not rig.events.discarded)
