"""The picker as a process, behind real Envoy with 64 KiB stream windows."""

import json
import random
import signal
import threading
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from epp.proxies import standalone
from tests.support.processes import until
from tests.support.stack import stack

BLOCK = random.Random(1).randbytes(2**20)
pytestmark = pytest.mark.parametrize("transport", ["h2", "grpcio"])


class Firehose(BaseHTTPRequestHandler):
    """Answers with as many blocks as the path says, as fast as they are taken."""

    def do_POST(self):
        blocks = int(self.path.strip("/"))
        self.send_response(200)
        self.send_header("content-length", blocks * len(BLOCK))
        self.end_headers()
        for _ in range(blocks):
            self.wfile.write(BLOCK)
            self.server.blocks_sent += 1

    def do_GET(self):
        self.send_error(404)

    def log_message(self, *_):
        pass


@contextmanager
def behind_envoy(transport):
    with ThreadingHTTPServer(("127.0.0.1", 0), Firehose) as server:
        server.blocks_sent = 0
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        pool = {"name": "main", "endpoints": [f"127.0.0.1:{server.server_port}"]}
        try:
            with stack(pool, flags=["--transport", transport]) as front:
                assert front.client.post("/1").content == BLOCK
                yield front, server
        finally:
            server.shutdown()


def stalled(server):
    before = server.blocks_sent
    time.sleep(0.5)
    return server.blocks_sent == before


def test_a_slow_reader_stalls_its_model_server_and_not_the_picker(transport):
    with behind_envoy(transport) as (front, server):
        picker, blocks = psutil.Process(front.picker.pid), 150
        before = picker.memory_info().rss
        with front.client.stream("POST", f"/{blocks}") as slow:
            until(lambda: stalled(server))
            assert server.blocks_sent < blocks
            assert picker.memory_info().rss - before < 16 * 2**20
            assert front.client.post("/1").content == BLOCK
            assert slow.read() == BLOCK * blocks


def test_sigterm_lets_an_open_response_finish(transport):
    with behind_envoy(transport) as (front, server):
        with front.client.stream("POST", "/100") as response:
            until(lambda: stalled(server))
            front.picker.send_signal(signal.SIGTERM)
            front.picker.until(lambda: "with 1 streams open" in front.picker.output)
            assert response.read() == BLOCK * 100
        assert front.picker.wait(30) == 0


def test_envoys_own_answer_to_a_stalled_upload_reaches_the_client_whole(transport, monkeypatch):
    def impatient(*arguments, bootstrap=standalone.bootstrap):
        return json.loads(json.dumps(bootstrap(*arguments)).replace('"3600s"', '"1s"'))

    monkeypatch.setattr(standalone, "bootstrap", impatient)
    with behind_envoy(transport) as (front, _), closing(HTTPConnection("127.0.0.1", front.port, timeout=20)) as client:
        client.request("POST", "/1", b"{", {"content-length": "100"})
        response = client.getresponse()
        assert (response.status, json.load(response)["error"]["code"]) == (408, "request_timeout")
