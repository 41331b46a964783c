"""Gives each attempt its own server's Host, base path and key, from the table that the picker sends as metadata.

Envoy has one set of headers for all attempts, so each starts again from those that the first one found.
"""

ADDRESS_SERVER = """
local function address_server(handle)
  local metadata = handle:streamInfo():dynamicMetadata()
  local servers = metadata:get("$upstream")
  if not servers then return end
  local headers = handle:headers()
  headers:remove("$server_name")
  local found = servers.found
  if not found then
    found = {}
    for _, name in ipairs({":scheme", ":authority", ":path", "authorization"}) do found[name] = headers:get(name) end
    metadata:set("$upstream", "found", found)
  end
  local server = servers[metadata:get("$lb")["$served"]] or {api = "/v1", root = ""}
  local path = found[":path"]
  headers:replace(":path", path:sub(1, 4) == "/v1/" and server.api .. path:sub(4) or server.root .. path)
  headers:replace(":scheme", server.scheme or found[":scheme"])
  headers:replace(":authority", server.authority or found[":authority"])
  local key = server.authorization or found.authorization
  if key then headers:replace("authorization", key) else headers:remove("authorization") end
end
"""
