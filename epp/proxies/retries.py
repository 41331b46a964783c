"""How Envoy resends a request along the picker's list of endpoints, and tells the picker what became of each attempt.

The route alone retries only what never reached a server. The picker allows more for each request, by `PICKER_HEADERS`.
"""

from string import Template

from epp.dataplane.extproc import headers as names
from epp.proxies.addressing import ADDRESS_SERVER
from epp.proxies.messages import Json, extension, metadata_key

PICKER_HEADERS = (names.MAX_RETRIES, names.RETRY_ON, names.RETRIABLE_STATUS_CODES, names.FIRST_BYTE_TIMEOUT_MS)
POLICY = {
    "retry_on": "connect-failure,refused-stream,reset-before-request",
    "num_retries": 0,  # The picker raises it to the number of its fallbacks, so Envoy never chooses by itself.
    "retry_back_off": {"base_interval": "0.001s"},
}
NEXT_ADDRESS = metadata_key(names.RETRIES_NAMESPACE, "next")

# Never pause a response here, as an httpCall would. If the reply ends meanwhile and the client's connection is backed
# up, Envoy 1.40 crashes as it resumes. So a stream's headers pass at once, and from then on it cannot be resent.
_WATCH_RESPONSE = """
function envoy_on_response(handle)
  local status = handle:headers():get(":status")
  if tonumber(status) < 400 then return end
  local metadata = handle:streamInfo():dynamicMetadata()
  local lb = metadata:get("$lb")
  local earlier = lb["$error_statuses"]
  metadata:set("$lb", "$error_statuses", (earlier and earlier .. "," or "") .. lb["$served"] .. "=" .. status)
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


def _lua(name: str, script: str) -> Json:
    source = Template(script).substitute(
        lb=names.LB_NAMESPACE,
        destination=names.DESTINATION,
        served=names.SERVED,
        error_statuses=names.ERROR_STATUSES,
        own=names.RETRIES_NAMESPACE,
        rank=names.RANK,
        ranks=names.RANKS,
        server_name=names.SERVER_NAME,
        upstream=names.UPSTREAM_NAMESPACE,
    )
    return extension(name, "filters.http.lua.v3.Lua", default_source_code={"inline_string": source})
