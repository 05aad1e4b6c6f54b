-- Asks the server that holds the keys, which serve only to choose it.
local question, cursor, pattern = unpack(ARGV, ARGUMENTS + 1)
if question == 'memory' then
  local info = redis.pcall('INFO', 'memory') -- which a user may not be allowed
  return reply({type(info) == 'string' and info or ''})
elseif question == 'slots' then -- {first slot, last slot, node, ...}; nothing from a server that is no cluster
  local ranges = {}
  for _, range in ipairs(redis.pcall('CLUSTER', 'SLOTS')) do
    for _, value in ipairs({range[1], range[2], range[3][3]}) do
      ranges[#ranges + 1] = value
    end
  end
  return reply(ranges)
end
-- Returns {the next cursor, keys...}.
local found = redis.call('SCAN', cursor, 'MATCH', pattern, 'COUNT', 1000)
table.insert(found[2], 1, found[1])
return reply(found[2])
