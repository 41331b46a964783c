"""The errors that Envoy makes itself, as JSON in the shape of the API that was called."""

from dataclasses import dataclass

from epp.dataplane.local_replies import anthropic_error, openai_error
from epp.proxies.messages import Json, extension, set_header
from routing.model.outcome import Reason

MAX_HEADERS = 500  # With those that Envoy and the picker add. Envoy's default is 100.
_REQUEST_ID = "%REQ(x-request-id)%"
# Conditions are CEL. A request that did not parse has no path, and gets Anthropic's shape: both clients read it.
_IS_OPENAI = (
    "request.url_path.startsWith('/') && !request.url_path.startsWith('/v1/messages')"
    " && !('anthropic-version' in request.headers)"
)
# The picker's answers pass through the same mappers, and are JSON already.
_NOT_THE_PICKERS = "!('content-type' in response.headers)"


@dataclass(frozen=True, slots=True)
class _Error:
    condition: str
    status: int
    code: str
    message: str  # An Envoy format string.
    retry_after_s: int | None = None
    keeps_status: bool = False  # Then `status` only stands for its class.


_ERRORS = (
    _Error(
        "response.code_details == 'direct_response' && response.code == 404",
        404,
        "path_not_forwarded",
        "Only inference paths are forwarded, unless --all-paths is given.",
    ),
    _Error(
        "response.code == 426",
        426,
        "unsupported_protocol",
        "Send this request over HTTP/1.1 or HTTP/2. WebSockets are not served.",
    ),
    # Envoy checks its limits again once the picker has added its headers, and would answer that with 500.
    _Error(
        "response.code == 431 || response.code_details == 'header_mutation_result_exceeds_limit'",
        431,
        "headers_too_large",
        f"With the gateway's own, there are over {MAX_HEADERS} headers or 60 KiB.",
    ),
    _Error("response.code == 413", 413, "request_too_large", "The body is over limits.maxBodyBytes."),
    _Error("response.code == 408", 408, "request_timeout", "The request did not arrive in time."),
    _Error(
        "response.code_details.startsWith('ext_proc_error')",
        503,
        "picker_unavailable",
        "The endpoint picker did not answer.",
        1,
    ),
    _Error("response.code_details == 'health_check_failed'", 503, Reason.SHUTTING_DOWN.code, "Stopping.", 1),
    _Error("response.code == 504", 504, "timeout", "No answer came in time."),
    # By this code the picker, and a gateway in front of this one, tell a dead server from a busy one.
    _Error(
        "response.code == 503",
        503,
        Reason.NO_ENDPOINTS.code,
        "No model server could be reached: %RESPONSE_CODE_DETAILS%.",
        1,
    ),
    _Error("response.code == 502", 502, "bad_gateway", "The model server's answer broke off, or was not valid HTTP."),
    _Error("response.code >= 500", 500, "gateway_error", "Envoy failed: %RESPONSE_CODE_DETAILS%.", keeps_status=True),
    _Error("response.code >= 400", 400, "bad_request", "Bad request: %RESPONSE_CODE_DETAILS%.", keeps_status=True),
)


def local_reply_config() -> Json:
    """Envoy takes the first mapper that matches."""
    return {"mappers": [_mapper(each, anthropic) for each in _ERRORS for anthropic in (False, True)]}


def _mapper(each: _Error, anthropic: bool) -> Json:
    conditions = [_NOT_THE_PICKERS, f"({each.condition})"]
    headers = [set_header("retry-after", str(each.retry_after_s))] if each.retry_after_s else []
    if anthropic:
        headers.append(set_header("request-id", _REQUEST_ID))
        body = anthropic_error(each.status, each.code, each.message, _REQUEST_ID)
    else:
        body = openai_error(each.status, each.code, each.message)
        conditions.append(_IS_OPENAI)
    condition = extension("cel", "access_loggers.filters.cel.v3.ExpressionFilter", expression=" && ".join(conditions))
    return {
        "filter": {"extension_filter": condition},
        **({} if each.keeps_status else {"status_code": each.status}),
        "headers_to_add": headers,
        "body_format_override": {"json_format": body},
    }
