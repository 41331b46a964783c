"""Sends one turn straight to a picker, playing both the proxy and a model server with no prefill time."""

import queue
import time
from collections.abc import Callable, Iterator

import gevent
import grpc
from envoy_data_plane.envoy.config.core.v3 import HeaderMap, HeaderValue
from envoy_data_plane.envoy.extensions.filters.http.ext_proc.v3 import ProcessingModeBodySendMode
from envoy_data_plane.envoy.service.ext_proc.v3 import (
    HeaderMutation,
    HttpBody,
    HttpHeaders,
    ProcessingRequest,
    ProcessingResponse,
    ProtocolConfiguration,
)

from epp.common.errors import ConfigError
from loadtest.load.chat_client import chat_body, refused, turn_headers
from loadtest.load.plan import Plan
from loadtest.report.scoring import Record
from loadtest.workloads.model import Turn
from loadtest.workloads.sdk import Failure

TOKEN_INTERVAL_S = 0.02
PROBE_TIMEOUT_S = 5
_BODY_PIECE_BYTES = 2**16
_DUPLEX = ProcessingModeBodySendMode(ProcessingModeBodySendMode.FULL_DUPLEX_STREAMED)


def _headers(pairs: dict[str, str]) -> HttpHeaders:
    values = [HeaderValue(key=name, raw_value=value.encode()) for name, value in pairs.items()]
    return HttpHeaders(headers=HeaderMap(headers=values))


_OK = bytes(ProcessingRequest(response_headers=_headers({":status": "200", "content-type": "text/event-stream"})))
_TOKEN = bytes(ProcessingRequest(response_body=HttpBody(body=b'data: {"choices":[{"delta":{"content":" the"}}]}\n\n')))
_END = bytes(ProcessingRequest(response_body=HttpBody(body=b"data: [DONE]\n\n", end_of_stream=True)))


class ExtProcClient:
    def __init__(self, url: str, plan: Plan, salt: int) -> None:
        self._channel = grpc.insecure_channel(url.removeprefix("grpc://").rstrip("/"), [("grpc.enable_http_proxy", 0)])
        self._plan = plan
        self._sdk = plan.traffic().client
        self._salt = salt
        self._process: grpc.StreamStreamMultiCallable[bytes, bytes] = self._channel.stream_stream(
            "/envoy.service.ext_proc.v3.ExternalProcessor/Process"
        )
        try:  # A picker ends a stream that carries no request at once, and without an error.
            list(self._process(iter(()), timeout=PROBE_TIMEOUT_S))
        except grpc.RpcError as cause:
            self.close()
            raise ConfigError(
                f"no picker answers at {url}: gRPC {cause.code().name}. "
                "Give the --grpc-port of one that runs with --secure-serving=false."
            ) from None

    def send(self, turn: Turn, record: Record, clock: Callable[[], float]) -> Failure | None:
        """One attempt."""
        outbox: queue.Queue[bytes | None] = queue.Queue()
        replies = self._process(iter(outbox.get, None))
        status = None
        try:
            with gevent.Timeout(self._sdk.timeout_s if self._sdk else None, TimeoutError):
                if failure := self._ask(turn, outbox.put, replies, record):
                    return failure
            status = 200
            self._answer(turn, outbox.put, replies, record, clock)
        except TimeoutError:
            assert self._sdk
            return Failure(self._sdk.timeout_error)
        except grpc.RpcError as cause:
            return Failure(f"gRPC {cause.code().name}", status)
        except StopIteration:
            return Failure("the stream ended early", status)
        finally:
            outbox.put(None)
            replies.cancel()
        return None

    def close(self) -> None:
        self._channel.close()

    def _ask(
        self, turn: Turn, send: Callable[[bytes], None], replies: Iterator[bytes], record: Record
    ) -> Failure | None:
        body = chat_body(turn, self._plan.model or "model", self._salt, self._plan.hide_lengths)
        headers = {":method": "POST", ":path": "/v1/chat/completions"}
        headers |= turn_headers(turn, record, self._plan, self._sdk, self._salt)
        modes = ProtocolConfiguration(request_body_mode=_DUPLEX, response_body_mode=_DUPLEX)
        send(bytes(ProcessingRequest(request_headers=_headers(headers), protocol_config=modes)))
        for start in range(0, len(body), _BODY_PIECE_BYTES):
            end = start + _BODY_PIECE_BYTES
            send(bytes(ProcessingRequest(request_body=HttpBody(body=body[start:end], end_of_stream=end >= len(body)))))
        while True:
            reply = ProcessingResponse.parse(next(replies))
            if local_reply := reply.immediate_response:
                status = int(local_reply.status.code) if local_reply.status else 0
                return refused(status, _headers_in(local_reply.headers), local_reply.body)
            if destinations := _headers_set(reply).get("x-gateway-destination-endpoint"):
                record.endpoint = destinations.partition(",")[0]
            if _ends_body(reply):
                return None if record.endpoint else Failure("the picker named no endpoint")

    def _answer(
        self,
        turn: Turn,
        send: Callable[[bytes], None],
        replies: Iterator[bytes],
        record: Record,
        clock: Callable[[], float],
    ) -> None:
        send(_OK)
        record.side = _headers_set(ProcessingResponse.parse(next(replies))).get("x-epp-side")
        for number in range(turn.output_tokens):
            if record.first_token_s is not None:
                time.sleep(max(0, record.first_token_s + number * TOKEN_INTERVAL_S - clock()))
            send(_TOKEN)
            next(replies)  # Left unparsed: that would cost far more than the picker spends on it.
            record.first_token_s = record.first_token_s or clock()
            record.output_tokens += 1
        send(_END)
        next(replies)


def _headers_set(reply: ProcessingResponse) -> dict[str, str]:
    part = reply.request_headers or reply.response_headers
    return _headers_in(part.response.header_mutation if part and part.response else None)


def _headers_in(mutation: HeaderMutation | None) -> dict[str, str]:
    headers = [option.header for option in mutation.set_headers if option.header] if mutation else []
    return {header.key: header.raw_value.decode(errors="replace") or header.value for header in headers}


def _ends_body(reply: ProcessingResponse) -> bool:
    part = reply.request_body
    mutation = part.response.body_mutation if part and part.response else None
    return bool(mutation and mutation.streamed_response and mutation.streamed_response.end_of_stream)
