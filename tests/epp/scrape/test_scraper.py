import asyncio
import random
import ssl
from contextlib import asynccontextmanager, suppress
from itertools import pairwise

import pytest

from epp.config.model import Config, PoolConfig
from epp.discovery.fleet import Fleet, ListedPool
from epp.discovery.scrape.probe import Probe
from epp.discovery.scrape.scraper import Scraper
from epp.engines.metrics import ScrapeError
from epp.upstream import client
from epp.upstream.credentials import Credentials
from epp.upstream.server import Server
from loadtest.harness.ports import free_port
from loadtest.model_server.server import ModelServer
from routing.config.schema import from_plain
from routing.model.address import join_address
from routing.model.load import STALE_AFTER_S, Load
from tests.support.certificates import write_pair
from tests.support.exchange import Desk
from tests.support.observed import eventually, picker_of

PAGE = b"vllm:num_requests_waiting 3\nvllm:num_requests_running 4\n"
H2C = "kubernetes.io/h2c"


def answer(body=PAGE, status=200, headers=""):
    return f"HTTP/1.1 {status} X\r\ncontent-length: {len(body)}\r\n{headers}\r\n".encode() + body


GOOD = answer()


class Engine:
    """Gives `reply` to each HTTP/1.1 request. None: says nothing."""

    def __init__(self, reply):
        self.reply, self.requests, self.connections, self.open = reply, [], 0, 0

    async def serve(self, reader, writer):
        with suppress(asyncio.IncompleteReadError, OSError):
            request = await reader.readuntil(b"\r\n\r\n")
            if not request.startswith((b"GET /v1/models ", b"GET /kv_event_sources ")):  # Only scrapes are counted.
                await self._serve_scrapes(request, reader, writer)
        writer.close()

    async def _serve_scrapes(self, request, reader, writer):
        self.connections += 1
        self.open += 1
        try:
            while True:
                self.requests.append(request)
                writer.write(self.reply or b"")
                request = await reader.readuntil(b"\r\n\r\n")
        finally:
            self.open -= 1


@asynccontextmanager
async def engine(reply=GOOD, host="127.0.0.1", port=0, tls=None):
    served = Engine(reply)
    listener = await asyncio.start_server(served.serve, host, port, ssl=tls)
    served.port = listener.sockets[0].getsockname()[1]
    try:
        yield served
    finally:
        listener.close()


def pool(*ports, **metrics):
    return {"name": "chat", "endpoints": [f"127.0.0.1:{p}" for p in ports], "metrics": {"interval": 0.05, **metrics}}


async def read(serving_port, host="127.0.0.1", protocol="http", timeout_s=client.TIMEOUT_S, **metrics):
    server = Server(join_address(host, serving_port), "http", host, "", protocol, Credentials())
    probe = Probe(from_plain(pool(**metrics), PoolConfig), server, timeout_s)
    try:
        return await probe.read()
    finally:
        await probe.close()


def only_endpoint(picker):
    (endpoint,) = picker.router.pools["chat"].endpoints.values()
    return endpoint


def failures(picker):
    return picker.observability.scraper.failures["chat",]


async def test_scrapes_share_one_connection_which_closes_when_the_endpoint_leaves():
    async with engine() as server, picker_of(pool(server.port, path="/prometheus/metrics")) as picker:
        await eventually(lambda: len(server.requests) > 3)
        assert only_endpoint(picker).load == Load(3, 4)
        assert server.connections == 1
        assert server.requests[0].startswith(b"GET /prometheus/metrics HTTP/1.1")
        picker.reload(from_plain({"pools": [pool()]}, type(picker.config)))
        await eventually(lambda: server.open == 0)


async def test_an_endpoint_that_hangs_has_one_scrape_open_and_holds_up_no_other():
    async with engine(None) as hung, engine() as well, picker_of(pool(hung.port, well.port)):
        await eventually(lambda: len(well.requests) > 5 and hung.requests)
        assert hung.open <= 1


async def test_a_closed_port_sets_its_endpoint_aside_until_anything_listens_there():
    port = free_port()
    async with picker_of(pool(port)) as picker:
        await eventually(lambda: only_endpoint(picker).health.ejected)
        async with engine(b"not even HTTP\r\n\r\n", port=port):
            await eventually(lambda: not only_endpoint(picker).health.ejected)
        assert only_endpoint(picker).load is None


async def test_turning_scraping_off_brings_back_an_endpoint_that_it_had_set_aside():
    port = free_port()
    async with picker_of(pool(port)) as picker:
        await eventually(lambda: only_endpoint(picker).health.ejected)
        picker.reload(from_plain({"pools": [pool(port, enabled=False)]}, type(picker.config)))
        await eventually(lambda: not only_endpoint(picker).health.ejected)


async def test_a_wrong_metrics_port_is_logged_once_and_sets_nothing_aside(caplog):
    async with picker_of(pool(free_port(), port=free_port())) as picker:
        await eventually(lambda: failures(picker) > 3)
        assert not only_endpoint(picker).health.ejected
    assert caplog.text.count("the connection was refused") == 1


async def test_a_removed_pools_count_of_failures_goes_with_it():
    async with picker_of(pool(free_port())) as picker:
        counts = picker.observability.scraper.failures
        await eventually(lambda: counts["chat",])
        picker.reload(from_plain({"pools": [pool() | {"name": "other"}]}, type(picker.config)))
        await eventually(lambda: dict(counts) == {("other",): 0})


@pytest.mark.parametrize("protocol", ["http", H2C])
async def test_a_model_server_is_scraped_in_either_protocol(protocol):
    async with ModelServer().running() as server:
        assert (await read(int(server.address.rpartition(":")[2]), protocol=protocol)).kv_cache_tokens > 0


