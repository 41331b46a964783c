"""The records of recent requests, which are put into words only when asked for."""

import re
from collections import defaultdict, deque
from functools import partial
from itertools import chain, islice
from typing import Any

from epp.common.turns import in_turns
from routing.model.observers import RequestObserver
from routing.model.record import MAX_TEXT, RequestRecord
from routing.model.request import Request
from routing.router import Router

REMEMBERED_DECISIONS = 4096
# Each pool also has a sample of its own, so that a busy pool does not push out a quiet one's figures. Records are
# large, so the samples share the room of REMEMBERED_DECISIONS, within these bounds.
LARGEST_SAMPLE = 500
SMALLEST_SAMPLE = 40


class Decisions(RequestObserver):
    """Remembers requests that have ended. Those that wait or run are looked up where the router has them."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._ended: deque[RequestRecord] = deque(maxlen=REMEMBERED_DECISIONS)
        self._samples: dict[str | None, deque[RequestRecord]] = {}
        self.commit()

    def commit(self) -> None:
        """Call it when the router's pools have changed."""
        names = [None, *(pool.name for pool in self._router.pools_in_use())]
        size = min(LARGEST_SAMPLE, max(SMALLEST_SAMPLE, REMEMBERED_DECISIONS // len(names)))
        kept = {name: deque(self._samples.get(name, ()), size) for name in names}
        self._samples = defaultdict(partial(deque[RequestRecord], maxlen=size), kept)

    def ended(self, record: RequestRecord) -> None:
        self._ended.append(record)
        self._samples[record.pool].append(record)

    def sample(self, pool: str | None) -> list[RequestRecord]:
        """The last to end in that pool, oldest first. None is for those that were refused before they had a pool."""
        return list(self._samples.get(pool, ()))

    async def find(self, request_id: str) -> RequestRecord | None:
        """By its own id or its trace's. Several may match: one in progress comes first, then the last to end."""
        request_id = request_id[:MAX_TEXT]
        trace_id = int(request_id, 16) if re.fullmatch("[0-9a-fA-F]{32}", request_id) else None

        def matches(request: Request | RequestRecord) -> bool:
            return request.id[:MAX_TEXT] == request_id or bool(request.trace and request.trace.trace_id == trace_id)

        async for pool in in_turns(self._router.pools_in_use()):
            for submission in pool.queue:
                if matches(submission.ticket.request):
                    waiting = submission.record(self._router.clock())
                    waiting.standing = pool.queue.standing(submission)
                    return waiting
            for record in pool.running:
                if matches(record):
                    return record
        async for record in in_turns(chain(reversed(self._ended), *map(reversed, self._samples.values()))):
            if matches(record):
                return record
        return None

    def latest(self, count: int) -> list[RequestRecord]:
        """Of those that have ended, the last first."""
        return list(islice(reversed(self._ended), count))


def summary(record: RequestRecord) -> dict[str, Any]:
    refusal = record.refusal
    return {
        "id": record.id,
        "trace_id": record.trace and record.trace.id,
        "state": state_of(record),
        "status": record.outcome and record.outcome.status,
        "refusal": refusal and f"{refusal.reason.code}: {refusal.message}",
        "model": record.model,
        "pool": record.pool,
        "side": record.side,
        "endpoint": record.endpoint and record.endpoint.name,
        "by": record.choice and record.choice.by,
        "waited_s": record.waited_s if record.waited_for else 0,
        # From the pick, as a policy predicts it.
        "ttft_s": None if record.first_token_at_s is None else record.first_token_at_s - record.decided_at_s,
        "expected_cached": _expected_share(record) if record.choice and record.prompt_bytes else None,
        "expected_cached_is_known": record.hit.is_known,
        "cached": _cached_share(record),
    }


def state_of(record: RequestRecord) -> str:
    if record.refusal:
        return "refused"
    if not record.choice:
        return "left while waiting" if record.outcome else "waiting"
    if not record.outcome:
        return "running"
    return "answered" if record.outcome.complete else "cut short"


def _expected_share(record: RequestRecord) -> float:
    """Of the prompt's tokens, if the hit was predicted in tokens and the usage has come. Else of its bytes."""
    hit = record.hit
    prompt_tokens = record.outcome and record.outcome.usage.input_tokens
    if hit.known_tokens is not None and not hit.loads and prompt_tokens:
        return min(1, hit.known_tokens / prompt_tokens)
    return hit.size_bytes / record.prompt_bytes


def _cached_share(record: RequestRecord) -> float | None:
    usage = record.outcome and record.outcome.usage
    if not usage or usage.cached_tokens is None or not usage.input_tokens:
        return None
    return usage.cached_tokens / usage.input_tokens
