"""What a request costs its tenant: a guess while it runs, and then what its reply shows."""

import math

from routing.kv_cache.calibration import FIRST_GUESS_BYTES_PER_TOKEN, Calibration, Counted
from routing.model.outcome import MAX_GUESSED_TOKENS, Cost, Outcome
from routing.model.request import Request

# Set aside for a reply, unless it is limited to less or the tenant's mean reply is longer. Clients ask for far more
# than they use, and the mean alone could be talked down with short replies before a burst of long ones.
MIN_RESERVED_REPLY_TOKENS = 1024


def cost_of(
    request: Request, outcome: Outcome, had_first_token: bool, bytes_per_token: float = FIRST_GUESS_BYTES_PER_TOKEN
) -> Cost | None:
    """None for a request that took no engine's work."""
    if request.bodyless or (outcome.turned_down and not had_first_token):
        return None
    usage = outcome.usage
    if request.background and not usage.output_tokens:  # It goes on unseen.
        estimated_output_tokens = _background_tokens(request)
    else:
        estimated_output_tokens = outcome.output_tokens if usage.output_tokens is None else 0
    return Cost(
        input_tokens=usage.input_tokens or 0,
        cached_tokens=usage.cached_tokens or 0,
        output_tokens=usage.output_tokens or 0,
        estimated_input_tokens=_prompt_tokens(request, bytes_per_token) if usage.input_tokens is None else 0,
        estimated_output_tokens=estimated_output_tokens,
    )


class Estimate:
    __slots__ = ("_bytes_per_token", "_calibration", "_request", "tokens")

    def __init__(self, request: Request, calibration: Calibration) -> None:
        self._request = request
        self._calibration = calibration
        self._bytes_per_token = calibration.bytes_per_token
        reply_tokens = _reserved_for_reply(request, round(calibration.reply_tokens))
        self.tokens = _prompt_tokens(request, self._bytes_per_token) + reply_tokens

    def settled(self, outcome: Outcome, had_first_token: bool) -> Cost | None:
        """The tenant's calibration learns from the counts that were reported."""
        if outcome.fulfilled:
            self._learn(outcome)
        return cost_of(self._request, outcome, had_first_token, self._bytes_per_token)

    def _learn(self, outcome: Outcome) -> None:
        request = self._request
        if outcome.output_tokens and not request.background:
            self._calibration.replied(outcome.output_tokens)
        # A stored response adds tokens that were never in the request.
        if (tokens := outcome.usage.input_tokens) and not request.previous_response_id:
            size_bytes = request.prompt.size_bytes
            self._calibration.compare(Counted(1, size_bytes, expected_hit_bytes=0, tokens=tokens, hit_tokens=None))


def _prompt_tokens(request: Request, bytes_per_token: float) -> int:
    return math.ceil((request.prompt.size_bytes + request.other_text_bytes) / bytes_per_token)


def _background_tokens(request: Request) -> int:
    """Its reply does not pass through the picker, so it pays for all that it may write."""
    return request.max_output_tokens or MAX_GUESSED_TOKENS


def _reserved_for_reply(request: Request, mean_reply_tokens: int) -> int:
    if request.background:
        return _background_tokens(request)
    limit = request.max_output_tokens
    usual_tokens = max(MIN_RESERVED_REPLY_TOKENS, mean_reply_tokens)
    if limit:
        return min(limit, usual_tokens)
    return usual_tokens if request.writes_text else 0
