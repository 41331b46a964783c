"""A gateway's capture as traffic. It keeps the times, lengths, shared prefixes and turns, and none of the text."""

from pathlib import Path

from epp.common.errors import ConfigError
from epp.dataplane.bodies.apis import Api
from epp.dataplane.bodies.request_reader import read_body
from epp.telemetry.capture.reader import read_capture
from loadtest.workloads.model import Turn, follow_up
from loadtest.workloads.prompts import BYTES_PER_TOKEN, Transcript
from routing.model.prompt import bytes_in
from routing.model.request import Request

UNKNOWN_OUTPUT_TOKENS = 200


def captured_arrivals(path: Path) -> list[tuple[float, Turn]]:
    prompted = []
    for captured in read_capture(path):
        read_body(request := Request(), Api.CHAT, captured.body)  # The prompts of all APIs are read alike.
        if request.prompt.size_bytes:
            prompted.append((captured.arrived_at_s, request, captured.access))
    if not prompted:
        raise ConfigError(f"{path}: none of the captured requests has a prompt.")
    counted = [
        (r.prompt.size_bytes, access.input_tokens) for _, r, access in prompted if access and access.input_tokens
    ]
    # One ratio for all, so that a shared prefix has the same length in every prompt.
    history = _History(sum(size for size, _ in counted) / sum(n for _, n in counted) if counted else BYTES_PER_TOKEN)
    arrivals = []
    for at_s, request, access in prompted:
        guessed = min(UNKNOWN_OUTPUT_TOKENS, request.max_output_tokens or UNKNOWN_OUTPUT_TOKENS)
        output_tokens = (access and access.output_tokens) or guessed
        arrivals.append((at_s, history.turn(request, output_tokens, access.session if access else None)))
    return arrivals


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
