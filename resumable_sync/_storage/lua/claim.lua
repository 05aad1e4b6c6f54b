-- Reserves an id or makes a producer its owner, as far as `mode` allows.
-- Returns {'claimed', life, replaced, listeners, messages...} or {the phase that stands in the way}.
local sentinel, log = KEYS[1], KEYS[2]
-- Even a reservation's first claim brings a new life: after a failover, another may be the first again.
local mode, token, life, inbox, span = unpack(ARGV, ARGUMENTS + 1)
local s = load(sentinel)

local free = s.phase == 'unknown' or (s.phase == 'deleted' and (mode ~= 'deliver' or s.owner == ''))
if s.owner == token then -- sent twice
  return s.phase == 'deleted' and {s.phase} or {'claimed', s.life, s.replaced, 1}
end

if mode == 'fail' or mode == 'time out' then -- in one step, or it could hit a producer that has just claimed the reservation
  if s.state == 'pending' then
    enter(sentinel, log, 'failed', 0)
    tell_readers(log, s, 'failed')
  elseif s.state == 'running' and mode == 'time out' then -- a task that is being killed may yet try to hand the stream back
    redis.call('HSET', sentinel, 'no_release', s.owner)
  end
  return {s.phase}
end

local blank = s.state == 'pending' and s.head == EMPTY
local dead = s.phase == 'failed' or s.phase == 'lost' or s.phase == 'pending'
if not (free or (mode == 'write' and blank) or (mode == 'create' and dead)
    or ((mode == 'takeover' or mode == 'deliver') and (dead or s.phase == 'running'))) then
  return {s.phase}
end

-- Fails for a user who may not publish, before anything is written.
local listeners = redis.call(PUBLISH, log, '- 0 0 - ')
-- A producer that never stored its end may have shown its own readers more than the log holds.
local showed_nothing = free or blank or (s.state == 'failed' and s.head == EMPTY)
local replaced = showed_nothing and s.replaced or '1'

-- HSET goes first: a full Redis refuses a script only at its first write.
redis.call('HSET', sentinel, 'v', VERSION, 'life', life, 'replaced', replaced, 'owner', token,
  'inbox', inbox, 'head', EMPTY)
redis.call('DEL', log)
enter(sentinel, log, mode == 'reserve' and 'pending' or 'running', tonumber(span))
if not free then
  tell_readers(log, s, 'replaced')
  tell_owner(s, 'replaced')
end
return {'claimed', life, replaced, listeners, unpack(said)}
