"""How much computing a prompt takes, in the time of one token at its start.

These follow from a transformer's shape more than from its size: attention doubles a token's cost some 32,000 tokens in,
and a step of any size takes as long as a few hundred tokens.
"""

from routing.model.views import AttemptView

ATTENTION_TOKENS = 64_000
STEP_WORK = 250


def prefill_work(tokens: float, cached_tokens: float) -> float:
    return STEP_WORK + (tokens - cached_tokens) * (1 + (tokens + cached_tokens) / ATTENTION_TOKENS)


def work_of(attempt: AttemptView, bytes_per_token: float) -> float:
    tokens = attempt.ticket.request.prompt.size_bytes / bytes_per_token
    return prefill_work(tokens, attempt.hit.size_bytes / bytes_per_token) + attempt.hit.load_work
