-- Reserves an id or makes a producer its owner, if `mode` allows. Each stream's answer is the phase that
-- prevents it, or
--   'claimed <text id> <replaced> <listeners> <head> <tries> <the ending to save> <its message>'.
-- In `flags`, 'a' keeps the text, 'e' means the producer has an `on_end`, 's' that a recovery has a source,
-- and 'r' that the id has had text before. Only a producer that claims its own stream again gives `tries`.
--
-- Every mode but the last three takes an id that is unknown or deleted. Beyond that:
--   'new', 'reserve'     take nothing else. A reservation has no inbox, and leaves the stream pending.
--   'write'              takes a reservation that has no text
--   'requeue'            takes such a reservation, or a failed stream that has no text
--   'queue'              restarts a reservation's timeout, and leaves alone one that was deleted
--   'create'             takes a pending, failed or lost stream
--   'takeover'           takes those, and a running one
--   'deliver'            is a task's takeover, which leaves alone a reservation that was deleted
--   'restore'            is a producer's claim of its own stream, after Redis lost it or to replace its text
--   'recover', 'save'    take what recovery.lua allows
--   'fail', 'time out'   claim nothing, and fail a reservation

-- For a task that has failed outside its body. One script checks and fails, so no claim can come between.
local function fail_reservation(sentinel, log, s, token, timed_out)
  if s.state == 'pending' and (token == '' or token == s.owner) then
    enter(sentinel, log, 'failed', 0)
    tell_readers(log, s, 'failed')
  elseif s.state == 'running' and timed_out then -- the dying task must not make the stream pending again
    redis.call('HSET', sentinel, 'no_release', s.owner)
  end
  return s.phase
end

-- Cursors with the old text id stay valid under the new one, up to the head. Unless it stored its end,
-- the old producer may have shown more than that, so bare offsets ('*') past the head cannot be trusted.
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

-- Returns what a claim replaces, for `withdraw` in append.lua. The old log stays until the claim is final.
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

-- The new owner only calls `on_end`. The text id stays, and the stream goes on reading as ended.
local function claim_to_save(sentinel, log, s, token, inbox, tries)
  enter(sentinel, log, s.phase == 'cancelled' and 'stopping' or 'running', LEASE,
    'previous', back_up(sentinel, log), 'owner', token, 'inbox', inbox, 'tries', written(tries), 'on_end', 'saving',
    'sealed', s.phase == 'lost' and '' or s.phase, 'show_at', s.ended ~= '' and s.ended or whole(now()),
    'of', s.life, 'started', s.started, 'producer', s.producer, 'error', s.error, 'message', s.message, 'kept', s.kept)
  tell_owner(s, 'recovered')
  return answer_for(load(sentinel))
end

-- An attempt that replaces the stored text sets the old text aside, in case it is killed before it writes
-- as much. The old text stays in the log, so that it expires and is erased with it. It gets the entry ids
-- 0-1, 0-2 and so on, which readers never ask for. This returns those entries if they hold the longer text.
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

-- If a lost producer set aside a longer text than it wrote, restores that text. Returns the updated stream.
-- The owner token changes too, since the old owner may only be paused and must not store any more.
local function put_back(sentinel, log, s, text_id)
  local entries = s.expired and s.phase == 'lost' and longer_text_aside(log, s.head)
  -- While a claim can be undone, the log may still be that of an earlier answer with this id.
  if not entries or redis.call('HMGET', sentinel, 'previous')[1] ~= '' then
    return s
  end
  redis.call('HSET', sentinel, 'life', text_id, 'of', text_id, 'head', entries[#entries][2][4], 'kept', '',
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

-- A failover can undo a claim and let another producer make it, so each claim of the text gets a new text id.
return each_stream(9, function(sentinel, log, mode, token, text_id, inbox, span, watch, producer, flags,
    tries)
  local s = redis.call('EXISTS', sentinel) == 0 and UNKNOWN or load(sentinel)
  local is_sealed = s.sealed == 'done' or s.sealed == 'cancelled'
  if mode == 'fail' or mode == 'time out' then
    return fail_reservation(sentinel, log, s, token, mode == 'time out')
  elseif s.owner == token then -- this claim was sent twice
    return answer_for(s)
  elseif mode == 'deliver' and flags:find('e') and tracks_saving(s) and not s.expired
      and (is_sealed or s.state == 'stopping') then
    return 'recovered' -- the queue will not deliver again, so the caller must wait for the owner's save
  elseif s.phase == 'running' and is_sealed then -- its `on_end` is saving it
    return s.sealed
  elseif mode == 'queue' and s.state == 'pending' then -- it was reserved earlier; restart its timeout
    enter(sentinel, log, 'pending', tonumber(span))
    return s.state
  elseif mode == 'recover' or mode == 'save' then -- a task sends 'save'; its queue delays the retries
    local plan, counted = plan_recovery(s, log, flags:find('s'), flags:find('e'), mode == 'save')
    if plan == 'wait' or not plan then
      return plan and 'recovered' or s.phase
    end
    s = put_back(sentinel, log, s, text_id)
    if plan == 'save' then
      return claim_to_save(sentinel, log, s, token, inbox, counted)
    end
    tries = written(counted)
  elseif not may_claim(s, mode, token) then
    if mode == 'deliver' and s.queued ~= '' then -- the cancelled task has arrived: a delete may free the id
      redis.pcall('HSET', sentinel, 'queued', '')
    end
    return s.phase
  elseif mode ~= 'restore' and inbox ~= '' and (s ~= UNKNOWN or mode == 'deliver') then
    tries = written({attempt = tries_of(s).attempt + 1, by = mode == 'deliver' and 'task' or 'start'})
  end

  -- Publish first, so that a Redis user who may not publish fails before anything is written.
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
    'v', VERSION, 'life', text_id, 'replaced', replaced, 'owner', token, 'inbox', inbox, 'head', head,
    'of', text_id, 'started', whole(now()), 'producer', producer, 'previous', previous, 'tries', tries)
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
  return 'claimed ' .. text_id .. ' ' .. replaced .. ' ' .. listeners .. ' ' .. head .. ' ' .. tries .. '  '
end)
