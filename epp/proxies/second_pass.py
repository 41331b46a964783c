"""How Envoy starts a request again when the picker asks, so that it can go to another server or pool.

Only the custom response filter can do so after Envoy's own errors, such as a refused connection. It drops the marked
response and makes a new stream, as a GET of a fixed path. The picker then puts the client's request back.
"""

from epp.dataplane.extproc import headers as names
from epp.proxies.messages import Json, extension, set_header, typed

FILTER = "envoy.filters.http.custom_response"
# The filter changes the pseudo-headers, and Envoy otherwise lets no processor set them.
PICKER_HEADERS = ":.*"
_ON = typed("config.route.v3.FilterConfig", config={})
# A connection can fail before the router has any of the body, and ext-proc can only replace a body that is there.
_SOME_BODY = "some_body"
_SOME_BODY_SCRIPT = """
function envoy_on_request(handle)
  for _ in handle:bodyChunks() do return end
  handle:body(true):setBytes("-")
end
"""


def filters() -> list[Json]:
    """They go before ext-proc, and so see each response after the picker. The second is on only for `route`."""
    some_body = extension(
        _SOME_BODY, "filters.http.lua.v3.Lua", default_source_code={"inline_string": _SOME_BODY_SCRIPT}
    )
    return [_restart_filter(), some_body | {"disabled": True}]


def _restart_filter() -> Json:
    token = set_header(names.SECOND_PASS, f"%DYNAMIC_METADATA({names.RETRIES_NAMESPACE}:{names.SECOND_PASS})%")
    token["keep_empty_value"] = True  # If a server sets the mark, the request must still come to `route`, and end.
    restart = extension(
        "restart",
        "http.custom_response.redirect_policy.v3.RedirectPolicy",
        uri=f"http://gateway{names.SECOND_PASS_PATH}",
        request_headers_to_add=[token],
    )
    mark = typed("type.matcher.v3.HttpResponseHeaderMatchInput", header_name=names.SECOND_PASS)
    tree = {"input": {"name": "mark", "typed_config": mark}, "exact_match_map": {"map": {"1": {"action": restart}}}}
    kind = "filters.http.custom_response.v3.CustomResponse"
    return extension(FILTER, kind, custom_response_matcher={"matcher_tree": tree})


def is_notice_of_filter(envoy_line: str) -> bool:
    """Envoy warns of the filter as it starts."""
    return "custom_response" in envoy_line and "marked as work-in-progress" in envoy_line


def route() -> Json:
    """Where a second pass begins. A client cannot, since the header is removed from its request."""
    return {
        "match": {"path": names.SECOND_PASS_PATH, "headers": [{"name": names.SECOND_PASS, "present_match": True}]},
        "direct_response": {"status": 503},
        # The filter would give the new response the status of the one that it dropped.
        "typed_per_filter_config": {FILTER: typed("config.route.v3.FilterConfig", disabled=True), _SOME_BODY: _ON},
    }
