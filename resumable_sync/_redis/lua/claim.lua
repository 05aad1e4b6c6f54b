-- Reserves an id or makes a producer its owner, as far as `mode` allows. Answers, for each stream, the phase that
-- stands in the way, or 'claimed <life> <replaced> <listeners> <head> <tries> <the ending to save> <its message>'.
-- In `flags`, 'a' keeps the text, 'e' says that the producer has an `on_end`, 's' that a recovery has a source,
-- and 'r' that an earlier life had text. `tries` is given only by a producer that claims its own stream again.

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

local function answer_for(s)
  local ending = s.on_end == 'saving' and s.phase or ''
  return s.phase == 'deleted' and s.phase
    or table.concat({'claimed', s.life, s.replaced, 1, s.head, s.tries or '', ending, s.message}, ' ')
end

-- The new owner only calls `on_end`. The life stays, and the stream goes on reading as ended.
local function claim_to_save(sentinel, log, s, token, inbox, tries)
  enter(sentinel, log, s.phase == 'cancelled' and 'stopping' or 'running', LEASE,
    'previous', back_up(sentinel, log), 'owner', token, 'inbox', inbox, 'tries', written(tries), 'on_end', 'saving',
    'sealed', s.phase == 'lost' and '' or s.phase, 'show_at', s.ended ~= '' and s.ended or whole(now()),
    'of', s.life, 'started', s.started, 'producer', s.producer, 'error', s.error, 'message', s.message, 'kept', s.kept)
  tell_owner(s, 'recovered')
  return answer_for(load(sentinel))
end

