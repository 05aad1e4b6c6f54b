-- Applies producers' changes to many streams. A change is a pair of keys and five arguments: the owner,
-- the head that it expects, and
--   'publish', a new head, a batch     stores the batch, then publishes it
--   'store', a new head, a batch       only stores it, for a stream that nobody follows
--   'announce', a message, ''          tells a new follower how far the log was stored unpublished
--   'running', '', ''                  renews the lease
--   another state, a span, ''          ends the stream, or hands it back as pending for that long
--   'unreachable', '', ''              undoes a claim, and frees the id
-- Each gets an answer: the number of listeners, '@<head>' if the log is not where the owner expects,
-- or the phase that the stream is in.

local function store(sentinel, log, head, action, new_head, batch)
  if head == EMPTY then
    redis.call('XADD', log, new_head, 'b', batch)
    redis.call('PEXPIRE', log, whole(LEASE + RETENTION))
  elseif not redis.call('XADD', log, 'NOMKSTREAM', new_head, 'b', batch) then
    return nil -- the log was evicted; the renewal that follows finds that out
  end
  redis.call('HSET', sentinel, 'head', new_head)
  return action == 'publish' and redis.call(PUBLISH, log, batch) or 0
end

local function change(sentinel, log, owner, head, action, value, batch)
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
  elseif action == 'unreachable' and state == 'running' then
    -- Whoever took it for a running stream should try again, and start it.
    tell_readers(log, {head = head, life = redis.call('HGET', sentinel, 'life')}, 'unreachable')
    erase(sentinel, log, redis.call('HGET', sentinel, 'replaced'), '')
    return action
  end

  if stored ~= EMPTY and redis.call('EXISTS', log) == 0 then
    stored = EMPTY
    redis.call('HSET', sentinel, 'head', EMPTY)
  end
  if action == 'running' and state == 'running' then
    enter(sentinel, log, state, LEASE)
  end
  if stored ~= head then
    return '@' .. stored
  elseif action == 'running' then
    return state
  end

  local ending = state == 'stopping' and 'cancelled' or action
  if ending == 'pending' and redis.call('HGET', sentinel, 'no_release') == owner then
    ending = 'failed'
  end
  enter(sentinel, log, ending, ending == 'pending' and tonumber(value) or 0)
  if ending ~= 'pending' then
    tell_readers(log, {head = head, life = redis.call('HGET', sentinel, 'life')}, ending)
  end
  return ending
end

local answers = {}
for n = 1, #KEYS / 2 do
  local at = ARGUMENTS + 5 * n
  local ok, answer = pcall(change, KEYS[2 * n - 1], KEYS[2 * n],
    ARGV[at - 4], ARGV[at - 3], ARGV[at - 2], ARGV[at - 1], ARGV[at])
  if not ok then
    local reason = type(answer) == 'table' and answer.err or tostring(answer)
    -- Keys that something else has overwritten are one stream's trouble. Anything else is the server's.
    if not (string.find(reason, 'WRONGTYPE') or string.find(reason, 'equal or smaller')) then
      return redis.error_reply(reason)
    end
    answer = 'unknown'
  end
  answers[n] = answer
end
return answers
