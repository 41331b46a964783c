"""grpc.health.v1. `liveness` depends on nothing; every other name that charts and proxies probe means readiness."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from google.protobuf.message import DecodeError, Message
from grpc_health.v1 import health_pb2
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from epp.dataplane.stream import Stream
from epp.dataplane.transport.calls import CallError, Methods, Status

EXT_PROC = "envoy.service.ext_proc.v3.ExternalProcessor"
_LISTED = ("liveness", "readiness", "inference-extension", EXT_PROC)


def health_methods(is_ready: Callable[[], bool]) -> Methods:
    def status(name: str) -> HealthCheckResponse:
        return HealthCheckResponse(status="SERVING" if name == "liveness" or is_ready() else "NOT_SERVING")

    def check(request: bytes) -> Message:
        try:
            return status(HealthCheckRequest.FromString(request).service)
        except DecodeError:
            raise CallError(Status.INVALID_ARGUMENT, "the message is not a HealthCheckRequest") from None

    def list_all(_request: bytes) -> Message:
        statuses = {name: status(name) for name in _LISTED}
        return health_pb2.HealthListResponse(statuses=statuses)  # type: ignore[attr-defined, no-any-return]  # old stubs

    return {
        "/grpc.health.v1.Health/Check": partial(_Unary, check),
        "/grpc.health.v1.Health/List": partial(_Unary, list_all),
    }


@dataclass(slots=True)
class _Unary:
    answer: Callable[[bytes], Message]
    stream: Stream

    def receive(self, message: bytes) -> None:
        self.stream.send(self.answer(message).SerializeToString())
        self.stream.finish()

    def close(self) -> None:
        pass
