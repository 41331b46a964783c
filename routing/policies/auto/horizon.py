"""For how long idle blocks are worth keeping, even if new prompts must wait for that.

Keeping blocks longer saves prefill, and lets fewer conversations use the cache in a given time. For each horizon, two
balances give what an engine would finish: its cache holds each prompt while it runs and while it is kept, and its time
goes to misses and to decoding. The best horizon is 0 wherever waiting would not pay.
"""

from collections.abc import Iterable
from math import sqrt

from routing.kv_cache.work import STEP_WORK, prefill_work
from routing.latency.model import decode_work
from routing.latency.speed import MEMORY_SAMPLES
from routing.policies.auto.reuse import Keeping

WORTHWHILE_GAIN = 1.2  # Turns spend part of any gain, so a smaller one is not worth the waits.


class UsualRequest:
    """The mean of recent ones. What a prompt shares with running requests costs neither room nor prefill."""

    def __init__(self) -> None:
        self.own_tokens = 0.0
        self.tokens = 0.0
        self.cold_work = 0.0
        self._count = 0

    def observe(self, tokens: float, shared_tokens: float) -> None:
        self._count = min(self._count + 1, MEMORY_SAMPLES)
        self.tokens += (tokens - self.tokens) / self._count
        self.own_tokens += (tokens - shared_tokens - self.own_tokens) / self._count
        self.cold_work += (prefill_work(tokens, shared_tokens) - STEP_WORK - self.cold_work) / self._count


def best_horizon_s(
    options: Iterable[Keeping], usual: UsualRequest, reply_tokens: float, cache_tokens: float, work_s: float
) -> float:
    """`options` begin with keeping nothing."""
    room = cache_tokens / (usual.own_tokens + reply_tokens + 1)  # In requests.
    steps_s = work_s * STEP_WORK * (reply_tokens + 1)
    decode_s = work_s * reply_tokens * decode_work(1, usual.tokens)
    rates = {}
    for keeping in options:
        busy_s = decode_s + work_s * usual.cold_work * (1 - keeping.hit_share)
        # Little's law gives room = rate * (idle_s + steps_s / (1 - rate * busy_s)), which is solved for the rate.
        middle = keeping.idle_s + steps_s + room * busy_s
        rates[keeping.horizon_s] = 2 * room / (middle + sqrt(middle**2 - 4 * keeping.idle_s * busy_s * room))
    best_s = max(rates, key=rates.__getitem__)
    return best_s if rates[best_s] >= WORTHWHILE_GAIN * rates[0] else 0
