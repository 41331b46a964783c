"""What a request costs its tenant: a guess while it runs, and then what its reply shows."""

from routing.kv_cache.calibration import Calibration, Counted
from routing.model.outcome import MAX_GUESSED_TOKENS, Outcome
from routing.model.request import Request

# Set aside for a reply, unless it is limited to less or the tenant's mean reply is longer. Clients ask for far more
# than they use, and the mean alone could be talked down with short replies before a burst of long ones.
MIN_RESERVED_REPLY_TOKENS = 1024


class Estimate:
    __slots__ = ("_calibration", "_prompt_tokens", "_reply_tokens", "_request", "tokens")

    def __init__(self, request: Request, calibration: Calibration) -> None:
        self._request = request
        self._calibration = calibration
        self._prompt_tokens = (request.prompt.size_bytes + request.other_text_bytes) / calibration.bytes_per_token
        self._reply_tokens = _reserved_for_reply(request, calibration.reply_tokens)
        self.tokens = self._prompt_tokens + self._reply_tokens

    def settled(self, outcome: Outcome) -> float:
        """The final cost. The tenant's calibration learns from the counts that were reported."""
        request = self._request
        usage = outcome.usage
        if outcome.fulfilled:
            self._learn(outcome)
        goes_on_unseen = request.background and not usage.output_tokens
        prompt_tokens = self._prompt_tokens if usage.input_tokens is None else usage.input_tokens
        return prompt_tokens + (self._reply_tokens if goes_on_unseen else outcome.output_tokens)

    def _learn(self, outcome: Outcome) -> None:
        request = self._request
        if outcome.output_tokens and not request.background:
            self._calibration.replied(outcome.output_tokens)
        # A stored response adds tokens that were never in the request.
        if (tokens := outcome.usage.input_tokens) and not request.previous_response_id:
            size_bytes = request.prompt.size_bytes
            self._calibration.compare(Counted(1, size_bytes, expected_hit_bytes=0, tokens=tokens, hit_tokens=None))


def _reserved_for_reply(request: Request, mean_reply_tokens: float) -> float:
    limit = request.max_output_tokens
    if request.background:  # Its reply does not pass through the picker, so this is also what it pays.
        return limit or MAX_GUESSED_TOKENS
    usual_tokens = max(MIN_RESERVED_REPLY_TOKENS, mean_reply_tokens)
    if limit:
        return min(limit, usual_tokens)
    return usual_tokens if request.writes_text else 0
