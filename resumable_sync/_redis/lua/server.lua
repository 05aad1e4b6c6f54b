-- Asks one server about its memory, its cluster or its keys. KEYS only route the script to that server.
local question, cursor, pattern = unpack(ARGV, ARGUMENTS + 1)
if question == 'memory' then
  local info = redis.pcall('INFO', 'memory') -- the Redis user may lack permission for INFO
  return reply({type(info) == 'string' and info or ''})
elseif question == 'nodes' then -- in a script, CLUSTER SLOTS crashes Valkey 8.0.0
  local nodes = redis.pcall('CLUSTER', 'NODES') -- this fails on a server that is not in a cluster
  return reply({type(nodes) == 'string' and nodes or ''})
end
-- Returns {the next cursor, keys...}.
local found = redis.call('SCAN', cursor, 'MATCH', pattern, 'COUNT', 1000)
table.insert(found[2], 1, found[1])
return reply(found[2])
