"""Answers that the picker gives in place of a model server. An error has the shape of the API that was called."""

import math
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import msgspec

from epp.dataplane.rate_limits import rate_limit_headers
from routing.model.outcome import Reason, Refusal
from routing.model.request import Request

DROPPED_REASON = "x-llm-d-request-dropped-reason"
# The words are the Go EPP's.
_DROPPED_REASONS = {
    Reason.NO_ENDPOINTS: "rejected-no-endpoints",
    Reason.SHUTTING_DOWN: "rejected-shutting-down",
    Reason.SATURATED: "rejected-saturated",
    Reason.QUEUE_TIMEOUT: "rejected-ttl-expired",
    Reason.QUOTA_EXCEEDED: "rejected-quota-exceeded",
    Reason.BUDGET_EXCEEDED: "rejected-quota-exceeded",
}
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _ERROR_TYPES | {404: "not_found_error", 413: "request_too_large", 504: "timeout_error"}


@dataclass(frozen=True, slots=True)
class LocalReply:
    status: int
    code: str
    body: bytes
    headers: tuple[tuple[str, str], ...] = ()


def is_anthropic(request: Request) -> bool:
    return "/v1/messages" in request.path or "anthropic-version" in request.headers


def openai_error(status: int, code: str, message: str) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def anthropic_error(status: int, code: str, message: str, request_id: str) -> dict[str, Any]:
    """It goes with a `request-id` header."""
    kind = _ANTHROPIC_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message, "code": code}, "request_id": request_id}


def refused(refusal: Refusal, request: Request) -> LocalReply:
    headers = []
    if dropped_reason := _DROPPED_REASONS.get(refusal.reason):
        headers.append((DROPPED_REASON, dropped_reason))
    if refusal.retry_after_s is not None:
        headers.append(("retry-after", str(math.ceil(refusal.retry_after_s))))
    if refusal.is_lasting:
        headers.append(("x-should-retry", "false"))
    if refusal.allowance:
        headers += rate_limit_headers(refusal.allowance)
    if refusal.reason is Reason.INVALID_KEY:
        headers.append(("www-authenticate", "Bearer"))
    if refusal.reason is Reason.UNSUPPORTED_ENCODING:
        headers.append(("accept-encoding", "identity"))
    if refusal.reason is Reason.UNKNOWN_MODEL and request.model:
        headers += [("x-kaito-error-source", "gateway"), ("x-kaito-requested-model", header_safe(request.model))]
    code = refusal.reason.code
    if is_anthropic(request):
        body = anthropic_error(refusal.status, code, refusal.message, request.id)
        headers.append(("request-id", request.id))
    else:
        body = openai_error(refusal.status, code, refusal.message)
    return LocalReply(refusal.status, code, msgspec.json.encode(body), tuple(headers))


def header_safe(text: str) -> str:
    """A client's text, percent-encoded so that it stays one short header value."""
    return quote(text[:256], safe="/:@+=,")
