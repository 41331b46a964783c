"""The headers that tell a client what its tenant has left, with the names and forms of OpenAI's API."""

import math

from routing.model.outcome import Allowance


def rate_limit_headers(allowance: Allowance) -> list[tuple[str, str]]:
    return [
        ("x-ratelimit-limit-tokens", str(allowance.limit_tokens)),
        ("x-ratelimit-remaining-tokens", str(allowance.remaining_tokens)),
        ("x-ratelimit-reset-tokens", _go_duration(math.ceil(allowance.reset_s))),
    ]


def _go_duration(seconds: int) -> str:
    if seconds < 60:
        return f"{seconds}s"
    if seconds < 3600:
        return f"{seconds // 60}m{seconds % 60}s"
    return f"{seconds // 3600}h{seconds // 60 % 60}m{seconds % 60}s"
