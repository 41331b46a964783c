"""What real Envoy does with a picker's list and retry headers, and what it tells the picker of the attempts."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import httpx
import pytest

from epp.config.model import BodyLimits, Config
from epp.dataplane.extproc import headers as names
from epp.dataplane.extproc import replies
from epp.dataplane.extproc.chunks import REQUEST_BODY_REPLY, RESPONSE_BODY_REPLY, streamed_replies
from epp.dataplane.extproc.ext_proc_pb2 import ProcessingRequest
from epp.proxies import envoy_config, standalone
from loadtest.harness.ports import free_port
from routing.config.schema import from_plain
from tests.support.stack import H2C, chat_body, envoy_running, model_servers

CHAT = "/v1/chat/completions"
MAX_BODY_BYTES = int(BodyLimits().max_body_bytes)
RESEND = {names.RETRY_ON: "reset,retriable-status-codes", names.RETRIABLE_STATUS_CODES: "401,429,502,503"}


class ScriptedPicker:
    """Offers the same list for every request, with `headers`, and keeps what Envoy said with the last response."""

    def __init__(self, addresses):
        self.addresses = addresses
        self.headers = {}
        self.report = None

    def process(self, messages, _):
        body = bytearray()
        for message in map(ProcessingRequest.FromString, messages):
            kind = message.WhichOneof("request")
            if kind == "request_body":
                body += message.request_body.body
                if message.request_body.end_of_stream:
                    headers = {names.MAX_RETRIES: str(len(self.addresses) - 1), **self.headers}
                    yield replies.routed("request_headers", ",".join(self.addresses), list(headers.items()), [])
                    yield from streamed_replies(REQUEST_BODY_REPLY, bytes(body), last=True)
            elif kind == "response_headers":
                self.report = dict(message.metadata_context.filter_metadata[names.LB_NAMESPACE])
                self.report.update(message.attributes[envoy_config.EXT_PROC])
                yield replies.UNCHANGED[kind]
            elif kind == "response_body":
                piece = message.response_body
                yield from streamed_replies(RESPONSE_BODY_REPLY, piece.body, piece.end_of_stream)

    @contextmanager
    def serving(self):
        server = grpc.server(ThreadPoolExecutor(4), options=[("grpc.max_receive_message_length", -1)])
        methods = {"Process": grpc.stream_stream_rpc_method_handler(self.process)}
        service = grpc.method_handlers_generic_handler("envoy.service.ext_proc.v3.ExternalProcessor", methods)
        server.add_generic_rpc_handlers([service])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield envoy_config.picker_cluster(f"127.0.0.1:{port}")
        finally:
            server.stop(0)


def with_members(listener, to_picker, addresses, protocol):
    """As the gateway has it."""
    pool = envoy_config.pool_cluster("pool", protocol, addresses)
    routes = listener.route_config([envoy_config.forward(MAX_BODY_BYTES, cluster="pool")])
    return envoy_config.bootstrap(listener.serving({"route_config": routes}), [to_picker, pool])


def as_rendered(listener, to_picker, _, protocol):
    return standalone.bootstrap(listener, to_picker, None, protocol)


@pytest.fixture(
    scope="module",
    params=[(with_members, "http"), (with_members, H2C), (as_rendered, "http")],
    ids=["gateway", "gateway h2c", "rendered"],
)
def deployment(request):
    bootstrap, protocol = request.param
    listener = envoy_config.Listener("127.0.0.1", free_port())
    with model_servers(3) as servers:
        picker = ScriptedPicker([server.address for server in servers])
        with (
            picker.serving() as to_picker,
            envoy_running(bootstrap(listener, to_picker, sorted(picker.addresses), protocol), listener.port) as envoy,
            httpx.Client(base_url=f"http://127.0.0.1:{listener.port}", timeout=30) as client,
        ):
            yield client, picker, servers
            assert "script" not in envoy.output  # Envoy logs a fault in Lua, and goes on.


@pytest.fixture
def client(deployment):
    return deployment[0]


@pytest.fixture
def picker(deployment):
    deployment[1].headers = RESEND
    return deployment[1]


@pytest.fixture
def servers(deployment):
    for server in deployment[2]:
        server.fail(None)
        server.received.clear()
    return deployment[2]


@pytest.mark.parametrize(
    ("fault", "status"),
    [("reset", None), ("busy", 503), ("rate_limited", 429), ("unauthorized", 401)],
)
def test_each_kind_of_retry_walks_the_list_and_is_reported(client, picker, servers, fault, status):
    *failing, last = servers
    for server in failing:
        server.fail(fault)
    response = client.post(CHAT, json=chat_body(stream=True))
    assert (response.headers["x-served-by"], response.text[-8:]) == (last.address, "[DONE]\n\n")
    assert [len(server.received) for server in servers] == [1, 1, 1]
    assert not [name for server in servers for name in server.received[0].headers if name.startswith("x-envoy")]
    assert (picker.report[names.SERVED], picker.report["response.code_details"]) == (last.address, "via_upstream")
    statuses = ",".join(f"{server.address}={status}" for server in failing) if status else None
    assert picker.report.get(names.ERROR_STATUSES) == statuses


@pytest.mark.parametrize("fault", ["reset", "busy"])
def test_the_route_alone_resends_nothing_that_reached_a_server_whatever_the_client_asks(client, picker, servers, fault):
    picker.headers = {}
    servers[0].fail(fault)
    assert client.post(CHAT, json=chat_body(stream=True), headers=RESEND).status_code in (502, 503)
    assert [len(server.received) for server in servers] == [1, 0, 0]


def test_the_picker_can_tell_envoys_503_from_a_servers(client, picker, servers):
    for fault, details in ("busy", "via_upstream"), ("reset", "upstream_reset_before_response_started"):
        for server in servers:
            server.fail(fault)
        assert client.post(CHAT, json=chat_body()).status_code == 503
        assert picker.report["response.code_details"].startswith(details)
        assert picker.report[names.SERVED] == servers[-1].address


def test_a_stream_is_passed_on_from_its_first_token_and_never_resent_after_it(client, picker, servers):
    servers[0].fail("stall")
    with client.stream("POST", CHAT, json=chat_body(stream=True), timeout=10) as response:
        assert next(response.iter_raw()).startswith(b"data: ")
    with client.stream("POST", CHAT, json=chat_body(stream=True)) as response:
        servers[0].start()
        with pytest.raises(httpx.TransportError):
            response.read()
    assert not servers[1].received


@pytest.mark.parametrize("size", [2**20 + 1, MAX_BODY_BYTES])
def test_a_body_of_any_allowed_size_is_resent_whole(client, picker, servers, size):
    servers[0].fail("reset")
    servers[1].fail("busy")
    body = b'{"prompt":"a"}'.ljust(size)
    assert client.post("/v1/completions", content=body).status_code == 200
    assert [server.received[0].body == body for server in servers] == [True] * 3


def test_a_large_reply_that_comes_all_at_once_is_not_cut():
    reply = b"x" * 2**24

    class Flood(BaseHTTPRequestHandler):
        def do_POST(self):
            while self.rfile.readline() != b"0\r\n":
                pass
            self.rfile.readline()
            self.wfile.write(b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n" + reply)

    listener = envoy_config.Listener("127.0.0.1", free_port())
    config = from_plain({"pools": [{"name": "a", "endpoints": []}], "limits": {"maxBodyBytes": "1k"}}, Config)
    with HTTPServer(("127.0.0.1", 0), Flood) as server, ThreadPoolExecutor() as threads:
        server.timeout = 30
        picker = ScriptedPicker([f"127.0.0.1:{port}" for port in (server.server_port, free_port())])
        with (
            picker.serving() as to_picker,
            envoy_running(standalone.bootstrap(listener, to_picker, config, None), listener.port),
        ):
            for _ in range(3):
                threads.submit(server.handle_request)
                response = httpx.post(f"http://127.0.0.1:{listener.port}{CHAT}", content=b"{}", timeout=30)
                assert (response.status_code, len(response.content)) == (200, len(reply))


def test_a_retry_goes_nowhere_once_the_endpoints_that_were_offered_have_left_the_cluster():
    listener = envoy_config.Listener("127.0.0.1", free_port())
    with model_servers(3) as (first, removed, never_offered):
        first.fail("busy")
        picker = ScriptedPicker([first.address, removed.address])
        picker.headers = RESEND
        members = [first.address, never_offered.address]
        with (
            picker.serving() as to_picker,
            envoy_running(with_members(listener, to_picker, members, "http"), listener.port),
        ):
            responses = [httpx.post(f"http://127.0.0.1:{listener.port}{CHAT}", json=chat_body()) for _ in range(4)]
    assert [response.status_code for response in responses] == [503] * 4
    assert (len(first.received), len(never_offered.received)) == (4, 0)
