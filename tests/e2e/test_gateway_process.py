"""How `epp gateway` and `epp demo` start, listen and stop."""

import asyncio
import json
import re
import resource
import shlex
import shutil
import signal
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import openai
import psutil
import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from epp.common.errors import ConfigError
from epp.config.options import Options
from epp.gateway.envoy_process import EnvoyProcess
from loadtest.harness.ports import free_port
from tests.support.certificates import write_pair
from tests.support.processes import EPP, running, until
from tests.support.stack import H2C, chat_body, gateway, model_servers, pool_of, stops_with_no_failed_request


@pytest.fixture
def server():
    with model_servers() as [server]:
        yield server


def family_of(front):
    return psutil.Process(front.picker.pid).children(recursive=True)


def envoy_of(front):
    return next(process for process in family_of(front) if process.name() == "envoy")


def folder_of(front):
    arguments = envoy_of(front).cmdline()
    return Path(arguments[arguments.index("--config-path") + 1]).parent


def tls_flags(folder):
    return ["--tls-cert", folder / "tls.crt", "--tls-key", folder / "tls.key"]


def chat_over_tls(front, folder, http2=False):
    """Trusts only the certificate that is in `folder` now."""
    with httpx.Client(verify=ssl.create_default_context(cafile=folder / "tls.crt"), http2=http2) as client:
        return client.post(f"https://localhost:{front.port}/v1/chat/completions", json=chat_body())


def have_ended(processes):
    def has_ended(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(has_ended, processes))


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL], ids=repr)
def test_nothing_is_left_behind(server, stop_signal):
    with gateway(pool_of([server])) as front:
        family, folder = family_of(front), folder_of(front)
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


def test_sigterm_closes_the_port_and_fails_no_request(server):
    with gateway(pool_of([server]), flags=["--shutdown-delay=100ms"]) as front:
        stops_with_no_failed_request(front.picker, server, "127.0.0.1", front.port)


def test_health_fails_while_requests_are_still_served_during_the_shutdown_delay(server):
    with gateway(pool_of([server]), flags=["--shutdown-delay=5m"]) as front:
        assert front.client.get("/health?from=balancer").json() == {}
        front.picker.terminate()
        until(lambda: front.client.get("/health?from=balancer").status_code == 503)
        assert front.client.get("/health").json()["error"]["code"] == "shutting_down"
        assert front.chat().status_code == 200
        front.picker.kill()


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


def test_it_serves_tls_and_takes_up_a_renewed_certificate_unless_envoy_rejects_it(server, tmp_path):
    first = write_pair(tmp_path / "first")
    served = shutil.copytree(first, tmp_path / "served")
    with gateway(pool_of([server]), flags=tls_flags(served)) as front:
        response = chat_over_tls(front, first, http2=True)
        assert (response.status_code, response.http_version) == (200, "HTTP/2")
        write_pair(served, named=False)
        until(lambda: "neither subject CN nor SAN" in front.picker.output)
        assert chat_over_tls(front, first).status_code == 200
        write_pair(served)
        assert until(lambda: chat_over_tls(front, served)).status_code == 200
        assert front.picker.output.count("neither subject CN nor SAN") < 5


def test_changes_and_a_clean_stop_need_no_temporary_folder(tmp_path):
    write_pair(tmp_path)
    with model_servers(2) as (old, new), gateway(pool_of([old]), flags=tls_flags(tmp_path)) as front:
        shutil.rmtree(folder_of(front).parent)
        write_pair(tmp_path)
        front.configure(pool_of([new], "renamed"))
        front.picker.until(lambda: chat_over_tls(front, tmp_path).headers.get("x-served-by") == new.address)

        new.fail("hang")
        with ThreadPoolExecutor() as threads:
            pending = threads.submit(chat_over_tls, front, tmp_path)
            until(lambda: new.open_requests)
            front.picker.terminate()
            until(lambda: not front.is_listening())
            new.fail(None)
            assert pending.result().status_code == 200
        assert (front.picker.wait(30), "Traceback" in front.picker.output) == (0, False)


def test_envoy_watches_no_file_however_many_pools_there_are(server, tmp_path):
    write_pair(tmp_path)
    unused = [{"name": f"p{n}", "models": [f"m{n}"], "endpoints": [server.address]} for n in range(200)]
    pools = [pool | {"metrics": {"enabled": False}} for pool in unused]
    with gateway(*pools, pool_of([server]), flags=tls_flags(tmp_path)) as front:
        assert chat_over_tls(front, tmp_path).status_code == 200
        assert not [fd for fd in Path(f"/proc/{envoy_of(front).pid}/fd").iterdir() if "inotify" in str(fd.resolve())]


def test_every_unix_socket_is_in_a_folder_that_only_its_user_can_enter(server):
    with gateway(pool_of([server])) as front:
        processes = psutil.Process(front.picker.pid), envoy_of(front)
        paths = {Path(c.laddr) for process in processes for c in process.net_connections("unix") if c.laddr}
        assert paths == {folder_of(front) / "admin", folder_of(front) / "xds"}
        assert folder_of(front).stat().st_mode & 0o777 == 0o700


def test_a_certificate_that_only_envoy_rejects_stops_the_start(server, tmp_path):
    write_pair(tmp_path, named=False)
    flags = [*tls_flags(tmp_path), "--port", free_port()]
    flags += ["--admin-port", free_port(), "--metrics-port", free_port()]
    with running([*EPP, "gateway", "--endpoint", server.address, *flags]) as process:
        assert process.wait(30) == 1
        assert re.search("neither subject CN nor SAN.*epp: Envoy rejected", process.output, re.DOTALL)


def test_so_does_a_pools_certificate_that_only_envoy_rejects(server, tmp_path):
    write_pair(tmp_path, ec.generate_private_key(ec.SECP256K1()))
    upstream = {"scheme": "https", "certFile": "tls.crt", "keyFile": "tls.key"}
    (file := tmp_path / "epp.yaml").write_text(json.dumps({"pools": [pool_of([server], upstream=upstream)]}))
    ports = ["--port", free_port(), "--admin-port", free_port(), "--metrics-port", free_port()]
    with running([*EPP, "gateway", "--config-file", file, *ports]) as process:
        assert process.wait(30) == 1
        assert "epp: Envoy rejected a pool's settings" in process.output


async def test_a_long_line_in_envoys_log_ends_nothing(tmp_path):
    """Envoy may quote a whole resource, with its certificates."""
    (program := tmp_path / "envoy").write_text("#!/bin/sh\nprintf '%0200000d\\nlast words\\n' 0 >&2; exit 3\n")
    program.chmod(0o700)
    with pytest.raises(ConfigError, match=r"status 3\. 0{1,2000} last words$"):
        await EnvoyProcess(program).run({"static_resources": {"clusters": []}})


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
