-- Applies producers' changes. A change is a stream's keys and five arguments: the owner, the head that it
-- expects ('' for any), and
--   'publish', a new head, a batch     stores the batch, then publishes it
--   'store', a new head, a batch       only stores it, for a stream that nobody follows
--   'announce', a message, ''          tells a new follower how far the log was stored unpublished
--   'running', '', ''                  renews the lease
--   'unreachable', '', ''              undoes a claim, and frees the id
--   'seal', an ending, ''              settles the ending, which no cancel changes after that; answers '=<ending>'
--   'pending', a span, ''              hands the stream back for that long
--   an ending, '<error> <message>', '' ends the stream
-- Each gets an answer: the number of listeners, '@<head>' if the log is not where the owner expects,
-- or the phase that the stream is in.

local function store(sentinel, log, head, action, new_head, batch)
  -- XADD's NOMKSTREAM would save this look, but needs Redis 6.2.
  if head ~= EMPTY and redis.call('EXISTS', log) == 0 then
    return nil -- the log was evicted; the renewal that follows finds that out
  end
  redis.call('XADD', log, new_head, 'b', batch)
  if head == EMPTY then
    redis.call('PEXPIRE', log, whole(LEASE + RETENTION))
  end
  redis.call('HSET', sentinel, 'head', new_head)
  return action == 'publish' and redis.call(PUBLISH, log, batch) or 0
end

local function seal(sentinel, log, ending)
  local s = load(sentinel)
  if s.sealed == '' then
    s.sealed = s.state == 'stopping' and 'cancelled' or ending
    redis.call('HSET', sentinel, 'sealed', s.sealed)
    if s.phase ~= 'cancelled' then -- else readers have ended already
      enter(sentinel, log, s.state, LEASE)
    end
  end
  return '=' .. s.sealed
end

local function finish(sentinel, log, owner, state, head, ending, value)
  local f = redis.call('HMGET', sentinel, 'life', 'of', 'sealed', 'replaced', 'no_release')
  local life, sealed, details = f[1], f[2] == f[1] and f[3] or '', ''
  if ending == 'unreachable' then
    erase(sentinel, log, f[4], '')
  else
    if sealed ~= '' and ending ~= 'lost' then -- a log that could not be completed is never done
      ending = sealed
    elseif state == 'stopping' then
      ending = 'cancelled'
    elseif ending == 'pending' and f[5] == owner then
      ending = 'failed'
    end
    enter(sentinel, log, ending, ending == 'pending' and tonumber(value) or 0)
    if ending == 'failed' and value:find(' ') then
      local class, message = string.match(value, '^(%S*) (.*)$')
      redis.call('HSET', sentinel, 'error', class, 'message', message)
      details = message ~= '' and ' ' .. message or ''
    end
  end
  if ending ~= 'pending' then -- after 'unreachable', whoever took it for a running stream can try again
    redis.call(PUBLISH, log, ending_message(life, head, ending) .. details)
  end
  return ending
end

return each_stream(5, function(sentinel, log, owner, head, action, value, batch)
  local f = redis.call('HMGET', sentinel, 'owner', 'state', 'head')
  local state, stored = f[2], f[3]
  if f[1] ~= owner then
    return state == 'deleted' and state or f[1] and 'replaced' or 'unknown'
  elseif state ~= 'running' and state ~= 'stopping' then
    return state
  elseif batch ~= '' then
    local listeners = stored == head and store(sentinel, log, head, action, value, batch)
    return not listeners and '@' .. stored or state == 'stopping' and state or listeners
  elseif action == 'announce' then
    return redis.call(PUBLISH, log, value)
  end

  if stored ~= EMPTY and redis.call('EXISTS', log) == 0 then
    stored = EMPTY
    redis.call('HSET', sentinel, 'head', EMPTY)
  end
  if action == 'running' and state == 'running' then
    enter(sentinel, log, state, LEASE)
  end
  if stored ~= head and head ~= '' then
    return '@' .. stored
  end
  if action == 'seal' then
    return seal(sentinel, log, value)
  end
  return action == 'running' and state or finish(sentinel, log, owner, state, stored, action, value)
end)