-- An attempt that replaces the text it found sets that aside, in case it is killed with less. The text stays in
-- the log, and so expires and is erased with it, under ids from 0-1 on, which come before all that readers ask for.
local function longer_text_aside(log, head)
  local entries = redis.call('XRANGE', log, '0-1', '0-4294967295')
  local last = entries[#entries]
  return last and tonumber(string.match(last[2][4], '^%d+')) > tonumber(string.match(head, '^%d+')) and entries
end

local function set_aside(log, s)
  local entries = longer_text_aside(log, s.head) or redis.call('XRANGE', log, '1', '+')
  redis.call('DEL', log)
  for n, entry in ipairs(entries) do
    redis.call('XADD', log, '0-' .. n, 'b', entry[2][2], 'id', entry[2][4] or entry[1])
  end
  redis.call('PEXPIRE', log, whole(LEASE + RETENTION))
end

-- Returns the stream as it then is. The owner changes too: it may be only paused, and must store no more.
local function put_back(sentinel, log, s, life)
  local entries = s.expired and s.phase == 'lost' and longer_text_aside(log, s.head)
  -- While a claim can be undone, the log may still be that of an earlier answer with this id.
  if not entries or redis.call('HMGET', sentinel, 'previous')[1] ~= '' then
    return s
  end
  redis.call('HSET', sentinel, 'life', life, 'of', life, 'head', entries[#entries][2][4], 'kept', '',
    'owner', s.owner .. '-')
  local ttl = redis.call('PTTL', log)
  redis.call('DEL', log)
  for _, entry in ipairs(entries) do
    redis.call('XADD', log, entry[2][4], 'b', entry[2][2])
  end
  redis.call('PEXPIRE', log, whole(math.max(ttl, LEASE)))
  tell_readers(log, s, 'replaced')
  tell_owner(s, 'recovered')
  return load(sentinel)
end

local function may_claim(s, mode, token)
  local deleted_while_queued = (mode == 'deliver' or mode == 'queue') and s.owner ~= ''
  local blank = s.state == 'pending' and s.head == EMPTY
  local dead = s.phase == 'failed' or s.phase == 'lost' or s.phase == 'pending'
  if mode == 'restore' then -- an owner adds '+' to its token each time that it replaces its own text
    return s.phase == 'unknown' or (s.owned and token:sub(1, #s.owner + 1) == s.owner .. '+')
  end
  return s.phase == 'unknown' or (s.phase == 'deleted' and not deleted_while_queued)
    or (mode == 'write' and blank)
    or (mode == 'requeue' and (blank or (s.state == 'failed' and s.head == EMPTY)))
    or (mode == 'create' and dead)
    or ((mode == 'takeover' or mode == 'deliver') and (dead or s.phase == 'running'))
end

-- A failover can undo a claim and let another producer make it. So every claim of the text gets a new life.
return each_stream(9, function(sentinel, log, mode, token, life, inbox, span, watch, producer, flags, tries)
  local s = redis.call('EXISTS', sentinel) == 0 and UNKNOWN or load(sentinel)
  local is_sealed = s.sealed == 'done' or s.sealed == 'cancelled'
  if mode == 'fail' or mode == 'time out' then
    return fail_reservation(sentinel, log, s, token, mode == 'time out')
  elseif s.owner == token then -- sent twice
    return answer_for(s)
  elseif mode == 'deliver' and flags:find('e') and tracks_saving(s) and not s.expired
      and (is_sealed or s.state == 'stopping') then
    return 'recovered' -- its queue will forget the job, so the caller must see whether the owner saves it
  elseif s.phase == 'running' and is_sealed then -- its `on_end` is saving it
    return s.sealed
  elseif mode == 'queue' and s.state == 'pending' then -- it was reserved ahead, and its wait begins now
    enter(sentinel, log, 'pending', tonumber(span))
    return s.state
  elseif mode == 'recover' or mode == 'save' then -- 'save' comes from a task, whose queue spaces its tries
    local plan, counted = plan_recovery(s, log, flags:find('s'), flags:find('e'), mode == 'save')
    if plan == 'wait' or not plan then
      return plan and 'recovered' or s.phase
    end
    s = put_back(sentinel, log, s, life)
    if plan == 'save' then
      return claim_to_save(sentinel, log, s, token, inbox, counted)
    end
    tries = written(counted)
  elseif not may_claim(s, mode, token) then
    if mode == 'deliver' and s.queued ~= '' then -- the cancelled task has come, so a delete may free the id
      redis.pcall('HSET', sentinel, 'queued', '')
    end
    return s.phase
  elseif mode ~= 'restore' and inbox ~= '' and (s ~= UNKNOWN or mode == 'deliver') then
    tries = written({attempt = tries_of(s).attempt + 1, by = mode == 'deliver' and 'task' or 'start'})
  end

  -- Fails for a user who may not publish, before anything is written.
  local listeners = redis.call(PUBLISH, log, NOTHING)
  -- A producer that never stored its end may have shown its own readers more than the log holds.
  local free = s.phase == 'unknown' or s.phase == 'deleted'
  local showed_nothing = free or (s.head == EMPTY and (s.state == 'pending' or s.state == 'failed'))
  local replaced = showed_nothing and not flags:find('r') and s.replaced or '1'
  local head, kept = EMPTY, ''
  if flags:find('a') and s.head ~= EMPTY and redis.call('EXISTS', log) == 1 then
    head, kept, replaced = s.head, keep_text(s)
  end

  local state, previous = inbox == '' and 'pending' or 'running', ''
  if mode == 'restore' then -- a cancel may have come meanwhile, also while Redis did not know the stream
    state = (s.state == 'stopping' or (free and redis.call('HMGET', sentinel, 'stopper')[1])) and 'stopping' or state
  elseif s.phase ~= 'unknown' and state == 'running' then
    previous = back_up(sentinel, log)
  end

  -- HSET goes first: a full Redis refuses a script only at its first write.
  enter(sentinel, head ~= EMPTY and log, state, tonumber(span),
    'v', VERSION, 'life', life, 'replaced', replaced, 'owner', token, 'inbox', inbox, 'head', head,
    'of', life, 'started', whole(now()), 'producer', producer, 'previous', previous, 'tries', tries)
  if not free or flags ~= '' or watch ~= '' then
    redis.call('HSET', sentinel, 'on_end', flags:find('e') and 'due' or '', 'watch', watch, 'kept', kept,
      'error', '', 'message', '', 'sealed', '', 'watched', '')
  end
  if mode == 'restore' and not free then
    set_aside(log, s)
  elseif previous == '' then
    redis.call('DEL', log)
  end
  if not free then
    tell_readers(log, s, 'replaced')
  end
  if not free and mode ~= 'restore' then -- earlier releases do not know 'recovered'
    local saves_instead = (mode == 'recover' or mode == 'deliver') and tracks_saving(s) and flags:find('e')
    tell_owner(s, saves_instead and 'recovered' or 'replaced')
  end
  return 'claimed ' .. life .. ' ' .. replaced .. ' ' .. listeners .. ' ' .. head .. ' ' .. tries .. '  '
end)
