-- This file is put in front of claim.lua and append.lua. It counts recoveries and decides on the next one.
-- A stream is lost by a death if its lease ran out, and by a hand-over if its producer gave it up.

local MOST_AFTER_DEATH, MOST_AFTER_HAND_OVER = 3, 20
local SAVE_PAUSES = {60000, 600000, 0} -- the pause in ms after each retry of a save

-- The field `tries` holds these, with commas between. A first attempt in a web worker leaves it empty.
local TRIES = {'attempt', 'deaths', 'hand_overs', 'saves', 'save_at', 'died', 'by'}

local function tries_of(s)
  local tries, n = {attempt = (s.inbox or '') == '' and 0 or 1, by = 'start'}, 0
  for value in string.gmatch(s.tries or '', '[^,]+') do
    n = n + 1
    tries[TRIES[n]] = tonumber(value) or value
  end
  return setmetatable(tries, {__index = function() return 0 end})
end

local function written(tries)
  local values = {}
  for n, name in ipairs(TRIES) do
    values[n] = name == 'by' and tries.by or whole(tries[name] or 0)
  end
  return table.concat(values, ',')
end

-- Returns 'source' to run the source again, 'save' to call only `on_end`, 'wait' if another caller began a
-- save less than a lease ago, or nothing. With 'source' and 'save' it also returns the updated tries.
local function plan_recovery(s, log, has_source, has_on_end, at_once)
  local ended = s.phase == 'lost' or s.phase == 'done' or s.phase == 'failed' or s.phase == 'cancelled'
  if not ended or s.state == 'pending' or (s.on_end ~= '' and not has_on_end)
      or (s.head ~= EMPTY and redis.call('EXISTS', log) == 0) then
    return nil
  end
  local t = tries_of(s)
  t.died = s.expired and 1 or t.died -- remember it: after a save, a death looks like a hand-over
  local counter, most = 'hand_overs', MOST_AFTER_HAND_OVER
  if t.died == 1 then
    counter, most = 'deaths', MOST_AFTER_DEATH
  end
  if s.phase == 'lost' and has_source and t.by ~= 'task' and t[counter] < most then
    t[counter] = t[counter] + 1
    return 'source', {attempt = t.attempt + 1, deaths = t.deaths, hand_overs = t.hand_overs, by = 'recovery'}
  end
  if s.owned and not s.expired then -- its `on_end` is running
    return t.saves > 0 and now() < t.save_at - SAVE_PAUSES[t.saves] + LEASE and 'wait'
  end
  local never_told = s.phase == 'lost' and not tracks_saving(s) and (s.on_end == '' or s.expired)
  local is_due = SAVE_PAUSES[t.saves + 1] and (at_once or t.save_at <= now())
  if has_on_end and (unsaved(s, s.phase) or never_told) and is_due then
    t.saves = t.saves + 1
    t.save_at = now() + SAVE_PAUSES[t.saves]
    return 'save', t
  end
end
