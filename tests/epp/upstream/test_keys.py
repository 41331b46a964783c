"""Who is handed a pool's key, and which servers it is for. The test plays the proxy's part."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress

import pytest

from epp.config.model import Config
from epp.config.options import Options
from epp.picker import Picker
from loadtest.harness.ports import free_port
from routing.config.schema import from_plain
from tests.support import extproc
from tests.support.exchange import Call
from tests.support.observed import ANY_PORTS, eventually, started
from tests.support.picker_client import exchange, plain_channel


@pytest.fixture
def pool(tmp_path):
    def pool(name, key=None, scheme="http", **upstream):
        if key:
            (tmp_path / f"{key}.key").write_text(key)
            upstream["apiKeyFile"] = str(tmp_path / f"{key}.key")
        endpoints = [f"{scheme}://127.0.0.1:{free_port()}"]
        unscraped = {"metrics": {"enabled": False}}
        return {"name": name, "models": [name], "endpoints": endpoints, "upstream": upstream, **unscraped}

    return pool


def config_of(*pools):
    return from_plain({"pools": pools}, Config)


def running(*pools, **options):
    return started(Picker(Options(**ANY_PORTS, **options), config_of(*pools)))


def request(headers=None, **proxy):
    return extproc.request_headers(headers=headers, **proxy), extproc.request_body(extproc.chat_body(model="a"))


def routed(picker, headers=None, own_envoy=True):
    call = Call(picker.open_exchange)
    [reply, *_] = call.say(*request(headers, own_envoy=own_envoy))
    call.exchange.close()
    return reply


def keys_for_envoy(reply):
    return {address: server.get("authorization") for address, server in reply.metadata["epp.upstream"].items()}


@pytest.mark.parametrize(
    ("scheme", "other_key", "sent"),
    [("http", "one", "Bearer one"), ("http", "two", None), ("http", None, None), ("https", "one", None)],
)
async def test_another_proxy_gets_a_key_only_if_it_cannot_go_astray(pool, scheme, other_key, sent, caplog):
    async with running(pool("a", "one", scheme), pool("b", other_key)) as picker:
        theirs = {"authorization": "Bearer theirs", "x-api-key": "theirs", "x-epp-envoy": "1"}  # A claim is no proof.
        replies = [routed(picker, theirs, own_envoy=False) for _ in range(2)]
    assert replies[0].headers.get("authorization") == sent
    assert replies[0].removed == (["x-api-key"] if sent else ["authorization", "x-api-key"])
    assert "epp.upstream" not in replies[0].metadata
    assert caplog.text.count("must add that itself") == (0 if sent else 1)


@pytest.mark.parametrize(("headers", "own_envoy"), [({}, False), ({}, True), ({"x-epp-token": "é"}, True)])
async def test_the_gateway_hands_keys_to_its_own_envoy_alone(pool, headers, own_envoy):
    async with running(pool("a", "engine-secret"), gateway=True, envoy_token="random") as picker:
        assert b"engine-secret" not in bytes(routed(picker, headers, own_envoy).message)
        reply = routed(picker, {"x-epp-token": "random"})
    assert keys_for_envoy(reply) == {reply.destination: "Bearer engine-secret"}
    assert "x-epp-token" in reply.removed


async def test_a_key_that_a_client_brings_for_one_pool_does_not_fall_back_with_it(pool):
    theirs = {"authorization": "Bearer for-a", "x-api-key": "for-a"}
    first = pool("a") | {"fallbackTo": [{"pool": "b", "model": "b"}]}
    async with running(first, pool("b")) as picker:
        assert routed(picker, theirs).removed == []
        picker.reload(config_of(first | {"endpoints": []}, pool("b")))
        await eventually(lambda: not picker.router.pools["a"].endpoints)
        assert routed(picker, theirs).removed == ["authorization", "x-api-key"]


@pytest.mark.parametrize(("asked_for", "is_withheld"), [("a", True), ("b", False)])
async def test_nor_does_it_follow_a_stored_response_to_the_pool_that_it_fell_back_to(pool, asked_for, is_withheld):
    def headers(path, end=False):
        return extproc.request_headers(path, {"authorization": f"Bearer for-{asked_for}"}, end)

    def create(**fields):
        return headers("/v1/responses"), extproc.request_body(json.dumps({"input": "hello", **fields}).encode())

    first = pool("a") | {"endpoints": [], "fallbackTo": [{"pool": "b", "model": "b"}]}
    async with running(first, spare := pool("b")) as picker:
        response = extproc.response_headers(200, "application/json"), extproc.response_body(b'{"id":"resp_1"}', True)
        Call(picker.open_exchange).say(*create(model=asked_for), *response)
        later = [[headers("/v1/responses/resp_1", end=True)], [headers("/v1/responses/resp_1/cancel", end=True)]]
        later += [create(previous_response_id="resp_1", **model) for model in ({}, {"model": "b"})]
        replies = [Call(picker.open_exchange).say(*messages)[0] for messages in later]
    assert {f"http://{reply.destination}" for reply in replies} == set(spare["endpoints"])
    assert ["authorization" in reply.removed for reply in replies] == [is_withheld] * 4


async def test_a_request_that_waited_in_a_renamed_pool_has_the_pools_key_and_not_its_own(pool):
    secured = pool("a", "engine-secret")
    async with running(secured | {"endpoints": [], "queue": {"emptyPoolTimeout": "1m"}}) as picker:
        call = Call(picker.open_exchange)
        assert not call.say(*request({"authorization": "Bearer theirs"}, own_envoy=True))
        picker.reload(config_of(secured | {"name": "renamed"}))
        await eventually(lambda: call.replies)
        call.exchange.close()
    reply = call.replies[0]
    assert "authorization" in reply.removed
    assert keys_for_envoy(reply) == {reply.destination: "Bearer engine-secret"}


QUOTED_KEY = "sk-0123456789/abcdefghij"


@pytest.mark.parametrize("status", [400, 403, 500])
@pytest.mark.parametrize("mode", [extproc.DUPLEX, extproc.Mode.STREAMED])
async def test_an_error_that_quotes_the_key_has_it_masked_however_it_is_cut(pool, tmp_path, status, mode):
    (tmp_path / "key").write_text(QUOTED_KEY)
    error = b'{"error": "Bearer sk-0123456789/abcdefghij, or sk-0123456789\\/abcdefghij, may not"}'
    masked = b'{"error": "Bearer ************************, or sk-**********\\/**********, may not"}'
    headers = extproc.response_headers(status, "application/json", {"www-authenticate": f"Bad {QUOTED_KEY}"})
    async with running(pool("a", apiKeyFile=str(tmp_path / "key"))) as picker:
        for cut in range(1, len(error), 5):
            call = Call(picker.open_exchange)
            assert "accept-encoding" in call.say(*request({"accept-encoding": "gzip"}, response_mode=mode))[0].removed
            assert call.say(headers)[0].headers["www-authenticate"] == "Bad " + "*" * len(QUOTED_KEY)
            shown = b""
            for piece, last in (error[:cut], False), (error[cut:], True):
                replies = call.say(extproc.response_body(piece, last))
                shown += b"".join(piece if reply.body is None else reply.body for reply in replies)
            assert shown == masked


async def test_a_key_of_digits_leaves_an_errors_length_alone(pool):
    async with running(pool("a", "123")) as picker:
        error = extproc.response_headers(400, "application/json", {"content-length": "123"})
        assert "content-length" not in Call(picker.open_exchange).say(*request(), error)[-1].headers


@pytest.mark.parametrize(("mode", "headers"), [(extproc.Mode.NONE, {}), (extproc.DUPLEX, {"content-encoding": "gzip"})])
async def test_a_403_that_the_picker_cannot_read_is_replaced(pool, mode, headers):
    async with running(pool("a", "engine-secret")) as picker:
        call = Call(picker.open_exchange)
        reply = call.say(*request(response_mode=mode), extproc.response_headers(403, "application/json", headers))[-1]
    assert (reply.status, reply.error["code"]) == (403, "upstream_key_refused")


async def test_a_capture_has_the_masked_error(pool, tmp_path):
    capture = {"directory": str(tmp_path), "modelPod": {"enabled": True}}
    config = from_plain({"pools": [pool("a", "engine-secret")], "dataCapture": capture}, Config)
    async with started(Picker(Options(**ANY_PORTS), config)) as picker:
        error = extproc.response_headers(403, "application/json"), extproc.response_body(b'"Not engine-secret"', True)
        Call(picker.open_exchange).say(*request(), *error)
    [file] = (tmp_path / "pod").rglob("*.jsonl")
    assert json.loads(file.read_text())["captureData"]["endpointOutput"]["data"] == '"Not *************"'


@asynccontextmanager
async def relayed(port, source):
    """Gives a port whose connections go on to `port` from the address `source`."""

    async def copy(reader, writer):
        with suppress(ConnectionError):
            while data := await reader.read(2**16):
                writer.write(data)
        writer.close()

    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port, local_addr=(source, 0))
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    listener = await asyncio.start_server(relay, "127.0.0.1", 0)
    try:
        yield listener.sockets[0].getsockname()[1]
    finally:
        listener.close()


@pytest.mark.parametrize("transport", ["h2", "grpcio"])
@pytest.mark.parametrize(
    ("source", "allowed", "is_handed"),
    [("127.0.0.1", False, True), ("127.0.0.6", False, False), ("127.0.0.6", True, True)],
)
async def test_a_proxy_elsewhere_gets_no_key_unless_that_is_allowed(pool, transport, source, allowed, is_handed):
    def first_replies(port):
        with plain_channel(port) as channel:
            for own_envoy in False, True:
                with exchange(channel, *request(own_envoy=own_envoy)) as (_, replies):
                    yield next(replies)

    async with (
        running(pool("a", "engine-secret", keyToRemoteProxies=allowed), transport=transport) as picker,
        relayed(picker.server.port, source) as port,
    ):
        replies = await asyncio.to_thread(list, first_replies(port))
    assert [b"engine-secret" in bytes(reply.message) for reply in replies] == [is_handed] * 2


async def test_a_reload_that_names_other_servers_and_another_key_never_mixes_them(pool, tmp_path, caplog):
    old, new = pool("a", "old"), pool("a", "new")
    old_address, new_address = (each["endpoints"][0].removeprefix("http://") for each in (old, new))
    (tmp_path / "new.key").unlink()
    async with running(old) as picker:
        picker.reload(config_of(new | {"models": ["a", "reloaded"]}))
        await eventually(lambda: "reloaded" in picker.router.pools["a"].settings.models)
        assert keys_for_envoy(routed(picker)) == {old_address: "Bearer old"}
        await eventually(lambda: "new.key: No such file" in caplog.text)
        (tmp_path / "new.key").write_text("new")
        await eventually(lambda: new_address in picker.router.pools["a"].endpoints)
        assert keys_for_envoy(routed(picker)) == {new_address: "Bearer new"}

        picker.reload(config_of({"name": "a", "endpointsFile": str(tmp_path / "absent"), "upstream": old["upstream"]}))
        await eventually(lambda: not picker.router.pools["a"].settings.models)
        assert keys_for_envoy(routed(picker)) == {new_address: "Bearer new"}
