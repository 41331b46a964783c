"""Answers that the picker gives in place of a model server. Errors have the body that OpenAI's SDKs parse."""

import math
from dataclasses import dataclass
from urllib.parse import quote

import msgspec

from routing.model.request import Reason, Refusal

DROPPED_REASON = "x-llm-d-request-dropped-reason"
# The protocol asks for 503 when there is no endpoint and 429 when shedding. The words are the Go EPP's.
_STATUS_AND_DROPPED_REASON = {
    Reason.NO_MODEL: (400, None),
    Reason.UNKNOWN_MODEL: (404, None),
    Reason.NO_ENDPOINTS: (503, "rejected-no-endpoints"),
    Reason.SHUTTING_DOWN: (503, "rejected-shutting-down"),
    Reason.SATURATED: (429, "rejected-saturated"),
    Reason.QUEUE_TIMEOUT: (429, "rejected-ttl-expired"),
    Reason.QUOTA_EXCEEDED: (429, "rejected-quota-exceeded"),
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


def status_of(refusal: Refusal) -> int:
    return refusal.status or _STATUS_AND_DROPPED_REASON[refusal.reason][0]


def refused(refusal: Refusal, model: str) -> LocalReply:
    headers = []
    if dropped_reason := _STATUS_AND_DROPPED_REASON[refusal.reason][1]:
        headers.append((DROPPED_REASON, dropped_reason))
    if refusal.retry_after_s is not None:
        headers.append(("retry-after", str(math.ceil(refusal.retry_after_s))))
    if refusal.reason is Reason.UNKNOWN_MODEL:
        headers += [("x-kaito-error-source", "gateway"), ("x-kaito-requested-model", header_safe(model))]
    return error(status_of(refusal), refusal.reason.value, refusal.message, *headers)


def header_safe(text: str) -> str:
    """A client's text, percent-encoded so that it stays one short header value."""
    return quote(text[:256], safe="/:@+=,")
