-- Applies producers' changes. A change is a stream's keys and five arguments: the owner, the head that it
-- expects ('' for any), and
--   'publish', a new head, a batch     stores the batch, then publishes it
--   'store', a new head, a batch       only stores it, for a stream that nobody follows
--   'announce', a message, ''          tells a new follower how far the log was stored unpublished
--   'running', a report, ''            renews the lease. In the report, 's' says that other writes are stuck.
--                                      With `unwatched_timeout`, 'w' means the owner has readers, 'u' none.
--   'unreachable', '', ''              undoes a claim, and puts back what it replaced
--   'pending', a span, ''              hands the stream back for that long
--   'seal', an ending, ''              fixes the ending that `on_end` is to be told; answers '=<ending>'
--   'end', an ending, ''               ends the stream
-- An ending is '<state> <the state that on_end has saved> <error> <message>'; all but the first may be empty.
-- Each gets an answer: the number of listeners (-1 for only pollers), '@<head>' if the log is not where the
-- owner expects, or the phase that the stream is in.

local WATCH_INTERVAL = 750 -- ms between the renewals of a stream with `unwatched_timeout`

local function store(sentinel, log, head, action, new_head, batch)
  -- XADD's NOMKSTREAM would save this check, but needs Redis 6.2.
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

-- A full Redis refuses a script only at its first write, and never refuses PEXPIRE. So PEXPIRE comes first:
-- the renewal succeeds, and a live producer does not read as lost. Text is never sent in the same call.
local function renew(sentinel, log, state, report)
  redis.call('PEXPIRE', sentinel, whole(LEASE + SENTINEL_TTL))
  local s = report ~= '' and load(sentinel)
  if report:find('[wu]') then
    if report:find('w') or s.watched == '' or redis.call(PUBLISH, log, NOTHING) > 0 then
      redis.call('HSET', sentinel, 'watched', whole(now()))
    elseif now() > s.watched + s.watch + WATCH_INTERVAL then -- a reader may stay until the next renewal
      state = 'stopping'
    end
  end
  enter(sentinel, log, state, LEASE, 'stalled', report:find('s') and s.life .. ':' .. s.head or '')
  return state
end

local function withdraw(sentinel, log, previous)
  local s = load(sentinel)
  if previous == '' then
    redis.call('DEL', sentinel, log)
    tell_readers(log, s, 'unreachable') -- callers that saw the stream as running can now try again
    return 'unreachable'
  end
  local sentinel_expiry, log_expiry, fields = unpack(cjson.decode(previous))
  redis.call('DEL', sentinel)
  redis.call('HSET', sentinel, unpack(fields))
  redis.call('PEXPIRE', sentinel, whole(sentinel_expiry - now()))
  redis.call('PEXPIRE', log, whole(log_expiry - now()))
  local known = load(sentinel).life ~= ''
  if known and s.state == 'stopping' then
    enter(sentinel, log, 'cancelled', 0)
  end
  tell_readers(log, s, known and 'replaced' or 'unreachable')
  return known and 'replaced' or 'unreachable'
end

-- Picks the ending: a sealed one wins, then a cancel, then the producer's. An 'incomplete' log is never done.
local function decide(s, ending)
  return ending ~= 'incomplete' and s.sealed ~= '' and s.sealed or s.state == 'stopping' and 'cancelled'
    or ending == 'incomplete' and 'lost' or ending
end

local function note_error(sentinel, s, ending, class, message)
  if ending == 'failed' and class ~= '' and s.error == '' then
    s.message = message
    redis.call('HSET', sentinel, 'error', class, 'message', message)
  end
end

local function seal(sentinel, log, ending, class, message)
  local s = load(sentinel)
  ending = decide(s, ending)
  -- Readers wait one lease for `on_end`, unless they have been shown a cancel already.
  local show_at = s.on_end == 'saving' and s.show_at or whole(now() + (s.phase == 'cancelled' and 0 or LEASE))
  enter(sentinel, log, s.state, LEASE, 'on_end', 'saving', 'show_at', show_at,
    'sealed', ending == 'lost' and '' or ending)
  note_error(sentinel, s, ending, class, message)
  return '=' .. ending
end

local function finish(sentinel, log, s, ending, saved, class, message)
  local shown_at = s.on_end == 'saving' and s.ended ~= '' and s.ended or whole(now())
  ending = decide(s, ending)
  if saved ~= '' then
    s.on_end = 'saved:' .. saved
  end
  enter(sentinel, log, ending, 0, 'on_end', s.on_end, 'ended', shown_at)
  note_error(sentinel, s, ending, class, message)
  redis.call(PUBLISH, log, ending_message(s, ending) .. (s.message ~= '' and ' ' .. s.message or ''))
  return ending
end

local function hand_back(sentinel, log, span)
  local s = load(sentinel)
  if s.state == 'stopping' or s.no_release == s.owner then
    return finish(sentinel, log, s, 'failed', '', '', '')
  end
  enter(sentinel, log, 'pending', span)
  return 'pending'
end

-- 'recovered' if the present owner carries on the calling producer's work, and otherwise 'replaced'.
local function successor(sentinel)
  local s = load(sentinel)
  local t = tries_of(s)
  return (t.by ~= 'start' or t.saves > 0) and tracks_saving(s) and 'recovered' or 'replaced'
end

return each_stream(5, function(sentinel, log, owner, head, action, value, batch)
  local f = redis.call('HMGET', sentinel, 'owner', 'state', 'head', 'previous', 'on_end', 'polled')
  local state, stored, previous = f[2], f[3], f[4] or ''
  if f[1] ~= owner then
    return state == 'deleted' and state or f[1] and successor(sentinel) or 'unknown'
  elseif state ~= 'running' and state ~= 'stopping' then
    return state
  elseif action == 'announce' then
    return redis.call(PUBLISH, log, value)
  elseif action == 'unreachable' then
    return withdraw(sentinel, log, previous)
  elseif action ~= 'running' and previous ~= '' then -- the claim is final, so drop its backup
    redis.call('HSET', sentinel, 'previous', '')
    if stored == EMPTY then
      redis.call('DEL', log)
    end
  end

  if batch ~= '' then
    local listeners = stored == head and store(sentinel, log, head, action, value, batch)
    if listeners == 0 and f[6] and now() <= f[6] + POLLED_FOR then
      listeners = -1
    end
    return not listeners and '@' .. stored or state == 'stopping' and state or listeners
  end
  -- Renewing a cancelled stream would keep its readers waiting, so do that only while `on_end` runs.
  if action == 'running' and (state == 'running' or f[5] == 'saving') then
    state = renew(sentinel, log, state, value)
  end
  if stored ~= EMPTY and redis.call('EXISTS', log) == 0 then -- the log is gone, which voids any seal
    stored = EMPTY
    redis.call('HSET', sentinel, 'head', EMPTY, 'sealed', '', 'on_end', f[5] == 'saving' and 'due' or f[5] or '')
  end
  if stored ~= head and head ~= '' then
    return '@' .. stored
  elseif action == 'running' then
    return state
  elseif action == 'pending' then
    return hand_back(sentinel, log, tonumber(value))
  end
  local ending, saved, class, message = string.match(value, '^(%S*) (%S*) (%S*) (.*)$')
  if action == 'seal' then
    return seal(sentinel, log, ending, class, message)
  end
  return finish(sentinel, log, load(sentinel), ending, saved, class, message)
end)
