"""h2's part of a connection: the preface, settings, pings and HPACK. No other module touches its state.

h2 is never told of streams. Its state machine and events for one cost more than all the rest of a small request, and
it scans every open stream for each new one.
"""

import re
from typing import NamedTuple

from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.events import PingAckReceived
from h2.exceptions import ProtocolError
from h2.settings import SettingCodes, Settings
from hpack import HPACKError, OversizedHeaderListError

from epp.dataplane.transport.calls import MAX_HEADER_BYTES, STREAM_WINDOW_BYTES
from epp.dataplane.transport.http2.frames import MAX_31_BITS, BrokenConnectionError

_SETTINGS: dict[SettingCodes, int] = {
    # Envoy overshoots a lower figure in bursts. `PortLimits.max_streams` is enforced instead, stream by stream.
    SettingCodes.MAX_CONCURRENT_STREAMS: MAX_31_BITS,
    SettingCodes.INITIAL_WINDOW_SIZE: STREAM_WINDOW_BYTES,
    SettingCodes.MAX_HEADER_LIST_SIZE: MAX_HEADER_BYTES,
}
_REMEMBERED_BLOCKS = 8
_TIMEOUT = re.compile("([0-9]{1,8})([HMSmun])")
_UNIT_S = {"H": 3600, "M": 60, "S": 1, "m": 1e-3, "u": 1e-6, "n": 1e-9}


class Call(NamedTuple):
    path: str
    is_grpc: bool
    encoding: str
    timeout_s: float | None  # Envoy sends none, whatever its `grpc_service.timeout`.

    @classmethod
    def of(cls, headers: dict[str, str]) -> "Call":
        timeout = _TIMEOUT.fullmatch(headers.get("grpc-timeout", ""))
        return cls(
            path=headers.get(":path", ""),
            is_grpc=headers.get("content-type", "").startswith("application/grpc"),
            encoding=headers.get("grpc-encoding", ""),
            timeout_s=int(timeout[1]) * _UNIT_S[timeout[2]] if timeout else None,
        )


class Session:
    def __init__(self) -> None:
        self._h2 = H2Connection(H2Configuration(client_side=False))
        self._h2.local_settings = Settings(client=False, initial_values=_SETTINGS)
        self._h2.decoder.max_header_list_size = MAX_HEADER_BYTES
        self._h2.initiate_connection()
        self._calls: dict[bytes, Call] = {}

    @property
    def peer_stream_window(self) -> int:
        return self._h2.remote_settings.initial_window_size

    def receive_preface(self, data: bytes) -> None:
        try:
            self._h2.receive_data(data)
        except ProtocolError as cause:
            raise BrokenConnectionError(
                "it began with something else. The proxy must use HTTP/2, with TLS only if --secure-serving is on"
            ) from cause

    def receive(self, data: bytes) -> list[bytes]:
        """Takes SETTINGS and PING. Gives the payloads of our pings that were answered."""
        try:
            events = self._h2.receive_data(data)
        except ProtocolError as cause:
            raise BrokenConnectionError(str(cause), cause.error_code) from cause
        return [event.ping_data for event in events if isinstance(event, PingAckReceived)]

    def output(self) -> bytes:
        return self._h2.data_to_send()

    def read_call(self, block: bytes) -> Call | None:
        """None if the headers are too large, after which no later block can be read.

        A proxy opens every stream with the same bytes, so decoded blocks are cached until the HPACK table changes.
        """
        if call := self._calls.get(block):
            return call
        if len(block) > MAX_HEADER_BYTES:
            return None
        table = self._table()
        try:
            headers = self._h2.decoder.decode(block, raw=True)
        except OversizedHeaderListError:
            return None
        except HPACKError as cause:
            raise BrokenConnectionError("a header block is not valid HPACK", ErrorCodes.COMPRESSION_ERROR) from cause
        call = Call.of({str(name, "latin-1"): str(value, "latin-1") for name, value in headers})
        if self._table() == table and len(self._calls) < _REMEMBERED_BLOCKS:
            self._calls[block] = call
        else:
            self._calls.clear()
        return call

    def _table(self) -> object:
        table = self._h2.decoder.header_table
        return table.maxsize, list(table.dynamic_entries)
