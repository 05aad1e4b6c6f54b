-- Returns {messages...}.
local sentinel, log = KEYS[1], KEYS[2]
local s = load(sentinel)
if s.phase == 'deleted' then
  return {}
end
redis.call('DEL', sentinel, log)
if s.owned then
  -- Without a marker, a producer that misses the message would take this for Redis losing its data, and run on.
  redis.call('HSET', sentinel, 'v', VERSION, 'state', 'deleted', 'owner', s.owner)
  redis.call('PEXPIRE', sentinel, whole(LEASE + RETENTION))
  tell_owner(s, 'deleted')
end
if s.phase ~= 'unknown' then
  tell_readers(log, s, 'deleted')
end
return said
