"""Answers that the picker gives in place of a model server. Errors have the body that OpenAI's SDKs parse."""

import math
from dataclasses import dataclass
from urllib.parse import quote

import msgspec

from routing.model.outcome import Reason, Refusal

DROPPED_REASON = "x-llm-d-request-dropped-reason"
# The words are the Go EPP's.
_DROPPED_REASONS = {
    Reason.NO_ENDPOINTS: "rejected-no-endpoints",
    Reason.SHUTTING_DOWN: "rejected-shutting-down",
    Reason.SATURATED: "rejected-saturated",
    Reason.QUEUE_TIMEOUT: "rejected-ttl-expired",
    Reason.QUOTA_EXCEEDED: "rejected-quota-exceeded",
}
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


@dataclass(frozen=True, slots=True)
class LocalReply:
    status: int
    code: str
    body: bytes
    headers: tuple[tuple[str, str], ...] = ()


def error(status: int, code: str, message: str, *headers: tuple[str, str]) -> LocalReply:
    kind = _ERROR_TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    body = {"error": {"message": message, "type": kind, "param": None, "code": code}}
    return LocalReply(status, code, msgspec.json.encode(body), headers)


def refused(refusal: Refusal, model: str) -> LocalReply:
    headers = []
    if dropped_reason := _DROPPED_REASONS.get(refusal.reason):
        headers.append((DROPPED_REASON, dropped_reason))
    if refusal.retry_after_s is not None:
        headers.append(("retry-after", str(math.ceil(refusal.retry_after_s))))
    if refusal.reason is Reason.INVALID_KEY:
        headers.append(("www-authenticate", "Bearer"))
    if refusal.reason is Reason.UNKNOWN_MODEL and model:
        headers += [("x-kaito-error-source", "gateway"), ("x-kaito-requested-model", header_safe(model))]
    return error(refusal.status, refusal.reason.code, refusal.message, *headers)


def header_safe(text: str) -> str:
    """A client's text, percent-encoded so that it stays one short header value."""
    return quote(text[:256], safe="/:@+=,")
