-- Stops a stream, and erases it.
local sentinel, log = KEYS[1], KEYS[2]
local s = load(sentinel)
if ARGV[ARGUMENTS + 1] == 'without a marker' then
  redis.call('PTTL', sentinel) -- a real delete needs PTTL, so `check` must fail if it is not permitted
  redis.call('DEL', sentinel, log)
  return reply({})
elseif s.phase == 'deleted' then
  return reply({})
elseif s.phase == 'unknown' then -- Redis may have lost the stream; keep a live producer from restoring it
  erase(sentinel, log, '0', '')
  return reply({})
end
-- A producer that has not stored its end may have shown its own readers more than the log holds.
local had_text = s.head ~= EMPTY or s.owned or s.state == 'lost'
local queued = s.state == 'pending' or s.queued ~= '' -- its task is still in the queue
erase(sentinel, log, had_text and '1' or s.replaced, (s.owned or queued) and s.owner or '')
if s.phase == 'done' or s.phase == 'failed' then -- so that no reader is told that it was cancelled
  redis.call('HSET', sentinel, 'had_ended', '1')
end
tell_owner(s, 'deleted')
tell_readers(log, s, 'deleted')
return reply({})
