"""How `epp gateway` and `epp demo` start, listen and stop."""

import asyncio
import re
import resource
import shlex
import signal
import socket
import ssl
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import openai
import psutil
import pytest

from epp.config.options import Options
from loadtest.harness.ports import free_port
from tests.support.certificates import write_pair
from tests.support.processes import EPP, running, until
from tests.support.stack import H2C, chat_body, gateway, model_servers, pool_of


@pytest.fixture
def server():
    with model_servers() as [server]:
        yield server


def family_of(front):
    return psutil.Process(front.picker.pid).children(recursive=True)


def envoy_of(front):
    return next(process for process in family_of(front) if process.name() == "envoy")


def have_ended(processes):
    def has_ended(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(has_ended, processes))


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL], ids=repr)
def test_nothing_is_left_behind(server, stop_signal):
    with gateway(pool_of([server])) as front:
        family, arguments = family_of(front), envoy_of(front).cmdline()
        folder = Path(arguments[arguments.index("--config-path") + 1]).parent
        assert folder.stat().st_mode & 0o777 == 0o700
        front.picker.send_signal(stop_signal)
        front.picker.wait(30)
        until(lambda: have_ended(family) and not folder.exists())
        assert "Traceback" not in front.picker.output


def test_the_gateway_ends_when_envoy_does(server):
    with gateway(pool_of([server])) as front:
        family = family_of(front)
        envoy_of(front).kill()
        assert front.picker.wait(30) == 1
        assert "epp: Envoy ended with status -9." in front.picker.output
        until(lambda: have_ended(family))


def test_sigterm_closes_the_port_and_lets_a_stream_finish(server):
    with gateway(pool_of([server])) as front:
        server.fail("stall")
        with front.client.stream("POST", "/v1/chat/completions", json=chat_body(stream=True)) as response:
            front.picker.terminate()
            until(lambda: not front.is_listening())
            server.fail(None)
            assert response.read().endswith(b"data: [DONE]\n\n")
        assert front.picker.wait(30) == 0


def test_every_port_is_on_loopback(server):
    with gateway(pool_of([server])) as front:
        sockets = [c for p in (psutil.Process(front.picker.pid), envoy_of(front)) for c in p.net_connections()]
        hosts = [c.laddr.ip.removeprefix("::ffff:") for c in sockets if c.status == psutil.CONN_LISTEN]
        assert hosts == ["127.0.0.1"] * 4  # Ext-proc, admin, metrics and the public port.


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--host", "0.0.0.0"], "pass --allow-anonymous"),
        (["--host", "everywhere"], "is not an IP address"),
        (["--endpoint", "8001"], "epp: --endpoint: '8001' is not an address"),
        (["--port", "{busy}", "--shutdown-timeout", "5m"], "another with --port"),
        (["--port", "0", "--admin-port", "{busy}"], "another with --admin-port"),
        (["--tls-cert", __file__], "give both"),
        (["--tls-cert", __file__, "--tls-key", __file__], "are not a PEM certificate"),
        (["--envoy", __file__], "is not a program"),
    ],
)
def test_it_refuses_to_start_and_says_why(server, flags, complaint):
    flags = [flag.format(busy=server.port) for flag in flags]
    with running([*EPP, "gateway", "--endpoint", server.address, *flags]) as process:
        assert process.wait(30) == 1
        assert complaint in process.output
        assert "Traceback" not in process.output


def test_it_serves_tls_and_takes_up_a_renewed_certificate(server, tmp_path):
    def asked():
        trust = ssl.create_default_context(cafile=tmp_path / "tls.crt")
        with httpx.Client(verify=trust, http2=True) as client:
            return client.post(f"https://localhost:{front.port}/v1/chat/completions", json=chat_body())

    write_pair(tmp_path)
    with gateway(
        pool_of([server]), flags=["--tls-cert", tmp_path / "tls.crt", "--tls-key", tmp_path / "tls.key"]
    ) as front:
        response = asked()
        assert (response.status_code, response.http_version) == (200, "HTTP/2")
        write_pair(tmp_path)
        assert until(asked).status_code == 200


def test_a_certificate_that_only_envoy_rejects_stops_the_start(server, tmp_path):
    write_pair(tmp_path, named=False)
    flags = ["--tls-cert", tmp_path / "tls.crt", "--tls-key", tmp_path / "tls.key", "--port", free_port()]
    flags += ["--admin-port", free_port(), "--metrics-port", free_port()]
    with running([*EPP, "gateway", "--endpoint", server.address, *flags]) as process:
        assert process.wait(30) == 1
        assert re.search("neither subject CN nor SAN.*epp: Envoy rejected", process.output, re.DOTALL)


