-- Reserves an id or makes a producer its owner, as far as `mode` allows.
-- Answers 'claimed <life> <replaced> <listeners> <head>' for each stream, or the phase that stands in the way.
-- In `flags`, 'a' keeps the text, 'e' says that the producer has an `on_end`, and 'r' that an earlier life had text.

-- For a task that has failed outside its body. One script checks and fails, so no claim can come between.
local function fail_reservation(sentinel, log, s, token, timed_out)
  if s.state == 'pending' and (token == '' or token == s.owner) then
    enter(sentinel, log, 'failed', 0)
    tell_readers(log, s, 'failed')
  elseif s.state == 'running' and timed_out then -- while it is killed, it may try to hand the stream back
    redis.call('HSET', sentinel, 'no_release', s.owner)
  end
  return s.phase
end

-- Positions in the life that ends now stay good up to its head, in the next life too. Its producer may have
-- shown more than that, unless it stored its end; so bare offsets past the head are in doubt.
local function keep_text(s)
  local kept, stored_all = {s.life .. ':' .. s.head}, s.state == 'pending' or s.state == 'failed'
  if s.replaced == '0' and not stored_all then
    kept[2] = '*:' .. s.head
  end
  for entry in string.gmatch(s.kept, '%S+') do
    if #kept < 100 then
      kept[#kept + 1] = entry
    end
  end
  return table.concat(kept, ' '), stored_all and s.replaced or '1'
end

-- What a claim is about to replace, for `withdraw` in append.lua. The old log stays until the new life needs its key.
local function back_up(sentinel, log)
  local fields = {}
  for n, value in ipairs(redis.call('HMGET', sentinel, unpack(FIELDS))) do
    if value then
      fields[#fields + 1], fields[#fields + 2] = FIELDS[n], value
    end
  end
  return cjson.encode({now() + redis.call('PTTL', sentinel), now() + redis.call('PTTL', log), fields})
end

-- A failover can undo a claim and let another producer make it. So every claim gets a new life.
return each_stream(8, function(sentinel, log, mode, token, life, inbox, span, watch, producer, flags)
  local s = redis.call('EXISTS', sentinel) == 0 and UNKNOWN or load(sentinel)
  if mode == 'fail' or mode == 'time out' then
    return fail_reservation(sentinel, log, s, token, mode == 'time out')
  elseif s.owner == token then -- sent twice
    return s.phase == 'deleted' and s.phase or 'claimed ' .. s.life .. ' ' .. s.replaced .. ' 1 ' .. s.head
  elseif s.phase == 'running' and (s.sealed == 'done' or s.sealed == 'cancelled') then -- its `on_end` is saving it
    return s.sealed
  elseif mode == 'restore' and s.phase ~= 'unknown' then
    return s.phase
  elseif mode == 'queue' and s.state == 'pending' then -- it was reserved ahead, and its wait begins now
    enter(sentinel, log, 'pending', tonumber(span))
    return s.state
  end

  local free = s.phase == 'unknown' or (s.phase == 'deleted' and ((mode ~= 'deliver' and mode ~= 'queue') or s.owner == ''))
  local blank = s.state == 'pending' and s.head == EMPTY
  local dead = s.phase == 'failed' or s.phase == 'lost' or s.phase == 'pending'
  local never_ran = blank or (s.state == 'failed' and s.head == EMPTY)
  if not (free or (mode == 'write' and blank) or (mode == 'requeue' and never_ran) or (mode == 'create' and dead)
      or ((mode == 'takeover' or mode == 'deliver') and (dead or s.phase == 'running'))) then
    return s.phase
  end

  -- Fails for a user who may not publish, before anything is written.
  local listeners = redis.call(PUBLISH, log, NOTHING)
  -- A producer that never stored its end may have shown its own readers more than the log holds.
  local replaced = (free or never_ran) and not flags:find('r') and s.replaced or '1'
  local head, kept = EMPTY, ''
  if flags:find('a') and s.head ~= EMPTY and redis.call('EXISTS', log) == 1 then
    head, kept, replaced = s.head, keep_text(s)
  end

  local state = inbox == '' and 'pending' or 'running'
  if mode == 'restore' and redis.call('HMGET', sentinel, 'stopper')[1] then -- cancelled while Redis did not know it
    state = 'stopping'
  end
  local previous = s.phase ~= 'unknown' and state == 'running' and back_up(sentinel, log) or ''

  -- HSET goes first: a full Redis refuses a script only at its first write.
  enter(sentinel, head ~= EMPTY and log, state, tonumber(span),
    'v', VERSION, 'life', life, 'replaced', replaced, 'owner', token, 'inbox', inbox, 'head', head,
    'of', life, 'started', whole(now()), 'producer', producer, 'previous', previous)
  if not free or flags ~= '' or watch ~= '' then
    redis.call('HSET', sentinel, 'on_end', flags:find('e') and 'due' or '', 'watch', watch, 'kept', kept,
      'error', '', 'message', '', 'sealed', '', 'watched', '')
  end
  if previous == '' then
    redis.call('DEL', log)
  end
  if not free then
    tell_readers(log, s, 'replaced')
    tell_owner(s, 'replaced')
  end
  return 'claimed ' .. life .. ' ' .. replaced .. ' ' .. listeners .. ' ' .. head
end)
