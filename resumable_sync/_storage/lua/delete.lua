-- Returns {messages...}.
local sentinel, log = KEYS[1], KEYS[2]
local s = load(sentinel)
if s.phase == 'deleted' then
  return {}
end
local ttl = redis.call('PTTL', sentinel)
redis.call('DEL', sentinel, log)
if s.owned or s.state == 'pending' then
  -- Without a marker, a queued task would bring the stream back. So would a producer that misses the
  -- message: it would take this for Redis losing its data, and run on.
  redis.call('HSET', sentinel, 'v', VERSION, 'state', 'deleted', 'owner', s.owner)
  redis.call('PEXPIRE', sentinel, whole(math.max(ttl, LEASE)))
  tell_owner(s, 'deleted')
end
if s.phase ~= 'unknown' then
  tell_readers(log, s, 'deleted')
end
return said
