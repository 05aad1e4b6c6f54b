-- Asks the server that holds the keys, which serve only to choose it.
local question, cursor, pattern = unpack(ARGV, ARGUMENTS + 1)
if question == 'memory' then
  local info = redis.pcall('INFO', 'memory') -- which a user may not be allowed
  return reply({type(info) == 'string' and info or ''})
elseif question == 'nodes' then -- in a script, CLUSTER SLOTS crashes Valkey 8.0.0
  local nodes = redis.pcall('CLUSTER', 'NODES') -- which a server that is no cluster refuses
  return reply({type(nodes) == 'string' and nodes or ''})
end
-- Returns {the next cursor, keys...}.
local found = redis.call('SCAN', cursor, 'MATCH', pattern, 'COUNT', 1000)
table.insert(found[2], 1, found[1])
return reply(found[2])
