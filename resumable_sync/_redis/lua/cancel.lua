-- Returns {1 if there was something to stop, the stream's text id}.
local sentinel, log = KEYS[1], KEYS[2]
local token = ARGV[ARGUMENTS + 1]
local GRACE = 1500 -- how many ms followers wait for the producer's last text; it sends twice a second
local s = load(sentinel)

if s.phase == 'unknown' then
  -- Redis may have lost a stream whose producer is alive. Only that producer's 'restore' reads this marker.
  if type(redis.pcall('HSET', sentinel, 'stopper', token)) == 'number' then
    redis.call('PEXPIRE', sentinel, whole(MARKER_TTL))
  end
  return reply({0, ''})
end
local open = s.phase == 'running' and s.sealed == ''
if not open and s.phase ~= 'pending' and s.phase ~= 'lost' then
  return reply({s.stopper == token and 1 or 0, s.life})
end
redis.call('HSET', sentinel, 'stopper', token, 'sealed', '')
if s.owned then
  -- The owner ends the stream after storing the text that its own readers saw. Even a lost owner may do so.
  redis.call('HSET', sentinel, 'state', 'stopping')
  tell_owner(s, 'stopping')
end
if s.phase == 'running' then
  if s.on_end == '' then -- with an `on_end`, readers wait for it as long as the lease holds
    enter(sentinel, log, 'stopping', GRACE)
  end
else
  if not s.owned then
    enter(sentinel, log, 'cancelled', 0, 'queued', s.state == 'pending' and '1' or '')
  end
  tell_readers(log, s, 'cancelled')
end
return reply({1, s.life})
