"""How Envoy resends a request along the picker's list of endpoints, and tells the picker what became of each attempt.

The route alone retries only what never reached a server. The picker allows more for each request, by `PICKER_HEADERS`.
"""

from string import Template

from epp.dataplane.extproc import headers as names
from epp.proxies.addressing import ADDRESS_SERVER
from epp.proxies.messages import Json, extension, members, metadata_key

PICKER_HEADERS = (names.MAX_RETRIES, names.RETRY_ON, names.RETRIABLE_STATUS_CODES, names.FIRST_BYTE_TIMEOUT_MS)
POLICY = {
    "retry_on": "connect-failure,refused-stream,reset-before-request",
    "num_retries": 0,  # The picker raises it to the number of its fallbacks, so Envoy never chooses by itself.
    "retry_back_off": {"base_interval": "0.001s"},
}
NEXT_ADDRESS = metadata_key(names.RETRIES_NAMESPACE, "next")
_PAUSE = "_pause"  # No pool can have this name.

# Envoy resends only until its router has seen a response's headers, and vLLM sends a stream's headers while the request
# is still queued. So this keeps them from the router until the body begins. Lua has no call for that, but it stops the
# headers during an httpCall, and they stay stopped if the script then waits for a chunk.
_WATCH_RESPONSE = """
local function hold_headers_until_body(handle)
  handle:httpCall("$pause", {[":method"] = "GET", [":path"] = "/", [":authority"] = "pause"}, nil, 1000)
  local body_is_still_to_come, next_chunk = pcall(handle.bodyChunks, handle)
  if body_is_still_to_come then next_chunk() end
end

function envoy_on_response(handle)
  local headers = handle:headers()
  local status = headers:get(":status")
  local failed = tonumber(status) >= 400
  if not failed and headers:get("content-length") then return end
  local metadata = handle:streamInfo():dynamicMetadata()
  local lb = metadata:get("$lb")
  local served = lb["$served"]
  if failed then
    local earlier = lb["$error_statuses"]
    metadata:set("$lb", "$error_statuses", (earlier and earlier .. "," or "") .. served .. "=" .. status)
  elseif lb["$destination"]:find(served .. ",", 1, true) or (metadata:get("$own") or {})["$may_fall_back"] then
    hold_headers_until_body(handle)  -- Another endpoint or pool is left to try.
  end
end
"""
# An ORIGINAL_DST cluster reads one address. These two move it along the list, and report it as override_host does.
_START_OF_LIST = """
function envoy_on_request(handle)
  local metadata = handle:streamInfo():dynamicMetadata()
  local lb = metadata:get("$lb")
  if lb and lb["$destination"] then metadata:set("$own", "next", lb["$destination"]:match("[^,]*")) end
end
"""
_ADVANCE_IN_LIST = """
local function advance_in_list(handle)
  local metadata = handle:streamInfo():dynamicMetadata()
  local current = metadata:get("$own")["next"]
  metadata:set("$lb", "$served", current)
  local list = "," .. metadata:get("$lb")["$destination"]
  local _, comma = list:find("," .. current .. ",", 1, true)
  if comma then metadata:set("$own", "next", list:match("[^,]*", comma + 1)) end
end
"""
# The picker names the first attempt's rank itself. It lists them only where a fallback's differs.
_NAME_RANK = """
local function name_rank(handle)
  local headers = handle:headers()
  local ranks = headers:get("$ranks")
  if not ranks then return end
  local lb = handle:streamInfo():dynamicMetadata():get("$lb")
  local next_rank = (ranks .. ","):gmatch("([^,]*),")
  headers:remove("$rank")
  for address in lb["$destination"]:gmatch("[^,]+") do
    local rank = next_rank()
    if address == lb["$served"] and rank and rank ~= "" then headers:add("$rank", rank) end
  end
end
"""


def start_of_list() -> Json:
    """An HTTP filter, between ext-proc and the router, for a listener with ORIGINAL_DST clusters."""
    return _lua("start_of_list", _START_OF_LIST)


def attempt_filters(original_dst: bool) -> list[Json]:
    """The router's upstream HTTP filters, which Envoy runs anew for each attempt."""
    steps = {"advance_in_list": _ADVANCE_IN_LIST} if original_dst else {}
    steps["address_server"] = ADDRESS_SERVER
    steps["name_rank"] = _NAME_RANK
    calls = " ".join(f"{name}(handle)" for name in steps)
    script = f"{''.join(steps.values())}function envoy_on_request(handle) {calls} end{_WATCH_RESPONSE}"
    return [_lua("attempt", script), extension("codec", "filters.http.upstream_codec.v3.UpstreamCodec")]


def pause_listener() -> Json:
    """Answers the httpCall that holds a response's headers. It is inside Envoy, and has no socket."""
    route = {"match": {"prefix": "/"}, "direct_response": {"status": 204}}
    http = extension(
        "http",
        "filters.network.http_connection_manager.v3.HttpConnectionManager",
        stat_prefix=_PAUSE,
        generate_request_id=False,
        route_config={"virtual_hosts": [{"name": _PAUSE, "domains": ["*"], "routes": [route]}]},
        http_filters=[extension("router", "filters.http.router.v3.Router")],
    )
    return {"name": _PAUSE, "internal_listener": {}, "filter_chains": [{"filters": [http]}]}


def pause_cluster() -> Json:
    address = {"envoy_internal_address": {"server_listener_name": _PAUSE}}
    return {"name": _PAUSE, "load_assignment": members(_PAUSE, [address])}


def _lua(name: str, script: str) -> Json:
    source = Template(script).substitute(
        lb=names.LB_NAMESPACE,
        destination=names.DESTINATION,
        served=names.SERVED,
        error_statuses=names.ERROR_STATUSES,
        own=names.RETRIES_NAMESPACE,
        may_fall_back=names.MAY_FALL_BACK,
        pause=_PAUSE,
        rank=names.RANK,
        ranks=names.RANKS,
        server_name=names.SERVER_NAME,
        upstream=names.UPSTREAM_NAMESPACE,
    )
    return extension(name, "filters.http.lua.v3.Lua", default_source_code={"inline_string": source})
