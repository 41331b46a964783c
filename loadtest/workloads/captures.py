"""A gateway's capture as traffic. It keeps the times, lengths, shared prefixes and turns, and none of the text."""

from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from epp.common.errors import ConfigError
from epp.dataplane.bodies.apis import Api
from epp.dataplane.bodies.request_reader import read_body
from epp.telemetry.capture.prompt_hashes import as_prompt
from epp.telemetry.capture.reader import Captured, read_capture
from epp.telemetry.capture.records import Access
from loadtest.workloads.model import Turn, follow_up
from loadtest.workloads.prompts import BYTES_PER_TOKEN, Transcript
from loadtest.workloads.recording import Recording, Served
from routing.model.prompt import bytes_in
from routing.model.request import Request

UNKNOWN_OUTPUT_TOKENS = 200
# A request that was refused for what it is would get no endpoint's time on any fleet. One refused for load would.
_INVALID = set(range(400, 429)) - {408}


class Replay(NamedTuple):
    arrivals: list[tuple[float, Turn]]
    recording: Recording


class _Prompted(NamedTuple):
    arrived_at_s: float
    request: Request
    access: Access | None


def read_replay(path: Path) -> Replay:
    prompted = [
        _Prompted(captured.arrived_at_s, request, captured.access)
        for captured in read_capture(path)
        if (request := _request_of(captured)).prompt.size_bytes
    ]
    if not prompted:
        raise ConfigError(f"{path}: none of the captured requests has a prompt.")
    history = _History(_bytes_per_token(prompted))
    arrivals = []
    for at_s, request, access in prompted:
        guessed = min(UNKNOWN_OUTPUT_TOKENS, request.max_output_tokens or UNKNOWN_OUTPUT_TOKENS)
        output_tokens = (access and access.output_tokens) or guessed
        arrivals.append((at_s, history.turn(request, output_tokens, access.session if access else None)))
    accesses = [access for _, _, access in prompted if access]
    served = [_served(access) for _, _, access in prompted]
    return Replay(arrivals, Recording(served, _most_endpoints_in_use(accesses), _caveats(accesses)))


def _request_of(captured: Captured) -> Request:
    access = captured.access
    if captured.body is not None:
        return read_body(Request(), Api.CHAT, captured.body)  # The prompts of all APIs are read alike.
    if access and access.prompt and access.status not in _INVALID:
        return Request(model=access.model, prompt=as_prompt(access.prompt))
    return Request()


def _bytes_per_token(prompted: list[_Prompted]) -> float:
    """One ratio for all, so that a shared prefix has the same length in every prompt."""
    size_bytes = 0
    tokens = 0
    for _, request, access in prompted:
        if access and access.input_tokens:
            size_bytes += request.prompt.size_bytes
            tokens += access.input_tokens
    return size_bytes / tokens if tokens else BYTES_PER_TOKEN


def _served(access: Access | None) -> Served:
    if access and access.complete and access.status == 200:
        return Served(access.first_token_seconds, access.total_seconds)
    return Served(None, None)


def _most_endpoints_in_use(accesses: list[Access]) -> int:
    """Pods come and go, so an endpoint counts only from its first request to the end of its last."""
    firsts: dict[str, float] = {}
    lasts: dict[str, float] = {}
    for access in accesses:
        if access.endpoint:
            at_s = access.time.timestamp()
            firsts.setdefault(access.endpoint, at_s)
            lasts[access.endpoint] = max(lasts.get(access.endpoint, at_s), at_s + (access.total_seconds or 0))
    changes = sorted([*((at_s, 1) for at_s in firsts.values()), *((at_s, -1) for at_s in lasts.values())])
    return max(accumulate(change for _, change in changes), default=0)


def _caveats(accesses: list[Access]) -> list[str]:
    caveats = []
    if len(keys := {access.prompt.key_id if access.prompt else None for access in accesses}) > 1:
        caveats.append(
            f"the capture's prompts were hashed with {len(keys)} keys, as after a restart or by replicas with no "
            "`store`. Prompts under different keys share nothing in the replay, which lowers its cache hits."
        )
    if len(pools := sorted({access.pool for access in accesses if access.pool})) > 1:
        caveats.append(f"the capture has the pools {', '.join(pools)}, and the replay sends all of it to one.")
    return caveats


class _History:
    """Builds each transcript on the earlier one with which its prompt shares most."""

    def __init__(self, bytes_per_token: float) -> None:
        self._bytes_per_token = bytes_per_token
        self._by_block: dict[int, Transcript] = {}
        self._by_turn_key: dict[tuple[str, int | None], Turn] = {}

    def turn(self, request: Request, output_tokens: int, session: str | None) -> Turn:
        prompt, name = request.prompt, (request.model, request.prompt.turn_key)
        blocks, tokens = prompt.blocks_for(request.model), self._tokens(prompt.size_bytes)
        known = sum(block in self._by_block for block in blocks)
        shared = self._by_block[blocks[known - 1]].first(self._tokens(bytes_in(known))) if known else Transcript()
        previous = self._by_turn_key.get((request.model, prompt.previous_turn_key))
        if repeated := self._by_turn_key.get(name):
            transcript = repeated.transcript
        elif previous and previous.transcript.tokens >= shared.tokens:
            transcript = follow_up(previous.transcript, name, previous.output_tokens, tokens)
        else:
            transcript = shared.then(name, tokens - shared.tokens)
        self._by_block.update(dict.fromkeys(blocks[known:], transcript))
        turn = self._by_turn_key[name] = Turn(transcript, output_tokens, session=session)
        return turn

    def _tokens(self, size_bytes: int) -> int:
        return max(1, round(size_bytes / self._bytes_per_token))
