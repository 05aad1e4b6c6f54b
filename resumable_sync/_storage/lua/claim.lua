-- Reserves an id or makes a producer its owner, as far as `mode` allows.
-- Answers 'claimed <life> <replaced> <listeners>' for each stream, or the phase that stands in the way.

-- For a task that has failed outside its body. In two steps, this could hit a producer that has just claimed.
local function fail_reservation(sentinel, log, s, timed_out)
  if s.state == 'pending' then
    enter(sentinel, log, 'failed', 0)
    tell_readers(log, s, 'failed')
  elseif s.state == 'running' and timed_out then -- while it is killed, it may try to hand the stream back
    redis.call('HSET', sentinel, 'no_release', s.owner)
  end
  return s.phase
end

-- Even a reservation's first claim brings a new life: after a failover, another may be the first again.
return each_stream(5, function(sentinel, log, mode, token, life, inbox, span)
  local s = load(sentinel)
  if mode == 'fail' or mode == 'time out' then
    return fail_reservation(sentinel, log, s, mode == 'time out')
  elseif s.owner == token then -- sent twice
    return s.phase == 'deleted' and s.phase or 'claimed ' .. s.life .. ' ' .. s.replaced .. ' 1'
  end

  local free = s.phase == 'unknown' or (s.phase == 'deleted' and (mode ~= 'deliver' or s.owner == ''))
  local blank = s.state == 'pending' and s.head == EMPTY
  local dead = s.phase == 'failed' or s.phase == 'lost' or s.phase == 'pending'
  if not (free or (mode == 'write' and blank) or (mode == 'create' and dead)
      or ((mode == 'takeover' or mode == 'deliver') and (dead or s.phase == 'running'))) then
    return s.phase
  end

  -- Fails for a user who may not publish, before anything is written.
  local listeners = redis.call(PUBLISH, log, NOTHING)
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
  return 'claimed ' .. life .. ' ' .. replaced .. ' ' .. listeners
end)
