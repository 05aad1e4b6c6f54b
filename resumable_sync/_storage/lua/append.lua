-- Applies producers' changes to many streams. A change is a pair of keys and four arguments:
--   owner, the head it expects, a new head, the batch     stores the batch, then publishes it
--   owner, the head it expects, 'running', ''             renews the lease
--   owner, the head it expects, another state, a span     ends the stream, or hands it back as pending
--   owner, the empty head, 'withdrawn', ''                undoes a claim of an unknown id
-- Each gets an answer: the number of listeners, '@<head>' if the log is not where the owner expects,
-- or the phase that the stream is in.

local function store(sentinel, log, head, new_head, batch)
  if head == EMPTY then
    redis.call('XADD', log, new_head, 'b', batch)
    redis.call('PEXPIRE', log, whole(LEASE + RETENTION))
  elseif not redis.call('XADD', log, 'NOMKSTREAM', new_head, 'b', batch) then
    return '@' .. head -- the log was evicted; the renewal that follows finds that out
  end
  redis.call('HSET', sentinel, 'head', new_head)
  return redis.call(PUBLISH, log, batch)
end

local function change(sentinel, log, owner, head, target, value)
  local f = redis.call('HMGET', sentinel, 'owner', 'state', 'head')
  local state, is_batch = f[2], string.byte(target) <= 57 -- a head begins with a digit
  if f[1] ~= owner then
    return f[1] and 'replaced' or 'unknown'
  elseif state ~= 'running' and state ~= 'stopping' then
    if state == 'deleted' and not is_batch and target ~= 'running' then
      redis.call('DEL', sentinel) -- the marker has reached the one it was left for
    end
    return state
  elseif target == 'withdrawn' and state == 'running' then
    return redis.call('DEL', sentinel)
  elseif is_batch then
    local answer = f[3] == head and store(sentinel, log, head, target, value) or '@' .. f[3]
    return state == 'stopping' and type(answer) == 'number' and state or answer
  end

  local s = {head = f[3]}
  if s.head ~= EMPTY and redis.call('EXISTS', log) == 0 then
    s.head = EMPTY
    redis.call('HSET', sentinel, 'head', EMPTY)
  end
  if target == 'running' and state == 'running' then
    enter(sentinel, log, state, LEASE)
  end
  if s.head ~= head then
    return '@' .. s.head
  elseif target == 'running' then
    return state
  end

  local ending = state == 'stopping' and 'cancelled' or target
  enter(sentinel, log, ending, ending == 'pending' and tonumber(value) or 0)
  if ending ~= 'pending' then
    s.life = redis.call('HGET', sentinel, 'life')
    tell_readers(log, s, ending)
  end
  return ending
end

local answers = {}
for n = 1, #KEYS / 2 do
  local at = ARGUMENTS + 4 * n - 3
  local ok, answer = pcall(change, KEYS[2 * n - 1], KEYS[2 * n], ARGV[at], ARGV[at + 1], ARGV[at + 2],
    ARGV[at + 3])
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