@pytest.mark.parametrize(("trusted", "destinations"), [(0, 1), (1, 2)])
def test_a_forwarded_address_counts_only_behind_a_trusted_proxy(trusted, destinations):
    by_address = {"algorithm": "ConsistentHash", "consistentHash": {"type": "SourceIP"}}
    with (
        model_servers(2) as servers,
        gateway(pool_of(servers, traffic=by_address), flags=["--trusted-proxies", trusted]) as front,
    ):
        responses = [front.chat(f"{n}", headers={"x-forwarded-for": f"192.0.2.{n}"}) for n in range(30)]
        assert len({response.headers["x-served-by"] for response in responses}) == destinations


def test_all_paths_are_forwarded_when_asked(server):
    with gateway(pool_of([server]), flags=["--all-paths"]) as front:
        assert front.client.get("/version").json() == {"version": "0.32.0"}


async def test_two_thousand_streams_are_held_at_once():
    async def begun(model):
        async with connecting:
            reader, writer = await asyncio.open_connection("127.0.0.1", front.port)
            body = f'{{"model":"{model}","prompt":"a","max_tokens":2,"stream":true}}'
            head = f"POST /v1/completions HTTP/1.1\r\nhost: a\r\nconnection: close\r\ncontent-length: {len(body)}"
            writer.write(f"{head}\r\n\r\n{body}".encode())
            assert await reader.readline() == b"HTTP/1.1 200 OK\r\n"
            return reader, writer

    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 8192), most_files))
    connecting = asyncio.Semaphore(50)
    with model_servers(models=["a"]) as [a], model_servers(models=["b"]) as [b]:
        simple = {"traffic": {"algorithm": "RoundRobin"}}
        with gateway(
            pool_of([a], "a", models=["a"], **simple), pool_of([b], "b", models=["b"], appProtocol=H2C, **simple)
        ) as front:
            a.fail("stall")
            b.fail("stall")
            streams = await asyncio.gather(*map(begun, "a" * 1200 + "b" * 800))
            assert [pool["in_flight"] for pool in front.admin("status")["pools"]] == [1200, 800]
            a.fail(None)
            b.fail(None)
            for reader, writer in streams:
                assert b"data: [DONE]" in await reader.read()
                writer.close()
            until(lambda: [pool["in_flight"] for pool in front.admin("status")["pools"]] == [0, 0])


def test_the_demo_does_what_it_says_though_its_usual_side_ports_are_taken():
    with ExitStack() as held:
        for port in Options().admin_port, Options().metrics_port:
            with suppress(OSError):
                held.enter_context(socket.create_server(("127.0.0.1", port)))
        demo = held.enter_context(running([*EPP, "demo", "--port", "0"]))
        curl = demo.until(lambda: re.search(r"curl (\S+)/chat/completions .*\n.* -d (.*)", demo.output))
        for _ in range(2):
            assert httpx.post(f"{curl[1]}/chat/completions", content=shlex.split(curl[2])[0]).text.endswith(
                "[DONE]\n\n"
            )
        line = demo.until(lambda: re.search(r"-> (server-\d): a new prompt.*\n(\S+) -> \1: it holds 100%", demo.output))

        explain = re.search(r"`epp (explain .*) ID`", demo.output)[1].split()
        assert line[1] in subprocess.run([*EPP, *explain, line[2]], capture_output=True, text=True).stdout
        assert "text/html" in httpx.get(re.search(r"Live page +(\S+)", demo.output)[1]).headers["content-type"]
        with openai.OpenAI(base_url=curl[1], api_key="none") as client:
            chunks = client.chat.completions.create(**chat_body(), stream=True)
            assert "".join(chunk.choices[0].delta.content for chunk in chunks) == " the fox and owl"


def test_the_demo_can_send_its_own_traffic():
    with running([*EPP, "demo", "--traffic", "--port=0", "--admin-port=0", "--metrics-port=0"]) as demo:
        demo.until(lambda: re.search(r"it holds 9\d%", demo.output))
        demo.terminate()
        assert (demo.wait(30), re.findall(r'Traceback|"level": "error".*', demo.output)) == (0, [])
