"""What the wait queue tells a client that it turns away."""

from routing.config.pool import PoolSettings
from routing.model.outcome import Reason, Refusal
from routing.model.placement import Wait

MAX_RETRY_AFTER_S = 120  # Asked to wait longer, OpenAI's SDK gives up. A retry that comes too soon keeps its place.

SHUTTING_DOWN = Refusal(Reason.SHUTTING_DOWN, "The picker is shutting down. Try again.", retry_after_s=1)


def shed(settings: PoolSettings) -> Refusal:
    return Refusal(Reason.SATURATED, f"Pool {settings.name} is saturated, and sheds this priority.", retry_after_s=1)


def no_room(settings: PoolSettings, wait: Wait) -> Refusal:
    name = settings.name
    if wait is Wait.EMPTY_POOL:
        message = f"Pool {name} has no ready endpoint that its selector admits and that has weight."
        return Refusal(Reason.NO_ENDPOINTS, message, retry_after_s=10)
    if wait is Wait.SLOT:
        message = f"Pool {name} is at maxConcurrentRequests and cannot queue the request."
        return Refusal(Reason.SATURATED, message, 1, settings.limits.overflow_status_code)
    return Refusal(Reason.SATURATED, f"Pool {name} is full and cannot queue the request.", retry_after_s=1)


def timed_out(wait: Wait) -> Refusal:
    return Refusal(Reason.QUEUE_TIMEOUT, f"The request waited too long for {wait.value}.", retry_after_s=1)


def too_late(expected_wait_s: float | None) -> Refusal:
    expected = f" Its turn is expected in {expected_wait_s:.0f} s." if expected_wait_s else ""
    message = f"The pool is overloaded, and cannot start the request in time.{expected} A retry keeps its place."
    return Refusal(Reason.QUEUE_TIMEOUT, message, retry_after_s=min(MAX_RETRY_AFTER_S, max(1, expected_wait_s or 0)))