async def test_h2c_follows_the_pool_only_on_the_serving_port_and_can_be_set_apart():
    async with engine() as server:
        reading = asyncio.create_task(read(server.port, protocol=H2C))
        await eventually(lambda: server.requests)
        reading.cancel()
        assert server.requests[0].startswith(b"PRI * HTTP/2.0")
        assert await read(server.port, protocol=H2C, appProtocol="http") == Load(3, 4)
        assert await read(free_port(), protocol=H2C, port=server.port) == Load(3, 4)


async def test_an_ipv6_endpoint_is_scraped():
    async with engine(host="::1") as server:
        assert await read(server.port, "::1") == Load(3, 4)
        assert f"host: [::1]:{server.port}".encode() in server.requests[0].lower()


async def test_no_proxy_is_used_and_no_redirect_followed(monkeypatch):
    async with engine() as other:
        monkeypatch.setenv("ALL_PROXY", f"http://127.0.0.1:{other.port}")
        monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{other.port}")
        async with engine(answer(status=302, headers=f"location: http://127.0.0.1:{other.port}/\r\n")) as server:
            with pytest.raises(ScrapeError, match="302"):
                await read(server.port)
        assert other.connections == 0


async def test_the_lines_that_vllm_keeps_for_earlier_sets_of_adapters_do_not_count_against_the_limit():
    line = 'vllm:lora_requests_info{{max_lora="4",running_lora_adapters="{0:0>500}",waiting_lora_adapters=""}} {0}\n'
    lines = [line.format(number).encode() for number in range(12_000)]
    random.Random(0).shuffle(lines)
    page = b"".join([*lines[:5000], PAGE, *lines[5000:]])
    assert len(page) > 1.5 * client.MAX_ANSWER_BYTES
    async with engine(answer(page)) as server:
        load = await read(server.port, timeout_s=60)
    assert (load.queued_requests, load.running_requests, load.running_adapters) == (3, 4, {f"{11_999:0>500}"})


async def test_a_page_is_bounded_in_size_and_time():
    async with engine(answer(PAGE + b"#" * client.MAX_ANSWER_BYTES)) as huge:
        with pytest.raises(ScrapeError, match="larger than 4 MiB"):
            await read(huge.port)
    async with engine(GOOD[:-5]) as unfinished:
        with pytest.raises(ScrapeError, match="no whole answer"):
            await read(unfinished.port, timeout_s=0.1)


async def test_https_checks_the_server_unless_told_not_to_and_can_show_a_certificate(tmp_path):
    ours, theirs = write_pair(tmp_path / "picker"), write_pair(tmp_path / "engine")
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=ours / "tls.crt")
    tls.load_cert_chain(theirs / "tls.crt", theirs / "tls.key")
    tls.verify_mode = ssl.CERT_REQUIRED
    client = {"scheme": "https", "certFile": str(ours / "tls.crt"), "keyFile": str(ours / "tls.key")}
    async with engine(tls=tls) as server:
        assert await read(server.port, **client, caFile=str(theirs / "tls.crt")) == Load(3, 4)
        assert await read(server.port, **client, insecureSkipVerify=True) == Load(3, 4)
        with pytest.raises(ScrapeError, match="CERTIFICATE_VERIFY_FAILED"):
            await read(server.port, **client)
        with pytest.raises(ScrapeError):
            await read(server.port, scheme="https", insecureSkipVerify=True)
        with pytest.raises(ScrapeError, match=r"cannot load .*absent.pem"):
            await read(server.port, scheme="https", caFile=str(tmp_path / "absent.pem"))


async def paced(endpoints, busy, seconds=30):
    """Runs the scraper on the fleet's clock. Gives each endpoint's scrape times, in its order."""
    fleet = Desk(endpoints).fleet
    times = {}
    ended = asyncio.Event()
    hosts = [endpoint.host for endpoint in fleet.pool.endpoints.values()]

    class Instant:
        def __init__(self, config, server):
            self.host = server.host

        async def read(self):
            times.setdefault(self.host, []).append(fleet.now)
            return Load(0, int(self.host in hosts[:busy]))

        async def close(self): ...

    async def advance(delay_s):
        await asyncio.sleep(0)
        fleet.advance(delay_s)
        if fleet.now > end_s:
            ended.set()

    end_s = fleet.now + seconds
    config = from_plain({"pools": [{"name": "chat", "endpoints": []}]}, Config)
    scraper = Scraper(fleet.router, random.Random(1), Instant, advance)
    scraper.commit(Fleet(config, {"chat": ListedPool(config.pools[0], ())}))
    scraping = asyncio.create_task(scraper.run())
    await ended.wait()
    scraping.cancel()
    return [times[host] for host in hosts]


@pytest.mark.parametrize(
    ("endpoints", "busy", "most_per_s"), [(4, 0, 9), (100, 0, 28), (100, 100, 102), (1000, 0, 152), (1000, 1000, 152)]
)
async def test_scrapes_keep_within_their_budget_and_no_sample_goes_stale(endpoints, busy, most_per_s):
    times = await paced(endpoints, busy)
    assert sum(map(len, times)) / 30 <= most_per_s
    gaps = [later - earlier for each in times for earlier, later in pairwise(each)]
    assert max(gaps) < 0.8 * STALE_AFTER_S


async def test_a_busy_endpoint_among_idle_ones_is_scraped_at_the_full_rate():
    busy, idle, *_ = await paced(100, busy=1)
    assert len(busy) > 50
    assert len(idle) < 10


async def test_endpoints_that_joined_together_are_not_scraped_together_for_good():
    times = await paced(10, busy=10)
    assert len({each[0] for each in times}) == 1
    assert len({each[-1] for each in times}) > 2
    assert sum(map(len, times)) == pytest.approx(10 * 30 / 0.5, rel=0.05)
