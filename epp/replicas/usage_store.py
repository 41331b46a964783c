"""The ledger's rows in the store, through which each replica's ledger gets the others'."""

from collections.abc import Sequence
from contextlib import suppress

import msgspec
from valkey import ValkeyError

from epp.config.store import Store
from epp.replicas.client import Client
from epp.usage.sharing import Position, Received, Row, StoreAwayError

FORMAT_VERSION = 1
ROWS_A_READ = 500

# The hash has each row's counts under its name, both in JSON: [[day, tenant, key, model], writer] and [requests, ...].
# It also has the number of the last change, and how far each reader has come. A store that has been emptied, or has
# failed over to a copy that was behind, shows a reader less far than the reader knows it to be.
# The sorted set has each row's name, by the number of its last change.
_EXCHANGE = """
local hash, order = KEYS[1], KEYS[2]
local reader, after, first_day, limit = 'reader:' .. ARGV[1], tonumber(ARGV[2]), ARGV[3], tonumber(ARGV[4])
local reached = tonumber(redis.call('HGET', hash, reader) or 0)
if reached < after then return false end

for at = 5, #ARGV, 2 do
    local name, counts = ARGV[at], ARGV[at + 1]
    local known = redis.call('HGET', hash, name)
    if not known or cjson.decode(known)[1] < cjson.decode(counts)[1] then
        redis.call('HSET', hash, name, counts)
        redis.call('ZADD', order, redis.call('HINCRBY', hash, 'changes', 1), name)
    end
end
if #ARGV > 4 then
    for _, name in ipairs(redis.call('ZRANGE', order, 0, #ARGV)) do
        if cjson.decode(name)[1][1] < first_day then
            redis.call('HDEL', hash, name)
            redis.call('ZREM', order, name)
        end
    end
end

local found = redis.call('ZRANGEBYSCORE', order, '(' .. ARGV[2], '+inf', 'WITHSCORES', 'LIMIT', 0, limit)
local rows = {}
for at = 1, #found, 2 do
    local counts = redis.call('HGET', hash, found[at])
    if counts then rows[#rows + 1] = string.sub(found[at], 1, -2) .. ',' .. counts .. ']' end
    after = tonumber(found[at + 1])
end
if after > reached then redis.call('HSET', hash, reader, after) end
return {'[' .. table.concat(rows, ',') .. ']', after, #found / 2}
"""

_decode_rows = msgspec.json.Decoder(list[Row]).decode


class ValkeyUsageStore:
    def __init__(self, client: Client, store: Store) -> None:
        self.kept_days = store.usage_days
        self._client = client
        prefix = f"epp:{store.group}:usage:{FORMAT_VERSION}"
        self._keys = f"{prefix}:rows", f"{prefix}:order"

    async def exchange(self, rows: Sequence[Row], position: Position, first_day: str) -> Received | None:
        sent = [msgspec.json.encode(part) for row in rows for part in ((row.group, row.writer), row.counts)]
        try:
            answer = await self._client.execute_command(
                "EVAL", _EXCHANGE, len(self._keys), *self._keys, *position, first_day, ROWS_A_READ, *sent
            )
            if answer is None:
                return None
            encoded, change, found = answer
            return Received(_decode_rows(encoded), change, has_more=found == ROWS_A_READ)
        except (ValkeyError, msgspec.DecodeError) as cause:
            raise StoreAwayError(str(cause)) from None

    async def close(self) -> None:
        with suppress(ValkeyError):
            await self._client.aclose()
